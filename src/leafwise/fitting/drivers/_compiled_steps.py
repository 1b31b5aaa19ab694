"""A step by the normal equations, compiled. It knows only vectors, so it is kept on disk."""

import functools
import itertools
from importlib.resources import files
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise import programs, solvers
from leafwise.programs import (
    Cache,
    Faulty,
    InPlaceProgram,
    Rehearsal,
    compile_solver,
    stored_in_place,
    stored_xla,
)
from leafwise.solvers import (
    Array,
    CostKind,
    Geometry,
    Normal,
    Solver,
    State,
    StoppingCriteria,
    begin,
)

SIZES = (4, 6, 8, 12, 16, 24, 32)
"""The numbers of coordinates that solvers are compiled for. A problem is padded to the next."""

MAX_NATIVE_SIZE = 12
"""Native code is written out in full, so it grows as the cube of the size."""

_xla = Cache[jax.stages.Compiled](4 * len(SIZES))
_native = Cache[InPlaceProgram | str](4 * len(SIZES))
"""Each step, or the fault that it showed, so that it is not compiled again."""


class Layout:
    """A state as the rows of one array, which costs one transfer rather than twenty.

    Attributes:
        start: The first row of each of its parts.
        lengths: Those of a state, a bordered matrix, and the geometry with the limits.
    """

    def __init__(self, size: int) -> None:
        state = begin(np.zeros(size), 0)
        state = state._replace(at=state.at._replace(matrix=np.zeros((size, size))))
        self._structure: Any
        self._like, self._structure = jax.tree.flatten(state)
        ends = list(itertools.accumulate((np.size(x) for x in self._like), initial=0))
        self._places, self.rows = [slice(*pair) for pair in itertools.pairwise(ends)], ends[-1]
        self.size = size
        self.start: State = self._structure.unflatten(ends[:-1])
        self.lengths = (
            self.rows,
            (size + 1) ** 2,
            len(Geometry._fields) * size + len(StoppingCriteria._fields),
        )

    def unpack(self, packed: Array) -> State:
        """Views of the array. `blocked` is a float among them."""
        state: State = self._structure.unflatten(
            packed[place].reshape(*np.shape(like), -1)
            for place, like in zip(self._places, self._like, strict=True)
        )
        return state


@functools.cache
def layout_for(size: int) -> Layout:
    """That of the smallest solver with room for this many coordinates."""
    return Layout(size) if size in SIZES else layout_for(size + 1)


def _advance(
    kind: CostKind, layout: Layout, packed: Array, found: Array, constants: Array
) -> Array:
    """`constants` holds the geometry and then the limits."""
    size, count = layout.size, len(StoppingCriteria._fields)
    geometry = Geometry(*constants[:-count].reshape(-1, size, 1))
    flags = ("held", "curved", "open_below", "open_above")
    state = layout.unpack(packed)
    state = Solver(Normal(), kind).advance(
        state._replace(trial=state.trial._replace(blocked=state.trial.blocked != 0)),
        Normal.quadratic(found.reshape(size + 1, size + 1, -1)),
        geometry._replace(**{name: getattr(geometry, name) != 0 for name in flags}),
        StoppingCriteria(*constants[-count:]),
    )
    rows = [x.reshape(-1, *packed.shape[1:]).astype(float) for x in jax.tree.leaves(state)]
    return jnp.concatenate(rows)


@functools.cache
def _source_digest() -> str:
    this = files(__package__) / Path(__file__).name
    return programs.source_digest(this, files(solvers), files(programs))


def host() -> jax.Device:
    """Where solvers run."""
    return jax.local_devices(backend="cpu")[0]


def xla_step(kind: CostKind, layout: Layout, width: int) -> jax.stages.Compiled:
    """From the states above the bordered matrices, and the constants, to the next states."""

    def advance(pool: Array, constants: Array) -> Array:
        return _advance(kind, layout, pool[: layout.rows], pool[layout.rows :], constants)

    def make() -> jax.stages.Compiled:
        sharding = jax.sharding.make_single_device_sharding(host())
        shapes = (sum(layout.lengths[:2]), width), layout.lengths[2:]
        like = (jax.ShapeDtypeStruct(shape, float, sharding=sharding) for shape in shapes)
        return compile_solver(jax.jit(advance).lower(*like), width)

    def load() -> jax.stages.Compiled:
        with jax.enable_x64(True), jax.default_device(None):
            return stored_xla(repr((kind, layout.size, width, _source_digest())), host(), make)

    return _xla.get((kind, layout.size, width), load)


def _rehearsal(kind: CostKind, layout: Layout) -> Rehearsal:
    """Two fits on a bound and off it, that start, accept a step and reject one."""
    size, points, noise = layout.size, 4 * layout.size, np.random.default_rng(0)
    with jax.enable_x64(True):
        like = (jax.ShapeDtypeStruct((length,), float) for length in layout.lengths)
        trace = jax.make_jaxpr(functools.partial(_advance, kind, layout))(*like)
    # A start near zero has a small trust region, so its steps are damped.
    start = begin(noise.uniform(1, 2, (size, 2)) * [1, 1e-3], points - size)
    start.x[0, 0] = 0
    start = start._replace(at=start.at._replace(matrix=np.zeros((size, size, 2))))
    states = np.concatenate([x.reshape(-1, 2) for x in jax.tree.leaves(start)]).T.copy()
    expansions = noise.normal(size=(3, 2, size + 1, points))
    expansions[:, :, -1] *= np.array([1.0, 0.5, 2.0])[:, None, None]
    found = (expansions @ expansions.mT).reshape(3, 2, -1).mT
    no, far, limits = np.zeros(size), np.full(size, np.inf), np.finfo(float)
    geometry = Geometry(no, far, no, no + limits.eps, no, far, far, no + 1, no + 1)
    criteria = StoppingCriteria(
        tolerance=1e-8, max_steps=100, eps=limits.eps, underflow=limits.tiny, most_condition=1e9
    )
    return Rehearsal(trace, states, found, np.append(geometry, criteria))


def native_step(kind: CostKind, layout: Layout, *, is_wide: bool) -> InPlaceProgram:
    """As `xla_step`, in place and for any number of lanes."""

    def load() -> InPlaceProgram | str:
        name = repr((kind, layout.size, _source_digest()))
        rehearsal = functools.partial(_rehearsal, kind, layout)
        try:
            return stored_in_place(name, rehearsal, layout.lengths, is_wide=is_wide)
        except Faulty as fault:
            return str(fault)

    if isinstance(found := _native.get((kind, layout.size, is_wide), load), str):
        raise Faulty(found)
    return found
