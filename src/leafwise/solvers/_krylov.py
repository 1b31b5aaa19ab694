"""What products with a Hessian tell, in memory linear in the number of coordinates."""

import enum
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from leafwise.solvers._arrays import finite_or_zero, length, total
from leafwise.solvers._namespace import Array

HessianProduct = Callable[[Array], Array]
"""The product of each lane's `H` with a vector."""

MAX_BALANCING = 16
"""Each round halves the logarithm of a scale's error, so this corrects a factor of 1e300."""

SAMPLES = 2
"""Random vectors for each round. With one, a row's sum too often cancels by chance."""

DOWNHILL = 1e-4
"""A curvature below minus this share of the largest is not rounding."""


SAMPLED_MOST, SAMPLED_MEAN = 3, 0.5
"""In powers of two. Sampling alone moves no scale by more than the first, nor their average by more
than the second."""


def signs(like: Array, seed: int) -> Array:
    """Random signs, the same for every lane and every run."""
    return np.random.default_rng(seed).choice([-1.0, 1.0], (len(like), 1))


def balancing(times: HessianProduct, scale: Array) -> Array:
    """The scale of each coordinate that gives the rows of `H` unit length, starting from a guess.

    By Ruiz's iteration, with the lengths estimated from random vectors (Bradley and Murray, 2011).
    The scales are powers of two, so that dividing by them rounds nothing.
    """
    going = np.ones(scale.shape[1], bool)
    for first in range(0, SAMPLES * MAX_BALANCING, SAMPLES):
        products = (times(signs(scale, first + k) / scale) / scale for k in range(SAMPLES))
        lengths = np.hypot(*products) / SAMPLES**0.5
        powers = np.where(np.isfinite(lengths) & (lengths > 0) & going, np.log2(lengths) / 2, 0)
        scale = scale * np.exp2(powers)
        most, mean = np.abs(powers).max(axis=0), np.abs(powers.mean(axis=0))
        going &= (most > SAMPLED_MOST) | (mean > SAMPLED_MEAN)
        if not going.any():
            break
    return np.exp2(np.round(np.log2(scale)))


class DecrementTest(enum.IntEnum):
    """What conjugate gradients showed of `vector . H^-1 . vector`."""

    UNKNOWN = 0
    BELOW = 1
    ABOVE = 2


def conjugate_gradients(
    times: HessianProduct, vector: Array, enough: Array, flat: float, most: int
) -> Array:
    """Whether `vector . H^-1 . vector` is below `enough`, taking no eigenvalue as below `flat`.

    The iterates give only a lower bound, which may stall for many steps. What is left is at most
    the squared residual over the least eigenvalue, and only that proves anything.
    """
    decrement = np.zeros_like(enough)
    outcome = np.where(
        total(vector**2) <= flat * enough, DecrementTest.BELOW, DecrementTest.UNKNOWN
    )
    steps = _iterates(times, vector, flat)
    for _ in range(most):
        if (outcome != DecrementTest.UNKNOWN).all():
            break
        _, is_down, fall, left = next(steps)
        decrement += fall
        is_above = is_down | ~(decrement <= enough)
        found = np.where(
            is_above, DecrementTest.ABOVE, (decrement + left / flat <= enough) * DecrementTest.BELOW
        )
        outcome = np.where(outcome == DecrementTest.UNKNOWN, found, outcome)
    return outcome


def way_down(times: HessianProduct, vector: Array, most: int) -> Array:
    """A unit direction along which `H` curves down, or zero if none shows from this vector."""
    eps, first = float(np.finfo(float).eps), total(vector**2)
    found, going = np.zeros_like(vector), first > 0
    for direction, is_down, _, left in itertools.islice(_iterates(times, vector, eps), most):
        found = np.where(going & is_down, direction / length(direction), found)
        going &= ~is_down & (left > eps * first)
        if not going.any():
            break
    return found


def _iterates(times: HessianProduct, vector: Array, flat: float) -> Iterator[tuple[Array, ...]]:
    """Each direction, whether it curves down, the fall along it, and the squared residual."""
    largest: Array | float = 0.0
    rest, direction, before = vector, vector, total(vector**2)
    while True:
        bent, size = times(direction), total(direction**2)
        curvature = total(direction * bent) / size
        largest = np.maximum(largest, np.abs(curvature))
        share = before / (np.abs(curvature) + flat) / size
        rest = rest - share * (bent + flat * direction)
        after = total(rest**2)
        yield direction, curvature < -DOWNHILL * largest, share * before, after
        direction, before = finite_or_zero(rest + after / before * direction), after
