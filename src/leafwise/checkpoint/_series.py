"""`CheckpointSeries`: the checkpoints of one run, by step."""

import functools
import itertools
import operator
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar, overload

import jax

from leafwise.checkpoint._api import PathLike, Rename, as_path, load_with, save
from leafwise.checkpoint._errors import (
    RESTORE,
    LeafwiseDamageError,
    LeafwiseFileExistsError,
    LeafwiseFileNotFoundError,
    LeafwiseForeignFileError,
    explaining_read_errors,
    named,
)
from leafwise.checkpoint._members import INDEX, member_name, members
from leafwise.checkpoint._processes import together
from leafwise.checkpoint._reading import open_checkpoint
from leafwise.checkpoint._retention import Verdicts, as_score, best_step, remove
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError, _warn
from leafwise.tree import short_repr

T = TypeVar("T")

_STEP_LIMIT = 2**63
"""No counter in JAX or NumPy reaches it, and it keeps names short enough for any file system."""


class CheckpointSeries:
    """The checkpoints of one run, in one folder: the last few, and the best.

    Each step is an ordinary checkpoint, such as `step-00000100.safetensors`. Other files in the
    folder are left alone. A step is called *whole* if it passes its checksums.

    Args:
        folder: Where they are. The first save makes it.
        keep: How many of the newest whole steps to keep; None keeps all.
        best: A key of the metadata. The step with the lowest value there is kept too.
    """

    def __init__(self, folder: PathLike, keep: int | None = 3, best: str | None = None) -> None:
        self._folder = as_path(folder).absolute()
        self._keep = None if keep is None else _integer(keep, "keep", 1, "or None to keep all")
        if not isinstance(best, str | None):
            raise LeafwiseTypeError(
                f"best is {short_repr(best)}.\nPass a key of the metadata, such as best='loss'."
            )
        self._key = best
        self._verdicts = Verdicts()
        with explaining_read_errors(self._folder):
            if self._folder.is_file() or (self._folder / INDEX).is_file():
                raise LeafwiseValueError(
                    f"{named(self._folder)} is a file or a single checkpoint.\n"
                    "Give the series a folder of its own, or read this with leafwise.load."
                )

    @property
    def steps(self) -> tuple[int, ...]:
        """The steps in the folder, oldest first, whether whole or not."""
        return tuple(self._members())

    @property
    def latest(self) -> int | None:
        """The last of `steps`, or None before the first save."""
        return max(self._members(), default=None)

    @property
    def best(self) -> int | None:
        """The whole step with the lowest value at the key `best`, or None if none has one.

        Since `load` takes None for the newest step, None comes with a warning if there are steps.
        """
        paths = self._members()
        best = self._best_of(paths)
        if best is None and paths:
            why, fix = (
                ("it was opened without best=", "Open it with that key, as in best='loss'.")
                if self._key is None
                else (
                    f"no undamaged step has a number at {self._key!r}",
                    "Save a step that has one.",
                )
            )
            _warn(
                f"The series in {named(self._folder)} has no best step, since {why}. So best is "
                f"None, which load takes for the newest step.\n{fix}",
                depth=1,
            )
        return best

    def save(
        self,
        step: SupportsIndex,
        tree: Any,
        metadata: Mapping[str, Any] | None = None,
        sharded: bool = False,
    ) -> None:
        """Save a step as `leafwise.save` does, and only then remove those no longer kept.

        Saving the newest step again replaces it. An earlier step is refused unless all after it
        are damaged, since `load` would go on returning those.

        Args:
            step: An integer from 0 up.
            tree: What to save.
            metadata: Plain data. With `best`, it must hold that key: a number, or None for a step
                that was not scored.
            sharded: Write a folder of shards. Every process must make the call.
        """
        if sharded:
            numbers = together(lambda: self._admit(step, metadata, sharded))
            if len(set(numbers)) > 1:
                raise LeafwiseValueError(
                    f"The processes are saving different steps: {numbers}.\nPass the same in all."
                )
            number = numbers[0]
        else:
            number = self._admit(step, metadata, sharded)
        path = self._folder / member_name(number, sharded=sharded)
        save(path, tree, metadata=metadata, sharded=sharded)
        self._verdicts.record(path, whole=True)  # a save reads back what it wrote
        if sharded:
            trouble = together(lambda: "" if jax.process_index() else self._prune(number))[0]
        else:
            trouble = self._prune(number)
        if trouble:
            _warn(f"Step {number} is saved, but older steps were not removed: {trouble}", depth=1)

    @overload
    def load(
        self,
        like: None = None,
        step: SupportsIndex | None = None,
        *,
        partial: bool = ...,
        device: Any = ...,
        raw: bool = ...,
        rename: Rename = ...,
    ) -> tuple[int, Any]: ...
    @overload
    def load(
        self,
        like: T,
        step: SupportsIndex | None = None,
        *,
        partial: bool = ...,
        device: Any = ...,
        rename: Rename = ...,
    ) -> tuple[int, T]: ...
    def load(
        self,
        like: Any = None,
        step: SupportsIndex | None = None,
        *,
        partial: bool = False,
        device: Any = None,
        raw: bool = False,
        rename: Rename = None,
    ) -> tuple[int, Any]:
        """The newest whole step and its tree, with a warning for each damaged one passed over.

        Only damage is passed over. A checkpoint that does not match `like` is an error.

        Args:
            like: As for `leafwise.load`.
            step: Load this step, and no other.
            partial: As for `leafwise.load`.
            device: As for `leafwise.load`.
            raw: As for `leafwise.load`.
            rename: As for `leafwise.load`.
        """
        load = functools.partial(load_with, partial=partial, device=device, raw=raw, rename=rename)
        if step is not None:
            number, paths = _integer(step, "step", 0, "or None for the newest"), self._members()
            if number not in paths:
                there = f"Its steps are {short_repr(list(paths))}." if paths else "It is empty."
                raise LeafwiseFileNotFoundError(
                    f"{named(self._folder)} has no step {number}.\n{there}"
                )
            return number, load(paths[number], like)
        damage: dict[int, str] = {}
        # Listed afresh each time, since a run in another process may be saving and removing.
        while untried := [item for item in self._members().items() if item[0] not in damage]:
            number, path = untried[-1]
            try:
                tree = load(path, like)
            except LeafwiseDamageError as error:
                damage[number] = str(error).splitlines()[0]
                self._verdicts.record(path, whole=False)
            except LeafwiseFileNotFoundError:
                if path.exists():
                    raise
            else:
                for bad, found in damage.items():
                    _warn(f"Loaded step {number} in place of step {bad}: {found}", depth=1)
                return number, tree
        if damage:
            listed = "".join(f"\n  {found}" for found in damage.values())
            raise LeafwiseDamageError(
                f"Every step in {named(self._folder)} is damaged:{listed}\n{RESTORE}"
            )
        raise LeafwiseFileNotFoundError(
            f"{named(self._folder)} holds no steps.\nCheck the path. To start afresh when there "
            "are none, write: step, state = series.load(state) if series.steps else (0, state)"
        )

    def __repr__(self) -> str:
        return f"CheckpointSeries({str(self._folder)!r}, keep={self._keep}, best={self._key!r})"

    def _members(self) -> dict[int, Path]:
        with explaining_read_errors(self._folder):
            return members(self._folder)

    def _best_of(self, paths: Mapping[int, Path]) -> int | None:
        return None if self._key is None else best_step(paths, self._key, self._verdicts)

    def _admit(self, step: Any, metadata: Any, sharded: bool) -> int:
        """The step's number, unless saving it would mislead a later `load` or `best`."""
        number = _integer(step, "step", 0, "as in series.save(100, state)")
        if self._key is not None and isinstance(metadata, Mapping | None):
            _check_score(metadata or {}, self._key)
        paths = self._members()
        for later in reversed(paths):
            if later > number and self._verdicts.is_whole(paths[later]):
                raise LeafwiseValueError(
                    f"Cannot save step {number}: {named(self._folder)} holds step {later}, which "
                    "load would go on returning as the newest.\nResume from that, use another "
                    "folder for a new run, or remove the later steps."
                )
        if number in paths and paths[number].is_dir() != bool(sharded):
            raise LeafwiseValueError(
                f"Step {number} is saved already, as {named(paths[number])}.\n"
                f"Pass sharded={not sharded} to replace it, or save the next step."
            )
        if number in paths:
            _check_not_foreign(paths[number])
        return number

    def _prune(self, saved: int) -> str:
        """Remove what is no longer kept. Returns what went wrong, which must not end a run."""
        if self._keep is None:
            return ""
        try:
            paths = self._members()
            older = [step for step in reversed(paths) if step < saved]
            if len(older) < self._keep:
                return ""
            whole = (step for step in older if self._verdicts.is_whole(paths[step]))
            oldest_kept = min([saved, *itertools.islice(whole, self._keep - 1)])
            best = self._best_of(paths)
            surplus = [paths[step] for step in older if step < oldest_kept and step != best]
            remove(surplus, self._folder, self._verdicts)
        except (OSError, LeafwiseError) as error:
            return str(error)
        return ""


def _integer(value: Any, name: str, least: int, hint: str) -> int:
    number = None
    with suppress(TypeError):
        number = None if isinstance(value, bool) else operator.index(value)
    if number is not None and least <= number < _STEP_LIMIT:
        return number
    kind = LeafwiseTypeError if number is None else LeafwiseValueError
    raise kind(f"{name} is {short_repr(value)}.\nPass an integer from {least} up, {hint}.")


def _check_not_foreign(path: Path) -> None:
    """Other trainers name their files as a series does. A damaged step of ours may be replaced."""
    try:
        with open_checkpoint(path):
            pass
    except LeafwiseForeignFileError:
        raise LeafwiseFileExistsError(
            f"Another program wrote {named(path)}, which this step would replace.\n"
            "Move it, or give the series a folder of its own."
        ) from None
    except LeafwiseError:
        pass


def _check_score(metadata: Mapping[str, Any], key: str) -> None:
    if key not in metadata:
        raise LeafwiseValueError(
            f"The series keeps the best by {key!r}, but the metadata's keys are {list(metadata)}.\n"
            f"Pass metadata={{{key!r}: value}}, with None for a step that was not scored."
        )
    if metadata[key] is not None and as_score(metadata[key]) is None:
        raise LeafwiseTypeError(
            f"metadata[{key!r}] is {short_repr(metadata[key])}, which cannot rank a step.\n"
            "Pass one real number, outside jit, or None for a step that was not scored."
        )
