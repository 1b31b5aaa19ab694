"""An open checkpoint, whether a file or a folder. It hands out no data that it has not checked."""

import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from leafwise.checkpoint._errors import (
    LeafwiseDamageError,
    LeafwiseOSError,
    damaged,
    explaining_read_errors,
    named,
)
from leafwise.checkpoint._file import FileReader
from leafwise.checkpoint._members import INDEX, members
from leafwise.checkpoint._outline import Array
from leafwise.checkpoint._shards import check_shard_path, read_shards
from leafwise.errors import LeafwiseError, LeafwiseValueError
from leafwise.tree import quoted

T = TypeVar("T")

_BATCH_BYTES = 256 << 20
"""How much is read at once, which bounds the memory that a load needs beyond its result."""


def listing(paths: list[str], limit: int = 10) -> str:
    """Some paths, for a message."""
    more = f" and {len(paths) - limit:,} more" if len(paths) > limit else ""
    return ", ".join(map(quoted, paths[:limit])) + more


class Checkpoint:
    """One version of a checkpoint, even if a save replaces the file meanwhile."""

    def __init__(self, path: Path, file: Path, reader: FileReader) -> None:
        self.path, self.manifest = path, reader.manifest
        self._folder, self._reader = file.parent.absolute(), reader

    def read(self, shardings: Mapping[Array, Any]) -> dict[Array, Any]:
        """The data of these arrays: in NumPy, or already in a given sharding if it is in shards."""
        found, bad = self.read_unchecked(shardings)
        if bad:
            raise self.bad_data(bad)
        return found

    def bad_data(self, arrays: list[Array]) -> LeafwiseDamageError:
        """The error for arrays that fail their checksums."""
        paths = listing([array.path for array in arrays])
        return damaged(self.path, f"the data of {paths} does not match its checksum")

    def read_unchecked(
        self, shardings: Mapping[Array, Any]
    ) -> tuple[dict[Array, Any], list[Array]]:
        """As `read`, but returning the arrays that fail their checksums as well."""
        with explaining_read_errors(self.path):
            found, bad = self._reader.read([array for array in shardings if not array.orbax])
        if in_shards := {array: to for array, to in shardings.items() if array.orbax}:
            try:
                more, worse = read_shards(self._folder / self.manifest.shards, in_shards)
            except (LeafwiseError, MemoryError):
                raise
            except Exception as error:  # Orbax raises many kinds, a bare Exception among them
                self._check_not_replaced()
                check_shard_path(self._folder)
                reason = str(error.__cause__ or error).partition(" [")[0][:300]
                raise damaged(self.path, f"Orbax cannot read its shards ({reason})") from error
            if worse:
                self._check_not_replaced()
            return found | more, bad + worse
        return found, bad

    def _check_not_replaced(self) -> None:
        with open_checkpoint(self.path) as now:
            if now.manifest.shards != self.manifest.shards:
                raise LeafwiseOSError(
                    f"A save replaced {named(self.path)} while it was being read.\nRead it again."
                )


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """Open a checkpoint and check its manifest. Reads no array data."""
    with explaining_read_errors(path):
        # Asked once, since a first save may make the path at any moment.
        file = path / INDEX if stat.S_ISDIR(path.stat().st_mode) else path
        # Opening a pipe would wait for ever.
        if not file.is_file():
            if steps := members(path) if path.is_dir() else {}:
                raise LeafwiseValueError(
                    f"{named(path)} is a series of checkpoints.\nOpen it with CheckpointSeries, "
                    f"or name one of them, such as {named(steps[max(steps)])}."
                )
            raise LeafwiseDamageError(
                f"{named(path)} is not a leafwise checkpoint: it is neither a regular file nor a "
                f"folder that holds {INDEX}.\nPass a path that leafwise.save wrote."
            )
        stream = file.open("rb")
    with stream:
        with explaining_read_errors(path):
            reader = FileReader(stream, file)
        yield Checkpoint(path, file, reader)


def opens(path: Path) -> bool:
    """Whether this has a whole manifest, which proves that leafwise wrote it."""
    try:
        with open_checkpoint(path):
            return True
    except LeafwiseError:
        return False


def batches(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Items in groups of a bounded number of bytes, to go through more data than fits in memory."""
    batch: list[T] = []
    total = 0
    for item, size in sized:
        if batch and total + size > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch
