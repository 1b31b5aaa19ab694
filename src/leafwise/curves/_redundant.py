"""The entries of composite shapes that no data could determine, and that are therefore held."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from leafwise.curves._composites import Convolved, Product
from leafwise.curves._shapes import Exponential, linear_shape
from leafwise.curves._splines import Tabulated
from leafwise.curves._spots import Gaussian2D
from leafwise.curves._terms import every_term, terms
from leafwise.params import Exp, Tie
from leafwise.tree import join


class Held(NamedTuple):
    """What `fit_curve` holds unasked.

    Attributes:
        entries: Their names.
        defaults: By path, the value of each of their leaves if it was left as None.
        bare: The paths of the curves whose scale is a pure number, and not in the unit of y.
    """

    entries: list[str]
    defaults: dict[str, Any]
    bare: list[str]


def position_of(path: str, shape: Any) -> str | None:
    """The path of the field that moves a shape along x."""
    name = "shift" if isinstance(shape, Tabulated) else "center"
    return (
        join(path, f".{name}") if hasattr(type(shape), "guess") and hasattr(shape, name) else None
    )


def redundant(curve: Any, pinned: set[str], named: set[str], tied: Mapping[str, Any]) -> Held:
    """What to hold. The user fixes or ties the `pinned` leaves, and gives the `named` a rule."""
    held = Held([], {}, [])

    def hold(path: str, shape: Any) -> None:
        if not linear_shape(shape):
            held.entries.append(path)
            held.defaults[path] = 1.0
            return
        held.entries.append(f"{path}[{np.argmax(np.abs(shape.coefficients))}]")
        held.defaults[path] = shape._level()

    for path, term in every_term(curve):
        if isinstance(term, Product):
            free = {
                own: scales
                for own, factor in term._operands(path)
                if (scales := _free_scales(own, factor, pinned))
            }
            # The factor with the most to lose keeps its scale.
            kept = max(free, key=lambda own: _count(free[own]), default=None)
            held.bare.extend(own for own, _ in term._operands(path) if own != kept)
            for own in (own for own in free if own != kept):
                hold(*free[own][0])
        elif isinstance(term, Convolved):
            (inner, _), (outer, _) = term._operands(path)
            held.bare.append(outer)
            for scale in _free_scales(outer, term.response, pinned)[:1]:
                hold(*scale)
            lags = [position_of(*each) for each in terms(term.response, outer)]
            places = {position_of(*each) for each in every_term(term.curve, inner)}
            following = _following({*lags}, tied) | _following(places, tied)
            is_anchored = term.causal or pinned & {*lags, *places} - following or named & {*lags}
            first = next((lag for lag in lags if lag not in following), None)
            if first and not is_anchored:
                held.entries.append(first)
                held.defaults[first] = 0.0
        elif isinstance(term, Gaussian2D):  # a round spot has no angle
            a, b, angle = (join(path, f".{name}") for name in ("sigma_x", "sigma_y", "angle"))
            if (tied.get(a) == b or tied.get(b) == a) and angle not in pinned:
                held.entries.append(angle)
                held.defaults[angle] = 0.0
    return held


def _following(positions: set[str | None], tied: Mapping[str, Any]) -> set[str]:
    """Those that are tied at a set distance from another of them, which anchors neither."""
    ties = {path: Tie(tie) if isinstance(tie, str) else tie for path, tie in tied.items()}
    return {
        path
        for path, tie in ties.items()
        if isinstance(tie, Tie) and {path, tie.path} <= positions and np.all(tie.scale == 1)
    }


def _count(scales: list[tuple[str, Any]]) -> int:
    return sum(int(np.prod(linear_shape(shape))) for _, shape in scales)


def _free_scales(path: str, curve: Any, pinned: set[str]) -> list[tuple[str, Any]]:
    """The fields that together scale a curve, each with its shape; none unless all are free."""
    found = []
    for where, term in terms(curve, path):
        if isinstance(term, Product):
            each = (_free_scales(own, factor, pinned) for own, factor in term._operands(where))
            own = max(each, key=_count)
        elif isinstance(term, Convolved):
            own = _free_scales(join(where, ".curve"), term.curve, pinned)
        else:
            name = getattr(type(term), "linear", None)
            own = [(join(where, f".{name}"), term)] if isinstance(name, str) else []
        if not own or any(name in pinned for name, _ in own):
            return []
        found += own
    return found


def causal_domains(curve: Any) -> dict[str, Any]:
    """A decay that follows a pulse does not grow."""
    return {
        join(where, ".decay"): Exp()
        for path, term in every_term(curve)
        if isinstance(term, Convolved) and term.causal
        for where, inner in terms(term.curve, join(path, ".curve"))
        if isinstance(inner, Exponential)
    }
