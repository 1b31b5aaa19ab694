from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from curves import (
    START,
    TRUTH,
    X,
    compilations,
    curve,
    fit_peak,
    fit_peaks,
    noisy,
    peak_residuals,
    scipy_fit,
    vector,
)

import leafwise as lw
from leafwise.fitting.evaluators import _packed_step, forget_programs
from leafwise.programs import Cache
from leafwise.programs.native._compile import compile_kernel
from leafwise.programs.native._elementwise import ELEMENTWISE
from leafwise.solvers import SumOfSquares

OPTIONS = {
    "plain": {},
    "robust": {"loss": "cauchy", "loss_scale": 0.2},
    "omitted": {"nan_policy": "omit"},
    "constrained": {
        "params": lw.Parameterization(
            START, {"**": None, "width": lw.Exp()}, tied={"floor": "centre"}
        )
    },
}


@pytest.mark.parametrize("case", OPTIONS)
def test_native_code_is_used_and_agrees_with_xla(case, monkeypatch):
    ys = np.ma.masked_greater(noisy(5), 3.4) if case == "omitted" else noisy(5)
    fast = fit_peaks(ys, **OPTIONS[case])
    monkeypatch.setenv("LEAFWISE_NATIVE", "off")
    slow = fit_peaks(ys, **OPTIONS[case])
    assert (fast.evaluator, slow.evaluator) == ("native", "XLA, because LEAFWISE_NATIVE is off")
    np.testing.assert_allclose(vector(fast.values), vector(slow.values), rtol=1e-8)
    np.testing.assert_allclose(vector(fast.errors), vector(slow.errors), rtol=1e-8)


def test_what_native_code_cannot_do_is_named_and_done_by_xla():
    y = noisy()
    result = lw.fit(lambda m: jnp.sort(peak_residuals(m, X, y)), START)
    assert result.evaluator.startswith("XLA, because")
    assert "sort" in result.evaluator
    assert result.cost == pytest.approx(fit_peak(y).cost)


def test_another_length_compiles_nothing():
    y = noisy()
    forget_programs()  # one that an earlier test left may have outlived its place among the kernels
    fit_peak(y)
    kernels = compile_kernel.cache_info().misses
    with compilations() as compiled:
        shorter = lw.fit(peak_residuals, START, args=(X[:57], y[:57]))
    assert (shorter.evaluator, shorter.dof, compiled) == ("native", 53, [])
    assert compile_kernel.cache_info().misses == kernels


@pytest.fixture
def rules():
    """The native compiler's rules, to be spoilt. No model is kept compiled, before or after."""
    fit_peak(noisy())  # The solvers are compiled while the rules are sound.
    fit_peaks(noisy(5))
    forget_programs()
    with mock.patch.dict(ELEMENTWISE):
        yield ELEMENTWISE
    forget_programs()


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (lambda value, x: ELEMENTWISE["expm1"](value, x), "disagreed with a second evaluation"),
        (lambda value, x: {}["new"], "failed with KeyError: 'new'"),
    ],
)
def test_a_fault_in_native_code_is_reported_and_xla_gives_the_answer(rules, rule, reason):
    rules["exp"], y = rule, noisy()
    expected = scipy_fit(lambda p: curve(p) - y, TRUTH)[0]
    with ThreadPoolExecutor(2) as pool:
        results = [*pool.map(fit_peak, [y, y]), fit_peaks(np.stack([y, y]))]
    for result in results:
        assert result.evaluator == f"XLA, because native code {reason}"
        np.testing.assert_allclose(vector(result.values) / expected, 1, rtol=1e-6)


def test_a_fault_in_the_code_for_ties_is_reported_too(rules):
    rules["tanh"] = rules["sin"]
    start, tied = {"slope": 1.0, "shown": 0.0}, {"shown": lambda m: jnp.tanh(m["slope"])}
    params = lw.Parameterization(start, "slope", tied=tied)
    result = lw.fit(lambda m: (m["slope"] - 2) * X + 0.01, start, params)
    assert result.model["shown"] == pytest.approx(np.tanh(2))
    assert "disagreed" in result.evaluator


@pytest.mark.slow
def test_a_faulty_solver_is_reported_and_not_kept(rules, monkeypatch, tmp_path):
    monkeypatch.setattr(_packed_step, "_native", Cache(1))
    monkeypatch.setenv("LEAFWISE_CACHE", str(tmp_path / "cache"))
    _packed_step.xla_step(SumOfSquares(), _packed_step.layout_for(4), 1)
    kept, y = set(tmp_path.glob("cache/*")), noisy()
    rules["sqrt"] = rules["abs"]
    for result in (fit_peak(y), fit_peak(y)):
        assert result.evaluator.startswith("native; the solver ran through XLA, because native")
        expected = scipy_fit(lambda p: curve(p) - y, TRUTH)[0]
        np.testing.assert_allclose(vector(result.values), expected, rtol=1e-6)
    assert set(tmp_path.glob("cache/*")) == kept


@pytest.mark.parametrize("free", [["size", "beta"], ["size", "beta", "critical"]])
def test_a_power_law_may_have_a_point_at_its_critical_temperature(free):
    def residuals(m, t, y):
        reduced = 1 - t / m["critical"]
        return m["size"] * reduced ** m["beta"] - y

    t, start = np.linspace(1, 49, 49), {"size": 1.5, "beta": 1.6, "critical": 49.0}
    truth = {"size": 2.0, "beta": 1.3, "critical": 52.0 if "critical" in free else 49.0}
    y = residuals(truth, t, np.random.default_rng(0).normal(0, 1e-6, t.size))
    result = lw.fit(residuals, start, lw.Parameterization(start, free), args=(t, y))
    assert (result.success, result.evaluator) == (True, "native")
    assert result.model == pytest.approx(truth, rel=1e-4)
