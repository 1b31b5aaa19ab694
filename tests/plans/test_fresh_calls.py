"""A compiled call gives what a first call would, and `audit` sees what it cannot."""

import collections
import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw


@lw.model
class Table:
    entries: dict
    factor: object = lw.static(default=1)


def weighted(table, offset):
    total = sum(jnp.asarray(key).sum() * value for key, value in table.entries.items())
    return total * table.factor + offset, jax.random.bits(jax.random.key(0), (3,))


SETTINGS = [
    contextlib.nullcontext,
    lambda: jax.threefry_partitionable(False),
    lambda: jax.default_prng_impl("rbg"),
    lambda: jax.enable_x64(False),
]
ALIKE = st.sampled_from([1, 1.0, True])
CALLS = st.tuples(
    st.sampled_from([1, 1.0, True, (1,), (1.0,)]),
    st.sampled_from([np.int8(100), jnp.int8(100)]),
    ALIKE,
    ALIKE,
    st.sampled_from(SETTINGS),
)


@pytest.mark.slow
@settings(max_examples=15)
@given(first=CALLS, other=CALLS, part=st.integers(0, 4))
def test_a_call_after_any_change_equals_a_first_call(first, other, part):
    def call(function, key, value, factor, offset, setting):
        with setting():
            return function(Table({key: value}, factor), offset)

    second = (*first[:part], other[part], *first[part + 1 :])
    compiled = lw.compile_tree(weighted, static_argnames="offset")
    warm = [call(compiled, *parts) for parts in (first, second, other, first)]
    for parts, found in zip((first, second, other, first), warm, strict=True):
        compiled.clear()
        assert lw.diff(found, call(compiled, *parts)) == []


@pytest.mark.parametrize(
    "make", [dict, collections.OrderedDict, functools.partial(collections.defaultdict, list)]
)
def test_dict_keys_that_are_equal_but_of_other_types_have_their_own_plans(make):
    f, x = lw.compile_tree(lambda d: sum(k * v for k, v in d[1].items())), jnp.int8(100)
    found = [f([{"a": x}, make({key: x})]) for key in (2, 2.0, 2, 2.0)]
    assert list(map(float, found)) == [-56, 200, -56, 200]
    assert len(f.plans) == 2
    assert "2.0" in f.plans[1].reason


@pytest.mark.parametrize("size", [100, 100_000])
def test_a_numpy_buffer_may_be_reused_as_soon_as_a_call_returns(size):
    block = np.zeros(size + 16)
    buffer = block[(-block.ctypes.data % 64) // 8 :][:size]  # XLA borrows one that is so aligned
    mean, results = lw.compile_tree(lambda x: jnp.sort(x).mean()), []
    for i in range(10):
        buffer[:] = i
        results.append(mean(buffer))
    np.testing.assert_allclose(results, range(10))


def test_a_new_capture_sees_an_int_array_that_was_changed_in_place():
    counts = np.full(3, 10)
    with jax.enable_x64(False):
        held, add = jax.jit(lambda x: x - counts), lw.compile_tree(lambda x: x + counts)
        held(1.0), add(jnp.zeros(3))
        counts[:] = 20
        assert [(f.path, f.kind) for f in lw.audit(add, jnp.zeros(3))] == [("counts", "closure")]
        add.clear()
        assert add(jnp.zeros(3)).tolist() == [20, 20, 20]


def test_audit_sees_that_a_derivative_rule_has_changed_since_capture():
    def sine(slope):
        f = jax.custom_jvp(lambda x: jnp.sin(x))
        f.defjvp(lambda p, t: (f(*p), slope * t[0]))
        return f

    rule = sine(1.0)
    compiled = lw.compile_tree(lambda x: rule(x))
    compiled(jnp.ones(2))
    assert lw.audit(compiled, jnp.ones(2)) == []
    rule = sine(2.0)
    assert {finding.kind for finding in lw.audit(compiled, jnp.ones(2))} == {"closure"}


@lw.PytreePolicy(ignore_defaults={"_area": None}).register
class Square:
    def __init__(self, side):
        self.side, self._area = side, None

    def area(self):
        if self._area is None:
            self._area = self.side**2
        return self._area

    __call__ = area


BINDINGS = {
    "method": lambda square: square.area,
    "object": lambda square: square,
    "partial": lambda square: functools.partial(Square.area, square),
    "keyword": lambda square: functools.partial(Square.area, self=square),
    "partial of a method": lambda square: functools.partial(square.area),
    "compiled": lambda square: lw.compile_tree(square.area),
}


@pytest.mark.parametrize("binding", BINDINGS)
def test_audit_examines_the_object_that_a_callable_holds(binding):
    square = Square(jnp.array(3.0))
    assert lw.audit(BINDINGS[binding](square)) == []
    assert square._area is None
    square.area()
    square.side = jnp.array(4.0)
    found = lw.audit(BINDINGS[binding](square))
    assert [(finding.path, finding.kind) for finding in found] == [("self._area", "stale_cache")]
    assert square._area == 9


@pytest.mark.parametrize("register", [lambda cls: cls, lw.PytreePolicy().register])
@pytest.mark.parametrize("bind", [lambda c: c.step, lambda c: functools.partial(type(c).step, c)])
def test_audit_sees_a_method_change_its_object_and_leaves_the_object_alone(register, bind):
    @register
    class Counter:
        def step(self, x):
            self.total = self.total + x
            return x

    counter = Counter()
    counter.total = jnp.zeros(())
    found = lw.audit(bind(counter), jnp.ones(()))
    assert [f.path for f in found if f.kind == "mutation"] == ["self.total"]
    assert counter.total == 0
