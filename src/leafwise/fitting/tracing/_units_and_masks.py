"""Quantities that reach JAX without being leaves: from a closure, a table or another object.

A function may hold a quantity and use only its `.value`, and a trace looks the same either way. So
when one is within reach, the function is watched, to see if it hands the quantity itself to JAX.
"""

import contextlib
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from leafwise.data import as_array, may_hide_a_mask
from leafwise.errors import LeafwiseError
from leafwise.fitting.tracing._inputs import Input, Inputs
from leafwise.programs import reachable
from leafwise.tree import Meaning, is_concrete, is_instance, join, key_step, meaning_of, quoted

_SHAPE_ONLY = frozenset({"empty_like", "full_like", "ones_like", "zeros_like", "shape", "size"})
"""Functions of JAX that read none of their first argument's numbers."""

_MOST_ITEMS = 50
"""How many are taken from one container, so that a long list does not use up the search."""

_MASK = Meaning("a masked array", "Pass it in args by itself, where masked values become NaN.")


@contextlib.contextmanager
def guarding_meaning(function: Callable[..., Any], inputs: Inputs) -> Iterator[None]:
    """Refuse a trace, made in this block, that drops the unit or mask of something unseen."""
    held = [(name, x) for name, x in _reachable(function, inputs) if _meaning(x)]
    if not held:
        yield
        return
    handed: list[Any] = []
    try:
        with _watching(handed):
            yield
    except (TypeError, ValueError) as error:
        suspects = list(filter(_meaning, handed)) or [x for _, x in held if _is_about(error, x)]
        for blamed in suspects:
            if _loses_meaning(blamed, handed):
                raise _refusal(blamed, held) from error
        raise
    for blamed in filter(_meaning, {id(x): x for x in handed}.values()):
        if _loses_meaning(blamed, handed):
            raise _refusal(blamed, held)


def name_of(function: Callable[..., Any], inputs: Inputs, captured: Input) -> str:
    """The variable that holds an array which a trace captured, if it can be found."""
    array = captured.value
    for name, value in _reachable(function, inputs):
        is_copy = type(value) is type(array) is np.ndarray and value.shape == array.shape
        if value is array or (is_copy and np.array_equal(value, array, equal_nan=True)):
            return name
    return captured.path


def _meaning(value: Any) -> Meaning | None:
    return meaning_of(value) or (_MASK if may_hide_a_mask(value) else None)


def _loses_meaning(value: Any, handed: Sequence[Any]) -> bool:
    """A mask is not lost if it hides only NaN, or if the function hands it to JAX as well."""
    if meaning_of(value):
        return True
    array = as_array(value, "The array")  # a lazy array shows its mask only when it is read
    mask = np.ma.getmaskarray(array)
    if array.dtype.names or np.isnan(np.asarray(array)[mask]).all():
        return False
    return not any(
        np.array_equal(x, mask) or np.array_equal(x, ~mask) for x in filter(_is_flags, handed)
    )


def _is_flags(value: Any) -> bool:
    return (type(value) is np.ndarray or is_concrete(value)) and value.dtype == bool


def _refusal(value: Any, held: list[tuple[str, Any]]) -> LeafwiseError:
    names = [quoted(name) for name, x in held if x is value]
    among = ", ".join(quoted(name) for name, _ in held[:3])
    subject = f"{names[0]}, which the function uses," if names else f"A value made from {among}"
    meaning = _meaning(value)
    assert meaning is not None
    return meaning.refusal(subject)


def _is_about(error: BaseException, value: Any) -> bool:
    """Whether an error names this value's class, or was raised by its library."""
    library = type(value).__module__.partition(".")[0]
    text = str(error).partition("\n")[0]
    if f"'{type(value).__name__}'" in text or f"returned a {type(value).__name__} " in text:
        return "unxt" not in text
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    modules = {_module(frame).partition(".")[0] for frame, _ in frames}
    return library in modules and "unxt" not in modules


def _module(frame: types.FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


@contextlib.contextmanager
def _watching(handed: list[Any]) -> Iterator[None]:
    """Collect the meaningful arrays and the masks that JAX gets. Does nothing under a profiler.

    The hook belongs to this thread alone.
    """

    def on_event(frame: types.FrameType, event: str, _: Any) -> None:
        if event != "call" or not (module := _module(frame)).startswith("jax."):
            return
        # Mapping over a tree and testing a type convert nothing.
        if "tree" in module or frame.f_code.co_name == "__instancecheck__":
            return
        if not _module(frame.f_back).startswith(("jax.", "leafwise.")):
            given = list(frame.f_locals.values())[frame.f_code.co_name in _SHAPE_ONLY :]
            handed.extend(x for x in _arrays_in(given) if _meaning(x) or _is_flags(x))

    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(on_event)
    try:
        yield
    finally:
        if sys.getprofile() is on_event:  # the function may have started a profiler
            sys.setprofile(None)


def _arrays_in(value: Any, depth: int = 4) -> Iterator[Any]:
    """The arrays among a call's arguments, which may be packed, and may be lists of arrays."""
    if hasattr(type(value), "__array__"):
        yield value
    elif depth and type(value) in (list, tuple, dict):
        for item in itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS):
            yield from _arrays_in(item, depth - 1)


def _reachable(function: Callable[..., Any], inputs: Inputs) -> Iterator[tuple[str, Any]]:
    """What the function can read besides its traced arguments, by name."""
    static = [(x.path, x.value) for x in (*inputs.model, *inputs.args) if not x.is_traced]
    for path, value, _, _ in reachable(function, static):
        yield path, value
        if is_instance(value, "astropy.table", "Table"):
            yield from ((join(path, key_step(name)), x) for name, x in value.columns.items())
