"""Calls that run but are probably not what was meant. Any warning that is not expected fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray

import leafwise as lw

X = np.arange(1.0, 9)
Y = 2 * X


def line(m, x, y):
    return m * x - y


@pytest.mark.parametrize(
    "index",
    [range(8), list("abcdefgh"), pd.date_range("2020", periods=8), [list("aabbccdd"), [0, 1] * 4]],
)
def test_series_in_different_orders_are_named(index):
    x, y = pd.Series(X, index), pd.Series(Y, index)[::-1]
    expected = r"'args\[1\]' and 'args\[0\]' have the same labels.*align.*to_numpy"
    with pytest.warns(lw.LeafwiseWarning, match=expected) as caught:
        result = lw.fit(line, 1.0, args=(x, y))
    assert [warning.filename for warning in caught] == [__file__]
    assert "same labels" in str(result)
    assert lw.fit(line, 1.0, args=x.align(y, join="inner")).model == pytest.approx(2)
    assert lw.fit(line, 1.0, args=(x, y.to_numpy())).model == result.model


def test_labels_are_compared_in_containers_after_dropna_and_for_a_density():
    x, y = pd.Series(X).drop(2), pd.Series(Y).drop(5)
    with pytest.warns(lw.LeafwiseWarning, match=r"'args\[0\].y' and 'args\[0\].x'"):
        lw.fit(lambda m, d: line(m, **d), 1.0, args=({"x": x, "y": y},))
    with pytest.warns(lw.LeafwiseWarning, match=r"'args\[1\]'") as caught:
        lw.Parameterization(1.0).log_density(lambda m, x, y: m, 1.0, (x, y))
    assert caught[0].filename == __file__


def test_separate_data_sets_may_have_their_own_labels():
    frame = pd.DataFrame({"x": X, "y": Y})[::-1]
    parts = [(part.x, part.y) for part in (frame[:4], frame[4:], frame[:3])]
    parts.append(tuple(series.set_axis(list("abcd")) for series in parts[0]))
    result = lw.fit(lambda m, parts: [line(m, *part) for part in parts], 1.0, args=(parts,))
    assert result.model == pytest.approx(2)


def test_data_arrays_are_compared_by_dimension_and_coordinate():
    x = xarray.DataArray(X[:4].reshape(2, 2), {"a": [0, 1], "b": [0, 1]})
    with pytest.warns(lw.LeafwiseWarning, match=r"'args\[1\]'.*dimensions.*transpose"):
        lw.fit(line, 1.0, args=(x, 2 * x.T))
    assert lw.fit(line, 1.0, args=(x, (2 * x.T).transpose(*x.dims))).model == pytest.approx(2)
    with pytest.warns(lw.LeafwiseWarning, match=r"'args\[1\]'.*labels"):
        lw.fit(line, 1.0, args=(x, 2 * x[::-1]))
    assert lw.fit(line, 1.0, args=xarray.align(x, 2 * x[::-1])).model == pytest.approx(2)


COLUMN = Y[:, None]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("args[1]", lambda: lw.fit(line, 1.0, args=(X, COLUMN))),
        ("args[0]", lambda: lw.fit(line, 1.0, args=(X[:, None], Y))),
        ("args[1]", lambda: lw.fit(lambda *a: line(*a).ravel(), 1.0, args=(X, COLUMN))),
        ("args[1]", lambda: lw.fit(lambda *a: np.eye(8) @ line(*a), 1.0, args=(X, COLUMN))),
        ("args[1]", lambda: lw.fit(jax.jit(line), 1.0, args=(X, COLUMN))),
        ("args[1]", lambda: lw.minimize(lambda *a: jnp.mean(line(*a) ** 2), 1.0, args=(X, COLUMN))),
        (
            "args[1]",
            lambda: lw.fit(line, 1.0, args=(X, [COLUMN.tolist()]), in_axes=(None, None, 0)),
        ),
        ("args[0]", lambda: lw.fit(lambda m, s: line(m, X, Y + 1) / s, 1.0, args=(COLUMN,))),
        ("COLUMN", lambda: lw.fit(lambda m: line(m, X, COLUMN), 1.0)),
    ],
)
def test_a_column_against_a_row_is_named(name, call):
    with pytest.warns(lw.LeafwiseWarning, match="is a column of shape") as caught:
        call()
    assert str(caught[0].message).startswith(repr(name))


@pytest.mark.parametrize(
    ("residuals", "args"),
    [
        (lambda m, x, y: line(m, x, y[..., 0]), (X, COLUMN)),
        (lambda m, x, y: (m - 2) * x * y[:, None], (X, Y)),
        (line, (X[:, None], COLUMN)),
        (lambda m, x, y, z: m * x * y - z, (X, COLUMN, 2 * X * COLUMN)),
        (lambda m, x, y, z: (m * x * y).ravel() - z, (X, COLUMN, (2 * X * COLUMN).ravel())),
        (lambda m, x, y: (m - 2) * x * y, (X[None], COLUMN)),
        (lambda m, y: (m - 2) * (y - y.T), (COLUMN,)),
        (lambda m, x, y: (m - 2) * jnp.exp(-((y - x) ** 2)) @ x, (X, COLUMN)),
        (lambda m, x, y: (m - 2) * x * y, (X[:5], COLUMN)),
    ],
)
def test_a_grid_that_is_meant_is_no_fault(residuals, args):
    assert lw.fit(residuals, 1.0, args=args).model == pytest.approx(2)


def peak(m):
    return m["height"] * jnp.exp(-0.5 * (X / m["width"]) ** 2) - 200 * np.exp(-0.5 * (X / 4) ** 2)


@pytest.mark.parametrize("width", [3, np.int64(3), jnp.array(3), np.array([3], "uint8")], ids=repr)
@pytest.mark.parametrize("select", [lambda start: None, lambda start: "*", lw.Parameterization])
def test_an_integer_start_is_named_and_either_fix_works(width, select):
    start = {"height": 150.0, "width": width}
    with pytest.warns(lw.LeafwiseWarning, match=r"'width' is of type.*3\.0.*fixed='width'"):
        lw.fit(peak, start, select(start))
    assert lw.fit(peak, start | {"width": width * 1.0}).values["width"] == pytest.approx(4)
    assert lw.fit(peak, start, lw.Parameterization(start, fixed="width")).fixed == {"width": 3}
    assert lw.fit(peak, start, "height").fixed == {"width": 3}


def test_integer_starts_of_a_batch_are_named():
    start = {"height": np.array([150, 180]), "width": 3.0}
    with pytest.warns(lw.LeafwiseWarning, match="'height' is of type int64 array"):
        lw.fit(peak, start, in_axes=({"height": 0, "width": None},))


def test_a_complex_start_is_named_and_fits_in_two_parts():
    z = (2 + 3j) * X
    with pytest.warns(lw.LeafwiseWarning, match="'gain' is of type complex.*two leaves"):
        lw.fit(lambda m: m["gain"] * X + m["c"] - z, {"gain": 1 + 1j, "c": 0.0})
    result = lw.fit(lambda m: (m[0] + 1j * m[1]) * X - z, (1.0, 1.0))
    assert result.model == pytest.approx((2, 3))


def test_counts_indices_switches_and_data_are_not_starts():
    @lw.model
    class Gas:
        atoms: int

    def residuals(m):
        calls.append(1)
        x = sum(jnp.asarray(X)[m["order"]][::-1] for _ in range(m["terms"])) / m["gas"].atoms
        return m["slope"] * x * jnp.where(m["mode"] == 1, 1, 5) * m["on"] - m["counts"]

    start = {"slope": 1.0, "terms": 2, "order": np.arange(8)[::-1], "mode": 1, "on": True}
    start |= {"unused": 7, "counts": Y.astype(int), "gas": Gas(2), "key": jax.random.key(0)}
    calls = []
    assert lw.fit(residuals, start).model["slope"] == pytest.approx(2)
    calls.clear()
    lw.fit(residuals, start)
    assert len(calls) == 1
