"""An exported function as a checkpoint, and back. docs/export-format.md specifies the file."""

import datetime
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leafwise.checkpoint import Schema, damaged, load, named, open_checkpoint, save, symbolic
from leafwise.errors import LeafwiseError, LeafwiseValueError
from leafwise.exports._compatibility import Origin
from leafwise.tree import short_repr

FORMAT = 2
"""The latest. It adds symbolic shapes to format 1, which is written wherever there are none."""

_KEY = "leafwise_export"


class ExportedArgument(NamedTuple):
    """One argument, and its keyword if it was not passed by position."""

    schema: Schema
    keyword: str | None


class Export(NamedTuple):
    """What the file holds. The program takes the slots of all arguments, in order."""

    name: str
    origin: Origin
    arguments: list[ExportedArgument]
    result: Schema
    program: bytes


def write_export(file: Path, export: Export) -> None:
    """Save it, atomically."""
    signature = {
        "arguments": [{**a.schema.to_data(), "keyword": a.keyword} for a in export.arguments],
        "result": export.result.to_data(),
    }
    tree = {"program": np.frombuffer(export.program, np.uint8), "signature": json.dumps(signature)}
    about = {
        "function": export.name,
        "jax": export.origin.jax,
        "date": export.origin.date.isoformat(),
        "platforms": list(export.origin.platforms),
    }
    is_symbolic = any(argument.schema.shapes for argument in export.arguments)
    save(file, {**tree, "about": about}, metadata={_KEY: FORMAT if is_symbolic else 1})


def read_export(file: Path) -> Export:
    """Read it and check its checksums. The program stays bytes."""
    with open_checkpoint(file) as checkpoint:
        version = symbolic(checkpoint.manifest.metadata).get(_KEY)
    if version is None:
        raise LeafwiseValueError(
            f"{named(file)} is a checkpoint, not an exported function.\nRead it with leafwise.load."
        )
    if version not in range(1, FORMAT + 1):
        raise LeafwiseValueError(
            f"{named(file)} has export format {short_repr(version)}, and this leafwise reads "
            f"formats up to {FORMAT}.\nUpgrade it with: pip install --upgrade leafwise"
        )
    # All from this one read, so that a new export to the same path cannot mix two files.
    tree = load(file, raw=True)
    try:
        about, signature = tree["about"], json.loads(tree["signature"])
        date = datetime.date.fromisoformat(about["date"])
        return Export(
            str(about["function"]),
            Origin(str(about["jax"]), date, tuple(map(str, about["platforms"]))),
            [
                ExportedArgument(Schema.from_data(a, file), a["keyword"])
                for a in signature["arguments"]
            ],
            Schema.from_data(signature["result"], file),
            tree["program"].tobytes(),
        )
    except LeafwiseError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(file, f"it is not laid out as an export is ({error!r:.200})") from error
