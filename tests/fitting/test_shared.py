import json
import os
import warnings
from pathlib import Path

import calibration
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import run_two_processes
from scipy import stats

import leafwise as lw

T = np.linspace(0, 6, 32)
START = {"a": 2.0, "c": 0.1, "k": 0.8, "w": 1.1}
AXES = (None, None, 0)
DATA = Path(os.environ.get("LEAFWISE_DATA", Path(__file__).parents[3] / "shared" / "data"))


def ringing(m, t, y):
    return m["a"] * jnp.exp(-m["k"] * t) * jnp.cos(m["w"] * t) + m["c"] - y


def likelihood(m, t, y):
    return 0.5 * jnp.sum((ringing(m, t, y) / 0.05) ** 2)


def simulated(rows=5, seed=0):
    rng = np.random.default_rng(seed)
    truth = {
        "a": rng.uniform(1, 3, (rows, 1)),
        "c": rng.normal(0.1, 0.1, (rows, 1)),
        "k": 0.6,
        "w": 1.3,
    }
    return np.asarray(ringing(truth, T, 0)) + rng.normal(0, 0.05, (rows, len(T)))


def together(ys, params=None, start=START, **options):
    return lw.fit(
        ringing, start, params, args=(T, ys), in_axes=AXES, **{"shared": ["k", "w"]} | options
    )


def dense_start(rows):
    return START | {name: np.full((rows, 1), START[name]) for name in "ac"}


def assert_agree(shared, dense, rtol=1e-4):
    assert (shared.success, shared.dof) == (dense.success, dense.dof)
    assert shared.cost == pytest.approx(dense.cost, rel=1e-8)
    for path, values in shared.values.items():
        for field in ("errors", "at_bound", "undetermined"):
            found, wanted = (getattr(r, field)[path].ravel() for r in (shared, dense))
            np.testing.assert_allclose(found, wanted, rtol=rtol, err_msg=f"{field} of {path}")
        is_known = ~dense.undetermined[path].ravel()
        np.testing.assert_allclose(
            values.ravel()[is_known], dense.values[path].ravel()[is_known], atol=2e-6
        )


CASES = {
    "plain": (None, {}),
    "bijectors": ({"**": None, "a": lw.Exp(), "k": lw.Softplus()}, {}),
    "own bounds": ({"**": None, "c": lw.Bounds(0.1)}, {}),
    "shared bound": ({"**": None, "k": lw.Bounds(0.62)}, {}),
    "robust": (None, {"loss": "soft_l1", "loss_scale": 0.05}),
    "known errors": (None, {"scale_errors": False}),
    "omit": (None, {"nan_policy": "omit"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_shared_fit_equals_the_dense_one(case):
    (params, options), ys = CASES[case], simulated(seed=len(case))
    ys = np.ma.masked_inside(ys, 0.2, 0.25) if case == "omit" else ys
    shared, dense = (
        together(ys, params, **options),
        lw.fit(ringing, dense_start(5), params, args=(T, ys), **options),
    )
    assert_agree(shared, dense)
    assert (shared.names, shared.values["k"].shape, shared.model["a"].shape) == (
        ("k", "w"),
        (),
        (5,),
    )
    places = [dense.names.index(name) for name in ("a[3, 0]", "c[3, 0]", "k", "w")]
    np.testing.assert_allclose(
        shared[3].covariance, dense.covariance[np.ix_(places, places)], rtol=1e-3, atol=1e-10
    )
    np.testing.assert_allclose(shared.covariance, dense.covariance[-2:, -2:], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("params", [None, {"**": None, "a": lw.Exp(), "k": lw.Exp()}])
def test_a_shared_likelihood_equals_the_dense_one(params):
    ys = simulated()
    shared = lw.minimize(likelihood, START, params, args=(T, ys), in_axes=AXES, shared=["k", "w"])
    assert_agree(shared, lw.minimize(likelihood, dense_start(5), params, args=(T, ys)))


@pytest.mark.slow
def test_follow_up_questions_equal_those_of_the_dense_fit():
    ys = simulated()
    shared, dense = together(ys), lw.fit(ringing, dense_start(5), args=(T, ys))
    np.testing.assert_allclose(shared.profile("k"), dense.profile("k"), rtol=1e-6)
    assert_agree(shared.refit({"w": 1.25}), dense.refit({"w": 1.25}))
    k, w = shared.contour("k", "w")[7]
    rise = (dense.refit({"k": k, "w": w}).cost / dense.cost - 1) * dense.dof
    assert rise == pytest.approx(2 * stats.f.ppf(0.6827, 2, dense.dof), rel=1e-3)
    found, wanted = (r.propagate(lambda m: m["a"] / m["k"]) for r in (shared, dense))
    np.testing.assert_allclose(found, np.squeeze(wanted), rtol=1e-4)


def test_ties_follow_shared_and_own_entries():
    tied = {"c": lambda m: m["a"] * m["k"] / 10, "w": lw.Tie("k", 2, 0.1)}
    ys = simulated()
    shared = together(ys, lw.Parameterization(START, tied=tied), shared="k")
    start = dense_start(5)
    assert_agree(
        shared, lw.fit(ringing, start, lw.Parameterization(start, tied=tied), args=(T, ys))
    )
    assert (shared.values["w"].shape, shared.values["c"].shape) == ((), (5,))


def test_part_of_a_leaf_or_all_of_the_model_can_be_shared():
    def residuals(p, t, y):
        return ringing(dict(zip(START, p, strict=True)), t, y)

    ys, start = simulated(), np.array(list(START.values()))
    part, expected = (
        lw.fit(residuals, start, args=(T, ys), in_axes=AXES, shared="[2:]"),
        together(ys),
    )
    for field in ("values", "errors"):
        wanted = np.stack(np.broadcast_arrays(*getattr(expected, field).values()), axis=-1)
        np.testing.assert_allclose(getattr(part, field)[""], wanted, rtol=1e-5)
    assert_agree(together(ys, shared="**"), lw.fit(ringing, START, args=(T, ys)))


def test_a_freedom_common_to_all_rows_is_undetermined():
    def residuals(m, t, y):
        return ringing(m | {"a": m["a"] * m["gain"]}, t, y)

    ys = simulated()
    with pytest.warns(lw.LeafwiseWarning, match="(?s)'gain' undetermined.*'a'.* undetermined"):
        result = lw.fit(
            residuals, START | {"gain": 1.5}, args=(T, ys), in_axes=AXES, shared=["k", "w", "gain"]
        )
    expected = together(ys)
    assert (result.success, result.dof) == (True, expected.dof)
    for name in "ckw":
        np.testing.assert_allclose(result.errors[name], expected.errors[name], rtol=1e-4)
    np.testing.assert_allclose(
        result.propagate(lambda m: m["a"] * m["gain"])[1], expected.errors["a"], rtol=1e-4
    )


def test_a_row_that_cannot_begin_is_left_out_by_name():
    ys = simulated(6)
    expected = together(np.delete(ys, 2, axis=0))
    ys[2, 5] = np.nan
    with pytest.warns(lw.LeafwiseWarning, match=r"Left out.*row 2\."):
        result = together(ys)
    assert (result.success, result.dof, result[2].status) == (
        True,
        expected.dof,
        lw.Status.NON_FINITE,
    )
    assert result.errors["k"] == pytest.approx(expected.errors["k"])
    assert np.isnan(result.errors["a"]).tolist() == [False, False, True, False, False, False]
    with pytest.raises(ValueError, match=r"No row can begin.*'residuals\[0\]' is nan"):
        together(ys * np.nan)


@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
def test_a_whole_chunk_of_rows_may_be_left_out(monkeypatch):
    ys, options = simulated(), {"loss": "soft_l1", "loss_scale": 0.05}
    expected = together(ys[2:], **options)
    monkeypatch.setattr("leafwise.fitting.drivers._inner.CHUNK_ROWS", 2)
    ys[:2] = np.nan
    found = together(ys, **options)
    np.testing.assert_allclose(found[4].covariance, expected[2].covariance, rtol=1e-6)


def test_rows_with_nothing_in_them_spoil_nothing():
    def residuals(m, x, y):
        return m["height"] * jnp.exp(-0.5 * ((x - m["centre"]) / m["width"]) ** 2) - y

    rng, start = np.random.default_rng(0), {"centre": 3.0, "height": 1.0, "width": 0.6}
    ys = 4 * np.exp(-2 * (T - rng.uniform(2.5, 3.5, (60, 1))) ** 2)
    ys[40:] = 0
    ys[:-1] += rng.normal(0, 0.05, (59, len(T)))
    options = {"in_axes": AXES, "shared": "width", "scale_errors": False}
    expected = lw.fit(residuals, start, args=(T, ys[:40]), **options)
    with pytest.warns(lw.LeafwiseWarning, match="'centre'.* undetermined"):
        result = lw.fit(residuals, start, args=(T, ys), **options)
    assert result.success
    assert result.undetermined["centre"][-1]
    assert result.values["width"] == pytest.approx(
        expected.values["width"], abs=0.01 * expected.errors["width"]
    )


@pytest.mark.slow
def test_rates_that_start_equal_part_and_several_starts_find_a_frequency():
    def decays(m, t, y):
        return m["a"] @ jnp.exp(-m["k"][:, None] * t) - y

    rng = np.random.default_rng(0)
    ys = rng.uniform(1, 2, (8, 2)) @ np.exp(-np.outer([0.3, 2], T)) + rng.normal(
        0, 0.01, (8, len(T))
    )
    result = lw.fit(
        decays, {"a": np.ones(2), "k": np.ones(2)}, args=(T, ys), in_axes=AXES, shared="k"
    )
    np.testing.assert_allclose(np.sort(result.values["k"]), [0.3, 2], rtol=0.05)
    ys, free = (
        np.cos(5 * T) + simulated() / 50,
        {"**": None, "w": lw.Bounds(0.5, 8), "k": lw.Bounds(0, 0.1)},
    )
    with warnings.catch_warnings(action="ignore"):
        results = [together(ys, free, START | {"k": 0.05}, starts=starts) for starts in (1, 12)]
    assert [abs(r.values["w"] - 5) < 0.01 for r in results] == [False, True]


def test_ragged_rows_their_own_starts_and_a_memory_map(tmp_path):
    ys, lengths = simulated(), [32, 20, 25, 9, 30]
    expected = together(
        np.where(np.arange(32) < np.array(lengths)[:, None], ys, np.nan), nan_policy="omit"
    )
    args = tuple(
        lw.ragged([row[:n] for row, n in zip(x, lengths, strict=True)]) for x in ([T] * 5, ys)
    )
    axes = {"a": 0, "c": None, "k": None, "w": None}, 0, 0
    assert_agree(
        lw.fit(ringing, START | {"a": ys[:, 0]}, args=args, in_axes=axes, shared=["k", "w"]),
        expected,
    )
    np.save(tmp_path / "ys.npy", ys)
    assert together(np.load(tmp_path / "ys.npy", mmap_mode="r")).cost == together(ys).cost


def test_the_report_has_both_kinds_of_entry_and_the_worst_rows():
    ys = simulated(600)
    ys[77] += np.sin(9 * T)
    result = together(ys)
    lines = str(result).splitlines()
    assert [line.split()[0] for line in lines[3:7]] == ["k", "w", "a", "c"]
    assert "the worst are row 77 (" in str(result)
    assert result.to_pandas().loc[77, "cost"] == result[77].cost
    assert result.reshape(20, 30)[2, 17].cost == result[77].cost
    residuals = jax.vmap(ringing, (result.model_axes, None, 0))(result.model, T, ys)
    assert np.sum(residuals**2) == pytest.approx(result.cost)
    mesh = jax.make_mesh((4,), ("rows",))
    assert together(ys, mesh=mesh).values["k"] == pytest.approx(result.values["k"], rel=1e-9)


@pytest.mark.slow
def test_many_shared_entries():
    rng = np.random.default_rng(0)
    gains, fluxes = rng.uniform(0.8, 1.2, 120), rng.uniform(5, 10, (200, 1))
    gains[0] = 1
    ys, start = (
        gains * fluxes + rng.normal(0, 0.01, (200, 120)),
        {"flux": 5.0, "gains": np.ones(120)},
    )
    params = lw.Parameterization(start, fixed="gains[0]")
    result = lw.fit(
        lambda m, y: m["gains"] * m["flux"] - y,
        start,
        params,
        args=(ys,),
        in_axes=(None, 0),
        shared="gains",
    )
    assert np.all(np.abs(result.values["gains"] - gains) <= 4 * result.errors["gains"])
    assert result.errors["gains"][5] == pytest.approx(
        0.01 * np.hypot(1, gains[5]) / np.linalg.norm(fluxes), rel=0.02
    )


def all_at_once(problem, params=None, **options):
    start = problem.shared | {"own": problem.own}
    return lw.fit(problem.residuals, start, params, args=problem.args, **options)


STARS = calibration.stars(30, 8)
ONE_GAIN_FIXED = {"gain[1:]": lw.Exp(), "k": lw.Bounds(0.15), "own": lw.Exp()}
STARS.shared["k"][:] = 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
@pytest.mark.parametrize(
    ("params", "options"),
    [
        pytest.param(None, {}, id="with a common freedom"),
        pytest.param(ONE_GAIN_FIXED, {}, id="fixed, bounded and transformed"),
        pytest.param(ONE_GAIN_FIXED, {"loss": "cauchy", "loss_scale": 0.2}, id="robust"),
    ],
)
def test_rows_that_index_the_shared_entries_equal_the_dense_fit(params, options, tmp_path):
    shared, dense = STARS.by_leafwise(params, **options), all_at_once(STARS, params, **options)
    assert_agree(shared, dense)
    assert shared.undetermined["own"].all() == (params is None)
    lw.save(tmp_path / "result", shared)
    for result in (shared, lw.load(tmp_path / "result")):
        places = [dense.names.index(name.replace("own[", "own[7, ")) for name in result[7].names]
        np.testing.assert_allclose(
            result[7].covariance, dense.covariance[np.ix_(places, places)], rtol=1e-3, atol=1e-9
        )
    found, wanted = (r.propagate(lambda m: m["own"] * m["gain"][3]) for r in (shared, dense))
    assert np.isfinite(found).all()
    np.testing.assert_allclose(found, wanted, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
def test_a_freedom_leaves_the_profiles_and_refits_of_the_other_entries():
    shared, dense = STARS.by_leafwise(), all_at_once(STARS)
    np.testing.assert_allclose(shared.profile("k[2]"), dense.profile("k[2]"), rtol=1e-5)
    assert_agree(shared.refit({"gain[0]": 1.0}), dense.refit({"gain[0]": 1.0}))


@pytest.mark.slow
def test_a_likelihood_may_index_a_function_of_the_shared_entries_and_tie_to_them():
    def halved(m, which, air, seen):
        model = m["level"] * (m["gain"] ** 2)[which] * jnp.exp(-m["k"][which] * air)
        return 200 * jnp.sum((model - seen) ** 2)

    start = STARS.shared | {"own": STARS.own, "level": STARS.own}
    one = start | {"own": STARS.own[0], "level": STARS.own[0]}
    tied = {"gain[0]": lambda m: 2 - m["gain"][1], "level": lambda m: m["own"] * m["gain"][2]}
    shared = lw.minimize(
        halved,
        one,
        lw.Parameterization(one, tied=tied),
        args=STARS.args,
        in_axes=(None, 0, 0, 0),
        shared=["gain", "k"],
    )
    params = lw.Parameterization(start, tied=tied)
    assert_agree(shared, lw.minimize(halved, start, params, args=STARS.args))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
def test_a_bundle_adjustment_equals_the_dense_fit():
    problem = calibration.bundle(40, 5)
    shared, dense = problem.by_leafwise(), all_at_once(problem)
    assert (shared.success, shared.dof) == (True, 40 * (8 - 3) - 5 * 9 + 7)
    assert shared.cost == pytest.approx(dense.cost, rel=1e-8)
    assert shared.undetermined["cameras"].tolist() == [[True] * 6 + [False] * 3] * 5
    np.testing.assert_allclose(shared.errors["cameras"], dense.errors["cameras"], rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: lw.fit(ringing, START, args=(T, T), shared="k"), "needs a batch"),
        (lambda: together(simulated(), shared="kk"), "nearest paths are 'k'"),
        (lambda: together(simulated(), ["a", "c"], shared="k"), "names no free entry"),
        (lambda: together(simulated(), shared=[3]), "Give a selector"),
        (lambda: together(simulated(), {"**": None, "k": lw.Bounds(2)}), "'k' starts at 0.8"),
        (
            lambda: lw.fit(
                ringing,
                START | {"k": np.ones(5)},
                args=(T, simulated()),
                shared="k",
                in_axes=(dict.fromkeys(START) | {"k": 0}, None, 0),
            ),
            "'k' is shared, but in_axes gives it a start for each row",
        ),
    ],
)
def test_bad_requests_are_refused(call, expected):
    with pytest.raises(lw.LeafwiseError, match=expected):
        call()


@pytest.mark.slow
def test_answers_scatter_by_their_errors():
    pulls = []
    for seed in range(800):  # chance moves the root mean square by 0.025, a third of the tolerance
        noise = np.random.default_rng(seed).normal(0, 0.05, (4, len(T)))
        result = together(np.asarray(ringing(START, T, 0)) + noise)
        pulls.append([np.ravel((result.values[n] - START[n]) / result.errors[n])[0] for n in "ka"])
    np.testing.assert_allclose(np.sqrt(np.mean(np.square(pulls), axis=0)), 1, atol=0.075)


TWO_PROCESSES = """
import json, jax, numpy as np, leafwise as lw

x = np.linspace(0, 1, 8, dtype="f4")
ys = np.arange(11, dtype="f4")[:, None] + 3 * x + np.sin(9 * x)
result = lw.fit(
    lambda m, x, y: m[0] * x + m[1] - y, (0.0, 0.0), args=(x, ys), in_axes=(None, None, 0),
    shared="[0]", mesh=jax.make_mesh((4,), ("rows",)),
)
print(json.dumps([result.values["[0]"].tolist(), result.values["[1]"].tolist(), result.dof]))
"""


@pytest.mark.slow
def test_two_processes_share_one_fit():
    x = np.linspace(0, 1, 8)
    slope, level = np.polyfit(x, 3 * x + np.sin(9 * x), 1)
    for output in run_two_processes(TWO_PROCESSES):
        found, levels, dof = json.loads(output.splitlines()[-1])
        np.testing.assert_allclose([found, *levels], [slope, *(level + np.arange(11))], rtol=1e-4)
        assert dof == 88 - 12


@pytest.mark.skipif(not (DATA / "fluorescence.txt").exists(), reason="set LEAFWISE_DATA")
def test_real_fluorescence_has_its_published_rates():
    from fluorescence import START, read, residuals

    result = lw.fit(
        residuals, START, args=read(DATA), in_axes=AXES, shared=["k", "centre", "width"]
    )
    assert result.dof == 45_025
    np.testing.assert_allclose(
        result.values["k"], [0.22498, 0.068069, 0.0212251, 1.5968e-4], rtol=5e-5
    )
    np.testing.assert_allclose(
        result.errors["k"], [0.00147, 0.000531, 0.0000524, 0.0099e-4], rtol=5e-3
    )


def decay(m, y):
    return m["a"] * jnp.exp(-m["k"] * T) + m["c"] - y


FLOORS = np.array([[0.3], [-0.1], [0.2], [0.5], [-0.05]])
DECAYS = np.random.default_rng(0).normal(2 * np.exp(-1.2 * T) + FLOORS, 0.05)


@pytest.mark.parametrize("floor", [lw.Exp(), lw.Bounds(0)])
def test_rows_that_press_on_a_limit_leave_the_shared_entries_determined(floor):
    start, free = {"a": 1.0, "c": 0.1, "k": 1.0}, {"**": None, "c": floor, "k": lw.Exp()}
    result = lw.fit(decay, start, free, args=(DECAYS,), in_axes=(None, 0), shared="k")
    wide = start | {name: np.full((5, 1), start[name]) for name in "ac"}
    assert result.at_bound["c"].sum() == 2
    assert_agree(result, lw.fit(decay, wide, free, args=(DECAYS,)))


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e-9, 1e3, 1e6])
@pytest.mark.parametrize("constraint", [None, lw.Exp()])
def test_a_shared_start_may_be_in_the_wrong_unit(rate, constraint):
    def fitted(rate):
        start, free = {"a": 1.0, "c": 0.0, "k": rate}, {"**": None, "k": constraint}
        return lw.fit(decay, start, free, args=(DECAYS,), in_axes=(None, 0), shared="k")

    assert_agree(fitted(rate), fitted(1.0))


def test_squares_that_underflow_are_refused_with_a_fix_that_works():
    def fitted(size):
        start = {"a": size, "c": 0.0, "k": 1.0}
        return lw.fit(decay, start, args=[size * DECAYS], in_axes=(None, 0), shared="k")

    with pytest.raises(lw.LeafwiseError, match="about 2e-171.*\nGive the data"):
        fitted(1e-170)
    assert fitted(1e-20).values["k"] == pytest.approx(fitted(1.0).values["k"])


@pytest.mark.parametrize("first", [0.0, 0.1])
def test_shared_work_is_done_once_unless_its_derivatives_need_care(first, monkeypatch):
    def stretched(m, t, y):
        return m["a"] * jnp.exp(-jnp.sqrt(m["k"] * t)) - y

    monkeypatch.setattr("leafwise.fitting.tracing._sharing.LEAST_SAVING", 1)
    args, start = (T + first, DECAYS - FLOORS), {"a": 1.0, "k": 1.0}
    assert_agree(
        lw.fit(stretched, start, args=args, in_axes=AXES, shared="k"),
        lw.fit(stretched, start | {"a": np.ones((5, 1))}, args=args),
    )


def shared_and_dense(function, start, free, ys, shared):
    wide = {k: v if k in shared else np.full((len(ys), 1), v) for k, v in start.items()}
    result = lw.fit(function, start, free, args=(ys,), in_axes=(None, 0), shared=shared)
    return result, lw.fit(function, wide, free, args=(ys,))


@pytest.mark.slow
@pytest.mark.parametrize("origin", [2_460_000.0, 1.7e9])
@pytest.mark.parametrize("shared", [["slope"], ["slope", "offset"], ["bump"]])
def test_dates_far_from_their_origin_lose_nothing(origin, shared):
    def line(m, y):
        return m["offset"] + m["slope"] * (origin + T) + m["bump"] * np.sin(3 * T) - y

    ys = np.random.default_rng(0).normal(7 * T + np.sin(3 * T), 0.1, (5, len(T)))
    start = {"bump": 0.0, "offset": 0.0, "slope": 0.0}
    result, dense = shared_and_dense(line, start, None, ys, shared)
    assert (result.success, result.dof) == (True, dense.dof)
    for name in start:
        values, errors = dense.values[name].ravel(), dense.errors[name].ravel()
        assert np.all(np.abs(result.values[name].ravel() - values) < 0.02 * errors)
        np.testing.assert_allclose(result.errors[name].ravel(), errors, rtol=1e-3)
    if shared == ["slope"]:
        np.testing.assert_allclose(result.profile("slope"), dense.profile("slope"), rtol=1e-5)


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_an_own_entry_whose_slope_vanishes_does_not_hold_the_fit(rate):
    def squared(m, y):
        return decay(m | {"c": m["c"] ** 2}, y)

    start = {"a": 1.0, "c": 0.1, "k": rate}
    result, dense = shared_and_dense(squared, start, None, DECAYS - FLOORS + 0.1, ["k"])
    assert (result.success, result.cost) == (True, pytest.approx(dense.cost))
    assert result.errors["k"] == pytest.approx(dense.errors["k"], rel=1e-4)


def test_a_shared_weight_at_its_edge_leaves_the_others_their_errors():
    basis = np.exp(-np.outer([3, 1, 0.2], T))
    ys = np.random.default_rng(0).normal([0.5, 0.5, -0.02] @ basis * (2 + FLOORS), 0.02)
    start, free = {"a": 1.0, "w": np.ones(3) / 3}, {"a": None, "w": lw.Simplex()}
    found = shared_and_dense(lambda m, y: m["a"] * (m["w"] @ basis) - y, start, free, ys, ["w"])
    assert found[0].at_bound["w"][2]
    assert_agree(*found)


def test_a_shared_entry_may_end_on_a_kink_or_start_on_a_steep_bound():
    ys = np.random.default_rng(0).normal(np.abs(T - T[17]) - (T[17] == T), 0.1, (5, len(T)))
    start = {"a": 1.0, "k": 3.0}
    result, dense = shared_and_dense(
        lambda m, y: m["a"] * abs(T - m["k"]) - y, start, None, ys, ["k"]
    )
    assert result.success
    assert result.cost == pytest.approx(dense.cost, rel=1e-5)
    ys = np.random.default_rng(0).normal(np.sqrt(T + 0.02), 0.02, (5, len(T)))
    start, free = {"a": 1.0, "k": 0.0}, {"a": None, "k": lw.Bounds(0)}
    assert_agree(
        *shared_and_dense(lambda m, y: m["a"] * jnp.sqrt(T + m["k"]) - y, start, free, ys, ["k"])
    )


@pytest.mark.parametrize("shared", [pytest.param("centre", marks=pytest.mark.slow), "width"])
def test_empty_rows_do_not_spoil_a_shared_likelihood(shared):
    x = np.linspace(-5, 5, 50)

    def halved(m, y):
        peak = m["height"] * jnp.exp(-0.5 * ((x - m["centre"]) / m["width"]) ** 2)
        return 50 * jnp.sum((peak - y) ** 2)

    def fitted(ys):
        start = {"height": 1.0, "centre": 0.0, "width": 1.0}
        return lw.minimize(halved, start, args=(ys,), in_axes=(None, 0), shared=shared)

    heights = np.repeat([[3.0], [0.0]], [10, 20], axis=0)
    ys = np.random.default_rng(1).normal(heights * np.exp(-((x - 0.3) ** 2)), 0.1)
    with warnings.catch_warnings(action="ignore", category=lw.LeafwiseWarning):
        result, bright = fitted(ys), fitted(ys[:10])
    assert result.success
    assert abs(result.values[shared] - bright.values[shared]) < bright.errors[shared]
    assert result.errors[shared] == pytest.approx(bright.errors[shared], rel=0.05)


def test_a_row_of_outliers_alone_spoils_no_other_errors():
    x = np.arange(6.0)
    ys = np.random.default_rng(0).normal(2 * x, 0.1, (30, 6))
    ys[0] += [9, -9] * 3
    result = lw.fit(
        lambda m, y: m["level"] + m["slope"] * x - y,
        {"level": 0.0, "slope": 1.0},
        args=(ys,),
        in_axes=(None, 0),
        shared="slope",
        loss="huber",
        loss_scale=0.2,
    )
    assert result.errors["slope"] == pytest.approx(0.1 / np.sqrt(29 * 17.5), rel=0.3)
    assert np.median(result.errors["level"]) == pytest.approx(0.1 / np.sqrt(6), rel=0.3)
