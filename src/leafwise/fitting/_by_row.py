"""Limits and priors that have a value for each row, in the order of the batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from leafwise.data import Labels, as_floats, is_by_label, per_row, unit_of
from leafwise.fitting.objectives import LogNormal, Normal
from leafwise.params import Bounds


def in_batch_order(rules: Any, labels: Labels) -> Any:
    """Constraints or priors by selector, with arrays in place of what is labelled by row."""
    if not isinstance(rules, Mapping):
        return rules

    def arranged(selector: str, value: Any) -> Any:
        if not is_by_label(value, labels):
            return value
        name, unit = f"What is given for {selector!r}", unit_of(value)
        values = per_row(value, labels, name, as_floats(value, name, unit))
        return values if unit is None else values * unit

    found = dict(rules)
    for selector, rule in rules.items():
        if any(is_by_label(value, labels) for value in numbers_of(rule)):
            found[selector] = type(rule)(*(arranged(selector, x) for x in numbers_of(rule)))
    return found


def numbers_of(rule: Any) -> tuple[Any, ...]:
    """The arguments of a rule that can differ by row, as they were given. Others have none."""
    if type(rule) is Bounds:
        return rule._given
    if type(rule) in (Normal, LogNormal):
        return tuple(getattr(rule, field.name) for field in dataclasses.fields(rule))
    return ()
