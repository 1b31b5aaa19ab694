"""The outline of a tree: all that a checkpoint records about it, apart from array data.

Saving outlines a tree and writes that down. Loading reads an outline back, and sets it beside the
outline of `like`.
"""

import math
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from leafwise.checkpoint._dtypes import dtype_name, parse_dtype
from leafwise.checkpoint._encoding import (
    check_scalar,
    encode,
    is_function,
    public_attributes,
    untagged,
)
from leafwise.checkpoint._names import full_name, short_name
from leafwise.checkpoint._units import Spellings, quantity_name, spell
from leafwise.checkpoint._values import show
from leafwise.errors import LeafwiseError, LeafwiseTypeError
from leafwise.tree import (
    ClassInfo,
    Node,
    StoredClass,
    class_info,
    is_placeholder,
    is_quantity,
    is_wrapper,
    join,
    key_step,
    quoted,
    stored_class,
    walk,
)

ABSENT: Any = object()

CONTAINERS: dict[str, type] = {
    "none": type(None),
    "list": list,
    "tuple": tuple,
    "dict": dict,
    "ordered_dict": OrderedDict,
    "default_dict": defaultdict,
}
_KINDS = {cls: kind for kind, cls in CONTAINERS.items()}

AUXILIARY = "<auxiliary data>"
"""The name given to the static part of a node whose static values have no names."""

Maker = Callable[[list[Any]], Any]


@dataclass(slots=True, eq=False, kw_only=True)
class Leaf:
    """An array or a Python value, perhaps inside a quantity.

    Attributes:
        value: The leaf itself, when it is in memory.
        quantity: The name of the class of the quantity around it.
        make: Puts a value inside that quantity, when the quantity was in memory.
    """

    value: Any = ABSENT
    unit: Spellings | None = None
    quantity: str = ""
    make: Maker | None = None


@dataclass(slots=True, eq=False)
class PythonValue(Leaf):
    """A leaf or a static value that the manifest holds."""

    code: Any


@dataclass(slots=True, eq=False)
class Array(Leaf):
    """An array. For random keys, `dtype` and `shape` are those of the key data.

    Attributes:
        kind: `"jax"`, `"numpy"` or `"numpy_scalar"`.
        key: The generator of an array of random keys.
        path: Its path when it was saved, which a migration does not change.
        orbax: Its name among a folder's shards, if it is there.
    """

    kind: str
    dtype: str
    shape: tuple[int, ...]
    path: str
    key: str = ""
    weak: bool = False
    big_endian: bool = False
    checksum: str = ""
    orbax: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * parse_dtype(self.dtype).itemsize

    @property
    def visible_dtype(self) -> str:
        return f"key<{self.key}>" if self.key else self.dtype

    @property
    def visible_shape(self) -> tuple[int, ...]:
        return self.shape[:-1] if self.key else self.shape


@dataclass(slots=True, eq=False)
class Branch:
    """A container.

    Attributes:
        kind: A key of `CONTAINERS`, `"model"` for one of our classes, or `"foreign"`.
        children: By step.
        keys: The codes of a dict's keys, or the names of a model's children.
        undeclared: Attributes of a dataclass that are not among its fields.
        held_static: Children that are settings, which the class holds as static values.
        has_namesake: Whether another class in the tree has the same name.
        make: Builds it from its children, when it was in memory.
        stored: The class of a `"model"` whose children are its state, if it is one.
        refusal: Why an object in `like` has no state.
    """

    kind: str
    children: dict[str, "Entry"]
    static: dict[str, PythonValue] = field(default_factory=dict)
    keys: list[Any] = field(default_factory=list)
    name: str = ""
    version: int = 0
    undeclared: list[str] = field(default_factory=list)
    held_static: list[str] = field(default_factory=list)
    has_namesake: bool = False
    make: Maker | None = None
    info: ClassInfo | None = None
    stored: StoredClass[Any] | None = None
    refusal: str = ""


Entry = PythonValue | Array | Branch


class Outlined:
    """A stand-in for a part of a tree whose outline is known already."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry


def entries(root: Entry, path: str = "") -> Iterator[tuple[str, Entry]]:
    """Each entry with its path, parents first."""
    stack = [(path, root)]
    while stack:
        path, entry = stack.pop()
        yield path, entry
        if isinstance(entry, Branch):
            stack += [(join(path, step), e) for step, e in reversed(entry.children.items())]


def arrays_in(root: Entry) -> list[Array]:
    """The arrays, in leaf order."""
    return [entry for _, entry in entries(root) if isinstance(entry, Array)]


def is_setting(entry: Entry | None) -> bool:
    """Whether this is an object that is compared and kept as a whole, as a static value is."""
    return isinstance(entry, Branch) and entry.stored is not None and entry.stored.is_setting


def model_parts(branch: Branch) -> dict[str, Entry]:
    """The children of a stored object that are the user's model, and then those that hold it."""
    if branch.stored is None:
        return {}
    inner = (
        s for s, child in branch.children.items() if isinstance(child, Branch) and child.stored
    )
    steps = *map(key_step, branch.stored.models), *inner
    return {step: branch.children[step] for step in steps if step in branch.children}


def named_statics(branch: Branch) -> dict[str, PythonValue]:
    """The static values that are fields of an object."""
    return {k: v for k, v in branch.static.items() if branch.name and k != AUXILIARY}


def parts_of(branch: Branch) -> dict[str, Entry]:
    """Children and named static values, by step."""
    return branch.children | {key_step(k): value for k, value in named_statics(branch).items()}


def static_path(path: str, name: str) -> str:
    """The path of a static value of the container at `path`."""
    return join(path, f".{name}" if name == AUXILIARY else key_step(name))


def summary(entry: Entry) -> str:
    """What an entry is, in a few words: `float32[3] in km`, `'voigt'`, `Line`."""
    if isinstance(entry, Branch):
        if entry.kind == "none":
            return "None"
        return short_name(entry.name) if entry.name else CONTAINERS[entry.kind].__name__
    if isinstance(entry, Array):
        text = f"{entry.visible_dtype}[{', '.join(map(str, entry.visible_shape))}]"
    else:
        text = show(entry.code)
    return text if entry.unit is None else f"{text} in {' = '.join(entry.unit) or 'no unit'}"


def outline(tree: Any, path: str = "", *, saving: bool = False) -> Entry:
    """The outline of a tree in memory. When `saving`, a leaf that would be lost is refused."""

    def visit(node: Node) -> Entry:
        if stored := stored_class(node.kind):
            return _stored_object(stored, node.value, node.path, saving)
        if node.is_leaf:
            return _leaf(node.value, node.path, saving)
        if is_quantity(node.value) and "" in node.children and node.children[""].is_leaf:
            leaf = _leaf(node.children[""].value, node.path, saving)
            if isinstance(leaf, Leaf):
                leaf.unit = spell(node.value.unit, node.path)
                leaf.quantity = quantity_name(node.value)
                leaf.make = node.layout.unflatten
            return leaf
        branch, steps, settings = _branch(node)
        for step in steps:
            branch.children[step] = visit(node.children[step])
        for name, setting in settings.items():
            branch.children[key_step(name)] = outline(
                setting, static_path(node.path, name), saving=saving
            )
        return branch

    return visit(walk(tree, path=path))


def _stored_object(stored: StoredClass[Any], value: Any, path: str, saving: bool) -> Branch:
    branch = Branch("model", {}, name=stored.name, version=stored.version, stored=stored)
    try:
        state = stored.state(value)
    except LeafwiseError as error:
        if saving or not stored.is_setting:
            raise type(error)(f"In the {stored.cls.__name__} at {quoted(path)}: {error}") from None
        state, branch.refusal = {}, str(error).splitlines()[0]
    branch.keys = list(state)
    for name, part in state.items():
        branch.children[key_step(name)] = outline(part, join(path, key_step(name)), saving=saving)
    branch.make = (lambda _: value) if stored.is_setting else restorer(stored, branch)
    return branch


def restorer(stored: StoredClass[Any], branch: Branch) -> Maker:
    """The function that makes an object from the parts of its state."""
    names, version = branch.keys, branch.version
    return lambda parts: stored.restore(dict(zip(names, parts, strict=True)), version)


def _leaf(value: Any, path: str, saving: bool) -> Entry:
    value = untagged(value)
    if isinstance(value, np.ndarray | np.generic):
        return _numpy_array(value, path)
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return _jax_array(value, path)
    if isinstance(value, Outlined):
        return value._entry
    holds_nothing = is_function(value) or is_placeholder(value)
    return PythonValue(encode(value, path, data_only=saving and not holds_nothing), value=value)


def _numpy_array(value: Any, path: str) -> Entry:
    scalar = isinstance(value, np.generic)
    if not scalar and type(value) not in (np.ndarray, np.memmap):
        fix = (
            "Save .data and .mask as two leaves, or use .filled(np.nan)."
            if isinstance(value, np.ma.MaskedArray)
            else "Save np.asarray of it, and whatever else it carries as other leaves."
        )
        raise LeafwiseTypeError(
            f"{quoted(path)} is a {type(value).__name__}, of which a checkpoint would keep only "
            f"the numbers.\n{fix}"
        )
    check_scalar(value, path)
    dtype = np.asarray(value).dtype
    kind = "numpy_scalar" if scalar else "numpy"
    name = _storable(dtype, path)
    return Array(kind, name, value.shape, path, big_endian=dtype.byteorder == ">", value=value)


def _jax_array(value: Any, path: str) -> Array:
    if isinstance(value.dtype, np.dtype):
        name = _storable(value.dtype, path)
        return Array("jax", name, value.shape, path, weak=value.weak_type, value=value)
    generators = []

    def key_data(keys: Any) -> Any:
        generators.append(jax.random.key_impl(keys))
        return jax.random.key_data(keys)

    data = jax.eval_shape(key_data, jax.ShapeDtypeStruct(value.shape, value.dtype))
    if not isinstance(generators[0], str):
        raise LeafwiseTypeError(
            f"{quoted(path)} holds keys of a generator that JAX does not know by name.\n"
            "Save jax.random.key_data of it."
        )
    return Array("jax", data.dtype.name, data.shape, path, key=generators[0], value=value)


def _storable(dtype: Any, path: str) -> str:
    if name := dtype_name(dtype):
        return name
    fix = "Save its columns as a dict" if dtype.names else "Cast it to numbers or fixed-width text"
    raise LeafwiseTypeError(
        f"{quoted(path)} is an array of {dtype}, which a checkpoint cannot store.\n{fix}."
    )


def _branch(node: Node) -> tuple[Branch, list[str], dict[str, Any]]:
    """A container's entry without children, the steps of its children, and its static settings."""
    value, steps = node.value, list(node.children)
    branch = Branch(_KINDS.get(type(value), "foreign"), {}, make=node.layout.unflatten)
    static: dict[str, Any] = {}
    if info := class_info(type(value)):
        traced, static, _ = info.split(value)
        branch.kind, branch.name, branch.version = "model", info.name, info.version
        branch.keys, branch.info = list(traced), info
        if info.fields is not None:
            branch.undeclared = [name for name in (*traced, *static) if name not in info.fields]
    elif branch.kind == "foreign":
        branch.name, static = full_name(type(value)).partition("[")[0], _foreign_statics(node)
        if _is_nnx_object(value):
            steps, branch.make = _without_bookkeeping(node)
    elif isinstance(value, dict):
        keys = {key_step(key): key for key in value}
        branch.keys = [encode(keys[step], join(node.path, step)) for step in steps]
        if isinstance(value, defaultdict):
            static = {"default_factory": value.default_factory}
    settings = {k: v for k, v in static.items() if k != AUXILIARY and _is_held_setting(v)}
    if settings:
        make, count = branch.make, len(steps)
        assert make is not None
        branch.make, branch.held_static = (lambda parts: make(parts[:count])), list(settings)
        branch.keys += list(settings) if info else []
    for name, item in static.items():
        if name in settings:
            continue
        if isinstance(item, Outlined) and isinstance(item._entry, PythonValue):
            branch.static[name] = item._entry
        else:
            branch.static[name] = PythonValue(
                encode(item, static_path(node.path, name)), value=item
            )
    return branch, steps, settings


def _is_held_setting(value: Any) -> bool:
    if isinstance(value, Outlined):
        return is_setting(value._entry)
    stored = stored_class(type(value))
    return stored is not None and stored.is_setting


def _foreign_statics(node: Node) -> dict[str, Any]:
    """By name where the class allows, so that a library's bookkeeping is not compared."""
    value = node.value
    if _is_nnx_object(value):
        named = public_attributes(value).items()
        steps = node.children.keys()
        return {k: v for k, v in named if key_step(k) not in steps and f"[{k}]" not in steps}
    if (fields := node.static_fields()) is not None:
        return fields
    if is_quantity(value):
        return {"unit": value.unit}
    auxiliary = node.layout.node_data()[1]
    only_keys = isinstance(value, Mapping) or auxiliary is type(value)
    return {} if auxiliary is None or only_keys or is_wrapper(value) else {AUXILIARY: auxiliary}


def _is_nnx_object(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "Pytree", ()))


def _without_bookkeeping(node: Node) -> tuple[list[str], Maker]:
    """Flax keeps private, leafless state in every object, under names that change with Flax."""
    own = {s: c for s, c in node.children.items() if s.startswith("._") and not c.leaves()}

    def make(children: list[Any]) -> Any:
        given = iter(children)
        parts = [own[step].rebuild(()) if step in own else next(given) for step in node.children]
        return node.layout.unflatten(parts)

    return [step for step in node.children if step not in own], make
