"""`fit` and `minimize`."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from jax.sharding import Mesh

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting._inputs import take_apart
from leafwise.fitting._losses import LOSSES
from leafwise.fitting._mesh import check_mesh
from leafwise.fitting._objective import MAX_DENSE, Method
from leafwise.fitting._problem import Problem
from leafwise.fitting._result import FitResult
from leafwise.fitting._run import is_large, run
from leafwise.fitting._screening import screened
from leafwise.fitting._solver import Settings
from leafwise.params import Free, Parameterization
from leafwise.tree import quoted

T = TypeVar("T")


def fit(
    residuals: Callable[..., Any],
    model: T,
    params: Parameterization | Free | None = None,
    *,
    args: Sequence[Any] = (),
    loss: Literal["linear", "soft_l1", "huber", "cauchy", "arctan"] = "linear",
    loss_scale: float = 1.0,
    scale_errors: bool = True,
    nan_policy: Literal["raise", "omit"] = "raise",
    max_steps: int | None = None,
    tolerance: float | None = None,
    errors: bool = True,
    in_axes: Any = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> FitResult[T]:
    """Minimise the sum of squares of `residuals(model, *args)`, within bounds.

    A fit that fails, or has undetermined parameters, returns its best point and warns once.

    Args:
        residuals: Returns any tree of real or complex arrays. It is traced afresh on every call,
            and compiled only when that trace is new.
        model: Any pytree, holding the starting values.
        params: A `Parameterization`, or anything its `free` takes. None frees every floating leaf.
        args: Lists of numbers and pandas Series become arrays, and masked values NaN. Floats are
            traced; ints, bools, strings and callables are static.
        loss: A robust loss, as in SciPy. Any but `"linear"` uses the sandwich covariance.
        loss_scale: The size of residual at which a robust loss sets in.
        scale_errors: Multiply the covariance by `cost / dof`. Turn it off when the residuals are
            already divided by known errors.
        nan_policy: `"omit"` drops the residuals that are NaN at the start.
        max_steps: 5,000 by default.
        tolerance: Stop this many standard errors from the optimum, or where rounding ends progress.
            By default 1e-8; 1e-5 in a batch; 3e-4 in float32.
        errors: Whether to compute errors and the covariance.
        in_axes: As for `jax.vmap(residuals)`, model first. Makes a batch of independent fits.
        mesh: Spreads a batch over devices and processes.
        progress: None shows a bar for long work in a terminal or notebook.
    """
    _check_choice("loss", loss, list(LOSSES))
    _check_choice("nan_policy", nan_policy, ["raise", "omit"])
    _check_positive("loss_scale", loss_scale)
    scaled = bool(scale_errors) and loss == "linear"
    method = Method(loss, nan_policy == "omit", bool(errors), scaled)
    _check_limits(max_steps, tolerance, mesh)
    problem = screened(residuals, take_apart(model, args, in_axes), params, residuals=True)
    _check_size(problem, "fit forms their Jacobian", "Use minimize with errors=False.")
    settings = _settings(problem, max_steps, tolerance, loss_scale)
    return run(problem, method, settings, mesh, progress)


def minimize(
    negative_log_likelihood: Callable[..., Any],
    model: T,
    params: Parameterization | Free | None = None,
    *,
    args: Sequence[Any] = (),
    optimizer: Any = None,
    max_steps: int | None = None,
    tolerance: float | None = None,
    errors: bool = True,
    in_axes: Any = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> FitResult[T]:
    """Minimise the real scalar `negative_log_likelihood(model, *args)`, within bounds.

    The covariance is the inverse Hessian, so halve a chi-square or a deviance. The arguments that
    are not listed here are those of `fit`.

    Args:
        negative_log_likelihood: The objective.
        optimizer: Any Optax optimiser, which sees the coordinates as one vector. The default is a
            trust-region Newton method, and SciPy's L-BFGS-B above 200 coordinates.
        max_steps: 5,000 Newton steps by default, or 20,000 of a first-order method.
        tolerance: As for `fit`, but 1e-3 by default for a first-order method.
        errors: With False, memory is linear in the number of free values.
    """
    _check_limits(max_steps, tolerance, mesh)
    if optimizer is not None and not all(hasattr(optimizer, name) for name in ("init", "update")):
        raise LeafwiseTypeError(
            f"optimizer must be an Optax optimiser, but got {optimizer!r}.\n"
            "Pass one such as optax.adam(0.01), or None for the default."
        )
    inputs = take_apart(model, args, in_axes)
    problem = screened(negative_log_likelihood, inputs, params, residuals=False)
    if errors:
        _check_size(problem, "errors need their covariance", "Pass errors=False.")
    elif inputs.rows is not None and optimizer is None:
        _check_size(problem, "a batch forms their Hessian", "Pass an optimizer, or loop.")
    if optimizer is not None or is_large(problem):
        max_steps = 20_000 if max_steps is None else max_steps
        tolerance = tolerance or 1e-3
    settings = _settings(problem, max_steps, tolerance, 1.0)
    return run(problem, Method(errors=bool(errors), optimizer=optimizer), settings, mesh, progress)


def _settings(problem: Problem, max_steps: Any, tolerance: Any, loss_scale: Any) -> Settings:
    chart, real = problem.selection.solver_chart, problem.dtype.type
    if tolerance is None:
        narrow = max(problem.eps, *(block.eps.max() for block in chart.blocks)) > 1e-10
        tolerance = 3e-4 if narrow else 1e-8 if problem.inputs.rows is None else 1e-5
    steps = np.int32(5000 if max_steps is None else min(max_steps, 2**31 - 2))
    lower, upper = chart.box.astype(problem.dtype)
    return Settings(lower, upper, real(tolerance), steps, real(loss_scale))


def _check_size(problem: Problem, because: str, fix: str) -> None:
    if (size := problem.selection.solver_chart.size) > MAX_DENSE:
        slots = problem.selection.reference.slots
        largest = max(problem.selection.free, key=lambda entries: entries.positions.size)
        raise LeafwiseValueError(
            f"There are {size:,} free coordinates, {largest.positions.size:,} of them in "
            f"{quoted(slots[largest.leaf].path)}, but {because}, which limits them to "
            f"{MAX_DENSE:,}.\n{fix} If that leaf is data, list it in fixed=."
        )


def _check_choice(name: str, value: Any, choices: list[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise LeafwiseValueError(
            f"{name} is {value!r}.\nChoose one of {', '.join(map(repr, choices))}."
        )


def _check_positive(name: str, value: Any) -> None:
    number = (
        value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
    )
    if not isinstance(number, numbers.Real) or not 0 < float(number) < math.inf:
        raise LeafwiseValueError(f"{name} is {value!r}.\nPass a positive, finite number.")


def _check_limits(max_steps: Any, tolerance: Any, mesh: Any) -> None:
    whole = isinstance(max_steps, numbers.Integral) and not isinstance(max_steps, bool)
    if max_steps is not None and not (whole and max_steps >= 0):
        raise LeafwiseValueError(f"max_steps is {max_steps!r}.\nPass a whole number from 0 up.")
    if tolerance is not None:
        _check_positive("tolerance", tolerance)
    check_mesh(mesh)
