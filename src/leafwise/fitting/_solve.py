"""`solve`: a fit that is one step of a larger program."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import _ignoring_float_errors, _warn
from leafwise.fitting._api import _options, check_options, check_size
from leafwise.fitting.drivers import solve_traced
from leafwise.fitting.tracing import screened, selection_of, take_apart
from leafwise.params import Free, Parameterization
from leafwise.solvers import Status

T = TypeVar("T")


class Solution(NamedTuple, Generic[T]):
    """What `solve` found. It is a pytree, so `jit`, `vmap` and `scan` can return it.

    Attributes:
        model: The model at the lowest point reached.
        success: Whether that is a minimum.
        status: The number of a `Status`.
        cost: The sum of squares.
    """

    model: T
    success: jax.Array
    status: jax.Array
    cost: jax.Array


@_ignoring_float_errors
def solve(
    residuals: Callable[..., Any],
    model: T,
    params: Parameterization | Free | None = None,
    *,
    args: Sequence[Any] = (),
    max_steps: int | None = None,
    tolerance: float | None = None,
) -> Solution[T]:
    """Minimise the sum of squares of `residuals(model, *args)`, under `jit`, `vmap` or `grad`.

    The arguments are those of `fit`. The solution has `model`, `success`, `status` and `cost`.
    A fit that fails neither warns nor raises, so check `success`.

    You can differentiate the fitted model and the cost with respect to `args`, fixed values and
    whatever the function closes over. A parameter that ends on a bound has a derivative of zero.
    The derivatives are NaN if the fit failed, and for a parameter that the data do not determine.
    """
    check_options(max_steps=max_steps, tolerance=tolerance)
    inputs = take_apart(model, args, None, allows_tracers=True)
    selection = selection_of(residuals, inputs, params)
    check_size(selection, "solve forms their Jacobian", "Free fewer of them.")
    problem = screened(residuals, inputs, selection, residuals=True)
    if problem.inputs.doubts:
        _warn("\n".join(problem.inputs.doubts))
    start = selection.gather(problem.leaves).astype(problem.dtype)
    if isinstance(start, np.ndarray):
        selection.check_domain(start)
    options = _options(problem, max_steps, tolerance, False, 1)
    entries, status, cost = solve_traced(problem, options, jnp.asarray(start))
    leaves, _ = selection.scatter(entries, problem.leaves)
    fitted = inputs.model_structure.unflatten(leaves)
    return Solution(fitted, status == Status.CONVERGED.value, status, cost)
