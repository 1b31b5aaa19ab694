"""A stand-in for `jax.jit(jax.vmap(f))` on a CPU, as vectorised loops compiled by LLVM. Private.

A trace is inlined (`_values`), each element of its outputs is written as an expression
(`_scalarise`), the expressions become loops in LLVM's language (`_emit`, `_lane`, `_loop`), and
those are compiled (`_compile`) and called (`_program`). A convolution or another linear stage is
a routine between two loops (`_linear`, `_buffers`). A solver's step has no loop over points,
and is vectorised across lanes instead (`_across_lanes`). A loop about it calls the kernel and takes
the next row (`_iteration`).
"""

from leafwise.programs._roles import Role, Unsupported
from leafwise.programs.native._compile import find_processor, llvm_version
from leafwise.programs.native._iteration import NativeIteration, compile_iteration
from leafwise.programs.native._program import NativeProgram

__all__ = [
    "NativeIteration",
    "NativeProgram",
    "Role",
    "Unsupported",
    "compile_iteration",
    "find_processor",
    "llvm_version",
]
