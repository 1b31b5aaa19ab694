"""Exports whose lengths each call chooses, and format 2, which holds them.

The fixture was written with JAX 0.10.2 by `write` below. Never write it again.
"""

import datetime
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from advice import refusal
from jax.export import symbolic_shape

import leafwise as lw
from leafwise.exports import _compatibility
from leafwise.exports._format import read_export

FILE = Path(__file__).with_name("fixtures") / "symbolic.safetensors"
MODEL = {"w": np.array([1, 2], np.float32)}


def shaped(shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def ones(*shape):
    return np.ones(shape, np.float32)


def write(file):
    def misses(model, x, y):
        return jnp.tile(x @ model["w"] - y, 2)

    (b,) = symbolic_shape("b")
    lw.export(file, misses, MODEL, shaped((b, 2)), shaped((b,)))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    write(path := tmp_path_factory.mktemp("symbolic") / "f")
    return path


def test_each_call_chooses_the_length(file):
    f = pickle.loads(pickle.dumps(lw.load_export(file)))
    for rows in (1, 3):
        assert f(MODEL, ones(rows, 2), ones(rows)).tolist() == [2] * 2 * rows
    assert jax.jit(jax.vmap(f, (None, 0, 0)))(MODEL, ones(4, 3, 2), ones(4, 3)).shape == (4, 6)
    assert "x: float32[b, 2]" in repr(f)
    assert "result: float32[2*b]" in repr(f)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ((3, 2), (4,), "'y' has b = 4, but 'x' has b = 3"),
        ((3, 5), (3,), "'x' is float32[3, 5], but was exported as float32[b, 2]"),
        ((3, 2), (), "'y' is float32[]"),
        ((0, 2), (0,), "at least 1"),
    ],
)
def test_other_shapes_are_refused_by_path(file, x, y, message):
    refusal(lambda: lw.load_export(file)(MODEL, ones(*x), ones(*y)), message)


def test_expressions_and_constraints_are_checked(tmp_path):
    shape = symbolic_shape("2*n", constraints=["n >= 2"])
    lw.export(tmp_path / "f", lambda x: x.reshape(2, -1).sum(0), shaped(shape))
    f = lw.load_export(tmp_path / "f")
    assert f(ones(4)).tolist() == [2, 2]
    refusal(lambda: f(ones(5)), "'x' has shape (5,), for float32[2*n]")
    refusal(lambda: f(ones(2)), "'x' has shape (2,)")


def test_symbols_that_jax_cannot_relate_or_find_are_refused(tmp_path):
    apart = [shaped(symbolic_shape("b")) for _ in "xy"]
    refusal(lambda: lw.export(tmp_path / "f", lambda x, y: x + y, *apart), "Make them all in one")
    product = shaped(symbolic_shape("a*b"))
    refusal(lambda: lw.export(tmp_path / "f", lambda x: x, product), "a whole length")


def test_a_length_is_returned_as_an_array(tmp_path):
    x = shaped(symbolic_shape("n"))
    refusal(lambda: lw.export(tmp_path / "f", lambda x: x.shape[0], x), "jax.numpy.asarray")
    lw.export(tmp_path / "f", lambda x: jnp.asarray(x.shape[0]), x)
    assert lw.load_export(tmp_path / "f")(ones(3)) == 3


def test_format_2_is_read_and_written_as_it_first_was(file):
    found = read_export(FILE)
    assert [a.schema.slots for a in found.arguments][1:] == [
        {"x": "float32[b, 2]"},
        {"y": "float32[b]"},
    ]
    assert json.loads(lw.load(file)["signature"]) == json.loads(lw.load(FILE)["signature"])
    assert lw.read_metadata(file) == lw.read_metadata(FILE) == {"leafwise_export": 2}


def test_format_2_runs_as_on_the_day_it_was_written(monkeypatch):
    tree = lw.load(FILE)
    try:
        jax.export.deserialize(bytearray(tree["program"]))
    except (ValueError, NotImplementedError):
        pytest.skip("this JAX no longer reads the programs of 0.10.2")
    day = datetime.date.fromisoformat(tree["about"]["date"])
    monkeypatch.setattr(_compatibility, "today", lambda: day)
    assert lw.load_export(FILE)(MODEL, ones(2, 2), ones(2)).tolist() == [2] * 4
