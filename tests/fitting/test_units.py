"""Nothing loses a unit or a mask on its way into a fit, and the advice of each refusal works."""

import sys
import types

import astropy.units as u
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
import unxt
import xarray
from astropy.nddata import CCDData
from astropy.table import Column, MaskedColumn, QTable, Table
from astropy.time import Time
from astropy.utils.masked import Masked

import leafwise as lw

X = np.arange(1.0, 9)
GAP = X == 3
PINT = pint.UnitRegistry()
TIMES = Time(60000 + X, format="mjd")


def line(m, x, y):
    return m * x - y


def slope(x, y=2 * X, **options):
    return float(lw.fit(line, 1.0, args=(x, y), **options).model)


class Tagged(np.ndarray):
    units = "km"


class Decibels(np.ndarray):
    def __add__(self, other):
        return 10 * np.log10(10 ** (self / 10) + 10 ** (other / 10))


CARRIERS = {
    "quantity": (X * u.km, ".to_value('km')", lambda q: q.to_value("km")),
    "percent": (X * u.percent, ".to_value('%')", lambda q: q.to_value("%")),
    "magnitude": (X * u.ABmag, ".to_value('mag(AB)')", lambda q: q.to_value("mag(AB)")),
    "masked": (Masked(X * u.km, GAP), ".to_value('km')", lambda q: q.to_value("km")),
    "column": (Column(X, unit="km"), "use .value", lambda q: q.value),
    "masked column": (MaskedColumn(X, mask=GAP, unit="km"), "use .value", lambda q: q.value),
    "image": (
        CCDData(np.where(GAP, 99, X), unit="adu", mask=GAP),
        "np.ma.array(image.data, mask=image.mask)",
        lambda image: np.ma.array(image.data, mask=image.mask),
    ),
    "pint": (X * PINT.km, ".m_as('kilometer')", lambda q: q.m_as("kilometer")),
    "xarray": (xarray.DataArray(X * PINT.km), ".data", lambda q: q.data.m_as("kilometer")),
    "subclass": (X.view(Tagged), "np.asarray", np.asarray),
    "operators": (X.view(Decibels), "np.asarray", np.asarray),
}


@pytest.mark.parametrize(("held", "advice", "follow"), CARRIERS.values(), ids=CARRIERS)
def test_an_argument_with_a_unit_is_refused_with_a_fix_that_works(held, advice, follow):
    with pytest.raises(lw.LeafwiseError, match=r"'args\[0\]' is ") as refusal:
        slope(held)
    assert advice in str(refusal.value)
    assert slope(follow(held), nan_policy="omit") == pytest.approx(2)


def test_a_matrix_is_refused_because_its_product_differs():
    with pytest.warns(PendingDeprecationWarning):
        matrix = np.matrix(X)
    with pytest.raises(TypeError, match=r"(?s)'args\[0\]' is a matrix.*np.asarray"):
        slope(matrix)
    assert slope(np.asarray(matrix)) == pytest.approx(2)


def test_unxt_keeps_the_units_that_astropy_would_lose():
    with pytest.raises(TypeError, match=r"unxt.Quantity\(q.value, q.unit\)"):
        slope(X * u.km, 2000 * X * u.m)
    x, y = (unxt.Quantity(q.value, q.unit) for q in (X * u.km, 2000 * X * u.m))
    assert slope(x, y) == pytest.approx(2)


@pytest.mark.parametrize("start", [2 * u.s, [1.0, 2.0] * u.s, 2.0 * PINT.s, TIMES[0]], ids=str)
@pytest.mark.parametrize("free", ["**", "a"])
def test_a_leaf_with_a_unit_is_refused_whether_free_or_fixed(start, free):
    with pytest.raises(lw.LeafwiseError, match="'tau' is "):
        lw.fit(lambda m: m["a"] - X, {"a": 1.0, "tau": start}, free)


@pytest.mark.parametrize(
    "call",
    [
        lambda q: lw.fit(line, 1.0, args=(X, q[None]), in_axes=(None, None, 0)),
        lambda q: lw.minimize(lambda m, d: jnp.sum((m - d["y"]) ** 2), 1.0, args=({"y": q},)),
        lambda q: lw.fit(line, 1.0, args=(X, list(q))),
        lambda q: lw.Parameterization(1.0).log_density(lambda m, y: m, 1.0, (q,)),
        lambda q: lw.Parameterization(q).to_vector(q),
        lambda q: lw.as_arrays({"y": q}),
        lambda q: lw.compile_tree(lambda y: y)(q),
    ],
)
def test_no_other_way_in_drops_a_unit(call):
    with pytest.raises(lw.LeafwiseError, match="Astropy Quantity in km"):
        call(X * u.km)


@pytest.mark.parametrize(
    "held",
    [
        Column(X),
        X * u.one,
        X * PINT.dimensionless,
        X.view(type("Plain", (np.ndarray,), {})),
        xarray.DataArray(X, attrs={"units": "km"}),
        Masked(np.where(GAP, 99, X), GAP),
        MaskedColumn(np.where(GAP, 99, X), mask=GAP),
        CCDData(np.where(GAP, 99, X), unit="", mask=GAP),
    ],
    ids=lambda held: type(held).__name__,
)
@pytest.mark.filterwarnings("ignore::pint.UnitStrippedWarning")
def test_a_wrapper_without_a_unit_gives_the_clean_result(held):
    assert slope(held, nan_policy="omit") == pytest.approx(2)


def test_a_time_reaches_the_function_whole():
    with pytest.raises(lw.LeafwiseError, match=r"(?s)'args\[0\]'.*Time.*t.min\(\)\).to_value"):
        slope(TIMES)
    assert slope((TIMES - TIMES.min()).to_value("s"), 86400 * (X - 1)) == pytest.approx(1)
    result = lw.fit(lambda m, t: m + X - t.mjd, 0.0, args=(TIMES,))
    assert result.model == pytest.approx(60000)


@pytest.mark.parametrize("wide", [True, False])
def test_a_quantity_that_the_function_hands_to_jax_is_refused(wide):
    y = 2 * X.astype("f4")
    x, scale, length = y / 2 * u.km, 2 * u.km, y / 2 * PINT.km
    holder, table, masked = types.SimpleNamespace(x=x), QTable({"x": x}), Masked(y, GAP)
    cases = [
        ("'x'", lambda m: m * x - y),
        ("'x'", lambda m: x * m - y),
        ("'x'", lambda m: m * jnp.exp(x) - y),
        ("'x'", lambda m: m * jnp.asarray(x) - y),
        ("'x'", lambda m: m * jnp.stack([x, x]) - y),
        ("made from 'x'", lambda m: m * (x / 2) - y),
        ("'scale'", lambda m: m * scale - y),
        ("'default'", lambda m, default=x: m * default - y),
        ("'holder.x'", lambda m: m * holder.x - y),
        ("'table.x'", lambda m: m * table["x"] - y),
        ("'length'", lambda m: m * length - y),
        ("'masked'.*\n.*Pass it in args", lambda m: m - masked),
    ]
    with jax.enable_x64(wide):
        for name, residuals in cases:
            with pytest.raises(lw.LeafwiseError, match=name):
                lw.fit(residuals, 1.0)
    assert sys.getprofile() is None


@pytest.mark.parametrize("wide", [True, False])
def test_a_function_may_take_the_numbers_out_of_a_quantity_itself(wide):
    y = 2 * X.astype("f4")
    x, length = y / 2 * u.km, y / 2 * PINT.km
    with jax.enable_x64(wide):
        for residuals in (
            lambda m: m * x.value - y,
            lambda m: m * (x / u.km) - y,
            lambda m: m * jax.tree.map(lambda q: q.to_value("km"), [x])[0] - y,
            lambda m: m * unxt.Quantity(x.value, x.unit).ustrip("km") - y,
            lambda m: m * length.m_as("km") - y,
        ):
            assert lw.fit(residuals, 1.0).model == pytest.approx(2)
        with pytest.raises(ValueError, match="could not be broadcast"):
            lw.fit(lambda m: m * x.value - y[:3], 1.0)


@pytest.mark.parametrize("kind", [Table, QTable])
def test_only_the_columns_that_are_used_need_be_plain(kind):
    table = kind({"x": X * u.km, "y": 2 * X})
    with pytest.raises(lw.LeafwiseError, match=r"'args\[0\].x'.* in km"):
        lw.fit(lambda m, t: m * t["x"] - t["y"], 1.0, args=(table,))
    result = lw.fit(lambda m, t: m * t["x"].value - t["y"], 1.0, args=(table,))
    assert result.model == pytest.approx(2)


def test_the_numbers_of_a_quantity_are_not_narrowed_either():
    x = X / 3 * u.km
    with jax.enable_x64(False):
        result = lw.fit(lambda m: m - x.value, jnp.zeros(()))
    assert result.model == pytest.approx(x.value.mean(), abs=1e-9)


def test_a_table_keeps_its_masks():
    table = Table({"y": MaskedColumn(np.where(GAP, 99, 2 * X), mask=GAP)})
    result = lw.fit(
        lambda m, t: m * X - t["y"].filled(np.nan), 1.0, args=(table,), nan_policy="omit"
    )
    assert result.model == pytest.approx(2)


def test_limits_and_ties_are_converted_to_the_unit_of_their_leaf():
    start = {"a": unxt.Quantity(1.0, "s"), "b": unxt.Quantity(1.0, "s")}
    free = {"a": lw.Bounds(0 * u.s, 1.5 * u.min)}
    params = lw.Parameterization(start, free, tied={"b": lw.Tie("a", offset=1 * u.min)})
    result = lw.fit(lambda m: m["a"].ustrip("s") - 100 * X, start, params)
    assert (result.values["a"], result.values["b"]) == (90, 150)


def test_a_limit_with_a_unit_needs_a_leaf_with_one(monkeypatch):
    def bounded(upper):
        return lw.fit(lambda m: m["tau"] - 100 * X, {"tau": 1.0}, {"tau": lw.Bounds(0, upper)})

    with pytest.raises(ValueError, match=r"(?s)'tau' is in min.*plain numbers"):
        bounded(1.5 * u.min)
    with pytest.raises(TypeError, match=r"(?s)Bounds.*minute.*m_as"):
        bounded(1.5 * PINT.min)
    monkeypatch.delitem(sys.modules, "unxt")
    with pytest.raises(TypeError, match=r"(?s)Bounds.*1.5 min.*to_value"):
        bounded(1.5 * u.min)
    assert bounded((1.5 * u.min).to_value("s")).values["tau"] == 90
