"""Tell JAX and the rest of leafwise about a class."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax import tree_util

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.nodes._codegen import Flattened, Layout
from leafwise.tree import ClassInfo, Parts, class_info, record_class


def register_class(
    cls: type,
    flatten: Callable[[Any], Flattened],
    unflatten: Callable[[Any, Any], Any],
    *,
    arrange: Callable[[Mapping[str, Any], Mapping[str, Any]], Layout],
    ignored: Callable[[Any], dict[str, Any]],
    fields: tuple[str, ...] | None,
    static_names: frozenset[str],
) -> None:
    """Register `cls` at version 1 under its default name.

    `arrange` puts given traced and static attributes in order, and `ignored` reads the rest.
    """
    if tree_util.is_tree_node(cls):
        raise LeafwiseValueError(
            f"{cls.__name__} is already a pytree.\nRegister each class once, in one way."
        )

    def flatten_with_keys(obj: Any) -> tuple[Any, Any]:
        children, aux = flatten(obj)
        return list(zip(aux[0].keys, children, strict=True)), aux

    def split(obj: Any) -> Parts:
        children, (layout, *statics) = flatten(obj)
        traced = dict(zip(layout.traced, children, strict=True))
        return Parts(traced, dict(zip(layout.static, statics, strict=False)), ignored(obj))

    def build(traced: Mapping[str, Any], static: Mapping[str, Any]) -> Any:
        layout = arrange(traced, static)
        values = {**traced, **static}
        aux = (layout, *(values[name] for name in layout.static))
        return unflatten(aux, [values[name] for name in layout.traced])

    tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    name = f"{cls.__module__}.{cls.__qualname__}"
    record_class(ClassInfo(cls, name, 1, fields, static_names, split, build))


def check_identity(name: object, version: object) -> None:
    """Refuse a name or version that a checkpoint could not record."""
    if name is not None and not (isinstance(name, str) and name):
        raise LeafwiseTypeError(f"name must be a non-empty string or None, but got {name!r}.")
    if type(version) is not int or version < 1:
        raise LeafwiseValueError(f"version must be an integer from 1 up, but got {version!r}.")


def set_identity(cls: type, name: str | None, version: int) -> None:
    """Give a registered class the name and version that checkpoints record."""
    if info := class_info(cls):
        record_class(dataclasses.replace(info, name=name or info.name, version=version))


def check_class(cls: object) -> None:
    """Refuse what cannot be rebuilt from its attributes alone."""
    if not isinstance(cls, type):
        raise LeafwiseTypeError(
            f"Expected a class, but got {cls!r}.\nPass options by keyword, as in name='Line'."
        )
    builtin = (dict, list, tuple, set, frozenset, str, bytes, int, float, complex)
    if base := next((base for base in builtin if issubclass(cls, base)), None):
        raise LeafwiseTypeError(
            f"{cls.__name__} is a {base.__name__}, whose contents are not attributes and would be "
            f"lost.\nHold the {base.__name__} in an attribute instead of inheriting from it."
        )
