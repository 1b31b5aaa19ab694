"""Caches that nobody declared, and free leaves that the function never reads."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.fitting.tracing._inputs import take_apart
from leafwise.fitting.tracing._problem import selection_of, trace

X = np.linspace(0, 1, 20)
Y = 4 * X + 2 * X**2 + 1 + 1e-4 * np.sin(40 * X)


class Curve:
    def __init__(self):
        self.a, self.b = jnp.array(1.0), jnp.array(1.0)

    def __call__(self, x):
        return self.square() * x + self.a * x**2 + self.b


class Absent(Curve):
    def square(self):
        if not hasattr(self, "_square"):
            self._square = self.a**2
        return self._square


class Unset(Curve):
    def __init__(self):
        super().__init__()
        self._square = None

    def square(self):
        if self._square is None:
            self._square = self.a**2
        return self._square


class Tabled(Curve):
    def __init__(self):
        super().__init__()
        self._square = {}

    def square(self):
        if 2 not in self._square:
            self._square[2] = self.a**2
        return self._square[2]


class Flagged(Curve):
    def __init__(self):
        super().__init__()
        self._square, self._dirty = None, True

    def square(self):
        if self._dirty:
            self._square, self._dirty = self.a**2, False
        return self._square


class ClassDefault(Unset):
    _square = None
    __init__ = Curve.__init__


STYLES = [Absent, Unset, Tabled, Flagged, ClassDefault]


def plotted(style, **policy):
    """A curve that has been called once, which fills its cache."""
    curve = lw.PytreePolicy(**policy).register(type(style.__name__, (style,), {}))()
    curve(X)
    return curve


def residuals(curve):
    return curve(X) - Y


@pytest.mark.parametrize("style", STYLES)
def test_a_fit_warns_of_a_cache_that_it_holds_still_and_its_advice_works(style):
    with pytest.warns(lw.LeafwiseWarning, match="'_square' is a cache.*holds it still") as said:
        lw.fit(residuals, plotted(style), ["a", "b"])
    assert said[0].filename == __file__
    options = re.search("Add (.*) to the policy", str(said[0].message))[1]
    curve = plotted(style, **eval(f"dict({options})"))
    assert lw.audit(residuals, curve) == []
    assert lw.fit(residuals, curve, ["a", "b"]).model.a == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("style", STYLES)
def test_audit_finds_the_cache_through_an_argument_a_method_or_the_object(style):
    curve = plotted(style)
    for found in (lw.audit(residuals, curve), lw.audit(curve.square), lw.audit(curve, X)):
        paths = [finding.path for finding in found if finding.kind == "undeclared_cache"]
        assert paths in (["curve._square"], ["self._square"])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lw.compile_tree])
def test_every_fit_warns_of_a_nested_cache_though_the_function_is_compiled(wrap):
    model, function = {"parts": [plotted(Absent)]}, wrap(lambda m: residuals(m["parts"][0]))
    for _ in range(2):
        with pytest.warns(lw.LeafwiseWarning, match=r"'parts\[0\]._square' is a cache"):
            lw.fit(function, model, ["**.a", "**.b"])


def test_a_cache_that_is_free_is_reported_too():
    with pytest.warns(lw.LeafwiseWarning, match="varies it on its own"):
        lw.minimize(lambda curve: jnp.sum(residuals(curve) ** 2), plotted(Unset))


def test_a_cache_of_values_that_are_held_does_no_harm():
    result = lw.fit(residuals, plotted(Absent), "b")
    assert result.model.b == pytest.approx(np.mean(Y - X - X**2))


def test_a_derived_property_in_place_of_the_cache_gives_the_right_fit():
    @lw.model
    class Cached:
        a: jax.Array
        _square: jax.Array | None = None

        def square(self):
            if self._square is None:
                object.__setattr__(self, "_square", self.a**2)
            return self._square

    @lw.model
    class Derived:
        a: jax.Array

        @lw.derived
        def square(self):
            return self.a**2

    cached = Cached(jnp.array(1.0))
    cached.square()
    with pytest.warns(lw.LeafwiseWarning, match="Replace the field with a @leafwise.derived"):
        lw.fit(lambda m: m.square() * X + m.a * X**2 + 1 - Y, cached, "a")
    result = lw.fit(lambda m: m.square * X + m.a * X**2 + 1 - Y, Derived(jnp.array(1.0)))
    assert result.model.a == pytest.approx(2, abs=1e-3)


def test_a_property_in_place_of_the_cache_of_another_librarys_class_gives_the_right_fit():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Cached(Unset):
        a: float = 1.0
        b: float = 1.0
        _square: float | None = None

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Computed(Curve):
        a: float = 1.0
        b: float = 1.0

        def square(self):
            return self.a**2

    with pytest.warns(lw.LeafwiseWarning, match="do not store it"):
        lw.fit(residuals, Cached(_square=1.0), ["a", "b"])
    assert lw.fit(residuals, Computed()).model.a == pytest.approx(2, abs=1e-3)


def unread(function, model, params=None):
    inputs = take_apart(model, (), None)
    return trace(function, inputs, selection_of(function, inputs, params), residuals=True).unread


@lw.PytreePolicy().register
class Eager:
    def __init__(self, rate):
        self.rate, self.time = rate, 1 / rate


def test_a_leaf_that_only_init_reads_is_unread():
    assert unread(lambda m: m.time * X, Eager(2.0)) == ("rate",)
    assert unread(lambda m: m.time * X, Eager(2.0), "rate") == ("rate",)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m: m["a"] + m["b"] + m["c"], ()),
        (lambda m: m["b"] * 0, ("a", "c")),
        (lambda m: (jnp.sin(m["a"]), m["c"] + 1)[1], ("a", "b")),
        (jax.jit(lambda m: m["a"] * m["c"]), ("b",)),
        (lambda m: X, ("a", "b", "c")),
    ],
)
def test_the_unread_leaves_are_those_that_no_residual_is_computed_from(function, expected, shape):
    assert unread(function, {"a": 1.0, "b": np.ones(shape), "c": jnp.float32(1)}) == expected


def test_a_leaf_is_read_through_a_tie_only_if_the_tied_leaf_is():
    model = {"a": 1.0, "b": 1.0, "c": 1.0}
    params = lw.Parameterization(model, ["a", "c"], tied={"b": "a"})
    assert unread(lambda m: m["b"] * X + m["c"], model, params) == ()
    assert unread(lambda m: m["c"] * X, model, params) == ("a",)
