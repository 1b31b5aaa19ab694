"""Choose the fastest way in which a function can take part in a trace."""

import contextlib
import contextvars
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from leafwise.data import is_container
from leafwise.errors import LeafwiseError
from leafwise.functions._array import TracedArray, node_of
from leafwise.functions._differences import Differences, Limits
from leafwise.functions._opaque import ConcreteCaller, NamedLeaf, opaque_call
from leafwise.functions._origins import is_ours, is_plain_python, obstacle
from leafwise.functions._recording import RecordedNode, Recording, Untraceable, as_operand
from leafwise.programs import reachable, to_host, without_leaks
from leafwise.tree import flatten, is_array, is_random_key, plain_numpy


class Trust(enum.IntEnum):
    """Which traces are taken on trust, of a function that was not written for JAX."""

    JAX_TRACERS = 0
    """Even that by JAX's tracers, for which `a += b` does not change an alias of `a`."""
    STAND_INS = 1
    NONE = 2


@dataclasses.dataclass
class Calls:
    """What is known for the calls in one trace, and how they were made.

    Attributes:
        limits: Gives, by path, those of each leaf that has a free or tied entry.
        row_limits: By path, a tracer of a row's own lower limits and then its upper ones.
        is_claim: Whether the trace has yet to be compared with what a function really does.
        is_all_jax: Whether every function took JAX's own tracers.
        differences: One for each call that could not be traced.
        why: What kept the first of those from it.
    """

    limits: Callable[[], Mapping[str, Limits]] = dict
    trust: Trust = Trust.JAX_TRACERS
    row_limits: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_claim: bool = False
    is_all_jax: bool = True
    differences: list[Differences] = dataclasses.field(default_factory=list)
    why: str = ""
    known: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)


_calls = contextvars.ContextVar[Calls | None]("calls", default=None)


@contextlib.contextmanager
def calling(calls: Calls) -> Iterator[Calls]:
    """Have every `call` in this block go by `calls`, and report to it."""
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)
        calls.known.clear()
        calls.row_limits.clear()


def knowing(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Say of some tracers which values they will always have, so that NumPy can work on those."""
    if calls := _calls.get():
        calls.known |= {id(tracer): (tracer, value) for tracer, value in pairs}


def call(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    *,
    example: Callable[[], Sequence[Any]] | None = None,
    returns: Any = None,
    holds: Any = None,
) -> Any:
    """`function(*arguments.values())`, where any of their leaves may be tracers.

    Args:
        arguments: Each by its path.
        example: Gives concrete arguments, with which to learn what the function returns.
        returns: In place of that, arrays of the shapes that it returns.
        holds: The user's own callable, if the function only wraps it.
    """
    calls, given, own = _calls.get() or Calls(), tuple(arguments.values()), holds or function
    if is_ours(own):
        return function(*given)
    structure: Any
    leaves, structure = jax.tree.flatten(given)

    def on(leaves: Sequence[Any]) -> Any:
        return function(*structure.unflatten(leaves))

    concretely = ConcreteCaller(on)
    if not any(map(_is_tracer, leaves)):
        with jax.ensure_compile_time_eval():
            return concretely(leaves)
    reached = reachable(own, (("", x) for x in leaves if not is_array(x)))
    is_plain, failure = is_plain_python(reached, given), None
    if calls.trust == Trust.JAX_TRACERS or not is_plain:
        try:
            with without_leaks(reached):
                found = function(*given)
            if any(hasattr(x, "dims") for x in jax.tree.leaves(found)):
                raise Untraceable("xarray wraps a traced value")
        except LeafwiseError:
            if not is_plain:
                raise
        except Exception as error:  # the function's own exceptions show when it is really called
            failure = error
        else:
            calls.is_claim |= is_plain
            return found
    calls.is_all_jax = False
    if calls.trust < Trust.NONE:
        try:
            with without_leaks(reached):
                found = _with_stand_ins(on, [_known(x, calls) for x in leaves])
        except Exception as error:
            failure = error
        else:
            calls.is_claim = True
            return found
    if example:
        with jax.ensure_compile_time_eval():
            returns = concretely(jax.tree.leaves(tuple(example())))
    paths = [x.path for path, tree in arguments.items() for x in flatten(tree, path)[0]]
    known = [NamedLeaf(path, _known(x, calls)) for path, x in zip(paths, leaves, strict=True)]
    found, differences = opaque_call(concretely, known, returns, calls.limits(), calls.row_limits)
    differences.gaps = _gaps([*(x.value for x in known), *(x.value for x in reached if x.is_named)])
    calls.differences.append(differences)
    calls.why = calls.why or (
        obstacle(failure)
        if failure and calls.trust < Trust.NONE
        else "a trace of the function gives other values than the function itself"
    )
    return found


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _known(leaf: Any, calls: Calls) -> Any:
    """A copy of a leaf's value in NumPy, if it has just one. Otherwise the leaf."""
    value = calls.known[id(leaf)][1] if id(leaf) in calls.known else leaf
    if _is_tracer(value) or not is_array(leaf) or is_random_key(value):
        return value
    return np.array(
        plain_numpy(to_host(value) if isinstance(value, jax.Array) else value), leaf.dtype
    )


def _gaps(values: Iterable[Any]) -> int:
    """How many numbers are missing in the arrays and tables among these values."""
    count = 0
    for value in values:
        if (is_array(value) or is_container(value)) and not _is_tracer(value):
            with contextlib.suppress(TypeError, ValueError):  # it holds something else
                numbers = plain_numpy(value) if is_array(value) else np.asarray(value, float)
                count += int(np.isnan(numbers).sum())
    return count


def _with_stand_ins(on: Callable[[Sequence[Any]], Any], leaves: Sequence[Any]) -> Any:
    recording, structures = Recording(), list[Any]()
    given = [recording.node(x) if is_array(x) and not is_random_key(x) else x for x in leaves]

    def run() -> list[RecordedNode]:
        returned = on(
            [TracedArray(recording, x) if isinstance(x, RecordedNode) else x for x in given]
        )
        outputs, structure = jax.tree.flatten(returned, lambda x: isinstance(x, TracedArray))
        structures.append(structure)
        if structure != structures[0] or not outputs:
            recording.refuse("its branches return different things")
        return [node_of(recording, output) for output in outputs]

    outputs = recording.over_branches(run)
    return structures[0].unflatten(map(as_operand, outputs))
