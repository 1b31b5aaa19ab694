"""A run that is interrupted, or spread over chunks, ends as a plain one does."""

import os
import subprocess
import sys
import time
from pathlib import Path

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import leafwise as lw
from leafwise import shapes
from leafwise.fitting import _journal

X = np.linspace(0, 10, 24)
RANDOM = np.random.default_rng(0)
CENTRES = RANDOM.uniform(3, 7, (6, 5))
CUBE = RANDOM.normal(5 * np.exp(-((X - CENTRES[..., None]) ** 2) / 2), 0.05)
ROWS = CUBE.reshape(-1, 24)


def residuals(m, y):
    return m[0] * jnp.exp(-((X - m[1]) ** 2) / 2) - y


def batch(function=residuals, y=ROWS, start=(4.0, 5.0), **options):
    return lw.fit(function, start, args=(y,), in_axes=(None, 0), **options)


def assert_same(found, expected, rtol=0):
    for name in ("values", "errors", "status", "cost"):
        pair = (getattr(result, name) for result in (found, expected))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol), *pair)


@pytest.mark.slow
def test_ctrl_c_keeps_the_rows_that_have_finished(tmp_path):
    seen, limit = [], [36]

    def slow(m, y):
        values = m[0] * np.exp(-((X - float(m[1])) ** 2) / 2) - y
        seen.append(y[0])
        if len(set(seen)) > limit[0]:
            raise KeyboardInterrupt
        return values

    y = np.concatenate([ROWS, 1.1 * ROWS])
    with pytest.raises(KeyboardInterrupt):
        batch(slow, y, checkpoint=tmp_path)
    seen.clear()
    limit[0] = 60
    found = batch(slow, y, checkpoint=tmp_path)
    assert sum(seen.count(first) == 1 for first in y[:, 0]) > 24  # these were only checked
    assert_same(found, batch(y=y), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, "combined"])
def test_a_finished_run_is_read_back_and_can_be_profiled(tmp_path, monkeypatch, noise):
    def fitted(**options):
        return lw.fit_curve(shapes.Gaussian(), X, CUBE, noise=noise, where=CENTRES > 4, **options)

    expected = fitted()
    assert_same(fitted(checkpoint=tmp_path), expected)
    monkeypatch.setattr(_journal, "save", lambda *args, **options: pytest.fail("it fitted again"))
    assert_same(again := fitted(checkpoint=tmp_path), expected)
    np.testing.assert_array_equal(again[0].profile("center"), expected[0].profile("center"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"y": ROWS[::-1]}, "its data"),
        ({"start": (4.0, 5.5)}, "its starts"),
        ({"loss": "huber"}, "its noise or loss"),
        ({"starts": 2}, "its options"),
        ({"function": lambda m, y: m[0] * jnp.exp(-((X - m[1]) ** 2) / 3) - y}, "other values"),
        ({"function": lambda m, y: residuals((jnp.minimum(m[0], 4.5), m[1]), y)}, "other values"),
        ({"shared": "[0]"}, "ends all at once"),
    ],
)
def test_another_problem_in_the_folder_is_refused(tmp_path, change, words):
    batch(checkpoint=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(lw.LeafwiseError, match=words):
        batch(checkpoint=tmp_path, **change)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_digest_tells_large_arrays_apart_by_one_bit_or_by_order():
    data = RANDOM.normal(size=(300, 2000))
    flipped = data.copy()
    flipped[150, 7] *= -1
    others = data, flipped, data[::-1], data[:, ::-1], np.ma.masked_greater(data, 4)
    assert len({_journal.digest([x]) for x in others}) == len(others)
    assert _journal.digest([np.asfortranarray(data)]) == _journal.digest([data])


def test_a_folder_of_the_first_format_still_carries_on(tmp_path, monkeypatch):
    for path in (Path(__file__).parent / "fixtures" / "run-1").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    monkeypatch.setattr(_journal, "save", lambda *args, **options: pytest.fail("it fitted again"))
    y = np.arange(12.0).reshape(4, 3)
    result = lw.fit(lambda m, y: m - y, 0.0, args=(y,), in_axes=(None, 0), checkpoint=tmp_path)
    np.testing.assert_allclose(result.model, y.mean(axis=1))


KILLED = """
import sys, numpy as np, leafwise as lw
from leafwise.fitting import _journal
from leafwise.fitting.drivers import _schedule
from leafwise.curves import _blocks

_journal.LEAST_INTERVAL, _schedule.CHUNK_ROWS, _blocks.BLOCK_ROWS = 0, 504, 500
x, random = np.linspace(0, 10, 24), np.random.default_rng(0)
y = random.normal(random.uniform(0, 5, (30_000, 1)) * np.exp(-((x - 5) ** 2) / 2), 0.1)
lw.fit_curve(lw.shapes.Gaussian(), x, y[:600])
print(flush=True)
result = lw.fit_curve(lw.shapes.Gaussian(), x, y, checkpoint=sys.argv[2:] and sys.argv[2] or None)
np.savez(sys.argv[1], result.status, result.cost, result.covariance, *result.values.values())
"""


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path):
    kills = int(os.environ.get("LEAFWISE_KILLS", "4"))

    def started(*arguments):
        command = [sys.executable, "-W", "ignore", "-c", KILLED, *arguments]
        process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    with started("unbroken") as process:
        began = time.monotonic()
        assert process.wait() == 0
    duration = time.monotonic() - began
    for wait in np.random.default_rng(1).uniform(0, 2 * duration / kills, kills):
        with started("broken", "folder") as process:
            time.sleep(wait)
            process.kill()
    assert any((tmp_path / "folder").glob("*-row-*"))
    with started("broken", "folder") as process:
        assert process.wait() == 0
    broken, unbroken = (np.load(tmp_path / f"{name}.npz") for name in ("broken", "unbroken"))
    for name in unbroken:
        np.testing.assert_array_equal(broken[name], unbroken[name])


def labelled(values):
    return xr.DataArray(values, {"dec": np.arange(6) / 2, "ra": np.arange(5.0), "x": X})


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, "combined"])
def test_chunks_give_what_the_whole_cube_gives(tmp_path, noise):
    cube = labelled(CUBE).transpose("dec", "x", "ra")
    near = xr.DataArray(CENTRES, cube.isel(x=0, drop=True).coords).T[::-1]
    options = {
        "noise": noise,
        "where": near > 3.5,
        "sigma": 0.03 + 0 * cube,
        "constraints": {"center": lw.Bounds(near - 1, near + 1)},
    }
    curve = shapes.Gaussian(sigma=1 + 0 * CENTRES)
    expected = lw.fit_curve(curve, cube.x, cube, **options)
    lazy = cube.chunk(dec=4, ra=2, x=10)
    found = lw.fit_curve(curve, cube.x, lazy, checkpoint=tmp_path, **options)
    assert len(list(tmp_path.iterdir())) == 6
    names = ["area", "center", "center_error", "status", "cost"]
    xr.testing.assert_allclose(found.to_xarray()[names], expected.to_xarray()[names], rtol=1e-3)
    np.testing.assert_allclose(found[5, 1].profile("area"), expected[5, 1].profile("area"), 1e-3)
    np.testing.assert_allclose(found.residuals, expected.residuals, atol=1e-4)


def test_a_chunk_of_one_column_is_still_a_batch():
    columns = np.c_[ROWS[:4].T, np.full(len(X), np.nan)]
    curve = shapes.Gaussian(center=CENTRES[0])
    found = lw.fit_curve(curve, X, da.from_array(columns, (-1, 2)), axis=0)
    expected = lw.fit_curve(curve, X, columns, axis=0)
    assert_same(found, expected, 1e-3)
    np.testing.assert_allclose(found[1].residuals, expected[1].residuals, atol=1e-4)


def test_only_the_chunks_that_are_asked_about_are_read_again():
    read = []

    def reading(block, block_id=None):
        read.append(block_id[0])
        return block

    lazy = da.from_array(ROWS, (10, 24)).map_blocks(reading, meta=ROWS[:0])
    for result in (lw.fit_curve(shapes.Gaussian(), X, lazy), batch(y=lazy)):
        read.clear()
        str(result), result.to_xarray(), result[3:20].to_pandas(0.95)
        assert not hasattr(result, "predict") or result.predict(X)[0].shape == ROWS.shape
        assert not read
        result[25].profile(result.names[0])
        assert set(read) == {2}
    assert_same(result, batch())


def test_a_refused_call_begins_no_chunk_and_changed_data_are_not_read_again(tmp_path):
    rows = ROWS.copy()
    lazy = da.map_blocks(
        lambda block_id=None: rows[10 * block_id[0] :][:10],
        chunks=((10,) * 3, (24,)),
        meta=rows[:0],
    )
    batch(y=ROWS[10:20], checkpoint=tmp_path / "chunk-10")
    with pytest.raises(lw.LeafwiseError, match="its options"):
        batch(y=lazy, checkpoint=tmp_path, starts=2)
    assert [path.name for path in tmp_path.iterdir()] == ["chunk-10"]
    result = lw.fit_curve(shapes.Gaussian(), X, lazy)
    rows *= 2
    with pytest.raises(lw.LeafwiseError, match="data have changed"):
        result[3]


CLUSTER = """
import os, signal, threading, time
import dask.array as da, numpy as np, leafwise as lw
from distributed import Client, LocalCluster

LIMIT, POINTS, ROWS = 700 * 2**20, 2**14, 200
x = np.linspace(0, 1, POINTS)

def spectra(block_id=None):
    return np.add.outer(ROWS * block_id[0] + np.arange(ROWS), x + np.cos(9e3 * x) / 100)

if __name__ == "__main__":
    count = 10 * LIMIT // (8 * POINTS * ROWS) + 1
    cube = da.map_blocks(spectra, chunks=((ROWS,) * count, (POINTS,)), meta=np.zeros((0, 0)))
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    cluster = LocalCluster(n_workers=2, memory_limit=LIMIT, **options)
    with cluster, Client(cluster) as client:
        before = client.run(os.getpid)

        def kill_midway():
            while sum(map(len, client.has_what().values())) < count // 4:
                time.sleep(0.2)
            os.kill(next(iter(before.values())), signal.SIGKILL)

        batch = {"args": (cube,), "in_axes": (None, 0)}
        threading.Thread(target=kill_midway, daemon=True).start()
        result = lw.fit(lambda m, y: m[0] + m[1] * x - y, (0.0, 0.0), **batch)
        assert len(set(before.values()) & set(client.run(os.getpid).values())) == 1
    assert result.success.all()
    np.testing.assert_allclose(result.values["[0]"], np.arange(len(cube)), atol=1e-4)
"""


@pytest.mark.slow
def test_a_cluster_fits_ten_times_a_workers_memory_and_survives_losing_one(tmp_path):
    (script := tmp_path / "cluster.py").write_text(CLUSTER)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
