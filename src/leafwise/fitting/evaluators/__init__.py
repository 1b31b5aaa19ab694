"""Compiled code that runs a problem's formulas: a native kernel where possible, or else XLA."""

from leafwise.fitting.evaluators._block import Block
from leafwise.fitting.evaluators._evaluator import Evaluator, forget_programs, is_native_off
from leafwise.fitting.evaluators._placement import automatic, placed, plain

__all__ = ["Block", "Evaluator", "automatic", "forget_programs", "is_native_off", "placed", "plain"]
