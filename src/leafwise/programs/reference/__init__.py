"""A second way to run a trace, against which native code is checked. Private.

It shares no code with the native compiler. A trace runs one equation at a time (`_interpreter`): in
NumPy if the primitive and its parameters are all known (`_rules`, `_indexing`), and otherwise in
JAX. That takes milliseconds, where XLA would first have to compile. `_comparison` tells a
disagreement from rounding.
"""

from leafwise.programs.reference._comparison import agrees
from leafwise.programs.reference._interpreter import Interpreter

__all__ = ["Interpreter", "agrees"]
