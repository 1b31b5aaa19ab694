"""Apply a policy to the instances of one class."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from leafwise.errors import LeafwiseValueError, _warn
from leafwise.nodes._codegen import (
    Flattened,
    Layout,
    StaticRule,
    layout_of,
    make_flatten,
    make_unflatten,
)
from leafwise.nodes._notes import DERIVED, ROLES, read_roles, write_roles
from leafwise.tree import PYTHON_NUMBERS, slots_of

_ALIKE = 0.85
"""The similarity of two names that are about one slip of the finger apart."""


class PolicyOptions(NamedTuple):
    """A policy's options, checked. `ignore_keys` includes the keys of `ignore_defaults`."""

    static_keys: frozenset[str]
    ignore_keys: frozenset[str]
    ignore_defaults: tuple[tuple[str, Any], ...]
    static_types: tuple[type, ...]
    validate_static: bool


class Roles:
    """Flattens and rebuilds one class, working out each arrangement of attributes only once."""

    def __init__(self, cls: type, options: PolicyOptions) -> None:
        self._cls, self._options = cls, options
        self._slots = slots_of(cls)
        self._has_only_dict = not self._slots and cls.__dictoffset__ != 0
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        self._field_order = {field.name: i for i, field in enumerate(fields)}
        marked = {field.name for field in fields if field.metadata.get("static")}
        self._rule = StaticRule(options.static_keys | marked, options.static_types)
        self._flatteners: dict[tuple[Any, ...], Callable[[Any], Flattened]] = {}
        self._builders: dict[Layout, Callable[[Any, Any], Any]] = {}
        self._agreeing: set[tuple[Any, ...]] = set()
        self._has_checked_spelling = False

    @property
    def fields(self) -> tuple[str, ...] | None:
        """The attributes that a dataclass declares, apart from ignored ones."""
        if not dataclasses.is_dataclass(self._cls):
            return None
        return tuple(name for name in self._field_order if not self._is_ignored(name))

    @property
    def static_names(self) -> frozenset[str]:
        """The attributes that are static whatever they hold."""
        return self._rule.names

    def flatten(self, obj: Any) -> Flattened:
        """The children and auxiliary data of an instance."""
        if self._has_only_dict:
            state = obj.__dict__
            noted = state.get(ROLES)
        else:
            state, noted = self._state(obj), read_roles(obj)
        if noted:
            key = (*state, *map(type, state.values()), *noted.items())
        else:
            key = (*state, *map(type, state.values()))
        try:
            flatten = self._flatteners[key]
        except KeyError:
            flatten = self._flatteners[key] = self._make_flatten(state, noted or {})
        return flatten(obj)

    def unflatten(self, aux: Any, children: Iterable[Any]) -> Any:
        """An instance whose attributes keep the roles recorded in `aux`."""
        layout = aux[0]
        try:
            build = self._builders[layout]
        except KeyError:
            build = self._builders[layout] = make_unflatten(self._cls, layout)
        children = tuple(children)
        obj = build(aux, children)
        key = (layout, *map(type, children), *map(type, aux))
        if key not in self._agreeing:
            self._note_roles(obj, layout, key)
        for name, default in self._options.ignore_defaults:
            if self._cls.__dictoffset__ or name in self._slots:
                object.__setattr__(obj, name, default() if callable(default) else default)
        return obj

    def arrange(self, traced: Iterable[str], static: Iterable[str]) -> Layout:
        """The layout of these attributes: dataclass fields in order, then the rest sorted."""
        last = len(self._field_order)

        def order(name: str) -> tuple[int, str]:
            return self._field_order.get(name, last), name

        return layout_of(
            tuple(sorted(traced, key=order)), tuple(sorted(static, key=order)), self._rule
        )

    def ignored(self, obj: Any) -> dict[str, Any]:
        """The attributes of an instance that a rebuild drops."""
        state = self._state(obj).items()
        return {k: v for k, v in state if self._is_ignored(k) and k not in (ROLES, DERIVED)}

    def _state(self, obj: Any) -> dict[str, Any]:
        slots = {name: getattr(obj, name) for name in self._slots if hasattr(obj, name)}
        return slots | dict(getattr(obj, "__dict__", {}))

    def _is_ignored(self, name: str) -> bool:
        if name in self._options.ignore_keys or name in (ROLES, DERIVED, "__orig_class__"):
            return True
        return isinstance(inspect.getattr_static(self._cls, name, None), functools.cached_property)

    def _make_flatten(
        self, state: Mapping[str, Any], noted: Mapping[str, bool]
    ) -> Callable[[Any], Flattened]:
        if odd := [name for name in state if not isinstance(name, str)]:
            raise LeafwiseValueError(
                f"{self._cls.__name__} must have string attribute names, but has {odd[0]!r}."
            )
        kept = [name for name in state if not self._is_ignored(name)]
        static = {name for name in kept if noted.get(name, self._rule.holds(name, state[name]))}
        layout = self.arrange(set(kept) - static, static)
        if not self._has_checked_spelling:
            self._has_checked_spelling = True
            self._check_spelling(state, layout)
        return make_flatten(self._cls, layout, self._options.validate_static)

    def _check_spelling(self, state: Mapping[str, Any], layout: Layout) -> None:
        """A key may be for another class, or be set later, so only a near miss is suspect."""
        settings = [
            name
            for name in layout.traced
            if isinstance(state[name], (*PYTHON_NUMBERS, tuple)) or inspect.isroutine(state[name])
        ]
        for key in sorted(self._options.static_keys - state.keys() - set(dir(self._cls))):
            for name in difflib.get_close_matches(key, settings, 1, _ALIKE):
                _warn(
                    f"static_keys names {key!r}, which this {self._cls.__name__} does not have, "
                    f"and its {name!r} is traced.\nIf you meant {name!r}, correct the key. If not, "
                    f"give the class a policy without {key!r}, or set it in __init__."
                )

    def _note_roles(self, obj: Any, layout: Layout, key: tuple[Any, ...]) -> None:
        roles = dict.fromkeys(layout.traced, False) | dict.fromkeys(layout.static, True)
        state = self._state(obj)
        # The rule comes with the layout, since `unflatten_func_class` is not told the policy.
        surprising = {
            n: role for n, role in roles.items() if role != layout.rule.holds(n, state[n])
        }
        if surprising:
            write_roles(obj, surprising)
        else:
            self._agreeing.add(key)
