"""Numbers that have no path of their own, or that are not the model's, after the model changes."""

import re
from collections import OrderedDict

import jax.numpy as jnp
import numpy as np
import pytest
import unxt

import leafwise as lw
from leafwise.checkpoint import _encoding

P = lw.Parameterization


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def pair_class(*fields, version=1):
    cls = type("Pair", (), {"__annotations__": dict.fromkeys(fields, float)})
    return lw.model(name="positions.Pair", version=version)(cls)


@pytest.mark.parametrize("has_like", [True, False])
def test_a_vector_is_named_after_a_rename_and_the_fix_puts_it_right(path, has_like):
    draws = np.array([[1.0, 2, 3]])
    lw.save(path, {"p": P({"amp": np.zeros(2), "rate": 0.0}), "draws": draws})
    model = {"scale": np.zeros(2), "rate": 0.0}
    like = {"p": P(model), "draws": draws} if has_like else None
    with pytest.warns(lw.LeafwiseWarning, match="of 'p'.*'draws' could be one") as caught:
        loaded = lw.load(path, like, rename={"**.amp": "scale"})
    assert caught[0].filename == __file__
    fix = re.search(r"with (vector.*\])\.", str(caught[0].message))[1]
    found = loaded["p"].from_vector(model, eval(fix, {"np": np, "vector": loaded["draws"]})[0])
    assert (found["scale"].tolist(), found["rate"]) == ([1, 2], 3)


def test_reordered_fields_warn_only_beside_a_vector(path):
    old = P(pair_class("a", "b")(a=1.0, b=2.0))
    new = P(pair_class("b", "a")(a=1.0, b=2.0))
    lw.save(path, (old, np.zeros(3)))
    lw.load(path, (new, np.zeros(3)))
    lw.save(path, (old, np.zeros(2)))
    lw.load(path, (old, np.zeros(2)))
    with pytest.warns(lw.LeafwiseWarning, match="order 'a', 'b', and are now in the order 'b'"):
        lw.load(path, (new, np.zeros(2)))


def test_a_packed_tree_is_refused_in_another_order_or_unit(path):
    lw.save(path, lw.pack(OrderedDict(a=1.0, b=2.0)))
    assert lw.load(path, lw.pack({"a": 0.0, "b": 0.0})).unpack() == {"a": 1, "b": 2}
    like = lw.pack(OrderedDict(b=5.0, a=6.0))
    with pytest.raises(ValueError, match=r"'a' \(float64\[\]\) in the checkpoint where .* 'b'"):
        lw.load(path, like)
    with pytest.warns(lw.LeafwiseWarning, match="skipped"):
        assert lw.load(path, like, partial=True).unpack() == like.unpack()
    with pytest.raises(ValueError, match=r"float64\[\] in m"):
        lw.load(path, lw.pack({"a": unxt.Quantity(0.0, "m"), "b": 0.0}))
    with pytest.warns(lw.LeafwiseWarning, match="has 'b' where like has 'c'"):
        assert lw.load(path, lw.pack({"a": 0.0, "c": 0.0})).unpack() == {"a": 1, "c": 2}


def test_files_that_do_not_name_packed_leaves_still_open(path, monkeypatch):
    packed, exported = lw.pack({"a": 1.0, "b": 2.0}), path.with_name("exported")
    with monkeypatch.context() as patch:
        patch.setattr(_encoding, "packed_names", lambda _: None)
        lw.save(path, packed)
        lw.export(exported, lw.compile_tree(lambda x: x.unpack()["b"]), packed)
    with pytest.warns(lw.LeafwiseWarning, match="order cannot be checked"):
        assert lw.load(path, packed).unpack() == {"a": 1, "b": 2}
    assert lw.load_export(exported)(packed) == 2


def test_unconstrained_values_beside_their_parameterization_are_not_converted_or_migrated(path):
    def state(model):
        p = P(model, {"*": lw.Exp()})
        return p, p.unconstrain(model)

    lw.save(path, state({"a": unxt.Quantity(1.01, "km")}))
    with pytest.raises(ValueError, match="in km in the checkpoint"):
        lw.load(path, state({"a": unxt.Quantity(500.0, "m")}))
    lw.save(path, state(pair_class("a")(jnp.array(10.0))))
    new = pair_class("a", version=2)
    lw.migration(new, from_version=1)(lambda fields: {"a": fields["a"] / 2.355})
    for like in state(new(jnp.array(1.0))), None:
        with pytest.raises(ValueError, match="version 1"):
            lw.load(path, like)
