"""A solver's view of one moment in a fit, made from plain numbers."""

from typing import NamedTuple

import numpy as np

from leafwise.solvers import (
    RUNNING,
    CostTolerances,
    Geometry,
    NormalEquations,
    Orthogonal,
    Quadratic,
    State,
    StoppingCriteria,
)
from leafwise.solvers._state import Progress, Region, Trial

EPS, INF, NAN = np.finfo(float).eps, np.inf, np.nan
LOG = {"curved": True, "logarithmic_from": -INF, "logarithmic_to": INF, "open_below": False}
"""The geometry of a coordinate that is the log of a positive value."""


class Scene(NamedTuple):
    state: State
    geometry: Geometry
    criteria: StoppingCriteria
    tolerances: CostTolerances


def scene(x=1.0, **given):
    """An unbounded fit in mid-course, with unit curvature and unit errors, but for what is given.

    Keywords are the fields of a `Scene`'s parts. Those of which there are two are `region_scale`,
    `trial_x` and `least_precision`.
    """
    x = np.atleast_1d(x).astype(float)

    def one(name, default):
        return np.asarray(given.pop(name, default), type(default))[()]

    def each(name, default, kind=float):
        return np.broadcast_to(np.asarray(given.pop(name, default), kind), x.shape)

    cost, scale = one("cost", 10.0), each("scale", 1)
    state = State(
        x,
        Quadratic(cost, each("gradient", 0), scale, given.pop("matrix", np.diag(scale**2))),
        Region(each("region_scale", scale), one("radius", 1e6), one("damping", 0.0)),
        Trial(each("trial_x", x), one("predicted", 1.0), each("blocked", False, bool)),
        Progress(
            one("first_cost", cost),
            one("lowest_cost", cost),
            one("least_decrement", 1.0),
            one("idle", 0.0),
            one("reset_cost", cost),
            one("review_cost", INF),
            each("largest_scale", scale),
            one("perseverance", 0.0),
        ),
        one("dof", 10.0),
        one("steps", 1.0),
        one("status", float(RUNNING)),
        one("distance", 1.0),
    )
    geometry = Geometry(
        each("lower", -INF),
        each("upper", INF),
        each("held", False, bool),
        each("eps", EPS),
        each("curved", False, bool),
        each("logarithmic_from", 0),
        each("logarithmic_to", 0),
        each("open_below", True, bool),
        each("open_above", True, bool),
    )
    criteria = StoppingCriteria(
        one("tolerance", 1e-8),
        one("max_steps", 1000.0),
        one("least_precision", EPS),
        one("underflow", 1e-300),
        one("most_condition", 1e8),
    )
    tolerances = CostTolerances(
        one("variance", 1.0), one("floor", 1e-30), one("resolution", 1e-14), one("is_least", False)
    )
    assert not given, f"no such fields: {given}"
    return Scene(state, geometry, criteria, tolerances)


def quadratic(algebra, jacobian, residuals):
    """That of a sum of squares, as an algebra holds it."""
    both = np.column_stack([jacobian, residuals]).astype(float)
    if not isinstance(algebra, Orthogonal):
        return NormalEquations.quadratic(both.T @ both)
    triangle = np.linalg.qr(np.pad(both, ((0, both.shape[1]), (0, 0))), "r")
    triangle[-1, -1] = both[:, -1] @ both[:, -1]
    return Orthogonal.quadratic(triangle)


def of_hessian(hessian, gradient):
    """A quadratic as `NormalEquations` and `Spectral` hold it."""
    hessian = np.array(hessian, float)
    return Quadratic(10.0, np.array(gradient, float), np.abs(np.diag(hessian)) ** 0.5, hessian)
