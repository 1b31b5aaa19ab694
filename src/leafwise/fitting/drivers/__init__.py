"""The loops between evaluators and solvers: one fit, a batch, several starts, first-order."""

from leafwise.fitting.drivers._batch import Batch
from leafwise.fitting.drivers._estimates import BY_ENTRY, Estimates
from leafwise.fitting.drivers._fitting import fit_one
from leafwise.fitting.drivers._holding import HeldFits, Holder, Refitter
from leafwise.fitting.drivers._mesh import LocalRows, check_mesh
from leafwise.fitting.drivers._progress import progress_bar
from leafwise.fitting.drivers._shared import SharedEstimates, SharedRefitter, fit_shared
from leafwise.fitting.drivers._sources import RowSource
from leafwise.fitting.drivers._task import MAX_DENSE, Options, Task

__all__ = [
    "BY_ENTRY",
    "MAX_DENSE",
    "Batch",
    "Estimates",
    "HeldFits",
    "Holder",
    "LocalRows",
    "Options",
    "Refitter",
    "RowSource",
    "SharedEstimates",
    "SharedRefitter",
    "Task",
    "check_mesh",
    "fit_one",
    "fit_shared",
    "progress_bar",
]
