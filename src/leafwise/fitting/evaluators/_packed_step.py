"""A step by the normal equations, on flat arrays. It holds nothing of the user's."""

import functools
import itertools
from importlib.resources import files
from pathlib import Path
from typing import Any

import jax
import numpy as np

from leafwise import programs, solvers
from leafwise.programs import (
    Cache,
    NativeIteration,
    Rehearsal,
    Unsupported,
    XlaStep,
    stored_iteration,
)
from leafwise.solvers import (
    RUNNING,
    Array,
    CostKind,
    Geometry,
    NormalEquations,
    Solver,
    State,
    StoppingCriteria,
    begin,
    from_jax,
    jnp,
    to_jax,
)

SIZES = (4, 6, 8, 12, 16, 24, 32)
"""The numbers of coordinates that solvers are compiled for. A problem is padded to the next."""

_xla = Cache[XlaStep](4 * len(SIZES))
_native = Cache[NativeIteration | Unsupported](4 * len(SIZES))


class StateLayout:
    """A state as the rows of one array, above each fit's box and the steps at which it pauses.

    Attributes:
        start: The first row of each part of the state.
        lengths: Those of a column, a bordered matrix, and the geometry with the criteria.
    """

    def __init__(self, size: int) -> None:
        state = begin(np.zeros(size), 0)
        state = state._replace(at=state.at._replace(matrix=np.zeros((size, size))))
        self._structure: Any
        self._like, self._structure = jax.tree.flatten(state)
        ends = list(itertools.accumulate((np.size(x) for x in self._like), initial=0))
        self._places = [slice(*pair) for pair in itertools.pairwise(ends)]
        self.size = size
        self.start: State = self._structure.unflatten(ends[:-1])
        self.settings = slice(ends[-1], ends[-1] + 2 * size + 1)
        constants = (len(Geometry._fields) - 2) * size + len(StoppingCriteria._fields)
        self.lengths = self.settings.stop, (size + 1) ** 2, constants

    def pack(self, state: State, geometry: Geometry, pause: Array | float) -> tuple[Array, State]:
        """The array, and the state as views of it, without the padding.

        That is of coordinates that lie on both their bounds, at zero.
        """
        packed, own = np.zeros((self.lengths[0], len(state.status))), slice(len(state.x))
        views = jax.tree.map(lambda x: x[(own,) * (x.ndim - 1)], self.unpack(packed))
        jax.tree.map(_copy, state, views, is_leaf=lambda x: x is None)
        lower, upper = packed[self.settings][:-1].reshape(2, self.size, -1)
        lower[own], upper[own], packed[-1] = geometry.lower, geometry.upper, pause
        return packed, views

    def unpack(self, packed: Array) -> State:
        """Views of the array. `blocked` is a float among them."""
        state: State = self._structure.unflatten(
            packed[place].reshape(*np.shape(like), -1)
            for place, like in zip(self._places, self._like, strict=True)
        )
        return state

    def constants(self, geometry: Geometry, criteria: StoppingCriteria) -> Array:
        """Both as one vector, less the box."""
        padded = np.zeros((len(geometry) - 2, self.size, 1))
        padded[:, : len(geometry.lower)] = geometry[2:]
        return np.append(padded, criteria)

    def sources(self, held: Array) -> Array:
        """Where each entry of a padded bordered matrix is in the problem's own, or -1 for zero."""
        size = len(held)
        own = np.full(self.size + 1, -1)
        own[:size], own[-1] = np.where(held, -1, np.arange(size)), size
        return np.where((own < 0) | (own[:, None] < 0), -1, (size + 1) * own[:, None] + own).ravel()


@functools.cache
def layout_for(size: int) -> StateLayout:
    """The layout of the smallest solver with room for this many coordinates."""
    return StateLayout(size) if size in SIZES else layout_for(size + 1)


def packed_step(kind: CostKind, layout: StateLayout, *arrays: jax.Array) -> jax.Array:
    """The next columns, whether each goes on, and whether what it found needs a second opinion."""
    packed, found, constants = map(from_jax, arrays)
    size, count = layout.size, len(StoppingCriteria._fields)
    settings = packed[layout.settings].reshape(2 * size + 1, -1)
    box = settings[:size], settings[size:-1]
    geometry = Geometry(*box, *constants[:-count].reshape(-1, size, 1))
    flags = ("held", "curved", "open_below", "open_above")
    geometry = geometry._replace(**{name: getattr(geometry, name) != 0 for name in flags})
    before, pause = layout.unpack(packed), packed[-1:].reshape(-1)
    before = before._replace(trial=before.trial._replace(blocked=before.trial.blocked != 0))
    at = NormalEquations.quadratic(found.reshape(size + 1, size + 1, -1))
    state = Solver(NormalEquations(), kind).advance(
        before, at, geometry, StoppingCriteria(*constants[-count:])
    )
    goes_on = (state.status == RUNNING) & (state.steps < pause)
    parts = *jax.tree.leaves(state), settings, goes_on, _may_be_mended(at, before.trial.x, geometry)
    return to_jax(jnp.concatenate([x.reshape(-1, *packed.shape[1:]).astype(float) for x in parts]))


def _may_be_mended(at: solvers.Quadratic, x: Array, geometry: Geometry) -> Array:
    """Whether guarded derivatives, or those from just inside a bound, might make it finite."""
    total = at.cost + at.gradient.sum(axis=0) + at.matrix.sum(axis=0).sum(axis=0)
    is_on_bound = ((x <= geometry.lower) != (x >= geometry.upper)).any(axis=0)
    is_mendable: Array = ~jnp.isfinite(total) & (
        jnp.isfinite(at.cost) | jnp.isnan(at.cost) & is_on_bound
    )
    return is_mendable


@functools.cache
def _source_digest() -> str:
    this = files(__package__) / Path(__file__).name
    return programs.source_digest(this, files(solvers), files(programs))


def _name(kind: CostKind, layout: StateLayout) -> str:
    return repr((kind, layout.size, _source_digest()))


def xla_step(kind: CostKind, layout: StateLayout, width: int) -> XlaStep:
    """The step for this many lanes, from the disk if it is there."""
    step = functools.partial(packed_step, kind, layout)
    return _xla.get(
        (kind, layout.size, width),
        lambda: XlaStep(_name(kind, layout), step, layout.lengths, width),
    )


def native_step(
    kind: CostKind, layout: StateLayout, *, is_wide: bool
) -> NativeIteration | Unsupported:
    """The same for any number of lanes, with the loop about it; or why there is none."""

    def load() -> NativeIteration | Unsupported:
        rehearsal = functools.partial(_rehearsal, kind, layout)
        try:
            return stored_iteration(_name(kind, layout), rehearsal, layout.lengths, is_wide=is_wide)
        except Unsupported as reason:
            return type(reason)(str(reason))  # without the frames of the fit that met it

    return _native.get((kind, layout.size, is_wide), load)


def _rehearsal(kind: CostKind, layout: StateLayout) -> Rehearsal:
    """Two fits on a bound and off it, that start, accept a step and reject one."""
    size, points, noise = layout.size, 4 * layout.size, np.random.default_rng(0)
    with jax.enable_x64(True):
        like = (jax.ShapeDtypeStruct((length,), float) for length in layout.lengths)
        trace = jax.make_jaxpr(functools.partial(packed_step, kind, layout))(*like)
    # A start near zero has a small trust region, so its steps are damped.
    x = noise.uniform(1, 2, (size, 2)) * [1, 1e-3]
    x[0, 0] = 0
    expansions = noise.normal(size=(3, 2, size + 1, points))
    expansions[:, :, -1] *= np.array([1.0, 0.5, 2.0])[:, None, None]
    found = (expansions @ expansions.mT).reshape(3, 2, -1)
    no, far, limits = np.zeros((size, 1)), np.full((size, 1), np.inf), np.finfo(float)
    geometry = Geometry(no, far, no, no + limits.eps, no, far, far, no + 1, no + 1)
    criteria = StoppingCriteria(
        tolerance=1e-8, max_steps=100, eps=limits.eps, underflow=limits.tiny, most_condition=1e9
    )
    states = layout.pack(begin(x, points - size), geometry, np.inf)[0]
    return Rehearsal(trace, states, found, layout.constants(geometry, criteria))


def _copy(source: Array | None, target: Array) -> None:
    if source is not None:
        target[...] = source
