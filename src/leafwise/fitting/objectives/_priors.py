"""The priors of a call, bound to the entries of its model, as terms of its trace."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.data import as_floats, unit_of
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.objectives._densities import (
    Density,
    Differentiated,
    GaussianDensity,
    LogNormal,
    Normal,
    Prior,
)
from leafwise.fitting.tracing import Input, Inputs, Problem
from leafwise.params import Selection
from leafwise.solvers import Array, from_jax
from leafwise.tree import entry_name, in_unit, kind_name, plain_numpy, quoted

MAX_DESCRIBED = 4
"""How many of a prior's numbers a report spells out."""


class PriorTerm(NamedTuple):
    """One prior on some entries of one leaf.

    Attributes:
        places: Where each is among the free and then tied entries, or -1 if it is fixed.
        settings: Those of the density. Each has a value for each entry, after any axis of rows.
        is_shared: Which entries all the rows of a shared fit have in common.
    """

    leaf: int
    positions: NDArray[np.intp]
    places: NDArray[np.intp]
    density: Density
    settings: tuple[NDArray[Any], ...]
    description: str
    is_shared: NDArray[np.bool_]

    def settings_of(self, rows: Array) -> list[Array]:
        """The settings of some rows of the batch."""
        return [x[rows] if x.ndim > 1 else x for x in self.settings]


@dataclasses.dataclass(frozen=True)
class Priors:
    """All the terms.

    Attributes:
        rows: How many rows of a shared fit count. Each takes that share of a shared entry's prior.
        variance: That of one residual, where it is not estimated by each row for itself.
        held: How many coordinates a refit holds, which gives the data their freedom back.
    """

    terms: tuple[PriorTerm, ...]
    dtype: Any
    rows: int = 1
    variance: float = 1.0
    held: int = 0

    @property
    def data(self) -> list[Input]:
        """The numbers that `appended` takes, so that changing them compiles nothing."""
        arrays = [np.array([self.variance, self.held])]
        for term in self.terms:
            arrays += [np.where(term.is_shared, self.rows**-0.5, 1), *term.settings]
        return [
            Input(f"(priors)[{i}]", x.astype(self.dtype), 0 if x.ndim > 1 else None)
            for i, x in enumerate(arrays)
        ]

    def put_in(self, problem: Problem) -> Problem:
        """A trace of the same terms with our numbers, which are the last of its data."""
        data, inputs = self.data, problem.inputs._replace(priors=self)
        return problem._replace(data=[*problem.data[: -len(data)], *data], inputs=inputs)

    def appended(
        self, outputs: jax.Array, leaves: Sequence[Any], data: Sequence[jax.Array], residuals: bool
    ) -> jax.Array:
        """A likelihood with the priors in it, or residuals followed by a tail.

        The tail is the priors' residuals, then their cost, and last `variance` and `held`.
        """
        given, tail, cost = iter(data[1:]), [], jnp.zeros(1, outputs.dtype)
        for term in self.terms:
            share, settings = next(given), [from_jax(next(given)) for _ in term.settings]
            picked = _picked(jnp.ravel(leaves[term.leaf]), term.positions)
            values = from_jax(picked.astype(outputs.dtype))
            cost += jnp.sum(term.density.costs(values, *settings) * share**2)
            if residuals:
                tail.append(term.density.residuals(values, *settings) * share)
        return jnp.concatenate([outputs, *tail, cost, data[0]]) if residuals else outputs + cost / 2

    def sharing(self, is_shared: NDArray[np.bool_], selection: Selection) -> "Priors":
        """The same in a fit whose rows have these free and tied entries in common."""
        terms = []
        for term in self.terms:
            flags = is_shared[term.places] | (term.places < 0)
            name = quoted(selection.reference.slots[term.leaf].path)
            if term.density.is_joint and not flags.all():
                if flags[term.places >= 0].any():
                    raise LeafwiseValueError(
                        f"One prior is over entries of {name} that are shared and others that are "
                        "not.\nGive the two kinds a prior each."
                    )
                flags = np.zeros_like(flags)
            if any(x.ndim > 1 and (x[:, flags] != x[:1, flags]).any() for x in term.settings):
                raise LeafwiseValueError(
                    f"{name} is shared, but its prior differs from row to row.\nGive it one prior."
                )
            terms.append(term._replace(is_shared=flags))
        return dataclasses.replace(self, terms=tuple(terms))


def _picked(flat: jax.Array, positions: NDArray[np.intp]) -> jax.Array:
    """By a slice where one will do, through which native code sees which derivatives are zero."""
    if (np.diff(positions) == 1).all():
        return flat[int(positions[0]) : int(positions[-1]) + 1]
    return flat[positions]


def with_priors(inputs: Inputs, selection: Selection, priors: Any) -> Inputs:
    """The inputs of a call, with its `priors` checked and bound."""
    if priors is not None and not isinstance(priors, Mapping):
        raise LeafwiseTypeError(
            f"priors must map selectors to priors, but is a {kind_name(priors)}.\n"
            "For example: priors={'width': leafwise.Normal(2.0, 0.1)}."
        )
    if not priors:
        return inputs
    leaves = selection.leaves(inputs.one_model())
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(selection.dtype(leaves), np.float32)
    terms = [
        term
        for selector, prior in priors.items()
        for term in _terms(selector, prior, selection, inputs.rows, dtype)
    ]
    _check_once(terms, selection)
    _check_start(terms, selection, inputs, leaves, dtype)
    return inputs._replace(priors=Priors(tuple(terms), dtype))


def _places(selection: Selection, leaf: int) -> NDArray[np.intp]:
    """Where each entry of a leaf is among the free and then tied entries, or -1."""
    places, start = np.full(selection.reference.slots[leaf].size, -1), 0
    for owner, positions in (*selection.free, *(link.target for link in selection.links)):
        if owner == leaf:
            places[positions.ravel()] = start + np.arange(positions.size)
        start += positions.size
    return places


def _terms(
    selector: str, prior: Any, selection: Selection, rows: int | None, dtype: Any
) -> Iterator[PriorTerm]:
    if not isinstance(prior, Prior) or isinstance(prior, type):
        raise LeafwiseTypeError(
            f"The prior of {selector!r} is a {kind_name(prior)}, which is not a distribution.\n"
            "Use leafwise.Normal(mean, sigma), leafwise.LogNormal(median, sigma), or any object "
            "whose log_prob(value) is written with jax.numpy."
        )
    reference = selection.reference
    named = reference.floating(reference.skeleton(), selector, "given a prior")
    found = [(leaf, at, _places(selection, leaf)[at.ravel()]) for leaf, at in named]
    if not (found := [each for each in found if (each[2] >= 0).any()]):
        fixed = f" {quoted(reference.slots[named[0].leaf].path)} is fixed." if named else ""
        raise LeafwiseValueError(
            f"The prior of {selector!r} names no free or tied entry.{fixed}\n"
            "Free it, or leave the prior out."
        )
    for leaf, at, places in found:
        slot, varies = reference.slots[leaf], places >= 0
        what = f"the prior of {quoted(slot.path)}"
        if type(prior) not in (Normal, LogNormal):
            density = Differentiated(prior, at.shape, varies)
            _check_log_prob(density, what, dtype)
            text = type(prior).__name__
            yield PriorTerm(leaf, at.ravel(), places, density, (), text, np.zeros(at.size, bool))
            continue
        centre, sigma = (
            _spread(value, f"The {name} of {what}", unit, at.shape, rows)[..., varies]
            for name, value, unit in with_units(cast(Normal | LogNormal, prior), slot.unit)
        )
        text = f"{type(prior).__name__}({_shown(centre)}, {_shown(sigma)})"
        is_logarithmic = isinstance(prior, LogNormal)
        peak = np.log(centre) - sigma**2 if is_logarithmic else centre
        settings = peak.astype(dtype), (1 / sigma).astype(dtype)
        entries = at.ravel()[varies], places[varies]
        yield PriorTerm(
            leaf, *entries, GaussianDensity(is_logarithmic), settings, text, ~varies[varies]
        )


def with_units(prior: Normal | LogNormal, unit: Any) -> list[tuple[str, Any, Any]]:
    """The name, value and proper unit of each argument of a prior, for an entry with this unit."""
    if isinstance(prior, Normal):
        return [("mean", prior.mean, unit), ("sigma", prior.sigma, unit)]
    return [("median", prior.median, unit), ("sigma", prior.sigma, None)]


def _spread(value: Any, what: str, unit: Any, shape: tuple[int, ...], rows: int | None) -> Array:
    """A number for each entry, after an axis of rows if each has its own."""
    array = as_floats(value if unit_of(value) is None else in_unit(value, unit, what), what)
    lead = array.shape[: max(array.ndim - len(shape), 0)]
    try:
        if lead and math.prod(lead) not in (1, rows):
            raise ValueError(lead)
        spread = np.broadcast_to(array, lead + shape).reshape(-1, math.prod(shape))
    except ValueError:
        batch = "" if rows is None else f", or {(rows, *shape)} for each row its own"
        raise LeafwiseValueError(
            f"{what} has shape {array.shape}.\nGive one number, or the shape {shape}{batch}."
        ) from None
    if math.prod(lead) == rows and lead:
        return spread
    if np.isnan(spread).any():
        raise LeafwiseValueError(f"{what} has NaN in it.\nGive a finite number for each entry.")
    return np.asarray(spread[0])


def _shown(values: Array) -> str:
    if values.size and (values == values.flat[0]).all():
        return f"{values.flat[0]:.6g}"
    if values.ndim > 1:
        return "by row"
    return (
        f"[{', '.join(f'{x:.6g}' for x in values)}]" if values.size <= MAX_DESCRIBED else "by entry"
    )


def _check_log_prob(density: Differentiated, what: str, dtype: Any) -> None:
    try:
        found = jax.eval_shape(density.prior.log_prob, jax.ShapeDtypeStruct(density.shape, dtype))
    except (TypeError, ValueError, IndexError) as error:
        raise LeafwiseTypeError(
            f"The log_prob of {what} cannot be traced for a value of shape {density.shape}: "
            f"{str(error).partition(chr(10))[0]}\nWrite it with jax.numpy, for that shape."
        ) from error
    if math.prod(found.shape) > math.prod(density.shape):
        raise LeafwiseValueError(
            f"The log_prob of {what} gives shape {found.shape} for a value of shape "
            f"{density.shape}.\nGive a prior of that shape. Only leafwise.Normal and "
            "leafwise.LogNormal can differ from row to row."
        )


def _name(selection: Selection, term: PriorTerm, entry: int) -> str:
    slot = selection.reference.slots[term.leaf]
    return quoted(entry_name(slot.path, slot.shape, int(term.positions[entry])))


def _check_once(terms: list[PriorTerm], selection: Selection) -> None:
    taken: set[int] = set()
    for term in terms:
        for entry in (i for i, place in enumerate(term.places.tolist()) if place in taken):
            raise LeafwiseValueError(
                f"{_name(selection, term, entry)} has two priors.\nMake the selectors name it once."
            )
        taken.update(term.places[term.places >= 0].tolist())


def _check_start(
    terms: list[PriorTerm], selection: Selection, inputs: Inputs, leaves: list[Any], dtype: Any
) -> None:
    """Refuse a prior that no row can start under. A row with a start of its own fails alone."""
    free = sum(entries.positions.size for entries in selection.free)
    has_rows = any(leaf.axis is not None for leaf in inputs.model)
    for term in terms:
        given, is_tied = inputs.model[term.leaf], (term.places >= free).any()
        if is_tied and has_rows:
            continue
        start = plain_numpy(selection.with_ties(leaves)[0][term.leaf] if is_tied else given.value)
        start = start[None] if given.axis is None else np.moveaxis(start, given.axis, 0)
        values = start.reshape(len(start), given.row_size)[:, term.positions].astype(dtype)
        costs = term.density.costs(values, *term.settings)
        is_excluded = ~np.isfinite(costs) & np.isfinite(sum(term.settings, values))
        if is_excluded.size and is_excluded.any(axis=1).all():
            entry = int(is_excluded[0].argmax())
            name, value = _name(selection, term, entry), values[0, entry]
            if term.density.is_joint:
                name, value = quoted(given.path), values[0]
            raise LeafwiseValueError(
                f"{name} starts at {value}, which its prior, {term.description}, excludes.\n"
                "Start it where the prior's density is positive and finite."
            )
