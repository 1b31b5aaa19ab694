"""Traces and compiled code: all that depends on the details of jaxprs or XLA. Private."""

from leafwise.programs._closure import Reached, reachable
from leafwise.programs._constants import hoist_constants, narrowed_copies, refresh_narrowed_copies
from leafwise.programs._identity import program_key, settings_key
from leafwise.programs._leaks import without_leaks
from leafwise.programs._liveness import used_inputs, used_pieces
from leafwise.programs._stages import split

__all__ = [
    "Reached",
    "hoist_constants",
    "narrowed_copies",
    "program_key",
    "reachable",
    "refresh_narrowed_copies",
    "settings_key",
    "split",
    "used_inputs",
    "used_pieces",
    "without_leaks",
]
