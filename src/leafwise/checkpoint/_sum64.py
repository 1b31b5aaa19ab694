"""A checksum that is the same however an array is cut into shards.

It is the sum of `word[j] * BASE**j` modulo 2**64 over the words of the whole array. So each process
sums the shards it has, and an array saved on four devices can be checked on three. A CRC of each
shard could only be checked by someone who reads that whole shard.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from leafwise.checkpoint._dtypes import Host, as_bytes, little_endian

MODULUS = 2**64
BASE = 0x9E3779B97F4A7C15
"""Odd, so that no change to a single word can leave the sum as it was."""
_BLOCK = 1 << 16
"""Words summed at once, which bounds the size of the cached powers."""


def sum64(shard: Host, corner: Sequence[int], shape: Sequence[int]) -> int:
    """The part of the sum due to `shard`, which starts at `corner` in an array of `shape`."""
    width = min(shard.itemsize, 4)
    per_element = shard.itemsize // width
    strides = [math.prod(shape[axis + 1 :]) * per_element for axis in range(len(shape))]
    offset = sum(start * stride for start, stride in zip(corner, strides, strict=True))
    # From the last axis that is cut onwards, the shard's words are consecutive in the whole.
    cut = max((axis for axis, n in enumerate(shard.shape) if n != shape[axis]), default=0)
    words = as_bytes(little_endian(shard)).view(f"<u{width}").reshape(*shard.shape[:cut], -1)
    return pow(BASE, offset, MODULUS) * _weighted(words, [*strides[:cut], 1]) % MODULUS


def _weighted(words: Host, strides: list[int]) -> int:
    if words.size > _BLOCK:
        axis = next(axis for axis, n in enumerate(words.shape) if n > 1)
        half = words.shape[axis] // 2
        low, high = (_weighted(part, strides) for part in np.split(words, [half], axis))
        return (low + pow(BASE, half * strides[axis], MODULUS) * high) % MODULUS
    for stride in reversed(strides):
        words = words @ _powers(stride, words.shape[-1])
    return int(words)


@lru_cache(maxsize=16)
def _powers(stride: int, count: int) -> Host:
    factors = np.full(count, pow(BASE, stride, MODULUS), np.uint64)
    factors[0] = 1
    return np.cumprod(factors)
