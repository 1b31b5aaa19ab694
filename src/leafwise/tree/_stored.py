"""How an object that is not a tree of its contents goes into a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class StoredClass(Generic[T]):
    """A class whose instances are saved as their *state*: a dict of trees, by name.

    The package that defines the class registers it with `register_stored`, and `checkpoint` looks
    it up, so neither imports the other. To JAX an instance stays what it was, a leaf or a static
    node. Subclasses are not covered.

    A state holds anything that `save` takes: arrays, plain data, users' models, and instances of
    other stored classes. It knows nothing of where the instance sits. Its parts get paths below
    that of the instance, as the fields of a model do, and are matched with `like` in the same way.

    Attributes:
        name: What files call the class. It never changes.
        version: Raised when the state changes. Files of later versions are refused.
        state: Takes an instance apart. It raises a `LeafwiseError` for one that cannot be stored
            whole, and the instance's path is put before the message.
        restore: Makes an instance from a state of the given version, this one or any earlier. The
            state comes from a file, so it checks what it is given, and runs nothing that it names.
            A `ValueError`, `TypeError`, `LookupError` or `AttributeError` is reported by path.
        is_setting: Whether an instance says how to compute, as a static value does, rather than
            holding data. Then the state in `like` must equal the stored one in every value, the
            instance is kept or replaced only as a whole, and no migration runs within it.
        models: The parts of the state that are copies of the user's model. `load` renames fields
            there, and takes a model in `like` as the template for the whole instance.
        paths: Where the state has that model's paths as text, which renaming must follow: as a
            string, or as the keys of a dict. Each is names joined by dots, with `*` for any.
        vector: For a setting that lays the model out as a vector, which users may save beside it:
            how many places each leaf takes, by path and in order. `load` warns of a new order.
    """

    cls: type[T]
    name: str
    version: int
    state: Callable[[T], Mapping[str, Any]]
    restore: Callable[[dict[str, Any], int], T]
    is_setting: bool = False
    models: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    vector: Callable[[T], Mapping[str, int]] | None = None


_STORED: dict[type, StoredClass[Any]] = {}


def register_stored(stored: StoredClass[T]) -> None:
    """Let checkpoints hold the instances of a class."""
    _STORED[stored.cls] = stored


def stored_class(cls: type) -> StoredClass[Any] | None:
    """The record of exactly this class, if it has one."""
    return _STORED.get(cls)


def stored_classes() -> list[StoredClass[Any]]:
    """Every record."""
    return list(_STORED.values())
