"""Random pytrees for property tests: containers, a model, a policy class and a JAX dataclass."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import leafwise as lw

Pair = collections.namedtuple("Pair", ["first", "second"])


@lw.model
class Frozen:
    left: Any
    right: Any
    mode: Any = lw.static(default="a")


@lw.PytreePolicy(static_keys="mode", ignore_defaults={"_cache": dict}).register
class Mutable:
    def __init__(self, left, right, mode="a"):
        self.right, self.left, self.mode, self._cache = right, left, mode, {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Foreign:
    inner: Any
    label: str = dataclasses.field(default="a", metadata={"static": True})


@st.composite
def arrays(draw, shapes=((), (0,), (3,), (2, 3)), dtypes=("f4", "f8", "i4", "c8", "?")):
    shape, dtype = draw(st.sampled_from(shapes)), draw(st.sampled_from(dtypes))
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 9, shape)
    array = np.asarray(values, dtype)
    return jnp.asarray(array) if draw(st.booleans()) else array


statics = st.sampled_from(["a", "b", 2, 2.0, 1, True, 0.0, -0.0, (2,), (2.0,), None])
_keys = st.sampled_from(
    [
        st.text(max_size=4) | st.sampled_from(["a", "class", "*", "**", "a.b", "[0]", "it's", "0"]),
        st.integers(-3, 3),
        st.tuples(st.integers(0, 2), st.sampled_from(["x", "]"])),
        st.floats(-2, 2),
    ]
)


def trees(leaves=None, max_leaves=6):
    def containers(inner):
        return st.one_of(
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
            _keys.flatmap(lambda keys: st.dictionaries(keys, inner, max_size=3)),
            st.builds(Pair, inner, inner),
            st.builds(Frozen, inner, inner, statics),
            st.builds(Mutable, inner, inner | st.none(), statics),
            st.builds(Foreign, inner, st.sampled_from(["a", "b"])),
        )

    return st.recursive(arrays() if leaves is None else leaves, containers, max_leaves=max_leaves)


def assert_same_tree(found, expected):
    """Compares with JAX and NumPy alone, so that it does not lean on `diff`."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
