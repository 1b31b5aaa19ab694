"""Whatever happens to a save, its path holds one whole checkpoint."""

import os
import stat
import sys

import numpy as np
import pytest
from checkpoint_tools import run_python

import leafwise as lw

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and modes")

# Writers are forked before JAX starts its threads, which saves importing it for each.
WRITERS = """
import os, random, signal, sys, time, traceback
from pathlib import Path
import jax, numpy as np, leafwise as lw
import safetensors.numpy

path, sharded = Path(sys.argv[1]), sys.argv[2] == "True"
if sharded:
    import orbax.checkpoint

def write(step):
    a, b = np.full((2, 50_000), step, "int32")
    tree = {"a": jax.device_put(a) if sharded else a, "b": b}
    lw.save(path, tree, metadata={"step": step}, sharded=sharded)

def check():
    tree = lw.load(path, {"a": np.empty(50_000, "int32"), "b": np.empty(50_000, "int32")})
    [step] = np.unique([tree["a"], tree["b"]])
    return step

def fork(job):
    if pid := os.fork():
        return pid
    try:
        job()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def succeeds(pid):
    return os.waitpid(pid, 0)[1] == 0
"""

KILLS = """
random.seed(0)
interrupted = 0
for round in range(int(sys.argv[3])):
    ready, announce = os.pipe()
    def overwrite():
        if round:
            check()
        write(0)
        start = time.perf_counter()
        write(1)
        os.write(announce, str(time.perf_counter() - start).encode())
        for step in range(2, 10**6):
            write(step)
    pid = fork(overwrite)
    os.close(announce)
    time.sleep(random.uniform(0, 2) * float(os.read(ready, 100)))
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    interrupted += any(any(s.iterdir()) for s in path.parent.rglob(".leafwise-saving-*"))
check()
write(0)
print(interrupted)
"""


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.slow
def test_fifty_kills_during_an_overwrite_leave_a_whole_checkpoint(tmp_path, sharded):
    kills = 50
    interrupted = int(run_python(WRITERS + KILLS, tmp_path / "a", sharded, kills))
    assert interrupted >= kills // 5
    assert not list(tmp_path.rglob(".leafwise-saving-*"))
    assert len(list(tmp_path.glob("a/shards-*"))) == sharded


LEFTOVERS = """
def killed():
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    write(1)

for name in range(int(sys.argv[3])):
    (path.parent / str(name)).touch()
write(0)
for job in (killed, killed, lambda: write(2)):
    succeeds(fork(job))
print(len(list(path.parent.glob(".*"))))
succeeds(fork(killed))
for step in range(4):
    write(step)
print(len(list(path.parent.glob(".*"))))
"""


@pytest.mark.parametrize("other_files", [0, 300])
@pytest.mark.slow
def test_what_killed_workers_leave_is_removed_by_other_workers_and_by_their_parent(
    tmp_path, other_files
):
    assert run_python(WRITERS + LEFTOVERS, tmp_path / "a", False, other_files) == "0\n0\n"


RACE = """
saves = 10 if sharded else 100
pids = [fork(lambda: [write(first + step) for step in range(saves)]) for first in (0, 1000)]
seen, running = set(), list(pids)
while running:
    try:
        seen.add(check())
    except FileNotFoundError:
        assert not seen
    except lw.LeafwiseError as error:
        assert sharded and "while it was being read" in str(error), error
    for pid in running:
        done, status = os.waitpid(pid, os.WNOHANG)
        assert status == 0
        if done:
            running.remove(pid)
print(check() % 1000 == saves - 1, len(seen) > 1 or sharded)
"""


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.slow
def test_two_writers_and_a_reader_never_meet_a_mixture(tmp_path, sharded):
    assert run_python(WRITERS + RACE, tmp_path / "a", sharded).split() == ["True", "True"]
    assert [item.name for item in tmp_path.iterdir()] == ["a"]
    assert len(list(tmp_path.glob("a/*"))) == 2 * sharded


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("looks", [1, 2])
def test_a_first_save_that_lands_while_a_reader_looks_is_not_called_damaged(
    tmp_path, monkeypatch, sharded, looks
):
    path, ready = tmp_path / "a", tmp_path / "ready"
    lw.save(ready, {"x": 1}, sharded=sharded)
    real, seen = os.stat, []

    def look(name, **options):
        try:
            return real(name, **options)
        finally:
            seen.append(name)
            if seen.count(path) == looks and name == path:
                ready.rename(path)

    monkeypatch.setattr(os, "stat", look)
    with pytest.raises(FileNotFoundError):
        lw.load(path)
    assert path in seen


FULL = """
import errno, resource
write(1)
before = sorted(path.parent.rglob("*"))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    write(2)
except lw.LeafwiseError as error:
    print(error.errno == errno.EFBIG, "too large" in str(error), end=" ")
print(check(), sorted(path.parent.rglob("*")) == before)
"""


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_running_out_of_space_keeps_the_old_checkpoint(tmp_path, sharded):
    assert run_python(WRITERS + FULL, tmp_path / "a", sharded) == "True True 1 True\n"


def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def spy(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "a").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    lw.save(tmp_path / "a", np.ones(2))
    assert synced == [((tmp_path / "a").stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(tmp_path):
    previous = os.umask(0o027)
    try:
        lw.save(tmp_path / "a", 1)
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o640
    (tmp_path / "a").chmod(0o600)
    lw.save(tmp_path / "a", 2)
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600


def test_a_save_follows_links_and_makes_parent_folders(tmp_path):
    (tmp_path / "latest").symlink_to("runs/7/model")
    lw.save(tmp_path / "latest", 1)
    assert (tmp_path / "latest").is_symlink()
    assert lw.load(tmp_path / "runs/7/model") == 1


def test_the_users_other_files_are_never_replaced_by_a_folder(tmp_path):
    (tmp_path / "thesis").write_text("precious")
    for path, sharded in ((tmp_path, False), (tmp_path, True), (tmp_path / "thesis", True)):
        with pytest.raises(ValueError, match="is a folder|not a sharded checkpoint"):
            lw.save(path, np.ones(2), sharded=sharded)
    assert [item.read_text() for item in tmp_path.iterdir()] == ["precious"]
