"""From a user's function to a problem on vectors."""

from leafwise.fitting.tracing._inputs import Input, Inputs, explaining_gaps, take_apart
from leafwise.fitting.tracing._problem import Problem, call_traced, selection_of
from leafwise.fitting.tracing._screening import screened
from leafwise.fitting.tracing._sharing import SHARED, SharedProblem, forget_divisions, with_shared

__all__ = [
    "SHARED",
    "Input",
    "Inputs",
    "Problem",
    "SharedProblem",
    "call_traced",
    "explaining_gaps",
    "forget_divisions",
    "screened",
    "selection_of",
    "take_apart",
    "with_shared",
]
