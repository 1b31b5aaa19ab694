"""From a user's function to a problem on vectors."""

from leafwise.fitting.tracing._inputs import Input, Inputs, explaining_gaps, is_table, take_apart
from leafwise.fitting.tracing._joining import JointProblem
from leafwise.fitting.tracing._problem import Problem, selection_of
from leafwise.fitting.tracing._row_values import (
    by_entry,
    check_start,
    domain_of,
    row_value,
    start_of,
    starting_rows,
)
from leafwise.fitting.tracing._rows import (
    ByRow,
    RowBounds,
    apart_by_row,
    by_leaf,
    flags_of,
    with_row_bounds,
    with_where,
)
from leafwise.fitting.tracing._screening import retraced, screened
from leafwise.fitting.tracing._sharing import SHARED, SharedProblem, forget_divisions, with_shared
from leafwise.fitting.tracing._user_function import call_traced

__all__ = [
    "SHARED",
    "ByRow",
    "Input",
    "Inputs",
    "JointProblem",
    "Problem",
    "RowBounds",
    "SharedProblem",
    "apart_by_row",
    "by_entry",
    "by_leaf",
    "call_traced",
    "check_start",
    "domain_of",
    "explaining_gaps",
    "flags_of",
    "forget_divisions",
    "is_table",
    "retraced",
    "row_value",
    "screened",
    "selection_of",
    "start_of",
    "starting_rows",
    "take_apart",
    "with_row_bounds",
    "with_shared",
    "with_where",
]
