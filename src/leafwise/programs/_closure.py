"""What a function can read apart from its arguments."""

import contextlib
import functools
import itertools
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from leafwise.tree import PLAIN_TYPES, attributes_of, join, key_step

# Every capture and every fit pays for the walk, so it is bounded, and no one container may use it
# all up. A long list is nearly always data, of which the first items are typical.
_MAX_VALUES = 5_000
_MAX_ITEMS = 200

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_SCALARS = PLAIN_TYPES | {float, complex}
_ARRAYS = (np.ndarray, np.generic, jax.Array)


class Reached(NamedTuple):
    """A value that a function can read.

    Attributes:
        is_named: Whether the function's code mentions every attribute on the way to it.
        owner: The outermost object that has it among its attributes, at any depth; or None.
    """

    path: str
    value: Any
    is_named: bool = True
    owner: Any = None


def reachable(function: Any, others: Iterable[tuple[str, Any]] = ()) -> list[Reached]:
    """All that `function` and these other values hold, named values first and then nearest first.

    It follows variables, defaults, containers, attributes, methods and wrappers. It does not look
    into the functions, classes and modules of installed libraries, unless `function` is from one.
    """
    return _Walk([Reached("", function), *itertools.starmap(Reached, others)]).run()


class _Walk:
    """A breadth-first search that puts off attributes until some code is seen to mention them."""

    def __init__(self, roots: list[Reached]) -> None:
        self._queue = deque(roots)
        self._waiting: dict[str, list[Reached]] = {}
        self._names = {"__call__"}
        self._namespaces: list[tuple[Reached, Any]] = []
        self._seen: set[int] = set()
        self._home: str | None = None

    def run(self) -> list[Reached]:
        found: list[Reached] = []
        while len(found) < _MAX_VALUES and (self._queue or self._release_unnamed()):
            found.append(item := self._queue.popleft())
            value = item.value
            is_end = type(value) in _SCALARS or isinstance(value, _ARRAYS)
            if not is_end and id(value) not in self._seen:
                self._seen.add(id(value))
                self._open(item)
        return found

    def _release_unnamed(self) -> bool:
        waiting, self._waiting = self._waiting, {}
        self._queue += (x._replace(is_named=False) for items in waiting.values() for x in items)
        return bool(self._queue)

    def _open(self, item: Reached) -> None:
        path, value = item.path, item.value
        if isinstance(value, dict):
            self._add_items(item, list(itertools.islice(value.items(), _MAX_ITEMS)))
        elif isinstance(value, list | tuple):
            steps = getattr(value, "_fields", range(_MAX_ITEMS))
            self._add_items(item, zip(steps, value, strict=False))
        elif isinstance(value, FunctionType):
            self._open_function(item, value)
        elif isinstance(value, MethodType):
            self._add(item, f"{path}()" if path else "", value.__func__)
            self._add(item, path or "self", value.__self__)
        elif isinstance(value, functools.partial):
            self._add(item, path, value.func)
            for i, argument in enumerate(value.args):
                self._add(item, join(path, f".args[{i}]"), argument)
            self._add_items(item, value.keywords.items())
        elif isinstance(value, ModuleType):
            if self._is_own(value.__name__):
                self._add_namespace(item, value)
        elif isinstance(value, type):
            self._open_class(item, value)
        else:
            self._open_object(item)

    def _open_function(self, item: Reached, function: FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if "__wrapped__" in vars(function):
            self._add(item, item.path, vars(function)["__wrapped__"])
        else:
            self._home = self._home or module
        if not self._is_own(module):
            return
        code = function.__code__
        names = _names_in(code)
        self._mention(names)
        positional = reversed(code.co_varnames[: code.co_argcount])
        variables = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        variables |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                variables[name] = cell.cell_contents
        scope = function.__globals__
        found = [*variables.items(), *((name, scope[name]) for name in names if name in scope)]
        self._queue += (Reached(name, value, item.is_named) for name, value in found)

    def _open_class(self, item: Reached, cls: type) -> None:
        for base in cls.__mro__:
            if self._is_own(base.__module__):
                self._add_namespace(item, base)

    def _open_object(self, item: Reached) -> None:
        value, kind = item.value, type(item.value)
        state = attributes_of(value)
        if "__wrapped__" in state:
            self._add(item, item.path, state["__wrapped__"])
            if not isinstance(value, jax.custom_jvp | jax.custom_vjp):
                return
            self._mention(("jvp", "fwd", "bwd"))
        elif "__func__" in state and "__self__" in state:  # a method as Equinox binds it
            self._add(item, item.path, MethodType(state["__func__"], state["__self__"]))
            return
        if callable(value) and not item.path:
            self._home = self._home or kind.__module__
        if kind.__module__.partition(".")[0] in ("pandas", "logging"):  # all internals, and many
            return
        path = item.path or "self"
        owner = value if item.owner is None else item.owner
        for name, attribute in itertools.islice(state.items(), _MAX_ITEMS):
            part = Reached(join(path, key_step(name)), attribute, item.is_named, owner)
            if name in self._names:
                self._queue.append(part)
            else:
                self._waiting.setdefault(name, []).append(part)
        if id(kind) not in self._seen:
            self._seen.add(id(kind))
            self._open_class(Reached(kind.__name__, kind, item.is_named), kind)

    def _add(self, parent: Reached, path: str, value: Any) -> None:
        self._queue.append(Reached(path, value, parent.is_named, parent.owner))

    def _add_items(self, parent: Reached, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in items:
            self._add(parent, join(parent.path, key_step(key)), value)

    def _add_namespace(self, item: Reached, namespace: type | ModuleType) -> None:
        self._namespaces.append((item, vars(namespace)))
        self._add_members(item, vars(namespace), self._names)

    def _add_members(self, item: Reached, members: Any, names: set[str]) -> None:
        for name in sorted(names & members.keys()):
            for value in _behind_descriptor(members[name]):
                self._queue.append(Reached(join(item.path, key_step(name)), value, item.is_named))

    def _mention(self, names: Iterable[str]) -> None:
        new = set(names) - self._names
        self._names |= new
        for name in sorted(new & self._waiting.keys()):
            self._queue += self._waiting.pop(name)
        for item, members in self._namespaces:
            self._add_members(item, members, new)

    def _is_own(self, module: str | None) -> bool:
        return module == self._home or not is_library(module or "")


@functools.lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    """Whether a module is installed code, and not the user's own."""
    package = module.partition(".")[0]
    if package == "leafwise" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return isinstance(file, str) and file.startswith(_INSTALLED)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for c in code.co_consts if isinstance(c, CodeType) for name in _names_in(c))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _behind_descriptor(member: Any) -> Iterator[Any]:
    if isinstance(member, property):
        yield member.fget
    elif isinstance(member, functools.cached_property):
        yield member.func
    elif isinstance(member, staticmethod | classmethod):
        yield member.__func__
    else:
        yield member
