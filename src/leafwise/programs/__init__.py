"""Traces and compiled code: all that depends on the details of jaxprs or XLA. Private."""

from leafwise.programs._closure import Reached, reachable
from leafwise.programs._constants import hoist_constants, narrowed_copies, refresh_narrowed_copies
from leafwise.programs._flow import crosses_a_row, varies_with
from leafwise.programs._identity import program_key, settings_key
from leafwise.programs._leaks import without_leaks
from leafwise.programs._liveness import used_inputs, used_pieces
from leafwise.programs._ranges import Overflow, integer_range, overflows
from leafwise.programs._reads import entries_read
from leafwise.programs._stages import split

__all__ = [
    "Overflow",
    "Reached",
    "crosses_a_row",
    "entries_read",
    "hoist_constants",
    "integer_range",
    "narrowed_copies",
    "overflows",
    "program_key",
    "reachable",
    "refresh_narrowed_copies",
    "settings_key",
    "split",
    "used_inputs",
    "used_pieces",
    "varies_with",
    "without_leaks",
]
