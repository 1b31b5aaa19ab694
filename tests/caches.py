"""Forget everything that JAX and leafwise remember from earlier calls."""

import jax

from leafwise.fitting import _held_starts, _hidden, _programs
from leafwise.params import _parameterization
from leafwise.programs import _identity


def empty_caches():
    jax.clear_caches()
    _programs._programs.clear()
    _hidden._found.clear()
    _held_starts._verdicts.clear()
    _parameterization._recent.clear()
    _identity._known.clear()
