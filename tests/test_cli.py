"""The `leafwise` command."""

import json
import subprocess
import sys
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
import unxt
from checkpoint_tools import flip, flip_within

import leafwise as lw
from leafwise.cli import _main


@lw.model(name="spectra.Line", version=2)
class Line:
    width: object
    profile: str = lw.static(default="voigt")


class Pair(NamedTuple):
    first: object
    second: object


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tree = {"line": Line(unxt.Quantity(jnp.ones(3), "nm")), "n": 3, "x": np.array([1, np.nan])}
    lw.save("a", tree, metadata={"step": 7, "loss": np.float32(0.5)})

    def run(*arguments):
        status = _main(arguments)
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + err

    return run


def test_inspect_lists_paths_classes_and_metadata(run):
    status, out = run("inspect", "a")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0
    assert lines[:3] == [
        "a: format 1, 2 arrays, 40 bytes",
        "metadata step: 7",
        "metadata loss: np.float32(0.5)",
    ]
    assert lines[5:] == [
        "line object spectra.Line v2",
        "line.profile static 'voigt'",
        "line.width jax float64[3] in nm",
        "n python 3",
        "x numpy float64[2]",
    ]


def test_inspect_gives_json_and_reads_no_array_data(run, tmp_path):
    flip(tmp_path / "a", -1)
    status, data = run("inspect", "--json", "a")
    assert (status, data["metadata"], data["bytes"]) == (0, {"step": 7, "loss": 0.5}, 40)
    form = {"dtype": "float64", "shape": [3], "bytes": 24, "unit": "nm"}
    assert data["entries"][2] == {"path": "line.width", "kind": "jax", **form}


def test_diff_is_silent_for_equal_trees_in_a_file_and_a_folder(run):
    lw.save("b", lw.load("a"), metadata=lw.read_metadata("a"), sharded=True)
    assert run("diff", "a", "b") == (0, "")
    assert run("diff", "--json", "a", "b") == (0, {"same": True, "differences": []})


def test_diff_lists_every_kind_of_difference(run):
    a = [Line(1.0), np.ones(2), np.ones(2), np.arange(3.0), np.float32(1), Pair(1, 2), 1.0, "x"]
    b = [Line(2.0, "gauss"), np.ones(3), np.ones(2, "f4"), np.array([0, 1.5, 2]), np.float32(2)]
    lw.save("a", [unxt.Quantity(1.0, "m"), a], metadata={"step": 1})
    lw.save("b", [unxt.Quantity(1.0, "km"), [*b, (1, 2), np.ones(())]], metadata={"step": 2})
    status, out = run("diff", "a", "b")
    assert status == 1
    assert out.splitlines() == [
        "[0]: unit float64[] in m -> float64[] in km",
        "[1][0].profile: static 'voigt' -> 'gauss'",
        "[1][0].width: value 1.0 -> 2.0",
        "[1][1]: shape float64[2] -> float64[3]",
        "[1][2]: dtype float64[2] -> float32[2]",
        "[1][3]: value float64[3], 1 of 3 differ, by up to 0.5",
        "[1][4]: value 1.0 -> 2.0",
        "[1][5]: structure Pair -> tuple",
        "[1][6]: type 1.0 -> float64[]",
        "[1][7]: structure 'x' -> missing",
        "metadata.step: metadata 1 -> 2",
    ]
    change = run("diff", "a", "b", "--json")[1]["differences"][2]
    assert change == {
        "path": "[1][0].width",
        "kind": "value",
        "left": "1.0",
        "right": "2.0",
        "note": "",
    }


@pytest.mark.parametrize("sharded", [False, True])
def test_verify_names_the_damaged_array(run, tmp_path, sharded):
    values = np.random.default_rng(0).random(1000)
    lw.save("in/b", {"good": jnp.ones(2), "bad": jnp.asarray(values)}, sharded=sharded)
    assert run("verify", "in/b") == (0, "in/b: ok, 2 arrays, 8,016 bytes\n")
    flip_within(tmp_path / "in", values[:4].tobytes())
    status, data = run("verify", "--json", "in/b")
    assert (status, data["ok"], data["damaged"]) == (1, False, ["bad"])
    assert run("diff", "in/b", "in/b")[0] == 2


def test_a_bad_file_gives_a_message_and_a_status(run, tmp_path):
    (tmp_path / "text").write_text("not a checkpoint")
    for arguments, status, message in [
        (["inspect", "text"], 2, "not a leafwise checkpoint"),
        (["diff", "a", "text"], 2, "not a leafwise checkpoint"),
        (["verify", "text"], 1, "not a leafwise checkpoint"),
        (["verify", "nothing"], 2, "No such file"),
    ]:
        found, out = run(*arguments)
        assert (found, message in out) == (status, True)
    assert "No such file" in run("inspect", "--json", "nothing")[1]["error"]


def test_text_in_a_file_cannot_drive_the_terminal(run):
    hostile = "\x1b[2J[bold]x\n"
    cls = lw.model(type("Hostile", (), {}), name=hostile)
    lw.save("b", {hostile: hostile, "object": cls()}, metadata={hostile: hostile})
    for arguments in (["inspect", "b"], ["diff", "a", "b"]):
        out = run(*arguments)[1]
        assert "\x1b" not in out
        assert r"\x1b[2J[bold]x\n" in out


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [(["--version"], 0, lw.__version__), (["--help"], 0, "verify"), ([], 2, "usage")],
)
def test_help_and_version(capsys, arguments, status, text):
    with pytest.raises(SystemExit) as caught:
        _main(arguments)
    assert caught.value.code == status
    assert text in "".join(capsys.readouterr())


@pytest.mark.slow
def test_the_command_needs_no_user_class_and_survives_a_closed_pipe(run):
    lw.save("b", [Line(float(i)) for i in range(3000)])
    command = [sys.executable, "-m", "leafwise.cli", "inspect", "--json", "b"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"spectra.Line" in process.stdout.read(300)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ([], ["f", "i", "x"]),
        (["--rtol", "0.02"], ["i", "x"]),
        (["--atol", "0.6"], ["f", "i"]),
        (["--atol", "2"], ["i"]),
    ],
)
def test_tolerances_apply_to_floating_leaves_as_in_diff(run, options, paths):
    one = {"f": 100.0, "i": np.array([1]), "x": np.array([1.0, np.nan, np.inf])}
    other = {"f": 101.0, "i": np.array([2]), "x": np.array([1.5, np.nan, np.inf])}
    lw.save("a", one)
    lw.save("b", other)
    status, data = run("diff", "a", "b", "--json", *options)
    assert (status, [d["path"] for d in data["differences"]]) == (1, paths)


@pytest.mark.parametrize("tolerance", ["-1", "nan"])
def test_a_tolerance_that_means_nothing_is_refused(run, tolerance):
    status, text = run("diff", "a", "a", f"--rtol={tolerance}")
    assert status == 2
    assert "rtol is" in text
