"""The units of a curve's entries, from those of x and y that are only text, as xarray's are."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from leafwise.curves._start import entry_units
from leafwise.curves._terms import NOISE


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
    """By the name of each entry. `units` are those of each variable, and then that of y.

    `of_noise` says of each entry of the fitted noise whether it is in the unit of x or of y.
    """
    if not any(units):
        return {}
    x = units[0] if len(set(units[:-1])) == 1 else ""
    per_bin = tuple((text, -1) for text in units[:-1] if is_binned and text)
    found = entry_units(one, (_Text(((x, 1),)), _Text(((units[-1], 1), *per_bin))), bare)
    sizes = {f"{NOISE}.{k}": {"x": x, "y": units[-1]}.get(of) for k, of in of_noise.items()}
    return {name: str(unit) for name, unit in (found | sizes).items() if unit}
