"""`static_leaves`: leaves that are not arrays become static values of the call."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.plans._arguments import CallLabel, Form, leaves_of, walk_arguments
from leafwise.tree import (
    NUMPY_TYPES,
    Node,
    check_static,
    fingerprint,
    has_wildcard,
    key_step,
    match_path,
    quoted,
    select,
    short_repr,
    walk,
)

StaticLeaves = Callable[[Any], bool] | str | Iterable[str] | None
Rule = Callable[[Any], bool] | tuple[str, ...]

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, *NUMPY_TYPES)
_LAYOUTS_KEPT = 128
"""As many as a function has plans by default. Past that, paths are only worked out again."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Taken:
    """Marks the place of a static leaf in the arguments. Its value is in the call's label."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Returned:
    """Carries a static leaf of the result out of the compiled program."""

    value: Any


def checked_rule(given: Any) -> Rule | None:
    """A predicate or a tuple of selectors, or None if no leaf is to be static."""
    if given is None or (callable(given) and not isinstance(given, type)):
        return given
    several = isinstance(given, Iterable) and not isinstance(given, str | type)
    selectors = tuple(given) if several else (given,)
    for selector in selectors:
        if not isinstance(selector, str):
            raise LeafwiseTypeError(
                f"static_leaves has {short_repr(selector)}.\nPass a function from a leaf to a "
                "bool, such as callable, or selectors, such as 'model.activation'."
            )
        has_wildcard(selector)  # refuses one that cannot be read
    return selectors or None


class StaticLeafForm(Form):
    """A form whose labels hold the static leaves too, after the static arguments."""

    def __init__(self, rule: Rule, *form: Any) -> None:
        super().__init__(*form)
        self.is_plain, self._rule = False, rule
        self._layouts: dict[tuple[Any, tuple[int, ...]], dict[int, str]] = {}

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], CallLabel]:
        traced, label = super().split(args, kwargs)
        if not self._layouts:
            walk_arguments(traced, label)  # JAX's flatten does not survive a cycle
        try:
            leaves, structure = jax.tree.flatten(traced)
        except Exception:
            walk_arguments(traced, label)  # gives the path
            raise
        others = (i for i, leaf in enumerate(leaves) if not isinstance(leaf, _ARRAYS))
        rule = self._rule
        key = structure, tuple(i for i in others if not callable(rule) or rule(leaves[i]))
        if (paths := self._layouts.get(key)) is None:
            if len(self._layouts) >= _LAYOUTS_KEPT:
                self._layouts = {}
            paths = self._layouts[key] = self._paths(walk_arguments(traced, label), key[1])
        values = tuple(leaves[i] for i in paths)
        for i, path in paths.items():
            check_static(leaves[i], f"The static leaf {quoted(path)}")
            leaves[i] = _Taken()
        return jax.tree.unflatten(structure, leaves), CallLabel(
            label.traced_paths,
            (*label.static_paths, *paths.values()),
            (*label.statics, *values),
            (*label.fingerprints, *map(fingerprint, values)),
        )

    def call(self, fn: Callable[..., Any], traced: Iterable[Any], statics: Iterable[Any]) -> Any:
        rest = iter(statics)
        arguments = tuple(itertools.islice(rest, len(self.label.static_paths)))
        whole = _replacing(tuple(traced), _Taken, lambda _: next(rest))
        return self.call_whole(fn, whole, arguments)

    def call_whole(
        self, fn: Callable[..., Any], traced: Sequence[Any], statics: Iterable[Any]
    ) -> Any:
        values = [leaf for leaf in jax.tree.leaves(traced) if not isinstance(leaf, _ARRAYS)]
        root = walk(super().call(fn, traced, statics), path="result")
        given = set(map(id, values))

        def carried(leaf: Any) -> Any:
            if isinstance(leaf, _ARRAYS):
                return leaf
            is_static = self._rule(leaf) if callable(self._rule) else id(leaf) in given
            return _Returned(leaf) if is_static else leaf

        return root.rebuild([carried(leaf.value) for leaf in root.leaves()])

    def finish(self, result: Any) -> Any:
        return _replacing(result, _Returned, lambda returned: returned.value)

    def _paths(self, roots: list[Node], candidates: tuple[int, ...]) -> dict[int, str]:
        """The path of each static leaf, by its position among the call's leaves."""
        leaves = leaves_of(roots)
        if callable(self._rule):
            return {i: leaves[i].path for i in candidates}
        chosen = {leaf for selector in self._rule for leaf in _selected(roots, selector)}
        return {i: leaves[i].path for i in candidates if leaves[i] in chosen}


def _selected(roots: list[Node], selector: str) -> Iterator[Node]:
    """The leaves at or below what a selector names."""
    named: dict[str, Node] = {}
    for root in roots:
        name, bracket, rest = root.path.partition("[")
        if name and bracket:  # one of *args
            group = named.setdefault(key_step(name), Node((), name, {}, (), 0))
            group.children[bracket + rest] = root
        else:
            named[key_step(name) if name else root.path] = root
    for match in select(Node({}, "", named, (), 0), selector):
        is_array = match.static is None and isinstance(match.node.unwrapped.value, _ARRAYS)
        if is_array and not has_wildcard(selector):
            raise LeafwiseValueError(
                f"static_leaves names {quoted(match_path(match))}, but an array cannot be static."
                "\nPass a Python value there, or leave it out of static_leaves."
            )
        yield from match.node.leaves() if match.static is None else ()


def without_static_leaves(tree: Any) -> Any:
    """Arguments or a result with None at each static leaf, as `equinox.filter` would give."""
    return _replacing(tree, (_Taken, _Returned), lambda _: None)


def _replacing(tree: Any, kind: type | tuple[type, ...], new: Callable[[Any], Any]) -> Any:
    return jax.tree.map(
        lambda leaf: new(leaf) if isinstance(leaf, kind) else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, kind),
    )
