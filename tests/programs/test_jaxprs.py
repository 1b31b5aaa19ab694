"""Walking a jaxpr, and what is found out that way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import primitives

from leafwise.programs import crosses_a_row, entries_read
from leafwise.programs._jaxprs import CALLS, all_equations, interpret

WEIGHTS = np.array([2.0, 3.0, 5.0])


def test_the_names_of_calls_are_those_that_jax_uses():
    calls = "jit_p", "remat_p", "closed_call_p", "custom_jvp_call_p", "custom_vjp_call_p"
    assert {getattr(primitives, name).name for name in calls} <= CALLS


@pytest.mark.parametrize("wrapper", [jax.jit, jax.checkpoint])
def test_an_interpreter_gets_the_constants_and_literals_of_a_call(wrapper):
    def apply(eqn, operands):
        return [{"mul": np.multiply, "add": np.add}[eqn.primitive.name](*operands)]

    x = np.array([1.0, 2.0, 3.0])
    trace = jax.make_jaxpr(wrapper(lambda x: x * WEIGHTS + 1.0))(x)
    (found,) = interpret(trace, [x], apply, lambda _, value: np.asarray(value), enter=CALLS)
    np.testing.assert_array_equal(found, [3, 7, 16])


def test_equations_are_found_inside_loops_and_branches():
    def turn(_, x):
        return jax.lax.cond(x > 0, jnp.sin, jnp.exp, x)

    trace = jax.make_jaxpr(lambda x: jax.lax.fori_loop(0, 3, turn, x))(1.0)
    assert {"cond", "sin", "exp"} <= {eqn.primitive.name for eqn in all_equations(trace)}


@pytest.mark.parametrize("wrapper", [jax.jit, jax.checkpoint])
def test_entries_that_a_call_does_not_read_are_told_apart(wrapper):
    (read,) = entries_read(jax.make_jaxpr(wrapper(lambda x: 2 * x[1]))(WEIGHTS))
    assert read.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda column, row, grid: column - row, True),
        (lambda column, row, grid: 2 * jnp.sum((column - row) ** 2), True),
        (lambda column, row, grid: grid @ (column - row), True),
        (lambda column, row, grid: column - row - grid, False),
        (lambda column, row, grid: column - column.T, False),
        (lambda column, row, grid: (column - row).sum(axis=1), False),
        (lambda column, row, grid: column[:, 0] - row, False),
    ],
)
def test_a_column_crosses_a_row_unless_the_square_looks_meant(function, expected):
    trace = jax.make_jaxpr(function)(np.ones((3, 1)), np.ones(3), np.ones((3, 3)))
    assert crosses_a_row(trace.jaxpr, 0) == expected
