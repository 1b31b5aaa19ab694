"""The units of a curve's entries, which follow from those of x and y."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from leafwise.curves._constraints import ends_of, selected_entries
from leafwise.curves._data import variables_of
from leafwise.curves._shapes import (
    Polynomial,
    is_peak,
)
from leafwise.curves._terms import NOISE, fields_of
from leafwise.data import as_floats, step_unit, unit_of
from leafwise.errors import LeafwiseValueError
from leafwise.fitting import LogNormal, Normal, with_units
from leafwise.params import Bounds, Sigmoid
from leafwise.tree import Node, entry_name, join, walk


def field_unit(shape: Any, name: str, units: tuple[Any, Any], entry: int = 0) -> Any:
    """The unit of a shape's field, from those of x and y. None if it has none, or none is known."""
    declared = getattr(type(shape), "units", None)
    powers = declared.get(name) if isinstance(declared, Mapping) else None
    powers = (-entry, 1) if isinstance(shape, Polynomial) else powers
    each = zip(map(step_unit, units), powers or (0, 0), strict=True)
    factors = [unit**power for unit, power in each if power and unit is not None]
    return math.prod(factors[1:], start=factors[0]) if factors else None


def entry_units(one: Any, units: tuple[Any, Any], bare: Sequence[str] = ()) -> dict[str, Any]:
    """The unit of each entry, and of each reported property, that has one.

    The curves at the `bare` paths are pure numbers, and not in the unit of y.
    """
    found = {}
    for node in walk(one).nodes() if units != (None, None) else ():
        names = {name: np.shape(child.value) for name, child in fields_of(node) if child.is_leaf}
        derived = node.value._reported if is_peak(node.value) else ()
        is_bare = any(f"{node.path}.".startswith((f"{path}.", f"{path}[")) for path in bare)
        for name, shape in (names | dict.fromkeys(derived, ())).items():
            for entry in range(math.prod(shape)):
                unit = field_unit(node.value, name, (units[0], None) if is_bare else units, entry)
                found[entry_name(join(node.path, f".{name}"), shape, entry)] = unit
    return {name: unit for name, unit in found.items() if str(unit or "")}


def density_unit(x: Any, y_unit: Any) -> Any:
    """The unit of a curve whose integral over the variables is in the unit of y."""
    units = [step_unit(unit_of(each)) for each in variables_of(x).values()]
    powers = [unit**-1 for unit in units if unit is not None]
    powers += [] if y_unit is None else [y_unit]
    return math.prod(powers[1:], start=powers[0]) if powers else None


def noise_units(declared: Mapping[str, str], x_unit: Any, y_unit: Any) -> dict[str, Any]:
    """The unit of each entry of the fitted noise that has one. `declared` is `Noise.units`."""
    units = {name: {"x": x_unit, "y": y_unit}.get(of) for name, of in declared.items()}
    return {f"{NOISE}.{name}": step_unit(unit) for name, unit in units.items() if str(unit or "")}


def _selected_units(root: Node, selector: str, use: str, units: Mapping[str, Any]) -> set[Any]:
    leaves = root.leaves()
    return {
        units.get(entry_name(leaves[i].path, np.shape(leaves[i].value), int(entry)))
        for i, flags in selected_entries(root, selector, use).items()
        for entry in np.flatnonzero(flags)
    }


def constraints_in_units(model: Any, constraints: Any, units: Mapping[str, Any]) -> Any:
    """The constraints, with limits that are quantities as numbers in the units of their entries."""
    if not isinstance(constraints, Mapping):
        return constraints
    plain = dict(constraints)
    for selector, rule in constraints.items():
        ends = ends_of(rule) if isinstance(rule, Bounds | Sigmoid) else ()
        if all(unit_of(end) is None for end in ends):
            continue
        if len(own := _selected_units(walk(model), selector, "free", units)) > 1:
            raise LeafwiseValueError(
                f"The limits of {selector!r} have a unit, but its entries differ in theirs.\n"
                "Give each entry its own limits."
            )
        unit = own.pop()
        plain[selector] = type(rule)(
            *(as_floats(end, f"A limit of {selector!r}", unit, of="the entry") for end in ends)
        )
    return plain


def priors_in_units(model: Any, priors: Any, units: Mapping[str, Any]) -> Any:
    """The priors, with plain numbers in the units of their entries."""
    if not isinstance(priors, Mapping):
        return priors
    plain = dict(priors)
    for selector, prior in priors.items():
        if type(prior) not in (Normal, LogNormal):
            continue
        if all(unit_of(value) is None for _, value, _ in with_units(prior, None)):
            continue
        if len(own := _selected_units(walk(model), selector, "given a prior", units)) > 1:
            raise LeafwiseValueError(
                f"The prior of {selector!r} has a unit, but its entries differ in theirs.\n"
                "Give each entry its own prior."
            )
        plain[selector] = type(prior)(
            *(
                as_floats(value, f"The {name} of the prior of {selector!r}", unit, of="the entry")
                for name, value, unit in with_units(prior, next(iter(own), None))
            )
        )
    return plain


@dataclasses.dataclass(frozen=True)
class _Text:
    """A product of units that are never parsed. It is unknown, and so empty, if any factor is."""

    factors: tuple[tuple[str, int], ...]

    def __pow__(self, power: int) -> "_Text":
        return _Text(tuple((text, own * power) for text, own in self.factors))

    def __mul__(self, other: "_Text") -> "_Text":
        return _Text(other.factors + self.factors)

    def __str__(self) -> str:
        if not all(text for text, _ in self.factors):
            return ""
        powers = dict.fromkeys((text for text, _ in self.factors), 0)
        for text, power in self.factors:
            powers[text] += power
        return " ".join(
            text if power == 1 else f"{text if text.isalpha() else f'({text})'}^{power}"
            for text, power in powers.items()
            if power
        )


def spelled_units(
    one: Any,
    units: Sequence[str],
    of_noise: Mapping[str, str],
    bare: Sequence[str],
    *,
    is_binned: bool,
) -> dict[str, str]:
    """The unit of each entry, where those of the data are only text, as xarray's are.

    `units` are those of each variable, and then that of y. `of_noise` is `Noise.units`.
    """
    if not any(units):
        return {}
    x = units[0] if len(set(units[:-1])) == 1 else ""
    per_bin = tuple((text, -1) for text in units[:-1] if is_binned and text)
    found = entry_units(one, (_Text(((x, 1),)), _Text(((units[-1], 1), *per_bin))), bare)
    sizes = {f"{NOISE}.{k}": {"x": x, "y": units[-1]}.get(of) for k, of in of_noise.items()}
    return {name: str(unit) for name, unit in (found | sizes).items() if unit}
