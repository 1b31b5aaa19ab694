"""Nothing that goes wrong with the folder of compiled solvers costs more than time."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache import compilation_cache

from leafwise.programs import _store, _xla, source_digest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAFWISE_CACHE", str(tmp_path / "cache"))
    jaxs_own = jax.config.values["jax_compilation_cache_dir"]
    use_jaxs_cache(None)
    yield tmp_path / "cache"
    use_jaxs_cache(jaxs_own)


def use_jaxs_cache(path):
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", path)


def compiles(name="double"):
    """Whether the program had to be compiled. Either way it must work."""
    made = []

    def make():
        made.append(None)
        return jax.jit(lambda x: 2 * x).lower(1.0).compile()

    assert _store.stored_xla(name, jax.devices()[0], make)(4.0) == 8
    return bool(made)


def test_a_program_is_kept_privately_for_its_name_and_settings(folder):
    assert [compiles(), compiles(), compiles("other")] == [True, False, True]
    with jax.default_matmul_precision("bfloat16"):
        assert compiles()
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())} == {0}


def test_a_program_that_jaxs_own_cache_supplied_is_not_kept_broken(folder, tmp_path):
    use_jaxs_cache(str(tmp_path / "jax"))
    for name in ("first", "from that cache", "from that cache"):
        compiles(name)


def test_another_processor_compiles_its_own(folder, monkeypatch):
    compiles()
    monkeypatch.setattr(_store, "_platform", lambda: ("narrower",))
    assert compiles()


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[100:]])
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_folder_that_others_can_write_to_is_not_read(folder):
    compiles()
    folder.chmod(0o777)
    assert compiles()


@pytest.mark.parametrize("named", ["off", "file/cache"])
def test_with_no_folder_everything_is_compiled(named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("LEAFWISE_CACHE", named)
    assert [compiles(), compiles()] == [True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert compiles()
    assert not list(folder.iterdir())


def test_the_oldest_go_first_and_other_files_stay(folder, monkeypatch):
    compiles("old")
    (entry,) = folder.iterdir()
    os.utime(entry, (0, 0))
    (folder / "notes").write_bytes(bytes(10**6))
    monkeypatch.setattr(_store, "MAX_BYTES", 1.5 * entry.stat().st_size)
    assert [compiles("new"), compiles("new"), compiles("old")] == [True, False, True]
    assert (folder / "notes").exists()


def test_writers_that_race_leave_one_whole_entry(folder):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert any(pool.map(lambda _: compiles(), range(4)))
    assert (len(list(folder.iterdir())), compiles()) == (1, False)


@pytest.mark.slow
def test_a_second_process_does_not_trace_the_solver(folder):
    fit = "print(round(float(lw.fit(lambda m: m - np.float32([1, 2]), 0.0).model), 3))"
    for sabotage in ("", "from leafwise.solvers import Solver; Solver.advance = None"):
        script = f"import numpy as np, leafwise as lw\n{sabotage}\n{fit}"
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1.5\n"


def test_xla_still_knows_every_option():
    lowered = jax.jit(jnp.sin).lower(0.0)
    options = _xla.CPU_OPTIONS | _xla.BATCH_OPTIONS | _xla.ONE_LANE_OPTIONS
    assert lowered.compile(options)(0.0) == 0
    assert _xla.compile_for(lowered, {"xla_cpu_no_such_option": True})(0.0) == 0


def test_making_room_removes_only_what_the_cache_wrote(folder, monkeypatch):
    compiles("old")
    (entry,) = folder.iterdir()
    draft = folder / f"{entry.name}.leafwise-draft-killed"
    theirs = [folder / name for name in ("solver-notes.txt", f"solver-{'a' * 40}")]
    for path in (draft, *theirs, folder / f"{entry.name}.bak"):
        path.write_bytes(entry.read_bytes())
        os.utime(path, (0, 0))
    (folder / f"solver-{'b' * 40}").mkdir()
    (folder / f"solver-{'c' * 40}").symlink_to(theirs[0])
    os.utime(entry, (1, 1))
    os.utime(theirs[1], (2**32, 2**32))  # the newest, which must not use up the room
    before = set(folder.iterdir())
    monkeypatch.setattr(_store, "MAX_BYTES", 1.5 * entry.stat().st_size)
    assert [compiles("new"), compiles("new")] == [True, False]
    assert before - set(folder.iterdir()) == {entry, draft}


def test_source_is_identified_in_a_folder_or_a_zip_and_never_when_it_is_missing(tmp_path):
    (tmp_path / "code" / "inner").mkdir(parents=True)
    (tmp_path / "code" / "inner" / "a.py").write_text("x = 1")
    archive = zipfile.Path(shutil.make_archive(tmp_path / "app", "zip", tmp_path / "code"))
    assert source_digest(tmp_path / "code") == source_digest(archive)
    (tmp_path / "code" / "inner" / "a.py").write_text("x = 2")
    assert source_digest(tmp_path / "code") != source_digest(archive)
    for missing in (tmp_path / "gone", tmp_path / "gone.py"):
        assert source_digest(missing) != source_digest(missing)


@pytest.mark.slow
def test_a_fit_runs_from_a_zip(tmp_path):
    source = Path(_store.__file__).parents[2]
    archive = shutil.make_archive(tmp_path / "app", "zip", source, "leafwise")
    script = "import leafwise as lw; r = lw.fit(lambda a: [a - 1.0, a - 2.0], 0.0)\n"
    script += "print('.zip' in lw.__file__, round(float(r.model), 3))"
    env = os.environ | {"PYTHONPATH": archive}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"True 1.5\n"
