"""The loops between evaluators and solvers: one fit, a batch, several starts, first-order."""

from leafwise.fitting.drivers._batch import Batch, starting_entries
from leafwise.fitting.drivers._estimates import Estimates
from leafwise.fitting.drivers._fitting import fit_one
from leafwise.fitting.drivers._mesh import LocalRows, check_mesh
from leafwise.fitting.drivers._progress import progress_bar
from leafwise.fitting.drivers._task import MAX_DENSE, Options, Task
