"""From a user's function to a problem on vectors."""

from leafwise.fitting.tracing._inputs import Input, Inputs, take_apart
from leafwise.fitting.tracing._problem import Problem, call_traced, selection_of
from leafwise.fitting.tracing._ragged import is_only_padded, ragged
from leafwise.fitting.tracing._screening import screened
from leafwise.fitting.tracing._sharing import SharedProblem, with_shared

__all__ = [
    "Input",
    "Inputs",
    "Problem",
    "SharedProblem",
    "call_traced",
    "is_only_padded",
    "ragged",
    "screened",
    "selection_of",
    "take_apart",
    "with_shared",
]
