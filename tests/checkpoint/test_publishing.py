"""Nothing is published that cannot be read, and any path works or is refused first."""

import copy
import errno
import os
import pickle
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_tools import flip, flip_within

import leafwise as lw
from leafwise.checkpoint import _writing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses names that only Linux allows")

ODD = ["run[lr=0.1]", "[!a]", "a*?", "a%20#b {c}|", "é\n:", "x.orbax-checkpoint-tmp", "x" * 255]
MISREAD = ["a\\b", "a**b", "x.__lock", "logs:", "\udcff"]
NEW = np.arange(1000.0) + 0.5  # too long for Orbax to compress it into its index


@pytest.mark.parametrize(
    ("name", "sharded"),
    [(name, True) for name in ODD] + [(name, False) for name in ODD + MISREAD],
    ids=lambda value: ascii(value)[:20],
)
def test_an_odd_path_can_be_saved_to_replaced_and_loaded(tmp_path, name, sharded):
    path = tmp_path / name / name
    spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    for step in (1, 2):
        lw.save(path, jnp.arange(4.0) + step, sharded=sharded)
        assert lw.load(path)[0] == lw.load(path, device=spread)[0] == step
    assert list(tmp_path.glob("*/*")) == [path]


def test_a_folder_moved_under_brackets_loads_and_can_be_replaced(tmp_path):
    lw.save(tmp_path / "run/a", jnp.zeros(4), sharded=True)
    path = (tmp_path / "run").rename(tmp_path / "run[1]") / "a"
    assert lw.load(path)[0] == 0
    lw.save(path, jnp.ones(4), sharded=True)
    assert lw.load(path.parent.rename(tmp_path / "run") / "a")[0] == 1


@pytest.mark.parametrize("name", MISREAD, ids=ascii)
def test_a_path_that_orbax_misreads_is_refused_before_anything_is_made(tmp_path, name):
    for path in (tmp_path / name, tmp_path / name / "a"):
        with pytest.raises(ValueError, match="(?s)cannot hold shards.*sharded=False"):
            lw.save(path, jnp.ones(2), sharded=True)
    assert not list(tmp_path.iterdir())
    lw.save(tmp_path / name, jnp.ones(2), sharded=False)
    assert lw.load(tmp_path / name).tolist() == [1, 1]


def test_a_folder_moved_to_such_a_path_is_not_called_damaged(tmp_path):
    lw.save(tmp_path / "a", jnp.ones(2), sharded=True)
    moved = (tmp_path / "a").rename(tmp_path / "a\\b")
    with pytest.raises(ValueError, match="Use a path without that"):
        lw.load(moved)
    assert lw.load(moved.rename(tmp_path / "b")).tolist() == [1, 1]


def test_a_tilde_is_home_only_if_it_names_a_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    lw.save("~backup.safetensors", 1)
    lw.save("~/a", 2)
    assert lw.load("~backup.safetensors") == lw.load(tmp_path / "~backup.safetensors") == 1
    assert lw.load(tmp_path / "home/a") == 2


@pytest.mark.parametrize("name", ["\ud800", "x" * 256, f".leafwise-saving-{'0' * 8}-{'0' * 16}"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_name_that_cannot_last_is_refused(tmp_path, name, sharded):
    with pytest.raises(lw.LeafwiseError):
        lw.save(tmp_path / name, 1, sharded=sharded)
    assert not list(tmp_path.iterdir())


FAULTS = {
    "a flipped bit": lambda file: flip(file, -1),
    "a short write": lambda file: os.truncate(file, file.stat().st_size - 1),
}


def assert_refused_and_unchanged(path, tree, sharded):
    before = sorted(path.parent.rglob("*"))
    for target in (path, path.with_name("new")):
        with pytest.raises(OSError, match=f"{re.escape(str(target))}' cannot be read back"):
            lw.save(target, tree, sharded=sharded)
    assert lw.load(path) == "old"
    assert sorted(path.parent.rglob("*")) == before


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("sharded", [False, True])
def test_a_file_that_was_written_badly_replaces_nothing(tmp_path, monkeypatch, fault, sharded):
    lw.save(tmp_path / "a", "old", sharded=sharded)
    write = safetensors.numpy.save_file

    def write_badly(tensors, file, **options):
        write(tensors, file, **options)
        FAULTS[fault](file)

    monkeypatch.setattr(safetensors.numpy, "save_file", write_badly)
    assert_refused_and_unchanged(tmp_path / "a", NEW, sharded)


@pytest.mark.parametrize(
    "fault",
    [lambda folder: flip_within(folder, NEW.tobytes()), lambda f: (f / "manifest.ocdbt").unlink()],
    ids=["a flipped bit", "a missing file"],
)
def test_shards_that_were_written_badly_replace_nothing(tmp_path, monkeypatch, fault):
    lw.save(tmp_path / "a", "old", sharded=True)
    write = _writing.write_shards
    monkeypatch.setattr(_writing, "write_shards", lambda to, data: (write(to, data), fault(to)))
    assert_refused_and_unchanged(tmp_path / "a", jnp.asarray(NEW), sharded=True)


@pytest.mark.parametrize(
    ("number", "kind"),
    [
        (errno.ENOSPC, OSError),
        (errno.EACCES, PermissionError),
        (errno.ENOTDIR, NotADirectoryError),
        (errno.ENOENT, FileNotFoundError),
    ],
)
def test_a_system_error_keeps_its_number_and_kind_even_in_a_copy(
    tmp_path, monkeypatch, number, kind
):
    def refuse(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(lw.LeafwiseError) as caught:
        lw.save(tmp_path / "a", 1)
    for error in (
        caught.value,
        copy.deepcopy(caught.value),
        pickle.loads(pickle.dumps(caught.value)),
    ):
        assert isinstance(error, kind)
        assert (error.errno, str(error)) == (number, str(caught.value))
