"""What a fit returns: values by path, reports, propagation, intervals and plots."""

from leafwise.fitting.results._comparison import compare
from leafwise.fitting.results._evidence import Evidence
from leafwise.fitting.results._gathering import gathered, merged, scattered
from leafwise.fitting.results._layout import EntryLayout
from leafwise.fitting.results._plots import axis_label, literal
from leafwise.fitting.results._priors import apart_from_priors
from leafwise.fitting.results._propagation import ModelFunction
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._refit import refit
from leafwise.fitting.results._report import MAX_GROUPS, few_groups, rounded
from leafwise.fitting.results._result import FitResult
from leafwise.fitting.results._scope import in_scope_of_fit
from leafwise.fitting.results._shared import SharedRecord
from leafwise.fitting.results._warnings import (
    MAX_NAMED,
    counted,
    faults,
    listed,
    names,
    warn_of_faults,
)

__all__ = [
    "MAX_GROUPS",
    "MAX_NAMED",
    "EntryLayout",
    "Evidence",
    "FitRecord",
    "FitResult",
    "ModelFunction",
    "SharedRecord",
    "apart_from_priors",
    "axis_label",
    "compare",
    "counted",
    "faults",
    "few_groups",
    "gathered",
    "in_scope_of_fit",
    "listed",
    "literal",
    "merged",
    "names",
    "refit",
    "rounded",
    "scattered",
    "warn_of_faults",
]
