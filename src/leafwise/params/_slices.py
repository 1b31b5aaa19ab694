"""A mask as a few slices, so that it is stored in a few bytes however large its leaf."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from leafwise.params._compact import MAX_LISTED, Mask, Shape

MAX_SLICES = 64
"""More would pass a few kB, and each takes a pass over the mask to find."""


def as_slices(mask: Mask, shape: Shape) -> dict[str, list[str]] | None:
    """`{"only": boxes}` or `{"except": boxes}`, whichever is shorter, each box like `"0:1, 2:9:3"`.

    None for a leaf that is small enough to list, and for a mask that is too irregular.
    """
    if math.prod(shape) <= MAX_LISTED:
        return None
    found, limit = None, MAX_SLICES
    for key, marked in (("only", mask), ("except", ~mask)):
        boxes = list(itertools.islice(_boxes(marked, shape), limit + 1))
        if len(boxes) <= limit:
            found, limit = {key: [", ".join(box) for box in boxes]}, len(boxes) - 1
    return found


def _boxes(mask: Mask, shape: Shape) -> Iterator[tuple[str, ...]]:
    """Boxes that cover a mask once. Rows that are marked alike share theirs."""
    if not shape:
        yield ()
        return
    rows = mask.reshape(len(mask), -1)
    left = np.asarray(rows.any(axis=1))
    while left[first := int(left.argmax())]:
        alike = (rows == rows[first]).all(axis=1)
        left &= ~alike
        for run in _runs(alike) if len(mask) == shape[0] else [f"0:{shape[0]}"]:
            yield from ((run, *inner) for inner in _boxes(mask[first], shape[1:]))


def _runs(marks: Mask) -> Iterator[str]:
    """Evenly spaced runs that cover the marks along one axis."""
    start = int(marks.argmax())
    while marks[start]:
        rest = marks[start + 1 :]
        step = int(rest.argmax()) + 1 if rest.size else 1
        spaced = marks[start::step]
        length = len(spaced) if spaced.all() else int(spaced.argmin())
        if step > 1 and length == 2:  # the second may well begin a run of its own
            step, length = 1, 1
        stop = start + (length - 1) * step + 1
        yield f"{start}:{stop}" if step == 1 else f"{start}:{stop}:{step}"
        marks = marks.copy()
        marks[start:stop:step] = False
        start += int(marks[start:].argmax())


def from_slices(stored: Mapping[str, Any], shape: Shape) -> Mask:
    """The mask, in the leaf's own shape, that `as_slices` described. A ValueError if it did not."""
    [(key, boxes)] = stored.items()
    if key not in ("only", "except") or not isinstance(boxes, list):
        raise ValueError(f"bad slices {stored!r}")
    mask = np.full(shape, key == "except")
    for box in boxes:
        axes = zip(str(box).split(","), shape, strict=True)
        mask[tuple(_slice(text, length) for text, length in axes)] = key == "only"
    return mask


def _slice(text: str, length: int) -> slice:
    start, stop, *step = map(int, text.split(":"))
    if not 0 <= start < stop <= length or len(step) > 1 or min(step, default=1) < 1:
        raise ValueError(f"bad slice {text!r} of an axis of length {length}")
    return slice(start, stop, *step)
