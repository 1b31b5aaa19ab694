"""One line on a level, which most of these tests fit, so that they share its compiled programs."""

import numpy as np
from scipy.optimize import curve_fit
from scipy.stats import norm

import leafwise as lw
from leafwise import shapes

X = np.linspace(0, 20, 80)
SIGMA = 0.2
NAMES = "line.area", "line.center", "line.sigma", "sky.coefficients"
TRUTH = np.array([12.0, 9.0, 1.2, 2.0])
CURVE = {"line": shapes.Gaussian(), "sky": shapes.Polynomial(0)}


def formula(x, area, center, sigma, level):
    return area * norm.pdf(x, center, sigma) + level


def noisy(*batch, seed=0, x=X):
    return np.random.default_rng(seed).normal(formula(x, *TRUTH), SIGMA, (*batch, len(x)))


Y = noisy()


def fit_line(x=X, y=Y, curve=CURVE, **options):
    return lw.fit_curve(curve, x, y, **options)


def vector(by_path, names=NAMES):
    return np.hstack([np.ravel(by_path[name]) for name in names])


def with_scipy(x=X, y=Y, sigma=None):
    """The values and their covariance."""
    if np.ndim(sigma) == 0 and sigma is not None:
        sigma = np.full(len(x), sigma)
    known = {"sigma": sigma, "absolute_sigma": sigma is not None}
    return curve_fit(formula, x, y, TRUTH, xtol=1e-14, ftol=1e-14, **known)


def assert_agrees(result, values, covariance, names=NAMES, within=1e-3):
    """Values and errors both, to this share of the errors."""
    errors = np.sqrt(np.diag(covariance))
    assert result.success
    np.testing.assert_allclose((vector(result.values, names) - values) / errors, 0, atol=within)
    np.testing.assert_allclose(vector(result.errors, names), errors, rtol=within)


def assert_same(result, other):
    assert_agrees(result, vector(other.values), np.diag(vector(other.errors) ** 2))
    assert result.dof == other.dof


def red_covariance(x, red, length, white):
    return red**2 * np.exp(-abs(x - x[:, None]) / length) + white**2 * np.eye(len(x))


def correlated(matrix, *batch, seed=0):
    draws = np.random.default_rng(seed).normal(size=(*batch, len(matrix)))
    return draws @ np.linalg.cholesky(matrix).T


def said(result):
    """The report, on one line."""
    return " ".join(str(result).split())
