"""`fit_curve`."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from leafwise.curves import _data
from leafwise.curves._assigning import reassigned
from leafwise.curves._bins import bins_in, unbinned
from leafwise.curves._blocks import guessed_in_blocks
from leafwise.curves._choosing import check_suits, noise_model
from leafwise.curves._chunked import fit_curve_in_chunks, is_chunked
from leafwise.curves._composites import Convolved
from leafwise.curves._data import flat, float_dtype
from leafwise.curves._fitted import FittedNoise
from leafwise.curves._given import laid_out
from leafwise.curves._lines import at_best_angle
from leafwise.curves._noise import ErrorsInX, LikelihoodNoise, Noise
from leafwise.curves._pointwise import check_pointwise
from leafwise.curves._priors import priors_in_units
from leafwise.curves._redundant import Held, causal_domains, redundant
from leafwise.curves._result import CurveResult
from leafwise.curves._shapes import Exponential, Logistic, Polynomial, PowerLaw, is_peak
from leafwise.curves._solving import QUIETLY, Choices, by_least_squares, fit_once, with_fitted_noise
from leafwise.curves._spots import Gaussian2D
from leafwise.curves._start import (
    Draft,
    Start,
    entry_units,
    free_entries,
    in_units,
    named_leaves,
    touched_leaves,
)
from leafwise.curves._steps import Hill, Step
from leafwise.curves._storing import Setting
from leafwise.curves._table import columns
from leafwise.curves._terms import (
    NOISE,
    Composite,
    every_term,
    names_noise,
    takes_one_variable,
    terms,
)
from leafwise.curves._units import spelled_units
from leafwise.data import (
    Axis,
    Grid,
    Labels,
    as_numbers,
    axes_of,
    column,
    is_by_label,
    is_named,
    label_doubts,
    labelled_leaves,
    step_unit,
    unit_of,
)
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _ignoring_float_errors, _warn
from leafwise.fitting import (
    Prior,
    check_options,
    check_size,
    choosing_precision,
    fit,
    in_batch_order,
    journal_of,
    minimize,
)
from leafwise.fitting.drivers import MAX_DENSE
from leafwise.fitting.tracing import apart_by_row, flags_of
from leafwise.params import AbstractBijector, Bounds, Parameterization, Tie
from leafwise.tree import is_array, join, nearest, quoted

T = TypeVar("T")

_OURS = {
    "args": "A curve is called with x alone; close over anything else.",
    "params": "Use constraints, fixed and tied.",
    "in_axes": "More axes in y make a batch; axis says which holds the points.",
    "nan_policy": "Points that are NaN are always left out.",
    "weights": "Pass standard deviations as sigma: for lmfit's weights, sigma=1 / weights.",
    "p0": "Starting values are the fields of the curve, as in shapes.Function(f, slope=1.0).",
    "bounds": "Use constraints, as in constraints={'sigma': leafwise.Bounds(0.5, 5)}.",
    "absolute_sigma": "A given sigma is believed. To rescale it, pass scale_errors=True.",
}
"""Options of `fit` that `fit_curve` sets itself, or of other libraries, and what to do instead."""

_WIDEST = 1e18
"""Of x in float32, whose smallest normal number is 1e-38. This leaves digits for a peak's tails."""


@_ignoring_float_errors
def fit_curve(
    curve: T,
    x: Any,
    y: Any,
    *,
    data: Any = None,
    by: Any = None,
    sigma: Any = None,
    covariance: Any = None,
    noise: Literal["poisson", "proportional", "combined", "red"]
    | Callable[[Any, Any], Any]
    | None = None,
    x_sigma: Any = None,
    constraints: Mapping[str, AbstractBijector | Bounds | None] | None = None,
    fixed: str | Iterable[str] = (),
    tied: Mapping[str, str | Tie | Callable[[Any], Any]] | None = None,
    priors: Mapping[str, Prior] | None = None,
    shared: str | Iterable[str] = (),
    axis: int | str | tuple[int | str, ...] = -1,
    **options: Any,
) -> CurveResult[T]:
    """Fit a curve to points, guessing the fields that are None.

    With nothing said of the noise, the errors are equal and come from the scatter. Points whose x,
    y or sigma is NaN or masked, or whose sigma is infinite, are left out.

    Args:
        curve: A model that can be called with x, or a dict, list or tuple of curves, which add.
            Every floating leaf is free, and a Python int counts as a float.
        x: One value for each point, or the shape of `y`. For several variables, a tuple of such,
            which the curve gets as a tuple. Or `Bins`, over each of which the curve is integrated.
        y: The data, real or complex. Axes other than `axis` make a batch of that shape.
        data: A table, such as a pandas or Polars frame. `x`, `y`, `sigma`, `x_sigma` and `by` may
            then be the names of its columns.
        by: A column, or a list of them. Its groups, in sorted order, make a batch.
        sigma: Known standard deviations of `y`, which are not rescaled.
        covariance: A known covariance matrix of `y`.
        noise: `"poisson"` for counts. `"proportional"` fits a scatter of `noise.relative` times
            the curve, and `"combined"` adds `noise.white` in quadrature. `"red"` fits white noise
            plus noise whose correlation falls exponentially with distance in x, as `noise.white`,
            `noise.red` and `noise.length`. With these three, `sigma` is a known part of the white
            noise. A function `log_prob(y, curve)` gives the log of each point's probability.
        x_sigma: Standard deviations of `x`, for orthogonal distance regression. Needs `sigma`.
        constraints: By selector. They take the place of a shape's natural domain.
        fixed: Selectors of entries to hold at their given values.
        tied: As for `Parameterization`.
        priors: By selector, as for `fit`.
        shared: Selectors of entries that all the rows of a batch have in common.
        axis: That of `y` along which the points lie, or a tuple of them for an image. An x with
            named dimensions, as xarray and netCDF give it, sets this itself.
        **options: Passed to `fit`, or to `minimize` if `noise` is given. Among them are `starts`,
            `loss`, `where` and `checkpoint`.

    Returns:
        A `FitResult` whose `model` is the fitted curve. It also has `predict(x)`, `residuals`,
        `band(x, level=0.95, new_points=False)`, `p_value` and `plot(ax=None, *, level=0.6827)`.
    """
    _check_options(options, noise_model(noise, sigma=sigma, covariance=covariance, x_sigma=x_sigma))
    _check_degrees(curve)
    if len(bins := bins_in(x)) > 1 and axis == -1:
        axis = tuple(range(-len(bins), 0))
    given = {"curve": curve, "x": x, "y": y, "data": data, "by": by, "axis": axis, **options}
    given |= {"sigma": sigma, "x_sigma": x_sigma, "covariance": covariance, "noise": noise}
    given |= {"constraints": constraints, "tied": tied, "priors": priors}
    given |= {"fixed": _listed(fixed), "shared": _listed(shared)}
    result = fit_curve_in_chunks(_in_memory, given) if is_chunked(given) else _in_memory(**given)
    if found := list(result._faults()):
        _warn("\n".join(found))
    return result


@choosing_precision("curve", "x", "y", "sigma", "x_sigma", "covariance")
@_ignoring_float_errors
def _in_memory(
    curve: T,
    x: Any,
    y: Any,
    *,
    data: Any,
    by: Any,
    sigma: Any,
    covariance: Any,
    noise: Any,
    x_sigma: Any,
    constraints: Any,
    fixed: list[str],
    tied: Any,
    priors: Any,
    shared: list[str],
    axis: Any,
    where: Any = None,
    checkpoint: Any = None,
    **options: Any,
) -> CurveResult[T]:
    """The work of `fit_curve`, which warns of nothing."""
    kind = noise_model(noise, sigma=sigma, covariance=covariance, x_sigma=x_sigma)
    x, widths = _middles(x, y, axis, data, by, x_sigma) if bins_in(x) else (x, [])
    given = {"x": x, "y": y, "sigma": sigma, "x_sigma": x_sigma, "covariance": covariance}
    table = columns(curve, given, data, by, axis, counts=noise == "poisson")
    x, y, sigma, x_sigma, axis = *table[:4], -1 if table.groups else axis

    def wanted(axes: list[int]) -> Any:
        if where is None:
            return True
        return flags_of(
            where, table.labels(axes) or Labels.plain(tuple(np.shape(y)[i] for i in axes))
        )

    points, grid = _data.read(
        x, y, sigma, x_sigma, covariance, axis, counts=noise == "poisson", wanted=wanted
    )
    points, labels = table.described(points), table.labels(grid.batch if points.batch else [])
    points = points.in_bins(widths)
    check_suits(kind, points.form)
    _check_variables(curve, points)
    if shared and not points.batch:
        raise LeafwiseValueError(
            "shared names what the rows of a batch have in common, but y is one row.\n"
            "Give y a row for each data set, or name the groups of a table with by. For entries "
            "that are equal, use tied."
        )
    if shared and not points.used.any():
        raise _data.every_point_left_out()
    _check_range(curve, points)
    units = _data.x_unit_of(x), unit_of(y)
    row_labels = labels or Labels.plain(points.batch)
    constraints = in_batch_order({} if constraints is None else constraints, row_labels)
    priors = in_batch_order(priors, row_labels)
    options["checkpoint"] = journal = journal_of(checkpoint, bool(points.batch) and not shared)
    of_noise = {}
    if kind.units and isinstance(constraints, Mapping):
        of_noise = {k: rule for k, rule in constraints.items() if names_noise(k)}
        constraints = {k: rule for k, rule in constraints.items() if k not in of_noise}
    of_curve = [name for name in shared if not (kind.units and names_noise(name))]

    for name in filter(names_noise, fixed if kind.units else ()):
        raise LeafwiseValueError(
            f"{name!r} is fixed, but fitted noise has no given value to hold.\nLimit it with "
            "constraints, hold it with result.refit, or pass noise that is known as covariance."
        )

    plain, rows = laid_out(curve, points, grid, row_labels)
    weighted = kind.weighted(points, None) if isinstance(kind, FittedNoise) else points
    curve_units = units[0], _density_unit(x, units[1]) if widths else units[1]
    draft = Draft(plain, weighted, curve_units, rows)
    draft.check_given(fixed)
    unasked = _redundant(draft.one, fixed, tied, constraints, priors)
    draft.hold(unasked.defaults)
    own_units = entry_units(draft.one, curve_units, unasked.bare)
    if kind.units:
        sizes = {name: {"x": units[0], "y": units[1]}.get(of) for name, of in kind.units.items()}
        own_units |= {f"{NOISE}.{k}": step_unit(v) for k, v in sizes.items() if str(v or "")}
        of_noise = in_units({NOISE: dict.fromkeys(sizes, 1.0)}, of_noise, own_units)
    constraints = in_units(draft.one, constraints, own_units)
    constraints, by_row = apart_by_row(constraints, draft.one, points.batch)
    free = free_entries(draft.one, constraints, causal_domains(draft.one))
    choices = Choices(free, [*fixed, *unasked.entries], tied or {}, of_curve, by_row)
    _check_size(draft.one, choices, kind, options)
    held, common = (
        named_leaves(draft.one, choices.fixed, "fixed"),
        named_leaves(draft.one, of_curve, "shared"),
    )
    is_robust = options.get("loss", "linear") != "linear"
    guessed = guessed_in_blocks(
        draft, choices, held, common, journal, is_robust=is_robust, counts=noise == "poisson"
    )
    _check_defined(guessed, points)
    if choices.tied and draft.alike:
        guessed = reassigned(
            guessed,
            draft.alike,
            choices.tied,
            points,
            lambda trial: _costs(draft.as_start(trial, set()), choices, weighted, kind, options),
        )
    is_apart = not (choices.tied or shared)
    if isinstance(kind, ErrorsInX) and is_apart and not is_robust and options.get("max_steps") != 0:
        guessed = at_best_angle(guessed, points, choices.free, fixed)
    start = draft.as_start(guessed, common - held)
    names = {name: str(unit) for name, unit in own_units.items()}
    if all(unit_of(each) is None for each in (*_data.variables_of(x).values(), y)):
        names = spelled_units(
            draft.one, points.units, kind.units, unasked.bare, is_binned=bool(widths)
        )
    setting = Setting(points, kind.name, start.one, is_robust, names)
    check_pointwise(start.one, points)
    options |= {"priors": priors_in_units(start.one, priors, own_units)}
    if isinstance(kind, FittedNoise):
        choices = choices._replace(shared=shared)
        result = with_fitted_noise(kind, start, choices, of_noise, setting, options)
    else:
        result = fit_once(kind, start, choices, setting, options)
    given = _data.variables_of(x) | {"y": y, "sigma": sigma, "x_sigma": x_sigma}
    doubts = _label_doubts(given | {"covariance": covariance}, curve, grid, row_labels)
    return result._described(labels, [*table.doubts, *doubts])


def _middles(x: Any, y: Any, axis: Any, data: Any, by: Any, x_sigma: Any) -> tuple[Any, list[Any]]:
    """Those of bins, to stand for x, and their widths."""
    if by is not None or x_sigma is not None:
        raise LeafwiseValueError(
            "x is Bins, which are exact and the same for every row.\n"
            + (
                "Leave out x_sigma."
                if by is None
                else "Leave out by, and give y a row for each group."
            )
        )
    y = column(data, y, "y") if isinstance(y, str) else y
    shape = y.shape if hasattr(y, "shape") else as_numbers(y, "y", unit_of(y)).shape
    axes = sorted(each % len(shape) for each in _data.checked_axes(axis, y, shape))
    own = axes_of(y) or [Axis(None, length, None) for length in shape]
    return unbinned(x, [own[each] for each in axes], axis)


def _density_unit(x: Any, y_unit: Any) -> Any:
    """That of a curve whose integral over the variables is in the unit of y."""
    units = [step_unit(unit_of(each)) for each in _data.variables_of(x).values()]
    powers = [unit**-1 for unit in units if unit is not None]
    powers += [] if y_unit is None else [y_unit]
    return math.prod(powers[1:], start=powers[0]) if powers else None


def _redundant(one: Any, fixed: list[str], tied: Any, *rules: Any) -> Held:
    """What to hold beside that. An entry with a constraint or a prior of its own may be freed."""
    if not any(isinstance(term, Composite | Gaussian2D) for _, term in every_term(one)):
        return Held([], {}, [])
    tied = tied if isinstance(tied, Mapping) else {}
    pinned = touched_leaves(one, fixed, "fixed") | touched_leaves(one, list(tied), "tied")
    named = {name for each in rules if isinstance(each, Mapping) for name in each}
    return redundant(one, pinned, named, tied)


def _check_variables(curve: Any, points: _data.Points) -> None:
    """Refuse a built-in shape that would be called with a tuple."""
    for path, term in every_term(curve):
        if isinstance(term, Gaussian2D) and len(points.variables) != 2:
            raise LeafwiseValueError(
                f"{quoted(path) if path else 'The curve'} is a Gaussian2D, which takes two "
                "variables.\nPass x as (X, Y), with axis=(-2, -1) for images, or as two Bins."
            )
    for path, term in terms(curve) if points.form.is_tuple else ():
        if takes_one_variable(term):
            raise LeafwiseValueError(
                f"{quoted(path) if path else 'The curve'} is a {type(term).__name__} of one "
                f"variable, but x is a tuple of {len(points.variables)}.\nWrite a function or a "
                "model that takes the tuple; Polynomial(0) adds a constant to it. If these are "
                "the x of each row of a batch, pass a list."
            )


def _check_defined(start: Start, points: _data.Points) -> None:
    """Refuse points at which a power law has no value, before they are taken for missing ones."""
    for path, term in terms(start.one):
        if isinstance(term, PowerLaw | Hill):
            _data.refuse_where(
                (points.variables[0] < 0) & points.used,
                np.broadcast_to(points.variables[0], points.y.shape),
                "x",
                f"{quoted(path) if path else 'The curve'} is a {type(term).__name__}, which needs "
                "x from 0 up. To leave a point out, make its y NaN.",
            )
        elif isinstance(term, Convolved) and not term.causal:
            for own, inner in terms(term.curve, join(path, ".curve")):
                if isinstance(inner, PowerLaw | Hill) and np.isnan(term(flat(points.x)[0])).any():
                    raise LeafwiseValueError(
                        f"{quoted(own)} is a {type(inner).__name__}, which needs x from 0 up, but "
                        "the response reaches below 0.\nPass causal=True, so that it is 0 there."
                    )


def _check_range(curve: Any, points: _data.Points) -> None:
    """Refuse an x whose square is beyond float32: the slope of x / width has 1 / width**2 in it."""
    if float_dtype() != np.float32 or not (span := np.ptp(points.x)):
        return
    for path, term in terms(curve) if not 1 / _WIDEST <= span <= _WIDEST else ():
        if isinstance(term, Exponential | Logistic | Step) or is_peak(term):
            raise LeafwiseValueError(
                f"x spans {span:.2g}, so the derivatives of "
                f"{quoted(path) if path else 'the curve'} are beyond the range of float32.\n"
                f"Fit against x / {10 ** np.floor(np.log10(span)):g}, or pass it as float64."
            )


def _label_doubts(data: Mapping[str, Any], curve: Any, grid: Grid, labels: Labels) -> list[str]:
    """Named dimensions and groups have been paired. Any other index is paired by position."""
    leaves = labelled_leaves(curve).items()
    labelled = {path: x for path, x in leaves if not is_by_label(x, labels)} | dict(data)
    unnamed = {name: value for name, value in labelled.items() if not is_named(value)}
    return [*grid.doubts, *label_doubts(unnamed, with_columns=True)]


def _listed(selectors: str | Iterable[str]) -> list[str]:
    if isinstance(selectors, Iterable) and not isinstance(selectors, str):
        return list(selectors)
    return [] if selectors is None else [selectors]


def _check_options(options: Mapping[str, Any], kind: Noise) -> None:
    solver = minimize if isinstance(kind, LikelihoodNoise) else fit
    known = [
        p.name for p in inspect.signature(solver).parameters.values() if p.kind == p.KEYWORD_ONLY
    ]
    for name in (name for name in options if name in _OURS or name not in known):
        if name in inspect.signature(fit).parameters and name not in _OURS:
            fix = (
                f"It belongs to least squares, and noise={kind.name!r} is fitted by its likelihood."
            )
        else:
            fix = _OURS.get(name) or nearest(
                name, [*inspect.signature(fit_curve).parameters, *known]
            )
        raise LeafwiseTypeError(f"fit_curve does not take {name!r} here.\n{fix}")
    check_options(**options)


def _check_degrees(curve: Any) -> None:
    """Refuse a degree that is past the limit before even its stand-ins take any memory."""
    for path, term in terms(curve):
        if isinstance(term, Polynomial) and term.coefficients is None and term.degree >= MAX_DENSE:
            raise LeafwiseValueError(
                f"{quoted(path) if path else 'The curve'} is a Polynomial of degree "
                f"{term.degree:,}, but a fit has at most {MAX_DENSE:,} free values.\n"
                "Its first argument is the highest power of x: 1 for a line."
            )


def _check_size(one: Any, choices: Choices, kind: Noise, options: Mapping[str, Any]) -> None:
    """Refuse too many entries now, since guessing them would take longer than any fit."""
    if isinstance(kind, LikelihoodNoise) and not options.get("errors", True):
        return
    if sum(np.size(leaf) for leaf in jax.tree.leaves(one) if is_array(leaf)) > MAX_DENSE:
        params = Parameterization(one, choices.free, fixed=choices.fixed, tied=choices.tied)
        check_size(params._selection, "fit_curve forms their Jacobian", "Use a simpler curve.")


def _costs(
    start: Start, choices: Choices, points: _data.Points, kind: Noise, options: Mapping[str, Any]
) -> Any:
    """What each row comes to when fitted alone, with no fitted noise and no errors in x."""
    loss = {name: value for name, value in options.items() if name in ("loss", "loss_scale")}
    alone = choices._replace(shared=[])
    try:
        if isinstance(kind, FittedNoise | ErrorsInX):
            found = by_least_squares(start, alone, points, QUIETLY | loss)
        else:
            setting = Setting(points, kind.name, start.one, False, {})
            found = fit_once(kind, start, alone, setting, QUIETLY | loss)
    except LeafwiseValueError:  # it cannot begin; if no start can, the fit itself says why
        return np.inf
    return np.nan_to_num(np.ravel(found.cost), nan=np.inf)
