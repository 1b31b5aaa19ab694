"""Traces and compiled code: all that depends on the details of jaxprs or XLA. Private."""

from leafwise.programs._flow import crosses_a_row, varies_with
from leafwise.programs._identity import content, identify
from leafwise.programs._ranges import Overflow, integer_range, overflows
from leafwise.programs._reads import entries_read
from leafwise.programs._stages import split

__all__ = [
    "Overflow",
    "content",
    "crosses_a_row",
    "entries_read",
    "identify",
    "integer_range",
    "overflows",
    "split",
    "varies_with",
]
