"""Starting values for the response of a `Convolved`, and how its curve looks through that."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from leafwise.curves import _features
from leafwise.curves._composites import Convolved, as_term
from leafwise.curves._convolution import Term, has_closed_form
from leafwise.curves._features import Floats
from leafwise.curves._profiles import GAUSSIAN_FWHM
from leafwise.curves._redundant import position_of
from leafwise.curves._shapes import Fields, Peak, is_built_in, is_peak, with_fields
from leafwise.curves._splines import Tabulated
from leafwise.curves._terms import every_term, terms
from leafwise.tree import join

_CLEAR = 12.0
"""A row whose rise is this many times its noise tells its own onset. Others take the mean's."""

_BEFORE = 0.02
"""The share of the points, from the first on, that give the level before the rise."""

_QUARTILES = 1.349
"""The distance between those of a normal density, in sigmas."""

_SHARE_OF_PEAK, _SHARE_OF_RANGE = 0.5, 0.03
"""The response's width starts at this share of the strongest peak's, or else of the range of x."""

_WINGS = 0.1, 3.0
"""Each further term of a response starts with this area and this width, against the one before."""

_TICKS = 2001
"""Of the grid on which a table's rise is found."""

_VALUES_AT_ONCE = 2**15
"""Of a convolved curve, each of which may take a hundred nodes."""


def response_starts(
    path: str, shape: Convolved, missing: set[str], x: Floats, y: Floats, weights: Floats
) -> dict[str, Floats]:
    """By path, each missing field of the response, with one value or one for each row."""
    each = list(terms(shape.response, join(path, ".response")))
    if not any(name.startswith(join(path, ".response")) for name in missing):
        return {}
    onset, fwhm = _onset(x, y, weights) if shape.causal else _width(shape, x, y, weights)
    found: Fields = {}
    for i, (where, term) in enumerate(each):
        fields: Fields = {}
        if isinstance(term, Tabulated):
            shift = _shift(term, onset) if shape.causal else 0.0
            fields = {"amplitude": _WINGS[0] ** i, "shift": shift}
        elif isinstance(term, Peak):
            fields = {"area": _WINGS[0] ** i, "center": np.nan_to_num(onset)}
            fields |= term._widths(fwhm * _WINGS[1] ** i)
        found |= {join(where, f".{name}"): np.ravel(value) for name, value in fields.items()}
    return {name: values for name, values in found.items() if name in missing}


def mean_row(x: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The mean of rows that have one x, and its weights. Other rows are left as they are."""
    if len(x) > 1 or len(y) == 1:
        return y, weights
    is_used = np.broadcast_to(weights > 0, y.shape)
    count = is_used.sum(axis=0, keepdims=True)
    return y.sum(axis=0, keepdims=True, where=is_used) / np.maximum(count, 1), count / max(
        count.max(), 1
    )


def _width(shape: Convolved, x: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats]:
    if not any(is_peak(term) for _, term in every_term(shape.curve)):
        return np.zeros(1), _SHARE_OF_RANGE * np.median(_features.span(x), keepdims=True)
    fwhm = _features.peaks(x, y - np.median(y, axis=1, keepdims=True), weights, None, None)[1]
    return np.zeros(1), _SHARE_OF_PEAK * np.median(fwhm[:, :1], keepdims=True)


def _onset(x: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Where the signal is halfway up, or NaN if it begins at its top; and the rise as a fwhm."""
    *own, is_clear = _rise(x, y, weights)
    of_mean = _rise(x, *mean_row(x, y, weights))[:2]
    common = [np.nanmedian(v) if np.isfinite(v).any() else np.nan for v in of_mean]
    onset, fwhm = (
        np.where(is_clear, a, b) if is_clear.any() else np.full(1, b)
        for a, b in zip(own, common, strict=True)
    )
    return onset, np.fmax(fwhm, _features.spacing(x))


def _rise(x: Floats, y: Floats, weights: Floats) -> tuple[Floats, Floats, Any]:
    """Each row's own onset and rise, and whether that rise is clear of the noise."""
    is_used, places = np.broadcast_to(weights > 0, y.shape), np.arange(y.shape[1])
    nearest = np.where(is_used, places, is_used.argmax(axis=1)[:, None])
    y = np.take_along_axis(y, np.maximum.accumulate(nearest, axis=1), 1)
    y = y * np.where(y.max(axis=1) < -y.min(axis=1), -1, 1)[:, None]
    y = y - y[:, : max(1, int(_BEFORE * y.shape[1]))].mean(axis=1, keepdims=True)
    top, height = y.argmax(axis=1)[:, None], y.max(axis=1, keepdims=True)
    foot = np.where((y < height / 4) & (places < top), places, 0).max(axis=1, keepdims=True)
    x = np.broadcast_to(x, y.shape)

    def crossing(share: float) -> Floats:
        after = ((y >= share * height) & (places > foot)).argmax(axis=1)[:, None]
        (x0, x1), (y0, y1) = (
            [np.take_along_axis(v, at, 1) for at in (after - 1, after)] for v in (x, y)
        )
        return np.ravel(x0 + (x1 - x0) * (share * height - y0) / np.where(y1 > y0, y1 - y0, np.nan))

    fwhm = (crossing(0.75) - crossing(0.25)) * (GAUSSIAN_FWHM / _QUARTILES)
    noise = _features.noise(y, is_used.astype(float))
    # Data that begin at their top have only noise above that level, and far more below it.
    is_rise = np.ravel(height > -y.min(axis=1, keepdims=True) / 2)
    onset, fwhm = (np.where(is_rise, v, np.nan) for v in (crossing(0.5), fwhm))
    return onset, fwhm, np.ravel(height > _CLEAR * noise)


def _shift(table: Tabulated, onset: Floats) -> Floats:
    """A short decay is halfway up when the table is, and a long one at the table's median."""
    lags = np.linspace(*table._cubics.ends, _TICKS)
    early, late = (
        lags[np.argmax(abs(values) >= abs(values).max() / 2)]
        for values in (table._cubics.at(lags), table._cubics.integral(lags))
    )
    is_off = (onset < early) | (onset > late)
    return np.where(is_off, onset - (early + late) / 2, 0.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Lens:
    """The response through which a term is guessed.

    Attributes:
        by_row: The leaves of the response that differ from those in `shape`, by path.
    """

    path: str
    shape: Convolved
    by_row: Mapping[str, Floats]

    def _response(self, rows: Any) -> list[tuple[str, Any]]:
        found = []
        for where, term in terms(self.shape.response, join(self.path, ".response")):
            names = [f.name for f in dataclasses.fields(term)] if is_built_in(term) else []
            own = {k: v for k in names if (v := self.by_row.get(join(where, f".{k}"))) is not None}
            columns = {k: (v if len(v) == 1 else v[rows])[:, None, None] for k, v in own.items()}
            found.append((where, with_fields(term, columns) if own else term))
        return found

    def lag(self, rows: Any) -> Floats:
        """How far the response moves a feature in some rows, as a column."""
        where, term = self._response(rows)[0]
        if isinstance(term, Tabulated):
            return np.reshape(term.shift + term._cubics.top[0], (-1, 1))
        return np.reshape(term.center if position_of(where, term) else 0.0, (-1, 1))

    def seen(self, shape: Any, x: Floats, rows: Any) -> Floats:
        """A shape with fields by row and candidate, at an x by row, 1 and point."""
        response = [as_term(*each) for each in self._response(rows)]
        step = x.shape[-1]
        if not all(
            has_closed_form(shape, term.shape, causal=self.shape.causal) for term in response
        ):
            lead = np.broadcast(shape(x[..., :1]), *(term.at(x[..., :1]) for term in response))
            step = max(1, _VALUES_AT_ONCE // lead.size)
        blocks = np.split(x, range(step, x.shape[-1], step), axis=-1)
        seen = (self.shape._seen([Term(shape, shape)], response, block) for block in blocks)
        return np.concatenate(list(seen), axis=-1)
