"""Compiled code that runs a problem's formulas: a native kernel where possible, or else XLA."""

from leafwise.fitting.evaluators._block import RowBlock
from leafwise.fitting.evaluators._compiled_steps import BATCH_LANES, CompiledSteps
from leafwise.fitting.evaluators._cost_function import CostFunction
from leafwise.fitting.evaluators._evaluator import Evaluator, forget_programs
from leafwise.fitting.evaluators._inlined import first_row_data, inlined
from leafwise.fitting.evaluators._mesh import LocalRows, check_mesh
from leafwise.fitting.evaluators._packed_step import SIZES
from leafwise.fitting.evaluators._penalty import QuadraticPenalty
from leafwise.fitting.evaluators._refusal import refusal
from leafwise.fitting.evaluators._sources import RowSource, as_index
from leafwise.fitting.evaluators._table import SharedPoint, SharedTable, slot_places

__all__ = [
    "BATCH_LANES",
    "SIZES",
    "CompiledSteps",
    "CostFunction",
    "Evaluator",
    "LocalRows",
    "QuadraticPenalty",
    "RowBlock",
    "RowSource",
    "SharedPoint",
    "SharedTable",
    "as_index",
    "check_mesh",
    "first_row_data",
    "forget_programs",
    "inlined",
    "refusal",
    "slot_places",
]
