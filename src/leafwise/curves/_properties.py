"""The height and width of each fitted peak, with errors.

`propagate` would give the same, but compiling the searches for a half maximum takes seconds, and a
report should print at once.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._shapes import Voigt, is_peak, with_fields
from leafwise.fitting.inference import CovarianceFactor
from leafwise.fitting.results import FitRecord
from leafwise.tree import get, join, walk

_STEP = 1e-5
"""Of a central difference: near the cube root of float64's rounding, where its error is least."""


def peak_properties(
    fits: FitRecord, like: Any, fixed: Mapping[str, Any]
) -> dict[str, tuple[Floats, Floats]]:
    """Values and errors by name, with a row for each fit. `like` is the curve of one."""
    found, properties = fits.estimates, {}
    places = {fits.layout.name(place): place for place in range(found.values.shape[1])}
    for node in (node for node in walk(like).nodes() if is_peak(node.value)):
        if not all(child.is_leaf and not np.ndim(child.value) for child in node.children.values()):
            continue
        paths = {step[1:]: child.path for step, child in node.children.items()}
        moving = {name: places[path] for name, path in paths.items() if path in places}
        fields = {
            name: np.ravel(found.values[:, moving[name]] if name in moving else fixed[path])
            for name, path in paths.items()
        }
        peak = with_fields(node.value, {name: v.astype(float) for name, v in fields.items()})
        own = list(moving.values())
        covariance = CovarianceFactor(
            found.factor[:, own].astype(float), found.kinds, found.at_bound[:, own]
        )
        for name in peak._reported if moving else ():
            with np.errstate(all="ignore"):
                value, *slopes = np.broadcast_arrays(
                    getattr(peak, name), *(_slope(peak, name, field) for field in moving)
                )
                errors = covariance.through(np.stack(slopes, axis=-1)[:, None]).errors()[:, 0]
            properties[join(node.path, f".{name}")] = np.broadcast_to(value, errors.shape), errors
    return properties


def peak_property(like: Any, name: str) -> Callable[[Any], Any] | None:
    """The function of a curve that gives a peak's property of this name, if it is one."""
    for node in (node for node in walk(like).nodes() if is_peak(node.value)):
        for field in node.value._reported:
            if join(node.path, f".{field}") == name:
                return lambda curve: getattr(get(curve, node.path), field)
    return None


def _slope(peak: Any, name: str, field: str) -> Floats:
    value = getattr(peak, field)
    # Either width of a Voigt may be negligible beside the other.
    size = peak._rough_fwhm() if isinstance(peak, Voigt) and field != "area" else abs(value)
    step = _STEP * np.where(size, size, 1)
    above, below = (getattr(with_fields(peak, {field: value + d}), name) for d in (step, -step))
    return np.asarray((above - below) / (2 * step))
