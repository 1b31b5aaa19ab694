"""Priors, against closed forms, SciPy and iminuit."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import leafwise as lw

X = np.linspace(0, 1, 12)
DESIGN = np.stack([np.ones(12), X], axis=1)
Y = 1 + 2 * X + 0.3 * np.random.default_rng(0).normal(size=(6, 12))
START = {"a": 0.5, "b": 1.0}
PRIOR = {"b": lw.Normal(1.5, 0.2)}


def line(m, y):
    return m["a"] + m["b"] * X - y


def half_squares(m, y):
    return jnp.sum(line(m, y) ** 2) / 2


def ridge(design, y, means, sigmas, variance=None):
    """The values, errors and sum of squares of a linear model, with its variance iterated."""
    precision, current = np.diag(np.asarray(sigmas, float) ** -2), variance or 1.0
    for _ in range(200):
        covariance = np.linalg.inv(design.T @ design / current + precision)
        best = covariance @ (design.T @ y / current + precision @ means)
        squares = np.sum((design @ best - y) ** 2)
        current = variance or squares / (len(y) - len(best))
    return best, np.sqrt(np.diag(covariance)), squares


def expected(y, variance=None, mean=1.5, design=DESIGN):
    return ridge(design, y, [0, mean], [np.inf, 0.2], variance)


def check(result, wanted, rtol=1e-6):
    assert result.success
    np.testing.assert_allclose([result.values[k] for k in "ab"], wanted[0], rtol=rtol)
    np.testing.assert_allclose([result.errors[k] for k in "ab"], wanted[1], rtol=rtol)
    np.testing.assert_allclose(result.cost, wanted[2], rtol=rtol)


def test_known_noise_gives_the_ridge_solution_and_the_cost_of_the_data():
    result = lw.fit(line, START, args=(Y[0],), priors=PRIOR, scale_errors=False)
    check(result, expected(Y[0], 1.0))
    assert result.dof == 10


@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e9])
def test_estimated_noise_weighs_the_data_whatever_their_unit(unit):
    result = lw.fit(lambda m, y, u: u * line(m, y), START, args=(Y[0], unit), priors=PRIOR)
    values, errors, squares = expected(Y[0])
    check(result, (values, errors, squares * unit**2))


def test_minimize_agrees_with_iminuit():
    from iminuit import Minuit, cost

    total = cost.LeastSquares(X, Y[0], 1.0, lambda x, a, b: a + b * x)
    minuit = Minuit(total + cost.NormalConstraint("b", 1.5, 0.2), a=0.5, b=1.0).migrad().minos()
    result = lw.minimize(half_squares, START, args=(Y[0],), priors=PRIOR)
    check(result, (minuit.values, minuit.errors, total(*minuit.values) / 2), rtol=1e-3)
    ends = minuit.values["a"] + np.array([minuit.merrors["a"].lower, minuit.merrors["a"].upper])
    np.testing.assert_allclose(result.profile("a"), ends, rtol=1e-3)
    squares = lw.fit(line, START, args=(Y[0],), priors=PRIOR, scale_errors=False)
    np.testing.assert_allclose(squares.profile("a"), ends, rtol=1e-3)


def test_a_vague_prior_changes_no_error_or_interval():
    plain = lw.fit(line, START, args=(Y[0],))
    vague = lw.fit(line, START, args=(Y[0],), priors={"b": lw.Normal(0, 1e6)})
    np.testing.assert_allclose(vague.covariance, plain.covariance, rtol=1e-6)
    np.testing.assert_allclose(vague.profile("b", 0.95), plain.profile("b", 0.95), rtol=1e-5)
    np.testing.assert_allclose(vague.aic, plain.aic)
    reach = [np.ptp(each.contour("a", "b"), axis=0) for each in (vague, plain)]
    np.testing.assert_allclose(*reach, rtol=1e-2)
    assert "sets the error" not in " ".join(repr(vague).split())


def test_each_row_has_its_own_noise_gaps_and_prior():
    y, means = Y.copy(), np.linspace(1, 2, 6)
    y[1] = 1 + 2 * X + (y[1] - 1 - 2 * X) / 10
    y[2, :4] = np.nan
    priors = {"b": lw.Normal(means, 0.2)}
    result = lw.fit(line, START, args=(y,), in_axes=(None, 0), priors=priors, nan_policy="omit")
    for row, mean, found in zip(y, means, result, strict=True):
        used = ~np.isnan(row)
        check(found, expected(row[used], mean=mean, design=DESIGN[used]), rtol=1e-4)
    held = result[3].refit({"b": 1.0})
    np.testing.assert_allclose(held.cost, 12 * np.var(y[3] - X), rtol=1e-6)


@pytest.mark.parametrize("variance", [1.0, None])
def test_a_shared_prior_counts_once_and_an_own_one_in_each_row(variance):
    y = np.vstack([Y, np.full(12, np.nan)])
    result = lw.fit(
        line,
        START,
        args=(y,),
        in_axes=(None, 0),
        shared="b",
        priors=PRIOR | {"a": lw.Normal(1.0, 0.5)},
        scale_errors=variance is None,
        nan_policy="omit",
    )
    design = np.column_stack([np.kron(np.eye(6), np.ones((12, 1))), np.tile(X, 6)])
    best, errors, squares = ridge(design, Y.ravel(), [1] * 6 + [1.5], [0.5] * 6 + [0.2], variance)
    np.testing.assert_allclose([*result.values["a"][:6], result.values["b"]], best, rtol=1e-5)
    np.testing.assert_allclose([*result.errors["a"][:6], result.errors["b"]], errors, rtol=1e-5)
    np.testing.assert_allclose(result.cost, squares, rtol=1e-5)
    np.testing.assert_allclose(sum(result[i].cost for i in range(6)), squares, rtol=1e-5)
    np.testing.assert_allclose(np.ptp(result.profile("b")) / 2, errors[-1], rtol=1e-2)
    held = result.refit({"b": float(best[-1])})
    np.testing.assert_allclose(held.cost, squares, rtol=1e-5)


def test_a_shared_fit_finds_its_variance_in_any_unit():
    def fitted(y, unit):
        options = {"args": (y, unit), "in_axes": (None, 0, None), "shared": "b", "priors": PRIOR}
        return lw.fit(lambda m, y, u: u * line(m, y), START, **options)

    plain = fitted(Y, 1.0)
    for unit in (1e-20, 1e20):
        result = fitted(Y, unit)
        found = result.values["b"], result.errors["b"], result.cost / unit**2
        np.testing.assert_allclose(found, (plain.values["b"], plain.errors["b"], plain.cost), 1e-4)
    exact = fitted(np.arange(6.0)[:, None] + 2 * X, 1.0)
    assert exact.success
    assert abs(exact.values["b"] - 2) + exact.errors["b"] < 1e-12


def test_a_shared_likelihood_counts_its_prior_once():
    result = lw.minimize(
        half_squares, START, args=(Y,), in_axes=(None, 0), shared="b", priors=PRIOR
    )
    design = np.column_stack([np.kron(np.eye(6), np.ones((12, 1))), np.tile(X, 6)])
    best, errors, squares = ridge(design, Y.ravel(), [0] * 6 + [1.5], [np.inf] * 6 + [0.2], 1.0)
    found = result.values["b"], result.errors["b"], 2 * result.cost
    np.testing.assert_allclose(found, (best[-1], errors[-1], squares), rtol=1e-5)


def test_a_prior_is_over_the_physical_value_under_a_bijector_or_a_tie():
    bent = lw.fit(line, START, {"a": None, "b": lw.Exp()}, args=(Y[0],), priors=PRIOR, starts=3)
    check(bent, expected(Y[0]))
    model = START | {"twice": 2.0}
    params = lw.Parameterization(model, tied={"twice": lambda m: 2 * m["b"]})
    tied = lw.fit(line, model, params, args=(Y[0],), priors={"twice": lw.Normal(3.0, 0.4)})
    check(tied, expected(Y[0]))


def peak(log_density):
    def cost(p):
        return 5 * np.log(np.sum((DESIGN @ p - Y[0]) ** 2)) - log_density(p[1])

    options = {"xatol": 1e-9, "fatol": 1e-14}
    return optimize.minimize(cost, [1.0, 1.6], method="Nelder-Mead", options=options).x


@pytest.mark.slow
def test_any_density_gives_the_peak_of_the_posterior():
    import numpyro.distributions as dist

    cases = [
        (lw.LogNormal(1.5, 0.2), stats.lognorm(0.2, scale=1.5)),
        (dist.Gamma(30.0, 20.0), stats.gamma(30, scale=1 / 20)),
        (dist.Cauchy(0.0, 0.1), stats.cauchy(0, 0.1)),
        (dist.Exponential(2.0), stats.expon(scale=0.5)),
    ]
    for prior, peer in cases:
        result = lw.fit(line, START, args=(Y[0],), priors={"b": prior})
        assert result.success
        np.testing.assert_allclose([result.values[k] for k in "ab"], peak(peer.logpdf), rtol=1e-5)
        np.testing.assert_allclose(result.cost, np.sum(line(result.values, Y[0]) ** 2))
        np.testing.assert_allclose(prior.log_prob(1.3), peer.logpdf(1.3))
    normal = {"b": dist.Normal(1.5, 0.2)}
    check(lw.fit(line, START, args=(Y[0],), priors=normal), expected(Y[0]))


@pytest.mark.slow
def test_a_joint_prior_keeps_its_correlation():
    import numpyro.distributions as dist

    mean, spread = np.array([1.0, 1.5]), np.array([[0.04, 0.03], [0.03, 0.09]])
    priors = {"p": dist.MultivariateNormal(mean, spread)}
    model = {"p": np.ones(2)}
    result = lw.fit(lambda m: DESIGN @ m["p"] - Y[0], model, priors=priors, scale_errors=False)
    covariance = np.linalg.inv(DESIGN.T @ DESIGN + np.linalg.inv(spread))
    best = covariance @ (DESIGN.T @ Y[0] + np.linalg.solve(spread, mean))
    np.testing.assert_allclose(result.covariance, covariance)
    np.testing.assert_allclose(result.values["p"], best)


def test_a_robust_loss_does_not_bend_the_prior():
    options = {"loss": "huber", "loss_scale": 0.1, "scale_errors": False}
    result = lw.fit(line, START, args=(Y[0],), priors={"b": lw.Normal(-3.0, 0.5)}, **options)
    pull = np.clip(line(result.values, Y[0]), -0.1, 0.1) @ X
    np.testing.assert_allclose((result.values["b"] + 3) / 0.25, -pull, rtol=1e-5)
    tight = lw.fit(line, START, args=(Y[0],), priors={"b": lw.Normal(2.0, 1e-4)}, loss="huber")
    np.testing.assert_allclose(tight.errors["b"], 1e-4, rtol=1e-3)


def test_the_report_names_every_error_that_a_prior_sets():
    def product(m):
        return m["c"] + m["gain"] * m["flux"] * X - Y[0]

    model = {"c": 0.0, "flux": 1.0, "gain": 1.0}
    result = lw.fit(product, model, priors={"gain": lw.Normal(2.0, 0.6)})
    np.testing.assert_allclose([result.values["gain"], result.errors["gain"]], [2.0, 0.6], 1e-6)
    assert result.dof == 10  # the data see an intercept and a slope
    text = " ".join(repr(result).split())
    assert "'gain' Normal(2, 0.6)" in text
    assert "sets the error of 'flux', 'gain'." in text


@pytest.mark.slow
@pytest.mark.parametrize("scatter", [0.03, 0.3, 3.0])
def test_profiles_cover_when_the_truth_is_drawn_from_the_prior(scatter):
    rng = np.random.default_rng(1)
    slopes = rng.normal(1.5, 0.2, 4000)
    y = 1 + slopes[:, None] * X + scatter * rng.normal(size=(4000, 12))
    lower, upper = lw.fit(line, START, args=(y,), in_axes=(None, 0), priors=PRIOR).profile(
        "b", 0.95
    )
    assert np.mean((lower < slopes) & (slopes < upper)) == pytest.approx(0.95, abs=0.015)


def test_exact_data_and_far_starts_converge():
    exact = lw.fit(line, START, args=(1 + 2 * X,), priors={"b": lw.Normal(1.9, 0.2)})
    assert exact.success
    np.testing.assert_allclose(exact.values["b"], 2.0)
    check(lw.fit(line, {"a": 1e6, "b": -1e8}, args=(Y[0],), priors=PRIOR), expected(Y[0]))


def test_other_numbers_compile_nothing():
    from leafwise.fitting.evaluators import _evaluator

    lw.fit(line, START, args=(Y[0],), priors=PRIOR)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_evaluator.Evaluator, "_compile", None)
        result = lw.fit(line, START, args=(Y[0],), priors={"b": lw.Normal(2.5, 0.2)})
    check(result, expected(Y[0], mean=2.5))


def test_fit_curve_converts_the_units_of_a_prior():
    import astropy.units as u

    priors = {"coefficients[1]": lw.Normal(150 * u.cm / u.s, 0.2 * u.m / u.s)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lw.LeafwiseWarning)
        result = lw.fit_curve(lw.shapes.Polynomial(1), X * u.s, Y[0] * u.m, priors=priors)
    np.testing.assert_allclose(result.values["coefficients"], expected(Y[0])[0], rtol=1e-6)


def test_the_likelihood_of_a_curve_leaves_its_priors_out():
    counts, curve = np.round(10 * Y[0]), lw.shapes.Polynomial(1)
    options = {"priors": {"coefficients[1]": lw.Normal(15, 2)}}
    result = lw.fit_curve(curve, X, counts, noise="poisson", **options)
    wanted = stats.poisson.logpmf(counts, DESIGN @ result.values["coefficients"]).sum()
    np.testing.assert_allclose([result.log_likelihood, result.aic], [wanted, 4 - 2 * wanted])
    result = lw.fit_curve(curve, X, counts, **options)
    misses = counts - DESIGN @ result.values["coefficients"]
    wanted = stats.norm.logpdf(misses, scale=np.sqrt(np.mean(misses**2))).sum()
    np.testing.assert_allclose(result.log_likelihood, wanted)


def test_float32():
    with jax.enable_x64(False):
        x = X.astype("f4")
        result = lw.fit(
            lambda m, y: m["a"] + m["b"] * x - y, START, args=(Y[0].astype("f4"),), priors=PRIOR
        )
    check(result, expected(Y[0]), rtol=1e-3)


@pytest.mark.parametrize(
    ("priors", "said"),
    [
        ({"c": lw.Normal(0, 1)}, "'c'"),
        ({"a": lw.Normal(0, 1)}, "names no free or tied entry. 'a' is fixed"),
        (
            {"b": lw.LogNormal(1, 1)},
            r"'b' starts at -1.0, which its prior, LogNormal\(1, 1\)",
        ),
        ({"b": (0, 1)}, "prior of 'b' is a tuple"),
        ({"b": stats.norm()}, "log_prob"),
        ({"b": lw.Normal([0, 1], 1)}, r"mean of the prior of 'b' has shape \(2,\)"),
        ({"b": lw.Normal(0, 1), "*": lw.Normal(0, 2)}, "'b' has two priors"),
        ([lw.Normal(0, 1)], "must map selectors"),
    ],
)
def test_a_bad_prior_is_refused_by_name(priors, said):
    with pytest.raises(lw.LeafwiseError, match=said):
        lw.fit(line, {"a": 0.0, "b": -1.0}, "b", args=(Y[0],), priors=priors)


@pytest.mark.parametrize("numbers", [(0, 0), (0, -1), (np.nan, 1), (0, [1, np.inf]), ("a", 1)])
def test_a_normal_needs_finite_numbers_and_a_width(numbers):
    with pytest.raises(lw.LeafwiseError, match="of a Normal"):
        lw.Normal(*numbers)


@pytest.mark.parametrize(("points", "is_doubted"), [(4, True), (30, False)])
def test_a_prior_against_the_scatter_of_few_points_is_cautioned(points, is_doubted):
    y = np.sin(np.arange(points))
    result = lw.fit(lambda m: m["mean"] - y, {"mean": 0.0}, priors={"mean": lw.Normal(0, 0.3)})
    assert ("intervals of 'mean' may be too short" in str(result)) == is_doubted
