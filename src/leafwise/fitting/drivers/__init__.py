"""The loop between evaluators and solvers, and the arrangements that run it."""

from leafwise.fitting.drivers._diagnose import pinned_coordinates
from leafwise.fitting.drivers._fits import NOT_BEGUN, Fits, begin_fits, coordinates
from leafwise.fitting.drivers._inner import Eliminated, Evaluation, InnerFits, InnerProblems
from leafwise.fitting.drivers._minimize import run_fits
from leafwise.fitting.drivers._multistart import SAME_MINIMUM, StartOutcomes
from leafwise.fitting.drivers._one_row import RowAmongOthers
from leafwise.fitting.drivers._reduced import ReducedObjective
from leafwise.fitting.drivers._schedule import RowStore, in_chunks, solve_rows
from leafwise.fitting.drivers._shared import SharedSolution, solve_shared
from leafwise.fitting.drivers._task import MAX_DENSE, Options, Task
from leafwise.fitting.drivers._traced import solve_traced

__all__ = [
    "MAX_DENSE",
    "NOT_BEGUN",
    "SAME_MINIMUM",
    "Eliminated",
    "Evaluation",
    "Fits",
    "InnerFits",
    "InnerProblems",
    "Options",
    "ReducedObjective",
    "RowAmongOthers",
    "RowStore",
    "SharedSolution",
    "StartOutcomes",
    "Task",
    "begin_fits",
    "coordinates",
    "in_chunks",
    "pinned_coordinates",
    "run_fits",
    "solve_rows",
    "solve_shared",
    "solve_traced",
]
