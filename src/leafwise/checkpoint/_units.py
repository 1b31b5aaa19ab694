"""Units as text, quantities from their parts, and conversion on loading."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.checkpoint._names import LeafwiseMissingError
from leafwise.errors import LeafwiseValueError, _require
from leafwise.tree import conversion_factor, quoted

Spellings = tuple[str, ...]
"""Ways to write one unit, best first."""

_QUANTITIES = ("Quantity", "BareQuantity", "Angle")
_MAX_LENGTH = 500
# Astropy's parser works out powers exactly, and would never finish 10**9999999999.
_HUGE_INTEGER = re.compile(r"(?<![\d.])\d{5,}(?![\d.])")
_UNIT_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")


def is_unit(value: object) -> bool:
    """Whether this is an Astropy unit, as unxt's are."""
    units = sys.modules.get("astropy.units")
    return units is not None and isinstance(value, (units.UnitBase, units.FunctionUnitBase))


def spell(unit: Any, path: str) -> Spellings:
    """A unit's text, followed by its value in base units unless the text is enough anywhere."""
    text = _text(unit)
    if _is_standard(unit) and _parsed(text) == unit:
        return (text,)
    reduced = unit.decompose()
    # A base unit of the user's own is stored by name, and must not be taken for another.
    pairs = [(reduced, _text(reduced)), *((base, base.name) for base in _bases(reduced))]
    for meant, written in pairs:
        if (read := _parsed(written)) is not None and read != meant:
            raise LeafwiseValueError(
                f"{quoted(path)} is in {text!r}, which would be read back as another unit, since "
                f"{written!r} means something else to Astropy.\nConvert it to a standard unit, or "
                "give your unit a name of its own."
            )
    return text, _text(reduced)


def _bases(unit: Any) -> list[Any]:
    return list(getattr(unit, "physical_unit", unit).bases)


def _is_standard(unit: Any) -> bool:
    """Whether it is made of Astropy's default units, whichever others are enabled just now."""
    units = sys.modules["astropy.units"]
    return all(getattr(units, base.name, None) == base for base in _bases(unit))


def _parsed(text: str) -> Any:
    with suppress(ValueError, TypeError, ArithmeticError):
        return _require("astropy.units", "units").Unit(text)
    return None


def _text(unit: Any) -> str:
    if getattr(unit, "scale", 1) == 1:
        return str(unit)
    # Astropy prints six digits of a scale.
    return f"{float(unit.scale)!r} {type(unit)(1, unit.bases, unit.powers)}".strip()


def check_spellings(texts: Any) -> Spellings:
    """The spellings in a manifest."""
    if type(texts) is not list or not 1 <= len(texts) <= 2:
        raise ValueError("a unit needs one or two spellings")
    if any(len(text) > _MAX_LENGTH or _HUGE_INTEGER.search(text) for text in texts):
        raise ValueError("a unit is too long")
    return tuple(texts)


def parse_unit(texts: Spellings) -> Any:
    """The unit that was saved. Not cached, since the units that are enabled can change."""
    named = _parsed(texts[0])
    if len(texts) == 2:
        if named is not None and _text(named.decompose()) == texts[1]:
            return named
        reduced = _parsed(texts[1])
        named = named if named == reduced else reduced
    elif named is not None and not _is_standard(named) and _is_redefined(texts[0]):
        raise LeafwiseMissingError(
            f"is in {texts[0]!r}, which the units that are now enabled define differently. "
            "Load it before enabling them."
        )
    if named is None:
        raise LeafwiseMissingError(
            f"is in {texts[0]!r}, a unit that Astropy does not know. "
            "Enable it with astropy.units.add_enabled_units."
        )
    return named


def _is_redefined(text: str) -> bool:
    """Whether this is a default unit that now means another.

    Name by name, since parsing it under the defaults would switch them on for every thread.
    """
    units = sys.modules["astropy.units"]
    usual = {name: getattr(units, name, None) for name in _UNIT_NAME.findall(text)}
    is_default = all(isinstance(unit, units.NamedUnit) for unit in usual.values())
    return is_default and any(_parsed(name) != unit for name, unit in usual.items())


def quantity_name(quantity: Any) -> str:
    """The name of a quantity's class, without its dimension."""
    return type(quantity).__name__.partition("[")[0]


def quantity_maker(name: str, unit: Spellings) -> Callable[[list[Any]], Any]:
    """A function that wraps one value as it is; unxt's constructors would convert it."""
    if name not in _QUANTITIES:
        raise LeafwiseMissingError(f"is a quantity of the class {name!r}. Pass like=.")
    return _maker(name, parse_unit(unit), unit[0])


@lru_cache(maxsize=256)
def _maker(name: str, unit: Any, text: str) -> Callable[[list[Any]], Any]:
    classes = _require("unxt", "units").quantity
    # From unxt 2 on, Quantity is what BareQuantity was.
    cls = getattr(classes, name if name in classes.__all__ else "Quantity")
    try:
        return partial(jax.tree.unflatten, jax.tree.structure(cls(0.0, unit)))
    except (ValueError, TypeError) as error:
        raise LeafwiseMissingError(f"is a {name} in {text!r}, which unxt refuses.") from error


def factor_between(stored: Spellings | None, wanted: Spellings | None) -> float | None:
    """What to multiply by to go from one unit to the other, or None if nothing will do."""
    if stored == wanted:
        return 1.0
    try:
        source, target = (None if unit is None else parse_unit(unit) for unit in (stored, wanted))
        # Magnitudes and other logarithmic units have no scale: they convert, but not by a factor.
        linear = all(unit is None or hasattr(unit, "scale") for unit in (source, target))
        return conversion_factor(source, target, "") if linear else None
    except LeafwiseValueError:
        return None


def convert(value: Any, factor: float, path: str) -> Any:
    """`value * factor` in the type of `value`, unless that type cannot hold it."""
    xp: Any = jnp if isinstance(value, jax.Array) else np
    with np.errstate(all="ignore"):
        result = value * factor
        if isinstance(value, np.ndarray):
            result = np.asarray(result, value.dtype)
    if xp.any((xp.isfinite(result) != xp.isfinite(value)) | ((result == 0) != (value == 0))):
        raise LeafwiseValueError(
            f"Converting {quoted(path)} to the unit in `like` multiplies it by {factor:g}, which "
            f"is out of the range of {xp.result_type(value)}.\nUse the stored unit in `like`."
        )
    return result
