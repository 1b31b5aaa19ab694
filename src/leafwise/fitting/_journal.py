"""Keep the finished rows of a long run in a folder, from which the same call carries on.

docs/checkpoint-format.md specifies the folder.
"""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from leafwise.checkpoint import LeafwiseDamageError, as_path, load, read_metadata, save
from leafwise.errors import LeafwiseValueError
from leafwise.solvers import Array
from leafwise.tree import is_random_key, quoted

VERSION = 1

LEAST_INTERVAL, MOST_LOST = 1.0, 0.02
"""Rows are written after this many seconds, or this share of the time so far if that is longer. So
a kill loses little, and a long run makes few files."""

SAME_FUNCTION = 1e-6
"""Another processor, or another release of JAX, changes a cost and its slopes by less than this."""

_BLOCK_WORDS = 2**12
"""Words that are summed with one set of weights, which stays in a core's cache."""

_WEIGHTS = np.cumprod(np.full(_BLOCK_WORDS, 0x9E3779B97F4A7C15, np.uint64))
"""Odd and all different, so that changing a word changes the sum, as does swapping two."""

RowArrays = dict[str, Any]
"""Arrays with an entry for each of some rows, whose numbers are under "rows"."""


def digest(values: Iterable[Any]) -> str:
    """Of some arrays. A hash of all their bytes would take as long as the fits themselves."""
    found = hashlib.blake2b(digest_size=16)
    for given in values:
        value: Any = jax.random.key_data(given) if is_random_key(given) else given
        masks = [np.ma.getmaskarray(value)] if np.ma.is_masked(value) else []
        for array in map(np.asarray, (value, *masks)):
            found.update(repr((array.shape, array.dtype.str)).encode())
            for piece in _pieces(array):
                whole = len(piece) - len(piece) % _WEIGHTS.nbytes
                sums = piece[:whole].view(np.uint64).reshape(-1, _BLOCK_WORDS) @ _WEIGHTS
                found.update(sums.tobytes() + piece[whole:].tobytes())
    return found.hexdigest()


def _pieces(array: Array) -> Iterator[Array]:
    """Its bytes in C order, a few megabytes at a time."""
    rows = np.atleast_1d(array)
    step = max(1, 2**22 * len(rows) // max(rows.nbytes, 1))
    for start in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8)


class Journal:
    """The folder of one call, which may go through its rows in several stages."""

    def __init__(self, folder: Any) -> None:
        self._folder, self._stages = as_path(folder), 0
        if self._folder.exists() and not self._folder.is_dir():
            raise LeafwiseValueError(
                f"checkpoint is {str(folder)!r}, which is a file.\nName a folder for this run."
            )

    def stage(self, description: Mapping[str, str], witness: Array) -> "Stage":
        """The next one. Refuses a folder that has other work for it.

        Args:
            description: Whatever must be the same, by what a message calls it.
            witness: Numbers that the function gives, which must be the same but for rounding.
        """
        self._stages += 1
        name = f"stage-{self._stages}-process-{jax.process_index()}"
        path = self._folder / f"{name}.safetensors"
        description = {**description, "number of processes": str(jax.process_count())}
        if path.exists():
            self._check(path, description, witness)
        else:
            if any(self._folder.glob(f"{name}-row-*.safetensors")):
                raise _refusal(
                    self._folder,
                    f"rows without {path.name}, the file that says which fit they belong to",
                )
            save(path, witness, metadata={"fit": VERSION, "description": description})
        return Stage(self._folder, name)

    def _check(self, path: Path, description: Mapping[str, str], witness: Array) -> None:
        stored = read_metadata(path)
        if stored.get("fit") != VERSION:
            raise _refusal(self._folder, f"a file {path.name} that this release did not write")
        before = stored["description"]
        for name in (x for x in [*description, *before] if before.get(x) != description.get(x)):
            raise _refusal(self._folder, f"the rows of another fit, which differs in its {name}")
        known = load(path)
        size = np.max(np.abs(known), axis=0, where=np.isfinite(known), initial=0)
        if known.shape != witness.shape or not np.allclose(
            witness, known, SAME_FUNCTION, SAME_FUNCTION**2 * size, equal_nan=True
        ):
            raise _refusal(
                self._folder, "the rows of another fit, whose function gives other values"
            )


def _refusal(folder: Path, contents: str) -> LeafwiseValueError:
    return LeafwiseValueError(
        f"The folder {quoted(str(folder))} holds {contents}.\n"
        "Make the same call to carry on, or name another folder to begin again."
    )


def journal_of(checkpoint: Any, has_independent_rows: bool) -> Journal | None:
    """The journal that the `checkpoint` argument asks for, if any."""
    if checkpoint is not None and not has_independent_rows:
        raise LeafwiseValueError(
            "checkpoint keeps the rows of a batch as they finish, but a single or shared fit ends "
            "all at once.\nGive it max_steps, save the result, and carry on from its model."
        )
    return (
        checkpoint if checkpoint is None or isinstance(checkpoint, Journal) else Journal(checkpoint)
    )


class Stage:
    """One pass over the rows."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._waiting: list[RowArrays] = []
        self._lock = threading.Lock()
        self._begun = self._written = time.monotonic()

    def finished(self) -> Iterator[RowArrays]:
        """What earlier calls have kept."""
        for path in sorted(self._folder.glob(f"{self._name}-row-*.safetensors")):
            try:
                yield load(path)
            except LeafwiseDamageError as error:
                error.add_note("Or delete that file, and its rows will be fitted again.")
                raise

    def refusal(self, contents: str) -> LeafwiseValueError:
        """The error for a folder that has these contents."""
        return _refusal(self._folder, contents)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[Callable[[RowArrays], None]]:
        """A way for any thread to hand rows in. All are written by the end, even after Ctrl-C."""
        try:
            yield self._keep
        finally:
            self._write(self._taken())

    def _keep(self, rows: RowArrays) -> None:
        with self._lock:
            self._waiting.append(rows)
            now = time.monotonic()
            if now - self._written < max(LEAST_INTERVAL, MOST_LOST * (now - self._begun)):
                return
            self._written = now
        self._write(self._taken())

    def _taken(self) -> list[RowArrays]:
        with self._lock:
            taken, self._waiting = self._waiting, []
        return taken

    def _write(self, pieces: list[RowArrays]) -> None:
        if pieces:
            joined = jax.tree.map(lambda *each: np.concatenate(each), *pieces)
            save(self._folder / f"{self._name}-row-{joined['rows'][0]}.safetensors", joined)
