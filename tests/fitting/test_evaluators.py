import jax.numpy as jnp
import numpy as np
import pytest
from curves import START, X, compilations, fit_peak, fit_peaks, noisy, peak_residuals, vector

import leafwise as lw
from leafwise.programs.native._compile import compile_kernel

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
    fit_peak(y)
    kernels = compile_kernel.cache_info().misses
    with compilations() as compiled:
        shorter = lw.fit(peak_residuals, START, args=(X[:57], y[:57]))
    assert (shorter.evaluator, shorter.dof, compiled) == ("native", 53, [])
    assert compile_kernel.cache_info().misses == kernels
