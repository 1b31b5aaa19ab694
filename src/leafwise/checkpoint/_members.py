"""How the checkpoints of a series are named in its folder."""

import re
from pathlib import Path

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
            if path.name == member_name(step, sharded=path.is_dir()) and path.exists():
                found[step] = path
    return dict(sorted(found.items()))
