"""Traces and compiled code: all that depends on the details of jaxprs or XLA. Private."""

from leafwise.programs._identity import content, identify
from leafwise.programs._reads import entries_read
from leafwise.programs._stages import split

__all__ = ["content", "entries_read", "identify", "split"]
