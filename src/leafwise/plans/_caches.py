"""Find lazy caches that are leaves, because nobody declared them.

A filled cache looks like any other leaf. It gives itself away when it is emptied: the function then
fills it again.
"""

import dataclasses
import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from leafwise.nodes import is_model
from leafwise.plans._compile import CompiledFunction
from leafwise.programs import used_inputs
from leafwise.tree import Node, attributes_of, class_info, is_wrapper, join, key_step, walk


class LazyCache(NamedTuple):
    """An attribute that is a leaf, although the function computes it from other leaves.

    Attributes:
        leaves: The paths of the leaves that it holds.
        fix: A sentence that says how to declare it.
    """

    path: str
    leaves: tuple[str, ...]
    fix: str


class _Empty(enum.Enum):
    """What an attribute may hold before it is filled, as `ignore_defaults` would spell it."""

    ABSENT = ""
    NONE = "None"
    DICT = "dict"
    LIST = "list"
    FALSE = "False"
    TRUE = "True"


_MAKE: dict[_Empty, Callable[[], object]] = {
    _Empty.NONE: lambda: None,
    _Empty.DICT: dict,
    _Empty.LIST: list,
    _Empty.FALSE: lambda: False,
    _Empty.TRUE: lambda: True,
}


class _Field(NamedTuple):
    """An attribute of every instance of a class."""

    cls: type
    name: str


_Resets = dict[_Field, _Empty]
_Place = tuple[str, _Field]
"""An attribute of one instance, with its path."""
_Filled = dict[_Place, set[int]]
"""For each attribute that a call stored arrays in, the inputs that they depend on."""


def classes_in(structure: Any) -> Iterator[type]:
    """The class of each object in a tree structure. Plain containers can hold no lazy cache."""
    if (node := structure.node_data()) is None:
        return
    if not issubclass(node[0], dict | list | tuple | type(None)):
        yield node[0]
    for child in structure.children():
        yield from classes_in(child)


def uncompiled(fn: Any) -> Any:
    """The function inside a compiled one, which would fill the caches of copies out of sight."""
    while isinstance(fn, CompiledFunction | jax.stages.Wrapped) and hasattr(fn, "__wrapped__"):
        fn = fn.__wrapped__
    return fn


def lazy_caches(
    build: Callable[..., Mapping[str, Any]],
    call: Callable[[Mapping[str, Any]], object],
    inputs: Sequence[Any],
    sources: Collection[int],
) -> list[LazyCache]:
    """The undeclared caches in a function's arguments. It traces the function several times.

    Args:
        build: From arrays like `inputs` to new arguments, each by its path.
        call: Calls the function on what `build` gives.
        inputs: Arrays, or their shapes and dtypes.
        sources: Only a cache that is computed from one of the inputs at these positions counts.
    """
    probe = _Probe(build, call, inputs)
    # One cache may be reached only while another is being filled, so search until none is new.
    while any(probe.finds_cache(field, empty) for field, empty in probe.suspects):
        pass
    fed = [place for place, used in probe.filled.items() if not used.isdisjoint(sources)]
    found = [*fed, *(place for place in probe.leaves if place[1] in probe.untraceable)]
    resets = probe.resets | probe.untraceable
    return [
        LazyCache(place[0], probe.leaves[place], _fix(place[1].cls, resets))
        for place in dict.fromkeys(found)
        if place in probe.leaves
    ]


class _Probe:
    """Traces a function on arguments that have some attributes emptied.

    Attributes:
        suspects: Each attribute that could be a cache or its flag, and how it may look when empty.
        leaves: The paths of the leaves of each attribute that has any.
        resets: The attributes that are known to be caches or their flags.
        filled: What the function fills once they are empty.
        untraceable: The caches that are filled by code that cannot be traced.
    """

    def __init__(
        self,
        build: Callable[..., Mapping[str, Any]],
        call: Callable[[Mapping[str, Any]], object],
        inputs: Sequence[Any],
    ) -> None:
        self._build, self._call, self._inputs = build, call, inputs
        self.suspects: dict[tuple[_Field, _Empty], None] = {}
        self.leaves: dict[_Place, tuple[str, ...]] = {}
        self.resets: _Resets = {}
        self.filled: _Filled = {}
        self.untraceable: _Resets = {}
        self._always: _Filled | None = None
        jax.eval_shape(lambda *arrays: self._survey(build(*arrays)), *inputs)

    def _survey(self, arguments: Mapping[str, Any]) -> None:
        for node in _objects(arguments):
            for name, value in attributes_of(node.value).items():
                field, child = _Field(node.kind, name), node.children.get(key_step(name))
                if child is not None and (leaves := child.leaves()):
                    self.leaves[child.path, field] = tuple(leaf.path for leaf in leaves)
                elif type(value) is not bool:
                    continue
                if _may_be_written(field):
                    self.suspects |= {(field, empty): None for empty in _empties(value)}

    def finds_cache(self, field: _Field, empty: _Empty) -> bool:
        """Whether emptying this attribute too makes the function fill more. If so, note it."""
        if field in self.resets or field in self.untraceable:
            return False
        resets = self.resets | {field: empty}
        try:
            filled = self._filled_after(resets)
            # What is filled along with it must not need its old value, as an update would.
            new = [other for _, other in filled if other not in resets]
            if others := dict.fromkeys(new, _Empty.NONE):
                resets |= others
                filled = self._filled_after(resets)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
            # The function went on to compute with NumPy or math, which no trace can follow. A
            # public attribute could be an option that chose that, but a private one is a cache.
            if field.name.startswith("_") and empty not in (_Empty.FALSE, _Empty.TRUE):
                self.untraceable[field] = empty
            return False
        except Exception:  # the function needs the attribute, so it is no cache
            return False
        if filled.keys() <= self.filled.keys():
            return False
        self.resets, self.filled = resets, filled
        return True

    def _filled_after(self, resets: _Resets) -> _Filled:
        found = self._trace(resets)
        if found and self._always is None:
            self._always = self._trace({})
        return {place: used for place, used in found.items() if place not in (self._always or ())}

    def _trace(self, resets: _Resets) -> _Filled:
        places: list[_Place] = []

        def stored(*arrays: Any) -> list[Any]:
            arguments = self._build(*arrays)
            objects = list(_objects(arguments))
            for node in objects:
                for (cls, name), empty in resets.items():
                    if node.kind is cls and name in attributes_of(node.value):
                        _reset(node.value, name, empty)
            before = [_tracers(node) for node in objects]
            self._call(arguments)
            new = []
            for node, old in zip(objects, before, strict=True):
                for (name, identity), tracer in _tracers(node).items():
                    if (name, identity) not in old:
                        places.append((join(node.path, key_step(name)), _Field(node.kind, name)))
                        new.append(tracer)
            return new

        closed = jax.make_jaxpr(stored)(*self._inputs)
        found: _Filled = {}
        for place in dict.fromkeys(places):
            used = used_inputs(closed, [i for i, other in enumerate(places) if other == place])
            found[place] = {i for i, is_used in enumerate(used) if is_used}
        return found


def _objects(arguments: Mapping[str, Any]) -> Iterator[Node]:
    nodes = (node for path, tree in arguments.items() for node in walk(tree, path=path).nodes())
    for node in nodes:
        is_container = node.value is None or isinstance(node.value, dict | list | tuple)
        if not (node.is_leaf or is_container or is_wrapper(node.value)):
            yield node


def _tracers(node: Node) -> dict[tuple[str, int], Any]:
    """The tracers in each attribute that is not ignored, but not those of objects within it."""
    state = attributes_of(node.value)
    info = class_info(node.kind)
    kept = info.split(node.value).traced if info else state
    return {
        (name, id(leaf)): leaf
        for name, value in kept.items()
        for leaf in jax.tree.leaves(value, lambda x: not isinstance(x, dict | list | tuple))
        if isinstance(leaf, jax.core.Tracer)
    }


def _may_be_written(field: _Field) -> bool:
    """False for the ordinary fields of a frozen class, which spares most models every trace."""
    params = getattr(field.cls, "__dataclass_params__", None)
    if params is None or not params.frozen or field.name.startswith("_"):
        return True
    declared = next((f for f in dataclasses.fields(field.cls) if f.name == field.name), None)
    if declared is None:
        return True
    return not declared.init or declared.default is None or declared.default_factory in (dict, list)


def _empties(value: Any) -> list[_Empty]:
    if type(value) is bool:
        return [_Empty.FALSE if value else _Empty.TRUE]
    container = [e for e in (_Empty.DICT, _Empty.LIST) if isinstance(value, type(_MAKE[e]()))]
    return [_Empty.ABSENT, _Empty.NONE, *container]


def _reset(obj: Any, name: str, empty: _Empty) -> None:
    if empty is _Empty.ABSENT:
        object.__delattr__(obj, name)
    else:
        object.__setattr__(obj, name, _MAKE[empty]())


def _fix(cls: type, resets: _Resets) -> str:
    if class_info(cls) is None:
        return "Compute it in a property, and do not store it."
    if is_model(cls):
        return "Replace the field with a @leafwise.derived property."
    own = {field.name: empty for field, empty in resets.items() if field.cls is cls}
    absent = [name for name, empty in own.items() if empty is _Empty.ABSENT]
    defaults = [f"{name!r}: {empty.value}" for name, empty in own.items() if name not in absent]
    options = [f"ignore_keys={absent}"] if absent else []
    options += [f"ignore_defaults={{{', '.join(defaults)}}}"] if defaults else []
    return (
        f"Add {', '.join(options)} to the policy of {cls.__name__}, or replace it with a "
        "@leafwise.derived property."
    )
