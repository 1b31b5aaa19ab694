"""Selections of large leaves are held and stored as slices, and mean what NumPy's indices mean."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leafwise as lw

P = lw.Parameterization
FIXTURES = Path(__file__).with_name("fixtures")
MODEL = {"w": np.ones((20, 30)), "tied": np.ones((20, 30)), "v": np.ones(400)}


def selection():
    free = {"w": lw.Bounds(0, np.arange(2, 32)), "v[:100]": lw.Exp(), "v[100:]": lw.Bounds(-1)}
    return P(MODEL, free, fixed=["w[0]", "v[::3]"], tied={"tied": lw.Tie("w", 2)})


def test_format_two_is_written_and_read():
    stored = json.loads((FIXTURES / "selection-2.json").read_text())
    assert selection().to_dict() == stored
    assert P.from_dict(MODEL, stored) == selection()


def test_a_large_selection_of_format_one_still_opens():
    assert (
        P.from_dict(MODEL, json.loads((FIXTURES / "selection-1.json").read_text())) == selection()
    )


@pytest.mark.parametrize("name", ["listed", "sliced"])
def test_both_saved_forms_open(name):
    assert lw.load(FIXTURES / f"{name}.safetensors") == selection()


def test_resuming_with_another_row_frozen_names_the_leaf():
    assert lw.load(FIXTURES / "sliced.safetensors", selection()) == selection()
    with pytest.raises(ValueError, match="leaves.w.free_entries"):
        lw.load(FIXTURES / "sliced.safetensors", selection().fix("w[1]"))


def test_a_whole_tie_follows_its_source():
    p = selection()
    moved = p.from_vector(MODEL, np.linspace(-1, 1, p.size))
    np.testing.assert_array_equal(moved["tied"], 2 * moved["w"])
    assert p.size == len(p.names) == 19 * 30 + 266


parts = st.sampled_from(["0", "-1", ":", "2:", "1:5", "::2", "::-3", "[0, 3, 4]"])
indices = st.lists(parts, min_size=1, max_size=3).map(", ".join)


@settings(max_examples=30)
@given(st.lists(indices, max_size=3), indices)
def test_slices_survive_every_way_of_storing(tmp_path_factory, fixed, bounded):
    model, expected = {"w": np.ones((6, 7, 8))}, np.ones((6, 7, 8), bool)
    for index in fixed:
        expected[eval(f"np.s_[{index}]")] = False
    p = P(model, {"w": None, f"w[{bounded}]": lw.Bounds(0, 2)}, fixed=[f"w[{i}]" for i in fixed])
    np.testing.assert_array_equal(p.free_spec["w"], expected)
    lw.save(path := tmp_path_factory.getbasetemp() / "slices", p)
    assert P.from_dict(model, json.loads(json.dumps(p.to_dict()))) == p
    assert lw.load(path) == pickle.loads(pickle.dumps(p)) == p


def test_an_irregular_mask_is_listed(tmp_path):
    mask = np.random.default_rng(0).random(1000) < 0.5
    p = P.from_filter(np.ones(1000), mask)
    assert p.to_dict()["format"] == 1
    assert p.to_dict()["leaves"][0]["free"] == np.flatnonzero(mask).tolist()
    lw.save(tmp_path / "a", p)
    assert lw.load(tmp_path / "a") == p


def test_what_is_stored_does_not_grow_with_the_leaf(tmp_path):
    def stored(n):
        model = dict.fromkeys("ab", jax.ShapeDtypeStruct((n, n), np.float32))
        p = P(model, {"a": lw.Bounds(0, 1)}, fixed=["a[0]", "a[:, ::2]"], tied={"b": "a"})
        lw.save(tmp_path / "a", p)
        return len(json.dumps(p.to_dict())), (tmp_path / "a").stat().st_size

    assert stored(100) == stored(900)


@pytest.mark.parametrize("box", ["0:21, 0:30", "0:20", "0:20:0, 0:30", "a:b, 0:30", "-1:2, 0:3"])
def test_damaged_slices_are_refused(box):
    stored = P(MODEL, "w[1:]").to_dict()
    stored["leaves"][0]["free"] = {"only": [box]}
    with pytest.raises(lw.LeafwiseError, match="damaged"):
        P.from_dict(MODEL, stored)


def test_many_components_get_their_own_coordinates():
    peak = {"a": 1.0, "b": np.ones(2), "c": np.float32(1), "t": 1.0, "w": np.full(3, 1 / 3)}
    model = {"peaks": [peak] * 20, "z": 1.0}
    free = {"**": None, "**.a": lw.Exp(), "**.w": lw.Simplex()}
    p = P(model, free, fixed=["peaks[3].a", "peaks[5].b[0]"], tied={"**.t": "peaks[1].a"})
    vec = np.linspace(-1, 1, p.size)
    found = jax.device_get(jax.jit(p.from_vector)(model, jnp.asarray(vec)))
    for name, x in zip(p.names, vec, strict=True):
        if ".w" in name:
            x, value = np.exp(x), lw.get(found, name) / lw.get(found, name[:-3])[-1]
        else:
            x, value = np.exp(x) if name.endswith(".a") else x, lw.get(found, name)
        assert value == pytest.approx(x, rel=1e-6)
    last = found["peaks"][-1]
    assert (last["t"], last["c"].dtype) == (found["peaks"][1]["a"], np.float32)
    assert found["peaks"][3]["a"] == found["peaks"][5]["b"][0] == 1
