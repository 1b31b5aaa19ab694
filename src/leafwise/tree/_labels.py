"""Give each leaf a label, by selector."""

from collections.abc import Iterator, Mapping
from typing import Any

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree._select import has_wildcard, match_path, select
from leafwise.tree._walk import IsLeaf, Node, quoted, walk


def labels(
    tree: Any, selectors: Mapping[str, Any], default: Any = None, is_leaf: IsLeaf = None
) -> Any:
    """A tree like `tree` with a label at each leaf, for Optax's masks and `multi_transform`.

    Optax calls a tree of labels that is callable, as that of a model with `__call__` is. So give it
    `lambda u: labels(u, ...)`, which suits any model.

    Args:
        tree: Any pytree, such as `Parameterization.unconstrain` returns. A None stays None.
        selectors: Maps a selector to the label of every leaf at or below it. Where several name a
            leaf the last wins, but none may lose all its leaves that way.
        default: The label of the other leaves. Without one, every leaf must be named.
        is_leaf: Says which containers take one label as a whole, as for `paths`.
    """
    if not isinstance(selectors, Mapping):
        raise LeafwiseTypeError(
            f"labels takes a mapping such as {{'**.bias': 'fast'}}, but got {selectors!r}."
        )
    root = walk(tree, is_leaf)
    named = {selector: list(_leaves_named(root, selector)) for selector in selectors}
    winners = {leaf: selector for selector, leaves in named.items() for leaf in leaves}
    for selector, leaves in named.items():
        if leaves and all(selectors[winners[leaf]] != selectors[selector] for leaf in leaves):
            raise LeafwiseValueError(
                f"{selector!r} labels nothing, since {winners[leaves[0]]!r} comes later and takes "
                f"{quoted(leaves[0].path)}.\nPut the wider selector first."
            )
    leaves = root.leaves()
    if default is None and (missed := [leaf for leaf in leaves if leaf not in winners]):
        others = f", nor for {len(missed) - 1} more" * (len(missed) > 1)
        raise LeafwiseValueError(
            f"There is no label for {quoted(missed[0].path)}{others}.\n"
            "Add a selector, or pass default=, which for a mask is True or False."
        )
    return root.rebuild(
        [selectors[winners[leaf]] if leaf in winners else default for leaf in leaves]
    )


def _leaves_named(root: Node, selector: str) -> Iterator[Node]:
    for match in select(root, selector):
        if match.indices:
            raise LeafwiseValueError(
                f"{selector!r} names entries of {quoted(match.node.path)}, but a leaf has one "
                "label.\nName the whole leaf. To freeze entries, use a Parameterization's fixed=."
            )
        if match.static is None:
            yield from match.node.leaves()
        elif not has_wildcard(selector):
            raise LeafwiseTypeError(
                f"{quoted(match_path(match))} is static, so it takes no label.\nLeave it out."
            )
