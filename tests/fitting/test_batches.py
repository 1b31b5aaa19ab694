import json
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curves import (
    START,
    TRUTH,
    Peak,
    X,
    compilations,
    curve,
    fit_peak,
    fit_peaks,
    noisy,
    peak_residuals,
    vector,
)
from jax.sharding import NamedSharding, PartitionSpec
from processes import run_two_processes

import leafwise as lw

YS = noisy(100)
TIED = lw.Parameterization(
    START, {"**": None, "width": lw.Exp(), "floor": lw.Bounds(upper=0.5)}, tied={"centre": "floor"}
)


def assert_same_fit(row, single):
    errors = vector(single.errors)
    assert np.all(
        np.abs(vector(row.values) - vector(single.values)) <= 1e-3 * np.nan_to_num(errors)
    )
    np.testing.assert_allclose(vector(row.errors), errors, rtol=1e-3)
    assert (row.status, row.dof, row.at_bound) == (single.status, single.dof, single.at_bound)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"params": TIED}, {"loss": "cauchy", "loss_scale": 0.2}, {"nan_policy": "omit"}],
    ids=["plain", "tied and bounded", "robust", "omit"],
)
def test_each_row_equals_its_single_fit(options):
    ys = np.ma.masked_greater(YS, 3.4) if "nan_policy" in options else YS
    batch = fit_peaks(ys, **options)
    for row, y in zip(batch, ys, strict=True):
        assert_same_fit(row, fit_peak(y, **options))
    assert batch.covariance.shape == (100, len(batch.names), len(batch.names))


def test_starts_and_data_can_both_be_mapped_along_any_axis():
    start = Peak(np.linspace(2, 4, 100), 0.3, 1.2, np.linspace(0.4, 0.6, 100))
    free = ["height", "width"]
    batch = fit_peak(YS.T, free, start, in_axes=(Peak(0, None, None, 0), None, -1))
    assert not lw.diff(batch.model_axes, Peak(0, None, 0, 0))
    assert batch.model.centre == 0.3
    residuals = jax.vmap(peak_residuals, (batch.model_axes, None, 0))(batch.model, X, YS)
    np.testing.assert_allclose(np.sum(residuals**2, axis=1), batch.cost)
    single = fit_peak(YS[-1], free, Peak(4.0, 0.3, 1.2, 0.6))
    assert batch[-1].model.floor == 0.6
    np.testing.assert_allclose(batch[-1].profile("width"), single.profile("width"), rtol=1e-6)
    area = batch.propagate(lambda m: m.height * m.width + m.floor)
    expected = single.propagate(lambda m: m.height * m.width + m.floor)
    np.testing.assert_allclose([area[0][-1], area[1][-1]], expected, rtol=1e-5)


def test_bad_rows_get_their_own_status_and_change_no_other():
    ys, widths = YS.copy(), np.full(100, 1.2)
    options = {"params": {"**": None, "width": lw.Bounds(0.1, 3)}}
    options["in_axes"] = Peak(None, None, 0, None), None, 0
    clean = fit_peak(ys, start=Peak(2.5, 0.3, widths, 0.4), **options)
    ys[3], ys[4, 9], ys[5], widths[6] = np.nan, np.inf, 1.0, 5.0
    with pytest.warns(lw.LeafwiseWarning, match="2 ended NON_FINITE, the first in row 3") as caught:
        batch = fit_peak(ys, start=Peak(2.5, 0.3, widths, 0.4), **options)
    assert len(caught) == 1
    assert batch.status[[3, 4, 6]].tolist() == [lw.Status.NON_FINITE] * 2 + [
        lw.Status.INVALID_START
    ]
    assert np.isnan(vector(batch.errors)[[3, 4, 6]]).all()
    assert np.isnan(vector(batch.values)[[3, 4, 6]]).all()
    assert vector(batch.undetermined)[5].tolist() == [False, True, True, False]
    others = np.r_[:3, 7:100]
    np.testing.assert_array_equal(vector(batch.values)[others], vector(clean.values)[others])


def test_a_row_with_nothing_left_after_omitting_is_no_failure():
    batch = fit_peaks(np.stack([YS[0], YS[1] * np.nan]), nan_policy="omit")
    assert (
        batch.message == "1 of 2 fits converged. 1 row had no points to fit, or lay outside where."
    )
    assert batch.success.tolist() == [True, False]


def test_ill_conditioned_rows_get_the_accurate_solve():
    def residuals(p, x, y):
        return p[0] + p[1] * x + p[2] * x**2 - y

    xs = X + np.array([0, 3e4, 0, 1e3])[:, None]
    batch = lw.fit(residuals, np.zeros(3), args=(xs, YS[:4]), in_axes=(None, 0, 0))
    for row, x, y in zip(batch, xs, YS, strict=False):
        shifted, covariance = np.polyfit(x - x.mean(), y, 2, cov=True)
        assert row.values[""][2] == pytest.approx(shifted[0], rel=1e-5)
        assert row.errors[""][2] == pytest.approx(np.sqrt(covariance[0, 0]), rel=1e-5)


def test_float32_rows_agree_with_float64():
    wide = fit_peaks(YS)
    with jax.enable_x64(False):
        args = X.astype("f4"), YS.astype("f4")
        batch = lw.fit(peak_residuals, START, args=args, in_axes=(None, None, 0))
    assert np.all(np.abs(vector(batch.values) - vector(wide.values)) < 2e-3 * vector(wide.errors))


def test_another_batch_size_compiles_nothing_even_when_empty():
    fit_peaks(YS)
    with compilations() as seen:
        batches = [fit_peaks(noisy(rows)) for rows in (0, 1, 9001)]
    assert not seen
    assert [batch.values["width"].shape for batch in batches] == [(0,), (1,), (9001,)]
    assert "0 of 0 fits" in str(batches[0])
    assert batches[0].to_pandas().shape[0] == 0
    assert_same_fit(batches[2][9000], fit_peak(noisy(9001)[9000]))


def test_a_memory_map_is_read_in_pieces(tmp_path):
    class Watched(np.memmap):
        def __getitem__(self, index):
            part = super().__getitem__(index)
            if np.shape(part) != self.shape:
                sizes.append(len(part))
            return part

    sizes, ys = [], noisy(20_000)
    ys.astype(">f8").tofile(tmp_path / "cube")
    batch = fit_peaks(Watched(tmp_path / "cube", ">f8", "r", shape=ys.shape))
    np.testing.assert_array_equal(batch.cost, fit_peaks(ys).cost)
    assert sum(sizes) == len(ys)
    assert max(sizes) < len(ys) / 2


@pytest.mark.parametrize(
    "params",
    [
        None,
        {"**": lw.Exp()},
        {"**": lw.Bounds(0.3, 3.3)},
        lw.Parameterization(START, tied={"floor": "centre"}),
    ],
    ids=["plain", "Exp", "bounded", "tied"],
)
def test_one_sigma_intervals_cover_the_truth(params):
    batch = fit_peaks(noisy(2000), params)
    covered = np.abs(vector(batch.values) - TRUTH) < vector(batch.errors)
    np.testing.assert_allclose(covered.mean(axis=0), 0.6827, atol=3 * np.sqrt(0.68 * 0.32 / 2000))


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_intervals_cover_the_truth_despite_outliers(loss):
    rng, x = np.random.default_rng(0), np.linspace(-5, 5, 200)
    noise = rng.normal(0, 0.1, (2000, 200)) * np.where(rng.random((2000, 200)) < 0.05, 20, 1)
    args = x, np.asarray(curve(TRUTH, x)) + noise
    batch = lw.fit(
        peak_residuals, START, args=args, in_axes=(None, None, 0), loss=loss, loss_scale=0.2
    )
    covered = np.abs(vector(batch.values) - TRUTH) < vector(batch.errors)
    np.testing.assert_allclose(covered.mean(axis=0), 0.6827, atol=0.04)


def test_a_batch_is_indexed_printed_and_tabulated():
    batch = fit_peaks(YS)
    assert batch[batch.cost > 0.6].cost.tolist() == [cost for cost in batch.cost if cost > 0.6]
    assert batch[10:20][3].profile("width") == batch[13].profile("width")
    assert str(batch).startswith("100 of 100 fits converged.")
    frame = batch.to_pandas()
    assert frame.loc[7, "width error"] == batch[7].errors["width"]
    assert set(frame["status"]) == {"CONVERGED"}
    for index in (100, "width"):
        with pytest.raises(IndexError, match="batch of 100"):
            batch[index]
    with pytest.raises(ValueError, match=r"result\[i\].contour"):
        batch.contour("width", "height")


@pytest.mark.parametrize(
    ("in_axes", "expected"),
    [
        ((None, 0, 0), r"'args\[1\]' has 100 rows.*'args\[0\]' has 64"),
        ((None, 0), "needs 3 entries"),
        ((None, None, 2), r"axis 2 of 'args\[1\]'"),
        ((None, None, "0"), r"'0' for 'args\[1\]'"),
        ((None, None, None), "maps over no array"),
        (0, "'height', which is a float"),
        (({"height": 0}, None, 0), "differ at 'centre'"),
    ],
)
def test_wrong_axes_are_refused_with_the_path(in_axes, expected):
    with pytest.raises(lw.LeafwiseError, match=expected):
        fit_peak(YS, in_axes=in_axes)


def test_progress_shows_only_when_asked_or_watched(capsys):
    fit_peaks(YS)
    assert capsys.readouterr() == ("", "")
    fit_peaks(YS, progress=True)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("100/100", "fits/s", "left"))


@pytest.fixture
def interruptible():
    """Handle Ctrl-C as in a terminal: a background job starts with it ignored."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread is interrupted")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_stops_the_work():
    seen = []

    def note(y):
        seen.append(len(y))
        if len(seen) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return y

    def residuals(p, y):
        return p - jax.pure_callback(note, y, y, vmap_method="expand_dims")

    with pytest.raises(KeyboardInterrupt):
        lw.fit(residuals, 0.0, args=(np.ones((10**6, 2)),), in_axes=(None, 0))
    assert sum(seen) < 10**5
    assert not [thread for thread in threading.enumerate() if "leafwise" in thread.name]


def test_a_mesh_gives_the_same_rows():
    mesh, ys = jax.make_mesh((2, 2), ("a", "b")), noisy(1000)
    sharded = jax.device_put(ys, NamedSharding(mesh, PartitionSpec(("a", "b"))))
    expected = fit_peaks(ys).cost
    np.testing.assert_array_equal(fit_peaks(ys[:999], mesh=mesh).cost, expected[:999])
    np.testing.assert_array_equal(fit_peaks(sharded, mesh=mesh).cost, expected)


def test_one_fit_takes_sharded_data():
    sharding = NamedSharding(jax.make_mesh((4,), ("points",)), PartitionSpec("points"))
    result = lw.fit(peak_residuals, START, args=jax.device_put((X, YS[0]), sharding))
    assert_same_fit(result, fit_peak(YS[0]))


TWO_PROCESSES = """
import json, jax, jax.numpy as jnp, numpy as np, leafwise as lw
from jax.sharding import NamedSharding, PartitionSpec as P

x = np.linspace(0, 1, 8)
ys = np.arange(12.0)[:, None] * x + np.sin(9 * x)
mesh = jax.make_mesh((4,), ("rows",))

def spread(array, *spec):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

def residuals(slope, x, y):
    return slope * x - y

options = dict(in_axes=(None, None, 0), mesh=mesh)
fits = [
    lw.fit(residuals, 0.0, args=(x, spread(ys, "rows")), **options),
    lw.fit(residuals, 0.0, args=(x, spread(ys[:11], None, "rows")), **options),
    lw.fit(residuals, 0.0, args=(x, ys[:3]), **options),
    lw.fit(residuals, 0.0, args=(spread(x, "rows"), spread(ys[5], "rows"))),
]
print(json.dumps([fit.values[""].tolist() for fit in fits]))
"""


@pytest.mark.slow
def test_two_processes_each_get_every_result():
    x = np.linspace(0, 1, 8)
    slopes = np.arange(12) + x @ np.sin(9 * x) / (x @ x)
    for output in run_two_processes(TWO_PROCESSES):
        found = json.loads(output.splitlines()[-1])
        for values, expected in zip(
            found, (slopes, slopes[:11], slopes[:3], slopes[5]), strict=True
        ):
            np.testing.assert_allclose(values, expected, rtol=1e-6)


def test_many_parameters_fit_in_a_batch():
    rng = np.random.default_rng(0)
    design, ys = rng.normal(size=(90, 70)), rng.normal(size=(3, 90))
    batch = lw.fit(lambda p, y: jnp.dot(design, p) - y, np.zeros(70), args=(ys,), in_axes=(None, 0))
    np.testing.assert_allclose(batch.values[""], np.linalg.lstsq(design, ys.T)[0].T, atol=1e-6)
