"""`curve_fit`, with SciPy's signature and returns."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.data import unit_of
from leafwise.errors import (
    LeafwiseRuntimeError,
    LeafwiseTypeError,
    LeafwiseValueError,
    LeafwiseWarning,
    _ignoring_float_errors,
    _warn,
)
from leafwise.fitting import _scipy_arguments as arguments
from leafwise.fitting._api import fit, without_warning
from leafwise.fitting._precision import always_in_float64
from leafwise.fitting.objectives import LeastSquares
from leafwise.fitting.results import FitResult, faults
from leafwise.functions import SAME_CURVE, call
from leafwise.params import Bounds
from leafwise.solvers import Array, Curvature, Status
from leafwise.tree import kind_name

FOUND, NOT_FOUND = 1, 5
"""MINPACK's values of `ier` for a cost that has settled, and for too many calls."""


@always_in_float64
@_ignoring_float_errors
def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-np.inf, np.inf),
    method: Literal["lm", "trf", "dogbox"] | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: Literal["raise", "omit"] | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Fit `f(xdata, *params)` to `ydata` and return `popt, pcov`, like `scipy.optimize.curve_fit`.

    If `ydata` has more axes than `f` returns, the leading ones make a batch of fits. `popt` and
    `pcov` then have those axes in front, and `p0` and `sigma` may have them too. A fit of a batch
    that fails gives NaN, and raises nothing.

    `method`, `jac` and the options that tune SciPy's solvers are accepted but not needed. `maxfev`
    and `max_nfev` limit the steps. `loss` and `f_scale` choose a robust loss.

    Raises:
        ValueError: For data that are not finite, and for options that cannot be used.
        TypeError: If there are fewer points than parameters.
        RuntimeError: If a single fit finds no minimum.
    """
    if not callable(f):
        raise LeafwiseTypeError(f"f is a {kind_name(f)}.\nPass a function of (x, *parameters).")
    start = None if p0 is None else np.atleast_1d(np.asarray(p0, float))
    start = start.ravel() if start is not None and np.ndim(ydata) == 1 else start
    names = arguments.names_of(f, start)
    limits = arguments.limits_of(bounds, len(names))
    start = arguments.feasible_start(limits) if start is None else start
    is_bounded = bool(np.isfinite(limits).any())
    options = arguments.options_of(kwargs, method, is_bounded)
    is_minpack = method == "lm" or not (method or is_bounded)
    x, y = arguments.read_points(xdata, ydata)
    omits = arguments.omits_gaps(nan_policy, check_finite, {"xdata": xdata, "ydata": ydata})
    first = np.clip(start.reshape(-1, len(names))[0], *limits)
    x = _indexable(f, x, xdata, first)
    axes = 1 if y.ndim == 1 else min(max(np.ndim(_values(f, x, first)), 1), y.ndim)
    data = arguments.data_of(x, y, sigma, unit_of(ydata), axes, omits)
    batch, count = y.shape[:-axes], math.prod(data.y.shape[-axes:])
    if is_minpack and count < len(names):
        raise LeafwiseTypeError(
            f"The number of func parameters={len(names)} must not exceed the number of data "
            f"points={count}.\nGive more points, or fit fewer parameters."
        )
    if start.size != len(names) and start.shape[:-1] != batch:
        raise LeafwiseValueError(
            f"p0 has shape {start.shape}, but the batch has shape {batch}.\n"
            "Give a start for each parameter, or those for each fit."
        )
    free = {
        name: Bounds(*ends) if is_bounded else None
        for name, ends in zip(names, limits.T, strict=True)
    }
    options |= {"scale_errors": not absolute_sigma, "nan_policy": "omit" if omits else "raise"}
    result = _fitted(f, data, batch, start, free, options)
    popt, pcov, is_found = _outcome(result, batch, _misled_by_gaps(f, data, result))
    if not full_output:
        return popt, pcov
    information = {"nfev": result.steps + 1, "fvec": _misses(f, data, popt)}
    if is_minpack and not batch:
        information |= _factorisation(result)
    ier = np.where(is_found, FOUND, NOT_FOUND)
    return popt, pcov, information, result.message, ier if batch else int(ier)


def _indexable(f: Callable[..., Any], x: Any, given: Any, start: Array) -> Any:
    """Whole numbers become floats, as in SciPy, unless the function indexes with them."""
    if isinstance(given, np.ndarray) and given.dtype.kind in "iu":
        try:
            _values(f, x, start)
        except IndexError:
            return given
    return x


def _values(f: Callable[..., Any], x: Any, parameters: Array) -> Any:
    return call(lambda x, values: f(x, *values), {"xdata": x, "": list(parameters)}, holds=f)


def _residuals(values: Any, y: Any, sigma: Any, whitener: Any) -> Any:
    misses = values - y
    return (
        whitener @ misses
        if whitener is not None
        else misses
        if sigma is None
        else misses * (1 / sigma)
    )


def _fitted(
    f: Callable[..., Any],
    data: arguments.CurveFitData,
    batch: tuple[int, ...],
    start: Array,
    free: dict[str, Bounds | None],
    options: dict[str, Any],
) -> FitResult[Any]:
    shape, is_array = data.y.shape[len(batch) :], isinstance(data.x, np.ndarray)

    def one_for_each(x: Any, model: Any) -> Any:
        values = f(x if is_array else data.x, *model.values())
        _check_returned(values, shape)
        return (
            values
            if isinstance(values, jax.Array) and values.shape == shape
            else np.ones(shape) * values
        )

    def residuals(model: Any, xdata: Any, *rest: Any) -> Any:
        given, like = {"xdata": xdata, "": model}, np.broadcast_to(0.0, shape)
        return _residuals(call(one_for_each, given, returns=like, holds=f), *rest)

    def rows(array: Any, own: int) -> tuple[Any, int | None]:
        if not batch or array is None or array.ndim <= own:
            return array, None
        return array.reshape(-1, *array.shape[-own:]), 0

    (y, _), (sigma, sigma_axis) = rows(data.y, len(shape)), rows(data.sigma, len(shape))
    starts, start_axis = rows(start.ravel() if start.size == len(free) else start, 1)
    result = without_warning(fit)(
        residuals,
        OrderedDict(zip(free, starts.T, strict=True)),
        free,
        args=(data.x if is_array else None, y, sigma, data.whitener),
        in_axes=(start_axis, None, 0, sigma_axis, None) if batch else None,
        **options,
    )
    return result.reshape(*batch) if len(batch) > 1 else result


def _check_returned(values: Any, shape: tuple[int, ...]) -> None:
    if values is None or np.shape(values) not in ((), (1,), shape) or np.iscomplexobj(values):
        raise LeafwiseValueError(
            f"f returns a {kind_name(values)} of shape {np.shape(values)}, but a row of ydata has "
            f"shape {shape}.\nReturn one real number for each point."
        )


def _outcome(
    result: FitResult[Any], batch: tuple[int, ...], doubts: list[str]
) -> tuple[Array, Array, NDArray[np.bool_]]:
    """`popt`, `pcov` and which fits ended on a solution. Raises and warns as SciPy would."""
    record = result._record
    found = record.estimates
    # An entry that runs off, or follows noise, leaves the cost as low as it can be.
    is_found = np.isin(found.status, (Status.CONVERGED, Status.WEAK_SIGNAL))
    is_found |= (found.status == Status.STALLED) & (found.culprit >= 0)
    if not batch and not is_found.all():
        raise LeafwiseRuntimeError(f"Optimal parameters not found: {result.message}")
    # As in SciPy, an entry on a bound has a variance too.
    factor = np.where(found.kinds[:, None] == Curvature.DETERMINED, found.factor, 0)
    popt, pcov = np.where(is_found[:, None], found.values, np.nan), factor @ factor.mT
    is_lacking = ~np.isfinite(pcov).all(axis=(1, 2)) | (
        found.undetermined | found.switched_off
    ).any(axis=1)
    is_unknown = is_lacking & is_found
    pcov[is_unknown], pcov[~is_found] = np.inf, np.nan
    first = ["Covariance of the parameters could not be estimated."] * bool(is_unknown.any())
    if doubts := [*first, *faults(record), *doubts]:
        from scipy.optimize import OptimizeWarning  # slow to import

        both = type("OptimizeWarning", (OptimizeWarning, LeafwiseWarning), {})
        _warn("\n".join(doubts), category=both)
    return record.shaped(popt), record.shaped(pcov), record.shaped(is_found)


def _misled_by_gaps(
    f: Callable[..., Any], data: arguments.CurveFitData, result: FitResult[Any]
) -> list[str]:
    """SciPy would drop the x of a row's missing points, but the rows of a batch share theirs."""
    record = result._record
    if not (
        data.omits
        and np.shape(data.x)[-1:] == data.y.shape[-1:]
        and data.y.shape[:-1] == record.shape
    ):
        return []
    gaps = np.isnan(data.y).reshape(record.count, -1) & record.began[:, None]
    for row in {int(x.argmax()) for x in (gaps[:, 0], gaps[:, -1], gaps.sum(axis=1)) if x.any()}:
        values, kept = record.estimates.values[row], ~gaps[row]
        whole = np.broadcast_to(_values(f, data.x, values), kept.shape)[kept]
        with contextlib.suppress(TypeError, ValueError):  # it cannot do without them
            if np.abs(_values(f, data.x[..., kept], values) - whole).max() > SAME_CURVE * np.ptp(
                whole
            ):
                return [
                    "f uses xdata as a whole, as with x[0] or x.mean(). In a batch it still sees "
                    "the x of a row's missing points, so such rows differ from SciPy's. Fit them "
                    "alone."
                ]
    return []


def _misses(f: Callable[..., Any], data: arguments.CurveFitData, popt: Array) -> Array:
    misses = np.full(data.y.shape, np.nan)
    sigma = None if data.sigma is None else np.broadcast_to(data.sigma, data.y.shape)
    for row in np.ndindex(popt.shape[:-1]):
        if np.isfinite(popt[row]).all():
            values = np.asarray(_values(f, data.x, popt[row]), float)
            own = None if sigma is None else sigma[row]
            misses[row] = _residuals(values, data.y[row], own, data.whitener)
    return misses


def _factorisation(result: FitResult[Any]) -> dict[str, Any]:
    """MINPACK's pivoted QR factorisation of the Jacobian at the solution."""
    from scipy.linalg import qr  # slow to import

    assert result._refitter is not None
    function, entries, _ = result._refitter.first_fit()
    assert isinstance(function.cost, LeastSquares)
    *columns, misses = function.cost.expansion(function.block, np.zeros(1, int), entries[:, None])[
        0
    ]
    q, r, order = qr(np.transpose(columns), mode="economic", pivoting=True)
    fjac = np.pad(r.T, ((0, 0), (0, len(misses) - len(r))))
    return {"fjac": fjac, "ipvt": order, "qtf": q.T @ misses}
