"""`stack`, `unstack`, `labels`, and `diff` with tolerances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt

import leafwise as lw


@lw.model
class Line:
    height: object
    width: object = 1.0
    name: str = lw.static(default="")


def member(seed):
    line = Line(float(seed), np.full(2, seed, ">f4"))
    return {"line": line, "key": jax.random.key(seed), "f": jnp.tanh, "none": None}


def test_members_come_back_from_a_stack():
    ensemble = lw.stack(map(member, range(3)))
    assert ensemble["line"].width.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert ensemble["f"] is jnp.tanh
    assert lw.diff(lw.unstack(ensemble), [member(seed) for seed in range(3)]) == []


def test_both_can_be_traced():
    def second(x):
        return lw.unstack(lw.stack([Line(1.0), Line(x**2)]))[1].height

    assert jax.jit(jax.grad(second))(3.0) == 6


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (Line(np.ones(2)), r"height: shape \(\) -> \(2,\)"),
        (Line(1), "height: dtype float64 -> int64"),
        (Line(1.0, name="b"), "name: static '' -> 'b'"),
        (Line(None), "height: structure"),
        (Line("tall"), "height: value"),
    ],
)
def test_stack_names_the_member_and_path_that_differ(odd, message):
    with pytest.raises(ValueError, match=f"Member 2 differs from member 0 at {message}"):
        lw.stack([Line(1.0), Line(jnp.array(2.0)), odd])


def test_stack_neither_mixes_units_nor_narrows():
    with pytest.raises(ValueError, match="Member 1.*unit"):
        lw.stack([unxt.Quantity(1.0, "m"), unxt.Quantity(1.0, "km")])
    with jax.enable_x64(False), pytest.raises(ValueError, match="member 1: 'height' is float64"):
        lw.stack([Line(1.0), Line(np.array(1.0))])


def test_labels_go_to_the_last_selector_that_names_a_leaf():
    tree = {"lines": [Line(1.0), Line(None)], "sky": 1.0, "frozen": None}
    found = lw.labels(tree, {"lines": "a", "**.width": "b", "frozen": "c"}, default=False)
    expected = {"lines": [Line("a", "b"), Line(None, "b")], "sky": False, "frozen": None}
    assert lw.diff(found, expected) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.stack([]), "no trees"),
        (lambda: lw.stack(Line(1.0)), "list of trees"),
        (lambda: lw.stack({"a": Line(1.0)}), "list of trees"),
        (lambda: lw.unstack(Line(np.ones(2))), "'width' is a single number"),
        (lambda: lw.unstack(Line(np.ones(2), np.ones(3))), "'width' has 3 members"),
        (lambda: lw.unstack({"a": "text"}), "no array"),
        (lambda: lw.labels(Line(1.0), {"height": 1}), "no label for 'width'"),
        (lambda: lw.labels(Line(1.0), {"height": 1, "**": 2}), "'height' labels nothing"),
        (lambda: lw.labels(Line(np.ones(2)), {"height[0]": 1}, 0), "a leaf has one label"),
        (lambda: lw.labels(Line(1.0), {"name": 1}, 0), "'name' is static"),
        (lambda: lw.labels(Line(1.0), {"hieght": 1}, 0), "matches nothing"),
        (lambda: lw.labels(Line(1.0), "height"), "takes a mapping"),
        (lambda: lw.diff(1.0, 1.0, rtol=-1), "rtol is -1"),
        (lambda: lw.diff(1.0, 1.0, atol=np.nan), "atol is nan"),
        (lambda: lw.diff(1.0, 1.0, atol="0.1"), "one real number"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(lw.LeafwiseError, match=message):
        call()


@pytest.mark.parametrize("dtype", [np.float64, np.complex64, np.float16, jnp.bfloat16])
def test_tolerances_are_those_of_numpy(dtype):
    values = np.array([0, 0.125, 1, 1.5, 2, 49152, -49152, np.inf, -np.inf, np.nan])
    for a in values:
        for b in values:
            same = not lw.diff(np.array(a, dtype), np.array(b, dtype), rtol=0.25, atol=0.125)
            assert same == np.isclose(a, b, rtol=0.25, atol=0.125, equal_nan=True)


def test_only_what_is_beyond_the_tolerance_is_shown_and_integers_are_exact():
    a, b = {"x": np.ones(3), "step": 1000}, {"x": np.array([1.001, 1, 2]), "step": 1001}
    assert list(map(str, lw.diff(a, b, rtol=0.01))) == [
        "step: value 1000 -> 1001",
        "x: value 1.0 -> 2.0 at x[2] (1 of 3 entries differs)",
    ]


def test_is_leaf_closes_a_container_as_it_does_for_paths():
    tree = {"line": Line(np.ones(2), np.ones(3)), "sky": [1.0, 2.0]}

    def closed(node):
        return isinstance(node, Line | list)

    assert lw.labels(tree, {"line": "a"}, "b", is_leaf=closed) == {"line": "a", "sky": "b"}
    *_, line, sky, total = repr(lw.describe(tree, is_leaf=closed)).splitlines()
    assert (line.split(), sky.split()[0]) == (["line", "traced", "Line", "40"], "sky")
    assert total.strip() == "2 leaves, 40 bytes"
    assert lw.sum_leaves(tree, is_leaf=lambda node: isinstance(node, list)) == 8
    with pytest.raises(TypeError, match="'line' is a Line, which cannot be summed"):
        lw.sum_leaves(tree, is_leaf=closed)
    with pytest.raises(lw.LeafwiseError, match="is_leaf is 'line'"):
        lw.describe(tree, "line")
