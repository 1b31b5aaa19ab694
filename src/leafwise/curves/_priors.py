"""Priors whose numbers are quantities, on a curve whose entries take their units from the data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from leafwise.data import as_floats, unit_of
from leafwise.errors import LeafwiseValueError
from leafwise.fitting import LogNormal, Normal, with_units
from leafwise.params import Reference
from leafwise.tree import entry_name, walk


def priors_in_units(model: Any, priors: Any, units: Mapping[str, Any]) -> Any:
    """The priors, with plain numbers in the units of their entries."""
    if not isinstance(priors, Mapping):
        return priors
    root, plain = walk(model), dict(priors)
    reference = Reference.of(root)
    for selector, prior in priors.items():
        if type(prior) not in (Normal, LogNormal):
            continue
        if all(unit_of(value) is None for _, value, _ in with_units(prior, None)):
            continue
        own = {
            units.get(entry_name(reference.slots[leaf].path, reference.slots[leaf].shape, entry))
            for leaf, positions in reference.floating(root, selector, "given a prior")
            for entry in np.ravel(positions).tolist()
        }
        if len(own) > 1:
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
