"""NIST's certified nonlinear regressions (StRD), read from a folder that is not in the project."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import exp, pi

FOLDER = Path(os.environ.get("LEAFWISE_NIST", Path(__file__).parents[2] / "shared" / "nist"))

HOW_TO_GET = (
    "download NIST's nonlinear regression files, such as Misra1a.dat, from "
    "https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml, and set LEAFWISE_NIST to their folder"
)


def rational(top):
    return lambda b, x: jnp.polyval(b[:top][::-1], x) / (1 + x * jnp.polyval(b[top:][::-1], x))


def saturating(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def gauss(b, x):
    peaks = (b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + sum(peaks)


def lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def enso(b, x):
    cycles = (12, b[1], b[2]), b[3:6], b[6:9]
    return b[0] + sum(
        c * jnp.cos(2 * pi * x / p) + s * jnp.sin(2 * pi * x / p) for p, c, s in cycles
    )


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturating,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Gauss3": gauss,
    "Hahn1": rational(4),
    "Kirby2": rational(3),
    "Lanczos1": lanczos,
    "Lanczos2": lanczos,
    "Lanczos3": lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturating,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
    "Thurber": rational(4),
}


class Certified(NamedTuple):
    residuals: object
    args: tuple
    starts: np.ndarray
    values: np.ndarray
    errors: np.ndarray


def available():
    return [name for name in MODELS if (FOLDER / f"{name}.dat").exists()]


def cases(*names):
    """These problems, or all, as parameters of a test. A skip says how to get the file."""
    return [
        pytest.param(name, marks=pytest.mark.skipif(name not in available(), reason=HOW_TO_GET))
        for name in names or MODELS
    ]


def read(name):
    lines = (FOLDER / f"{name}.dat").read_text().splitlines()
    rows = [line.split()[2:] for line in lines[40:60] if re.match(r"\s*b\d+ *=", line)]
    table, data = np.array(rows, float).T, np.loadtxt(lines[60:])
    y = np.log(data[:, 0]) if name == "Nelson" else data[:, 0]
    args = data[:, 1:].squeeze(), y
    return Certified(lambda b, x, y: MODELS[name](b, x) - y, args, table[:2], table[2], table[3])


def digits(found, certified):
    return -np.log10(np.max(np.abs(found - certified) / np.abs(certified)) + 1e-16)
