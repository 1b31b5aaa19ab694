"""Bring stored objects up to the present versions of their classes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import jax

from leafwise.checkpoint._building import (
    Classes,
    assemble,
    build,
    field_changes,
    maker,
    not_a_field,
    obstacles,
    value_of,
)
from leafwise.checkpoint._names import LeafwiseMissingError
from leafwise.checkpoint._outline import (
    Array,
    Branch,
    Entry,
    Outlined,
    arrays_in,
    is_setting,
    outline,
    summary,
)
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import ClassInfo, class_info, join, key_step, quoted

Migration = Callable[[dict[str, Any]], Mapping[str, Any]]
F = TypeVar("F", bound=Migration)

# By name rather than by class, so that they outlast a class that a notebook defines again.
_MIGRATIONS: dict[tuple[str, int], Migration] = {}


def migration(cls: type, *, from_version: int) -> Callable[[F], F]:
    """Register a function that takes the stored fields of one version of a class to the next.

    The function receives a dict of the traced and static fields by name, and returns the fields of
    version `from_version + 1`. `load` chains these up to the class's version, innermost objects
    first, and never calls `__init__`. A field that cannot be rebuilt without `like`, or whose class
    is gone, arrives as a stand-in: pass it on, drop it, or read its parts as attributes or items.

    Args:
        cls: A class registered by `model` or a `PytreePolicy`, with a version above `from_version`.
        from_version: The version whose fields the function receives.

    Example:
        ```python
        @lw.migration(Line, from_version=1)
        def _(fields):
            fields["width"] = fields.pop("fwhm") / 2.355
            return fields
        ```
    """
    info = class_info(cls) if isinstance(cls, type) else None
    if info is None:
        fix = "Register the class with @leafwise.model or a PytreePolicy first."
        if isinstance(cls, type) and jax.tree_util.is_tree_node(cls):
            fix = (
                "Another library's class has no versions. Pass load the new class in like=, with "
                "rename={'**.old': 'new'} for a field that has a new name, and partial=True for "
                "one that has come or gone."
            )
        raise LeafwiseTypeError(f"A migration needs a leafwise class, but got {cls!r}.\n{fix}")
    if type(from_version) is not int or not 1 <= from_version < info.version:
        raise LeafwiseValueError(
            f"from_version must be an earlier version of {cls.__name__}, which is at version "
            f"{info.version}, but got {from_version!r}.\n"
            "Raise the class's version first, as in @leafwise.model(version=2)."
        )

    def register(function: F) -> F:
        _MIGRATIONS[info.name, from_version] = function
        return function

    return register


def _outdated(entry: Entry, classes: Classes) -> ClassInfo | None:
    """The class of a stored object, if it is of another version."""
    if isinstance(entry, Branch) and entry.kind == "model" and entry.stored is None:
        with suppress(LeafwiseMissingError):  # an outer migration may yet drop it
            info = classes.find(entry.name)
            return info if info.version != entry.version else None
    return None


def _has_old_state(branch: Branch) -> bool:
    """Whether it must be brought up to date to be set beside `like`. A result is never compared."""
    stored = branch.stored
    if stored is None or (stored.models and not stored.is_setting):
        return False
    return branch.version < stored.version


def arrays_to_migrate(
    entry: Entry, classes: Classes, path: str = "", inside: bool = False
) -> Iterator[Array]:
    """The arrays that migrations will be given. Refuses a version that none can reach."""
    if isinstance(entry, Array) and inside:
        yield entry
    if not isinstance(entry, Branch):
        return
    inside |= _has_old_state(entry)
    if is_setting(entry):
        yield from arrays_in(entry) if inside else ()
        return
    if info := _outdated(entry, classes):
        _check_chain(info, entry.version, path)
    for step, child in entry.children.items():
        yield from arrays_to_migrate(child, classes, join(path, step), inside or bool(info))


def _check_chain(info: ClassInfo, stored: int, path: str) -> None:
    name = info.cls.__name__
    found = f"{quoted(path)} was saved as version {stored} of {name}"
    if stored > info.version:
        raise LeafwiseValueError(
            f"{found}, which is newer than the version {info.version} defined here.\n"
            f"Update the code that defines {name}."
        )
    for version in range(stored, info.version):
        if (info.name, version) not in _MIGRATIONS:
            raise LeafwiseValueError(
                f"{found}, which is now at version {info.version}, and there is no migration from "
                f"version {version}.\nAdd one: @leafwise.migration({name}, from_version={version})."
            )


def migrate(entry: Entry, classes: Classes, path: str = "") -> Entry:
    """The outline with every object at its class's version."""
    if not isinstance(entry, Branch):
        return entry
    for step, child in () if is_setting(entry) else entry.children.items():
        entry.children[step] = migrate(child, classes, join(path, step))
    if _has_old_state(entry):
        parts = [_as_built_as_possible(child, classes) for child in entry.children.values()]
        return outline(assemble(entry, maker(entry, classes), parts, path), path)
    info = _outdated(entry, classes)
    if info is None:
        return entry
    stored = dict(zip(entry.keys, entry.children.values(), strict=True)) | entry.static
    fields = {name: _as_built_as_possible(field, classes) for name, field in stored.items()}
    for version in range(entry.version, info.version):
        fields = _run(info, version, fields, path)
    declared = stored.keys() - entry.undeclared
    problems = field_changes(info, fields, fields.keys() - declared)
    if not problems:
        result = outline(_instance(info, fields), path)
        assert isinstance(result, Branch)
        kept = {*result.keys, *result.static}
        problems = [not_a_field(name) for name in fields if name not in kept]
        if not problems:
            return result
    raise LeafwiseValueError(
        f"After its migrations from version {entry.version}, {quoted(path)} does not fit "
        f"{info.cls.__name__}: {'; '.join(problems)}.\n"
        f"Return exactly the fields of version {info.version}."
    )


def _run(info: ClassInfo, version: int, fields: dict[str, Any], path: str) -> dict[str, Any]:
    which = f"The migration of {info.cls.__name__} from version {version}"
    names = list(fields)
    try:
        result = _MIGRATIONS[info.name, version](fields)
    except Exception as error:
        raise LeafwiseValueError(
            f"{which} failed at {quoted(path)} with {type(error).__name__}: {error}\n"
            f"It was given the fields {names}."
        ) from error
    if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
        raise LeafwiseTypeError(
            f"{which} returned a {type(result).__name__} at {quoted(path)}.\n"
            "Return a dict of the new fields by name."
        )
    return dict(result)


def _instance(info: ClassInfo, fields: dict[str, Any]) -> Any:
    """Not `info.build`, which must be told the roles: the class decides those of new fields."""
    instance: Any = object.__new__(info.cls)
    for name, value in fields.items():
        with suppress(AttributeError):  # no such slot, which the caller reports
            object.__setattr__(instance, name, value)
    return instance


def _as_built_as_possible(entry: Entry, classes: Classes) -> Any:
    if isinstance(entry, Branch) and entry.stored is not None:
        # Restoring reads the state, in which a stand-in would not do.
        return StoredStandIn(entry, classes) if obstacles(entry, classes) else build(entry, classes)
    try:
        make = maker(entry, classes)
        if not isinstance(entry, Branch):
            return make([value_of(entry)])
        for value in entry.static.values():
            value_of(value)
    except LeafwiseMissingError:
        return StoredStandIn(entry, classes)
    return make([_as_built_as_possible(child, classes) for child in entry.children.values()])


class LeafwiseNoPartError(LeafwiseError, AttributeError, KeyError):
    """A stand-in was asked for a part that was not stored."""


class StoredStandIn(Outlined):
    """What a migration receives for a value that the file alone cannot rebuild."""

    def __init__(self, entry: Entry, classes: Classes) -> None:
        super().__init__(entry)
        self._classes = classes

    def __getitem__(self, key: Any) -> Any:
        entry = self._entry
        parts: dict[str, Entry] = {}
        if isinstance(entry, Branch):
            parts = entry.children | {key_step(k): v for k, v in entry.static.items()}
        if key_step(key) not in parts:
            raise LeafwiseNoPartError(f"{self!r} has no {key!r}; it has {list(parts)}.")
        return _as_built_as_possible(parts[key_step(key)], self._classes)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_entry", "_classes"):
            raise AttributeError(name)
        return self[name]

    def __repr__(self) -> str:
        return f"<stored {summary(self._entry)}>"
