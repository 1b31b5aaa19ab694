"""Notice when a fit takes an undeclared cache for a value in its own right."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from leafwise.fitting.tracing._inputs import Inputs
from leafwise.params import Selection
from leafwise.plans import LazyCache, classes_in, lazy_caches, uncompiled
from leafwise.programs import Cache, Reached, without_leaks
from leafwise.tree import quoted

_MAX_REMEMBERED = 64
"""As many as there are compiled programs. A search traces the function several times."""

_found = Cache[list[LazyCache]](_MAX_REMEMBERED)


def cache_doubts(
    function: Callable[..., Any],
    reached: Sequence[Reached],
    build: Callable[..., tuple[Any, Any, Any]],
    shapes: Sequence[Any],
    inputs: Inputs,
    selection: Selection,
    key: Hashable,
) -> tuple[str, ...]:
    """A warning for each cache that is computed from free entries.

    `build` makes the model and the arguments from arrays of these `shapes`, the free entries first.
    """
    classes = (*classes_in(inputs.model_structure), *classes_in(inputs.args_structure))
    if not classes:
        return ()

    def arguments(*arrays: Any) -> dict[str, Any]:
        model, args, _ = build(*arrays)
        return {"": model} | {f"args[{i}]": arg for i, arg in enumerate(args)}

    def call(given: Mapping[str, Any]) -> Any:
        with without_leaks(reached):
            return uncompiled(function)(*given.values())

    # Another class or function may compute the same while it treats the attributes differently.
    key = (
        key,
        tuple(leaf.path for leaf in (*inputs.model, *inputs.args)),
        classes,
        getattr(function, "__code__", None),
    )
    caches = _found.get(key, lambda: lazy_caches(arguments, call, shapes, sources=[0]))
    if not caches:
        return ()
    slots = selection.reference.slots
    free = {slots[entries.leaf].path for entries in selection.free}
    tied = {slots[link.target.leaf].path for link in selection.links}
    return tuple(
        f"{quoted(cache.path)} is a cache of a value that depends on the free parameters, but the "
        f"fit {'holds it still' if free.isdisjoint(cache.leaves) else 'varies it on its own'}, "
        f"so the result is wrong.\n{cache.fix}"
        for cache in caches
        if not tied.issuperset(cache.leaves)
    )
