"""From a user's function to a problem on vectors."""

from leafwise.fitting.tracing._inputs import Input, Inputs, take_apart
from leafwise.fitting.tracing._problem import Problem, call_traced
from leafwise.fitting.tracing._screening import screened

__all__ = ["Input", "Inputs", "Problem", "call_traced", "screened", "take_apart"]
