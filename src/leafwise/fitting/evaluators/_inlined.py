"""A formula as a JAX function, for a caller that compiles a loop of its own around it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from leafwise.fitting.evaluators._block import RowBlock
from leafwise.fitting.evaluators._tracing import traced
from leafwise.fitting.objectives import Formula
from leafwise.programs import Role, with_fast_convolutions


def first_row_data(block: RowBlock, formula: Formula) -> list[Any]:
    """What the formula reads in the block's first row."""
    data, shared = block.data(formula, False), len(block.evaluator.part(formula).shared)
    return [*data[:shared], *(array[0] for array in data[shared:])]


def inlined(block: RowBlock, formula: Formula, *like: Any) -> Callable[..., list[jax.Array]]:
    """A function of `first_row_data`, and then of inputs like these. It holds no data."""
    evaluator, problem = block.evaluator, block.evaluator.problem
    shapes = [jax.ShapeDtypeStruct(np.shape(x), problem.dtype) for x in like]
    closed, roles = traced(formula, problem, evaluator.objective, evaluator.part(formula), shapes)
    jaxpr = with_fast_convolutions(closed.jaxpr)
    size = problem.selection.solver_chart.size
    identity = [np.eye(size, dtype=problem.dtype) for role in roles if role is Role.IDENTITY]

    def call(data: Sequence[Any], *inputs: Any) -> list[jax.Array]:
        return list(jax.core.eval_jaxpr(jaxpr, closed.consts, *data, *identity, *inputs))

    return call
