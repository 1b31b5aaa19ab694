"""Python values as JSON, with their exact types: static values, keys, plain leaves and metadata.

The JSON for a value is its *code*. What is not data, such as a function, has a code that only
describes it: enough to notice that a template holds something else, but not to rebuild it.
"""

import dataclasses
import datetime
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from leafwise.checkpoint._dtypes import parse_dtype
from leafwise.checkpoint._names import (
    LeafwiseMissingError,
    enums,
    find_class,
    short_name,
)
from leafwise.checkpoint._times import DATETIME, decode_datetime
from leafwise.checkpoint._units import check_spellings, factor_between, parse_unit
from leafwise.tree import (
    printable,
    same_static,
)

MAX_VALUE_DEPTH = 32
MAX_INT_BITS = 4096

HIDDEN = "<hidden>"
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
BUILTINS: dict[str, Any] = {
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
            kept = {key: _as_first_written(item) for key, item in fields.items() if key != HIDDEN}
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
            return BUILTINS[body]
        case "numpy_type":
            return parse_dtype(body).type
        case "jax_type":
            return jax_type(body)
        case "scalar":
            name, digits = body
            [scalar] = np.frombuffer(bytes.fromhex(digits), parse_dtype(name))
            return scalar
    return other(tag, body, depth)


def jax_type(name: str) -> Any:
    """The scalar type in `jax.numpy`, such as `jnp.float32`."""
    return getattr(jnp, parse_dtype(name).name)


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
        raise LeafwiseMissingError(
            f"holds {text}, which is not data, so only its description was saved. "
            "Pass like=, a tree that holds it."
        )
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
