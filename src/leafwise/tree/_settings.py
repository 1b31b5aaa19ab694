"""The JAX settings that change what a function computes, or how it is compiled."""

import operator
import re
from collections.abc import Hashable

import jax

# Every option counts unless it is listed here, so that one which JAX adds can cost a compilation
# but never a stale result.
_WITHOUT_EFFECT = (
    # They report on a program, or refuse to run it.
    r"log_|logging|debug|dump|explain|traceback|pprint|verbose|_guard|captured_constants",
    r"enable_checks|tracer_leaks|no_tracing|no_execution|source_url|canonicalization_regex",
    # They say where compiled code is kept.
    r"cache|share_binary",
    # They are read once, to start the backends and to join other processes.
    r"platform|backend|pjrt|visible_devices|num_cpu_devices|mock_|mtls|distributed|cross_host",
    r"timeout|proxy|preemption|recoverability|async_dispatch",
    # JAX switches them by itself while it traces, and they show in the trace.
    r"check_vma|eager_constant_folding|disable_jit",
)
_OPTIONS = sorted(
    name for name in jax.config.values if not re.search("|".join(_WITHOUT_EFFECT), name)
)
_read_options = operator.itemgetter(*_OPTIONS)

SETTING_NAMES = (*_OPTIONS, "jax.set_mesh")


def current_settings() -> tuple[Hashable, ...]:
    """The values in force in this thread, in the order of `SETTING_NAMES`."""
    return *_read_options(jax.config.values), jax.sharding.get_abstract_mesh()
