"""Divide a row's trace between the entries that all rows share and the row's own.

The shared entries reach a row through a *table*: a vector that is computed from them once. The
places in it that a row reads are its *slots*. As a rule the table is the shared entries, and each
has a slot. But where the trace indexes a shared array with a row's data, as in `gain[detector]`,
that array is in the table and only what is picked from it has slots. A row's derivatives then cost
the same however many entries are shared.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from numpy.typing import NDArray

from leafwise.programs._constants import hoist_constants
from leafwise.programs._dependence import (
    computed,
    concatenated,
    inlined,
    is_lookup,
    lookup_places,
    lookup_table,
    sources_of,
    steps_to,
    work_for,
)
from leafwise.programs._jaxprs import Equation, Var, variables

MAX_TABLE_RATIO = 4
"""How many times longer than the shared entries their table may be, since its square is formed. A
rotation matrix has three times as many entries as it has angles."""

_OWN, _DATA = "own entries", "row data"

Values = dict[Var, jax.Array]


class HoistedTrace(NamedTuple):
    """A jaxpr that takes a vector, then `constants`, and then its data."""

    jaxpr: core.Jaxpr
    constants: list[Any]


class Divided(NamedTuple):
    """The traces of a shared fit. The data of all but `table` begin with the shared entries.

    Attributes:
        own: From a row's own entries to its outputs and its own ties.
        local: The same, from its own entries and then its slots.
        linearised: As `local`, but what depends on shared entries alone is differentiated once for
            all rows. That is right only for first derivatives that are finite, and only where the
            slots hold what those shared entries put in the table.
        saving: How many costly operations that saves in each row. If none, it is `local`.
        places: Takes the same, and gives the place of each slot in the table.
        table: From the shared entries, and the data that all rows share, to the table and the
            shared ties.
    """

    own: HoistedTrace
    local: HoistedTrace
    linearised: HoistedTrace
    saving: float
    places: HoistedTrace
    table: HoistedTrace
    slots: int


def divided(
    jaxpr: core.Jaxpr, is_shared: NDArray[np.bool_], mapped: Sequence[bool], order: int
) -> Divided:
    """Divide a trace from the free entries and some data to the outputs and the tied entries.

    Args:
        is_shared: For each free and then tied entry.
        mapped: Which of the data vary from row to row.
        order: How many times `local` will be differentiated.
    """
    parts = _Divider(inlined(jaxpr), is_shared, mapped)
    own, shared, local = (
        jax.ShapeDtypeStruct((size,), parts.dtype)
        for size in (parts.own_size, parts.shared_size, parts.own_size + parts.slots)
    )
    data = [var.aval for var in jaxpr.invars[1:]]
    plain = _traced(parts.local, local, shared, *data)
    linearised, saving = plain, 0.0
    if order == 1 and parts.saving > 0:
        with contextlib.suppress(TypeError, NotImplementedError):  # it may have no forward mode
            linearised, saving = _traced(parts.linearised, local, shared, *data), parts.saving
    return Divided(
        _traced(parts.own, own, shared, *data),
        plain,
        linearised,
        saving,
        _traced(parts.places, local, shared, *data),
        _traced(parts.table, shared, *itertools.compress(data, np.logical_not(mapped))),
        parts.slots,
    )


def _traced(function: Callable[..., list[jax.Array]], *inputs: Any) -> HoistedTrace:
    closed = jax.make_jaxpr(function)(*inputs)
    return HoistedTrace(hoist_constants(closed), list(closed.consts))


class _Divider:
    """A trace that begins by splitting the free entries into a piece for each leaf.

    Attributes:
        pieces: Which entries of each piece are shared.
        common: The pieces that are wholly shared.
        lookups: The equations whose results have slots.
        direct: The pieces whose shared entries all have slots.
    """

    def __init__(
        self, closed: core.ClosedJaxpr, is_shared: NDArray[np.bool_], mapped: Sequence[bool]
    ) -> None:
        self.jaxpr = jaxpr = closed.jaxpr
        self.constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        entries, *self.data = jaxpr.invars
        self.unmapped = list(itertools.compress(self.data, np.logical_not(mapped)))
        self.dtype = entries.aval.dtype
        uses = [eqn for eqn in jaxpr.eqns if entries in variables(eqn.invars)]
        # Newer versions of JAX leave out a split into one piece, so any split may be the user's.
        is_split = len(uses) == 1 and uses[0].primitive is jax.lax.split_p
        pieces = (
            uses[0].outvars if is_split and entries not in variables(jaxpr.outvars) else [entries]
        )
        ties = [part for tied in jaxpr.outvars[1:] for part in concatenated(jaxpr, tied)]
        flags = _cut(is_shared, [var.aval.size for var in (*pieces, *ties)])
        self.pieces = dict(zip(pieces, flags, strict=False))
        is_own = [not shared.any() for shared in flags[len(self.pieces) :]]
        self.outputs = [jaxpr.outvars[0], *itertools.compress(ties, is_own)]
        self.shared_ties = list(itertools.compress(ties, np.logical_not(is_own)))
        self.shared_size = self._count(list(self.pieces))
        self.own_size = entries.aval.size - self.shared_size
        self.common = [piece for piece, shared in self.pieces.items() if shared.all()]
        labels = dict.fromkeys(itertools.compress(self.data, mapped), _DATA)
        labels |= {var: _OWN for eqn in jaxpr.eqns if eqn.effects for var in eqn.outvars}
        labels |= {piece: piece if shared.all() else _OWN for piece, shared in self.pieces.items()}
        self.sources = sources_of(jaxpr, labels)
        self.lookups, self.direct = self._sparsest()
        self.results = [eqn.outvars[0] for eqn in self.lookups]
        self.slots = self._count(self.direct) + sum(var.aval.size for var in self.results)

    def _count(self, pieces: Sequence[Var]) -> int:
        return sum(int(self.pieces[piece].sum()) for piece in pieces)

    def _is_common(self, var: Var) -> bool:
        """Whether it depends on shared entries, and is the same in every row."""
        return bool(self.sources[var]) and self.sources[var].isdisjoint((_OWN, _DATA))

    def _common_inputs(self, given: Sequence[Var]) -> list[Var]:
        """The common values that a row reads, apart from what lies behind the `given` ones."""
        steps = steps_to(self.jaxpr, given, self.outputs, effects=True)
        own = [eqn for eqn in steps if not any(map(self._is_common, eqn.outvars))]
        reads = variables([*(var for eqn in own for var in eqn.invars), *self.outputs])
        return list(filter(self._is_common, dict.fromkeys(reads)))

    def _is_sparse(self, eqn: Equation) -> bool:
        """Whether it picks part of a common array, at positions that only a row's data set."""
        if not is_lookup(eqn) or not any(map(self._is_common, variables(eqn.invars[:1]))):
            return False
        positions = {source for var in variables(eqn.invars[1:]) for source in self.sources[var]}
        return positions == {_DATA} and eqn.outvars[0].aval.size < eqn.invars[0].aval.size

    def _sparsest(self) -> tuple[list[Equation], list[Var]]:
        """The `lookups` and the `direct` pieces."""
        lookups = list(filter(self._is_sparse, steps_to(self.jaxpr, (), self.outputs)))
        results = [eqn.outvars[0] for eqn in lookups]
        read = {piece for var in self._common_inputs(results) for piece in self.sources[var]}
        direct = [p for p, shared in self.pieces.items() if p in read or not shared.all()]
        slots = self._count(direct) + sum(var.aval.size for var in results)
        table = self._count(direct) + sum(var.aval.size for var in _operands(lookups))
        if 0 < slots < min(table, self.shared_size) and table <= MAX_TABLE_RATIO * self.shared_size:
            return lookups, direct
        return [], list(self.pieces)

    def _apart(self, shared: jax.Array, pieces: Sequence[Var]) -> Values:
        """The shared entries of each of these pieces."""
        return dict(zip(pieces, _cut(shared, [self._count([p]) for p in pieces]), strict=True))

    def _given(self, own: jax.Array, shared: Values, data: Sequence[jax.Array]) -> Values:
        """The inputs of the trace, with its pieces in place of the free entries."""
        given = self.constants | dict(zip(self.data, data, strict=True))
        owns = _cut(own, [int(np.sum(~flags)) for flags in self.pieces.values()])
        for (piece, flags), part in zip(self.pieces.items(), owns, strict=True):
            given[piece] = _interleaved(flags, part, shared[piece])
        return given

    def _returned(self, given: Values) -> list[jax.Array]:
        outputs, *ties = computed(self.jaxpr, given, self.outputs, effects=True)
        return _with_ties(outputs, ties)

    def _once(self, function: Callable[[Values], Any], given: Values) -> Any:
        """A function of the common inputs, as one step that `split` runs once for all rows."""
        inputs = [*self.constants, *self.unmapped, *self.common]

        @jax.jit
        def call(*values: jax.Array) -> Any:
            # A step of nothing but cheap ones would be left to each row.
            return jax.lax.optimization_barrier(function(dict(zip(inputs, values, strict=True))))

        return call(*(given[var] for var in inputs))

    def _costly(self, given: Sequence[Var]) -> list[Var]:
        """Those of the `_common_inputs` that are worth computing once."""
        inexact = (
            x for x in self._common_inputs(given) if jnp.issubdtype(x.aval.dtype, jnp.inexact)
        )
        return [var for var in inexact if work_for(self.jaxpr, self.pieces, [var])]

    def own(self, own: jax.Array, shared: jax.Array, *data: jax.Array) -> list[jax.Array]:
        given = self._given(own, self._apart(shared, list(self.pieces)), data)
        if common := list(dict.fromkeys(self._costly([]) + _operands(self.lookups))):
            values = self._once(lambda inputs: computed(self.jaxpr, inputs, common), given)
            given |= zip(common, values, strict=True)
        return self._returned(given)

    @property
    def saving(self) -> float:
        """The work that `linearised` takes from a row, less that of reading stored derivatives."""
        work = work_for(self.jaxpr, self.pieces, self._costly(self.results))
        return float(work - self._count(self.direct) * self.outputs[0].aval.size)

    def _in_slots(self, entries: jax.Array, shared: jax.Array, data: Sequence[jax.Array]) -> Values:
        sizes = [self.own_size, self._count(self.direct), *(x.aval.size for x in self.results)]
        own, direct, *picked = _cut(entries, sizes)
        pieces = self._apart(shared, list(self.pieces)) | self._apart(direct, self.direct)
        return self._given(own, pieces, data) | {
            var: values.reshape(var.aval.shape).astype(var.aval.dtype)
            for var, values in zip(self.results, picked, strict=True)
        }

    def local(self, entries: jax.Array, shared: jax.Array, *data: jax.Array) -> list[jax.Array]:
        return self._returned(self._in_slots(entries, shared, data))

    def linearised(
        self, entries: jax.Array, shared: jax.Array, *data: jax.Array
    ) -> list[jax.Array]:
        given, costly = self._in_slots(entries, shared, data), self._costly(self.results)
        pieces = [p for p in self.common if any(p in self.sources[var] for var in costly)]

        def expansion(inputs: Values) -> Any:
            def values(*moved: jax.Array) -> list[jax.Array]:
                return computed(self.jaxpr, inputs | dict(zip(pieces, moved, strict=True)), costly)

            found, linear = jax.linearize(values, *(inputs[piece] for piece in pieces))
            sizes = [piece.aval.size for piece in pieces]
            basis = _cut(jnp.eye(sum(sizes), dtype=self.dtype), sizes)
            jacobians = jax.vmap(linear, in_axes=1)(*basis)
            return found, [_cut(jacobian, sizes) for jacobian in jacobians]

        fixed = given | self._apart(shared, list(self.pieces))
        still = given | {piece: jax.lax.stop_gradient(given[piece]) for piece in pieces}
        every = costly, computed(self.jaxpr, still, costly), *self._once(expansion, fixed)
        for var, exact, value, jacobian in zip(*every, strict=True):
            blocks = zip(pieces, jacobian, strict=True)
            terms = [(given[piece], block) for piece, block in blocks if piece in self.sources[var]]
            given[var] = _with_known_slopes(exact, value, terms)
        return self._returned(given)

    def places(self, entries: jax.Array, shared: jax.Array, *data: jax.Array) -> list[jax.Array]:
        given = self.constants | dict(zip(self.data, data, strict=True))
        operands, direct = _operands(self.lookups), self._count(self.direct)
        ends = itertools.accumulate((var.aval.size + 1 for var in operands), initial=direct)
        starts = dict(zip(operands, ends, strict=False))
        picked = (
            starts[eqn.invars[0]] + lookup_places(eqn, computed(self.jaxpr, given, eqn.invars[1:]))
            for eqn in self.lookups
        )
        return [jnp.concatenate([jnp.arange(direct, dtype=np.int32), *picked])]

    def table(self, shared: jax.Array, *data: jax.Array) -> list[jax.Array]:
        # Nothing here depends on a row, though a leaf that it reads may have own entries too.
        unmapped = dict(zip(self.unmapped, data, strict=True))
        every = [unmapped[x] if x in unmapped else jnp.zeros_like(x.aval) for x in self.data]
        pieces = self._apart(shared, list(self.pieces))
        given = self._given(jnp.zeros(self.own_size, self.dtype), pieces, every)
        lookups = {eqn.invars[0]: eqn for eqn in self.lookups}
        tables = map(lookup_table, lookups.values(), computed(self.jaxpr, given, list(lookups)))
        table = jnp.concatenate([*(pieces[p] for p in self.direct), *tables], dtype=self.dtype)
        return _with_ties(table, computed(self.jaxpr, given, self.shared_ties))


def _with_ties(first: jax.Array, ties: Sequence[jax.Array]) -> list[jax.Array]:
    return [first, jnp.concatenate(ties)] if ties else [first]


def _operands(lookups: Sequence[Equation]) -> list[Var]:
    return list(dict.fromkeys(eqn.invars[0] for eqn in lookups))


def _cut(array: Any, sizes: Sequence[int]) -> list[Any]:
    """Consecutive parts of these sizes along the first axis."""
    return [array[a:b] for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _interleaved(flags: NDArray[np.bool_], no: jax.Array, yes: jax.Array) -> jax.Array:
    """The vector with `yes` at the flags. It is made of slices, which native code sees through."""
    runs = [(flag, len(list(run))) for flag, run in itertools.groupby(flags.tolist())]
    parts = [
        iter(_cut(vector, [length for flag, length in runs if flag == wanted]))
        for wanted, vector in enumerate((no, yes))
    ]
    return jnp.concatenate([next(parts[flag]) for flag, _ in runs])


@jax.custom_jvp
def _with_known_slopes(
    exact: jax.Array, value: jax.Array, terms: list[tuple[jax.Array, jax.Array]]
) -> jax.Array:
    """`exact`, which is never computed where it is differentiated.

    It is then taken to be `value`. Each term is a vector, and the derivatives along its entries.
    """
    return exact


@_with_known_slopes.defjvp
def _known_slopes(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    _, value, terms = primals
    changes = (
        jnp.tensordot(step.astype(value.dtype), slopes, 1, precision="highest")
        for (step, _), (_, slopes) in zip(tangents[2], terms, strict=True)
    )
    return value, functools.reduce(jnp.add, changes)
