"""The loops between evaluators and solvers: one fit, a batch, several starts, first-order."""

from leafwise.fitting.drivers._batch import Batch
from leafwise.fitting.drivers._estimates import Estimates
from leafwise.fitting.drivers._fitting import fit_one
from leafwise.fitting.drivers._holding import HeldFits, Holder, Refitter
from leafwise.fitting.drivers._mesh import LocalRows, check_mesh
from leafwise.fitting.drivers._progress import progress_bar
from leafwise.fitting.drivers._sources import RowSource
from leafwise.fitting.drivers._task import MAX_DENSE, Options, Task

__all__ = [
    "MAX_DENSE",
    "Batch",
    "Estimates",
    "HeldFits",
    "Holder",
    "LocalRows",
    "Options",
    "Refitter",
    "RowSource",
    "Task",
    "check_mesh",
    "fit_one",
    "progress_bar",
]
