"""A saved result answers everything that needs neither the function nor the data."""

import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import unxt
from curves import START, fit_peak, fit_peaks, noisy

import leafwise as lw

FIXTURES = Path(__file__).parent / "fixtures"
TIED = lw.Parameterization(
    START, {"**": None, "width": lw.Exp()}, fixed="centre", tied={"floor": lambda m: m.height / 6}
)


def with_units():
    y = unxt.Quantity(np.array([1.0, 1.2, 0.8]), "km")
    return lw.fit(lambda m: (m["width"] - y).ustrip("m"), {"width": unxt.Quantity(1.0, "m")})


def own_rows():
    axes = type(START)(None, 0, None, None), None, 0
    start = lw.replace(START, {"centre": np.array([0.4, 0.5, 0.6])})
    return fit_peak(noisy(3), ["height", "width", "floor"], start, in_axes=axes)


RESULTS = {
    "single": lambda: fit_peak(noisy(), TIED, starts=2),
    "likelihood": lambda: lw.minimize(lambda m: jnp.cosh(m["width"] - 2), {"width": 1.0, "n": "a"}),
    "units": with_units,
    "priors": lambda: fit_peak(noisy(), priors={"width": lw.Normal(1.0, 1e-3)}),
    "no errors": lambda: fit_peak(noisy(), errors=False),
    "grid": lambda: fit_peaks(noisy(6), TIED, loss="huber").reshape(2, 3),
    "own rows": own_rows,
    "no rows": lambda: fit_peaks(noisy(3))[:0],
    "refit": lambda: fit_peaks(noisy(3)).refit({"floor": 0.5}),
    "shared": lambda: fit_peaks(noisy(3), shared="width"),
    "row of shared": lambda: fit_peaks(noisy(3), shared="width")[1],
}


def answers(result):
    fields = (
        "values errors fixed at_bound covariance names cost dof aic status steps evaluator history"
    )
    found = {name: getattr(result, name) for name in fields.split()}
    if result.errors is not None and np.size(result.cost):
        found["twice"] = result.propagate(lambda m: 2 * lw.get(m, "width"))
    return found | {"report": str(result)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_comes_back_whole(kind, tmp_path):
    result = RESULTS[kind]()
    lw.save(tmp_path / "result", {"fit": result})
    for loaded in (lw.load(tmp_path / "result")["fit"], pickle.loads(pickle.dumps(result))):
        assert not lw.diff(answers(loaded), answers(result))
        assert not lw.diff(lw.as_arrays(loaded.model), lw.as_arrays(result.model))
        pd.testing.assert_frame_equal(loaded.to_pandas(), result.to_pandas())
        if kind in ("grid", "own rows", "refit", "shared"):
            assert not lw.diff(answers(loaded[1]), answers(result[1]))


def test_what_needs_the_function_says_so(tmp_path):
    lw.save(tmp_path / "result", fit_peak(noisy()))
    loaded = lw.load(tmp_path / "result")
    for ask in (lambda: loaded.profile("width"), lambda: loaded.refit({"width": 1.0})):
        with pytest.raises(lw.LeafwiseError, match="Fit again"):
            ask()


def test_params_carry_a_saved_fit_on(tmp_path):
    free = {"**": None, "width": lw.Exp(), "height": lw.Bounds(0, 50)}
    params = lw.Parameterization(START, free, tied={"floor": lw.Tie("height", scale=1 / 6)})
    result = fit_peak(noisy(), params, priors={"width": lw.Normal(1.0, 1e-3)})
    assert result.params == params
    held = result.refit({"centre": 0.5})
    assert held.params == params.fix("centre")
    lw.save(tmp_path / "result", held)
    for loaded in (lw.load(tmp_path / "result"), pickle.loads(pickle.dumps(held))):
        again = fit_peak(noisy(), loaded.params, loaded.model, priors={"width": lw.Normal(1, 1e-3)})
        np.testing.assert_allclose(again.cost, held.cost)
        assert again.params.to_dict() == held.params.to_dict()


def test_params_that_hold_code_are_not_passed_off_as_none(tmp_path):
    result = fit_peak(noisy(), TIED)
    assert result.params == TIED
    lw.save(tmp_path / "result", result)
    for loaded in (
        lw.load(tmp_path / "result"),
        lw.load(FIXTURES / "results-1.safetensors")["single"],
    ):
        with pytest.raises(lw.LeafwiseError, match="Build the Parameterization again"):
            _ = loaded.params


@pytest.mark.slow
def test_the_params_of_a_curve_are_on_its_model_without_the_noise(tmp_path):
    x = np.arange(1.0, 21.0)
    y = (2 + x) * (1 + 0.05 * np.sin(x**3))
    curve, limits = {"line": lw.shapes.Polynomial(1)}, {"line": lw.Bounds(0, 9)}
    priors = {"noise.relative": lw.Normal(0.04, 1e-4)}
    result = lw.fit_curve(curve, x, y, noise="proportional", constraints=limits, priors=priors)
    assert result.values["noise.relative"] == pytest.approx(0.04, rel=1e-3)
    lw.save(tmp_path / "result", result)
    for each in (result, lw.load(tmp_path / "result")):
        assert each.params.to_dict() == lw.Parameterization(each.model, limits).to_dict()
        assert each.params.to_vector(each.model).shape == (2,)


def test_params_and_priors_follow_rename(tmp_path):
    model = {"a": 1.0, "b": 2.0}
    params = lw.Parameterization(model, {"a": lw.Bounds(0, 9)}, tied={"b": "a"})
    result = lw.fit(lambda m: m["b"] - YS[0], model, params, priors={"a": lw.Normal(5, 0.1)})
    lw.save(tmp_path / "result", result)
    loaded = lw.load(tmp_path / "result", rename={"a": "z"})
    wanted = lw.Parameterization(loaded.model, {"z": lw.Bounds(0, 9)}, tied={"b": "z"})
    assert loaded.params.to_dict() == wanted.to_dict()
    assert "'z' Normal(5, 0.1)" in " ".join(str(loaded).split())


def test_errors_follow_a_field_that_has_been_renamed(tmp_path):
    @lw.model(name="saved.Level")
    class Old:
        level: float

    y = np.array([1.0, 2.0, 3.0])
    lw.save(tmp_path / "result", lw.fit(lambda m: m.level - y, Old(0.0)))

    @lw.model(name="saved.Level", version=2)
    class New:
        mean: float

    lw.migration(New, from_version=1)(lambda fields: {"mean": fields["level"]})
    assert lw.load(tmp_path / "result").errors == {"mean": pytest.approx(3**-0.5)}
    assert lw.load(tmp_path / "result").params.names == ("mean",)


X = np.arange(5.0)
YS = np.array([[1.1, 2.9, 5.2, 6.8, 9.1], [0.1, 1.9, 4.2, 5.9, 8.0]])


def test_results_of_version_1_open():
    """The file holds lines fitted to `YS`: to its first row, to each, and with one slope."""
    saved = lw.load(FIXTURES / "results-1.safetensors")
    (slopes, levels), covariances = np.polyfit(X, YS.T, 1, cov=True)
    np.testing.assert_allclose(saved["single"].covariance, covariances[::-1, ::-1, 0])
    np.testing.assert_allclose(saved["batch"].values["level"], levels)
    np.testing.assert_allclose(saved["batch"][1].errors["slope"] ** 2, covariances[0, 0, 1])
    assert saved["shared"].model["slope"] == pytest.approx(slopes.mean())
    assert (saved["shared"].dof, saved["shared"][1].names) == (7, ("level", "slope"))
    assert saved["single"].propagate(lambda m: m["slope"] / 2)[0] == pytest.approx(slopes[0] / 2)


@pytest.mark.parametrize(
    "options", [{}, {"in_axes": (None, 0)}, {"in_axes": (None, 0), "shared": "a"}]
)
def test_diff_compares_results_by_their_contents(tmp_path, options):
    def fitted(y):
        start = {"a": 1.0, "b": 0.0}
        return lw.fit(
            lambda m, y: m["a"] * np.arange(4.0) + m["b"] - y, start, args=(y,), **options
        )

    y = np.array([[0.1, 1.0, 2.2, 2.9], [1.0, 2.1, 2.9, 4.2]])
    result = {"fit": fitted(y)}
    lw.save(tmp_path / "a", result)
    assert lw.diff(lw.load(tmp_path / "a"), result) == []
    assert "fit.model.a" in [d.path for d in lw.diff(result, {"fit": fitted(2 * y)})]


def test_results_of_version_2_open():
    """The same lines, with unit errors, a prior of 1.5 ± 0.1 on the slope, and `twice` tied."""
    saved = lw.load(FIXTURES / "results-2.safetensors")
    centred = X - X.mean()
    precision, pulls = centred @ centred, YS @ centred
    single, slope = saved["single"], (pulls[0] + 150) / (precision + 100)
    assert single.values["twice"] == pytest.approx(2 * slope)
    assert single.cost == pytest.approx(5 * np.var(YS[0] - slope * X))
    assert single.history["cost"][-1] == pytest.approx(single.cost + 100 * (slope - 1.5) ** 2)
    assert saved["batch"][1].errors["slope"] == pytest.approx((precision + 100) ** -0.5)
    assert saved["shared"].model["slope"] == pytest.approx(
        (pulls.sum() + 150) / (2 * precision + 100)
    )
    free, tied = {"level": None, "slope": lw.Bounds(0, 9)}, {"twice": lw.Tie("slope", scale=2.0)}
    for result in saved.values():
        assert (
            result.params.to_dict() == lw.Parameterization(single.model, free, tied=tied).to_dict()
        )
        assert "sets the error of 'slope'" in " ".join(str(result).split())
