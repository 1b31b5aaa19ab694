"""What a function can read, and what tracing it leaves behind."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.programs import reachable

TABLE = np.arange(3.0)


class Holder:
    def __init__(self, data):
        self.data = data

    def read(self):
        return self.data

    def __call__(self):
        return self.read()


class Slotted:
    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data


WAYS = {
    "TABLE": lambda _: lambda: TABLE,
    "data": lambda data: lambda: data,
    "default": lambda data: lambda default=data: default,
    "keyword": lambda data: functools.partial(lambda keyword: keyword, keyword=data),
    "held.a[1]": lambda data: lambda held={"a": [0, data]}: held,
    "self.data": lambda data: Holder(data).read,
    "slotted.data": lambda data: (lambda slotted: lambda: slotted.data)(Slotted(data)),
    "space.data": lambda data: (lambda space: lambda: space.data)(types.SimpleNamespace(data=data)),
    "jitted": lambda data: jax.jit(lambda jitted=data: jitted),
    "compiled": lambda data: lw.compile_tree(lambda compiled=data: compiled),
}


@pytest.mark.parametrize("path", WAYS)
def test_an_array_is_found_by_the_name_that_the_code_uses(path):
    assert path in [x.path for x in reachable(WAYS[path](TABLE)) if x.value is TABLE]


def test_a_cycle_and_a_long_list_hide_nothing_else():
    cycle, long, holder = [], [[i] for i in range(100_000)], Holder(TABLE)
    cycle.append(cycle)
    assert any(x.value is TABLE for x in reachable(lambda: (cycle, long, holder())))


class Lazy:
    def __init__(self):
        self.side, self._area, self._valid, self._table = jnp.array(3.0), None, False, {}

    def flagged(self):
        if not self._valid:
            self._area, self._valid = self.side**2, True
        return self._area

    def tabled(self):
        if "area" not in self._table:
            self._table["area"] = self.side**2
        return self._table["area"]

    @functools.cached_property
    def area(self):
        return self.side**2

    def remembered(self):
        return self.area


TRACERS = {
    "compile_tree": lambda method: lw.compile_tree(method)(),
    "compile_tree of a closure": lambda method: lw.compile_tree(lambda: method())(),
    "audit": lw.audit,
    "fit": lambda method: lw.fit(lambda m: m - method() * jnp.array([1.0, 2.0]), 1.0),
    "fit with a held int": lambda method: lw.fit(
        lambda m: m["a"] - method() * jnp.arange(m["n"]), {"a": 1.0, "n": 3}
    ),
}


@pytest.mark.parametrize("method", ["flagged", "tabled", "remembered"])
@pytest.mark.parametrize("how", TRACERS)
def test_no_tracer_is_left_in_an_object_that_was_closed_over(how, method):
    bound = getattr(Lazy(), method)
    TRACERS[how](bound)
    assert float(bound()) == 9


def test_a_change_that_holds_no_tracer_is_kept():
    holder = Holder([])
    lw.compile_tree(lambda x: (holder.data.append("called"), x)[1])(jnp.ones(2))
    assert holder.data == ["called"]
