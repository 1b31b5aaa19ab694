"""An array that the user drops is freed at once, and not by some later garbage collection."""

import dataclasses
import gc
import weakref
from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw


@pytest.fixture(autouse=True)
def _no_collections():
    gc.disable()
    yield
    gc.enable()


def define(version):
    cls = dataclasses.make_dataclass("Holder", ["data"], frozen=True, eq=False)
    return lw.model(cls, name="test_memory.Holder", version=version)


@pytest.mark.parametrize("how", ["alone", "like", "migrated"])
def test_what_was_loaded(tmp_path, how):
    tree = {"a": define(1)(np.ones(3)), "b": defaultdict(list, c=np.ones(2))}
    lw.save(tmp_path / "file", tree)
    if how == "migrated":
        lw.migration(define(2), from_version=1)(lambda fields: fields)
    loaded = lw.load(tmp_path / "file", tree if how == "like" else None)
    watched = [weakref.ref(leaf) for leaf in jax.tree.leaves(loaded)]
    del loaded
    assert [leaf() is None for leaf in watched] == [True, True]


def residuals(model, tree):
    return model["level"] - tree["a"].data


def own_and_keep(tree):
    with lw.owned([tree, jnp.ones(2)], keep=tree) as (_, scratch):
        assert not scratch.is_deleted()
    assert scratch.is_deleted()
    assert not tree["a"].data.is_deleted()


CALLS = {
    "save": lambda tree, file: lw.save(file, tree),
    "load": lambda tree, file: (lw.save(file, tree), lw.load(file, tree)),
    "describe": lambda tree, _: str(lw.describe(tree)),
    "diff": lambda tree, _: lw.diff(tree, tree),
    "replace": lambda tree, _: lw.replace(tree, {"a.data": jnp.zeros((2, 3))}),
    "pack": lambda tree, _: lw.pack(tree).unpack(),
    "owned": lambda tree, _: own_and_keep(tree),
    "as_arrays": lambda tree, _: lw.as_arrays(tree),
    "compile_tree": lambda tree, _: lw.compile_tree(lw.sum_leaves)(tree),
    "to_vector": lambda tree, _: lw.Parameterization(tree).to_vector(tree),
    "fit": lambda tree, _: lw.fit(residuals, {"level": 0.0}, args=(tree,)),
    "batch": lambda tree, _: lw.fit(residuals, {"level": 0.0}, args=(tree,), in_axes=(None, 0)),
}


@pytest.mark.parametrize("call", CALLS)
def test_what_was_passed(tmp_path, call):
    tree = {"a": define(1)(jnp.arange(6.0).reshape(2, 3))}
    watched = weakref.ref(tree["a"].data)
    jax.block_until_ready(CALLS[call](tree, tmp_path / "file"))
    del tree
    assert watched() is None
