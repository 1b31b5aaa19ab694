"""`fit_curve` for a y that dask holds in chunks."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from leafwise.curves._data import grid_of
from leafwise.curves._points import Points
from leafwise.curves._result import CurveResult
from leafwise.curves._storing import Setting
from leafwise.data import Labels, is_lazy, is_named, labels_of
from leafwise.fitting import Box, Chunked, Deferred, Rerun, boxes_of, cut, cutter
from leafwise.fitting.results import FitRecord, scattered

_BY_POINT = "x", "sigma", "x_sigma"
"""The arguments that may have y's axes."""

_BY_ROW = "curve", "constraints", "priors", "where"
"""Those that may hold values with the batch's axes in front."""


class _Kept(NamedTuple):
    """What comes back from a chunk. Its setting has no rows."""

    record: FitRecord
    setting: Setting
    surplus: Any
    doubts: list[str]


def _kept(result: CurveResult[Any]) -> _Kept:
    record = result._record.with_labels(None)
    first = result._setting.rows(np.zeros((), int))
    surplus = result._setting.surplus
    return _Kept(
        record, first, None if surplus is None else surplus.ravel(), [*result._faults_of_data()]
    )


def is_chunked(given: Mapping[str, Any]) -> bool:
    """Whether a call is of independent rows that lie in several chunks."""
    y = given["y"]
    if not (is_lazy(y) and hasattr(y, "chunks")) or given["shared"] or given["by"] is not None:
        return False
    return len(boxes_of(y, grid_of(given).batch)) > 1


def fit_curve_in_chunks(
    entry: Callable[..., CurveResult[Any]], given: dict[str, Any]
) -> CurveResult[Any]:
    """`entry` fits rows that are in memory, and `given` are its arguments for all of them."""
    y, axes, checkpoint = given["y"], grid_of(given).batch, given.pop("checkpoint", None)
    shape = tuple(y.shape[axis] for axis in axes)
    labels = labels_of(y, axes)
    by_row = {k: cutter(given.get(k), labels or Labels.plain(shape), k) for k in _BY_ROW}
    by_point = {k: _like_y(given[k], y, axes) for k in _BY_POINT}

    def arguments(box: Box) -> dict[str, Any]:
        own = {name: part(box) for name, part in (by_row | by_point).items()}
        return given | own | {"y": cut(y, axes, box), "progress": False}

    call, boxes = Chunked(entry, arguments, shape, bool(jax.enable_x64.value)), boxes_of(y, axes)
    kept = call.each(boxes, _kept, checkpoint)
    record = call.record(boxes, [part.record for part in kept]).with_labels(labels)
    record = dataclasses.replace(record, doubts=(*record.doubts, *_first_doubts(boxes, kept)))
    rerun, first = Rerun(call, record.cost), kept[0].setting
    surplus = None
    if first.surplus is not None:
        surplus = scattered(list(map(call.positions, boxes)), [part.surplus for part in kept])
    points = Deferred(rerun, "_points", _without_data(first.points))
    setting = dataclasses.replace(
        first,
        points=cast(Points, points),
        surplus=None if surplus is None else surplus.reshape(shape),
    )
    unrestricted: Any = None if surplus is None else Deferred(rerun, "_unrestricted")
    return CurveResult(record, Deferred(rerun, "_refitter"), setting, unrestricted)


def _without_data(first: Points) -> dict[str, Any]:
    """What one row tells of them all: enough to predict, and to label a map."""
    return {name: getattr(first, name) for name in ("form", "names", "units", "widths", "sites_of")}


def _first_doubts(boxes: list[Box], kept: list[_Kept]) -> Iterator[str]:
    for box, part in [pair for pair in zip(boxes, kept, strict=True) if pair[1].doubts][:1]:
        corner = ", ".join(str(own.start) for own in box)
        yield from (f"In the chunk that begins at row ({corner}): {x}" for x in part.doubts)


def _like_y(value: Any, y: Any, axes: list[int]) -> Callable[[Box], Any]:
    """Gives the part of an x or an error that goes with some rows of y."""
    if isinstance(value, tuple):
        parts = [_like_y(each, y, axes) for each in value]
        return lambda box: tuple(part(box) for part in parts)
    if is_named(value) and is_named(y) and hasattr(value, "isel"):
        dims = [y.dims[axis] for axis in axes]
        indexed = (k for k in dims if k in value.indexes and k in y.indexes)
        value = value.sel({k: y[k] for k in indexed if not value.indexes[k].equals(y.indexes[k])})
        return lambda box: value.isel(dict(zip(dims, box, strict=True)), missing_dims="ignore")
    if len(getattr(value, "shape", ())) == len(y.shape):
        return lambda box: cut(value, axes, box)
    return lambda box: value
