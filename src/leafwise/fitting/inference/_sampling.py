"""Draw from the posterior of one fit, by BlackJAX's NUTS.

The chains move in *whitened* coordinates `z`. The unconstrained coordinates of the model are
`centre + root @ z`, where `root` comes from the fit's covariance. A posterior that is nearly
Gaussian is then nearly a unit sphere, whatever its scales and correlations.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import _require
from leafwise.fitting.evaluators import CostFunction, RowBlock, first_row_data, inlined
from leafwise.fitting.inference._covariance import CovarianceFactor
from leafwise.fitting.objectives import (
    Formula,
    LeastSquares,
    Mode,
    Objective,
    PenalizedSquares,
    Reads,
    Row,
)
from leafwise.params import Chart
from leafwise.solvers import Array, Curvature, finite_or_zero, or_one, to_jax

WARMUP = 500
"""Steps that tune each chain and are thrown away. Whitening leaves little to tune."""

ACCEPTANCE = 0.9
"""Above the usual 0.8, since bounds and bijectors bend the posterior, where long steps diverge."""

DISPERSION = 1.5
"""Chains start this many standard errors apart, so that their agreement means something."""

RETREATS = 20
"""How often a start at which the density vanishes is moved halfway to the centre."""

NO_SCALE = 1e-3
"""The share of its size, or of 1, by which an entry with no error is moved off its bound."""


class Draws(NamedTuple):
    """`values` has the free and tied entries, after the axes of the chains and the draws."""

    values: Array
    divergences: int


class _Frame(NamedTuple):
    """From whitened coordinates to entries. Those that a refit holds keep their `given` values."""

    centre: Array
    root: Array
    given: Array
    is_held: Array

    def located(self, chart: Chart, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The free entries, and the log of the volume that a unit of `z` takes among them."""
        x = to_jax(self.centre) + jnp.matmul(self.root, z, precision="highest")
        return jnp.where(self.is_held, self.given, chart.forward(x)), chart.log_det_jacobian(x)


@dataclasses.dataclass(frozen=True)
class _LogPosterior:
    """The formula for the log density over the free entries, and its gradient."""

    objective: Objective

    def __call__(self, row: Row, entries: jax.Array, used: jax.Array) -> list[jax.Array]:
        derivatives = row.derivatives
        if derivatives.mode is not Mode.FORWARD:  # the first try, by reverse mode, has failed
            derivatives = derivatives._replace(mode=Mode.FORWARD_TWICE, identity=None)
        gradient, value = derivatives.gradient(lambda at: self._value(row, at, used), entries)
        return [value, gradient]

    def _value(self, row: Row, entries: jax.Array, used: jax.Array) -> jax.Array:
        objective, outputs = self.objective, row.with_priors(entries)
        if not isinstance(objective, LeastSquares):
            return -outputs[0]
        squares = jnp.sum(outputs[: objective.terms] ** 2)
        of_priors = objective.prior_cost(outputs) if isinstance(objective, PenalizedSquares) else 0
        # An unknown size of the noise is integrated out, under a prior that is flat in its log.
        return -((used * jnp.log(squares) if objective.scale_errors else squares) + of_priors) / 2


def _tied(row: Row, entries: Any) -> list[jax.Array]:
    return [row.outputs(entries)]


def draw(
    function: CostFunction,
    objective: Objective,
    entries: Array,
    covariance: CovarianceFactor,
    keys: jax.Array,
    draws: int,
) -> Draws:
    """A chain for each key, from the free entries of the function's one row."""
    block, first = function.block, np.zeros(1, int)
    selection = block.evaluator.problem.selection
    chart = (
        selection.chart if block.domain is None else selection.chart.within(block.domain[..., 0])
    )
    frame = _whitening(chart, entries, covariance, block.held)
    frame = _Frame(*(x.astype(block.dtype) if x.dtype.kind == "f" else x for x in frame))
    is_guarded = objective.omits or bool(block.is_guarded[0])
    formulas = Formula(_LogPosterior(objective), is_guarded=is_guarded), Formula(_tied, Reads.TIES)
    chain = block.evaluator.cached(
        (formulas, selection.key, chart.domain.tobytes(), draws),
        lambda: _chain(block, chart, formulas, frame, draws),
    )
    data = [first_row_data(block, formula) for formula in formulas]
    used = function.used(first)[0].astype(block.dtype)
    # One at a time, since chains in lockstep would all wait for the longest trajectory.
    values, divergences = zip(
        *(jax.device_get(chain(k, frame, data, used)) for k in keys), strict=True
    )
    return Draws(np.stack(values), int(sum(divergences)))


def _chain(
    block: RowBlock, chart: Chart, formulas: tuple[Formula, Formula], like: _Frame, draws: int
) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """The program for one chain. It gives the draws, and how many of them diverged."""
    blackjax = _require("blackjax", "sample")
    posterior, tied = (
        inlined(block, formulas[0], like.given, 0),
        inlined(block, formulas[1], like.given),
    )

    def run(key: jax.Array, frame: _Frame, data: Any, used: Any) -> tuple[jax.Array, jax.Array]:
        @jax.custom_jvp
        def of_entries(entries: jax.Array) -> jax.Array:
            return posterior(data[0], entries, used)[0]

        @of_entries.defjvp
        def slope(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
            value, gradient = posterior(data[0], primals[0], used)
            return value, jnp.sum(jnp.where(frame.is_held, 0, gradient) * tangents[0])

        def log_density(z: jax.Array) -> jax.Array:
            entries, log_volume = frame.located(chart, z)
            value = of_entries(entries) + log_volume
            return jnp.where(jnp.isfinite(value), value, -np.inf)

        def is_lost(state: tuple[jax.Array, Any]) -> jax.Array:
            z, tries = state
            return jnp.logical_and(~jnp.isfinite(log_density(z)), tries < RETREATS)

        start_key, warmup_key, key = jax.random.split(key, 3)
        z = DISPERSION * jax.random.normal(start_key, frame.root.shape[1:], frame.root.dtype)
        z = jax.lax.while_loop(is_lost, lambda s: (s[0] / 2, s[1] + 1), (z, 0))[0]
        warmup = blackjax.window_adaptation(
            blackjax.nuts, log_density, target_acceptance_rate=ACCEPTANCE
        )
        (state, tuned), _ = warmup.run(warmup_key, z, WARMUP)
        nuts = blackjax.nuts(log_density, **tuned)

        def step(state: Any, key: jax.Array) -> tuple[Any, Any]:
            state, info = nuts.step(key, state)
            entries = frame.located(chart, state.position)[0]
            return state, (jnp.concatenate([entries, *tied(data[1], entries)]), info.is_divergent)

        _, (values, is_divergent) = jax.lax.scan(step, state, jax.random.split(key, draws))
        return values, is_divergent.sum()

    return jax.jit(run)


def _whitening(chart: Chart, entries: Array, covariance: CovarianceFactor, held: Array) -> _Frame:
    """The fit's covariance, carried to the unconstrained coordinates of a point off every bound."""
    factor, is_determined = (
        finite_or_zero(covariance.factor),
        covariance.kinds == Curvature.DETERMINED,
    )
    errors = np.linalg.norm(factor * is_determined, axis=1)
    errors = np.where(errors > 0, errors, NO_SCALE * np.maximum(np.abs(entries), 1))
    lower, upper = chart.domain
    margin = np.minimum(errors, (upper - lower) / 2) / 2
    inside = np.clip(entries, lower + margin, upper - margin)
    point = jnp.asarray(inside.astype(entries.dtype))
    centre = np.where(
        held, 0, np.nan_to_num(np.asarray(chart.inverse(point), float), posinf=0, neginf=0)
    )
    root = finite_or_zero(np.asarray(jax.jacfwd(chart.inverse)(point), float)) @ factor
    root /= np.where(is_determined, 1, or_one(np.abs(root).max(axis=0)))
    # A bijector's coordinate is a logarithm or a logit, which a flat prior spreads by about 1.
    curved = root[chart.curved]
    root = np.linalg.solve(np.linalg.cholesky(np.eye(root.shape[1]) + curved.T @ curved), root.T).T
    lacks_error = ~root.any(axis=1) | (covariance.at_bound[chart.nearest_entry] & chart.curved)
    root = np.hstack([root, np.diag(lacks_error * 1.0)])[~held]
    square = np.zeros((chart.size, len(root)))
    square[~held] = np.linalg.qr(root.T).R.T
    is_held = np.isin(np.arange(len(entries)), chart.entry_of[held])
    return _Frame(centre, square, entries, is_held)


def split_r_hat(values: Array) -> Array:
    """For each entry, the spread of all half-chains over that within one, by rank.

    See Vehtari et al., Bayesian Analysis 16 (2021). It is NaN for an entry that never moves.
    """
    from scipy import special, stats

    length = values.shape[1] // 2
    halves = np.concatenate([values[:, :length], values[:, -length:]])
    ranks = stats.rankdata(halves.reshape(-1, values.shape[2]), axis=0)
    scores = special.ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(halves.shape)
    within, between = scores.var(axis=1, ddof=1).mean(axis=0), scores.mean(axis=1).var(0, ddof=1)
    r_hat: Array = np.sqrt(1 - 1 / length + between / within)
    return r_hat
