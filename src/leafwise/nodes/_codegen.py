"""Loop-free flatten and unflatten for one arrangement of attributes."""

import inspect
import keyword
import linecache
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from jax.tree_util import GetAttrKey

from leafwise.tree import PLAIN_TYPES, check_static, fingerprint, slots_of

Flattened = tuple[tuple[Any, ...], tuple[Any, ...]]


class StaticRule(NamedTuple):
    """Which attributes are static: those with one of these names, or a value of these types."""

    names: frozenset[str]
    types: tuple[type, ...] = ()

    def holds(self, name: str, value: Any) -> bool:
        return name in self.names or isinstance(value, self.types)


class Layout:
    """The traced and the static attribute names of an object. Equal layouts are one object.

    JAX's auxiliary data is `(layout, *static values, *their fingerprints)`: a flat tuple, which it
    compares and hashes without calling back into Python.
    """

    __slots__ = ("keys", "rule", "static", "traced")

    def __init__(self, traced: tuple[str, ...], static: tuple[str, ...], rule: StaticRule) -> None:
        self.traced, self.static, self.rule = traced, static, rule
        self.keys = tuple(map(GetAttrKey, traced))

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_of, (self.traced, self.static, self.rule)

    def __repr__(self) -> str:
        return f"traced={self.traced}, static={self.static}"


_LAYOUTS: dict[Hashable, Layout] = {}


def layout_of(traced: tuple[str, ...], static: tuple[str, ...], rule: StaticRule) -> Layout:
    """The one layout with these names, chosen by this rule."""
    key = traced, static, rule
    return _LAYOUTS.get(key) or _LAYOUTS.setdefault(key, Layout(*key))


def make_flatten(cls: type, layout: Layout, validate: bool) -> Callable[[Any], Flattened]:
    """A function from an instance to its children and auxiliary data."""

    def identify(value: Any, name: str) -> Any:
        if validate:
            check_static(value, f"The static attribute '{name}' of {cls.__name__}")
        return fingerprint(value)

    lines = []
    for i, name in enumerate(layout.static):
        lines += [
            f"s{i} = {_read(cls, name)}",
            f"f{i} = type(s{i})",
            f"if f{i} not in PLAIN: f{i} = identify(s{i}, {name!r})",
        ]
    children = "".join(f"{_read(cls, name)}, " for name in layout.traced)
    aux = "".join(f"{kind}{i}, " for kind in "sf" for i in range(len(layout.static)))
    lines.append(f"return ({children}), (layout, {aux})")
    scope = {"PLAIN": PLAIN_TYPES, "identify": identify, "layout": layout}
    return _define("flatten(obj)", lines, scope, cls)


def make_unflatten(cls: type, layout: Layout) -> Callable[[tuple[Any, ...], Any], Any]:
    """A function from auxiliary data and children to an instance, made without `__init__`."""
    slots = slots_of(cls)
    values = {name: f"c{i}" for i, name in enumerate(layout.traced)}
    lines = [f"[{', '.join(values.values())}] = children", "obj = new(cls)"]
    values |= {name: f"aux[{i + 1}]" for i, name in enumerate(layout.static)}
    if values.keys() - slots:
        lines.append("state = obj.__dict__")
    for name, value in values.items():
        lines.append(
            f"assign(obj, {name!r}, {value})" if name in slots else f"state[{name!r}] = {value}"
        )
    scope = {"cls": cls, "new": object.__new__, "assign": object.__setattr__}
    return _define("unflatten(aux, children)", [*lines, "return obj"], scope, cls)


def _read(cls: type, name: str) -> str:
    if name not in slots_of(cls) and inspect.isdatadescriptor(
        inspect.getattr_static(cls, name, None)
    ):
        return f"obj.__dict__[{name!r}]"  # what a property stores, not what it makes of that
    plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return f"obj.{name}" if plain else f"getattr(obj, {name!r})"


def _define(
    signature: str, lines: list[str], scope: dict[str, Any], cls: type
) -> Callable[..., Any]:
    source = f"def {signature}:\n" + "".join(f"    {line}\n" for line in lines)
    name = signature.partition("(")[0]
    filename = f"<leafwise {name} {cls.__qualname__} {hash(source):x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    exec(compile(source, filename, "exec"), scope)
    function: Callable[..., Any] = scope[name]
    return function
