"""The distributions that serve as priors.

Throughout, a prior's *cost* is -2 log p, up to a constant. Least squares also needs *residuals*
whose Gauss-Newton model has the gradient and the curvature of that cost.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.data import as_floats, unit_of
from leafwise.errors import LeafwiseValueError
from leafwise.solvers import Array, from_jax, namespace, or_one, to_jax

LEAST_CURVATURE = 1e-6
"""As a share of the squared gradient. Where a density is log-linear or log-convex, this keeps its
residual below 1,000, and adds nothing to a covariance that could be seen."""


@runtime_checkable
class Prior(Protocol):
    """Any distribution, such as one of NumPyro's."""

    def log_prob(self, value: Any, /) -> Any:
        """The log of the density, written with `jax.numpy`."""


def _check(prior: "Normal | LogNormal", name: str, *, is_positive: bool) -> None:
    given, what = getattr(prior, name), f"The {name} of a {type(prior).__name__}"
    if isinstance(given, jax.core.Tracer):
        return
    values = as_floats(given, what, unit_of(given))
    # An array may be a map of earlier fits, with gaps. A row with NaN for a prior cannot begin.
    values = values[~np.isnan(values)] if values.ndim else values
    for bad in values[~(np.isfinite(values) & (values > (0 if is_positive else -np.inf)))][:1]:
        fix = " To hold an entry at one value, fix it." * bool(name == "sigma" and bad == 0)
        raise LeafwiseValueError(
            f"{what} is {bad}.\nGive a {'positive, ' * is_positive}finite number.{fix}"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Normal:
    """A Gaussian prior: another measurement has found this parameter to be `mean ± sigma`.

    Each argument may be a number, a quantity, or an array with a value for each selected entry. To
    give each fit of a batch its own prior, put the axes of the batch in front.
    """

    mean: Any
    sigma: Any

    def __post_init__(self) -> None:
        _check(self, "mean", is_positive=False)
        _check(self, "sigma", is_positive=True)

    def log_prob(self, value: Any) -> Any:
        """The log of the density at each value."""
        return jax.scipy.stats.norm.logpdf(value, jnp.asarray(self.mean), jnp.asarray(self.sigma))


@dataclasses.dataclass(frozen=True, eq=False)
class LogNormal:
    """A prior for a positive entry, whose natural log has the standard deviation `sigma`.

    It is a density over the entry itself, so its peak is at `median * exp(-sigma**2)`. Arrays are
    as for `Normal`, and `median` may be a quantity.
    """

    median: Any
    sigma: Any

    def __post_init__(self) -> None:
        _check(self, "median", is_positive=True)
        _check(self, "sigma", is_positive=True)

    def log_prob(self, value: Any) -> Any:
        """The log of the density at each value."""
        value = jnp.asarray(value)
        log = jnp.log(jnp.where(value > 0, value, 1))
        centre, sigma = jnp.log(jnp.asarray(self.median)), jnp.asarray(self.sigma)
        return jnp.where(value > 0, jax.scipy.stats.norm.logpdf(log, centre, sigma) - log, -np.inf)


class Density(Protocol):
    """A prior over a vector of entries. `settings` may change without a compilation.

    Attributes:
        is_joint: Whether the entries may be correlated. They then share the cost equally.
    """

    @property
    def is_joint(self) -> bool: ...

    def costs(self, values: Array, *settings: Array) -> Array:
        """That of each entry. NumPy arrays may have rows in front."""

    def residuals(self, values: Array, *settings: Array) -> Array:
        """One for each entry."""

    def slopes(self, values: Array, *settings: Array) -> Array:
        """The Jacobian of those for each row, or its diagonal unless the density `is_joint`."""


class GaussianDensity(NamedTuple):
    """A normal density of the entries or their logs, given its peak and `1 / sigma`.

    The Jacobian of the log only moves the peak, so the cost is a square either way.
    """

    is_logarithmic: bool
    is_joint: bool = False

    def costs(self, values: Array, *settings: Array) -> Array:
        return self.residuals(values, *settings) ** 2

    def residuals(self, values: Array, *settings: Array) -> Array:
        peak, sharpness = settings
        standardized: Array = (
            (namespace(values).log(values) if self.is_logarithmic else values) - peak
        ) * sharpness
        return standardized

    def slopes(self, values: Array, *settings: Array) -> Array:
        return settings[1] / (values if self.is_logarithmic else np.ones_like(values))


class Differentiated(NamedTuple):
    """Any prior, by the derivatives of its `log_prob`, which takes values of this shape.

    Attributes:
        varies: Which entries are free or tied.
    """

    prior: Prior
    shape: tuple[int, ...]
    varies: Array

    @property
    def is_joint(self) -> bool:
        return math.prod(self.shape) > 1 and getattr(self.prior, "event_shape", None) != ()

    def _costs(self, values: jax.Array) -> jax.Array:
        shaped = values.reshape(self.shape)
        logs = jnp.asarray(self.prior.log_prob(shaped), values.dtype)
        # NumPyro's densities need not vanish outside their support.
        if callable(support := getattr(self.prior, "support", None)):
            logs = jnp.where(support(shaped), logs, -np.inf)
        if self.is_joint:
            return jnp.full(len(values), -2 * logs.sum() / len(values))
        return jnp.where(self.varies, -2 * logs.reshape(len(values)), 0)

    def costs(self, values: Array, *settings: Array) -> Array:
        if isinstance(values, np.ndarray):
            return np.asarray(jax.vmap(self._costs)(jnp.asarray(values)))
        return self._costs(values)

    def _model(self, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The residuals here, and their slopes."""
        slope = jax.grad(lambda values: self._costs(values).sum() / 2)
        if not self.is_joint:
            gradient, curvature = jax.jvp(slope, [values], [jnp.ones_like(values)])
            return _rooted(
                jnp.where(self.varies, gradient, 0), jnp.where(self.varies, curvature, 0)
            )
        hessian = jax.jacfwd(slope)(values)
        scale = or_one(jnp.sqrt(jnp.abs(jnp.diag(hessian))))
        curvature, axes = jnp.linalg.eigh(hessian / scale / scale[:, None])
        residuals, root = _rooted(slope(values) / scale @ axes, curvature)
        return residuals, root[:, None] * axes.T * scale

    def residuals(self, values: Array, *settings: Array) -> Array:
        here = jax.lax.stop_gradient(to_jax(values))
        residuals, slopes = self._model(here)
        step = to_jax(values) - here
        return from_jax(residuals + (slopes @ step if self.is_joint else slopes * step))

    def slopes(self, values: Array, *settings: Array) -> Array:
        return np.asarray(jax.vmap(self._model)(to_jax(values))[1])


def _rooted(gradient: jax.Array, curvature: jax.Array) -> tuple[jax.Array, jax.Array]:
    root = jnp.sqrt(jnp.maximum(curvature, LEAST_CURVATURE * gradient**2))
    return gradient / or_one(root), root
