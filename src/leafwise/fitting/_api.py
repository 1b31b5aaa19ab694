"""`fit` and `minimize`."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, cast

import numpy as np
from jax.sharding import Mesh

from leafwise.checkpoint import PathLike
from leafwise.data import is_only_padded
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _ignoring_float_errors
from leafwise.fitting._by_row import in_batch_order
from leafwise.fitting._journal import journal_of
from leafwise.fitting._lazy import fit_chunks, may_be_chunked
from leafwise.fitting._precision import choosing_precision, confirm_float32
from leafwise.fitting._run import run, run_shared
from leafwise.fitting._verifying import verified
from leafwise.fitting.drivers import MAX_DENSE, Options
from leafwise.fitting.evaluators import check_mesh
from leafwise.fitting.objectives import (
    LOSSES,
    LeastSquares,
    Likelihood,
    PenalizedSquares,
    Prior,
    with_priors,
)
from leafwise.fitting.results import FitResult, warn_of_faults
from leafwise.fitting.tracing import (
    Inputs,
    Problem,
    apart_by_row,
    selection_of,
    take_apart,
    with_row_bounds,
    with_where,
)
from leafwise.params import Free, Parameterization, Selection
from leafwise.tree import quoted

P = ParamSpec("P")
T = TypeVar("T")

STEPS, FIRST_ORDER_STEPS = 5000, 20_000
"""Several times what the hardest certified problems take."""

SINGLE_TOLERANCE, BATCH_TOLERANCE, NARROW_TOLERANCE, FIRST_ORDER_TOLERANCE = 1e-8, 1e-5, 3e-4, 1e-3
"""In standard errors. The last digits cost a single fit little, but a batch a step in six. They are
beyond float32 and differences, and would take a first-order method far too long."""

MAX_NEWTON = 200
"""The most coordinates for which a single `minimize` takes Newton steps from the start."""

MAX_STARTS = 100_000
"""The ends of all the starts of one fit are held together, to be compared."""


def _entry_point(entry: Callable[P, FitResult[T]]) -> Callable[P, FitResult[T]]:
    """Fit chunks where they lie, and give what is suspect as one warning, at the user's line."""

    @functools.wraps(entry)
    def call(*args: P.args, **kwargs: P.kwargs) -> FitResult[T]:
        with np.errstate(all="ignore"):
            result = None
            if may_be_chunked(kwargs):
                given = inspect.signature(entry).bind(*args, **kwargs).arguments
                result = fit_chunks(functools.partial(_in_memory, call), given)
            result = result or entry(*args, **kwargs)
            warn_of_faults(result._record)
        return result

    return call


@_ignoring_float_errors
def _in_memory(entry_point: Any, /, **given: Any) -> Any:
    """Only the entry point has a name, by which a worker can be told of it."""
    return entry_point.__wrapped__(**given)


def without_warning(entry: Callable[P, T]) -> Callable[P, T]:
    """`fit` or `minimize`, for a caller that reads `faults` of the result and reports them."""
    return cast(Callable[P, T], inspect.unwrap(entry))


@_entry_point
@choosing_precision("model", "args")
def fit(
    residuals: Callable[..., Any],
    model: T,
    params: Parameterization | Free | None = None,
    *,
    args: Sequence[Any] = (),
    priors: Mapping[str, Prior] | None = None,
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
    starts: int = 1,
    shared: str | Sequence[str] = (),
    where: Any = None,
    checkpoint: PathLike | None = None,
) -> FitResult[T]:
    """Minimise the sum of squares of `residuals(model, *args)`, within bounds.

    If the fit fails, or the data leave a parameter undetermined, it warns once and returns the
    best point that it found. It computes in float64 whatever JAX's x64 switch says, unless all the
    floating arrays that it is given are float32.

    Args:
        residuals: A function that returns an array, real or complex, or any tree of arrays. It
            may be written with JAX, NumPy or anything else. Each call reads it afresh, and
            compiles it only if it computes something new. If it cannot be compiled, its
            derivatives are taken by finite differences.
        model: Any pytree, such as a dict or a model class, that holds the starting values.
        params: Which values are fitted, and within what limits: a `Parameterization`, or anything
            that its `free` argument takes. With None, every floating value is fitted.
        args: Further arguments of `residuals`, such as the data. Lists of numbers and pandas
            Series become arrays, and masked values become NaN. Floats may change between calls
            without a new compilation. Ints, bools, strings and functions are compiled in.
        priors: What is known of some parameters from elsewhere. It maps a path or a pattern to a
            `Normal`, a `LogNormal` or any object with `log_prob`. The result is then the peak of
            the posterior density of the model's own values. Its `cost` is that of the data alone.
        loss: A robust loss, as in SciPy, which gives outliers less weight. With any but
            `"linear"`, the errors come from the sandwich covariance.
        loss_scale: The size of residual beyond which a robust loss gives less weight.
        scale_errors: Whether to multiply the covariance by `cost / dof`. Pass False if the
            residuals are already divided by known errors.
        nan_policy: `"omit"` leaves out the residuals that are NaN because data are missing.
        max_steps: The most steps to take, 5,000 by default.
        tolerance: The fit stops within this many standard errors of the minimum, or when rounding
            prevents progress. By default it is 1e-8 for one fit, 1e-5 in a batch, and 3e-4 in
            float32 or with finite differences.
        errors: Whether to compute errors and the covariance.
        in_axes: Makes a batch of independent fits. For the model and then each of `args`, it
            gives the axis that runs over the fits, or None, as for `jax.vmap(residuals)`.
        mesh: A `jax.sharding.Mesh`, to spread a batch over devices and processes.
        progress: Whether to show a progress bar. With None, one appears for long work in a
            terminal or notebook.
        starts: How many starts to try, counting yours. The best fit is kept. The others are the
            same on every run: they fill any finite bounds, and otherwise lie around your start.
        shared: The paths or patterns of parameters that have one value for all the rows of a
            batch. The rows then make one fit.
        where: True for each row of a batch that is to be fitted. The others end as `SKIPPED`.
        checkpoint: A folder in which a batch keeps its finished rows. After an interruption, the
            same call carries on from them.
    """
    check_options(loss=loss, loss_scale=loss_scale, nan_policy=nan_policy)
    check_options(max_steps=max_steps, tolerance=tolerance, starts=starts, mesh=mesh)
    inputs, selection = _taken_apart(residuals, model, params, args, in_axes, where)
    journal = journal_of(checkpoint, inputs.rows is not None and not _is_given(shared))
    check_size(selection, "fit forms their Jacobian", "Use minimize with errors=False.")
    confirm_float32(residuals, inputs, selection, residuals=True)
    inputs = with_priors(inputs, selection, in_batch_order(priors, inputs.row_labels))

    def solved(problem: Problem) -> FitResult[T]:
        omits = nan_policy == "omit" or is_only_padded(leaf.value for leaf in problem.inputs.args)
        kind = PenalizedSquares if priors else LeastSquares
        objective = kind(problem.size, loss, float(loss_scale), bool(scale_errors), omits)
        options = _options(problem, max_steps, tolerance, errors, starts)
        if _is_given(shared):
            return run_shared(problem, shared, objective, options, mesh, progress)
        return run(problem, objective, options, mesh, progress, journal)

    return verified(residuals, inputs, selection, solved, residuals=True, order=1)


@_entry_point
@choosing_precision("model", "args")
def minimize(
    negative_log_likelihood: Callable[..., Any],
    model: T,
    params: Parameterization | Free | None = None,
    *,
    args: Sequence[Any] = (),
    priors: Mapping[str, Prior] | None = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    tolerance: float | None = None,
    errors: bool = True,
    in_axes: Any = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    starts: int = 1,
    shared: str | Sequence[str] = (),
    where: Any = None,
    checkpoint: PathLike | None = None,
) -> FitResult[T]:
    """Minimise the real scalar `negative_log_likelihood(model, *args)`, within bounds.

    The covariance is the inverse of its Hessian. So if your function is a chi-square or a
    deviance, halve it. The arguments that are not listed here are those of `fit`.

    Args:
        negative_log_likelihood: The function to minimise.
        optimizer: Any Optax optimiser. It sees all the free values as one vector. The default is
            a trust-region Newton method, or SciPy's L-BFGS-B for one fit of over 200 values.
        max_steps: By default 5,000 Newton steps, or 20,000 steps of Optax or L-BFGS-B.
        tolerance: As for `fit`, but 1e-3 by default with Optax or L-BFGS-B.
        errors: Whether to compute errors. Without them, Optax and L-BFGS-B need memory only in
            proportion to the number of free values.
    """
    check_options(
        max_steps=max_steps, tolerance=tolerance, starts=starts, mesh=mesh, optimizer=optimizer
    )
    inputs, selection = _taken_apart(negative_log_likelihood, model, params, args, in_axes, where)
    journal = journal_of(checkpoint, inputs.rows is not None and not _is_given(shared))
    if errors:
        check_size(selection, "errors need their covariance", "Pass errors=False.")
    elif inputs.rows is not None and optimizer is None:
        check_size(selection, "a batch forms their Hessian", "Pass an optimizer, or loop.")
    confirm_float32(negative_log_likelihood, inputs, selection, residuals=False)
    inputs = with_priors(inputs, selection, in_batch_order(priors, inputs.row_labels))
    if _is_given(shared) and optimizer is not None:
        raise LeafwiseValueError(
            "A shared fit takes Newton steps, so it can have no optimizer.\nLeave one of them out."
        )
    is_large = inputs.rows is None and selection.solver_chart.size > MAX_NEWTON
    is_first_order = optimizer is not None or is_large
    if is_first_order:
        max_steps = FIRST_ORDER_STEPS if max_steps is None else max_steps
        tolerance = tolerance or FIRST_ORDER_TOLERANCE

    def solved(problem: Problem) -> FitResult[T]:
        options = _options(problem, max_steps, tolerance, errors, starts)
        if _is_given(shared):
            return run_shared(problem, shared, Likelihood(), options, mesh, progress)
        options = options._replace(is_first_order=is_first_order, optimizer=optimizer)
        return run(problem, Likelihood(), options, mesh, progress, journal)

    order = 1 if is_first_order and not errors else 2
    return verified(
        negative_log_likelihood, inputs, selection, solved, residuals=False, order=order
    )


def _taken_apart(
    function: Any, model: Any, params: Any, args: Any, in_axes: Any, where: Any
) -> tuple[Inputs, Selection]:
    inputs = with_where(take_apart(model, args, in_axes), where)
    labels = inputs.row_labels
    params, bounds = apart_by_row(in_batch_order(params, labels), inputs.one_model(), labels.shape)
    selection = selection_of(function, inputs, params)
    return with_row_bounds(inputs, selection, bounds), selection


def _options(
    problem: Problem, max_steps: int | None, tolerance: float | None, errors: bool, starts: int
) -> Options:
    if tolerance is None:
        eps = max(
            problem.eps, *(block.eps.max() for block in problem.selection.solver_chart.blocks)
        )
        tolerance = SINGLE_TOLERANCE if problem.inputs.rows is None else BATCH_TOLERANCE
        is_rough = eps > np.finfo(float).eps or problem.is_opaque
        tolerance = NARROW_TOLERANCE if is_rough else tolerance
    steps = STEPS if max_steps is None else min(int(max_steps), np.iinfo(np.int32).max)
    return Options(float(tolerance), steps, bool(errors), int(starts))


def check_size(selection: Selection, because: str, fix: str) -> None:
    """Refuse more free coordinates than a dense matrix can have."""
    if (size := selection.solver_chart.size) > MAX_DENSE:
        slots = selection.reference.slots
        largest = max(selection.free, key=lambda entries: entries.positions.size)
        raise LeafwiseValueError(
            f"There are {size:,} free coordinates, {largest.positions.size:,} of them in "
            f"{quoted(slots[largest.leaf].path)}, but {because}, which limits them to "
            f"{MAX_DENSE:,}.\n{fix} If that leaf is data, list it in fixed=. If it has an entry "
            "for each of many data sets, give those as rows with in_axes, and name what they "
            "have in common in shared."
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


def _is_given(shared: object) -> bool:
    return not (shared is None or (isinstance(shared, list | tuple) and not shared))


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_options(
    *,
    loss: Any = "linear",
    loss_scale: Any = 1.0,
    nan_policy: Any = "raise",
    max_steps: Any = None,
    tolerance: Any = None,
    starts: Any = 1,
    mesh: Any = None,
    optimizer: Any = None,
    **unchecked: Any,
) -> None:
    """Refuse any of the options of `fit` and `minimize` that is wrong whatever the problem."""
    _check_choice("loss", loss, ["linear", *LOSSES])
    _check_choice("nan_policy", nan_policy, ["raise", "omit"])
    _check_positive("loss_scale", loss_scale)
    if max_steps is not None and not (_is_whole(max_steps) and max_steps >= 0):
        raise LeafwiseValueError(f"max_steps is {max_steps!r}.\nPass a whole number from 0 up.")
    if not (_is_whole(starts) and 1 <= starts <= MAX_STARTS):
        raise LeafwiseValueError(
            f"starts is {starts!r}.\nPass how many to try, from 1 to {MAX_STARTS:,}. For starts "
            "of your own, give the model a row for each and use in_axes."
        )
    if tolerance is not None:
        _check_positive("tolerance", tolerance)
    check_mesh(mesh)
    if optimizer is not None and not all(hasattr(optimizer, name) for name in ("init", "update")):
        raise LeafwiseTypeError(
            f"optimizer must be an Optax optimiser, but got {optimizer!r}.\n"
            "Pass one such as optax.adam(0.01), or None for the default."
        )
