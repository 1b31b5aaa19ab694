import copy
import json
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt as u
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw


@lw.model
class Line:
    height: float
    width: float
    label: str = lw.static(default="")


def spectrum():
    lines = [Line(1.0, 2.0), Line(3.0, 4.0)]
    return {"lines": lines, "grid": np.arange(6.0).reshape(2, 3), "order": 3, "shape": jnp.exp}


def test_the_vector_is_in_leaf_order_then_c_order():
    p = lw.Parameterization(spectrum(), ["lines[*].width", "grid[:, ::-2]"], fixed="grid[1, 0]")
    assert p.names == ("grid[0, 0]", "grid[0, 2]", "grid[1, 2]", "lines[0].width", "lines[1].width")
    np.testing.assert_array_equal(p.to_vector(spectrum()), [0, 2, 5, 2, 4])


def test_fixed_leaves_pass_through_untouched():
    model = spectrum()
    model["grid"][0, :2] = -0.0, np.nan
    new = lw.Parameterization(model, ["lines[0].width", "grid[1]"]).from_vector(model, np.ones(4))
    assert (new["order"], new["shape"], new["lines"][1].width) == (3, jnp.exp, 4.0)
    assert np.asarray(new["grid"])[0].tobytes() == model["grid"][0].tobytes()


@given(st.lists(st.booleans(), min_size=6, max_size=6))
def test_a_mask_frees_exactly_its_entries(bits):
    model, mask = {"grid": np.arange(6.0).reshape(2, 3)}, np.reshape(bits, (2, 3))
    p = lw.Parameterization.from_filter(model, {"grid": mask})
    new = p.from_vector(model, p.to_vector(model) + 10)
    np.testing.assert_array_equal(new["grid"], model["grid"] + 10 * mask)
    assert p == lw.Parameterization(model, list(p.names))
    assert p == lw.Parameterization.from_filter(model, p.free_spec)


def test_three_constructors_give_one_value():
    model = spectrum()
    spec = lw.replace(jax.tree.map(lambda _: False, model), {"lines[1]": True})
    built = [
        lw.Parameterization(model, {"lines[1]": None, "lines[1].width": lw.Exp()}),
        lw.Parameterization.from_where(
            model, lambda m: (m["lines"][1].width, m["lines"][1].height), (lw.Exp(), None)
        ),
        lw.Parameterization.from_filter(model, spec, [None, lw.Exp()]),
    ]
    built += [pickle.loads(pickle.dumps(built[0])), copy.deepcopy(built[0])]
    assert len(set(built)) == 1
    assert built[0] != lw.Parameterization(model, "lines[1]")
    with pytest.raises(AttributeError, match="immutable"):
        built[0].size = 1


def test_where_frees_only_the_chosen_path_of_a_shared_array():
    shared = jnp.ones(2)
    p = lw.Parameterization.from_where({"a": shared, "b": shared}, lambda m: m["b"])
    assert p.names == ("b[0]", "b[1]")


def test_an_empty_selection_has_an_empty_vector():
    p = lw.Parameterization(spectrum(), [])
    assert p.to_vector(spectrum()).shape == (0,)
    assert p.log_det_jacobian(np.zeros(0)) == 0
    assert not lw.diff(p.from_vector(spectrum(), np.zeros(0)), spectrum())


def test_each_leaf_returns_in_its_own_dtype():
    model = {"a": np.float32(1.5), "b": np.array([2.0], ">f8"), "c": jnp.ones(1, jnp.bfloat16)}
    p = lw.Parameterization(model, {"**": lw.Exp()})
    assert p.to_vector(model).dtype == np.float64
    assert not lw.diff(p.from_vector(model, p.to_vector(model)), model)


def test_it_composes_with_jit_vmap_and_grad():
    model = Line(1.0, 2.0)
    traces = []

    def build():
        return lw.Parameterization(model, {"width": lw.Exp()}, tied={"height": lw.Tie("width", 3)})

    def area(p, vec):
        traces.append(p)
        line = p.from_vector(model, vec)
        return line.height * line.width

    for compiled in (jax.jit(area), jax.jit(area, static_argnums=0)):
        assert [compiled(build(), np.zeros(1)) for _ in range(2)] == [3, 3]
    assert len(traces) == 2
    slopes = jax.vmap(jax.grad(area, 1), (None, 0))(build(), np.log([[1.0], [2.0]]))
    np.testing.assert_allclose(slopes, [[6], [24]])
    widths = jax.vmap(build().to_vector)(Line(np.ones(2), np.array([1.0, np.e])))
    np.testing.assert_allclose(widths, [[0], [1]])


def test_ties_apply_in_dependency_order():
    model = dict.fromkeys("abcd", 1.0) | {"f": np.zeros(3)}
    tied = {
        "a": lambda m: m["b"] * m["f"][2],
        "b": lw.Tie("c", scale=2, offset=1),
        "c": "d",
        "f[2]": lambda m: 1 - m["f"][0] - m["f"][1],
        "f[1]": lw.Tie("f[0]", scale=2),
    }
    p = lw.Parameterization(model, tied=tied)
    assert p.names == ("d", "f[0]")
    new = p.from_vector(model, [5.0, 0.125])
    assert (new["a"], new["b"], new["c"]) == (11 * 0.625, 11, 5)
    np.testing.assert_array_equal(new["f"], [0.125, 0.25, 0.625])


def test_a_wildcard_or_container_can_be_tied():
    shared = lw.Parameterization(spectrum(), "lines", tied={"lines[*].width": "lines[0].width"})
    assert shared.names == ("lines[0].height", "lines[0].width", "lines[1].height")
    twins = lw.Parameterization(spectrum(), "lines", tied={"lines[1]": "lines[0]"})
    assert jax.tree.leaves(twins.from_vector(spectrum(), [7, 8])["lines"]) == [7, 8, 7, 8]


@pytest.mark.parametrize(
    ("tied", "circle"),
    [
        ({"a": "b", "b": "c", "c": "a"}, "'a' -> 'b' -> 'c' -> 'a'"),
        ({"a": "a"}, "'a' -> 'a'"),
        ({"a": lambda m: jnp.where(m["b"] < 0, 1.0, 2.0), "b": "a"}, "'a' -> 'b' -> 'a'"),
    ],
)
def test_a_circle_of_ties_is_shown(tied, circle):
    with pytest.raises(ValueError, match=circle):
        lw.Parameterization(dict.fromkeys("abc", 1.0), tied=tied)


def test_ties_and_constraints_survive_fix_and_free():
    tied = {"lines[1].width": "lines[0].width"}
    p = lw.Parameterization(spectrum(), {"**": None, "**.width": lw.Exp()}, tied=tied)
    assert p.fix("**").size == 0
    assert p.fix("**").free("**") == p
    assert p.fix("grid").names == ("lines[0].height", "lines[0].width", "lines[1].height")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"free": "order"}, "'order' is of type int.*\n.*1.0"),
        ({"free": "lines[0].label"}, "is static"),
        ({"free": "lines[0].widht"}, "nearest paths are 'lines\\[0\\].width'"),
        ({"free": {"grid": lw.Exp(), "grid[0, 1]": lw.Bounds(0)}}, r"'grid\[0, 1\]' is given two"),
        ({"free": {"grid": lw.Bounds(0), "**": lw.Bounds(1)}}, "two different"),
        ({"free": {"grid": lw.Exp}}, r"Pass an instance: Exp\(\)"),
        ({"free": {"grid": (0, 1)}}, "not a constraint"),
        ({"free": {"grid": lw.Bounds([0, 0])}}, r"'grid' has shape \(2,\)"),
        ({"tied": {"lines[0].width": "grid"}}, r"gives shape \(2, 3\)"),
        ({"tied": {"lines[0].width": 2.0}}, "fixed="),
        ({"tied": {"lines[0].width": "lines[*].height"}}, "can name several"),
        ({"tied": {"lines[0].width": lambda m: None}}, "returned None"),
        ({"tied": {"grid": "order", "grid[0]": "order"}}, "tied twice"),
    ],
)
def test_a_bad_selection_is_refused(options, expected):
    with pytest.raises(lw.LeafwiseError, match=expected):
        lw.Parameterization(spectrum(), **options)


@pytest.mark.parametrize("value", [True, 1j, np.arange(2), jax.random.key(0)])
def test_only_real_floating_leaves_can_be_named_free(value):
    model = {"a": value, "b": 1.0}
    assert lw.Parameterization(model).names == ("b",)
    for build in (
        lambda: lw.Parameterization(model, "a"),
        lambda: lw.Parameterization.from_where(model, lambda m: m["a"]),
        lambda: lw.Parameterization.from_filter(model, {"a": True, "b": False}),
    ):
        with pytest.raises(TypeError, match="'a' is of type"):
            build()


def test_a_vector_of_the_wrong_length_is_refused_everywhere():
    model = Line(1.0, 2.0)
    p, vec = lw.Parameterization(model), np.zeros(3)
    density = p.log_density(lambda m: m.width, model)
    for call in (
        p.log_det_jacobian,
        density,
        *(lambda v, f=f: f(model, v) for f in (p.from_vector, p.named)),
    ):
        with pytest.raises(ValueError, match="has 2 coordinates"):
            call(vec)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (Line(u.Quantity(np.ones(2), "km"), 2.0), r"'height' has shape \(2,\)"),
        (Line(u.Quantity(1.0, "m"), 2.0), "height.*km.*m"),
        (Line(u.Quantity(1.0, "km"), 2.0, "other"), "label: static"),
        (Line(u.Quantity(1.0, "km"), 2), "'width' is of type int"),
    ],
)
def test_another_model_is_refused(other, expected):
    p = lw.Parameterization(Line(u.Quantity(1.0, "km"), 2.0))
    for call in (p.to_vector, lambda m: p.from_vector(m, np.ones(2))):
        with pytest.raises(lw.LeafwiseError, match=expected):
            call(other)


def test_bounds_and_ties_convert_units():
    model = {"far": u.Quantity(1.0, "km"), "near": u.Quantity(1.0, "m"), "t": u.Quantity(1.0, "s")}
    tied = {
        "near": lw.Tie("far", offset=u.Quantity(50.0, "cm")),
        "t": lw.Tie("far", scale=u.Quantity(2.0, "ms/m")),
    }
    p = lw.Parameterization(model, {"far": lw.Bounds(0, u.Quantity(4000.0, "m"))}, tied=tied)
    new = p.from_vector(model, [0.0])
    assert [str(x.unit) for x in new.values()] == ["km", "m", "s"]
    np.testing.assert_allclose(jax.tree.leaves(new), [2, 2000.5, 4])
    with pytest.raises(ValueError, match="'t' to 'far' is in km"):
        lw.Parameterization(model, tied={"t": "far"})
    with pytest.raises(ValueError, match="limit of 't' is in m"):
        lw.Parameterization(model, {"t": lw.Bounds(u.Quantity(0.0, "m"))})


def test_a_magnitude_is_not_converted_by_a_factor():
    try:
        model = {"flux": u.Quantity(1.0, "Jy"), "magnitude": u.Quantity(9.0, "mag(AB)")}
    except TypeError:
        pytest.skip("this unxt has no magnitudes")
    with pytest.raises(ValueError, match="linear unit"):
        lw.Parameterization(model, tied={"flux": "magnitude"})


@pytest.mark.slow
def test_optional_libraries_stay_unloaded():
    script = (
        "import sys, leafwise as lw\n"
        "lw.fit(lambda m: m - 1, 0.0, {'': lw.Bounds(-5)}, scale_errors=False)\n"
        "print(sorted({'unxt', 'pandas', 'matplotlib', 'optax', 'rich'} & set(sys.modules)))"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "[]\n"


STORED = {
    "format": 1,
    "leaves": [
        {
            "path": "a",
            "shape": [3],
            "unit": None,
            "free": [0, 1],
            "constraints": [
                {"type": "Bounds", "entries": [0, 2], "lower": 0.0, "upper": [1.0, None]},
                {"type": "Exp", "entries": [1]},
            ],
        }
    ],
    "ties": [
        {
            "target": {"path": "b", "shape": [], "unit": None, "entries": "all"},
            "source": {"path": "a", "shape": [3], "unit": None, "entries": [1]},
            "scale": 2.0,
            "offset": 0.0,
        }
    ],
}


def test_format_one_is_written_and_read():
    model = {"a": np.full(3, 0.5), "b": 1.0}
    free = {"a[::2]": lw.Bounds(0, [1, np.inf]), "a[1]": lw.Exp()}
    p = lw.Parameterization(model, free, fixed="a[2]", tied={"b": lw.Tie("a[1]", 2)})
    assert json.loads(json.dumps(p.to_dict(), allow_nan=False)) == STORED
    assert lw.Parameterization.from_dict(model, STORED) == p


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        ({"a": np.ones(4), "b": 1.0}, STORED, r"'a' has shape \[4\]"),
        ({"a": u.Quantity(np.ones(3), "m"), "b": 1.0}, STORED, "'a' has unit m"),
        ({"a": np.ones(3)}, STORED, "names 'b', which this model lacks"),
        ({}, {"format": 3}, "Upgrade"),
        ({}, {"format": 1, "leaves": [3]}, "damaged"),
        ({}, [], "not a stored"),
    ],
)
def test_a_stored_selection_that_does_not_fit_is_refused(model, data, expected):
    with pytest.raises(lw.LeafwiseError, match=expected):
        lw.Parameterization.from_dict(model, data)


def test_code_is_not_stored():
    with pytest.raises(TypeError, match="'height' is tied by a function"):
        lw.Parameterization(Line(1.0, 2.0), tied={"height": lambda m: m.width}).to_dict()


def test_named_draws_keep_their_leading_axes():
    model = {"w": np.array([0.5, 0.5]), "s": 1.0, "t": 1.0, "fixed": 1.0}
    p = lw.Parameterization(model, {"w": lw.Simplex(), "s": lw.Exp()}, tied={"t": "s"})
    draws = np.random.default_rng(0).normal(size=(2, 5, 2))
    named = p.named(model, draws)
    assert {k: v.shape for k, v in named.items()} == {"s": (2, 5), "t": (2, 5), "w": (2, 5, 2)}
    np.testing.assert_allclose(named["t"], np.exp(draws[..., 0]))
    np.testing.assert_allclose(named["w"][..., 0], 1 / (1 + np.exp(-draws[..., 1])))


@pytest.mark.slow
def test_sampling_recovers_a_conjugate_posterior():
    import blackjax

    def log_prob(m, counts):
        return jnp.sum(counts * jnp.log(m["w"])) + 4 * jnp.log(m["rate"]) - 2 * m["rate"]

    model = {"w": np.full(3, 1 / 3), "rate": 1.0}
    p = lw.Parameterization(model, {"w": lw.Simplex(), "rate": lw.Exp()})
    nuts = blackjax.nuts(p.log_density(log_prob, model, args=([1, 2, 6],)), 0.3, jnp.ones(p.size))

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, state.position

    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = p.named(model, jax.lax.scan(step, nuts.init(p.to_vector(model)), keys)[1])
    np.testing.assert_allclose(draws["w"].mean(0), np.array([2, 3, 7]) / 12, atol=0.01)  # Dirichlet
    np.testing.assert_allclose([draws["rate"].mean(), draws["rate"].var()], [2.5, 1.25], rtol=0.06)
