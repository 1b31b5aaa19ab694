"""Dividing a row's trace, against the derivatives of the whole of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from leafwise.programs import divided, hoist_constants

GAINS, RATE, FLUX = np.linspace(1, 2, 12), 0.3, 1.7
WHICH, T = np.array([4, -1, 4]), np.array([0.0, 1, 2])

READS = {
    "indexed": (lambda g, which: g[which], 4),
    "after a function": (lambda g, which: jnp.log(g + g.sum())[which], 4),
    "inside a jit": (jax.jit(lambda g, which: jnp.take(g, which)), 4),
    "out of bounds": (lambda g, which: g.at[4 * which].get(mode="fill", fill_value=2.0), 4),
    "by one index": (lambda g, which: g.reshape(4, 3)[which[1]], 4),
    "twice": (lambda g, which: g[which] - g[which - 1] ** 2, 7),
    "and whole": (lambda g, which: g[which] / g.mean(), 13),
    "by its own values": (lambda g, which: g[which + jnp.argmin(g)], 13),
    "at fixed places": (lambda g, which: jnp.sin(g[:3]) * which, 13),
}


def run(trace, first, *data):
    return jax.core.eval_jaxpr(trace.jaxpr, [], first, *trace.constants, *data)[0]


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("case", READS)
def test_slots_carry_the_whole_jacobian(case, order):
    read, slots = READS[case]

    def whole(entries, which, t):
        gains, flux, rate = jax.lax.split(entries, [12, 1, 1])
        return flux * read(gains, which) * jnp.exp(-rate * t[:, None] * jnp.arange(20)).sum(axis=1)

    entries, is_shared = np.r_[GAINS, FLUX, RATE], np.arange(14) != 12
    closed = jax.make_jaxpr(whole)(entries, WHICH, T)
    parts = divided(hoist_constants(closed), is_shared, [True, False], order)
    shared, data = entries[is_shared], (entries[is_shared], WHICH, T)
    places = run(parts.places, np.zeros(1 + slots), *data)
    assert (len(places), parts.saving > 0) == (slots, order == 1)

    def local(entries):
        picked = run(parts.table, entries[is_shared], T)[places]
        return run(parts.linearised, jnp.append(entries[12], picked), *data)

    expected = whole(entries, WHICH, T)
    np.testing.assert_allclose(run(parts.own, np.array([FLUX]), shared, WHICH, T), expected)
    np.testing.assert_allclose(local(entries), expected)
    derivative = jax.jacfwd if order == 1 else jax.hessian
    found, wanted = (jax.jit(derivative(f))(entries) for f in (local, lambda x: whole(x, WHICH, T)))
    np.testing.assert_allclose(found, wanted, atol=1e-12)
