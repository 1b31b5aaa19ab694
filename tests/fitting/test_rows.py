"""What belongs to each row of a batch: whether it is fitted, its limits, and the better fit."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import xarray as xr
from scipy import optimize

import leafwise as lw
from leafwise import shapes

X = np.linspace(0, 4, 30)
RATES = np.array([0.5, 0.8, 1.1, 1.4, 1.7, 2.0])
Y = np.random.default_rng(0).normal(3 * np.exp(-RATES[:, None] * X), 0.03)
LOWER, UPPER = np.array([0.1, 0.9, 0.1, 0.2, -np.inf, 1]), np.array([2, 3, 1, 1.45, np.inf, 1.9])
WHERE = np.array([1, 0, 1, 1, 0, 1], bool)


def decay(x, size, rate):
    return size * jnp.exp(-rate * x)


def residuals(m, y):
    return (decay(X, **m) - y) / 0.03


def batch(entry=lw.fit, function=residuals, y=Y, rate=None, **options):
    start = {"size": 1.0, "rate": 1.0}
    return entry(
        function, start, {"size": None, "rate": rate}, args=(y,), in_axes=(None, 0), **options
    )


def likelihood(m, y):
    return jnp.sum(residuals(m, y) ** 2) / 2


def by_differences(m, y):
    row = int(np.flatnonzero(Y[:, 0] == y[0])[0])
    assert LOWER[row] <= m["rate"] <= UPPER[row]
    return m["size"] * np.array([math.exp(-m["rate"] * x) for x in X]) - y


WAYS = {
    "fit": {},
    "starts": {"starts": 3},
    "minimize": {"entry": lw.minimize, "function": likelihood},
    "optax": {"entry": lw.minimize, "function": likelihood, "optimizer": optax.adam(0.02)},
    "differences": {"function": by_differences},
}


def in_scipy(row):
    limits = [-np.inf, LOWER[row]], [np.inf, UPPER[row]]
    misses = lambda p: p[0] * np.exp(-p[1] * X) - Y[row]  # noqa: E731
    return optimize.least_squares(misses, [1, 1], bounds=limits, ftol=1e-14).x[1]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_row_keeps_to_its_own_limits_and_to_where(way):
    result = batch(rate=lw.Bounds(LOWER, UPPER), where=np.arange(6) > 0, **WAYS[way])
    expected = [np.nan, *map(in_scipy, range(1, 6))]
    np.testing.assert_allclose(result.values["rate"], expected, rtol=1e-4)
    assert result.at_bound["rate"].tolist() == [False, True, True, False, False, True]
    assert result.status.tolist() == [lw.Status.SKIPPED] + [lw.Status.CONVERGED] * 5
    assert way != "fit" or result.evaluator == "native"


@pytest.mark.slow
def test_what_is_asked_afterwards_knows_each_rows_limits(tmp_path):
    result = batch(rate=lw.Bounds(LOWER, UPPER), where=WHERE)
    lower, upper = result.profile("rate", 0.999)
    assert (upper[2], upper[3], upper[5]) == (1, 1.45, 1.9)
    assert np.isnan(lower[~WHERE]).all()
    lw.save(tmp_path / "result", result)
    assert lw.load(tmp_path / "result")[2:].to_pandas(0.999)["rate upper"].iloc[1] == 1.45
    assert result[3].sample(draws=100, chains=1)["rate"].max() < 1.45
    with pytest.raises(lw.LeafwiseError, match=r"held at 1.5, outside its limits \[0.1, 1\]"):
        result.refit({"rate": 1.5})
    assert (result.refit({"size": 3.0}).status[~WHERE] == lw.Status.SKIPPED).all()


@pytest.mark.slow
def test_a_shared_fit_takes_limits_and_where():
    found = batch(rate=lw.Bounds(LOWER, UPPER), where=WHERE, shared="size")
    expected = lw.fit(
        lambda m: residuals({"size": m["size"], "rate": m["rate"][:, None]}, Y[WHERE]),
        {"size": 1.0, "rate": np.ones(4)},
        {"size": None, "rate": lw.Bounds(LOWER[WHERE], UPPER[WHERE])},
    )
    np.testing.assert_allclose(found.values["rate"][WHERE], expected.values["rate"], rtol=1e-6)
    assert (found.dof, found[1].status) == (expected.dof, lw.Status.SKIPPED)
    assert found.profile(lambda m: m["rate"][2] + m["rate"][5], across=True)[1] == pytest.approx(
        2.9, abs=1e-3
    )
    with pytest.raises(lw.LeafwiseError, match="'rate' is shared, but its limits differ"):
        batch(rate=lw.Bounds(LOWER, UPPER), shared="rate")


def test_a_guess_looks_within_its_rows_limits():
    x, centres = np.linspace(0, 20, 100), np.array([[4.0, 16.0], [16.0, 4.0]])
    y = np.exp(-((x - centres[..., None]) ** 2)) + 3 * np.exp(-((x - 10) ** 2))
    y = xr.DataArray(y, {"row": [5, 6], "column": [1, 2], "x": x})
    near = xr.DataArray(centres, {"row": [5, 6], "column": [1, 2]}).T[::-1]
    limits = {"center": lw.Bounds(near - 2, near + 2), "sigma": lw.Bounds(0.3, 1)}
    result = lw.fit_curve(shapes.Gaussian(), y.x, y, constraints=limits)
    np.testing.assert_allclose(result.values["center"], centres, atol=1e-3)


def test_limits_priors_and_where_are_matched_to_groups_by_label():
    names = list("fedcba")
    table = pd.DataFrame({"name": np.repeat(names, 30), "x": np.tile(X, 6), "y": Y.ravel()})
    lower, upper, where = (pd.Series(x, names) for x in (LOWER, UPPER, WHERE))
    prior = lw.Normal(pd.Series(np.where(WHERE, 3.0, np.nan), names), 1e3)
    options = {"constraints": {"rate": lw.Bounds(lower, upper)}, "priors": {"size": prior}}
    result = lw.fit_curve(decay, "x", "y", data=table, by="name", where=where, **options)
    expected = np.where(WHERE, list(map(in_scipy, range(6))), np.nan)
    np.testing.assert_allclose(result.values["rate"][::-1], expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, "poisson", "proportional"])
def test_rows_outside_where_may_hold_anything(noise):
    y = np.where(WHERE[:, None], np.round(100 * Y + 20), -np.inf)
    curve = {"decay": shapes.Exponential(), "level": shapes.Polynomial(0)}
    found = lw.fit_curve(curve, X, y, noise=noise, where=WHERE)
    expected = lw.fit_curve(curve, X, y[WHERE], noise=noise)
    np.testing.assert_allclose(found.covariance[WHERE], expected.covariance, rtol=1e-6)
    assert (found.status[~WHERE] == lw.Status.SKIPPED).all()
    assert "NON_FINITE" not in str(found)


@pytest.mark.parametrize(
    ("where", "words"), [(WHERE[1:], r"shape \(5,\)"), (np.arange(6), "neither True nor False")]
)
def test_a_bad_where_is_refused(where, words):
    with pytest.raises(lw.LeafwiseError, match=words):
        batch(where=where)


@pytest.mark.filterwarnings("ignore:.*MAX_STEPS")
def test_merge_takes_the_better_fit_of_each_row():
    def fitted(y=Y, **options):
        return lw.fit_curve(shapes.Function(decay, size=3, rate=0.5), X, y, **options)

    rough, best = fitted(max_steps=4), fitted()
    assert 0 < rough.success.sum() < 6
    again = fitted(where=~rough.success, starts=2)
    for result in (rough.merge(again), again.merge(rough)):
        assert result.success.all()
        np.testing.assert_allclose(result.covariance, best.covariance, rtol=1e-4)
        np.testing.assert_allclose(result.residuals, best.residuals, atol=1e-6)
        np.testing.assert_allclose(result.profile("rate"), best.profile("rate"), rtol=1e-5)
    for other, words in (
        (fitted(Y + 0.01), "differ in their y"),
        (fitted(Y[:2]), "choose the rows with where"),
        (fitted(fixed="size"), "free entries, 'size'"),
        (fitted(loss="huber"), "noise, loss or priors"),
    ):
        with pytest.raises(lw.LeafwiseError, match=words):
            best.merge(other)


def test_merge_refuses_results_of_other_data_or_other_priors():
    for first, second in (
        ({}, {"y": Y + 0.01}),
        (
            {"priors": {"rate": lw.Normal(RATES, 0.1)}},
            {"priors": {"rate": lw.Normal(RATES[::-1], 0.1)}},
        ),
    ):
        with pytest.raises(lw.LeafwiseError, match="function, data or priors"):
            batch(**first).merge(batch(**second))
        assert batch(**first).merge(batch(**first, starts=2)).success.all()


def test_a_labelled_mask_picks_rows_by_their_labels():
    y = xr.DataArray(Y, {"row": list("abcdef"), "x": X})
    result = lw.fit_curve(shapes.Exponential(), y.x, y)
    assert result[(y.row < "c")[::-1]].to_pandas().index.tolist() == ["a", "b"]


def test_merge_keeps_what_each_row_was_held_at_and_limited_to():
    def fitted(size, upper, where):
        curve, limits = shapes.Function(decay, size=size, rate=0.2), {"rate": lw.Bounds(0, upper)}
        return lw.fit_curve(curve, X, Y, fixed="size", constraints=limits, where=where)

    result = fitted(3.0, 1.0, WHERE).merge(fitted(3.1, 1.5, ~WHERE))
    np.testing.assert_array_equal(result.model.size, np.where(WHERE, 3.0, 3.1))
    np.testing.assert_array_equal(result._record.domain[1, :, 0], np.where(WHERE, 1.0, 1.5))
