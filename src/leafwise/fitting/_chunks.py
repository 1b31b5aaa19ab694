"""Fit a batch that dask holds in chunks, each where dask puts it.

A chunk is an ordinary call, and only its estimates come back. Whatever needs the data again, as a
profile does, reads just the rows in question.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.checkpoint import as_path
from leafwise.data import Labels, is_by_label, is_lazy, per_row, unit_of
from leafwise.errors import LeafwiseValueError, _require
from leafwise.fitting._by_row import numbers_of
from leafwise.fitting.results import FitRecord, FitResult, gathered

R = TypeVar("R", bound=FitResult[Any])
T = TypeVar("T")

Box = tuple[slice, ...]
"""Some rows of a batch: a slice of each of its axes."""

SAME_FIT = 1e-3
"""Most rows of the same data end within this share of their cost. A few may guess another start."""

_one_at_a_time = threading.Lock()
"""A fit uses every core by itself. So a process compiles once, and a function may have state."""


def boxes_of(array: Any, axes: Sequence[int]) -> list[Box]:
    """The rows of each chunk of a lazy array, whose batch has these axes."""
    ends = (itertools.accumulate(array.chunks[axis], initial=0) for axis in axes)
    each = ([slice(a, b) for a, b in itertools.pairwise(own) if b > a] for own in ends)
    return list(itertools.product(*each))


def cut(array: Any, axes: Sequence[int], box: Box) -> Any:
    """The rows in a box, of an array whose batch has these axes. One of length 1 serves all."""
    index = [slice(None)] * len(array.shape)
    for axis, part in zip(axes, box, strict=True):
        index[axis] = part if array.shape[axis] > 1 else index[axis]
    return array.iloc[tuple(index)] if hasattr(array, "iloc") else array[tuple(index)]


def cutter(tree: Any, labels: Labels, name: str) -> Callable[[Box], Any]:
    """Gives a tree in which whatever has a value for each row has those of a box alone."""
    leaves, structure = jax.tree.flatten(tree)
    cutters = [_leaf_cutter(leaf, labels, name) for leaf in leaves]
    return lambda box: jax.tree.unflatten(structure, [own(box) for own in cutters])


def _leaf_cutter(value: Any, labels: Labels, name: str) -> Callable[[Box], Any]:
    if parts := numbers_of(value):
        of_parts = cutter(list(parts), labels, name)
        return lambda box: type(value)(*of_parts(box))
    if is_by_label(value, labels):
        unit, value = unit_of(value), per_row(value, labels, name)
        value = value if unit is None else value * unit
    if tuple(getattr(value, "shape", ()))[: len(labels.shape)] != labels.shape:
        return lambda box: value
    return functools.partial(cut, value, range(len(labels.shape)))


class Chunked(NamedTuple, Generic[R]):
    """A call on a batch of this shape.

    Attributes:
        entry: Fits, and warns of nothing.
        arguments: Gives its keywords for the rows in a box. Lazy arrays among them stay so.
    """

    entry: Callable[..., R]
    arguments: Callable[[Box], dict[str, Any]]
    shape: tuple[int, ...]
    is_x64: bool

    def positions(self, box: Box) -> NDArray[np.intp]:
        """The flat ones of the rows in a box."""
        places = np.ix_(*(np.arange(part.start, part.stop) for part in box))
        return np.asarray(np.ravel_multi_index(places, self.shape))

    def each(self, boxes: Sequence[Box], keep: Callable[[R], T], checkpoint: Any) -> list[T]:
        """What is to be kept of the result of each box. They run on dask's own scheduler."""
        dask, tasks, files = _require("dask", "xarray"), [], np.zeros(len(boxes), int)
        for number, box in enumerate(boxes):
            given, corner = self.arguments(box), [part.start for part in box]
            if checkpoint is not None:
                folder = as_path(checkpoint).absolute() / "-".join(map(str, ["chunk", *corner]))
                given["checkpoint"], files[number] = folder, len(list(folder.glob("stage-*")))
            leaves, structure = jax.tree.flatten(given)
            lazy = {i: leaf for i, leaf in enumerate(leaves) if is_lazy(leaf)}
            rest = [None if i in lazy else leaf for i, leaf in enumerate(leaves)]
            work = _Work(self.entry, keep, structure, rest, self.is_x64, corner)
            tasks.append(dask.delayed(work, traverse=False)(lazy))
        # What an earlier call has begun goes first, so that another problem is refused unwritten.
        turns = np.where(files == 0, 2, np.arange(len(boxes)) != files.argmax())
        found: dict[int, T] = {}
        for numbers in (np.flatnonzero(turns == turn).tolist() for turn in range(3)):
            found |= zip(numbers, dask.compute(*(tasks[i] for i in numbers)), strict=True)
        return [found[number] for number in range(len(boxes))]

    def record(self, boxes: Sequence[Box], parts: Sequence[FitRecord]) -> FitRecord:
        """That of the whole batch, from those of its boxes."""
        return gathered(list(map(self.positions, boxes)), parts, self.shape)


class _Work:
    """The task of one chunk. It is given the lazy leaves of its arguments, once they are read."""

    __name__ = "leafwise-fit"

    def __init__(
        self,
        entry: Callable[..., Any],
        keep: Callable[[Any], Any],
        structure: Any,
        leaves: list[Any],
        is_x64: bool,
        corner: list[int],
    ) -> None:
        self._entry, self._keep, self._is_x64, self._corner = entry, keep, is_x64, corner
        self._structure, self._leaves = structure, leaves

    def __call__(self, read: Mapping[int, Any]) -> Any:
        given = self._structure.unflatten(read.get(i, x) for i, x in enumerate(self._leaves))
        try:
            with _one_at_a_time, jax.enable_x64(self._is_x64):
                return self._keep(self._entry(**given))
        except Exception as error:
            error.add_note(f"Rows are counted from the start of their chunk, at {self._corner}.")
            raise


class Rerun(Generic[R]):
    """Some rows of a chunked batch, which are read and fitted here when first they are needed."""

    def __init__(
        self, call: Chunked[R], costs: NDArray[Any], positions: NDArray[np.intp] | None = None
    ) -> None:
        self._call, self._costs, self._positions = call, costs, positions

    @property
    def shape(self) -> tuple[int, ...]:
        return self._call.shape if self._positions is None else self._positions.shape

    def rows(self, positions: NDArray[np.intp]) -> "Rerun[R]":
        """Those at these flat positions, in their shape."""
        own = positions if self._positions is None else self._positions.ravel()[positions]
        return Rerun(self._call, self._costs, np.asarray(own))

    @functools.cached_property
    def result(self) -> R:
        """Their fits, which must be what they were."""
        found, at = self._fitted(), slice(None) if self._positions is None else self._positions
        costs, before = found._record.cost, np.ravel(self._costs[at])
        is_same = (
            np.isclose(costs, before, SAME_FIT, 0, equal_nan=True)
            | found._record.estimates.is_exact
        )
        if 2 * np.count_nonzero(~is_same) > np.count_nonzero(found._record.began):
            raise LeafwiseValueError(
                "The data have changed since this fit, so its rows cannot be read again.\n"
                "Fit again, or restore the file."
            )
        return found

    def _fitted(self) -> R:
        """From the smallest box that holds them all."""
        call, positions = self._call, self._positions
        if positions is None:
            with jax.enable_x64(call.is_x64):
                return call.entry(**call.arguments(tuple(slice(0, n) for n in call.shape)))
        places = np.unravel_index(positions, call.shape)
        box = tuple(
            slice(int(at.min()), int(at.max()) + 1) if at.size else slice(0, 1) for at in places
        )
        given = call.arguments(box)
        within = tuple(at - part.start for at, part in zip(places, box, strict=True))
        with jax.enable_x64(call.is_x64):
            found = call.entry(**given)
        picked: R = found._picked(np.asarray(found._positions[within]))  # type: ignore[assignment]
        return picked


class Deferred:
    """Stands for a part of a `Rerun`'s result, such as its refitter, until that is really used.

    Args:
        known: Attributes that need no data.
    """

    def __init__(self, rerun: Rerun[Any], part: str, known: Mapping[str, Any] = {}) -> None:
        self._rerun, self._part, self._known = rerun, part, known
        self.batch = rerun.shape

    def rows(self, positions: NDArray[np.intp]) -> Any:
        """The same for some of the rows."""
        return Deferred(self._rerun.rows(positions), self._part, self._known)

    def loaded(self) -> Any:
        """The part itself."""
        return getattr(self._rerun.result, self._part)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._known[name] if name in self._known else getattr(self.loaded(), name)
