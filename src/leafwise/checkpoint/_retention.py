"""Which checkpoints of a series are whole, which is the best, and how the others go."""

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.checkpoint._atomic import scratch_folders, scratch_in
from leafwise.checkpoint._errors import LeafwiseDamageError
from leafwise.checkpoint._inspecting import damaged_arrays
from leafwise.checkpoint._members import is_part
from leafwise.checkpoint._reading import open_checkpoint, opens
from leafwise.checkpoint._values import symbolic


class Verdicts:
    """Whether checkpoints are whole. Each is read once, and again only if its files change."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[Hashable, bool]] = {}

    def record(self, path: Path, *, whole: bool) -> None:
        """Note what a save or a load has found."""
        with suppress(FileNotFoundError):  # another process has removed it
            self._known[path] = _stamp(path), whole

    def forget(self, path: Path) -> None:
        """Drop the verdict on a checkpoint that is gone."""
        self._known.pop(path, None)

    def is_whole(self, path: Path) -> bool:
        """Whether it is there and passes its checksums."""
        try:
            stamp = _stamp(path)
            if path not in self._known or self._known[path][0] != stamp:
                self._known[path] = stamp, _passes(path)
        except FileNotFoundError:
            return False
        return self._known[path][1]


def _stamp(path: Path) -> Hashable:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return tuple((s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, files))


def _passes(path: Path) -> bool:
    try:
        with open_checkpoint(path) as checkpoint:
            # Reading shards takes every process, and only one is here.
            needs_others = bool(checkpoint.manifest.shards) and jax.process_count() > 1
            return needs_others or not damaged_arrays(checkpoint)
    except LeafwiseDamageError:
        return False


def as_score(value: Any) -> float | None:
    """A real number as a float, or None for anything else."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        is_real = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
        is_known = not isinstance(value, jax.core.Tracer)
        return float(value) if is_real and is_known and value.ndim == 0 else None
    return None if isinstance(value, bool) or not isinstance(value, numbers.Real) else float(value)


def best_step(paths: Mapping[int, Path], key: str, verdicts: Verdicts) -> int | None:
    """The whole step with the lowest score; the earliest of equals. NaN is no score."""
    scores = {}
    for step, path in paths.items():
        with suppress(LeafwiseDamageError, FileNotFoundError), open_checkpoint(path) as checkpoint:
            score = as_score(symbolic(checkpoint.manifest.metadata).get(key))
            if score is not None and not math.isnan(score):
                scores[step] = score
    ranked = sorted(scores, key=scores.__getitem__)
    return next((step for step in ranked if verdicts.is_whole(paths[step])), None)


def remove(paths: Iterable[Path], folder: Path, verdicts: Verdicts) -> None:
    """Remove checkpoints, each at one stroke, so that a kill leaves no half of a folder.

    What does not open as a checkpoint may be another program's file, and stays. So does whatever
    the user has put inside a sharded step.
    """
    ours = list(filter(opens, paths))
    if not ours:
        return
    with scratch_in(folder) as scratch:
        for path in ours:
            with suppress(FileNotFoundError):
                for item in _removable(path):
                    item.rename(scratch / f"{path.name}-{item.name}")
            verdicts.forget(path)


def _removable(path: Path) -> list[Path]:
    """The step itself, or only its index and then its shards if it holds anything else."""
    if path.is_symlink() or not path.is_dir():
        return [path]
    items = set(path.iterdir()).difference(scratch_folders(path))
    return [path] if all(map(is_part, items)) else sorted(filter(is_part, items))
