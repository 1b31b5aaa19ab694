"""Convolutions in forms that XLA runs quickly on a CPU.

XLA's own is made for many channels of float32. With one channel it is a plain loop, and when each
row of a batch has its own kernel, it convolves every row with every kernel.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from leafwise.programs._jaxprs import Equation, Jaxpr, all_equations
from leafwise.programs._primitives import primitive_name
from leafwise.programs._rewriting import with_rules

MAX_SHIFTED = 32
"""A kernel with no more taps than this is a sum of shifted copies, which XLA fuses."""

MAX_MULTIPLIED = 256
"""The most taps for a matrix product. FFTs are a few times quicker even here, but their error is a
share of the peak, and so can make a tail negative."""

MAX_RANK = 3
"""XLA has no FFT over more axes."""

BLOCK = 16
"""How many outputs each row of that product gives."""


def with_fast_convolutions(jaxpr: Jaxpr) -> Jaxpr:
    """The same trace, with direct sums, a matrix product or FFTs for each convolution."""
    if not any(map(_is_slow, all_equations(jaxpr))):  # a copy would miss JAX's caches
        return jaxpr
    return with_rules(jaxpr, lambda eqn: _convolution if _is_slow(eqn) else None)


def _is_slow(eqn: Equation) -> bool:
    if primitive_name(eqn) != "conv_general_dilated":
        return False
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    _, channels, *spatial = eqn.params["dimension_numbers"].rhs_spec
    is_plain = all(aval.size and aval.dtype == avals[0].dtype for aval in avals)
    is_real = avals[0].dtype in (np.float32, np.float64)
    has_fft = 1 <= len(spatial) <= MAX_RANK
    return is_plain and is_real and has_fft and avals[1].shape[channels] == 1


def _convolution(apply: Any, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    params = apply.keywords
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    x = _dilated(lhs.transpose(lhs_spec), params["lhs_dilation"])
    kernel = _dilated(rhs.transpose(rhs_spec), params["rhs_dilation"])
    points, taps = x.shape[2:], kernel.shape[2:]
    groups = params["batch_group_count"] * params["feature_group_count"]
    if params["batch_group_count"] > 1:
        x = x.reshape(groups, -1, *points).swapaxes(0, 1)
    # Both get axes for the batch, the group and the feature within it.
    kernel = jnp.flip(kernel.reshape(1, groups, -1, *taps), range(3, 3 + len(taps)))
    full = _full(x[:, :, None], kernel, len(taps))
    full = full.reshape(len(full), -1, *full.shape[3:])
    margins = [
        (low - (count - 1), high - (count - 1), 0)
        for (low, high), count in zip(params["padding"], taps, strict=True)
    ]
    found = lax.pad(full, jnp.zeros((), full.dtype), [(0, 0, 0)] * 2 + margins)
    strides = (slice(None, None, stride) for stride in params["window_strides"])
    return found[:, :, *strides].transpose(np.argsort(out_spec).tolist())


def _dilated(x: jax.Array, factors: Sequence[int]) -> jax.Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, k - 1) for k in (1, 1, *factors)])


def _full(a: jax.Array, b: jax.Array, rank: int) -> jax.Array:
    """The whole convolution along the last `rank` axes. The others broadcast."""
    if math.prod(a.shape[-rank:]) < math.prod(b.shape[-rank:]):
        a, b = b, a
    taps = b.shape[-rank:]
    if math.prod(taps) <= MAX_SHIFTED:
        return _by_shifts(a, b, rank)
    # These methods would spread a NaN to outputs that it has no part in.
    is_spoilt = _reached(~jnp.isfinite(a), taps) | _reached(~jnp.isfinite(b), a.shape[-rank:])
    a, b = (jnp.where(jnp.isfinite(x), x, 0) for x in (a, b))
    is_short = rank == 1 and taps[0] <= MAX_MULTIPLIED
    return jnp.where(is_spoilt, jnp.nan, _by_product(a, b) if is_short else _by_fft(a, b, rank))


def _padded(x: jax.Array, margins: Sequence[tuple[int, int]]) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(margins)) + list(margins))


def _reached(flags: jax.Array, taps: Sequence[int]) -> jax.Array:
    """Which outputs of a convolution with this many taps read a flagged point."""
    for axis, count in enumerate(taps, flags.ndim - len(taps)):
        length, wider = flags.shape[axis], list(flags.shape)
        wider[axis] += count - 1
        own, places = (lax.broadcasted_iota(np.int32, x, axis) for x in (flags.shape, wider))
        flagged = jnp.where(flags, own, -count)
        if length <= count:  # then those outputs are one run, which is far quicker to compile
            first = jnp.where(flags, own, wider[axis]).min(axis, keepdims=True)
            flags = (places >= first) & (places < flagged.max(axis, keepdims=True) + count)
        else:
            margins = [(0, (count - 1) * (k == axis), 0) for k in range(flags.ndim)]
            flags = places - lax.cummax(lax.pad(flagged, np.int32(-count), margins), axis) < count
    return flags


def _by_shifts(a: jax.Array, b: jax.Array, rank: int) -> jax.Array:
    taps = b.shape[-rank:]
    terms = (
        _padded(
            a * b[..., *(slice(k, k + 1) for k in tap)],
            [(k, count - 1 - k) for k, count in zip(tap, taps, strict=True)],
        )
        for tap in itertools.product(*map(range, taps))
    )
    return functools.reduce(jnp.add, terms)


def _by_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Blocks of `a` times a banded matrix of `b`, overlapped and added."""
    length, blocks = a.shape[-1] + b.shape[-1] - 1, -(-a.shape[-1] // BLOCK)
    spans = -(-(b.shape[-1] + BLOCK - 1) // BLOCK)
    a = _padded(a, [(0, blocks * BLOCK - a.shape[-1])]).reshape(*a.shape[:-1], blocks, BLOCK)
    room = spans * BLOCK - b.shape[-1]
    band = jnp.stack([_padded(b, [(k, room - k)]) for k in range(BLOCK)], axis=-2)
    parts = jnp.matmul(a, band, precision=lax.Precision.HIGHEST)
    # Read with a pitch one block shorter, each row of these starts a block later than the last.
    lead, pitch = parts.shape[:-2], (spans + blocks - 1) * BLOCK
    flat = _padded(parts, [(0, blocks * BLOCK)]).reshape(*lead, -1)
    return flat[..., : blocks * pitch].reshape(*lead, blocks, pitch).sum(axis=-2)[..., :length]


def _by_fft(a: jax.Array, b: jax.Array, rank: int) -> jax.Array:
    from scipy.fft import next_fast_len  # slow to import, and only now needed

    lengths = [n + k - 1 for n, k in zip(a.shape[-rank:], b.shape[-rank:], strict=True)]
    sizes, axes = [next_fast_len(n, real=True) for n in lengths], range(-rank, 0)
    product = jnp.fft.rfftn(a, sizes, axes) * jnp.fft.rfftn(b, sizes, axes)
    return jnp.fft.irfftn(product, sizes, axes)[..., *map(slice, lengths)]
