"""From a user's function to a problem on vectors."""

from leafwise.fitting.tracing._inputs import Input, Inputs, explaining_gaps, take_apart
from leafwise.fitting.tracing._joining import JointProblem
from leafwise.fitting.tracing._problem import Problem, call_traced, selection_of
from leafwise.fitting.tracing._samples import check_start, is_within, row_value, start_of
from leafwise.fitting.tracing._screening import retraced, screened
from leafwise.fitting.tracing._sharing import SHARED, SharedProblem, forget_divisions, with_shared

__all__ = [
    "SHARED",
    "Input",
    "Inputs",
    "JointProblem",
    "Problem",
    "SharedProblem",
    "call_traced",
    "check_start",
    "explaining_gaps",
    "forget_divisions",
    "is_within",
    "retraced",
    "row_value",
    "screened",
    "selection_of",
    "start_of",
    "take_apart",
    "with_shared",
]
