"""A fit can be interrupted, and waits for nothing that it does not need."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curves import fit_peak, fit_peaks, noisy

import leafwise as lw
from leafwise.fitting.evaluators import CostFunction
from leafwise.programs import Cache
from leafwise.programs.native import _iteration


@pytest.mark.parametrize("rows", [None, 30_000])
def test_ctrl_c_is_heard_between_slices_of_the_work(rows, monkeypatch):
    calls, check = [], CostFunction.check_cancelled

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return check(*args)

    monkeypatch.setattr(_iteration, "SLICE_SECONDS", 1e-12)
    monkeypatch.setattr(CostFunction, "check_cancelled", interrupted)
    with pytest.raises(KeyboardInterrupt):
        (fit_peaks if rows else fit_peak)(noisy(rows))
    assert len(calls) < (rows / 2 if rows else 4)
    assert not [thread for thread in threading.enumerate() if "leafwise" in thread.name]


def test_only_the_users_of_a_program_wait_while_it_compiles():
    cache, began, may_end = Cache(4), threading.Event(), threading.Event()
    slow = threading.Thread(target=cache.get, args=(1, lambda: began.set() or may_end.wait(60)))
    slow.start()
    began.wait()
    assert cache.get(2, slow.is_alive)
    may_end.set()
    assert cache.get(1, lambda: "compiled twice") is True


def test_a_first_order_method_stops_sooner_for_a_looser_tolerance():
    centre, weights = np.random.default_rng(0).normal(size=300), np.logspace(0, 4, 300)

    def cost(m):
        return jnp.sum(weights * jnp.cosh(m - centre)) + jnp.sum(jnp.diff(m - centre) ** 2) * 100

    loose, tight = (lw.minimize(cost, np.zeros(300), errors=False, tolerance=t) for t in (1, 1e-6))
    assert loose.steps < tight.steps


def test_a_mesh_that_is_in_force_changes_nothing():
    ys = noisy(2000)
    expected = fit_peaks(ys).cost
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        np.testing.assert_allclose(fit_peaks(ys).cost, expected)
        assert fit_peak(ys[0]).cost == pytest.approx(expected[0])
