"""The arguments of SciPy's `curve_fit`, checked and put in leafwise's terms."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from leafwise.data import as_floats, step_unit, unit_of
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.solvers import Array
from leafwise.tree import nearest

_RENAMED = {"maxfev": "max_steps", "max_nfev": "max_steps", "loss": "loss", "f_scale": "loss_scale"}

_NEEDLESS = frozenset(
    """Dfun col_deriv diag diff_step epsfcn factor ftol gtol jac_sparsity tr_options tr_solver
    verbose workers x_scale xtol""".split()  # noqa: SIM905
)
"""These tune SciPy's solvers. Ours scales itself, and stops by the size of the errors."""


class CurveFitData(NamedTuple):
    """`y` has the batch's axes and then the points', and `sigma` broadcasts against it.

    Attributes:
        whitener: Multiplies the residuals, if they have a covariance matrix.
        omits: Whether NaN in `y` is a point to leave out.
    """

    x: Any
    y: Array
    sigma: Array | None
    whitener: Array | None
    omits: bool


def options_of(kwargs: Mapping[str, Any], method: Any, is_bounded: bool) -> dict[str, Any]:
    """Those for `fit`."""
    if method not in (None, "lm", "trf", "dogbox"):
        raise LeafwiseValueError(f"method is {method!r}.\nPass 'lm', 'trf', 'dogbox' or None.")
    if method == "lm" and is_bounded:
        raise LeafwiseValueError("Method 'lm' only works without bounds.\nLeave method out.")
    if "args" in kwargs:
        raise LeafwiseValueError("'args' is not supported.\nLet f close over what else it needs.")
    for name in kwargs.keys() - _RENAMED.keys() - _NEEDLESS:
        fix = nearest(name, [*_RENAMED, *_NEEDLESS])
        raise LeafwiseTypeError(f"curve_fit got an unexpected keyword argument {name!r}.\n{fix}")
    options = {ours: kwargs[name] for name, ours in _RENAMED.items() if name in kwargs}
    steps = options.pop("max_steps", None)
    return options | {"max_steps": int(steps) if steps else None}


def names_of(f: Callable[..., Any], p0: Array | None) -> list[str]:
    """A name for each parameter, which is that in the signature of `f` if it has one."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except ValueError:  # a built-in may have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    count = len(names) if p0 is None else p0.shape[-1]
    if not count:
        raise LeafwiseValueError(
            "Unable to determine number of fit parameters.\nGive a start for each in p0."
        )
    return names[:count] if count <= len(names) else [f"p{i}" for i in range(count)]


def limits_of(bounds: Any, count: int) -> Array:
    """The lower and the upper limit of each parameter."""
    pair = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    try:
        lower, upper = (np.broadcast_to(np.asarray(end, float), count) for end in pair)
    except (TypeError, ValueError):
        raise LeafwiseValueError(
            f"bounds is {bounds!r}, but there are {count} parameters.\n"
            "Pass (lower, upper), each a number or one for each parameter."
        ) from None
    if (bad := np.flatnonzero(~(lower < upper))).size:
        raise LeafwiseValueError(
            f"Each lower bound must be strictly less than each upper bound, but parameter {bad[0]} "
            f"has ({lower[bad[0]]}, {upper[bad[0]]}).\nTo hold it, let f close over its value."
        )
    return np.stack([lower, upper])


def feasible_start(limits: Array) -> Array:
    """SciPy's: the middle of two limits, 1 inside a single one, and otherwise 1."""
    (lower, upper), (has_lower, has_upper) = limits, np.isfinite(limits)
    starts = (lower + upper) / 2, lower + 1, upper - 1
    return np.asarray(np.select([has_lower & has_upper, has_lower, has_upper], starts, 1.0))


def read_points(xdata: Any, ydata: Any) -> tuple[Any, Array]:
    """Both as floats, with NaN for what is masked. An x that is no array goes to f as it is."""
    if isinstance(xdata, list | tuple | np.ndarray | jax.Array):
        xdata = as_floats(xdata, "xdata", unit_of(xdata))
    y = np.atleast_1d(as_floats(ydata, "ydata", unit_of(ydata)))
    if not y.size:
        raise LeafwiseValueError("`ydata` must not be empty!\nPass the points to fit.")
    return xdata, y


def omits_gaps(nan_policy: Any, check_finite: bool | None, given: Mapping[str, Any]) -> bool:
    """Whether NaN is to be left out. Refuses it if the options say so. A mask always hides."""
    if nan_policy not in (None, "raise", "omit"):
        raise LeafwiseValueError(f"nan_policy is {nan_policy!r}.\nPass 'raise', 'omit' or None.")
    is_checked = nan_policy is None if check_finite is None else check_finite
    for name, value in given.items():
        if name == "xdata" and not isinstance(value, list | tuple | np.ndarray | jax.Array):
            continue
        values = as_floats(value, name, unit_of(value))
        is_bad = ~np.isfinite(values) if is_checked else np.isnan(values) & (nan_policy == "raise")
        if (is_bad := is_bad & ~np.ma.getmask(value)).any():
            at = tuple(np.argwhere(is_bad)[0].tolist())
            raise LeafwiseValueError(
                f"{name} must not contain infs or NaNs, but {name}{list(at)} is {values[at]}.\n"
                "To leave out the points that are NaN, pass nan_policy='omit'."
            )
    return nan_policy == "omit" or any(map(np.ma.is_masked, given.values()))


def data_of(x: Any, y: Array, sigma: Any, unit: Any, axes: int, omits: bool) -> CurveFitData:
    """The data of a function that returns the last `axes` of `y`."""
    points, covariance = y.shape[y.ndim - axes :], None
    if sigma is not None:
        sigma = as_floats(sigma, "sigma", step_unit(unit) if unit_of(sigma) else None, of="ydata")
        # As many rows as points give the rows' errors the shape of a covariance matrix.
        if sigma.shape == points * 2 and (y.shape != sigma.shape or np.allclose(sigma, sigma.T)):
            sigma, covariance = None, sigma
        elif sigma.size != 1 and sigma.shape not in (points, y.shape):
            raise LeafwiseValueError(
                f"`sigma` has incorrect shape {sigma.shape}, for ydata of shape {y.shape}.\n"
                "Pass a number, one for each point, or the points' covariance matrix."
            )
        else:
            sigma = np.broadcast_to(sigma.reshape(()), points) if sigma.size == 1 else sigma
    if omits and axes == 1 and np.shape(x)[-1:] == points:
        # As in SciPy, f never sees a point that no row has.
        x = as_floats(x, "xdata", unit_of(x))
        is_kept = ~np.isnan(x.reshape(-1, *points)).any(axis=0)
        is_kept &= ~np.isnan(y.reshape(-1, *points)).all(axis=0)
        x, y = x[..., is_kept], y[..., is_kept]
        sigma = None if sigma is None else sigma[..., is_kept]
        covariance = None if covariance is None else covariance[np.ix_(is_kept, is_kept)]
    if sigma is not None and (is_zero := (sigma == 0) & ~np.isnan(y)).any():
        raise LeafwiseValueError(
            f"sigma is 0 at ydata{np.argwhere(is_zero)[0].tolist()}.\nAn error must not be zero. "
            "To leave a point out, make its sigma infinite."
        )
    if covariance is not None and omits and np.isnan(y).any():
        raise LeafwiseValueError(
            "The rows lack different points, so one covariance matrix cannot serve them all.\n"
            "Fit such rows one at a time."
        )
    return CurveFitData(x, y, sigma, None if covariance is None else _whitener(covariance), omits)


def _whitener(covariance: Array) -> Array:
    try:
        return np.linalg.inv(np.linalg.cholesky(covariance))
    except np.linalg.LinAlgError as error:
        raise LeafwiseValueError(
            "`sigma` must be positive definite.\nA matrix is taken for the points' covariance."
        ) from error
