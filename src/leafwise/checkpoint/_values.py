"""Python values as JSON, with their exact types: static values, keys, plain leaves and metadata.

The JSON for a value is its *code*. What is not data, such as a function, has a code that only
describes it: enough to notice that a template holds something else, but not to rebuild it.
"""

import dataclasses
import datetime
import enum
import functools
import inspect
import json
import math
import pathlib
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.checkpoint._dtypes import as_bytes, dtype_name, little_endian, parse_dtype
from leafwise.checkpoint._names import (
    LeafwiseMissingError,
    enums,
    find_class,
    full_name,
    short_name,
)
from leafwise.checkpoint._times import DATETIME, decode_datetime, encode_datetime
from leafwise.checkpoint._units import check_spellings, factor_between, is_unit, parse_unit, spell
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import (
    astropy_unit,
    is_quantity,
    is_random_key,
    join,
    key_step,
    kind_name,
    printable,
    quoted,
    same_static,
    stored_class,
    walk,
)

MAX_VALUE_DEPTH = 32
MAX_INT_BITS = 4096

_HIDDEN = "<hidden>"
_ADDRESS = re.compile("0x[0-9a-f]{6}", re.IGNORECASE)
_SPLIT_CHARACTER = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
_BUILTINS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (bool, int, float, complex, str, bytes, dict, *_COLLECTIONS.values())
}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "bytes": bytes.fromhex,
    "path": pathlib.Path,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
}


def is_function(value: Any) -> bool:
    """Whether this is code, as opposed to a callable object that may hold data."""
    kinds = (type, functools.partial, np.ufunc, jnp.ufunc, jax.custom_jvp, jax.custom_vjp)
    return (
        inspect.isroutine(value)
        or isinstance(value, kinds)
        or (callable(value) and hasattr(value, "__wrapped__"))
    )


def untagged(value: Any) -> Any:
    """A NumPy array or Python number as it was before JAX handed it back in a subclass of its own.

    JAX does that to what passes unchanged through `stop_gradient`, `checkpoint` or `vjp`.
    """
    if not type(value).__module__.startswith("jax.") or isinstance(value, enum.Enum):
        return value
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    kinds: tuple[Any, ...] = (int, float, complex)
    return next((kind(value) for kind in kinds if isinstance(value, kind)), value)


def encode(value: Any, path: str, *, data_only: bool = False) -> Any:
    """The code of a value. What is not data is described, or with `data_only` refused."""
    return _encode(value, path, 0, _refuse if data_only else _describe)


def _encode(value: Any, path: str, depth: int, other: Callable[[Any, str, int], Any]) -> Any:
    value = untagged(value)
    kind = type(value)
    if depth > MAX_VALUE_DEPTH:
        raise LeafwiseValueError(
            f"{quoted(path)} is a value nested past {MAX_VALUE_DEPTH} levels, or one that contains "
            "itself.\nStore it in a flatter form."
        )
    if kind is int and value.bit_length() > MAX_INT_BITS:
        raise LeafwiseValueError(
            f"{quoted(path)} is an integer of more than {MAX_INT_BITS} bits.\nStore it as bytes."
        )
    if kind is str and not value.isascii() and _SPLIT_CHARACTER.search(value):
        raise LeafwiseValueError(
            f"{quoted(path)} holds two surrogates that would be read back as one character.\n"
            'Store it as bytes, with .encode("utf-8", "surrogatepass").'
        )
    if value is None or kind in (str, bool, int) or (kind is float and math.isfinite(value)):
        return value

    def inner(item: Any, key: Any = None) -> Any:
        return _encode(item, path if key is None else join(path, key_step(key)), depth + 1, other)

    if kind in (tuple, list):
        return {kind.__name__: [inner(item, i) for i, item in enumerate(value)]}
    if kind in (set, frozenset):
        return {kind.__name__: sorted(map(inner, value), key=json.dumps)}
    if kind is dict:
        return {"dict": [[inner(key), inner(item, key)] for key, item in value.items()]}
    if kind in (range, slice):
        return {kind.__name__: [inner(value.start), inner(value.stop), inner(value.step)]}
    if kind is complex:
        return {"complex": [inner(value.real), inner(value.imag)]}
    return _encode_atom(value, path) or other(value, path, depth)


def _encode_atom(value: Any, path: str) -> dict[str, Any] | None:
    kind = type(value)
    if kind is float:
        return {"float": repr(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is datetime.date:
        return {"date": value.isoformat()}
    if kind is datetime.datetime:
        return encode_datetime(value, path)
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, pathlib.Path):
        return {"path": value.as_posix()}
    if isinstance(value, enum.Enum):
        if isinstance(value, enum.Flag):
            return {"enum": [full_name(kind), value.value]}
        if kind.__members__.get(value.name) is not value:
            raise LeafwiseValueError(
                f"{quoted(path)} is a {kind.__name__} that is not among its members, so no name "
                "would find it again.\nStore its .value."
            )
        return {"enum": [full_name(kind), value.name]}
    if isinstance(value, np.dtype) and (name := dtype_name(value)):
        return {"big_endian_dtype" if value.byteorder == ">" else "dtype": name}
    if isinstance(value, type):
        return _encode_type(value)
    if is_unit(value):
        return {"unit": list(spell(value, path))}
    if (isinstance(value, np.generic) or _is_concrete(value)) and value.ndim == 0:
        check_scalar(value, path)
        host = little_endian(value)
        if name := dtype_name(host.dtype):
            return {"scalar": [name, host.tobytes().hex()]}
    return None


def check_scalar(value: Any, path: str) -> None:
    """Refuse a NumPy scalar that an array's element would not bring back."""
    if isinstance(value, np.generic) and type(value) is not value.dtype.type:
        raise LeafwiseTypeError(
            f"{quoted(path)} is a {type(value).__name__}, of which a checkpoint would keep only "
            "the number.\nSave its .item(), and whatever else it carries as other leaves."
        )
    if isinstance(value, np.str_ | np.bytes_) and len(value) != len(np.asarray(value).item()):
        raise LeafwiseValueError(
            f"{quoted(path)} is NumPy text that ends in NUL, which NumPy drops.\n"
            "Store it as Python's own str or bytes."
        )


def _is_concrete(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not (isinstance(value, jax.core.Tracer) or is_random_key(value))
    return type(value) is np.ndarray


def _encode_type(cls: type) -> dict[str, Any] | None:
    if _BUILTINS.get(cls.__name__) is cls:
        return {"type": cls.__name__}
    try:
        dtype = parse_dtype(cls.__name__)
    except (ValueError, TypeError):
        return None
    if cls is dtype.type:
        return {"numpy_type": dtype.name}
    return {"jax_type": dtype.name} if cls is _jax_type(dtype.name) else None


def _jax_type(name: str) -> Any:
    return getattr(jnp, parse_dtype(name).name)


def _refuse(value: Any, path: str, depth: int) -> Any:
    if is_quantity(value) or astropy_unit(value) is not None:
        raise LeafwiseTypeError(
            f"{quoted(path)} is a quantity, which is not plain data.\n"
            "Store (q.value, q.unit) for a scalar, or put an unxt.Quantity in the tree."
        )
    fix = (
        "Put arrays in the tree, as leaves of their own."
        if isinstance(value, jax.Array | np.ndarray)
        else "Put it in the tree, as a leaf of its own."
        if stored_class(type(value))
        else "Convert it to arrays or plain data. In the tree, its class can be registered "
        "instead, with @leafwise.model or a PytreePolicy."
    )
    raise LeafwiseTypeError(
        f"{quoted(path)} is a {kind_name(value)}, which a checkpoint cannot store.\n{fix}"
    )


def _describe(value: Any, path: str, depth: int) -> Any:
    if is_function(value) and hasattr(value, "__name__"):
        return _by_name(value, path, depth)
    fields, declared = _fields(value)
    if (hidden := _hidden(value, fields)) is not None:
        fields = {**fields, _HIDDEN: hidden}
    # Undeclared attributes may lead anywhere, so objects among them are only named.
    other = _describe if declared else _by_name
    codes = {k: _encode(v, join(path, key_step(k)), depth + 1, other) for k, v in fields.items()}
    return {"object": [full_name(type(value)), codes]}


def _by_name(value: Any, path: str, depth: int) -> Any:
    if is_function(value) and hasattr(value, "__name__"):
        return {"function": str(value.__name__)}
    fields = _digest(value) or {}
    hidden = _hidden(value, fields) if fields or stored_class(type(value)) else None
    if hidden is not None:
        fields[_HIDDEN] = _encode(hidden, path, depth + 1, _by_name)
    return {"object": [full_name(type(value)), fields]}


def _hidden(value: Any, fields: dict[str, Any]) -> Any:
    """What tells an object from others of its class although its `fields` do not."""
    kind: Any = type(value)
    if stored := stored_class(kind):
        try:
            return {leaf.path: leaf.value for leaf in walk(dict(stored.state(value))).leaves()}
        except LeafwiseError as error:  # it holds code, which is known only by where it is
            return str(error).splitlines()[0]
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getmaskarray(value)
    if hasattr(kind, "__array__"):
        unit = getattr(value, "unit", getattr(value, "units", None))
        return None if unit is None or "unit" in fields else str(unit)
    if fields or kind.__eq__ is object.__eq__ or dataclasses.is_dataclass(kind):
        return None
    # It is compared by value, and all of that value is private, in slots or built in.
    state: Any = object.__getstate__(value) if hasattr(kind, "__slots__") else None
    parts = state if isinstance(state, tuple) else (getattr(value, "__dict__", None),)
    # A cached hash differs from one process to the next.
    attributes = {k: v for part in parts for k, v in (part or {}).items() if "hash" not in k}
    return attributes or (None if _ADDRESS.search(text := repr(value)) else text)


def _fields(value: Any) -> tuple[dict[str, Any], bool]:
    """What tells an object from others of its class, and whether the class says so itself."""
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}, True
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}, True
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True)), True
    if isinstance(value, Mapping):
        return {"value": dict(value)}, True
    for base in _BUILTINS.values():
        if isinstance(value, base):
            return {"value": base(value)}, True
    if type(value).__module__ in ("decimal", "fractions", "datetime", "pathlib"):
        return {"value": str(value)}, True
    return _digest(value) or public_attributes(value), False


def public_attributes(value: Any) -> dict[str, Any]:
    """The attributes of an instance that do not begin with an underscore."""
    return {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}


def _digest(value: Any) -> dict[str, Any] | None:
    if is_random_key(value):
        value = jax.random.key_data(value)
    if not hasattr(type(value), "__array__") or isinstance(value, jax.core.Tracer):
        return None
    host = little_endian(value)
    name = dtype_name(host.dtype)
    crc = zlib.crc32(as_bytes(host).data) if name else 0
    return {"dtype": name, "shape": str(host.shape), "crc32": f"{crc:08x}"}


@dataclasses.dataclass(frozen=True, repr=False)
class _Symbol:
    """Stands for a value that would take the user's classes or an optional library to build."""

    text: str

    def __repr__(self) -> str:
        return self.text


def decode(code: Any) -> Any:
    """The value of a code. Looks among the enums that exist, and imports none."""
    return _decode(code, 0, _resolve)


def symbolic(code: Any) -> Any:
    """The value of a code, with a symbol for each enum, unit or object. Checks the code's form."""
    return _decode(code, 0, _symbol)


def show(code: Any) -> str:
    """A code as Python would print its value."""
    return printable(repr(symbolic(code)))


def same_code(left: Any, right: Any) -> bool:
    """Whether two codes are of one value, whichever modules its classes are in."""
    return json.dumps(left) == json.dumps(right) or same_static(symbolic(left), symbolic(right))


def was_code_of(stored: Any, present: Any) -> bool:
    """Whether `stored` is the code `present`, or what earlier releases wrote for that value."""
    return same_code(stored, present) or same_code(stored, _as_first_written(present))


def _as_first_written(code: Any) -> Any:
    match code:
        case {"object": [name, fields]} if name == DATETIME:
            return {"datetime": fields["text"]}
        case {"object": [name, fields]}:
            kept = {key: _as_first_written(item) for key, item in fields.items() if key != _HIDDEN}
            return {"object": [name, kept]}
        case {"unit": [text, reduced]}:
            same = factor_between((text,), (text, reduced)) == 1
            return {"unit": [text]} if same else code
        case dict():
            return {tag: _as_first_written(body) for tag, body in code.items()}
        case list():
            return [_as_first_written(item) for item in code]
    return code


def expect(value: Any, *kinds: type) -> Any:
    """`value`, if JSON gave it one of these types."""
    if type(value) not in kinds:
        raise ValueError(f"found {type(value).__name__} in place of {kinds[0].__name__}")
    return value


def _decode(code: Any, depth: int, other: Callable[[str, Any, int], Any]) -> Any:
    if depth > MAX_VALUE_DEPTH:
        raise ValueError(f"a value is nested past {MAX_VALUE_DEPTH} levels")
    if type(code) is int and code.bit_length() > MAX_INT_BITS:
        raise ValueError(f"an integer has more than {MAX_INT_BITS} bits")
    if type(code) is not dict:
        return expect(code, str, int, float, bool, type(None))
    [(tag, body)] = code.items()

    def each(items: Any) -> list[Any]:
        return [_decode(item, depth + 1, other) for item in expect(items, list)]

    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](each(body))
    if tag in _FROM_TEXT:
        return _FROM_TEXT[tag](expect(body, str))
    match tag:
        case "dict":
            return dict(map(each, expect(body, list)))
        case "range":
            return range(*each(body))
        case "slice":
            return slice(*each(body))
        case "complex":
            return complex(*each(body))
        case "ellipsis":
            return ...
        case "dtype":
            return parse_dtype(body)
        case "big_endian_dtype":
            return parse_dtype(body).newbyteorder(">")
        case "type":
            return _BUILTINS[body]
        case "numpy_type":
            return parse_dtype(body).type
        case "jax_type":
            return _jax_type(body)
        case "scalar":
            name, digits = body
            [scalar] = np.frombuffer(bytes.fromhex(digits), parse_dtype(name))
            return scalar
    return other(tag, body, depth)


def _symbol(tag: str, body: Any, depth: int) -> _Symbol:
    match tag, body:
        case "enum", [str(name), str(member)]:
            return _Symbol(f"{short_name(name)}.{member}")
        case "enum", [str(name), int(flags)]:
            return _Symbol(f"{short_name(name)}({flags})")
        case "unit", _:
            return _Symbol(f"Unit({' = '.join(map(repr, check_spellings(body)))})")
        case "function", str(name):
            return _Symbol(f"<function {name}>")
        case "object", [str(name), dict(fields)]:
            values = {key: _decode(fields[key], depth + 1, _symbol) for key in sorted(fields)}
            listed = ", ".join(f"{key}={_in_order(value)}" for key, value in values.items())
            return _Symbol(f"{short_name(name)}({listed})")
    raise ValueError(f"{tag[:40]!r} is not a kind of value, or has the wrong parts")


def _in_order(value: Any) -> str:
    """A repr that is the same for equal dicts."""
    if isinstance(value, dict):
        return f"{{{', '.join(sorted(f'{k!r}: {_in_order(v)}' for k, v in value.items()))}}}"
    return repr(value)


def _resolve(tag: str, body: Any, depth: int) -> Any:
    if tag == "unit":
        return parse_unit(tuple(body))
    text = printable(_symbol(tag, body, depth).text)
    if tag == "object" and body[0] == DATETIME:
        return decode_datetime(body[1])
    if tag != "enum":
        raise LeafwiseMissingError(f"holds {text}, which is not data. Pass like=, to supply it.")
    name, member = body
    cls: Any = find_class(name, enums())
    if cls is None:
        raise LeafwiseMissingError(
            f"holds {text}, but no enum {printable(name)} is defined. "
            "Import the module that defines it."
        )
    try:
        return cls[member] if isinstance(member, str) else cls(member)
    except (KeyError, ValueError):
        raise LeafwiseMissingError(
            f"holds {text}, a member that the enum no longer has. Add it back, as an alias."
        ) from None
