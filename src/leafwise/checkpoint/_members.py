"""Which names in a folder are ours: the steps of a series, and the parts of a checkpoint."""

import re
from pathlib import Path

from leafwise.checkpoint._manifest import SHARDS

INDEX = "index.safetensors"
"""The file that makes a folder a checkpoint. Replacing it is what replaces the checkpoint."""

_DIGITS = 8
"""Enough for names to sort as their steps do in most runs. Larger steps take more."""
_NAME = re.compile(r"step-([0-9]+)\.(safetensors|sharded)")


def member_name(step: int, *, sharded: bool) -> str:
    """The name of a step's file or folder."""
    return f"step-{step:0{_DIGITS}d}.{'sharded' if sharded else 'safetensors'}"


def members(folder: Path) -> dict[int, Path]:
    """What has exactly the name and form of a step, oldest first. Nothing is opened."""
    found = {}
    for path in sorted(folder.iterdir()) if folder.exists() else ():
        if match := _NAME.fullmatch(path.name):
            step = int(match[1])
            is_folder = path.is_dir()
            is_named = path.name == member_name(step, sharded=is_folder)
            if is_named and (_has_parts(path) if is_folder else path.exists()):
                found[step] = path
    return dict(sorted(found.items()))


def is_part(item: Path) -> bool:
    """Whether this has the name of something that a sharded save puts in its folder."""
    return item.name == INDEX or bool(SHARDS.fullmatch(item.name))


def _has_parts(folder: Path) -> bool:
    """A folder is no longer a step once only the user's files are left in it."""
    try:
        return any(map(is_part, folder.iterdir()))
    except FileNotFoundError:  # another process has removed it
        return False
