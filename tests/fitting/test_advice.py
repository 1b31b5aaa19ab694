"""Do what a message about the inputs or the result says, and succeed."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import unxt

import leafwise as lw

X = np.arange(1.0, 9)
Y = 2 * X + np.array([1, -1, 0, 0, 0, 0, -1, 1]) * [8, 4, 0, 0, 0, 0, 8, 7] / 100
ROWS = np.stack([Y, Y])
DATES = pd.Series(pd.date_range("2020-01-02", periods=8))


def line(m, x, y):
    return m * x - y


def fit(x=X, y=Y, free=None, start=1.0, **options):
    return lw.fit(line, start, free, args=(x, y), **options)


def bounded(*limits):
    return fit(free={"": lw.Bounds(*limits)})


def in_seconds(upper):
    free = {"": lw.Bounds(0, upper)}
    return lw.fit(lambda m: line(m.ustrip("s"), X, Y), unxt.Quantity(1.0, "s"), free)


def by_key(axes):
    return lw.fit(lambda m, d: line(m, **d), 1.0, args=({"x": X, "y": ROWS},), in_axes=(None, axes))


def released():
    array = jnp.array(Y)
    array.delete()
    return array


REFUSALS = [
    (
        "in_axes makes a batch",
        lambda: jax.vmap(lambda y: fit(y=y).cost)(ROWS),
        lambda: fit(y=ROWS, in_axes=(None, None, 0)),
    ),
    ("still alive", lambda: fit(y=released()), lambda: fit(y=jnp.array(Y))),
    (
        r"\(None, None, 0\) maps",
        lambda: fit(y=ROWS, in_axes=(None, 0)),
        lambda: fit(y=ROWS, in_axes=(None, None, 0)),
    ),
    (
        "integer axis",
        lambda: fit(y=ROWS, in_axes=(None, None, "0")),
        lambda: fit(y=ROWS, in_axes=(None, None, 0)),
    ),
    ("same structure", lambda: by_key({"y": 0}), lambda: by_key({"x": None, "y": 0})),
    (
        "row for each fit",
        lambda: fit(y=ROWS, in_axes=(0, None, 0)),
        lambda: fit(y=ROWS, start=np.ones(2), in_axes=(0, None, 0)),
    ),
    (
        "axis that it has",
        lambda: fit(y=ROWS, in_axes=(None, None, 2)),
        lambda: fit(y=ROWS.T, in_axes=(None, None, 1)),
    ),
    ("leave in_axes out", lambda: fit(in_axes=(None, None, None)), fit),
    (
        "one row for each",
        lambda: fit(y=ROWS, in_axes=(None, 0, 0)),
        lambda: fit(np.stack([X, X]), ROWS, in_axes=(None, 0, 0)),
    ),
    (
        "with the comma",
        lambda: lw.fit(lambda m, y: line(m, X, y), 1.0, args=Y),
        lambda: lw.fit(lambda m, y: line(m, X, y), 1.0, args=(Y,)),
    ),
    (r"astype\(float\)", lambda: fit(y=Y.astype(str)), lambda: fit(y=Y.astype(str).astype(float))),
    ("elapsed time", lambda: fit(DATES), lambda: fit((DATES - pd.Timestamp("2020")).dt.days)),
    (
        "jnp.sum",
        lambda: lw.minimize(lambda m: line(m, X, Y) ** 2, 1.0),
        lambda: lw.minimize(lambda m: jnp.sum(line(m, X, Y) ** 2), 1.0),
    ),
    ("Pass a number, an array", lambda: bounded("0"), lambda: bounded(0)),
    ("not be NaN", lambda: bounded(0, np.nan), lambda: bounded(0, 5)),
    (
        "one shape",
        lambda: bounded([0, 0], [5, 5, 5]),
        lambda: fit(free={"": lw.Bounds([0], [5])}, start=np.ones(1)),
    ),
    ("Swap them", lambda: bounded(5, 0), lambda: bounded(0, 5)),
    (
        "same dimension",
        lambda: in_seconds(unxt.Quantity(1, "m")),
        lambda: in_seconds(unxt.Quantity(1, "min")),
    ),
]


@pytest.mark.parametrize(("advice", "mistake", "mended"), REFUSALS, ids=[r[0] for r in REFUSALS])
def test_the_fix_in_a_refusal_works(advice, mistake, mended):
    with pytest.raises(lw.LeafwiseError, match=advice):
        mistake()
    np.testing.assert_allclose(mended().values[""], 2, rtol=1e-4)


def test_fixing_or_tying_determines_the_rest():
    def residuals(m):
        return line(m["a"] + m["b"], X, Y)

    start = {"a": 0.5, "b": 1.0}
    with pytest.warns(lw.LeafwiseWarning, match="hold one with fixed, or tie"):
        lw.fit(residuals, start)
    for remedy in ({"fixed": "b"}, {"tied": {"b": "a"}}):
        result = lw.fit(residuals, start, lw.Parameterization(start, **remedy))
        assert result.values["a"] == pytest.approx(1)


def test_centring_or_float64_separates_correlated_parameters():
    def slope(x, dtype):
        args = x.astype(dtype), Y.astype(dtype)
        return lw.fit(lambda p, x, y: p[0] + line(p[1], x, y), np.ones(2, dtype), args=args).model[
            1
        ]

    with pytest.warns(lw.LeafwiseWarning, match="Centre the data, or use float64"):
        slope(X + 1e7, "f4")
    for found in (slope(X - X.mean(), "f4"), slope(X + 1e7, "f8")):
        assert found == pytest.approx(np.polyfit(X, Y, 1)[0], rel=1e-4)


def test_known_errors_or_more_data_stand_in_for_degrees_of_freedom():
    with pytest.warns(lw.LeafwiseWarning, match="Add data.*scale_errors=False"):
        fit(X[:1], Y[:1])
    assert fit(X[:1] / 0.1, Y[:1] / 0.1, scale_errors=False).errors[""] == pytest.approx(0.1)
    assert fit(X[:2], Y[:2]).errors[""] > 0


@pytest.mark.parametrize(("upper", "advice"), [(1.999, "one-sided"), (2.001, "unreliable")])
def test_a_profile_gives_an_interval_on_or_near_a_bound(upper, advice):
    result = bounded(0, upper)
    assert advice in str(result)
    low, high = result.profile("")
    assert 1.99 < low < 1.999
    assert high == upper


def test_a_profile_gives_an_interval_where_the_hessian_is_not_positive():
    with pytest.warns(lw.LeafwiseWarning, match="On a bound, use profile"):
        result = lw.minimize(lambda p: p / 8 - p**2 / 4 + p**3, 0.01, {"": lw.Bounds(0)})
    upper = np.roots([1, -1 / 4, 1 / 8, -1 / 2]).real.max()
    assert result.profile("") == pytest.approx((0, upper), abs=1e-3)


def test_bounds_stop_a_parameter_running_off():
    def fitted(constraint):
        return lw.fit(lambda m: jnp.exp(-X / m["tau"]) - 1.1, {"tau": 1.0}, {"tau": constraint})

    with pytest.warns(lw.LeafwiseWarning, match="give it bounds"):
        fitted(lw.Exp())
    assert fitted(lw.Bounds(0.1, 100)).success
