"""`fit_curve`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import numpy as np

from leafwise.curves import _data
from leafwise.curves._assigning import reassigned
from leafwise.curves._bins import bins_in, unbinned
from leafwise.curves._blocks import guessed_in_blocks
from leafwise.curves._choosing import check_suits, noise_model
from leafwise.curves._chunked import fit_curve_in_chunks, is_chunked
from leafwise.curves._constraints import free_entries, named_leaves, touched_leaves
from leafwise.curves._fitted import FittedNoise
from leafwise.curves._given import laid_out
from leafwise.curves._lines import at_best_angle
from leafwise.curves._noise import ErrorsInX, LikelihoodNoise, Noise, Poisson
from leafwise.curves._points import Points
from leafwise.curves._pointwise import check_pointwise
from leafwise.curves._redundant import Held, causal_domains, redundant
from leafwise.curves._refusals import (
    check_defined,
    check_degrees,
    check_free_count,
    check_noise_is_free,
    check_range,
    check_shared,
    check_variables,
)
from leafwise.curves._result import CurveResult
from leafwise.curves._solving import QUIETLY, Choices, by_least_squares, fit_once, with_fitted_noise
from leafwise.curves._spots import Gaussian2D
from leafwise.curves._start import Draft, Start
from leafwise.curves._storing import Setting
from leafwise.curves._table import Columns, columns
from leafwise.curves._terms import (
    NOISE,
    Composite,
    every_term,
    names_noise,
)
from leafwise.curves._units import (
    constraints_in_units,
    density_unit,
    entry_units,
    noise_units,
    priors_in_units,
    spelled_units,
)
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
    unit_of,
)
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _ignoring_float_errors, _warn
from leafwise.fitting import (
    Prior,
    check_options,
    choosing_precision,
    fit,
    in_batch_order,
    journal_of,
    minimize,
)
from leafwise.fitting.tracing import apart_by_row, flags_of
from leafwise.params import AbstractBijector, Bounds, Tie
from leafwise.tree import nearest

T = TypeVar("T")

_OURS = {
    "args": "A curve is called with x alone; close over anything else.",
    "params": "Limit values with constraints, hold them with fixed, and link them with tied.",
    "in_axes": "More axes in y make a batch; axis says which holds the points.",
    "nan_policy": "Points that are NaN are always left out.",
    "weights": "Pass standard deviations as sigma: for lmfit's weights, sigma=1 / weights.",
    "p0": "Starting values are the fields of the curve, as in shapes.Function(f, slope=1.0).",
    "bounds": "Use constraints, as in constraints={'sigma': leafwise.Bounds(0.5, 5)}.",
    "absolute_sigma": (
        "A given sigma is always taken as absolute. To rescale the errors, pass scale_errors=True."
    ),
}
"""Options of `fit` that `fit_curve` sets itself, or of other libraries, and what to do instead."""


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
    """Fit a curve to data. Starting values are guessed for the fields that are left as None.

    If you say nothing of the noise, all points count equally and the errors come from their
    scatter. A point is left out if its x, y or sigma is NaN or masked, or its sigma is infinite.

    Several arguments take *selectors*. A selector is the path of a parameter, such as
    `"line.center"`, or a pattern that matches several, such as `"*.sigma"`.

    Args:
        curve: A shape or any other model that can be called with x. A dict, list or tuple of
            curves stands for their sum. Every float in it is fitted, and so is every Python int.
        x: One value for each point, or an array with the shape of `y`. For several variables,
            pass a tuple of such arrays; the curve is then called with a tuple. For a histogram,
            pass `Bins`, and the curve is integrated over each bin.
        y: The data, real or complex. If it has axes other than `axis`, each position along them
            is a data set of its own, and the result is a batch of fits.
        data: A table, such as a pandas or Polars frame. `x`, `y`, `sigma`, `x_sigma` and `by` may
            then be the names of its columns.
        by: A column, or a list of columns, that divides the table into groups. Each group is
            fitted as one row of a batch, in sorted order.
        sigma: Known standard deviations of `y`. They are taken as absolute, and not rescaled.
        covariance: A known covariance matrix of `y`.
        noise: What kind of noise the data have. `"poisson"` is for counts. `"proportional"` fits
            a scatter of `noise.relative` times the curve, and `"combined"` adds a constant
            `noise.white` to that in quadrature. `"red"` fits independent noise, `noise.white`,
            plus noise of size `noise.red` whose correlation falls exponentially over a distance
            `noise.length` in x. With these three, any `sigma` is a known part of the independent
            noise. For any other distribution, pass a function `log_prob(y, curve)` that gives
            the log of each point's probability.
        x_sigma: Standard deviations of `x`, for orthogonal distance regression. Needs `sigma`.
        constraints: `Bounds` or a bijector for each selector. They replace the limits that a
            shape has by itself, such as a positive width.
        fixed: Selectors of the parameters to hold at their given values.
        tied: Parameters that are computed from others, as for `Parameterization`.
        priors: A prior for each selector, as for `fit`.
        shared: Selectors of the parameters that have one value for all the rows of a batch.
        axis: The axis of `y` along which the points lie, or a tuple of axes for an image. If x
            has named dimensions, as in xarray, they decide this.
        **options: Passed to `fit`, or to `minimize` if `noise` is given. Among them are `starts`,
            `loss`, `where` and `checkpoint`.

    Returns:
        A `FitResult` whose `model` is the fitted curve. It also has `predict(x)`, `residuals`,
        `band(x, level=0.95, new_points=False)`, `p_value` and `plot(ax=None, *, level=0.6827)`.
    """
    _check_options(options, noise_model(noise, sigma=sigma, covariance=covariance, x_sigma=x_sigma))
    check_degrees(curve)
    if len(bins := bins_in(x)) > 1 and axis == -1:
        axis = tuple(range(-len(bins), 0))
    given = {"curve": curve, "x": x, "y": y, "data": data, "by": by, "axis": axis, **options}
    given |= {"sigma": sigma, "x_sigma": x_sigma, "covariance": covariance, "noise": noise}
    given |= {"constraints": constraints, "tied": tied, "priors": priors}
    given |= {"fixed": _listed(fixed), "shared": _listed(shared)}
    if is_chunked(given):
        result = fit_curve_in_chunks(_in_memory, given | {"is_chunk": True})
    else:
        result = _in_memory(**given)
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
    is_chunk: bool = False,
    **options: Any,
) -> CurveResult[T]:
    """The work of `fit_curve`, which warns of nothing."""
    kind = noise_model(noise, sigma=sigma, covariance=covariance, x_sigma=x_sigma)
    x, widths = _middles(x, y, axis, data, by, x_sigma) if bins_in(x) else (x, [])
    given = {"x": x, "y": y, "sigma": sigma, "x_sigma": x_sigma, "covariance": covariance}
    counts = isinstance(kind, Poisson)
    table = columns(curve, given, data, by, axis, counts=counts)
    points, grid = _read(table, covariance, axis, where, counts=counts, is_batch=is_chunk)
    points, labels = points.in_bins(widths), table.labels(grid.batch if points.batch else [])
    row_labels = labels or Labels.plain(points.batch)
    check_suits(kind, points.form)
    check_variables(curve, points)
    check_shared(shared, points)
    check_range(curve, points)

    # What was said of the fitted noise is kept apart, since the curve is guessed without it.
    constraints = in_batch_order({} if constraints is None else constraints, row_labels)
    priors = in_batch_order(priors, row_labels)
    options["checkpoint"] = journal_of(checkpoint, bool(points.batch) and not shared)
    of_noise = {}
    if kind.units and isinstance(constraints, Mapping):
        of_noise = {k: rule for k, rule in constraints.items() if names_noise(k)}
        constraints = {k: rule for k, rule in constraints.items() if k not in of_noise}
    of_curve = [name for name in shared if not (kind.units and names_noise(name))]
    check_noise_is_free(kind, fixed)

    plain, rows = laid_out(curve, points, grid, row_labels)
    weighted = kind.weighted(points, None) if isinstance(kind, FittedNoise) else points
    x_unit, y_unit = _data.x_unit_of(table.x), unit_of(table.y)
    curve_units = x_unit, density_unit(table.x, y_unit) if widths else y_unit
    draft = Draft(plain, weighted, curve_units, rows)
    draft.check_given(fixed)
    unasked = _redundant(draft.one, fixed, tied, constraints, priors)
    draft.hold(unasked.defaults)

    units = entry_units(draft.one, curve_units, unasked.bare)
    units |= noise_units(kind.units, x_unit, y_unit)
    of_noise = constraints_in_units({NOISE: dict.fromkeys(kind.units, 1.0)}, of_noise, units)
    constraints = constraints_in_units(draft.one, constraints, units)
    constraints, by_row = apart_by_row(constraints, draft.one, points.batch)
    free = free_entries(draft.one, constraints, causal_domains(draft.one))
    choices = Choices(free, [*fixed, *unasked.entries], tied or {}, of_curve, by_row)
    check_free_count(draft.one, choices, kind, options)
    start = _start(draft, choices, points, kind, options, is_shared=bool(shared))

    variables = _data.variables_of(table.x)
    names = {name: str(unit) for name, unit in units.items()}
    if all(unit_of(each) is None for each in (*variables.values(), table.y)):
        names = spelled_units(
            draft.one, points.units, kind.units, unasked.bare, is_binned=bool(widths)
        )
    setting = Setting(points, kind.name, start.one, _is_robust(options), names)
    check_pointwise(start.one, points)
    options |= {"priors": priors_in_units(start.one, priors, units)}
    if isinstance(kind, FittedNoise):
        choices = choices._replace(shared=shared)
        result = with_fitted_noise(kind, start, choices, of_noise, setting, options)
    else:
        result = fit_once(kind, start, choices, setting, options)

    given = variables | {"y": table.y, "sigma": table.sigma, "x_sigma": table.x_sigma}
    doubts = _label_doubts(given | {"covariance": covariance}, curve, grid, row_labels)
    return result._described(labels, [*table.doubts, *doubts])


def _read(
    table: Columns, covariance: Any, axis: Any, where: Any, *, counts: bool, is_batch: bool
) -> tuple[Points, Grid]:
    """The points of a call. The rows outside `where` have none."""

    def wanted(axes: list[int]) -> Any:
        if where is None:
            return True
        labels = table.labels(axes) or Labels.plain(tuple(np.shape(table.y)[i] for i in axes))
        return flags_of(where, labels)

    axis = -1 if table.groups else axis
    points, grid = _data.read(
        *table[:4], covariance, axis, counts=counts, is_batch=is_batch, wanted=wanted
    )
    return table.described(points), grid


def _is_robust(options: Mapping[str, Any]) -> bool:
    return bool(options.get("loss", "linear") != "linear")


def _start(
    draft: Draft,
    choices: Choices,
    points: Points,
    kind: Noise,
    options: Mapping[str, Any],
    *,
    is_shared: bool,
) -> Start:
    """Guess the missing fields, and then improve on that for ties and for errors in x."""
    held = named_leaves(draft.one, choices.fixed, "fixed")
    common = named_leaves(draft.one, choices.shared, "shared")
    is_robust, counts = _is_robust(options), isinstance(kind, Poisson)
    guessed = guessed_in_blocks(
        draft, choices, held, common, options["checkpoint"], is_robust=is_robust, counts=counts
    )
    check_defined(guessed, points)

    def costs(trial: Start) -> Any:
        return _costs(draft.as_start(trial, set()), choices, draft.points, kind, options)

    if choices.tied and draft.alike:
        guessed = reassigned(guessed, draft.alike, choices.tied, points, costs)
    may_turn = not (choices.tied or is_shared or is_robust) and options.get("max_steps") != 0
    if isinstance(kind, ErrorsInX) and may_turn:
        guessed = at_best_angle(guessed, points, choices.free, choices.fixed)
    return draft.as_start(guessed, common - held)


def _middles(x: Any, y: Any, axis: Any, data: Any, by: Any, x_sigma: Any) -> tuple[Any, list[Any]]:
    """The middles of the bins, which stand for x, and their widths."""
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


def _redundant(one: Any, fixed: list[str], tied: Any, *rules: Any) -> Held:
    """The entries that no data could determine. `rules` are the constraints and the priors."""
    if not any(isinstance(term, Composite | Gaussian2D) for _, term in every_term(one)):
        return Held([], {}, [])
    tied = tied if isinstance(tied, Mapping) else {}
    pinned = touched_leaves(one, fixed, "fixed") | touched_leaves(one, list(tied), "tied")
    named = {name for each in rules if isinstance(each, Mapping) for name in each}
    return redundant(one, pinned, named, tied)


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


def _costs(
    start: Start, choices: Choices, points: Points, kind: Noise, options: Mapping[str, Any]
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
