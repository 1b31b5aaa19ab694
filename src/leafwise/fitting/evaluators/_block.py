"""Some rows with their data in memory, ready to be evaluated."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.fitting.evaluators._evaluator import CompiledFormula, Evaluator
from leafwise.fitting.objectives import Formula, Reads
from leafwise.programs import Call, meeting_order, to_host
from leafwise.solvers import Array, lanes_last


class RowBlock:
    """The objectives' `Rows`. Only one thread may use it.

    Args:
        given: The inputs that vary by row, with the rows first.
        held: Which coordinates count as having no effect.
        is_wanted: Which rows are to be fitted. The others count as having no outputs.
        domain: The limits of the entries, with the rows last, if they differ by row.

    Attributes:
        keep: Which residuals of each row count, if some may not.
        is_provisional: Which rows omit residuals that only the model has made NaN.
        is_guarded: Which rows have had a finite cost with derivatives that are not. They keep to
            the guarded program, so that no row's rounding depends on its neighbours.
        was_finite: Whether the last bordered matrices all were.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        given: list[NDArray[Any]],
        held: Array,
        is_wanted: Array,
        domain: Array | None,
    ) -> None:
        self.is_wanted, self.domain, count = is_wanted, domain, len(is_wanted)
        self.evaluator, self.count, objective = evaluator, count, evaluator.objective
        self._own = given + evaluator.own_stage(given, count)
        self.keep = np.ones((count, objective.terms * objective.omits), bool)
        self.is_provisional, self.is_guarded = np.zeros((2, count), bool)
        self.residual_scale, self.held, self.dtype = np.ones(count), held, evaluator.problem.dtype
        self.was_finite = True
        self._calls: dict[Hashable, Call] = {}

    def run(self, formula: Formula, rows: Array, *inputs: Array) -> list[Array]:
        """A formula's outputs. Inputs in float64 reach it in the problem's dtype."""
        dtype, count = self.dtype, len(inputs) - bool(formula.reduction)
        inputs = tuple(
            array.astype(dtype, copy=False) if i < count and array.dtype == float else array
            for i, array in enumerate(inputs)
        )
        guarded = self.is_guarded[rows]
        if formula.reads is not Reads.RESULT or not guarded.any():
            return self._run(formula, rows, inputs)
        if guarded.all():
            return self._run(formula._replace(is_guarded=True), rows, inputs)
        parts = [
            self.run(formula, rows[some], *(array[..., some] for array in inputs))
            for some in (guarded, ~guarded)
        ]
        axis, order = 0 if formula.is_long else -1, np.argsort(~guarded, kind="stable").argsort()
        return [np.concatenate(pair, axis).take(order, axis) for pair in zip(*parts, strict=True)]

    def bordered(self, formula: Formula, rows: Array, *inputs: Array, is_symmetric: bool) -> Array:
        """A bordered matrix in float64, with nothing for the held coordinates."""
        found = self._without_held(self.run(formula, rows, *inputs)[0], is_symmetric)
        self.was_finite = bool(np.isfinite(sums := found.sum(axis=(0, 1))).all())
        if not self.was_finite:
            spoilt = ~np.isfinite(sums) & np.isfinite(found[-1, -1]) & ~self.is_guarded[rows]
            if spoilt.any():
                self.is_guarded[rows[spoilt]] = True
                again = self.run(formula, rows[spoilt], *(array[..., spoilt] for array in inputs))
                found = found.copy()
                found[..., spoilt] = self._without_held(again[0], is_symmetric)
        return found

    def abscissae(self, rows: Array, arrays: int, count: int) -> Array:
        """For each row, `count` values from each of the first arrays that meet its coordinates."""
        part = self.evaluator.stages.first
        shared, found = self.evaluator.shared(part, on_host=True), [np.zeros((0, len(rows)))]
        for position in meeting_order(part.jaxpr):
            aval: Any = part.jaxpr.invars[position].aval
            if (
                len(found) > arrays
                or aval.size < 3
                or getattr(aval.dtype, "kind", "O") not in "fiu"
            ):
                continue
            if position < len(shared):
                values = to_host(shared[position]).reshape(1, -1)
            else:
                values = self._own[part.own[position - len(shared)]][rows].reshape(len(rows), -1)
            values = np.sort(values.astype(float))
            last = np.maximum(np.isfinite(values).sum(axis=1, keepdims=True) - 1, 0)
            places = np.round(np.linspace(0, 1, min(count, aval.size)) * last).astype(int)
            chosen = np.take_along_axis(values, places, axis=1).T
            found.append(np.broadcast_to(chosen, (len(chosen), len(rows))))
        return np.vstack(found)

    def _without_held(self, found: Array, is_symmetric: bool) -> Array:
        found = found.astype(float, copy=False)
        if not self.held.any():
            return found
        held = np.append(self.held, False)[:, None]
        return np.where(held | held[:, None] if is_symmetric else held, 0, found)

    def program(self, formula: Formula, rows: Array, inputs: tuple[Array, ...]) -> CompiledFormula:
        """The compiled formula, which has been checked on such lanes."""
        evaluator = self.evaluator
        program = evaluator.program(formula, rows, inputs, self.data)
        if not evaluator.description and formula.reads is Reads.RESULT:
            evaluator.description = (
                f"XLA, because {program.why_xla}" if program.why_xla else "native"
            )
        return program

    def _run(self, formula: Formula, rows: Array, inputs: tuple[Array, ...]) -> list[Array]:
        evaluator, program = self.evaluator, self.program(formula, rows, inputs)
        if (key := id(program)) not in self._calls:
            self._calls[key] = program.code.bind(self.data(formula, not program.why_xla))
        call = self._calls[key]
        if formula.reduction is None:
            return call(rows, *inputs)
        *inputs_only, settings = inputs
        if program.reduces:
            return call(rows, *inputs_only, settings.astype(evaluator.sum_dtype, copy=False))
        width = evaluator.width if len(rows) > 1 else 1
        pieces = [
            formula.reduction(
                call(rows[at], *(array[..., at] for array in inputs_only))[0],
                settings[..., at].T,
                shards=1,
            )
            for at in (slice(start, start + width) for start in range(0, len(rows), width))
        ]
        return [lanes_last(np.concatenate(pieces), 2)]

    def data(self, formula: Formula, on_host: bool) -> list[Any]:
        """What a formula's program is bound to."""
        part = self.evaluator.part(formula)
        shared = self.evaluator.shared(part, on_host=on_host)
        keep = [self.keep] * (self.evaluator.objective.omits and formula.reads is Reads.RESULT)
        return [*shared, *(self._own[i] for i in part.own), *keep]
