"""Pytrees to disk and back. Private; import from `leafwise`."""

from leafwise.checkpoint._api import PathLike, as_path, load, read_metadata, save
from leafwise.checkpoint._errors import LeafwiseDamageError, damaged, explaining_read_errors, named
from leafwise.checkpoint._inspecting import as_json, changes, contents, damaged_arrays, metadata_of
from leafwise.checkpoint._manifest import FORMAT
from leafwise.checkpoint._members import INDEX, members
from leafwise.checkpoint._migrations import migration
from leafwise.checkpoint._outline import arrays_in
from leafwise.checkpoint._reading import open_checkpoint
from leafwise.checkpoint._schema import Schema
from leafwise.checkpoint._series import CheckpointSeries
from leafwise.checkpoint._values import show, symbolic

__all__ = [
    "FORMAT",
    "INDEX",
    "CheckpointSeries",
    "LeafwiseDamageError",
    "PathLike",
    "Schema",
    "arrays_in",
    "as_json",
    "as_path",
    "changes",
    "contents",
    "damaged",
    "damaged_arrays",
    "explaining_read_errors",
    "load",
    "members",
    "metadata_of",
    "migration",
    "named",
    "open_checkpoint",
    "read_metadata",
    "save",
    "show",
    "symbolic",
]
