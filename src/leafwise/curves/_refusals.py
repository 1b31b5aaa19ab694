"""What `fit_curve` refuses: a curve that does not suit its data, or that is too large."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from leafwise.curves._composites import Convolved
from leafwise.curves._data import every_point_left_out, refuse_where
from leafwise.curves._noise import LikelihoodNoise, Noise
from leafwise.curves._points import Points, flat, float_dtype
from leafwise.curves._shapes import Exponential, Logistic, Polynomial, PowerLaw, is_peak
from leafwise.curves._solving import Choices
from leafwise.curves._spots import Gaussian2D
from leafwise.curves._start import Start
from leafwise.curves._steps import Hill, Step
from leafwise.curves._terms import (
    every_term,
    names_noise,
    takes_one_variable,
    term_name,
    terms,
)
from leafwise.errors import LeafwiseValueError
from leafwise.fitting import (
    check_size,
)
from leafwise.fitting.drivers import MAX_DENSE
from leafwise.params import Parameterization
from leafwise.tree import is_array, join, quoted

_WIDEST = 1e18
"""Of x in float32, whose smallest normal number is 1e-38. This leaves digits for a peak's tails."""


def check_variables(curve: Any, points: Points) -> None:
    """Refuse a built-in shape that would be called with a tuple."""
    for path, term in every_term(curve):
        if isinstance(term, Gaussian2D) and len(points.variables) != 2:
            raise LeafwiseValueError(
                f"{term_name(path)} is a Gaussian2D, which takes two "
                "variables.\nPass x as (X, Y), with axis=(-2, -1) for images, or as two Bins."
            )
    for path, term in terms(curve) if points.form.is_tuple else ():
        if takes_one_variable(term):
            raise LeafwiseValueError(
                f"{term_name(path)} is a {type(term).__name__} of one "
                f"variable, but x is a tuple of {len(points.variables)}.\nWrite a function or a "
                "model that takes the tuple; Polynomial(0) adds a constant to it. If these are "
                "the x of each row of a batch, pass a list."
            )


def check_defined(start: Start, points: Points) -> None:
    """Refuse points at which a power law has no value, before they are taken for missing ones."""
    for path, term in terms(start.one):
        if isinstance(term, PowerLaw | Hill):
            refuse_where(
                (points.variables[0] < 0) & points.used,
                np.broadcast_to(points.variables[0], points.y.shape),
                "x",
                f"{term_name(path)} is a {type(term).__name__}, which needs "
                "x from 0 up. To leave a point out, make its y NaN.",
            )
        elif isinstance(term, Convolved) and not term.causal:
            for own, inner in terms(term.curve, join(path, ".curve")):
                if isinstance(inner, PowerLaw | Hill) and np.isnan(term(flat(points.x)[0])).any():
                    raise LeafwiseValueError(
                        f"{quoted(own)} is a {type(inner).__name__}, which needs x from 0 up, but "
                        "the response reaches below 0.\nPass causal=True, so that it is 0 there."
                    )


def check_range(curve: Any, points: Points) -> None:
    """Refuse an x whose square is beyond float32: the slope of x / width has 1 / width**2 in it."""
    if float_dtype() != np.float32 or not (span := np.ptp(points.x)):
        return
    for path, term in terms(curve) if not 1 / _WIDEST <= span <= _WIDEST else ():
        if isinstance(term, Exponential | Logistic | Step) or is_peak(term):
            raise LeafwiseValueError(
                f"x spans {span:.2g}, so the derivatives of "
                f"{term_name(path, 'the curve')} are beyond the range of float32.\n"
                f"Fit against x / {10 ** np.floor(np.log10(span)):g}, or pass it as float64."
            )


def check_degrees(curve: Any) -> None:
    """Refuse a degree that is past the limit before even its stand-ins take any memory."""
    for path, term in terms(curve):
        if isinstance(term, Polynomial) and term.coefficients is None and term.degree >= MAX_DENSE:
            raise LeafwiseValueError(
                f"{term_name(path)} is a Polynomial of degree "
                f"{term.degree:,}, but a fit has at most {MAX_DENSE:,} free values.\n"
                "Its first argument is the highest power of x: 1 for a line."
            )


def check_free_count(one: Any, choices: Choices, kind: Noise, options: Mapping[str, Any]) -> None:
    """Refuse too many entries now, since guessing them would take longer than any fit."""
    if isinstance(kind, LikelihoodNoise) and not options.get("errors", True):
        return
    if sum(np.size(leaf) for leaf in jax.tree.leaves(one) if is_array(leaf)) > MAX_DENSE:
        params = Parameterization(one, choices.free, fixed=choices.fixed, tied=choices.tied)
        check_size(params._selection, "fit_curve forms their Jacobian", "Use a simpler curve.")


def check_shared(shared: list[str], points: Points) -> None:
    """Refuse shared entries unless there are rows, and points, to share them."""
    if shared and not points.batch:
        raise LeafwiseValueError(
            "shared names what the rows of a batch have in common, but y is one row.\n"
            "Give y a row for each data set, or name the groups of a table with by. For entries "
            "that are equal, use tied."
        )
    if shared and not points.used.any():
        raise every_point_left_out()


def check_noise_is_free(kind: Noise, fixed: list[str]) -> None:
    """Refuse to fix an entry of the fitted noise."""
    for name in filter(names_noise, fixed if kind.units else ()):
        raise LeafwiseValueError(
            f"{name!r} is in fixed, but the sizes of fitted noise cannot be given a value.\nLimit "
            "it with constraints, or hold it afterwards with result.refit. If the noise is "
            "known, pass it as sigma or covariance."
        )
