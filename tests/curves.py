"""Small models and data that the fitting tests share, so that their programs are shared too."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
from scipy.optimize import least_squares

import leafwise as lw

X = np.linspace(-5, 5, 64)


@lw.model
class Peak:
    height: float
    centre: float
    width: float
    floor: float


START = Peak(2.5, 0.3, 1.2, 0.4)
TRUTH = np.array([3.0, 0.5, 1.0, 0.5])
FIELDS = ("height", "centre", "width", "floor")


def curve(p, x=X):
    return p[0] * jnp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3]


def peak_residuals(m, x, y):
    return curve((m.height, m.centre, m.width, m.floor), x) - y


def noisy(rows=None, seed=0, truth=TRUTH, noise=0.1):
    shape = X.shape if rows is None else (rows, len(X))
    return np.asarray(curve(truth)) + np.random.default_rng(seed).normal(0, noise, shape)


def fit_peak(y, params=None, start=START, **options):
    return lw.fit(peak_residuals, start, params, args=(X, y), **options)


def fit_peaks(ys, params=None, start=START, **options):
    return fit_peak(ys, params, start, in_axes=(None, None, 0), **options)


def vector(by_path, fields=FIELDS):
    return np.stack([by_path[name] for name in fields], axis=-1)


def scipy_fit(residuals, start, **options):
    """Values, scaled errors and SciPy's own result, to full precision."""
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "x_scale": "jac"}
    jacobian = jax.jit(jax.jacfwd(residuals))
    found = least_squares(jax.jit(residuals), start, jacobian, **tight, **options)
    columns = np.asarray(jacobian(found.x))
    variance = 2 * found.cost / (len(found.fun) - len(start))
    return found.x, np.sqrt(np.diag(np.linalg.inv(columns.T @ columns)) * variance), found


def scipy_peak(y, **options):
    return scipy_fit(lambda p: curve(p) - y, jax.tree.leaves(START), **options)


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an item whenever XLA or the native compiler compiles."""
    seen = []

    def listen(event, _, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    def compile_native(*args, original=llvm.create_mcjit_compiler):
        seen.append("native")
        return original(*args)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with mock.patch.object(llvm, "create_mcjit_compiler", compile_native):
            yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
