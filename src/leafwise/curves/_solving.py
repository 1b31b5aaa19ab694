"""From a start and a noise model to a result: one call of `fit` or `minimize`, or several."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from leafwise.curves._choosing import NOISES
from leafwise.curves._constraints import free_entries, inside, limits_of, named_leaves
from leafwise.curves._data import refuse_where
from leafwise.curves._evaluation import arguments
from leafwise.curves._features import Floats
from leafwise.curves._fitted import FittedNoise, restriction
from leafwise.curves._noise import KnownSigma, LikelihoodNoise, Noise
from leafwise.curves._points import Points, flat, float_dtype
from leafwise.curves._result import CurveResult
from leafwise.curves._start import Start, within_rows
from leafwise.curves._storing import Setting
from leafwise.curves._terms import NOISE, names_noise, with_noise, without_noise
from leafwise.errors import LeafwiseValueError
from leafwise.fitting import fit, minimize, without_warning
from leafwise.fitting.results import FitRecord, SharedRecord
from leafwise.fitting.tracing import ByRow, RowBounds, apart_by_row
from leafwise.params import Parameterization
from leafwise.tree import walk

QUIETLY = {"errors": False, "progress": False}
"""The options of a fit that only serves another."""

_NEAR_ENOUGH = 1e-3
"""In errors from the maximum. There log L is within a millionth of it."""


class Choices(NamedTuple):
    """What the user said of the entries of a model."""

    free: Mapping[str, Any]
    fixed: list[str]
    tied: Mapping[str, Any]
    shared: list[str]
    by_row: RowBounds


def fit_once(
    kind: Noise,
    start: Start,
    choices: Choices,
    setting: Setting,
    options: Mapping[str, Any],
    given: tuple[dict[str, Any], dict[str, Any]] | None = None,
) -> CurveResult[Any]:
    """One fit, which warns of nothing: its result holds what is suspect.

    `given` are the objective's data and their axes, if they are more than the points.
    """
    points, like = setting.points, setting.like
    common = Parameterization(start.one, choices.free, fixed=choices.fixed, tied=choices.tied)
    params: Any = ByRow(common, choices.by_row)
    data, axes = given or arguments(kind, points)
    in_axes = (start.axes(), axes) if points.batch else None
    options = {"args": (data,), "in_axes": in_axes, "shared": choices.shared, **options}
    used = flat(points.used)
    has_points = used.any(axis=1)
    options["where"] = has_points if points.batch else None
    function = kind.checked if isinstance(kind, LikelihoodNoise) else kind.residuals

    def objective(model: Any, data: Any) -> Any:
        if kind.units:
            return function(without_noise(model, like), model[NOISE], data)
        return function(model, None, data)

    if isinstance(kind, LikelihoodNoise):
        found = without_warning(minimize)(objective, start.model(), params, **options)
    else:
        options.setdefault("scale_errors", not kind.is_known)
        options["nan_policy"] = "raise" if (used.all(axis=1) == has_points).all() else "omit"
        found = without_warning(fit)(objective, start.model(), params, **options)
    if len(points.batch) > 1:
        found = found.reshape(*points.batch)
    return CurveResult(found._record, found._refitter, setting)


def by_least_squares(
    start: Start, choices: Choices, points: Points, options: Mapping[str, Any]
) -> CurveResult[Any]:
    """The fit that knows nothing of the noise but any `sigma`."""
    kind = NOISES[Noise.name if points.sigma is None else KnownSigma.name]
    return fit_once(kind, start, choices, Setting(points, kind.name, start.one, False, {}), options)


def with_fitted_noise(
    kind: FittedNoise,
    start: Start,
    choices: Choices,
    constraints: Mapping[str, Any],
    setting: Setting,
    options: Mapping[str, Any],
) -> CurveResult[Any]:
    """The fit of the curve and its noise. `constraints` are those of the noise."""
    points = setting.points
    of_curve = choices._replace(shared=[name for name in choices.shared if not names_noise(name)])
    rough = {"progress": False, "scale_errors": False, "starts": options.get("starts", 1)}
    rough["checkpoint"] = options["checkpoint"]
    if isinstance(priors := options.get("priors"), Mapping):
        priors = {name: prior for name, prior in priors.items() if not names_noise(name)}
        # The weights are known only up to a factor, which matters once there is a prior.
        rough |= {"priors": priors, "scale_errors": True} if priors else {}
    fitted, moved = None, start
    for _ in range(kind.rounds):
        first = by_least_squares(moved, of_curve, kind.weighted(points, fitted), rough)
        fitted, moved = first._fitted, _carried_on(moved, first, of_curve.shared)
    refuse_where(
        kind.is_noiseless(points, fitted) & points.used,
        points.y,
        "y",
        f"The curve is 0 there, so noise={kind.name!r} would give that point an error of 0. Make "
        "its y NaN to leave it out, or pass as sigma the smallest error that a point can have.",
    )

    is_exact = ~first._is_noisy & (points.sigma is None)
    if is_exact.all() and points.used.any() and (choices.shared or not points.batch):
        raise LeafwiseValueError(
            f"The curve passes through every point, so noise={kind.name!r} has no scatter to fit.\n"
            "Leave out noise, or give more points than the curve has free entries."
        )

    natural = {f"{NOISE}.{name}": rule for name, rule in kind.domain(points).items()}
    ones = {NOISE: dict.fromkeys(kind.units, 1.0)}
    constraints, by_row = apart_by_row(constraints, ones, points.batch)
    free = free_entries(ones, constraints, natural)
    limits = {path.partition(".")[2]: v for path, v in limits_of(walk(ones), free).items()}
    # The likelihood of an exact row has no maximum, so it is not begun.
    sizes = {
        name: np.where(is_exact, np.nan, inside(values, limits.get(name))).astype(float_dtype())
        for name, values in kind.start(points, first._fitted).items()
    }
    start = within_rows(_with_sizes(moved, sizes, choices.shared, points), by_row)
    tied = {k: _of_curve(t, setting.like) if callable(t) else t for k, t in choices.tied.items()}
    choices = choices._replace(
        free={**choices.free, **free}, tied=tied, by_row={**choices.by_row, **by_row}
    )

    data, axes = given = arguments(kind, points, _restriction(kind, first, sizes, points))
    more = {name: array.astype(float_dtype()) for name, array in kind.within(limits).items()}
    data, axes = data | more, axes | dict.fromkeys(more)
    result = fit_once(kind, start, choices, setting, options, (data, axes))

    # Models compare by the greatest plain likelihood, which the same compiled code finds.
    data_alone = data | {"shares": np.zeros_like(data["shares"])}
    briefly = {**options, **QUIETLY, "starts": 1, "tolerance": _NEAR_ENOUGH}
    start = _carried_on(start, result, choices.shared)
    plain = fit_once(kind, start, choices, setting, briefly, (data_alone, axes))
    has_prior = any(map(names_noise, options.get("priors") or ()))
    return CurveResult(
        _with_noise_dof(kind, result, *given, has_prior=has_prior),
        result._refitter,
        setting.with_surplus(result._record, plain._record),
        plain._refitter,
    )


def _of_curve(tie: Callable[[Any], Any], like: Any) -> Callable[[Any], Any]:
    return lambda model: tie(without_noise(model, like))


def _carried_on(start: Start, result: CurveResult[Any], shared: list[str]) -> Start:
    """The start with a result's values in it, wherever that has any."""
    given = {leaf.path: leaf.value for leaf in walk(start.model()).leaves()}
    shapes = {leaf.path: np.shape(leaf.value) for leaf in walk(start.one).leaves()}
    rows, common = dict(start.rows), dict[str, Any]()
    one_start = named_leaves(start.one, shared, "shared")
    for path, values in result.values.items():
        has_rows = values.ndim > len(shapes[path])
        fitted = values.reshape(-1, *shapes[path]) if has_rows else values
        fitted = np.where(np.isnan(fitted), given[path], fitted).astype(fitted.dtype)
        if has_rows and path in one_start:  # a leaf that is partly shared
            fitted, has_rows = np.median(fitted, axis=0), False
        (rows if has_rows else common)[path] = fitted
    return Start(Start(start.one, common).model(), rows)


def _with_sizes(curve: Start, sizes: dict[str, Floats], shared: list[str], points: Points) -> Start:
    """The start of the curve, with each row's noise beside it."""
    one = with_noise(curve.one, dict.fromkeys(sizes, 1.0))
    common = named_leaves(one, shared, "shared")
    rows = {f"{NOISE}.{name}": values for name, values in sizes.items()}
    single = {
        path: np.nanmedian(rows.pop(path))
        for path in list(rows)
        if not points.batch or path in common
    }
    return Start(Start(one, single).model(), curve.rows | rows)


def _restriction(
    kind: FittedNoise, first: CurveResult[Any], sizes: dict[str, Floats], points: Points
) -> dict[str, Floats]:
    """From the tangents of a first fit, in the shape of the batch."""
    tangents = first._tangents
    plain = np.where(flat(points.used)[:, None], tangents, 0)
    more = {"columns": plain, "fitted": flat(first._fitted)} | sizes
    more = {name: array.reshape(points.batch + array.shape[1:]) for name, array in more.items()}

    def whitened(curve: Any, _: None, data: Any) -> Any:
        noise = {name: data[name] for name in sizes}
        return kind.whitened(noise, data, data["fitted"], data["columns"])[0]

    standard = first._each(whitened, *arguments(kind, points, more)).reshape(plain.shape)
    record = first._record
    shared = 0 if record.batch is record else record.estimates.kinds.shape[1]
    found = restriction(plain, np.nan_to_num(standard, posinf=0, neginf=0), shared)
    return {name: array.reshape(points.batch + array.shape[1:]) for name, array in found.items()}


def _with_noise_dof(
    kind: FittedNoise, result: CurveResult[Any], data: Any, axes: Any, *, has_prior: bool
) -> FitRecord:
    """With Satterthwaite's degrees of freedom: 2 over the variance of a squared error's log."""
    record, points, shares = result._record, result._points, flat(data["shares"])
    variances = np.zeros(shares.shape)
    if record.has_errors and (has_prior or len(kind.units) > 1 or points.sigma is not None):
        variances = np.sum(result._along(kind.log_precisions, data, axes) ** 2, axis=1)

    def dof(totals: Callable[[Any], Any]) -> Floats:
        absorbed = totals(shares.sum(axis=1))
        most = np.maximum(totals(flat(points.used).sum(axis=1)) - absorbed, 0)
        found = np.maximum(2 * absorbed / totals(np.sum(shares * variances, 1)), 1)
        # A prior on the noise can tell more of it than all the points do. One is taken off, as
        # the 1 / size in a log-normal density bends the cost like a point, and tells nothing.
        informed = np.where(has_prior & np.isfinite(found), found - 1, 0)
        return np.asarray(np.maximum(np.fmin(found, most), informed))

    if isinstance(record, SharedRecord) and not any(map(names_noise, result.names)):
        each = dof(np.asarray)  # every row has noise of its own
        record = dataclasses.replace(record, own=record.own.with_noise_dof(each))
        return record.with_noise_dof(each.sum())
    return record.with_noise_dof(dof(result._totals))
