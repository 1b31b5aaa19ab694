"""`PytreePolicy`: make ordinary, mutable classes pytrees."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar, cast, overload

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.nodes._codegen import Flattened
from leafwise.nodes._register import check_class, check_identity, register_class, set_identity
from leafwise.nodes._roles import PolicyOptions, Roles
from leafwise.tree import fingerprint

T = TypeVar("T")
Keys = str | Iterable[str]
Types = type | Iterable[type]
Flatteners = tuple[Callable[[Any], Flattened], Callable[[Any, Iterable[Any]], T]]


@dataclasses.dataclass(frozen=True, init=False)
class PytreePolicy:
    """Makes an ordinary class a pytree, by saying which attributes are static or ignored.

    Static attributes are hashable configuration, and a new value compiles a new program. Ignored
    ones are caches, which are dropped whenever JAX rebuilds the object, as `jit` and `grad` do. All
    others are traced: they hold the arrays that JAX works on.

    A policy is immutable, and many classes can share one. A `functools.cached_property` is always
    ignored.

    Args:
        static_keys: Attributes that are static whatever they hold. A lone string is one key.
        ignore_keys: Recomputable caches. Without a default they are absent after a rebuild.
        ignore_defaults: What ignored attributes hold after a rebuild; these keys are ignored too.
            A callable is a factory, called for each rebuild.
        static_types: An attribute that holds one of these types is static.
        validate_static: Whether to refuse static values that are unhashable or unequal to
            themselves, such as lists and NaN.
    """

    static_keys: tuple[str, ...]
    ignore_keys: tuple[str, ...]
    ignore_defaults: Mapping[str, Any] = dataclasses.field(hash=False)
    static_types: tuple[type, ...]
    validate_static: bool

    def __init__(
        self,
        static_keys: Keys = (),
        ignore_keys: Keys = (),
        ignore_defaults: Mapping[str, Any] | None = None,
        static_types: Types = (str, bool),
        validate_static: bool = True,
    ) -> None:
        defaults = _checked_defaults(ignore_defaults)
        static = _checked_keys(static_keys, "static_keys")
        ignored = tuple(dict.fromkeys((*_checked_keys(ignore_keys, "ignore_keys"), *defaults)))
        if both := sorted(set(static) & set(ignored)):
            raise LeafwiseValueError(
                f"{', '.join(map(repr, both))} cannot be both static and ignored.\n"
                "Keep configuration in static_keys, and caches in ignore_keys."
            )
        vars(self).update(
            static_keys=static,
            ignore_keys=ignored,
            ignore_defaults=MappingProxyType(defaults),
            static_types=_checked_types(static_types),
            validate_static=bool(validate_static),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        keys = self.static_keys, self.ignore_keys
        return type(self), (
            *keys,
            dict(self.ignore_defaults),
            self.static_types,
            self.validate_static,
        )

    @overload
    def register(
        self, myclass: type[T], *, name: str | None = ..., version: int = ...
    ) -> type[T]: ...
    @overload
    def register(
        self, *, name: str | None = ..., version: int = ...
    ) -> Callable[[type[T]], type[T]]: ...
    def register(self, myclass: Any = None, *, name: str | None = None, version: int = 1) -> Any:
        """Register a class with JAX and return it, so that this can decorate.

        Subclasses are not registered with it. `name` and `version` are as for `model`.
        """
        check_identity(name, version)
        if myclass is None:
            return functools.partial(self.register, name=name, version=version)
        roles = self._roles(myclass)
        register_class(
            myclass,
            roles.flatten,
            roles.unflatten,
            arrange=roles.arrange,
            ignored=roles.ignored,
            fields=roles.fields,
            static_names=roles.static_names,
        )
        set_identity(myclass, name, version)
        return myclass

    def flatten(self, obj: Any) -> Flattened:
        """The traced attributes of `obj`, and hashable auxiliary data that holds the rest."""
        return self._roles(type(obj)).flatten(obj)

    def unflatten(self, aux_data: Any, children: Iterable[Any], myclass: type[T]) -> T:
        """Rebuild an instance from what `flatten` gave, without calling `__init__`."""
        return cast(T, self._roles(myclass).unflatten(aux_data, children))

    def make_flatteners(self, myclass: type[T]) -> Flatteners[T]:
        """The pair of functions that `jax.tree_util.register_pytree_node` takes."""
        roles = self._roles(myclass)
        return roles.flatten, roles.unflatten

    def _roles(self, cls: type) -> Roles:
        defaults = tuple(self.ignore_defaults.items())
        options = PolicyOptions(
            frozenset(self.static_keys),
            frozenset(self.ignore_keys),
            defaults,
            self.static_types,
            self.validate_static,
        )
        if not isinstance(cls, type):
            check_class(cls)
        return _roles_for(cls, options, fingerprint(defaults))


@functools.lru_cache(maxsize=1024)
def _roles_for(cls: type, options: PolicyOptions, default_types: Hashable) -> Roles:
    check_class(cls)
    return Roles(cls, options)


def flatten_func(
    obj: Any,
    *,
    static_keys: Keys = (),
    ignore_keys: Keys = (),
    static_types: Types = (str, bool),
    validate_static: bool = True,
) -> Flattened:
    """`PytreePolicy.flatten` without making a policy: returns `(children, aux_data)`."""
    return PytreePolicy(static_keys, ignore_keys, None, static_types, validate_static).flatten(obj)


def unflatten_func_class(
    aux_data: Any,
    children: Iterable[Any],
    myclass: type[T],
    *,
    ignore_defaults: Mapping[str, Any] | None = None,
) -> T:
    """`PytreePolicy.unflatten` without making a policy."""
    return PytreePolicy(ignore_defaults=ignore_defaults).unflatten(aux_data, children, myclass)


def make_pytree_flatteners(myclass: type[T], **policy_options: Any) -> Flatteners[T]:
    """`PytreePolicy.make_flatteners` without making a policy: returns `(flatten, unflatten)`."""
    return PytreePolicy(**policy_options).make_flatteners(myclass)


def _checked_keys(keys: Any, option: str) -> tuple[str, ...]:
    if keys is None:
        return ()
    names = tuple(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else (keys,)
    if odd := [name for name in names if not isinstance(name, str)]:
        raise LeafwiseValueError(f"{option} must hold string attribute names, but has {odd[0]!r}.")
    return tuple(dict.fromkeys(names))


def _checked_types(types: Any) -> tuple[type, ...]:
    found = (
        tuple(types) if isinstance(types, Iterable) and not isinstance(types, type) else (types,)
    )
    if odd := [kind for kind in found if not isinstance(kind, type)]:
        raise LeafwiseTypeError(f"static_types must hold classes, but has {odd[0]!r}.")
    return found


def _checked_defaults(defaults: Any) -> dict[str, Any]:
    if defaults is None:
        return {}
    if not isinstance(defaults, Mapping):
        raise LeafwiseTypeError(
            f"ignore_defaults must be a mapping such as {{'_cache': dict}}, but got {defaults!r}."
        )
    _checked_keys(defaults.keys(), "ignore_defaults")
    for name, value in defaults.items():
        try:
            hash(value)
        except TypeError:
            kind = type(value).__name__
            factory = kind if type(value) in (dict, list, set) and not value else "lambda: ..."
            raise LeafwiseValueError(
                f"The default for '{name}' is a mutable {kind}, which every rebuilt instance would "
                f"share.\nPass a factory instead: ignore_defaults={{'{name}': {factory}}}."
            ) from None
    return dict(defaults)
