import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from curves import START, Peak, X, compilations, fit_peak, noisy, peak_residuals, scipy_fit, vector

import leafwise as lw

Y = noisy()
COUNTS = np.round(Y * 40)


@pytest.mark.parametrize(
    "held",
    [
        COUNTS.tolist(),
        [int(n) for n in COUNTS],
        pd.Series(COUNTS, index=np.arange(64)[::-1]),
        pd.Series(COUNTS).astype("Int64"),
        np.ma.masked_array(COUNTS),
        COUNTS.astype(">f8"),
        COUNTS.astype(">i2"),
        COUNTS.astype(np.uint8),
        np.repeat(COUNTS, 2)[::2],
        jnp.asarray(COUNTS),
    ],
    ids=lambda held: f"{type(held).__name__}-{getattr(held, 'dtype', '')}",
)
def test_data_as_users_hold_it_give_the_clean_result(held):
    def residuals(p, y):
        return p - jnp.sqrt(y * y + 1) + -y

    assert lw.fit(residuals, 0.0, args=(held,)).model == pytest.approx(
        np.mean(np.sqrt(COUNTS**2 + 1) + COUNTS), rel=1e-13
    )


GAP = np.arange(64) % 7 == 3


@pytest.mark.parametrize(
    "held",
    [
        np.where(GAP, np.nan, COUNTS),
        np.ma.masked_array(COUNTS, GAP),
        np.ma.masked_array(COUNTS.astype(int), GAP),
        pd.Series(COUNTS).astype("Int64").mask(GAP),
    ],
    ids=["nan", "masked", "masked ints", "nullable"],
)
def test_missing_data_are_refused_or_omitted(held):
    start = Peak(100.0, 0.3, 1.2, 20.0)
    with pytest.raises(ValueError, match=r"(?s)'residuals\[3\]' is nan.*'args\[1\]'.*omit"):
        fit_peak(held, start=start)
    result = fit_peak(held, start=start, nan_policy="omit")
    clean = lw.fit(peak_residuals, start, args=(X[~GAP], COUNTS[~GAP]))
    assert result.dof == clean.dof
    np.testing.assert_allclose(vector(result.errors), vector(clean.errors), rtol=1e-7)


def test_a_gap_in_x_can_be_omitted_too():
    result = lw.fit(peak_residuals, START, args=(np.where(GAP, np.nan, X), Y), nan_policy="omit")
    assert result.cost == pytest.approx(lw.fit(peak_residuals, START, args=(X[~GAP], Y[~GAP])).cost)


def test_other_arguments_are_static_or_trees():
    def residuals(p, data, degree, name, transform, weigh):
        return transform(p) * data["x"] ** degree - data[name][0] * (2 if weigh else 1)

    args = {"x": [1, 2], "y": (np.array([1.0, 4.0]),)}, 2, "y", jnp.exp, True
    assert lw.fit(residuals, 0.0, args=args).model == pytest.approx(np.log(2))


def test_a_table_of_columns_can_be_passed_whole():
    table = np.rec.fromarrays([X, Y], names="x,y")
    for held in (table, pd.DataFrame(table)):
        result = lw.fit(
            lambda m, t: peak_residuals(m, np.asarray(t["x"]), np.asarray(t["y"])),
            START,
            args=(held,),
        )
        assert result.cost == pytest.approx(fit_peak(Y).cost)


def test_reassigned_and_mutated_closures_are_fitted_afresh():
    y, shift = np.array([1.0, 3.0]), 0.0

    def residuals(p):
        return p - y - shift

    assert lw.fit(residuals, 0.0).model == pytest.approx(2)
    y = np.array([5.0, 7.0])
    with compilations() as seen:
        assert lw.fit(residuals, 0.0).values[""] == pytest.approx(6)
        y += 1
        assert lw.fit(residuals, 0.0).values[""] == pytest.approx(7)
    assert not seen
    shift = 10.0
    assert lw.fit(residuals, 0.0).model == pytest.approx(17)


def test_an_array_that_jax_converts_is_also_read_afresh():
    counts = np.array([1, 3])
    with jax.enable_x64(False):
        results = [lw.fit(lambda p: p - counts, 0.0)]
        counts += 1
        results.append(lw.fit(lambda p: p - counts, 0.0))
    assert [result.model for result in results] == pytest.approx([2, 3])


def test_a_changed_derivative_rule_is_noticed():
    def error(slope):
        same = jax.custom_jvp(lambda p: p)
        same.defjvp(lambda p, dp: (p[0], slope * dp[0]))
        return lw.fit(lambda p: same(p) - np.array([1.0]), 1.0, scale_errors=False).errors[""]

    assert [error(1.0), error(2.0), error(1.0)] == [1, 0.5, 1]


def test_new_data_and_an_equal_selection_compile_nothing():
    def run(seed):
        free = {"**": None, "width": lw.Softplus(), "height": lw.Bounds(0, 10.0 + seed)}
        p = lw.Parameterization(START, free, fixed="floor", tied={"centre": lambda m: m.width / 2})
        start = lw.replace(START, {"floor": 0.4 + seed / 100})

        def residuals(m, y, sigma):
            return jax.nn.relu(peak_residuals(m, X, y) + 9) / sigma - 9 / sigma

        return lw.fit(residuals, start, p, args=(noisy(seed=seed), 1.0 + seed), max_steps=99 + seed)

    with compilations() as first:
        before = run(0)
    with compilations() as second:
        assert run(1).cost != before.cost
    assert first
    assert not second


def test_work_on_fixed_leaves_runs_once():
    calls = []

    def decompose(matrix):
        calls.append(1)
        return np.linalg.eigvalsh(matrix)

    @lw.model
    class Decay:
        coupling: jax.Array
        time: float

        @lw.derived
        def rates(self):
            return jax.pure_callback(decompose, jax.ShapeDtypeStruct((2,), float), self.coupling)

    y = np.exp(-np.array([1, 3]) * 0.7)
    result = lw.fit(
        lambda m: jnp.exp(-m.rates * m.time) - y, Decay(np.array([[2.0, 1], [1, 2]]), 0.1), "time"
    )
    assert result.model.time == pytest.approx(0.7)
    assert result.steps > 3
    assert len(calls) == 1


def test_a_function_with_only_a_reverse_derivative_fits():
    @jax.custom_vjp
    def decay(rate):
        return jnp.exp(-rate * X)

    decay.defvjp(lambda rate: (decay(rate), rate), lambda rate, g: (-g @ (X * jnp.exp(-rate * X)),))
    values, errors, _ = scipy_fit(lambda p: jnp.exp(-p[0] * X) - Y, [0.1])
    result = lw.fit(lambda rate: decay(rate) - Y, 0.1)
    np.testing.assert_allclose(
        [result.values[""], result.errors[""]], [values[0], errors[0]], rtol=1e-6
    )


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: lw.fit(peak_residuals, START, args=([], [])), "no residuals"),
        (lambda: lw.fit(lambda m: None, START), "no residuals"),
        (lambda: lw.fit(lambda m: (m.width, "x"), START), r"str as 'residuals\[1\]'"),
        (lambda: fit_peak(Y, []), "no free parameter"),
        (lambda: fit_peak(Y, start=Peak(1, 0, 1, 0)), "'height' is int"),
        (lambda: fit_peak(Y * np.nan, nan_policy="omit"), "Every residual is NaN"),
        (
            lambda: fit_peak(np.where(GAP, np.inf, Y), nan_policy="omit"),
            r"'residuals\[3\]' is -inf",
        ),
        (lambda: fit_peak(Y, {"width": lw.Bounds(2)}), "'width' starts at 1.2"),
        (lambda: fit_peak(pd.Series(Y).astype(str)), r"'args\[1\]' is not .* it holds text"),
        (lambda: fit_peak(Y, loss="l1"), "soft_l1"),
        (lambda: fit_peak(Y, loss_scale=0), "loss_scale is 0"),
        (lambda: fit_peak(Y, nan_policy="drop"), "'omit'"),
        (lambda: fit_peak(Y, max_steps=-1), "max_steps"),
        (lambda: fit_peak(Y, tolerance=np.nan), "tolerance"),
        (lambda: fit_peak(Y, mesh=4), "Mesh"),
        (lambda: lw.fit(peak_residuals, START, args=X), "with the comma"),
        (lambda: lw.fit(START, peak_residuals), "function first"),
        (lambda: lw.fit(lambda m: jnp.sqrt(m["a"]) - Y, {"a": 0.0}), "respect to 'a'"),
        (lambda: lw.fit(lambda p: p, np.zeros(10**5)), "100,000 free coordinates"),
        (lambda: jax.jit(lambda y: fit_peak(y).cost)(Y), "cannot run under jit"),
        (lambda: jax.jit(lambda y: lw.fit(lambda p: p - y, 0.0).cost)(Y), "cannot run under jit"),
        (lambda: lw.fit(lambda p: jax.pure_callback(np.exp, p, p), 0.0), "cannot differentiate"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, expected):
    with pytest.raises(lw.LeafwiseError, match=expected):
        call()


def test_float64_is_kept_in_frames_objects_slices_and_helpers():
    table = np.array([[2459000.125, 1], [2459000.2, np.nan]])
    frame, holder = pd.DataFrame({"t": table[:, 0]}), types.SimpleNamespace(t=table[:, 0].copy())

    def helper():
        return table[:, 0]

    cases = [
        (lambda p, d: p - d.t.values, (frame,)),
        (lambda p: p - holder.t, ()),
        (lambda p: p - helper(), ()),
    ]
    with jax.enable_x64(False):
        for function, args in cases:
            result = lw.fit(function, jnp.zeros(()), args=args)
            assert result.model == pytest.approx(2459000.1625, rel=1e-12)
        frame["narrow"] = frame.t.astype("f4")
        assert lw.fit(lambda p: p - frame.narrow.to_numpy(), 0.0).model.dtype == np.float32


def test_a_closed_over_masked_array_is_sent_to_args():
    masked = np.ma.masked_greater(Y, 2)
    with pytest.raises(lw.LeafwiseError, match="'masked'.*\n.*in args"):
        lw.fit(lambda p: p - masked, 0.0)


def test_a_result_does_not_change_with_what_it_was_made_from():
    gain, ratio = np.array([2.0]), 3.0
    start = {"a": 1.0, "b": 1.0, "gain": gain}
    free = lw.Parameterization(start, ["a"], tied={"b": lambda m: ratio * m["a"]})
    result = lw.fit(lambda m: m["gain"] * m["b"] - Y, start, free)
    gain[0] = 7
    assert result.model["gain"] == 2
    assert result.propagate(lambda m: m["gain"] * m["b"])[0] == pytest.approx(Y.mean())
    ratio = 4.0
    with pytest.raises(ValueError, match="sets 'b' has changed"):
        result.propagate(lambda m: m["b"])


def test_a_check_that_fails_on_padding_is_explained():
    def check(t):
        assert not np.isnan(t).any()
        return t

    def residuals(rate, t, y):
        return rate * jax.pure_callback(check, t, t, vmap_method="sequential") - y

    def mended(rate, t, y):
        return residuals(rate, jnp.where(jnp.isnan(t), jnp.nanmax(t), t), y)

    t = lw.ragged([[1.0, 2, 3], [1.0, 2]])
    options = {"args": (t, 2 * t), "in_axes": (None, 0, 0)}
    with pytest.raises(lw.LeafwiseError, match=r"(?s)padding of 'args\[0\]'.*jnp.nanmax"):
        lw.fit(residuals, 1.0, **options)
    np.testing.assert_allclose(lw.fit(mended, 1.0, **options).model, 2)
