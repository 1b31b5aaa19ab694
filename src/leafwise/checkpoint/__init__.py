"""Pytrees to disk and back. Private; import from `leafwise`."""

from leafwise.checkpoint._api import load, read_metadata, save
from leafwise.checkpoint._errors import LeafwiseDamageError
from leafwise.checkpoint._manifest import FORMAT
from leafwise.checkpoint._migrations import migration
from leafwise.checkpoint._outline import arrays_in
from leafwise.checkpoint._reading import open_checkpoint
from leafwise.checkpoint._values import show

__all__ = [
    "FORMAT",
    "LeafwiseDamageError",
    "arrays_in",
    "load",
    "migration",
    "open_checkpoint",
    "read_metadata",
    "save",
    "show",
]
