"""The `leafwise` command. Nothing in this module is public."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import leafwise
from leafwise.checkpoint import (
    FORMAT,
    INDEX,
    LeafwiseDamageError,
    arrays_in,
    as_json,
    changes,
    contents,
    damaged_arrays,
    explaining_read_errors,
    members,
    metadata_of,
    open_checkpoint,
    show,
)
from leafwise.errors import LeafwiseError
from leafwise.tree import Table, Tolerance, printable

__all__: list[str] = []

_FINE, _FOUND, _TROUBLE = 0, 1, 2
_WIDEST_CELL = 100


class _Outcome(NamedTuple):
    status: int
    data: dict[str, Any]
    lines: list[str]


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes):,} array{'s' * (len(sizes) != 1)}, {sum(sizes):,} bytes"


def _content(record: dict[str, Any]) -> str:
    if "class" in record:
        return str(record["class"]) + (f" v{record['version']}" if "version" in record else "")
    text = f"{record['dtype']}{record['shape']}" if "dtype" in record else record["value"]
    return _shortened(text) + (f" in {record['unit']}" if record.get("unit") else "")


def _series_in(path: Path) -> dict[int, Path]:
    """The steps of a `CheckpointSeries`; none if the path is anything else."""
    with explaining_read_errors(path):
        return members(path) if path.is_dir() and not (path / INDEX).exists() else {}


def _inspect_series(folder: Path, steps: dict[int, Path]) -> _Outcome:
    records, rows = [], []
    for step, path in steps.items():
        record = {"step": step, "name": path.name, "sharded": path.is_dir()}
        try:
            with open_checkpoint(path) as checkpoint:
                sizes = [array.nbytes for array in arrays_in(checkpoint.manifest.tree)]
                metadata = metadata_of(checkpoint)
        except FileNotFoundError:  # the run has removed it since
            continue
        except LeafwiseDamageError as error:
            records.append(record | {"problem": str(error)})
            rows.append((str(step), path.name, "damaged", ""))
            continue
        plain = {key: as_json(code) for key, code in metadata.items()}
        records.append(record | {"problem": None, "bytes": sum(sizes), "metadata": plain})
        shown = ", ".join(f"{key}={value!r}" for key, value in plain.items())
        rows.append((str(step), path.name, _amount(sizes), _shortened(shown)))
    lines = [
        f"{folder}: a series of {len(rows):,} step{'s' * (len(rows) != 1)}",
        *repr(Table(("step", "name", "content", "metadata"), rows)).splitlines(),
    ]
    return _Outcome(_FINE, {"steps": records}, lines)


def _inspect(options: argparse.Namespace) -> _Outcome:
    if steps := _series_in(options.file):
        return _inspect_series(options.file, steps)
    with open_checkpoint(options.file) as checkpoint:
        records = list(contents(checkpoint))
        metadata = metadata_of(checkpoint)
    sizes = [record["bytes"] for record in records if "bytes" in record]
    data = {
        "format": FORMAT,
        "sharded": options.file.is_dir(),
        "bytes": sum(sizes),
        "metadata": {key: as_json(code) for key, code in metadata.items()},
        "entries": records,
    }
    if options.json:  # the table of a large tree takes a while
        return _Outcome(_FINE, data, [])
    rows = [(record["path"] or "(root)", record["kind"], _content(record)) for record in records]
    lines = [
        f"{options.file}: format {FORMAT}, {'sharded, ' * data['sharded']}{_amount(sizes)}",
        *(f"metadata {key}: {_shortened(show(code))}" for key, code in metadata.items()),
        *repr(Table(("path", "kind", "content"), rows)).splitlines(),
    ]
    return _Outcome(_FINE, data, lines)


def _diff(options: argparse.Namespace) -> _Outcome:
    tolerance = Tolerance.checked(options.rtol, options.atol)
    with open_checkpoint(options.a) as left, open_checkpoint(options.b) as right:
        found = list(changes(left, right, tolerance))
    lines = [
        f"{path or '(root)'}: {kind} "
        + (f"{was}, {note}" if note else f"{_shortened(was)} -> {_shortened(now)}")
        for path, kind, was, now, note in found
    ]
    data = {"same": not found, "differences": [change._asdict() for change in found]}
    return _Outcome(_FOUND if found else _FINE, data, lines)


def _verify(options: argparse.Namespace) -> _Outcome:
    if not (steps := _series_in(options.file)):
        return _verify_one(options.file)
    outcomes = {}
    for step, path in steps.items():
        with suppress(FileNotFoundError):  # the run has removed it since
            outcomes[step] = _verify_one(path)
    records = [{"step": step, **outcome.data} for step, outcome in outcomes.items()]
    is_whole = all(record["ok"] for record in records)
    lines = [line for outcome in outcomes.values() for line in outcome.lines]
    return _Outcome(_FINE if is_whole else _FOUND, {"ok": is_whole, "steps": records}, lines)


def _verify_one(path: Path) -> _Outcome:
    bad = []
    try:
        with open_checkpoint(path) as checkpoint:
            if bad := damaged_arrays(checkpoint):
                raise checkpoint.bad_data(bad)
            sizes = [array.nbytes for array in arrays_in(checkpoint.manifest.tree)]
    except LeafwiseDamageError as error:
        data = {"ok": False, "problem": str(error), "damaged": [array.path for array in bad]}
        return _Outcome(_FOUND, data, str(error).splitlines())
    data = {"ok": True, "problem": None, "damaged": []}
    return _Outcome(_FINE, data, [f"{path}: ok, {_amount(sizes)}"])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="leafwise",
        description="Look into leafwise checkpoints, without the classes that wrote them.",
        epilog="Exit status: 0 if all is well, 1 for a difference or damage, 2 for trouble.",
    )
    parser.add_argument("--version", action="version", version=f"leafwise {leafwise.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, files, text in (
        ("inspect", _inspect, ["file"], "list what a checkpoint holds, reading no array data"),
        ("diff", _diff, ["a", "b"], "list the differences between two; exit 1 if there are any"),
        ("verify", _verify, ["file"], "check every checksum; exit 1 if the checkpoint is damaged"),
    ):
        command = commands.add_parser(name, help=text, description=f"{text.capitalize()}.")
        for file in files:
            command.add_argument(file, metavar=file.upper(), type=Path, help="a file or a folder")
        command.add_argument("--json", action="store_true", help="print one JSON object")
        if run is _diff:
            command.epilog = "Floating values are the same if |a - b| <= ATOL + RTOL * |b|."
            command.add_argument("--rtol", type=float, default=0.0, help="relative tolerance (0)")
            command.add_argument("--atol", type=float, default=0.0, help="absolute tolerance (0)")
        command.set_defaults(run=run)
    return parser


def _main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status, data, lines = options.run(options)
    except (LeafwiseError, MemoryError) as error:
        message = str(error) or "There is not enough memory."
        print("leafwise:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
        status, data, lines = _TROUBLE, {"error": message}, []
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        for line in [json.dumps(data)] if options.json else map(printable, lines):
            print(line)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`; Python would flush again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return int(status)


if __name__ == "__main__":
    sys.exit(_main())
