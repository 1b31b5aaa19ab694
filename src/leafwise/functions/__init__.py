"""Call a user's function inside a trace, whatever it is written with. Private.

`call` tries JAX's own tracers, then stand-ins that carry NumPy's calls into the trace (`_array`,
`_recording`, `_numpy_rules`). Failing both, the function becomes one step of the trace (`_opaque`),
whose derivatives are differences (`_differences`). A trace of a function that was not written for
JAX is a claim, which `_claims` tests.
"""

from leafwise.functions._calling import Calls, Trust, call, calling, knowing
from leafwise.functions._claims import SAME_CURVE, holds, sampled, trusted_calls
from leafwise.functions._differences import Differences, Limits, Precision
from leafwise.functions._origins import is_ours

__all__ = [
    "SAME_CURVE",
    "Calls",
    "Differences",
    "Limits",
    "Precision",
    "Trust",
    "call",
    "calling",
    "holds",
    "is_ours",
    "knowing",
    "sampled",
    "trusted_calls",
]
