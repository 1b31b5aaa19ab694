"""Forget everything that JAX and leafwise remember from earlier calls."""

import jax

from leafwise.fitting.evaluators import forget_programs
from leafwise.fitting.tracing import _held_starts, _hidden
from leafwise.params import _parameterization
from leafwise.programs import _identity


def empty_caches():
    jax.clear_caches()
    forget_programs()
    _hidden._found.clear()
    _held_starts._verdicts.clear()
    _parameterization._recent.clear()
    _identity._known.clear()
