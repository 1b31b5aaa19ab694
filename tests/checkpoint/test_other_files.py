"""What is not ours is never removed or replaced, and what is ours reaches the disk."""

import errno
import fcntl
import os

import numpy as np
import pytest
import safetensors.numpy
from advice import refusal

import leafwise as lw

TREE = {"w": np.ones(2)}


def test_a_removed_step_leaves_the_users_files_in_its_folder(tmp_path):
    series = lw.CheckpointSeries(tmp_path, keep=1)
    series.save(1, TREE, sharded=True)
    notes = tmp_path / "step-00000001.sharded" / "scores.json"
    notes.write_text("mine")
    series.save(2, TREE)
    assert (series.steps, list(notes.parent.iterdir())) == ((2,), [notes])


def test_a_removed_link_leaves_what_it_points_to(tmp_path):
    lw.save(tmp_path / "kept", TREE, sharded=True)
    (tmp_path / "kept" / "notes").touch()
    (tmp_path / "step-00000001.sharded").symlink_to(tmp_path / "kept")
    series = lw.CheckpointSeries(tmp_path, keep=1)
    series.save(2, TREE)
    assert (series.steps, lw.diff(lw.load(tmp_path / "kept"), TREE)) == ((2,), [])


def test_another_programs_step_is_not_replaced(tmp_path):
    theirs, series = tmp_path / "step-00000001.safetensors", lw.CheckpointSeries(tmp_path)
    safetensors.numpy.save_file({"theirs": np.ones(1)}, theirs)
    refusal(lambda: series.save(1, TREE), "Move it")
    assert list(safetensors.numpy.load_file(theirs.rename(tmp_path / "moved"))) == ["theirs"]
    series.save(1, TREE)
    assert series.steps == (1,)


def test_another_programs_index_does_not_make_its_folder_a_checkpoint(tmp_path):
    safetensors.numpy.save_file({"theirs": np.ones(1)}, tmp_path / "index.safetensors")
    refusal(lambda: lw.save(tmp_path, TREE, sharded=True), "not a sharded checkpoint")
    assert list(safetensors.numpy.load_file(tmp_path / "index.safetensors")) == ["theirs"]


@pytest.mark.parametrize(("key", "why"), [(None, "without best="), ("loss", "has a number at")])
def test_no_best_step_is_not_taken_for_the_newest_in_silence(tmp_path, key, why):
    series = lw.CheckpointSeries(tmp_path, best=key)
    series.save(1, TREE, {"loss": np.nan})
    with pytest.warns(lw.LeafwiseWarning, match=why) as caught:
        assert series.load(step=series.best)[0] == 1
    assert caught[0].filename == __file__
    series.save(2, TREE, {"loss": 1.0})
    series.save(3, TREE, {"loss": 2.0})
    assert lw.CheckpointSeries(tmp_path, best="loss").best == 2


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch, failure):
    calls = []

    def control(_, command):
        calls.append(command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    if failure == errno.EIO:
        refusal(lambda: lw.save(tmp_path / "a", TREE), "Input/output error")
        assert not list(tmp_path.iterdir())
    else:
        lw.save(tmp_path / "a", TREE)
        assert calls == ([51, "fsync"] if failure else [51]) * 2  # the file, then its folder
