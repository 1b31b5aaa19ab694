"""`FitResult.sample`: what can be sampled, and what is suspect about the draws."""

import dataclasses
import numbers
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.inference import CovarianceFactor, Draws, Refitter, draw, split_r_hat
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._warnings import listed
from leafwise.programs import unchecked

MOST_R_HAT = 1.05
"""Chains disagree beyond this. A hundred independent draws in all would seldom reach it."""

LEAST_DRAWS = 4
"""Each half of a chain needs a variance."""

CHANGED = 1e-3
"""A cost that differs from the fit's by this share is that of other data."""


def sample(
    record: FitRecord,
    refitter: Refitter | None,
    zeroed: Collection[str],
    draws: int,
    chains: int,
    seed: int,
) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """The draws by path, and any warnings. The data at the `zeroed` paths are taken as 0."""
    for name, value, least in (
        ("draws", draws, LEAST_DRAWS),
        ("chains", chains, 1),
        ("seed", seed, 0),
    ):
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
            raise LeafwiseValueError(f"{name} is {value!r}.\nPass a whole number from {least} up.")
    refitter = _checked(record, refitter)
    found, layout = record.estimates, record.layout
    free, origins = layout.free_count, layout.origins
    with unchecked(), jax.enable_x64(record.is_x64):
        function, entries, cost = refitter.first_fit()
        before = record.minimized
        if np.abs(cost - before) > CHANGED * (np.abs(before) + (found.minimized is not None)):
            raise LeafwiseValueError(
                "The data have changed since this fit, so it cannot be sampled.\n"
                "Fit again, or pass a copy of arrays that you go on to change."
            )
        if zeroed:
            function = _with_zeros(refitter, zeroed).first_fit()[0]
        factor, at_bound = (
            np.zeros((len(entries), found.factor.shape[2])),
            np.zeros(len(entries), bool),
        )
        factor[origins[:free]], at_bound[origins[:free]] = (
            found.factor[0, :free],
            found.at_bound[0, :free],
        )
        covariance = CovarianceFactor(factor, found.kinds[0], at_bound)
        keys = jax.random.split(jax.random.key(int(seed)), int(chains))
        made = draw(function, refitter.objective, entries, covariance, keys, int(draws))
    made = made._replace(values=made.values[..., origins])
    values = made.values.reshape(chains * draws, -1)
    each = found._replace(values=values, status=found.status.repeat(len(values)))
    by_path = dataclasses.replace(record, estimates=each, shape=(chains, draws)).values
    return by_path, list(_doubts(record, made))


def _with_zeros(refitter: Refitter, paths: Collection[str]) -> Refitter:
    data = [
        leaf._replace(value=np.zeros_like(leaf.value)) if leaf.path in paths else leaf
        for leaf in refitter.problem.data
    ]
    return refitter._replace(problem=refitter.problem._replace(data=data))


def _checked(record: FitRecord, refitter: Refitter | None) -> Refitter:
    if record.batch is not record:
        raise LeafwiseValueError(
            "sample does not take a shared fit.\nUse profile for its intervals. To sample it, "
            "write one fit whose model has an array over the rows for each entry of their own."
        )
    if refitter is None:
        raise LeafwiseValueError(
            "A saved or pickled result, or a row of a shared one, no longer has the function "
            "that was fitted, so it cannot be sampled.\nFit again, starting from result.model."
        )
    if refitter.problem.is_opaque:
        raise LeafwiseValueError(
            f"sample needs exact derivatives, but {refitter.problem.calls.why}.\n"
            "Rewrite that step, or use profile and contour, which take any function."
        )
    if reason := _why_no_posterior(record):
        raise LeafwiseValueError(f"This fit cannot be sampled, because {reason}")
    return refitter


def _why_no_posterior(record: FitRecord) -> str | None:
    found, layout = record.estimates, record.layout
    if not record.began[0]:
        return "it never began.\nSee its message."
    if not layout.free_count:
        return "every entry is held.\nSample the fit before refit."
    if reason := record.objective.why_no_profile(
        np.where(found.is_exact, 0, record.cost), record.dof
    ):
        return reason
    is_loose = found.undetermined[0]
    if (
        is_loose.any()
        and not np.isfinite(layout.domain[:, is_loose[: layout.free_count]]).all(0).any()
    ):
        return (
            f"nothing determines {listed(layout, is_loose)}, so under flat priors there is no "
            "posterior.\nGive priors, or bounds on both sides."
        )
    return None


def _doubts(record: FitRecord, made: Draws) -> Iterator[str]:
    chains, draws, _ = made.values.shape
    if made.divergences:
        yield (
            f"{made.divergences:,} of {chains * draws:,} draws diverged, so the chains may have "
            "missed part of the posterior. Give Bounds wherever the function or a prior ends, and "
            "priors for entries that the data hardly limit."
        )
    r_hat = split_r_hat(made.values)
    is_stuck = np.isnan(r_hat) & (np.arange(len(r_hat)) < record.layout.free_count)
    if (is_apart := (r_hat > MOST_R_HAT) | is_stuck).any():
        worst = np.nan_to_num(r_hat[is_apart], nan=np.inf, posinf=np.inf).max()
        yield (
            f"The chains disagree about {listed(record.layout, is_apart)} (R-hat up to "
            f"{worst:.3g}), so their draws are not yet the posterior. Take more draws. If it has "
            "several peaks or no end, narrow it with priors or bounds."
        )
