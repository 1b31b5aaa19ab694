"""Traces and compiled code: all that depends on the details of jaxprs or XLA. Private."""

from leafwise.programs._cache import Cache
from leafwise.programs._checked import CheckedProgram, Rehearsal
from leafwise.programs._closure import Reached, is_library, reachable
from leafwise.programs._constants import hoist_constants, inner_constants, refresh_narrowed_copies
from leafwise.programs._convolutions import with_fast_convolutions
from leafwise.programs._division import Divided, HoistedTrace, divided
from leafwise.programs._flow import crosses_a_row, has_corners, meeting_order, varies_with
from leafwise.programs._host import InterpretedProgram, host_call, interpreted, jitted
from leafwise.programs._identity import program_key, settings_key
from leafwise.programs._integer_rules import integers_to_cast
from leafwise.programs._iterates import Iterates
from leafwise.programs._leaks import StandIn, without_leaks
from leafwise.programs._liveness import used_inputs, used_pieces
from leafwise.programs._precision import caller_has_x64, in_float64
from leafwise.programs._ranges import Overflow, integer_range, overflows
from leafwise.programs._reads import entries_read
from leafwise.programs._rewriting import absorbing_constant_zeros, absorbing_zeros, making_no_nan
from leafwise.programs._roles import Faulty, Role, Unsupported
from leafwise.programs._settings import same_settings, unchecked
from leafwise.programs._sharding import automatic, on_automatic_mesh, to_host
from leafwise.programs._stages import Stage, Stages, largest_array, split
from leafwise.programs._store import source_digest, stored_iteration
from leafwise.programs._xla import Call, XlaProgram
from leafwise.programs._xla_iteration import XlaIteration, XlaStep
from leafwise.programs.native import NativeIteration, NativeProgram
from leafwise.programs.reference import agrees

__all__ = [
    "Cache",
    "Call",
    "CheckedProgram",
    "Divided",
    "Faulty",
    "HoistedTrace",
    "InterpretedProgram",
    "Iterates",
    "NativeIteration",
    "NativeProgram",
    "Overflow",
    "Reached",
    "Rehearsal",
    "Role",
    "Stage",
    "Stages",
    "StandIn",
    "Unsupported",
    "XlaIteration",
    "XlaProgram",
    "XlaStep",
    "absorbing_constant_zeros",
    "absorbing_zeros",
    "agrees",
    "automatic",
    "caller_has_x64",
    "crosses_a_row",
    "divided",
    "entries_read",
    "has_corners",
    "hoist_constants",
    "host_call",
    "in_float64",
    "inner_constants",
    "integer_range",
    "integers_to_cast",
    "interpreted",
    "is_library",
    "jitted",
    "largest_array",
    "making_no_nan",
    "meeting_order",
    "on_automatic_mesh",
    "overflows",
    "program_key",
    "reachable",
    "refresh_narrowed_copies",
    "same_settings",
    "settings_key",
    "source_digest",
    "split",
    "stored_iteration",
    "to_host",
    "unchecked",
    "used_inputs",
    "used_pieces",
    "varies_with",
    "with_fast_convolutions",
    "without_leaks",
]
