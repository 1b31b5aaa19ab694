"""One call's problem on one device, and the programs that it has needed."""

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.fitting.evaluators._placement import devices_of, placed
from leafwise.fitting.evaluators._tracing import MAX_UNROLLED, Traced, reduced, traced
from leafwise.fitting.objectives import Cost, Formula, Reads
from leafwise.fitting.tracing import Problem, forget_divisions
from leafwise.programs import (
    Cache,
    CheckedProgram,
    Faulty,
    InterpretedProgram,
    Role,
    Stage,
    Unsupported,
    XlaProgram,
    interpreted,
    largest_array,
    split,
    to_host,
)
from leafwise.tree import is_random_key

MAX_PROGRAMS = 256
"""A model needs one to four, so this is room for a session's worth of models."""

CPU_BLOCK_BYTES, CPU_LANES = 2**19, 128
"""The Jacobians of a block should stay in a core's cache."""

OWN_STAGE_LANES = 1024
"""A stage with no derivatives may have so little to do that the calls take all of its time."""

OPAQUE_LANES = 32
"""Python is called for each lane in turn, so more lanes would save next to nothing."""

DEVICE_BLOCK_BYTES, DEVICE_LANES = 2**28, 512
"""An accelerator is fed as many lanes as the solver steps together, if it has room."""

_programs = Cache[Any](MAX_PROGRAMS)


def forget_programs() -> None:
    """Drop all compiled code that holds a user's function."""
    _programs.clear()
    forget_divisions()


def is_native_off() -> bool:
    """Whether the user has asked for XLA alone."""
    return os.environ.get("LEAFWISE_NATIVE", "").lower() == "off"


class CompiledFormula(NamedTuple):
    """A compiled formula.

    Attributes:
        reduces: Whether it includes the formula's reduction.
        why_xla: Why it is not native, or nothing if it is.
        is_fault: Whether that is a fault in native code, which is always reported.
    """

    code: CheckedProgram | XlaProgram
    reduces: bool
    why_xla: str
    is_fault: bool = False


class Evaluator:
    """Runs the formulas of one problem.

    Args:
        device: Where a batch runs. A single fit runs where its data are.

    Attributes:
        width: How many lanes to evaluate at once, where each has a long output.
        description: Which code gave the quadratic, and why.
    """

    def __init__(self, problem: Problem, objective: Cost, device: Any | None = None) -> None:
        self.problem, self.objective = problem, objective
        self._mapped = tuple(leaf.axis is not None for leaf in problem.data)
        self.stages = split(problem.jaxpr, self._mapped)
        given = [placed(leaf) for leaf in problem.data if leaf.axis is None]
        self._is_batch = device is not None
        if self._is_batch:
            given = [jax.device_put(x, device) if is_random_key(x) else to_host(x) for x in given]
        devices = {device} if self._is_batch else devices_of(given)
        self._shards, some = len(devices), next(iter(devices))
        self._device = some if self._shards == 1 else None
        self._is_remote = (self._shards > 1 or some.platform != "cpu") and not problem.is_opaque
        # What calls a Python function serves no other fit, and would keep that function alive.
        self._programs = Cache[Any](MAX_PROGRAMS) if problem.is_opaque else _programs
        self._where = self._device or tuple(getattr(x, "sharding", None) for x in given)
        self._found: dict[object, CompiledFormula] = {}
        self._shared = given + self._shared_stage(given)
        self.description = f"differences, because {problem.calls.why}" * problem.is_opaque

    def with_data(self, values: Mapping[str, NDArray[Any]]) -> "Evaluator":
        """The same programs, with other values for the shared inputs at these paths."""
        other, leaves = copy.copy(self), [x for x in self.problem.data if x.axis is None]
        given = [
            values.get(leaf.path, old) for leaf, old in zip(leaves, self._shared, strict=False)
        ]
        other._shared = given + self._shared_stage(given)
        vars(other).pop("_on_device", None)
        return other

    @property
    def is_finite(self) -> bool:
        """Whether all the shared values that each step reads are."""
        values = self.shared(self.stages.first, on_host=True)
        return all(is_random_key(x) or np.isfinite(x).all() for x in values)

    @functools.cached_property
    def width(self) -> int:
        size = self.problem.selection.solver_chart.size + 1
        most = OPAQUE_LANES if self.problem.is_opaque else CPU_LANES
        return self._lanes(size * (largest_array(self.stages.first.jaxpr) + size), most)

    def _lanes(self, entries: int, most: int) -> int:
        """How many to run at once, if each holds this many numbers and a CPU takes `most`."""
        room = CPU_BLOCK_BYTES
        if self._is_remote:
            room, most = DEVICE_BLOCK_BYTES, DEVICE_LANES
        return int(min(1 << max(room // (8 * entries), 1).bit_length() - 1, most))

    @property
    def sum_dtype(self) -> np.dtype[Any]:
        """That in which squares are added up."""
        return np.dtype(jax.dtypes.canonicalize_dtype(float) if self._is_remote else float)

    def note(self, remark: str) -> None:
        """Add something to the description, once."""
        if remark not in self.description:
            self.description += f"; {remark}"

    def part(self, formula: Formula) -> Stage:
        """The part of the trace that a formula reads."""
        return self.stages.rest if formula.reads is Reads.TIES else self.stages.first

    def shared(self, part: Stage, *, on_host: bool) -> list[Any]:
        """The shared values that a part reads, as native code or else as XLA takes them."""
        values = self._shared if on_host or self.problem.is_opaque else self._on_device
        return [values[i] for i in part.shared]

    @functools.cached_property
    def _on_device(self) -> list[Any]:
        return jax.device_put(self._shared, self._device) if self._device else self._shared

    def own_stage(self, given: list[NDArray[Any]], count: int) -> list[NDArray[Any]]:
        """What these rows need of their own data, and need only once."""
        part = self.stages.own
        if not part.jaxpr.outvars:
            return []
        roles = [Role.SHARED] * len(part.shared) + [Role.ROW] * len(part.own)

        def make() -> XlaProgram:
            trace = Traced(
                jax.make_jaxpr(lambda *x: part(*x))(*(var.aval for var in part.jaxpr.invars)), roles
            )
            entries = largest_array(part.jaxpr) * (len(part.jaxpr.outvars) + 1)
            return self._xla(trace, part, True, self._lanes(entries, OWN_STAGE_LANES))

        arrays = [*self.shared(part, on_host=False), *(given[i] for i in part.own)]
        found: list[NDArray[Any]] = self.cached("own", make).bind(arrays)(np.arange(count))
        return found

    def _shared_stage(self, given: list[Any]) -> list[Any]:
        part = self.stages.shared
        if not part.jaxpr.outvars:
            return []
        arrays = [given[i] for i in part.shared]
        if self.problem.is_opaque:
            return interpreted(part.jaxpr, arrays)
        with jax.default_device(self._device):
            compiled = self.cached(
                "shared", lambda: jax.jit(lambda *x: part(*x)).lower(*arrays).compile()
            )
            return list(compiled(*arrays))

    def cached(self, what: object, make: Any) -> Any:
        """Compiled code that holds this problem's function, from `make` unless it is kept."""
        kind = self.objective.omits, self._mapped, self._is_batch, self._where
        return self._programs.get((self.problem.key, kind, what), make)

    def program(
        self,
        formula: Formula,
        rows: NDArray[Any],
        inputs: Sequence[NDArray[Any]],
        data: Callable[[Formula, bool], list[Any]],
    ) -> CompiledFormula:
        """The formula, compiled for lanes with inputs like these.

        Native code is first checked on them, with the `data` that it would be bound to.
        """
        kinds = [(array.shape[:-1], array.dtype) for array in inputs]
        key = formula, *kinds
        if key in self._found:
            return self._found[key]

        def compiled(why_xla: str) -> CompiledFormula:
            like = [jax.ShapeDtypeStruct(*pair) for pair in kinds]
            found: CompiledFormula = self.cached(
                (key, why_xla), lambda: self._compile(formula, like, why_xla)
            )
            return found

        program = compiled(self._why_not_native())
        if isinstance(program.code, CheckedProgram):
            lanes = list(inputs[:-1] if formula.reduction else inputs)
            if program.reduces:
                lanes.append(inputs[-1].astype(self.sum_dtype))
            try:
                program.code.check(data(formula, True), rows, *lanes)
            except Faulty as fault:
                program = compiled(str(fault))._replace(is_fault=True)
        if program.is_fault:
            self.description = f"XLA, because {program.why_xla}"
        self._found[key] = program
        return program

    def _why_not_native(self) -> str:
        if self.problem.is_opaque:
            return self.problem.calls.why
        if is_native_off():
            return "LEAFWISE_NATIVE is off"
        if self._is_remote:
            return "the data are not on one CPU device"
        if self.problem.selection.solver_chart.size > MAX_UNROLLED:
            return f"there are more than {MAX_UNROLLED} coordinates"
        return ""

    def _compile(self, formula: Formula, inputs: list[Any], why_xla: str) -> CompiledFormula:
        part, reduction = self.part(formula), formula.reduction
        settings = inputs.pop().shape if reduction else ()
        trace = functools.cache(lambda: traced(formula, self.problem, self.objective, part, inputs))
        is_long = formula.is_long or bool(reduction)
        is_pointwise = bool(reduction and reduction.is_pointwise)

        def fused() -> Traced:
            long = trace()
            with jax.enable_x64(self.sum_dtype == np.float64):
                return reduced(long, formula, settings, self._shards)

        is_fault = False
        if not why_xla:
            try:
                if not is_pointwise:
                    return CompiledFormula(
                        CheckedProgram(*trace(), _each_output(trace(), is_long)), False, ""
                    )
                return CompiledFormula(CheckedProgram(*fused(), [False]), True, "")
            except Unsupported as reason:
                why_xla, is_fault = str(reason), isinstance(reason, Faulty)
        # Otherwise NumPy reduces about as fast, and one program serves every reduction.
        if (reduction and self._is_remote) or (
            is_pointwise and self._is_batch and not self.problem.is_opaque
        ):
            return CompiledFormula(self._xla(fused(), part, False), True, why_xla, is_fault)
        key = formula._replace(reduction=None, is_long=is_long), *inputs
        code = self.cached(key, lambda: self._xla(trace(), part, is_long))
        return CompiledFormula(code, False, why_xla, is_fault)

    def _xla(self, trace: Traced, part: Stage, is_long: bool, lanes: int = 0) -> XlaProgram:
        long = _each_output(trace, is_long)
        width = (lanes or self.width) if self._is_batch else 1
        kind = InterpretedProgram if self.problem.is_opaque else XlaProgram
        return kind(*trace, long, width, self.shared(part, on_host=False), self._device)


def _each_output(trace: Traced, is_long: bool) -> list[bool]:
    return [is_long] * len(trace.closed.out_avals)
