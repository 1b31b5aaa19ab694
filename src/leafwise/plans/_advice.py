"""How to make a leaf static, which depends on who owns the class that holds it."""

from collections.abc import Sequence

from leafwise.nodes import is_model
from leafwise.tree import Node, class_info, is_array

_CONTAINERS = (dict, list, tuple)


def how_to_make_static(path: str, roots: Sequence[Node], *, is_result: bool = False) -> str:
    """A clause that says what to do about the leaf at `path`."""
    chain = next(filter(None, (_chain(root, path) for root in roots)))
    owners = [i for i, node in enumerate(chain[:-1]) if not issubclass(node.kind, _CONTAINERS)]
    if not owners:
        if is_result:
            return "return it in a field of a @leafwise.model marked with leafwise.static()"
        if len(chain) == 1 and path.isidentifier():
            return f"pass static_argnames={path!r}"
        return "pass it as an argument of its own, and list that in static_argnames"
    owner, field = chain[owners[-1]], chain[owners[-1] + 1]
    cls = owner.kind.__name__
    if class_info(owner.kind):
        name = field.path.removeprefix(owner.path).removeprefix(".")
        if not field.is_leaf and any(is_array(leaf.value) for leaf in field.leaves()):
            how = "leafwise.static()" if is_model(owner.kind) else "static_keys"
            return f"move it to a field of its own in {cls}, and declare that with {how}"
        if is_model(owner.kind):
            fix = f"mark the field {name!r} of {cls} with leafwise.static()"
        else:
            fix = f"add {name!r} to static_keys in the policy of {cls}"
        if field.is_leaf:
            return fix
        fix = f"{fix}, as a tuple that holds no array"
        return fix if is_result else f"pass static_leaves={field.path!r} to compile_tree. Or {fix}"
    if any(base.__module__.partition(".")[0] == "equinox" for base in owner.kind.__mro__):
        split = "split the module with arrays, rest = equinox.partition(module, equinox.is_array)"
        if is_result:
            return f"{split} and return only arrays"
        return (
            f"pass static_leaves={chain[0].path!r} to compile_tree. Or {split}, pass arrays, and "
            "call equinox.combine(arrays, rest) inside the function"
        )
    if is_result:
        return f"return the arrays of the {cls} without it"
    return (
        f"pass static_leaves={chain[0].path!r} to compile_tree. Or close over the {cls}, and pass "
        "only its arrays"
    )


def _chain(node: Node, path: str) -> list[Node]:
    """The nodes from this one down to the leaf at `path`; none if it is not below."""
    if node.is_leaf or not path.startswith(node.path):
        return [node] if node.is_leaf and node.path == path else []
    below = next(filter(None, (_chain(child, path) for child in node.children.values())), None)
    return [node, *below] if below else []
