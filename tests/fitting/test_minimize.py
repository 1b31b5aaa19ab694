import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from curves import X

import leafwise as lw


def poisson(beta, design, counts):
    return jnp.sum(jnp.exp(design @ beta) - counts * (design @ beta))


def logistic(beta, design, outcomes):
    return jnp.sum(jax.nn.softplus(design @ beta) - outcomes * (design @ beta))


@pytest.mark.parametrize(
    ("objective", "reference", "dataset"),
    [
        (poisson, sm.Poisson, "randhie"),
        (poisson, sm.Poisson, "cpunish"),
        (logistic, sm.Logit, "spector"),
    ],
)
def test_regressions_match_statsmodels(objective, reference, dataset):
    data = getattr(sm.datasets, dataset).load_pandas()
    design = sm.add_constant(data.exog).to_numpy(float)
    expected = reference(data.endog, design).fit(disp=0, tol=1e-14, maxiter=200)
    result = lw.minimize(objective, np.zeros(design.shape[1]), args=(design, data.endog))
    assert (result.success, result.dof) == (True, None)
    np.testing.assert_allclose(result.values[""], expected.params, rtol=1e-7)
    np.testing.assert_allclose(result.errors[""], expected.bse, rtol=1e-7)


SAMPLE = np.random.default_rng(0).normal(3, 2, 50)
NORMAL = {"mean": 0.0, "sigma": 1.0}


def normal(m, sample):
    return -jnp.sum(jax.scipy.stats.norm.logpdf(sample, m["mean"], m["sigma"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraint", "optimizer"),
    [
        (lw.Exp(), None),
        (lw.Bounds(0), None),
        (lw.Exp(), optax.adam(0.05)),
        (lw.Exp(), optax.lbfgs()),
    ],
    ids=["Exp", "Bounds", "adam", "lbfgs"],
)
def test_a_normal_sample_has_its_textbook_errors(constraint, optimizer):
    free = {"mean": None, "sigma": constraint}
    result = lw.minimize(normal, NORMAL, free, args=(SAMPLE,), optimizer=optimizer)
    assert result.cost == pytest.approx(normal(result.model, SAMPLE))
    np.testing.assert_allclose(
        list(result.values.values()), [SAMPLE.mean(), SAMPLE.std()], rtol=1e-6
    )
    np.testing.assert_allclose(
        list(result.errors.values()), SAMPLE.std() / np.sqrt([50, 100]), rtol=1e-6
    )


@pytest.mark.slow
def test_a_covariance_matrix_has_its_wishart_errors():
    sample = np.random.default_rng(0).multivariate_normal([0, 0], [[2, 0.6], [0.6, 1]], 200)
    result = lw.minimize(
        lambda cov: -jnp.sum(jax.scipy.stats.multivariate_normal.logpdf(sample, np.zeros(2), cov)),
        np.eye(2),
        {"": lw.PositiveDefinite()},
    )
    s = sample.T @ sample / 200
    np.testing.assert_allclose(result.model, s, rtol=1e-7)
    np.testing.assert_allclose(
        result.errors[""] ** 2, (s**2 + np.outer(*[np.diag(s)] * 2)) / 200, rtol=1e-6
    )


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_scale_of_the_objective_does_not_matter(scale):
    def rosenbrock(p, scale):
        return scale * (100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2)

    result = lw.minimize(rosenbrock, np.array([-1.2, 1.0]), args=(scale,))
    np.testing.assert_allclose(result.model, [1, 1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (2, {"errors": False}),
        (300, {}),
        (300, {"errors": False}),
        (2, {"optimizer": optax.sgd(0.1)}),
    ],
)
def test_a_saddle_is_left_for_a_minimum(size, options):
    def wells(p):
        return jnp.sum((p[1:] - 1) ** 2) + (p[0] ** 2 - 1) ** 2

    result = lw.minimize(wells, np.zeros(size), **options)
    assert result.success
    np.testing.assert_allclose(np.abs(result.model), 1, atol=1e-3)
    assert result.errors is None or result.errors[""][0] == pytest.approx(8**-0.5)
    assert lw.minimize(wells, np.full(size, 1e-2), **options).model[0] == pytest.approx(1, abs=1e-3)


def test_a_bound_that_is_pressed_gives_errors_where_the_hessian_is_indefinite():
    def fitted(upper):
        bounds = {"": None, "[1]": lw.Bounds(0, upper)}
        return lw.minimize(
            lambda p: (p[0] - p[1]) ** 2 - p[1] ** 2, np.array([0, upper / 2]), bounds
        )

    result = fitted(1)
    np.testing.assert_allclose(result.model, [1, 1])
    assert result.errors[""][0] == pytest.approx(np.ptp(result.profile("[0]")) / 2, rel=0.2)
    with pytest.warns(lw.LeafwiseWarning, match="not positive definite"):
        assert np.isnan(fitted(0.01).errors[""]).all()


def test_a_product_is_undetermined_but_propagates():
    def product(m):
        return normal({"mean": m["a"] * m["b"], "sigma": m["sigma"]}, SAMPLE)

    with pytest.warns(lw.LeafwiseWarning, match="'a', 'b', 'ignored' undetermined"):
        result = lw.minimize(product, {"a": 1.0, "b": 2.0, "ignored": 0.0, "sigma": 1.0})
    assert result.success
    assert result.errors["sigma"] == pytest.approx(SAMPLE.std() / 10)
    assert result.propagate(lambda m: m["a"] * m["b"])[1] == pytest.approx(SAMPLE.std() / 50**0.5)


def test_a_rate_that_wants_to_be_zero_is_at_its_edge():
    for constraint in (lw.Exp(), lw.Bounds(0)):
        result = lw.minimize(lambda r: (r + 1) ** 2, 3.0, {"": constraint})
        assert (result.success, result.at_bound[""]) == (True, True)
        assert result.model < 1e-9


@pytest.mark.slow
def test_an_unbounded_objective_fails():
    with pytest.warns(lw.LeafwiseWarning, match="failed"):
        assert not lw.minimize(lambda p: p, 0.0).success


def test_an_optimiser_that_falls_short_is_not_success():
    with pytest.warns(lw.LeafwiseWarning, match="MAX_STEPS"):
        result = lw.minimize(
            normal, NORMAL, args=(SAMPLE,), optimizer=optax.sgd(1e-9), max_steps=25
        )
    assert result.steps == 25
    assert result.model["mean"] < 1e-3


@pytest.mark.parametrize("errors", [True, False])
def test_a_large_problem_uses_gradients_within_bounds(errors):
    counts = np.arange(1.0, 301)
    result = lw.minimize(
        lambda rate: jnp.sum(rate - counts * jnp.log(rate)),
        np.full(300, 50.0),
        {"": lw.Bounds(0, 250.5)},
        errors=errors,
    )
    assert result.success
    np.testing.assert_allclose(result.model, np.minimum(counts, 250.5), rtol=1e-4)
    np.testing.assert_array_equal(result.at_bound[""], counts > 250.5)
    if errors:
        np.testing.assert_allclose(result.errors[""][:250], np.sqrt(counts[:250]), rtol=1e-5)


@pytest.mark.slow
def test_a_million_values_need_no_square_matrix():
    target = np.linspace(-1, 1, 10**6)

    def objective(m):
        return jnp.sum(jnp.cosh(m["field"] - target) - 1)

    with pytest.raises(ValueError, match="(?s)1,000,000 of them in 'field'.*errors=False"):
        lw.minimize(objective, {"field": np.zeros(10**6)})
    result = lw.minimize(objective, {"field": np.zeros(10**6)}, errors=False)
    assert result.success
    np.testing.assert_allclose(result.model["field"], target, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["newton", "optax"])
def test_rows_of_a_poisson_batch_equal_their_single_fits(optimizer):
    def spot(p, counts):
        mean = p[0] * jnp.exp(-0.5 * (X - p[1]) ** 2) + p[2]
        return jnp.sum(mean - counts * jnp.log(mean))

    counts = np.random.default_rng(0).poisson(30 * np.exp(-0.5 * X**2) + 2, (20, 64))
    start, free = np.array([20.0, 0.4, 3.0]), {"[1]": None, "[::2]": lw.Exp()}
    batch = lw.minimize(spot, start, free, args=(counts,), in_axes=(None, 0), optimizer=optimizer)
    for row, own in zip(batch, counts, strict=True):
        single = lw.minimize(spot, start, free, args=(own,))
        assert np.all(np.abs(row.values[""] - single.values[""]) < 1e-3 * single.errors[""])
        np.testing.assert_allclose(row.errors[""], single.errors[""], rtol=1e-3)


@pytest.mark.parametrize(
    ("objective", "options", "expected"),
    [
        (lambda p: p * X, {}, r"real scalar.*shape \(64,\)"),
        (lambda p: p * 1j, {}, "real scalar.*complex"),
        (lambda p: (p, p), {}, "real scalar.*tuple"),
        (lambda p: jnp.log(-p), {}, "objective is nan at the start"),
        (lambda p: p**2, {"optimizer": "adam"}, "optax.adam"),
        (lambda p: p**2, {"optimizer": optax.adam}, "optax.adam"),
    ],
)
def test_bad_input_is_refused(objective, options, expected):
    with pytest.raises(lw.LeafwiseError, match=expected):
        lw.minimize(objective, 1.0, **options)
