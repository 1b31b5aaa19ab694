"""Integer data give the result of the same data as floats, or are refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw

K = np.arange(12)
MILLISECONDS = 1_700_000_000_000 + 30 * 86_400_000 * K
NANOSECONDS = 1_700_000_000_000_000_001 + 1001 * K


def mean_of(formula, *args, **options):
    """The mean of `formula(*args)`, found by fitting a constant to it."""
    start = 0.0 if jax.enable_x64.value else np.float32(0)
    return lw.fit(lambda p, *data: p - formula(*data), start, args=args, **options).values[""]


def test_a_parabola_in_timestamps_fits():
    y = 3 + 0.5 * K + 0.2 * K**2 + np.random.default_rng(0).normal(0, 0.1, 12)
    result = lw.fit(
        lambda p, t: p[0] + p[1] * t + p[2] * t**2 - y, (1.0, 1.0, 1.0), args=(MILLISECONDS,)
    )
    assert result.cost == pytest.approx(np.polyfit(K, y, 2, full=True)[1][0], rel=1e-4)


@pytest.mark.parametrize("wide", [True, False])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("shape", [(), (2,), (3, 2)])
def test_unsigned_differences_can_be_negative(wide, dtype, shape):
    a, b = np.full(shape, 3, dtype), np.full(shape, 200, dtype)
    with jax.enable_x64(wide):
        assert mean_of(lambda a, b: a - b, a, b, errors=False) == pytest.approx(-197)


FORMULAS = {
    "product": lambda t: t * t,
    "cube": lambda t: (t - t[0]) ** 3,
    "powers": lambda t: t[:, None] ** jnp.arange(3),
    "sum": lambda t: jnp.cumsum(t * 1_000_000),
    "dot": lambda t: t * 0 + t @ t,
    "jit": jax.jit(jnp.square),
    "compared": lambda t: jnp.where(t * t > 1e20, 2.0, 1.0),
    "gathered": lambda t: t[jnp.argsort(t)] ** 2,
    "cond": lambda t: jax.lax.cond(t[0] > 0, lambda: t * t, lambda: t),
    "scan": lambda t: jax.lax.scan(lambda last, now: (now, (now - last) ** 3), t[0], t)[1],
    "total": lambda t: jax.lax.scan(lambda s, x: (s + x * 10**6, s), t[0] * 0, t)[1],
}


@pytest.mark.slow
@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_arithmetic_on_timestamps_is_that_of_floats(formula):
    expected = np.mean(formula(jnp.asarray(MILLISECONDS, float)))
    assert mean_of(formula, MILLISECONDS) == pytest.approx(expected)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(("wide", "top"), [(True, 2**40), (False, 2**20)])
def test_no_row_of_a_batch_wraps(place, wide, top):
    rows = np.stack([K, K + top])
    expected = np.mean(rows.astype(float) ** 2, axis=1)
    with jax.enable_x64(wide):
        batch = mean_of(jnp.square, place(rows), in_axes=(None, 0))
        single = mean_of(jnp.square, place(rows[1]))
    np.testing.assert_allclose([*batch, single], expected[[0, 1, 1]], rtol=1e-4)


def test_an_integer_leaf_of_the_model_neither_wraps_nor_changes():
    start = {"p": 0.0, "counts": np.array([[3, 200], [5, 100]], "uint8")}
    batch = lw.fit(lambda m: m["p"] - m["counts"] ** 2, start, in_axes=({"p": None, "counts": 0},))
    np.testing.assert_allclose(batch.values["p"], [20004.5, 5012.5])
    assert batch.names == ("p",)
    assert batch.fixed["counts"].dtype == np.uint8
    assert batch[1].profile("p")[0] < 5012.5


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", "int64", "uint64"])
def test_integers_still_index_beside_data_that_are_cast(dtype):
    index = np.array([3, 0, 7], dtype)
    found = mean_of(lambda t, i: t[i] ** 2 * (i - 5), MILLISECONDS, index)
    assert found == pytest.approx(np.mean(MILLISECONDS[index] ** 2.0 * [-2, -5, 2]))


@pytest.mark.slow
def test_keys_hashes_and_small_powers_are_left_alone():
    key, small = jax.random.PRNGKey(7), jnp.arange(5)
    for formula, data in [
        (lambda key: jax.random.randint(key, (9,), 0, 100), key),
        (lambda t: ((t * t) ^ (t >> 7)) & 255, jnp.asarray(MILLISECONDS)),
        (lambda i: jnp.vander(small, 3)[i] + small[:, None] ** jnp.arange(3), small),
        (lambda t: small[(t // 86_400_000) % 5] ** 3, jnp.asarray(MILLISECONDS)),
    ]:
        assert mean_of(formula, data) == pytest.approx(np.mean(formula(data)))


@pytest.mark.parametrize(
    ("wide", "times"), [(True, NANOSECONDS), (False, 1_700_000_001 + 10_001 * K)]
)
def test_integers_too_long_for_a_float_stay_exact_or_are_refused(wide, times):
    elapsed = (times - times.min()).astype(float if wide else "f4")
    with jax.enable_x64(wide):
        assert mean_of(lambda t: t - t[0], times) == pytest.approx(elapsed.mean())
        with pytest.raises(ValueError, match=r"(?s)'args\[0\]'.*wrap.*t - t.min") as refusal:
            mean_of(jnp.square, times)
        assert f".astype({'float' if wide else 'np.float32'})" in str(refusal.value)
        assert mean_of(jnp.square, elapsed) == pytest.approx(np.mean(elapsed**2), rel=1e-5)


def test_integers_beyond_32_bits_make_a_fit_float64():
    with jax.enable_x64(False):
        given = lw.fit(lambda p, t: p - t, jnp.zeros(()), args=(MILLISECONDS,))
        closed_over = lw.fit(lambda p: p - MILLISECONDS, jnp.zeros(()))
    np.testing.assert_allclose([given.model, closed_over.model], MILLISECONDS.mean(), rtol=1e-9)


def test_an_index_that_also_wraps_is_refused():
    table, index = jnp.ones(100), np.array([1, 99])
    with pytest.raises(ValueError, match=r"(?s)'args\[0\]'.*wrap.*astype\(float\) in the"):
        mean_of(lambda i: table[i] * i**10, index)
    found = mean_of(lambda i: table[i] * i.astype(float) ** 10, index)
    assert found == pytest.approx(99.0**10 / 2)


def test_a_closed_over_jax_array_that_wraps_is_named():
    times = jnp.asarray(MILLISECONDS)
    with pytest.raises(ValueError, match=r"(?s)'times'.*wrap.*in args"):
        lw.fit(lambda p: p - times**2, 0.0)
    assert mean_of(jnp.square, times) == pytest.approx(np.mean(MILLISECONDS**2.0))


def test_a_log_density_does_not_wrap():
    density = lw.Parameterization(1.0).log_density(
        lambda p, t, i: p * jnp.sum(t[i] ** 2), 1.0, (MILLISECONDS, K)
    )
    assert density(jnp.ones(1)) == pytest.approx(np.sum(MILLISECONDS**2.0))


@pytest.mark.parametrize(
    ("dtype", "formula"), [("int64", lambda y: y * 1.0), ("uint32", lambda y: y * y)]
)
def test_a_memory_map_of_integers_is_not_scanned(tmp_path, dtype, formula):
    class Watched(np.memmap):
        def min(self):
            raise AssertionError("the whole file was read")

    rows = 4_000_000_000 - np.arange(24).reshape(2, 12)
    rows.astype(dtype).tofile(tmp_path / "cube")
    cube = Watched(tmp_path / "cube", dtype, "r", shape=rows.shape)
    found = mean_of(formula, cube, in_axes=(None, 0))
    np.testing.assert_allclose(found, formula(rows.astype(float)).mean(axis=1))


def test_counts_go_into_xlogy_as_floats_and_indices_stay_integers():
    def nll(means, counts, groups):
        return jnp.sum(means[groups] - jax.scipy.special.xlogy(counts[order], means[groups]))

    order, groups = np.arange(4), np.array([0, 0, 1, 1])
    found = lw.minimize(nll, np.ones(2), {"": lw.Bounds(0)}, args=(np.array([3, 0, 5, 4]), groups))
    np.testing.assert_allclose(found.model, [1.5, 4.5], rtol=1e-6)
