"""Parse a selector into tokens. Nothing in it is ever evaluated."""

import ast
import re
from functools import lru_cache
from typing import Any, NamedTuple

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree._walk import key_step

MAX_LENGTH = 10_000

_NAME = re.compile(r"\*\*|\*|[^.\[\]*\s]+")
_IN_BRACKETS = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\[\]]""")


class Token(NamedTuple):
    """One step of a selector.

    Attributes:
        step: `*`, `**`, or the step of the child it names.
        as_index: The same text as a NumPy index, if it reads as one.
    """

    step: str
    as_index: tuple[Any, ...] | None = None

    @property
    def is_wild(self) -> bool:
        return self.step in ("*", "**")


def parse(selector: object) -> tuple[Token, ...]:
    """The tokens of a selector."""
    if not isinstance(selector, str):
        raise LeafwiseTypeError(
            f"A selector is a string such as 'lines[0].width', but got {selector!r}."
        )
    if len(selector) > MAX_LENGTH:
        raise LeafwiseValueError(
            f"A selector may have {MAX_LENGTH} characters, but this has {len(selector)}.\n"
            "Use a wildcard, a slice, or Parameterization.from_filter."
        )
    return _parse(selector)


@lru_cache(maxsize=4096)
def _parse(selector: str) -> tuple[Token, ...]:
    tokens: list[Token] = []
    at = 0
    while at < len(selector):
        if selector[at] == "[":
            end = _closing_bracket(selector, at)
            tokens.append(_bracket(selector[at + 1 : end].strip()))
            at = end + 1
            continue
        dotted = selector[at] == "."
        name = _NAME.match(selector, at + dotted) if dotted == bool(tokens) else None
        if name is None or not (name[0].isidentifier() or name[0][0] == "*"):
            raise _unreadable(selector, at)
        tokens.append(Token(name[0] if name[0][0] == "*" else key_step(name[0])))
        at = name.end()
    return tuple(tokens)


def _closing_bracket(selector: str, start: int) -> int:
    depth = 0
    for found in _IN_BRACKETS.finditer(selector, start):
        depth += {"[": 1, "]": -1}.get(found[0], 0)
        if depth == 0:
            return found.start()
    raise _unreadable(selector, start)


def _unreadable(selector: str, at: int) -> LeafwiseValueError:
    return LeafwiseValueError(
        f"Cannot read the selector {selector!r} from {selector[at:]!r} on.\n"
        "Write it like Python: lines[0].width, lines[*].width, **.width, ['odd key'], x[0, 1:]."
    )


def _bracket(text: str) -> Token:
    if text == "*":
        return Token("*", (slice(None),))
    # Text that is no literal may still be the repr of a dict key, such as an enum member.
    step, index = f"[{text}]", None
    try:
        parsed = ast.parse(f"_[{text}]", mode="eval").body
        if isinstance(parsed, ast.Subscript):
            parts = parsed.slice.elts if isinstance(parsed.slice, ast.Tuple) else [parsed.slice]
            literal = tuple(_index_part(part) for part in parts)
            index = literal if all(map(_indexes_arrays, literal)) else None
            step = key_step(ast.literal_eval(parsed.slice))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    return Token(step, index)


def _index_part(node: ast.expr) -> Any:
    if isinstance(node, ast.Slice):
        limits = (node.lower, node.upper, node.step)
        return slice(*(None if limit is None else ast.literal_eval(limit) for limit in limits))
    return ast.literal_eval(node)


def _indexes_arrays(part: Any) -> bool:
    return part is Ellipsis or type(part) in (int, slice, list)
