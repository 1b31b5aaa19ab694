"""Find what a selector names in a tree."""

import difflib
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.tree._classes import class_info
from leafwise.tree._objects import attributes_of, why_a_leaf
from leafwise.tree._syntax import Token, parse
from leafwise.tree._walk import Node, join, key_step, quoted

Indices = tuple[tuple[Any, ...], ...]
"""NumPy indices into a leaf, applied one after another."""


class Match(NamedTuple):
    """A node, some entries of a leaf, or a static field of a node.

    Attributes:
        static: The name of the static field.
    """

    node: Node
    indices: Indices = ()
    static: str | None = None

    def entries(self) -> NDArray[np.intp]:
        """The C-order positions that the indices pick, in the shape they pick them."""
        return picked_positions(np.shape(self.node.unwrapped.value), self.indices)


def _picked(values: Any, shape: tuple[int, ...], indices: Indices) -> NDArray[Any]:
    """Index a broadcast view, so that the cost is that of what is picked."""
    picked = np.broadcast_to(values, shape)
    for index in indices:
        picked = picked[index]
    return np.asarray(picked)


def picked_shape(shape: tuple[int, ...], indices: Indices) -> tuple[int, ...]:
    """The shape of what the indices pick from an array of this shape."""
    return _picked(False, shape, indices).shape if indices else shape


def picked_positions(shape: tuple[int, ...], indices: Indices) -> NDArray[np.intp]:
    """The C-order positions that the indices pick, in the shape they pick them."""
    if not indices:
        return np.arange(math.prod(shape)).reshape(shape)
    positions = np.zeros(picked_shape(shape, indices), np.intp)
    for length, along in zip(shape, np.indices(shape, sparse=True), strict=True):
        positions *= length
        positions += _picked(along, shape, indices)
    return positions


def select(root: Node, selector: str) -> list[Match]:
    """Everything that `selector` names, in leaf order. Naming nothing is an error."""
    tokens = parse(selector)
    matches = [Match(root)]
    for position, token in enumerate(tokens):
        strict = not any(earlier.is_wild for earlier in tokens[: position + 1])
        found = [new for match in matches for new in _advance(match, token, selector, strict)]
        if not found:
            raise _no_match(root, selector, matches, token)
        matches = list({(id(m.node), repr(m.indices), m.static): m for m in found}.values())
    if tokens and tokens[-1].step == "**":
        matches = [match for match in matches if match.node.unwrapped.is_leaf]
        if not matches:
            raise _no_match(root, selector, [], tokens[-1])
    # A wildcard aimed at the user's own values must not reconfigure another library's objects.
    own = [match for match in matches if match.static is None or class_info(match.node.kind)]
    return sorted(own or matches, key=lambda match: match.node.start)


def _no_match(root: Node, selector: str, reached: list[Match], token: Token) -> LeafwiseValueError:
    """Why `token` leads nowhere from what the selector had reached."""
    for node in (match.node.unwrapped for match in reached if match.static is None):
        name = token.step.removeprefix(".")
        has_it = name in attributes_of(node.value) or (
            inspect.getattr_static(node.kind, name, None) is not None
        )
        if node.is_leaf and not isinstance(node.value, jax.ShapeDtypeStruct):
            why = why_a_leaf(node.value)
            if why and (has_it or len(reached) == 1):
                return LeafwiseValueError(
                    f"{selector!r} matches nothing: {quoted(node.path)} is {why[0]}.\n{why[1]}"
                )
        elif has_it and not node.is_leaf and not isinstance(node.value, dict | list | tuple):
            return LeafwiseValueError(
                f"{selector!r} matches nothing: {quoted(join(node.path, token.step))} is a "
                "property, a method or an ignored attribute, and only stored fields have paths.\n"
                "Read it as an attribute. To change it, change what it is computed from. "
                + nearest(selector, _paths_in(node))
            )
    return LeafwiseValueError(
        f"{selector!r} matches nothing.\n{nearest(selector, _paths_in(root))}"
    )


def _paths_in(top: Node) -> list[str]:
    return [leaf.path for leaf in top.leaves()]


def has_wildcard(selector: str) -> bool:
    """Whether the selector holds `*` or `**`."""
    return any(token.is_wild for token in parse(selector))


def ends_in_wildcard(selector: str) -> bool:
    """Whether the selector takes whatever is there, and does not name its last part."""
    return any(token.is_wild for token in parse(selector)[-1:])


def nearest(name: str, candidates: Sequence[str]) -> str:
    """A sentence that suggests the candidates most like `name`."""
    if not candidates:
        return "There are no paths to choose from."
    if list(candidates) == [""]:
        return "There is only one value, and its path is the empty string ''."
    close = difflib.get_close_matches(name[:200], candidates, n=5, cutoff=0.3) or candidates[:5]
    return f"The nearest paths are {', '.join(map(quoted, close))}."


def entry_name(path: str, shape: tuple[int, ...], position: int) -> str:
    """The name of one entry of a leaf, such as `matrix[0, 1]`."""
    if not shape:
        return path
    return f"{path}[{', '.join(str(i) for i in np.unravel_index(position, shape))}]"


def _advance(match: Match, token: Token, selector: str, strict: bool) -> Iterator[Match]:
    node = match.node.unwrapped
    if match.static is not None:
        return
    if token.step == "**":
        yield from [match] if node.is_leaf else map(Match, _outermost(match.node))
    elif node.is_leaf:
        if token.as_index is not None:
            yield from _index_leaf(match, token.as_index, selector, strict)
    elif token.step == "*":
        yield from map(Match, node.children.values())
    elif token.step in node.children:
        yield Match(node.children[token.step])
    elif isinstance(node.value, list | tuple) and token.as_index is not None:
        yield from _index_sequence(list(node.children.values()), token.as_index)
    else:
        yield from (
            Match(node, (), name) for name in node.statics() if key_step(name) == token.step
        )


def _outermost(top: Node) -> Iterator[Node]:
    """Each path at or below `top` once: a wrapper stands for what it wraps."""
    inside_wrapper = False
    for node in top.nodes():
        if not inside_wrapper:
            yield node
        inside_wrapper = "" in node.children


def _index_sequence(children: list[Node], index: tuple[Any, ...]) -> list[Match]:
    try:
        return [Match(children[i]) for i in np.arange(len(children))[index].ravel()]
    except (IndexError, TypeError, ValueError):
        return []


def _index_leaf(match: Match, index: tuple[Any, ...], selector: str, strict: bool) -> list[Match]:
    narrowed = Match(match.node, (*match.indices, index))
    shape = np.shape(match.node.unwrapped.value)
    try:
        return [] if 0 in picked_shape(shape, narrowed.indices) else [narrowed]
    except (IndexError, TypeError, ValueError) as error:
        if not strict:
            return []
        raise LeafwiseValueError(
            f"{selector!r} does not fit {quoted(match.node.path)}, which has shape {shape}: "
            f"{error}.\nUse an index inside that shape."
        ) from None


def match_path(match: Match) -> str:
    """The path of the node or static field."""
    return join(match.node.path, key_step(match.static)) if match.static else match.node.path
