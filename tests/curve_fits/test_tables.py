"""The puromycin data are Treloar's (1974), and the expected values those of R's nls."""

import pickle

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import optimize

import leafwise as lw
from leafwise import shapes

CONC = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
TREATED = [76, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200]
UNTREATED = [67, 51, 84, 86, 98, 115, 131, 124, 144, 158, 160]
FRAME = pd.DataFrame(
    {
        "conc": [*CONC[:11], *CONC],
        "rate": UNTREATED + TREATED,
        "state": ["untreated"] * 11 + ["treated"] * 12,
    }
).sample(frac=1, random_state=0)


def enzyme(conc, vm=200.0, k=0.1):
    return vm * conc / (k + conc)


def fitted(data=FRAME, curve=enzyme, by="state", **options):
    return lw.fit_curve(curve, "conc", "rate", data=data, by=by, **options)


def ratio(m):
    return m.vm[0] / m.vm[1]


@pytest.fixture(scope="module")
def apart():
    return fitted()


@pytest.fixture(scope="module")
def shared():
    return fitted(shared="k")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "table",
    [
        pl.from_pandas(FRAME),
        pl.from_pandas(FRAME).with_columns(pl.col("state").cast(pl.Categorical)),
        pa.table(FRAME),
        FRAME.to_dict("list"),
        FRAME.convert_dtypes().set_axis([7] * 23),
        FRAME.set_index("state"),
        FRAME.astype({"state": pd.CategoricalDtype(["unused", "untreated", "treated"])}),
    ],
)
def test_any_table_gives_its_groups_in_sorted_order(table):
    frame = fitted(table).to_pandas()
    assert (frame.index.name, list(frame.index)) == ("state", ["treated", "untreated"])
    assert list(frame.loc["treated", ["vm", "vm error"]]) == pytest.approx([212.684, 6.947], 1e-4)
    assert list(frame["dof"]) == [10, 9]


def test_the_columns_that_are_read_choose_the_precision():
    narrow = FRAME.astype({"conc": "float32"}).assign(unread=1.0)
    with jax.enable_x64(False):
        wide = fitted(pl.from_pandas(FRAME), shared="k")
        assert wide.propagate(ratio, across=True)[1].dtype == np.float64
        assert fitted(narrow).values["k"].dtype == np.float32


def test_ordered_categories_keep_their_order():
    order = ["untreated", "treated"]
    enum = pl.from_pandas(FRAME).with_columns(pl.col("state").cast(pl.Enum(order)))
    for table in (FRAME.astype({"state": pd.CategoricalDtype(order, ordered=True)}), enum):
        assert list(fitted(table).to_pandas().index) == order


def test_rows_with_gaps_are_left_out_and_residuals_follow_the_table():
    frame = FRAME.convert_dtypes().reset_index(drop=True)
    first, second = np.flatnonzero(frame["state"] == "untreated")[:2]
    frame.loc[first, "state"], frame.loc[second, "rate"] = pd.NA, pd.NA
    with pytest.warns(lw.LeafwiseWarning, match="no 'state': 1 of the 23 rows"):
        result = fitted(frame)
    assert "Left out as missing: 1 of 22 points" in str(result)
    assert list(np.flatnonzero(np.isnan(result.residuals))) == [first, second]
    wanted = (FRAME["rate"] - enzyme(FRAME["conc"], 212.684, 0.064121))[FRAME["state"] == "treated"]
    np.testing.assert_allclose(result.residuals[FRAME["state"] == "treated"], wanted, atol=1e-3)
    np.testing.assert_allclose(result["treated"].residuals, wanted, atol=1e-3)


def test_several_columns_make_a_group_of_each_combination():
    frame = pd.concat([FRAME.assign(year=2025, rate=2 * FRAME["rate"]), FRAME.assign(year=2024)])
    result = fitted(frame, by=["state", "year"])
    assert result["treated", 2025].values["vm"] == pytest.approx(2 * 212.684, 1e-5)
    assert list(result["treated"].to_pandas().index) == [("treated", 2024), ("treated", 2025)]
    assert result.reshape(2, 2).to_xarray()["vm"].dims == ("state", "year")
    held = result.refit({"k": pd.Series({2025: 0.05, 2024: 0.07}).rename_axis("year")})
    np.testing.assert_array_equal(held.fixed["k"], [0.07, 0.05, 0.07, 0.05])


def test_an_integer_that_could_be_a_label_or_a_position_is_refused():
    result = fitted(FRAME.assign(state=FRAME["state"].map({"treated": 1, "untreated": 2})))
    with pytest.raises(IndexError, match=r"result\['1'\] for the label"):
        result[1]
    assert result["1"].values["vm"] == next(iter(result)).values["vm"] == result[0].values["vm"]


def test_a_series_belongs_to_the_groups_by_label():
    k = pd.Series({"untreated": 0.05, "other": 9.0, "treated": 0.07})
    sigma = pd.Series({"untreated": 3.0, "treated": 7.0})
    result = fitted(curve=shapes.Function(enzyme, vm=100.0, k=k), fixed="k", sigma=sigma)
    column = CONC / (0.07 + CONC)
    assert result["treated"].values["vm"] == pytest.approx(column @ TREATED / (column @ column))
    assert result["treated"].errors["vm"] == pytest.approx(7 / np.linalg.norm(column))
    decays = fitted(curve=shapes.Exponential(decay=-20 * k), fixed="decay").fixed["decay"]
    np.testing.assert_allclose(decays, [-1.4, -1.0])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"by": "stat"}, "no such column.\nThe nearest are 'state'"),
        ({"data": None}, "no table to find that column in"),
        ({"data": pl.from_pandas(FRAME).lazy()}, r"data.collect\(\)"),
        ({"data": FRAME.assign(state=None)}, "no groups"),
        ({"data": FRAME.assign(e=[1] * 20 + [0, 1, 1]), "sigma": "e"}, r"sigma\[20\] is 0"),
        ({"covariance": np.eye(23)}, "each group has points of its own"),
        ({"curve": shapes.Exponential(pd.Series({"treated": 1.0}))}, "no values for state 'untr"),
        ({"curve": shapes.Exponential(FRAME["rate"])}, "not indexed by 'state'"),
    ],
)
def test_mistakes_are_named(options, said):
    with pytest.raises(lw.LeafwiseError, match=said):
        fitted(**options)


def test_groups_are_reported_and_drawn_by_name(shared, tmp_path):
    lw.save(tmp_path / "fit", shared)
    for result in (shared, lw.load(tmp_path / "fit", like=shared.model)):
        report = " ".join(str(result).split())
        assert "k 0.0580 ± 0.0059 vm treated 208.6 ± 5.8 vm untreated 166.6 ± 5.8" in report
        assert "Left out" not in report
        assert result.residuals.shape == (23,)
    with pytest.raises(IndexError, match="nearest are 'treated'"):
        shared["treatd"]
    top, below = shared.plot().figure.axes
    assert [text.get_text() for text in top.get_legend().get_texts()] == ["treated", "untreated"]
    assert (below.get_xlabel(), top.get_ylabel()) == ("conc", "rate")
    x, y = next(line for line in top.lines if len(line.get_xdata()) > 100).get_data()
    np.testing.assert_allclose(y, enzyme(x, 208.630, 0.057972), rtol=1e-4)


def test_a_selection_of_no_groups_prints(apart):
    assert "0 of 0 fits" in str(apart[~apart.success])


def test_labels_stay_text():
    names = {"treated": "<b>$\\frac{$", "untreated": "_[red]\x1b[2J"}
    frame = FRAME.assign(value=FRAME["state"].map(names))
    result = pickle.loads(pickle.dumps(fitted(frame, by="value")))
    assert "<b>" not in result._repr_html_()
    assert "_[red]\\x1b[2J" in str(result)
    for ax in (result.plot_map("vm"), result.plot()):
        ax.figure.canvas.draw()
    assert ax.get_legend().get_texts()[1].get_text() == "_[red]\\x1b[2J"


@pytest.mark.slow
def test_a_ratio_across_rows_is_that_of_one_joint_fit(shared):
    def residuals(m, conc, rate, is_treated):
        return rate - enzyme(conc, m["vm"] * jnp.where(is_treated, m["ratio"], 1), m["k"])

    args = FRAME["conc"], FRAME["rate"], (FRAME["state"] == "treated").to_numpy()
    joint = lw.fit(residuals, {"vm": 200.0, "ratio": 1.0, "k": 0.1}, args=args)
    wanted = joint.values["ratio"].item(), joint.errors["ratio"].item()
    assert shared.propagate(ratio, across=True) == pytest.approx(wanted, rel=1e-5)
    lower, upper = shared.profile(lambda m: [ratio(m), m.vm[0]], 0.95, across=True)
    assert (lower[0], upper[0]) == pytest.approx(joint.profile("ratio", 0.95), rel=1e-5)
    assert (lower[1], upper[1]) == pytest.approx((196.394, 221.509), abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["poisson", "prior"])
def test_a_profile_across_rows_keeps_to_the_statistics_of_the_fit(noise):
    conc, rate, is_treated = FRAME["conc"], FRAME["rate"], FRAME["state"] == "treated"

    def cost(free, value):
        curve = enzyme(conc, 100 * free[0] * np.where(is_treated, value, 1), free[1] / 10)
        if noise == "poisson":
            return 2 * np.sum(curve - rate + rate * np.log(rate / curve))
        return np.sum((rate - curve) ** 2) / 100 + ((free[1] / 10 - 0.07) / 0.005) ** 2

    options = {"sigma": 10.0, "priors": {"k": lw.Normal(0.07, 0.005)}}
    options = {"noise": "poisson"} if noise == "poisson" else options
    empty = pd.DataFrame({"conc": [1.0], "rate": [np.nan], "state": ["void"]})
    result = fitted(pd.concat([FRAME, empty]), shared="k", constraints={"vm": lw.Exp()}, **options)
    values = ratio(result.model).item(), *result.profile(ratio, across=True)
    best, *ends = (optimize.minimize(cost, [1.6, 0.6], (v,), "Nelder-Mead").fun for v in values)
    assert np.subtract(ends, best) == pytest.approx([1, 1], abs=5e-3)


def test_independent_fits_propagate_across_but_have_no_joint_profile(apart):
    value = 212.684 / 160.280
    wanted = value, value * np.hypot(6.947 / 212.684, 6.480 / 160.280)
    assert apart.propagate(ratio, across=True) == pytest.approx(wanted, rel=1e-4)
    with pytest.raises(ValueError, match="Use propagate"):
        apart.profile(ratio, across=True)
