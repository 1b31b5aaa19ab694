"""`CheckpointSeries`: what it keeps, what it falls back past, and what it refuses."""

import json
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from advice import refusal
from checkpoint_tools import flip, forge, run_python, split
from processes import run_two_processes

import leafwise as lw
from leafwise.cli import _main


def state(step):
    return {"x": np.full(4, float(step))}


def filled(folder, steps, **options):
    series = lw.CheckpointSeries(folder, **options)
    for step in steps:
        series.save(step, state(step))
    return series


def file(folder, step):
    return folder / f"step-{step:08d}.safetensors"


def spoil(folder, step):
    flip(file(folder, step), file(folder, step).stat().st_size - 1)


def truncate(folder, step):
    file(folder, step).write_bytes(file(folder, step).read_bytes()[:40])


def test_before_the_first_save_there_is_nothing_and_no_folder_is_made(tmp_path):
    series = lw.CheckpointSeries(tmp_path / "run", best="loss")
    assert (series.steps, series.latest, series.best) == ((), None, None)
    with pytest.raises(FileNotFoundError, match="holds no steps"):
        series.load()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sharded", [False, True])
def test_the_last_few_and_the_best_are_kept_across_restarts(tmp_path, sharded):
    losses = [np.nan, 5, jnp.float32(1), None, 1.0, np.float64(3), np.inf]
    for step, loss in enumerate(losses):
        series = lw.CheckpointSeries(tmp_path, keep=2, best="loss")
        series.save(jnp.asarray(step), state(step), {"loss": loss}, sharded)
    assert (series.steps, series.latest, series.best) == ((2, 5, 6), 6, 2)
    assert len(list(tmp_path.iterdir())) == 3
    assert lw.diff(series.load(), (6, state(6))) == []
    assert lw.diff(series.load(state(0), series.best), (2, state(2))) == []


def test_steps_sort_as_numbers_and_keep_none_keeps_all(tmp_path):
    steps = (0, 9, 99_999_999, 100_000_000)
    assert pickle.loads(pickle.dumps(filled(tmp_path, steps, keep=None))).steps == steps


@pytest.mark.parametrize("damage", [spoil, truncate])
def test_load_falls_back_past_damage_and_the_run_goes_on_from_there(tmp_path, damage):
    filled(tmp_path, [10, 20, 30])
    damage(tmp_path, 30)
    series = lw.CheckpointSeries(tmp_path, keep=1)
    with pytest.warns(lw.LeafwiseWarning, match="step 20 in place of step 30") as caught:
        assert lw.diff(series.load(state(0)), (20, state(20))) == []
    assert caught[0].filename == __file__
    refusal(lambda: series.load(step=30), "step-00000030")
    series.save(25, state(25))
    assert series.steps == (25, 30)
    series.save(30, state(30))
    assert lw.diff((series.steps, series.load()), ((30,), (30, state(30)))) == []


def test_a_damaged_step_takes_the_place_of_no_whole_one(tmp_path):
    series = lw.CheckpointSeries(tmp_path, keep=2, best="loss")
    series.save(1, state(1), {"loss": 2.0})
    series.save(2, state(2), {"loss": 1.0})
    spoil(tmp_path, 2)
    series = lw.CheckpointSeries(tmp_path, keep=2, best="loss")
    series.save(3, state(3), {"loss": 3.0})
    assert (series.steps, series.best) == ((1, 2, 3), 1)
    series.save(4, state(4), {"loss": 4.0})
    assert series.steps == (1, 3, 4)


def test_when_no_step_is_whole_each_is_named(tmp_path):
    series = filled(tmp_path, [1, 2])
    spoil(tmp_path, 1)
    truncate(tmp_path, 2)
    assert "truncated" in refusal(series.load, "'x' does not match its checksum")


def test_load_never_falls_back_past_a_mismatch_or_a_newer_format(tmp_path):
    series = filled(tmp_path, [1])
    series.save(2, {"y": 1.0})
    refusal(lambda: series.load(state(0)), "does not match like")
    header, manifest, data = split(file(tmp_path, 2))
    forge(file(tmp_path, 2), header, manifest | {"format": 2}, data)
    refusal(series.load, "--upgrade")


def test_a_failed_save_removes_nothing(tmp_path):
    series = filled(tmp_path, [1], keep=1)
    refusal(lambda: series.save(2, {"x": object()}), "'x'")
    assert lw.diff(series.load(), (1, state(1))) == []


def test_a_failure_to_remove_is_only_a_warning(tmp_path, monkeypatch):
    series = filled(tmp_path, [1], keep=1)

    def refuse(*_):
        raise PermissionError("read-only")

    monkeypatch.setattr(Path, "rename", refuse)
    with pytest.warns(lw.LeafwiseWarning, match="Step 2 is saved.*read-only"):
        series.save(2, state(2))
    assert series.steps == (1, 2)


def test_other_files_are_left_alone(tmp_path):
    names = ["notes.txt", "step-1.safetensors", "step-00000001.sharded", file(tmp_path, 2).name]
    for name in names:
        (tmp_path / name).write_text("mine")
    file(tmp_path, 3).mkdir()
    lw.save(tmp_path / "final.safetensors", state(0))
    filled(tmp_path, [4, 5, 6], keep=1)
    kept = {*names, "final.safetensors", file(tmp_path, 3).name, file(tmp_path, 6).name}
    assert {path.name for path in tmp_path.iterdir()} == kept


def test_a_change_of_directory_does_not_move_the_series(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    series = filled("run", [1])
    monkeypatch.chdir(tmp_path / "run")
    assert series.steps == (1,)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda s, _: s.save(4, {}, {"loss": 1}), "holds step 5"),
        (lambda s, _: s.save(5, {}, {"loss": 1}, sharded=True), "sharded=False"),
        (lambda s, _: s.save({"x": 1}, 6), "series.save(100, state)"),
        (lambda s, _: s.save(6.0, {}), "step is 6.0"),
        (lambda s, _: s.save(-1, {}), "from 0 up"),
        (lambda s, _: s.save(6, {}, {"los": 1}), "['los']"),
        (lambda s, _: s.save(6, {}, {"loss": np.ones(2)}), "one real number"),
        (lambda s, _: s.save(6, {}, 0.5), "Pass a dict"),
        (lambda s, _: s.load(step=4), "Its steps are [5]"),
        (lambda _, f: lw.CheckpointSeries(f, keep=0), "None to keep all"),
        (lambda _, f: lw.CheckpointSeries(f, best=min), "best='loss'"),
        (lambda _, f: lw.CheckpointSeries(file(f, 5)), "a folder of its own"),
        (lambda _, f: lw.load(f), "Open it with CheckpointSeries"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(tmp_path, call, advice):
    series = lw.CheckpointSeries(tmp_path, keep=1, best="loss")
    series.save(5, state(5), {"loss": 1.0})
    refusal(lambda: call(series, tmp_path), advice)
    assert list(tmp_path.iterdir()) == [file(tmp_path, 5)]


def test_the_command_lists_and_verifies_every_step(tmp_path, capsys):
    def run(command):
        status = _main([command, "--json", str(tmp_path)])
        return status, json.loads(capsys.readouterr().out)["steps"]

    filled(tmp_path, [1, 2]).save(3, state(3), {"loss": 0.5})
    assert run("verify")[0] == 0
    truncate(tmp_path, 1)
    spoil(tmp_path, 2)
    status, steps = run("verify")
    assert (status, [s["ok"] for s in steps], steps[1]["damaged"]) == (1, [0, 0, 1], ["x"])
    status, steps = run("inspect")
    assert (status, steps[2]["metadata"], steps[2]["bytes"]) == (0, {"loss": 0.5}, 32)
    assert "truncated" in steps[0]["problem"]


# JAX is imported once, and each life is a fork. It kills itself at a random one of the calls that
# it makes, in Python or C, so that no clock decides what is tested.
KILLS = """
import os, random, signal, sys, traceback, warnings
from pathlib import Path
import numpy as np
import safetensors.numpy
import leafwise as lw

warnings.simplefilter("error", lw.LeafwiseWarning)
root, sharded, kills = Path(sys.argv[1]), sys.argv[2] == "True", int(sys.argv[3])
if sharded:
    import orbax.checkpoint

def train(folder, until):
    series = lw.CheckpointSeries(root / folder, keep=2, best="loss")
    done, x = series.load() if series.steps else (0, np.linspace(0.1, 0.9, 64))
    for step in range(done + 1, until + 1):
        x = 3.9 * x * (1 - x)  # chaotic, so that no error fades
        series.save(step, x, {"loss": float(x[0])}, sharded)

def life(folder, until, calls=None):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    made = 0
    def count(*_):
        nonlocal made
        made += 1
        if made == calls:
            os.kill(os.getpid(), signal.SIGKILL)
    try:
        if sharded:
            import jax
            jax.process_count()  # starts the backend, which is not under test
        sys.setprofile(count)
        train(folder, until)
        sys.setprofile(None)
        (root / "calls").write_text(str(made))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

assert life("gauge", 4) == life("gauge", 10) == 0
span, rng = int((root / "calls").read_text()), random.Random(0)
broken, unfinished, latest = lw.CheckpointSeries(root / "broken"), 0, 0
for _ in range(kills):
    assert life("broken", 10**6, rng.randint(1, span)) == -signal.SIGKILL
    assert (broken.latest or 0) >= latest
    latest = broken.latest or 0
    unfinished += any(root.glob("broken/.leafwise-saving-*"))
assert life("broken", latest + 1) == life("unbroken", latest + 1) == 0
print(latest, unfinished)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("sharded", "kills"), [(False, 200), (True, 25)])
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path, sharded, kills):
    steps, unfinished = map(int, run_python(KILLS, tmp_path, sharded, kills).split())
    assert steps >= kills // 2
    assert unfinished >= kills // 10

    def contents(folder):
        return {p.relative_to(folder): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}

    assert contents(tmp_path / "broken") == contents(tmp_path / "unbroken")


TWO = """
import warnings
from pathlib import Path
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices
import leafwise as lw

folder, me = Path(sys.argv[1]), jax.process_index()
rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))

def state(step):
    whole = np.arange(4096.0) + step
    return {"w": jax.make_array_from_callback(whole.shape, rows, whole.__getitem__)}

series = lw.CheckpointSeries(folder, keep=2, best="loss")
for step, loss in enumerate([1.0, 4.0, 3.0, 2.0]):
    series.save(step, state(step), {"loss": loss}, sharded=True)
print(series.steps, series.best)
try:
    series.save(4 + me, state(4), {"loss": 1.0}, sharded=True)
except lw.LeafwiseError as error:
    print(str(error).splitlines()[0])
if me == 0:  # lose the data that only the other process reads
    parts = folder.glob("step-00000003.sharded/*/ocdbt.process_1/d/*")
    max(parts, key=lambda part: part.stat().st_size).unlink()
sync_global_devices("damaged")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", lw.LeafwiseWarning)
    step, tree = series.load(state(0))
print(step, float(tree["w"].min()), sum("in place of" in str(w.message) for w in caught))
series.save(2, tree, {"loss": 3.0}, sharded=True)
series.save(3, state(3), {"loss": 0.0}, sharded=True)
print(series.steps, series.load(state(0))[0])
"""


@pytest.mark.slow
def test_two_processes_keep_and_fall_back_together(tmp_path):
    expected = "(0, 2, 3) 0\nThe processes are saving different steps: [4, 5].\n2 2.0 1\n(2, 3) 3\n"
    assert run_two_processes(TWO, tmp_path) == (expected, expected)
