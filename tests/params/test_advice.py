"""Each message of a parameterization that names a fix, and that fix followed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt

import leafwise as lw

P = lw.Parameterization


@lw.model
class Line:
    width: float
    shift: float = lw.static(default=0.0)


class Tanh(lw.AbstractBijector):
    forward, inverse = staticmethod(jnp.tanh), staticmethod(jnp.arctanh)

    def forward_log_det_jacobian(self, x):
        return -2 * jnp.log(jnp.cosh(x))


def model(**changes):
    return {"a": 0.5, "b": 2.0, "w": np.array([0.2, 0.3, 0.5])} | changes


def use(free="**", *, fixed=(), tied=None, **changes):
    """Build a parameterization, and go to its vector and back."""
    p = P(model(**changes), free, fixed=fixed, tied=tied)
    return p.from_vector(model(**changes), p.to_vector(model(**changes)))


def density(reduce, args):
    p = P(model(), "a")
    return p.log_density(lambda m, data: reduce(m["a"] - data), model(), args=args)(jnp.zeros(1))


def stored(**changes):
    return P(model(), "a").to_dict() | changes


def mask(**changes):
    return jax.tree.map(lambda _: False, model()) | changes


pair = {"x": 1.0, "y": 2.0}
many = jax.tree.map(lambda x: np.stack([x, x]), model())

# The message, the mistake, and each fix that it names.
ADVICE = [
    ("Use Bounds, Exp or Softplus", lambda: lw.Sigmoid(0, np.inf),
     lambda: use({"a": lw.Bounds(0, np.inf), "b": lw.Exp(), "w": lw.Softplus()})),
    ("Pass a number, an array or a quantity", lambda: lw.Bounds("0"),
     lambda: use({"a": lw.Bounds(0), "w": lw.Bounds(np.zeros(3))}),
     lambda: use({"a": lw.Bounds(unxt.Quantity(0.0, "m"))}, a=unxt.Quantity(1.0, "km"))),
    ("must not be NaN.*Pass a number", lambda: lw.Bounds(np.nan), lambda: use({"a": lw.Bounds(0)})),
    ("Swap them, or use fixed=", lambda: lw.Bounds(1, 0),
     lambda: use({"a": lw.Bounds(0, 1)}), lambda: use(fixed="a")),
    ("Give them one shape", lambda: lw.Bounds([0, 0], [1, 1, 1]),
     lambda: use({"w": lw.Bounds([0, 0, 0], [1, 1, 1])})),
    ("with the comma", lambda: density(jnp.sum, np.ones(2)),
     lambda: density(jnp.sum, (np.ones(2),))),
    (r"convert text with \.astype\(float\)", lambda: density(jnp.sum, (np.array(["1"], object),)),
     lambda: density(jnp.sum, (np.array(["1"], object).astype(float),))),
    ("Sum its terms with jnp.sum", lambda: density(jnp.square, (np.ones(2),)),
     lambda: density(lambda terms: jnp.sum(jnp.square(terms)), (np.ones(2),))),
    ("Make it a traced floating field", lambda: use("a.shift", a=Line(1.0)),
     lambda: use("a.width", a=Line(1.0))),
    ("Write it as a float", lambda: use("a", a=1), lambda: use("a", a=1.0),
     lambda: use("a", a=np.arange(2).astype(float))),
    ("imaginary parts as two leaves", lambda: use("a", a=1j), lambda: use("a", a=[0.0, 1.0])),
    ("Leave it out of the selection", lambda: use(["a", "b"], a="x"), lambda: use("b", a="x")),
    ("Build a Parameterization for this model", lambda: P(model()).to_vector(pair),
     lambda: P(pair).to_vector(pair)),
    ("Build one for this model.*jax.vmap", lambda: P(model()).to_vector(many),
     lambda: P(many).to_vector(many), lambda: jax.vmap(P(model()).to_vector)(many),
     lambda: lw.fit(lambda m: m["a"] - np.ones(2), many, P(model(), "a"), in_axes=(0,))),
    ("Narrow the selectors so", lambda: use({"**": lw.Exp(), "a": lw.Softplus()}),
     lambda: use({"w": lw.Exp(), "a": lw.Softplus()})),
    ("Free or fix it whole", lambda: use({"w": lw.Simplex()}, fixed="w[0]"),
     lambda: use({"w": lw.Simplex()}), lambda: use({"w": lw.Simplex()}, fixed="w")),
    (r"Use None, Bounds\(lower, upper\)", lambda: use({"a": (0, 1)}),
     lambda: use({"a": lw.Bounds(0, 1), "b": None, "w": lw.Exp()})),
    (r"Pass an instance: Exp\(\)", lambda: use({"a": lw.Exp}), lambda: use({"a": lw.Exp()})),
    ("in one array", lambda: use({"a": lw.Ordered()}, a=[1.0, 2.0]),
     lambda: use({"a": lw.Ordered()}, a=np.array([1.0, 2.0]))),
    ("widen the limits, or use fixed=",
     lambda: use({"a": lw.Bounds(1, 1 + 1e-9)}, a=np.float32(1)),
     lambda: use({"a": lw.Bounds(1, 2)}, a=np.float32(1)), lambda: use(fixed="a", a=np.float32(1))),
    ("Pass one number, or that shape", lambda: use({"w": lw.Bounds([0, 0])}),
     lambda: use({"w": lw.Bounds(0)}), lambda: use({"w": lw.Bounds([0, 0, 0])})),
    ("Make it positive, and summing to 1", lambda: use({"w": lw.Simplex()}, w=np.ones(2)),
     lambda: use({"w": lw.Simplex()}, w=np.ones(2) / 2)),
    ("Make it strictly increasing", lambda: use({"w": lw.Ordered()}, w=np.ones(2)),
     lambda: use({"w": lw.Ordered()})),
    ("Make it symmetric and positive", lambda: use({"w": lw.PositiveDefinite()}, w=-np.eye(2)),
     lambda: use({"w": lw.PositiveDefinite()}, w=np.eye(2))),
    ("Start it at a finite number", lambda: use(a=np.nan), lambda: use(a=0.0)),
    ("Start it between the bounds, or widen them", lambda: use({"b": lw.Bounds(0, 1)}),
     lambda: use({"b": lw.Bounds(0, 1)}, b=0.5), lambda: use({"b": lw.Bounds(0, 2)})),
    ("forward method can return", lambda: use({"b": Tanh()}),
     lambda: use({"b": Tanh()}, b=Tanh().forward(1.0))),
    (r"Start it above 0, or use Bounds\(0\)", lambda: use({"a": lw.Exp()}, a=0.0),
     lambda: use({"a": lw.Exp()}), lambda: use({"a": lw.Bounds(0)}, a=0.0)),
    (r"strictly inside, or use Bounds\(0, 2\)", lambda: use({"b": lw.Sigmoid(0, 2)}),
     lambda: use({"b": lw.Sigmoid(0, 2)}, b=1.0), lambda: use({"b": lw.Bounds(0, 2)})),
    ("must map selectors to ties", lambda: use(tied=["a", "b"]), lambda: use(tied={"a": "b"})),
    ("Write 1.0 rather than 1", lambda: use(tied={"a[*]": "b"}, a=[1]),
     lambda: use(tied={"a[*]": "b"}, a=[1.0])),
    ("Use a path, a Tie or a function.*fixed=", lambda: use(tied={"a": 2.0}),
     lambda: use(tied={"a": lw.Tie("b")}), lambda: use(fixed="a", a=2.0)),
    ("Give a single path, or a function", lambda: use(tied={"b": "a.shift"}, a=Line(1.0)),
     lambda: use(tied={"b": "a.width"}, a=Line(1.0)),
     lambda: use(tied={"b": lambda m: m["a"].shift}, a=Line(1.0))),
    ("Tie a leaf to a leaf, or a container", lambda: use(tied={"a": "b"}, b=pair),
     lambda: use(tied={"a": "b.x"}, b=pair), lambda: use(tied={"a": "b"}, a=pair, b=pair)),
    ("Tie them to one number, or to that shape", lambda: use(tied={"w[:2]": "b"}, b=np.ones(3)),
     lambda: use(tied={"w[:2]": "b[0]"}, b=np.ones(3)),
     lambda: use(tied={"w[:2]": "b[:2]"}, b=np.ones(3))),
    ("Return a real number or array", lambda: use(tied={"a": lambda m: 1j * m["b"]}),
     lambda: use(tied={"a": lambda m: abs(1j * m["b"])})),
    ("Narrow the selectors to one tie", lambda: use(tied={"w": "a", "w[0]": "b"}),
     lambda: use(tied={"w[1:]": "a", "w[0]": "b"})),
    ("Leave one of them free or fixed", lambda: use(tied={"a": "b", "b": "a"}),
     lambda: use(tied={"a": "b"}), lambda: use(tied={"a": "b"}, fixed="b")),
    ("index that part before", lambda: use(tied={"w[0]": lambda m: m["w"] @ np.array([0, 1, 1])}),
     lambda: use(tied={"w[0]": lambda m: m["w"][1:] @ np.array([1, 1])})),
    (r"Return leaves of the model.*'a\[0\]'", lambda: P.from_where(model(), lambda m: m["w"][0]),
     lambda: P.from_where(model(), lambda m: (m["a"], m["w"])), lambda: use("w[0]")),
    ("Start from jax.tree.map", lambda: P.from_filter(model(), {"a": True}),
     lambda: P.from_filter(model(), mask(a=True))),
    (r"Use a bool, or a boolean array of shape \(3,\)", lambda: P.from_filter(model(), mask(w=1)),
     lambda: P.from_filter(model(), mask(w=True)),
     lambda: P.from_filter(model(), mask(w=np.arange(3) > 0))),
    ("with None for no constraint", lambda: P.from_filter(pair, True, [lw.Exp()]),
     lambda: P.from_filter(pair, True, [lw.Exp(), None])),
    (r"Pass shape \(2,\), as to_vector", lambda: P(pair).from_vector(pair, [1.0]),
     lambda: P(pair).from_vector(pair, P(pair).to_vector(pair))),
    (r"Pass shape \(..., 2,\)", lambda: P(pair).named(pair, np.ones((2, 3))),
     lambda: P(pair).named(pair, np.ones((3, 2)))),
    ("Pass real coordinates", lambda: P(pair).from_vector(pair, [1j, 1]),
     lambda: P(pair).from_vector(pair, [1, 1])),
    ("Use fix or free", lambda: setattr(P(pair), "size", 1), lambda: P(pair).fix("x").free("x")),
    ("Use a built-in constraint", lambda: P(pair, {"x": Tanh()}).to_dict(),
     lambda: P(pair, {"x": lw.Sigmoid(-1, 1)}).to_dict()),
    ("Use a path or a Tie", lambda: P(pair, tied={"x": lambda m: m["y"]}).to_dict(),
     lambda: P(pair, tied={"x": "y"}).to_dict(),
     lambda: P(pair, tied={"x": lw.Tie("y")}).to_dict()),
    ("Pass the dict that to_dict returned", lambda: P.from_dict(model(), str(stored())),
     lambda: P.from_dict(model(), stored())),
    ("returned, unchanged", lambda: P.from_dict(model(), stored(ties=None)),
     lambda: P.from_dict(model(), stored())),
    ("Pass a model like the original", lambda: P.from_dict(many, stored()),
     lambda: P.from_dict(model(a=9.0), stored())),
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("case", ADVICE, ids=lambda case: case[0])
def test_following_the_advice_succeeds(case):
    message, mistake, *fixes = case
    with pytest.raises(lw.LeafwiseError, match=f"(?s){message}"):
        mistake()
    for fix in fixes:
        fix()


def test_freeing_or_fixing_only_tied_entries_warns():
    p = P(model(), tied={"b": "a", "w[0]": "a"})
    assert p.free("w", "*") == p
    for switch, selector in (p.free, "b"), (p.fix, "w[0]"):
        with pytest.warns(lw.LeafwiseWarning, match="is tied, and stays tied"):
            assert switch(selector) == p


def test_a_chain_within_one_tie_is_not_called_a_circle():
    with pytest.raises(ValueError, match="each entry a tie of its own"):
        P(model(), tied={"w[1:]": "w[:-1]"})
    assert P(model(), "w", tied={"w[1]": "w[0]", "w[2]": "w[1]"}).names == ("w[0]",)


def test_none_is_not_a_choice_of_what_is_free():
    with pytest.raises(TypeError, match="Leave free out"):
        P(model(), None, tied={"b": "a"})
