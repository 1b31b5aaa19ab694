"""Compiled programs, kept by what they compute."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from leafwise.errors import LeafwiseTypeError
from leafwise.fitting._derivatives import MODES
from leafwise.fitting._objective import Method, Objective
from leafwise.fitting._problem import Problem

MAX_PROGRAMS = 64

_programs: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


def program(
    build: Callable[..., Any], problem: Problem, method: Method, args: Any, *sizes: Hashable
) -> Any:
    """`build(objective, *sizes, *args)` compiled for arguments like these, at most once."""
    leaves, structure = jax.tree.flatten(args)
    signature = tuple((x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves)
    settings = tuple(jax.config.values[name] for name in _SETTINGS)
    mapped = tuple(leaf.axis is not None for leaf in problem.data)
    key = build, problem.key, mapped, method, sizes, structure, signature, settings
    with _lock:
        compiled = _programs.pop(key, None) or _compile(build, problem, method, args, sizes)
        _programs[key] = compiled
        if len(_programs) > MAX_PROGRAMS:
            _programs.popitem(last=False)
    return compiled


_SETTINGS = ("jax_enable_x64", "jax_default_device", "jax_default_matmul_precision")


_PREFERENCES: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_use_fusion_emitters": False,  # the older ones compile many small kernels sooner
    "xla_disable_hlo_passes": "cse_barrier_expander",  # it drops barriers before fusion sees them
}


@functools.cache
def _compiler_options() -> dict[str, Any]:
    """Those of our preferences that this XLA knows. They affect speed on a CPU, and no result."""
    known: dict[str, Any] = {}
    for name, value in _PREFERENCES.items() if jax.default_backend() == "cpu" else ():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: None).lower().compile({name: value})
            known[name] = value
    return known


def _compile(build: Any, problem: Problem, method: Method, args: Any, sizes: Any) -> Any:
    failures = []
    # A Hessian may come from differences of exact gradients, but a Jacobian is always exact.
    for mode in MODES if problem.outputs is None else MODES[:2]:
        objective = Objective(problem, method._replace(mode=mode))
        try:
            # The solver meets NaN and infinity on purpose, and mixes ranks and dtypes freely.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                lowered = jax.jit(lambda *a, o=objective: build(o, *sizes, *a)).lower(*args)
        except (TypeError, ValueError, NotImplementedError, RuntimeError) as error:
            failures.append(error)
        else:
            return lowered.compile(_compiler_options())
    raise LeafwiseTypeError(
        f"JAX cannot differentiate the function: {str(failures[0]).splitlines()[0]}\n"
        "Write that step with jax.numpy, or give it a jax.custom_jvp or jax.custom_vjp."
    ) from failures[0]
