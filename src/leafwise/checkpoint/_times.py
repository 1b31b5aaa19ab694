"""Dates and times, with the fold and the named zone that ISO 8601 text leaves out."""

import datetime
import functools
import zoneinfo
from typing import Any

from leafwise.checkpoint._names import LeafwiseMissingError
from leafwise.errors import LeafwiseValueError
from leafwise.tree import printable, quoted

DATETIME = "datetime.datetime"


def encode_datetime(when: datetime.datetime, path: str) -> dict[str, Any]:
    """The code of a datetime: its text alone, if that says everything."""
    text = when.isoformat()
    zone = when.tzinfo.key if isinstance(when.tzinfo, zoneinfo.ZoneInfo) else None
    # Python holds a repeated or skipped hour unequal to every time in another zone.
    if zone is None and datetime.datetime.fromisoformat(text) != when:
        raise LeafwiseValueError(
            f"{quoted(path)} falls in a clock change of a {type(when.tzinfo).__name__}, a zone "
            "that a checkpoint cannot name.\nConvert it with .astimezone(datetime.UTC), or use a "
            "zoneinfo.ZoneInfo."
        )
    if zone is None and not when.fold:
        return {"datetime": text}
    return {"object": [DATETIME, {"text": text, "fold": when.fold, "zone": zone}]}


_known_zones = functools.cache(zoneinfo.available_timezones)


def decode_datetime(fields: dict[str, Any]) -> datetime.datetime:
    """The datetime of an `object` code."""
    try:
        when = datetime.datetime.fromisoformat(fields["text"]).replace(fold=fields["fold"])
        zone = fields["zone"]
        known = zone is not None and zone in _known_zones()
    except (KeyError, TypeError, ValueError):
        raise LeafwiseMissingError("holds a malformed datetime. Save it again.") from None
    if zone is None:
        return when
    if not known:
        raise LeafwiseMissingError(
            f"is a time in {printable(str(zone))}, a zone that this system does not know. "
            "Install the zones with: pip install --upgrade tzdata"
        )
    local = when.replace(tzinfo=zoneinfo.ZoneInfo(zone))
    # If the zone's rules have changed since the save, it is still the same instant.
    return local if local.utcoffset() == when.utcoffset() else when.astimezone(local.tzinfo)
