"""`@model`: frozen dataclasses that are pytrees."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform, overload

from leafwise.errors import LeafwiseError, LeafwiseTypeError
from leafwise.nodes._codegen import StaticRule, layout_of, make_flatten, make_unflatten
from leafwise.nodes._derived import derived
from leafwise.nodes._notes import DERIVED
from leafwise.nodes._register import check_class, check_identity, register_class, set_identity
from leafwise.tree import class_info

T = TypeVar("T")

_FIELDS = "_leafwise_fields"
"""The class attribute that marks a model, and holds its fields as they were declared."""


class LeafwiseFrozenError(LeafwiseError, dataclasses.FrozenInstanceError):
    """An assignment to a model."""


def static(default: Any = dataclasses.MISSING, **options: Any) -> Any:
    """Mark a field of a `@model` class as static: hashable configuration, never a leaf.

    Takes the keywords of `dataclasses.field`. Each distinct value compiles its own program.
    """
    metadata = {**(options.pop("metadata", None) or {}), "static": True}
    return dataclasses.field(default=default, metadata=metadata, **options)


@overload
def model(cls: type[T], /, *, name: str | None = None, version: int = 1) -> type[T]: ...
@overload
def model(*, name: str | None = None, version: int = 1) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(
    eq_default=False, frozen_default=True, field_specifiers=(static, dataclasses.field)
)
def model(cls: Any = None, /, *, name: str | None = None, version: int = 1) -> Any:
    """Make a class, and its subclasses, frozen dataclasses that are pytrees.

    Fields are traced unless marked with `static`. `__post_init__` runs once, at construction, and
    never when JAX rebuilds the object. Instances compare and hash by identity; `diff` compares
    their contents.

    Args:
        cls: The class, when used as a bare decorator.
        name: What checkpoints call the class. By default, its module and qualified name.
        version: The version of its fields; see `migration`.
    """
    check_identity(name, version)
    if cls is None:
        return functools.partial(model, name=name, version=version)
    check_class(cls)
    _convert(cls)
    set_identity(cls, name, version)
    return cls


def is_model(cls: type) -> bool:
    """Whether `model` made this class a pytree."""
    return _FIELDS in vars(cls)


def _convert(cls: Any) -> None:
    if class_info(cls) is not None:
        if is_model(cls):
            return
        raise LeafwiseTypeError(
            f"{cls.__name__} is already registered under a policy.\nUse @model or the policy."
        )
    # A subclass is converted before its decorators run, so @dataclass on it sees only the defaults
    # and forgets which fields were static.
    for base in cls.__mro__:
        if _FIELDS in vars(base):
            base.__dataclass_fields__ = vars(base)[_FIELDS]
    if "__dataclass_fields__" not in vars(cls):
        dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)
    statics = tuple(f.name for f in fields if f.metadata.get("static"))
    traced = tuple(f.name for f in fields if f.name not in statics)
    layout = layout_of(traced, statics, StaticRule(frozenset(statics)))
    flatten = make_flatten(cls, layout, validate=True)
    names = tuple(f.name for f in fields)
    register_class(
        cls,
        flatten,
        make_unflatten(cls, layout),
        arrange=lambda traced, static: layout,
        ignored=lambda obj: {
            k: v for k, v in getattr(obj, "__dict__", {}).items() if k not in (*names, DERIVED)
        },
        fields=names,
        static_names=frozenset(statics),
    )
    if statics:
        _check_after_init(cls, flatten)
    if hasattr(cls, _FIELDS):
        # Inherited from the first model instead, which also lets @dataclass decorate a subclass.
        del cls.__setattr__, cls.__delattr__
    else:
        cls.__setattr__ = cls.__delattr__ = _refuse_change
        _convert_subclasses(cls)
    setattr(cls, _FIELDS, cls.__dataclass_fields__)


def _check_after_init(cls: Any, flatten: Callable[[Any], Any]) -> None:
    init = cls.__init__

    @functools.wraps(init)
    def checked_init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if type(self) is cls:
            flatten(self)

    cls.__init__ = checked_init


def _convert_subclasses(cls: Any) -> None:
    own = vars(cls).get("__init_subclass__")

    def init_subclass(subclass: Any, /, **kwargs: Any) -> None:
        (own.__get__(None, subclass) if own else super(cls, subclass).__init_subclass__)(**kwargs)
        _convert(subclass)

    cls.__init_subclass__ = classmethod(init_subclass)


def _refuse_change(self: Any, name: str, value: Any = None) -> None:
    frozen = f"Cannot change '{name}': a {type(self).__name__} is frozen.\n"
    if isinstance(inspect.getattr_static(type(self), name, None), derived | property):
        raise LeafwiseFrozenError(
            f"{frozen}Change the attributes it is computed from, with leafwise.replace."
        )
    if name not in getattr(self, _FIELDS):
        raise LeafwiseFrozenError(
            f"{frozen}Declare '{name}' as a field, or compute it in a @leafwise.derived property."
        )
    raise LeafwiseFrozenError(
        f"{frozen}Make a changed copy with leafwise.replace(obj, {{'{name}': value}}). "
        f"Inside __post_init__, use object.__setattr__(self, '{name}', value)."
    )
