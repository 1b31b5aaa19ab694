"""`load(raw=True)` needs no class, and keeps every path."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
import unxt
from advice import refusal
from checkpoint_tools import run_python

import leafwise as lw

WRITER = """
import enum, sys
import numpy as np
import leafwise as lw

class UnseenShape(enum.Enum):
    VOIGT = 1

@lw.model(name="elsewhere.Line", version=3)
class Line:
    width: object
    shape: UnseenShape = lw.static(default=UnseenShape.VOIGT)
    band: tuple = lw.static(default=("r", 2))

lw.save(sys.argv[1], {"lines": [Line(np.float32(2))], 'f': np.sum, "none": None})
"""


@pytest.mark.slow
def test_classes_that_this_process_never_saw_are_dicts(tmp_path):
    run_python(WRITER, tmp_path / "a")
    refusal(lambda: lw.load(tmp_path / "a"), "raw=True")
    line = {"width": 2.0, "shape": "UnseenShape.VOIGT", "band": ("r", 2)}
    assert lw.load(tmp_path / "a", raw=True) == {
        "lines": [line],
        "f": "<function sum>",
        "none": None,
    }


def test_other_libraries_objects_keep_their_paths_and_units(tmp_path):
    mlp = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    tree = {
        "mlp": mlp,
        "adam": optax.adam(0.1).init({3: jnp.ones(2)}),
        "q": unxt.Quantity(2.0, "km"),
    }
    lw.save(tmp_path / "a", tree)
    raw = lw.load(tmp_path / "a", raw=True)
    for path in lw.paths(eqx.filter(tree, eqx.is_array)):
        assert lw.diff(lw.get(raw, path), lw.get(tree, path)) == []
    assert raw["mlp"]["depth"] == 1
    assert raw["q"].unit == unxt.unit("km")


def test_a_stored_object_is_the_dict_of_its_state():
    file = Path(__file__).with_name("fixtures") / "parameterization.safetensors"
    kinds = {type(leaf).__module__ for leaf in jax.tree.leaves(lw.load(file, raw=True))}
    assert kinds
    assert not any(kind.startswith("leafwise") for kind in kinds)


def test_raw_and_like_exclude_each_other(tmp_path):
    refusal(lambda: lw.load(tmp_path / "a", like={}, raw=True), "Pass only one")
