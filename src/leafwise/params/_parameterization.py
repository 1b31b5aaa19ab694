"""Choose what is free, bounded or tied, outside the model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _warn
from leafwise.nodes import LeafwiseFrozenError
from leafwise.params import _choosing, _records, _shaped, _state
from leafwise.params._calling import prepared_args, real_scalar
from leafwise.params._fields import Field, fields_of, set_from_vector
from leafwise.params._ordering import in_order
from leafwise.params._passed_over import passed_over
from leafwise.params._reference import Reference
from leafwise.params._rounding import warn_of_lost_digits
from leafwise.params._rules import Constraint, Rules
from leafwise.params._selection import Selection
from leafwise.params._ties import Tie, links_from
from leafwise.params._values import value_key
from leafwise.tree import (
    StoredClass,
    fingerprint,
    meaning_of,
    node_data,
    plain_numpy,
    register_stored,
    walk,
)

T = TypeVar("T")

Free = str | Iterable[str] | Mapping[str, Constraint | None]
Transforms = Sequence[Constraint | None] | None

_PATHS_SHOWN = 12


@jax.tree_util.register_static
class Parameterization:
    """Which numbers in a model are free, how they are constrained, and which follow others.

    An *entry* is one number of one leaf. A *selector* is a path such as `"lines[0].width"`, which
    may hold wildcards and indices. The *vector* holds the free entries in unconstrained form, as a
    sampler or an optimiser needs them: the logarithm of a positive width, for example.

    It is immutable, compares and hashes by value, and can be a static or ordinary `jit` argument.
    It keeps the model's structure and none of its values. `save` can store it.

    Args:
        model: Any pytree.
        free: A selector, a list of them, or a mapping from selector to a constraint or None.
            A wildcard, or the path of a container, frees the floating leaves there. It skips other
            leaves, and the settings of Equinox's layers, such as a dropout rate.
        fixed: Selectors to take out of `free`.
        tied: Maps a selector to what it follows: a path, a `Tie` or a function of the model.
    """

    _selection: Selection

    def __init__(
        self,
        model: Any,
        free: Free = "**",
        *,
        fixed: str | Iterable[str] = (),
        tied: Mapping[str, str | Tie | Callable[[Any], Any]] | None = None,
    ) -> None:
        root = walk(model)
        reference = Reference.of(root)
        rules = _choosing.by_selectors(reference, root, free)
        rules = _choosing.switched(rules, reference, root, fixed, free=False)
        links = links_from(reference, root, {} if tied is None else tied)
        ordered = in_order(links, reference, jax.tree.leaves(model))
        vars(self)["_selection"] = Selection(reference, rules, ordered)
        self._selection.passed_over = passed_over(root, free, fixed)

    @classmethod
    def _of(cls, selection: Selection) -> Self:
        self = cls.__new__(cls)
        vars(self)["_selection"] = selection
        return self

    @classmethod
    def from_where(cls, model: T, where: Callable[[T], Any], transforms: Transforms = None) -> Self:
        """Free the leaf, or tuple of leaves, that `where(model)` returns.

        `transforms` gives a constraint or None for each, in that order.
        """
        reference = Reference.of(walk(model))
        return cls._of(Selection(reference, _choosing.by_where(reference, where, transforms), ()))

    @classmethod
    def from_filter(cls, model: Any, free_spec: Any, transforms: Transforms = None) -> Self:
        """Free what a tree of bools or boolean arrays marks. One bool may stand for a subtree.

        `transforms` gives a constraint or None for each leaf with a free entry, in leaf order.
        """
        root = walk(model)
        reference = Reference.of(root)
        rules = _choosing.by_filter(reference, root, free_spec, transforms)
        return cls._of(Selection(reference, rules, ()))

    @classmethod
    def from_dict(cls, model: Any, data: Mapping[str, Any]) -> Self:
        """Rebuild a parameterization from what `to_dict` returned, for a model like the first."""
        return cls._of(_records.from_record(model, data))

    def to_dict(self) -> dict[str, Any]:
        """The selection as data that `json.dumps` takes, and that `from_dict` reads.

        Ties by function and user-written bijectors are code, so they are refused.
        """
        return _records.to_record(self._selection)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self._selection.size

    @property
    def names(self) -> tuple[str, ...]:
        """A label for each coordinate of the vector, such as `"season.sin[0]"`."""
        return self._selection.coordinate_names

    @property
    def free_spec(self) -> Any:
        """A tree like the model: a bool for each leaf, or a mask where it is partly free."""
        reference = self._selection.reference
        marks: list[Any] = [False] * len(reference.slots)
        for leaf in self._selection.free_leaves:
            mask, shape = self._selection.rules[leaf].mask, reference.slots[leaf].shape
            marks[leaf] = True if mask.all() else np.broadcast_to(mask, shape).copy()
        return reference.structure.unflatten(marks)

    def fix(self, *selectors: str) -> Self:
        """A copy with these entries fixed. They keep their constraints for a later `free`."""
        return self._switched(selectors, free=False)

    def free(self, *selectors: str) -> Self:
        """A copy with these entries free, under any constraints they had. Ties stay ties."""
        return self._switched(selectors, free=True)

    def _switched(self, selectors: Sequence[str], *, free: bool) -> Self:
        old = self._selection
        rules: dict[int, Rules] = _choosing.switched(
            old.rules, old.reference, old.reference.skeleton(), selectors, free=free
        )
        for selector in filter(old.is_tied, selectors):
            _warn(
                f"{selector!r} is tied, and stays tied, so {'freeing' if free else 'fixing'} it "
                "does nothing.\nBuild a Parameterization without that tie."
            )
        return self._of(Selection(old.reference, rules, old.links))

    def unconstrain(self, model: Any) -> Any:
        """A tree like `model`, with unconstrained values at its free leaves and None elsewhere.

        Each is a new array in its leaf's dtype. A partly free leaf keeps its shape, with zeros for
        the entries that are not free. A bijector that takes a whole leaf decides its own shape.
        Values outside their domains, or on an edge, are treated as by `to_vector`.
        """
        return _shaped.unconstrain(self._selection, model)

    def constrain(self, model: T, u: Any) -> T:
        """A copy of `model` with its free entries set from `u`, and its ties applied.

        `u` is a tree such as `unconstrain` returns. Its entries that are not free are ignored.
        """
        return cast(T, _shaped.constrain(self._selection, model, u))

    def to_vector(self, model: Any) -> jax.Array:
        """The unconstrained coordinates of the free entries, in leaf order and then C order.

        A concrete value outside its domain is refused. One on an edge of its `Bounds` moves just
        inside, so that a fit can start a sampler. It warns if limits leave a leaf few digits.
        """
        leaves = self._selection.leaves(model)
        entries = self._selection.gather(leaves)
        if isinstance(entries, np.ndarray):
            self._selection.check_domain(entries)
            warn_of_lost_digits(self._selection, leaves, entries.dtype)
        return jnp.asarray(self._selection.chart.inverse(jnp.asarray(entries)))

    def from_vector(self, model: T, vec: ArrayLike | Sequence[float]) -> T:
        """A copy of `model` with its free entries set from `vec`, and its ties applied."""
        selection = self._selection
        leaves = set_from_vector(
            selection, self._fields, self._vector(vec), selection.leaves(model)
        )
        return cast(T, selection.reference.structure.unflatten(leaves))

    def log_det_jacobian(self, vec: ArrayLike | Sequence[float]) -> jax.Array:
        """`log |det|` of the Jacobian from `vec` to the free entries."""
        return self._selection.chart.log_det_jacobian(self._vector(vec))

    def log_density(
        self, log_prob: Callable[..., Any], model: Any, args: Sequence[Any] = ()
    ) -> Callable[[jax.Array], jax.Array]:
        """The log density as a function of the vector, which is what a sampler needs.

        It is `log_prob(model, *args)` at the model for that vector, plus `log_det_jacobian`. So
        write `log_prob` as a density over the model's own values, and not the unconstrained ones.
        """
        self._selection.leaves(model)
        data = prepared_args(
            args, lambda *data: log_prob(self.from_vector(model, jnp.zeros(self.size)), *data)
        )

        def log_density(vec: jax.Array) -> jax.Array:
            value = real_scalar(log_prob(self.from_vector(model, vec), *data), "log_prob")
            return value + self.log_det_jacobian(vec)

        return log_density

    def named(self, model: Any, vectors: ArrayLike) -> dict[str, Any]:
        """Turn many vectors, such as a sampler's draws, into the model's values by path.

        Vectors of shape `(..., size)` give `{path: array of shape (..., *leaf shape)}`. Every leaf
        with a free or tied entry is there, in its own unit.
        """
        selection = self._selection
        leaves, draws = selection.leaves(model), self._vector(vectors, stacked=True)

        def varying(vec: jax.Array) -> list[Any]:
            values = set_from_vector(selection, self._fields, vec, leaves)
            return [values[leaf] for leaf in selection.varying]

        stack = draws.shape[:-1]
        values = jax.device_get(jax.vmap(varying)(draws.reshape(math.prod(stack), self.size)))
        slots = (selection.reference.slots[leaf] for leaf in selection.varying)
        return {s.path: v.reshape(stack + s.shape) for s, v in zip(slots, values, strict=True)}

    def _vector(self, vec: Any, *, stacked: bool = False) -> jax.Array:
        if meaning := meaning_of(vec):
            raise LeafwiseTypeError(
                f"The vector is {meaning.found}, but coordinates have no unit.\n"
                "Put the value in the model with leafwise.replace, and take to_vector of that."
            )
        vec = jnp.asarray(plain_numpy(vec) if isinstance(vec, np.ndarray) else vec)
        if (vec.shape[-1:] if stacked else vec.shape) != (self.size,):
            raise LeafwiseValueError(
                f"The vector has shape {vec.shape}, but this Parameterization has {self.size} "
                f"coordinates.\nPass shape ({'..., ' * stacked}{self.size},), as to_vector gives."
            )
        if jnp.iscomplexobj(vec):
            raise LeafwiseTypeError(f"The vector is {vec.dtype}.\nPass real coordinates.")
        return jnp.asarray(vec.astype(jnp.result_type(vec, float)))

    @cached_property
    def _fields(self) -> list[Field]:
        return fields_of(self._selection)

    @cached_property
    def _hash(self) -> int:
        return hash(self._selection.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameterization) and self._selection.key == other._selection.key

    def __getstate__(self) -> dict[str, Any]:
        return {"_selection": self._selection}  # hashes differ between processes

    def __setattr__(self, name: str, value: Any) -> None:
        raise LeafwiseFrozenError(
            f"Cannot set '{name}': a Parameterization is immutable.\n"
            "Use fix or free, or build another."
        )

    def __repr__(self) -> str:
        slots, links = self._selection.reference.slots, self._selection.links

        def listed(leaves: Iterable[int]) -> str:
            paths = [repr(slots[leaf].path) for leaf in sorted(set(leaves))]
            return f"[{', '.join(paths[:_PATHS_SHOWN])}{', ...' * (len(paths) > _PATHS_SHOWN)}]"

        free = listed(self._selection.free_leaves)
        tied = f", tied={listed(link.target.leaf for link in links)}" if links else ""
        return f"Parameterization(size={self.size}, free={free}{tied})"


register_stored(
    StoredClass(
        Parameterization,
        "leafwise.Parameterization",
        _state.VERSION,
        state=lambda p: _state.to_state(p._selection),
        restore=lambda state, _: Parameterization._of(_state.from_state(state)),
        is_setting=True,
        models=("model",),
        paths=("leaves", "ties", "ties.*.*.source"),
        vector=lambda p: p._selection.coordinates_by_path,
    )
)

_MAX_SELECTIONS_KEPT, _MAX_ENTRIES_KEPT = 64, 1000
"""A selection holds several numbers for each entry, so together these stay within a few MB."""

_recent: dict[Any, Selection] = {}


def selection_for(model: Any, free: Free) -> Selection:
    """The selection of `Parameterization(model, free)`. Small ones are kept, for repeated fits."""
    reference = Reference.of(walk(model))
    # JAX calls structures equal whose static values are, as 1 and True are, or 0.0 and -0.0.
    key = reference, fingerprint(node_data(reference.structure)), value_key(free)
    plain = type(free) in (str, list, tuple, dict)
    selection = (plain and _recent.get(key)) or Parameterization(model, free)._selection
    if plain and sum(reference.slots[leaf].size for leaf in selection.rules) <= _MAX_ENTRIES_KEPT:
        if len(_recent) >= _MAX_SELECTIONS_KEPT:
            _recent.clear()
        _recent[key] = selection
    return selection
