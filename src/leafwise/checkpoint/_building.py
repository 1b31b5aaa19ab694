"""Build a tree from an outline alone, with the classes that are registered now."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from leafwise.checkpoint._errors import RESTORE
from leafwise.checkpoint._names import LeafwiseMissingError, find_class, full_name, short_name
from leafwise.checkpoint._outline import (
    ABSENT,
    CONTAINERS,
    Array,
    Branch,
    Entry,
    Maker,
    PythonValue,
    entries,
    restorer,
    static_path,
)
from leafwise.checkpoint._reading import listing
from leafwise.checkpoint._units import quantity_maker
from leafwise.checkpoint._values import decode
from leafwise.errors import LeafwiseError, LeafwiseValueError
from leafwise.tree import (
    ClassInfo,
    StoredClass,
    class_info,
    join,
    printable,
    quoted,
    registered_classes,
    stored_classes,
)


class Classes:
    """Finds the class for a stored name: in `like` first, then among all that are registered."""

    def __init__(self, stored: Entry, like: Entry | None) -> None:
        in_like = {} if like is None else dict(entries(like))
        infos = {p: e.info for p, e in in_like.items() if isinstance(e, Branch) and e.info}
        self._in_like = {info.name: info for info in infos.values()}
        self._found = dict(self._in_like)
        for path, entry in entries(stored) if infos else ():
            if (
                isinstance(entry, Branch)
                and path in infos
                and may_be_stored_as(infos[path], entry.name)
            ):
                self._found.setdefault(entry.name, infos[path])
        self._changes: dict[Any, list[str]] = {}

    def find(self, name: str) -> ClassInfo:
        """The class that a checkpoint calls `name`."""
        if name not in self._found:
            try:
                self._found[name] = _registered(name)
            except LeafwiseMissingError:
                alike = [info for info in self._in_like.values() if may_be_stored_as(info, name)]
                if len(alike) != 1:
                    raise
                self._found[name] = alike[0]
        return self._found[name]

    def changes(self, info: ClassInfo, branch: Branch) -> list[str]:
        """How the attributes that are stored differ from those that the class has."""
        names = branch.keys, branch.static, branch.undeclared, branch.held_static
        key = info.cls, *map(tuple, names)
        if key not in self._changes:
            self._changes[key] = list(_changes(info, branch))
        return self._changes[key]


def may_be_stored_as(info: ClassInfo, name: str) -> bool:
    """Whether a class of `like` can be the one stored as `name`, allowing for a move."""
    return short_name(name) in (short_name(info.name), info.cls.__name__)


def _registered(name: str) -> ClassInfo:
    known = registered_classes()
    cls = find_class(name, ((info.name, info.cls) for info in known))
    if cls is not None and (info := class_info(cls)):
        return info
    alike = [info.name for info in known if may_be_stored_as(info, name)]
    raise LeafwiseMissingError(
        f"is a {printable(name)}, but no class of that name is registered. Import the module that "
        f"defines it. If it has moved{f' to {alike[-1]}' if alike else ''} or has a new name, "
        f"register it with name={name!r}."
    )


def field_changes(info: ClassInfo, names: Iterable[str], undeclared: Iterable[str]) -> list[str]:
    """The declared fields that `names` lacks, and the names that are no longer fields."""
    if info.fields is None:
        return []
    missing = [name for name in info.fields if name not in names]
    extra = [name for name in names if name not in (*info.fields, *undeclared)]
    return [f"{name!r} is missing" for name in missing] + [not_a_field(name) for name in extra]


def not_a_field(name: str) -> str:
    """The phrase for an attribute that the class would drop."""
    return f"{name!r} is not a field"


def _changes(info: ClassInfo, branch: Branch) -> Iterator[str]:
    if found := field_changes(info, [*branch.keys, *branch.static], branch.undeclared):
        yield from found
        return
    # A trial instance shows what the class keeps, and in which role.
    static = dict.fromkeys([*branch.static, *branch.held_static])
    traced = dict.fromkeys(name for name in branch.keys if name not in static)
    try:
        trial = info.split(info.build(traced, static))
    except AttributeError:
        yield f"{[*branch.keys, *branch.static]} are not all among its __slots__"
        return
    for name in (*branch.keys, *branch.static):
        if name not in trial.traced and name not in trial.static:
            yield not_a_field(name)
        elif name in static and name in trial.traced:
            yield f"{name!r} is no longer static"
        elif name not in static and (name in trial.static or name in info.static_names):
            yield f"{name!r} has become static"


def value_of(entry: PythonValue | Array) -> Any:
    """A leaf or static value itself, outside any quantity."""
    if isinstance(entry, PythonValue) and entry.value is ABSENT:
        entry.value = decode(entry.code)
    return entry.value


def maker(entry: Entry, classes: Classes) -> Maker:
    """The function that builds a container from its children, or wraps a leaf's value.

    It must not refer to `entry`, which keeps it: that cycle would hold the arrays in memory.
    """
    if entry.make is not None:
        return entry.make
    if not isinstance(entry, Branch):
        return _only if entry.unit is None else quantity_maker(entry.quantity, entry.unit)
    if entry.stored is not None:
        return _state_maker(entry.stored, entry)
    if any(entry.name == full_name(stored.cls) for stored in stored_classes()):
        raise LeafwiseMissingError(
            f"is a {short_name(entry.name)}, of which an earlier leafwise stored nothing. "
            "Pass like=, a tree that holds it."
        )
    if entry.kind == "foreign":
        raise LeafwiseMissingError(
            f"is a {printable(entry.name)}, which is not a leafwise class. "
            "Pass like=, a tree of the same structure."
        )
    if entry.kind == "model":
        return _model_maker(entry, classes)
    cls = CONTAINERS[entry.kind]
    if not issubclass(cls, dict):
        return (lambda _: None) if entry.kind == "none" else cls
    keys, static = [decode(code) for code in entry.keys], entry.static

    def make_dict(children: list[Any]) -> Any:
        result = cls()
        result.update(zip(keys, children, strict=True))
        if isinstance(result, defaultdict):
            result.default_factory = value_of(static["default_factory"])
        return result

    return make_dict


def _only(children: list[Any]) -> Any:
    return children[0]


def _state_maker(stored: StoredClass[Any], branch: Branch) -> Maker:
    if branch.version > stored.version:
        raise LeafwiseMissingError(
            f"is a {stored.cls.__name__} of version {branch.version}, and this leafwise reads "
            f"versions up to {stored.version}. Upgrade it with: pip install --upgrade leafwise"
        )
    return restorer(stored, branch)


def _model_maker(branch: Branch, classes: Classes) -> Maker:
    info = classes.find(branch.name)
    if branch.has_namesake:
        raise LeafwiseMissingError(
            f"is one of several classes that were saved as {printable(branch.name)}. "
            "Pass like=, a tree that holds the right ones."
        )
    if branch.version != info.version:  # anywhere else, it has been migrated by now
        raise LeafwiseMissingError(
            f"was built for version {branch.version} of {info.cls.__name__}, which is now at "
            f"version {info.version}, and no migration can say what it should become. Pass like=, "
            "a tree that holds one built for the new version, and partial=True."
        )
    if changes := classes.changes(info, branch):
        raise LeafwiseMissingError(
            f"does not fit {info.cls.__name__} as it is now: {'; '.join(changes)}. Give the class "
            f"version={info.version + 1} and add a @leafwise.migration({info.cls.__name__}, "
            f"from_version={info.version}). If a field only has a new name, pass rename= instead."
        )

    keys, stored, held = branch.keys, branch.static, branch.held_static

    def make(children: list[Any]) -> Any:
        traced = dict(zip(keys, children, strict=True))
        static = {name: value_of(value) for name, value in stored.items()}
        static |= {name: traced.pop(name) for name in keys if name in held}
        return info.build(traced, static)

    return make


def obstacles(root: Entry, classes: Classes, prefix: str = "") -> list[str]:
    """Every reason why this cannot be built, each with the paths where it holds."""
    found = defaultdict(list)

    def attempt(path: str, step: Any, *args: Any) -> Any:
        try:
            return step(*args)
        except LeafwiseMissingError as error:
            found[str(error)].append(path)

    for path, entry in entries(root, prefix):
        entry.make = attempt(path, maker, entry, classes)
        if isinstance(entry, PythonValue):
            attempt(path, value_of, entry)
        elif isinstance(entry, Branch) and entry.kind != "foreign":
            for name, value in entry.static.items():
                attempt(static_path(path, name), value_of, value)
    return [
        f"{'each of ' if len(paths) > 1 else ''}{listing(paths, 3)} {reason}"
        for reason, paths in found.items()
    ]


def build(entry: Entry, classes: Classes, path: str = "") -> Any:
    """The tree of an outline that has no obstacles, and whose arrays are loaded."""
    if not isinstance(entry, Branch):
        return maker(entry, classes)([value_of(entry)])
    children = [build(child, classes, join(path, step)) for step, child in entry.children.items()]
    return assemble(entry, maker(entry, classes), children, path)


def assemble(branch: Branch, make: Maker, children: list[Any], path: str) -> Any:
    """One container, from its children."""
    try:
        return make(children)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        if branch.stored is None:
            raise
        if isinstance(error, LeafwiseError):  # it has a fix of its own
            where = f"In the {branch.stored.cls.__name__} at {quoted(path)}"
            raise LeafwiseValueError(f"{where}: {error}") from None
        raise LeafwiseValueError(
            f"{quoted(path)} is not the state of a {branch.stored.cls.__name__}: "
            f"{printable(repr(error))[:300]}.\n{RESTORE}"
        ) from error
