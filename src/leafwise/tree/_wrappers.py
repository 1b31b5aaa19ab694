"""Nodes that wrap one value and add no step to its path: quantities and NNX variables.

Neither library is imported here: a tree holds their objects only if the user has imported them.
"""

import math
from typing import Any

from leafwise.errors import LeafwiseValueError
from leafwise.tree._meaning import astropy_unit, is_instance, meaning_of


def is_quantity(value: object) -> bool:
    """Whether this is an unxt quantity."""
    return is_instance(value, "unxt", "AbstractQuantity")


def is_wrapper(value: object) -> bool:
    """Whether this node's only child shares its path."""
    return is_quantity(value) or is_instance(value, "flax.nnx", "Variable")


def conversion_factor(source: Any, target: Any, what: str) -> float:
    """What to multiply by to go between two units. None stands for no unit."""
    if source is None and target is None:
        return 1.0
    try:
        one, two = (
            value / target.to("")
            if source is None
            else source.to("" if target is None else target, value)
            for value in (1.0, 2.0)
        )
        if not math.isclose(two, 2 * one):
            raise ValueError("magnitudes and other logarithmic units convert by no factor")
        return float(one)
    except ValueError as error:
        plain = " Or use plain numbers for both." * (source is None or target is None)
        raise LeafwiseValueError(
            f"{what} is {unit_phrase(source)}, which cannot be converted to a value "
            f"{unit_phrase(target)}.\nGive it the same dimension, in a linear unit.{plain}"
        ) from error


def in_unit(value: Any, unit: Any, what: str) -> Any:
    """The number that `value` is in `unit`. A bare number is taken to be in that unit already."""
    if not is_quantity(value) and astropy_unit(value) is None:
        if meaning := meaning_of(value):
            raise meaning.refusal(what)
        return value
    factor = conversion_factor(value.unit, unit, what)
    return value.value if factor == 1 else value.value * factor


def unit_phrase(unit: Any) -> str:
    """'in km' or 'without a unit', for messages."""
    return f"in {unit}" if unit is not None and str(unit) else "without a unit"
