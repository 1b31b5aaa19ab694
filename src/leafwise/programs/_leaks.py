"""Keep tracers out of the objects that a traced function closes over."""

import contextlib
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax

from leafwise.programs._closure import Reached, reachable
from leafwise.tree import PLAIN_TYPES, attributes_of, is_array

_STATELESS = (float, complex, tuple, type, ModuleType, FunctionType, MethodType)


class StandIn:
    """Base of what stands for an array during a trace, as a tracer does."""


class _Saved(NamedTuple):
    """An object or container, and a shallow copy of what it held."""

    holder: Any
    contents: dict[Any, Any] | list[Any]

    def written(self) -> list[Any]:
        """The values that it has gained since."""
        old = set(map(id, _values(self.contents)))
        return [value for value in _values(_contents(self.holder)) if id(value) not in old]

    def restore(self) -> None:
        holder = self.holder
        if isinstance(self.contents, list):
            holder[:] = self.contents
        elif isinstance(holder, dict):
            holder.clear()
            holder.update(self.contents)
        else:
            state = getattr(holder, "__dict__", {})
            for name in attributes_of(holder).keys() - self.contents.keys():
                state.pop(name) if name in state else object.__delattr__(holder, name)
            for name, value in self.contents.items():
                if name in state:
                    state[name] = value
                else:
                    object.__setattr__(holder, name, value)


@contextlib.contextmanager
def without_leaks(reached: Sequence[Reached]) -> Iterator[None]:
    """On exit, put back as it was each object that has had a tracer stored in it.

    A method that fills a cache does that, and the object would be unusable ever after. The whole
    object goes back, since a flag beside the cache may call it valid.
    """
    by_owner: dict[int, dict[int, _Saved]] = {}
    for _, value, _, owner in reached:
        if type(value) in PLAIN_TYPES or isinstance(value, _STATELESS) or is_array(value):
            continue
        if owner is not None or not isinstance(value, dict | list):
            group = by_owner.setdefault(id(value if owner is None else owner), {})
            if id(value) not in group:
                group[id(value)] = _Saved(value, _contents(value))
    try:
        yield
    finally:
        for group in by_owner.values():
            changed = [(saved, new) for saved in group.values() if (new := saved.written())]
            if any(_holds_tracer(new) for _, new in changed):
                for saved in group.values():
                    if not _same(saved.contents, _contents(saved.holder)):
                        saved.restore()


def _contents(holder: Any) -> dict[Any, Any] | list[Any]:
    if isinstance(holder, list):
        return list(holder)
    return dict(holder) if isinstance(holder, dict) else attributes_of(holder)


def _values(contents: dict[Any, Any] | list[Any]) -> list[Any]:
    return list(contents.values()) if isinstance(contents, dict) else contents


def _same(left: dict[Any, Any] | list[Any], right: dict[Any, Any] | list[Any]) -> bool:
    return [*map(id, left), *map(id, _values(left))] == [*map(id, right), *map(id, _values(right))]


def _holds_tracer(values: list[Any]) -> bool:
    found = reachable(None, (("", value) for value in values))
    return any(isinstance(item.value, jax.core.Tracer | StandIn) for item in found)
