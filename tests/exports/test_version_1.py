"""A file of export format 1, written with JAX 0.10.2. Never write it again.

It is `predict(line, x, *, scale=2)`, with `scale` static, which returns
`{"y": scale * line.slope * x**line.power, "line": line}` for a `exports.Line` of static power 2.
"""

import datetime
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from advice import refusal

import leafwise as lw
from leafwise.exports import _compatibility
from leafwise.exports._format import read_export

FILE = Path(__file__).with_name("fixtures") / "predict.safetensors"


def test_the_signature_is_read_whatever_becomes_of_the_program():
    found = read_export(FILE)
    assert (found.name, found.origin.jax, found.origin.platforms) == ("predict", "0.10.2", ("cpu",))
    assert [(a.schema.slots, a.keyword) for a in found.arguments] == [
        ({"line.slope": "float32[]"}, None),
        ({"x": "float32[3]"}, None),
        ({}, "scale"),
    ]
    assert found.result.fill([1, 2]) == {"line": {"slope": 1, "power": 2}, "y": 2}


def test_it_runs_as_on_the_day_it_was_written(monkeypatch):
    tree = lw.load(FILE)
    try:
        jax.export.deserialize(bytearray(tree["program"]))
    except (ValueError, NotImplementedError):
        pytest.skip("this JAX no longer reads the programs of 0.10.2")
    day = datetime.date.fromisoformat(tree["about"]["date"])
    monkeypatch.setattr(_compatibility, "today", lambda: day)
    f, x = lw.load_export(FILE), np.array([1, 2, 3], np.float32)
    np.testing.assert_array_equal(f({"slope": 0.5}, x)["y"], [1, 4, 9])
    refusal(lambda: f({"slope": 0.5, "power": 3}, x), "'line.power' is 3")


def test_the_same_layout_is_written_today(tmp_path):
    @lw.model(name="exports.Line")
    class Line:
        slope: object
        power: int = lw.static(default=2)

    @lw.compile_tree(static_argnames="scale")
    def predict(line, x, *, scale=2):
        return {"y": scale * line.slope * x**line.power, "line": line}

    lw.export(tmp_path / "f", predict, Line(jax.numpy.ones((), "f4")), jax.numpy.ones(3, "f4"))
    then, now = lw.load(FILE), lw.load(tmp_path / "f")
    assert json.loads(now["signature"]) == json.loads(then["signature"])
    assert lw.paths(now) == lw.paths(then)
    assert lw.read_metadata(tmp_path / "f") == lw.read_metadata(FILE) == {"leafwise_export": 1}
