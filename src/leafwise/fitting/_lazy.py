"""`fit` and `minimize` for mapped arguments that dask holds in chunks."""

import dataclasses
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, cast

import jax

from leafwise.data import Labels, is_lazy, labels_of
from leafwise.fitting._chunks import Box, Chunked, Deferred, Rerun, boxes_of, cut, cutter
from leafwise.fitting.inference import Refitter
from leafwise.fitting.results import FitResult


def may_be_chunked(options: Mapping[str, Any]) -> bool:
    """Whether a call with these keywords is of independent rows, and has a lazy argument."""
    if options.get("in_axes") is None or options.get("shared") or options.get("mesh"):
        return False
    return any(map(is_lazy, jax.tree.leaves(options.get("args"))))


def fit_chunks(
    entry: Callable[..., FitResult[Any]], given: dict[str, Any]
) -> FitResult[Any] | None:
    """None unless the rows lie in several chunks. `entry` fits rows that are in memory."""
    trees, in_axes = (given["model"], *given["args"]), given["in_axes"]
    leaves, structure = jax.tree.flatten(trees)
    try:
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = jax.tree.leaves(jax.tree.broadcast(in_axes, trees, _is_none), _is_none)
        mapped = {
            i: axis
            for i, axis in enumerate(axes)
            if axis is not None and hasattr(leaves[i], "shape")
        }
        (count,) = {leaves[i].shape[axis] for i, axis in mapped.items()}
    except (ValueError, TypeError, IndexError):  # the fit itself says what is wrong
        return None
    lazy = [i for i in mapped if is_lazy(leaves[i]) and hasattr(leaves[i], "chunks")]
    if len(axes) != len(leaves) or not lazy:
        return None
    first, axis = leaves[lazy[0]], mapped[lazy[0]]
    if len(boxes := boxes_of(first, [axis])) < 2:
        return None
    labels, checkpoint = labels_of(first, [axis]), given.pop("checkpoint", None)
    by_row = {
        key: cutter(given.get(key), labels or Labels.plain((count,)), key)
        for key in ("params", "priors", "where")
    }

    def arguments(box: Box) -> dict[str, Any]:
        model, *args = jax.tree.unflatten(
            structure,
            [cut(x, [mapped[i]], box) if i in mapped else x for i, x in enumerate(leaves)],
        )
        own = {key: part(box) for key, part in by_row.items()}
        return given | own | {"model": model, "args": tuple(args), "progress": False}

    call = Chunked(entry, arguments, (count,), bool(jax.enable_x64.value))
    record = call.record(boxes, call.each(boxes, attrgetter("_record"), checkpoint))
    refitter = cast(Refitter, Deferred(Rerun(call, record.cost), "_refitter"))
    return FitResult(dataclasses.replace(record, labels=labels), refitter)


def _is_none(value: Any) -> bool:
    return value is None
