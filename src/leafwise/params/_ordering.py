"""Put ties in order, each after those that it reads."""

import graphlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.params._reference import Entries, Picked, Reference
from leafwise.params._ties import Link, follow, put_tied
from leafwise.programs import entries_read
from leafwise.tree import entry_name, is_array, is_numeric, quoted


def in_order(links: Sequence[Link], reference: Reference, leaves: list[Any]) -> tuple[Link, ...]:
    """The links, each after those it reads. Refuses circles and entries that are tied twice."""
    links = sorted(links, key=lambda link: (link.target.leaf, link.first))
    owners = _owners(links, reference)
    needs: dict[int, list[int]] = {}
    for number, link in enumerate(links):
        read = [link.source] if link.source is not None else traced_reads(link, reference, leaves)
        if read is None:
            links[number] = link._replace(is_opaque=True)
            needs[number] = list(_probe(link, links, reference, leaves))
        else:
            found = (_owners_of(end, owners[end.leaf]) for end in read if end.leaf in owners)
            needs[number] = [int(other) for others in found for other in others if other >= 0]
    try:
        return tuple(links[i] for i in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        if _is_chain([links[i] for i in error.args[1]]):
            raise LeafwiseValueError(
                f"The tie that sets {_name(reference, links[error.args[1][0]])} sets several "
                "entries at once, but some of them must wait for others.\nGive each entry a tie of "
                "its own, as in {'a[1]': 'a[0]', 'a[2]': 'a[1]'}, or tie them all to the first."
            ) from None
        circle = " -> ".join(_name(reference, links[i]) for i in reversed(error.args[1]))
        fix = "Leave one of them free or fixed."
        if any(links[i].source is None for i in error.args[1]):
            fix += (
                " A tie by function depends on every value that any of its branches uses. If it "
                "needs only part of an array, index that part before computing with it."
            )
        raise LeafwiseValueError(f"Ties go in a circle: {circle}.\n{fix}") from None


def _is_chain(circle: Sequence[Link]) -> bool:
    """Whether links that read one another would have an order if each entry had its own."""
    sorter: graphlib.TopologicalSorter[tuple[int, Any]] = graphlib.TopologicalSorter()
    for target, _, source, *_ in circle:
        if source is None:
            return False
        for sets, follows in zip(target.positions.flat, source.positions.flat, strict=True):
            sorter.add((target.leaf, sets), (source.leaf, follows))
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return False
    return True


def _owners(links: Sequence[Link], reference: Reference) -> dict[int, NDArray[np.intp]]:
    """The link that sets each entry of each tied leaf, or -1. One number may stand for a leaf."""
    owners: dict[int, NDArray[np.intp]] = {}
    for number, link in enumerate(links):
        leaf, slot = link.target.leaf, reference.slots[link.target.leaf]
        if leaf not in owners and link.size == slot.size and link.mask(slot).all():
            owners[leaf] = np.array([number])
            continue
        known = owners.get(leaf, np.array([-1]))
        known = owners[leaf] = known.repeat(slot.size) if known.size < slot.size else known
        positions = link.target.positions.ravel()
        if (taken := known[positions] >= 0).any():
            position = positions[taken][0]
            is_whole = taken.sum() == slot.size
            name = slot.path if is_whole else entry_name(slot.path, slot.shape, position)
            raise LeafwiseValueError(
                f"{quoted(name)} is tied twice.\nNarrow the selectors to one tie."
            )
        known[positions] = number
    return owners


def _owners_of(entries: Entries | Picked, owners: NDArray[np.intp]) -> NDArray[np.intp]:
    return owners if owners.size == 1 else np.unique(owners[entries.positions])


def _name(reference: Reference, link: Link) -> str:
    slot = reference.slots[link.target.leaf]
    if link.size == slot.size:
        return quoted(slot.path)
    return quoted(entry_name(slot.path, slot.shape, link.first))


def traced_reads(link: Link, reference: Reference, leaves: list[Any]) -> list[Entries] | None:
    """The entries that a function reads at any values; None if it cannot be traced."""
    shapes = {
        leaf: _abstract(value)
        for leaf, value in enumerate(leaves)
        if is_numeric(value) or isinstance(value, jax.ShapeDtypeStruct)
    }

    def function(numbers: dict[int, jax.Array]) -> jax.Array:
        return follow(link, reference, [numbers.get(*pair) for pair in enumerate(leaves)])

    try:
        trace = jax.make_jaxpr(function)(shapes)
    except Exception:  # the probe calls it with real values, and so raises any error of its own
        return None
    masks = zip(shapes, entries_read(trace), strict=True)
    return [Entries(leaf, np.flatnonzero(mask)) for leaf, mask in masks if mask.any()]


def _abstract(value: Any) -> jax.ShapeDtypeStruct:
    typed = is_array(value) or isinstance(value, jax.ShapeDtypeStruct)
    dtype = value.dtype if typed else jnp.result_type(type(value))
    if isinstance(dtype, np.dtype):
        dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    return jax.ShapeDtypeStruct(np.shape(value), dtype, weak_type=not typed)


def _probe(
    link: Link, links: Sequence[Link], reference: Reference, leaves: list[Any]
) -> Iterator[int]:
    """Which links a function reads at these values, by bisection: those whose NaN changes it."""

    def filled(leaves: list[Any], numbers: range, value: float) -> list[Any]:
        leaves = list(leaves)
        for other in (links[number] for number in numbers):
            values = jnp.full(other.size, value)
            leaves[other.target.leaf] = put_tied(leaves, reference.slots, other, values)
        return leaves

    def search(numbers: range) -> Iterator[int]:
        poisoned = (filled(baseline, numbers, value) for value in (np.nan, np.inf, -np.inf))
        if all(np.array_equal(follow(link, reference, s), usual, equal_nan=True) for s in poisoned):
            return
        if len(numbers) == 1:
            yield numbers[0]
        else:
            yield from search(numbers[: len(numbers) // 2])
            yield from search(numbers[len(numbers) // 2 :])

    def concrete(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            return jnp.ones(leaf.shape, leaf.dtype)
        return jnp.asarray(leaf) if type(leaf) is float else leaf

    with jax.ensure_compile_time_eval(), jax.debug_nans(False), jax.debug_infs(False):
        baseline = filled([concrete(leaf) for leaf in leaves], range(len(links)), 1.0)
        usual = follow(link, reference, baseline)
        found = list(search(range(len(links))))
    yield from found
