"""JAX arrays in an Orbax folder, each process writing and reading its own shards."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from leafwise.checkpoint._dtypes import SAFETENSORS, DType, parse_dtype
from leafwise.checkpoint._errors import from_library, named
from leafwise.checkpoint._file import data_to_store
from leafwise.checkpoint._outline import Array
from leafwise.checkpoint._processes import together
from leafwise.checkpoint._sum64 import MODULUS, sum64
from leafwise.errors import LeafwiseValueError, _require

_CHUNK_BYTES = 64 << 20
"""Orbax reads whole chunks, and by default a chunk is a whole shard."""

_MISREAD = re.compile(
    r"""
    \\                  # TensorStore takes it for a separator
    | \.__lock(?=/)     # and keeps this ending for itself,
    | [\ud800-\udfff]   # and needs UTF-8.
    | \*\*              # Orbax refuses to glob it,
    | (gs|s3):(?=/)     # and takes these for buckets.
    | ^/(gs|s3|az|hf)/
    """,
    re.VERBOSE,
)


def orbax() -> Any:
    """The library, or an error that names the extra."""
    with _logging_untouched():
        return _require("orbax.checkpoint", "sharded")


def check_shard_path(path: Path) -> None:
    """Refuse an absolute path that Orbax or TensorStore would take for another, or reject."""
    if found := _MISREAD.search(f"{path.as_posix()}/"):
        raise LeafwiseValueError(
            f"{named(path)} cannot hold shards, because Orbax misreads the {found[0]!a} in its "
            "path.\nUse a path without that, or a single file, with sharded=False."
        )


def _handler(*, ocdbt: bool = True) -> Any:
    # The handler's own record of each array is found by globbing, and the manifest has it all.
    handlers = orbax().type_handlers
    registry = handlers.create_type_handler_registry(
        (np.ndarray, handlers.NumpyHandler()),
        (jax.Array, handlers.ArrayHandler(array_metadata_store=None)),
    )
    return orbax().PyTreeCheckpointHandler(
        use_compression=False, use_ocdbt=ocdbt, type_handler_registry=registry
    )


def _stored_dtype(array: Array) -> DType:
    """TensorStore lacks some of the types of one byte or less."""
    return parse_dtype(array.dtype if array.dtype in (*SAFETENSORS, "complex128") else "uint8")


def _viewed(data: Any, dtype: DType) -> Any:
    if data.dtype == dtype:
        return data
    if isinstance(data, np.ndarray):
        return data.view(dtype)
    pieces = data.addressable_shards
    views = [jax.device_put(np.asarray(piece.data).view(dtype), piece.device) for piece in pieces]
    return jax.make_array_from_single_device_arrays(data.shape, data.sharding, views, dtype=dtype)


def _local_sum(data: Any) -> int:
    if isinstance(data, np.ndarray):
        return sum64(data, [0] * data.ndim, data.shape)
    return sum(
        sum64(np.asarray(shard.data), [part.start or 0 for part in shard.index], data.shape)
        for shard in data.addressable_shards
        if shard.replica_id == 0
    )


def _checksums(arrays: Sequence[Any]) -> list[str]:
    """Of whole arrays, adding up the parts of those that span processes."""
    sums = together(lambda: [_local_sum(data) for data in arrays])
    totals = (
        parts[jax.process_index()] if getattr(data, "is_fully_addressable", True) else sum(parts)
        for data, parts in zip(arrays, zip(*sums, strict=True), strict=True)
    )
    return [f"{total % MODULUS:016x}" for total in totals]


@contextmanager
def _logging_untouched() -> Iterator[None]:
    """Orbax logs through absl, which configures the root logger if that has no handler.

    The user's own `logging.basicConfig` would then do nothing, so the root has one meanwhile.
    """
    handler = logging.NullHandler() if logging.root.handlers else logging.StreamHandler()
    handler.setLevel(logging.WARNING)  # as Python's handler of last resort
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@_logging_untouched()
def write_shards(folder: Path, arrays: Sequence[Array]) -> None:
    """Write arrays that are in memory, and fill in their checksums."""
    items = {array.orbax: _viewed(data_to_store(array), _stored_dtype(array)) for array in arrays}
    for array, checksum in zip(arrays, _checksums(list(items.values())), strict=True):
        array.checksum = checksum
    options = dict.fromkeys(items, orbax().SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    # Orbax finds the parts of its OCDBT store by globbing, which misses a path with brackets.
    with closing(orbax().Checkpointer(_handler(ocdbt="[" not in str(folder)))) as checkpointer:
        try:
            checkpointer.save(folder, args=orbax().args.PyTreeSave(items, save_args=options))
        except ValueError as error:  # how TensorStore reports a failed write
            raise from_library(error) from error
    # Orbax needs only that this exists, and writes the user's absolute path in it.
    if jax.process_index() == 0:
        (folder / "commit_success.txt").write_bytes(b"")


def _restore(folder: Path, request: Any) -> dict[str, Any]:
    """Read shards. If one process cannot read its own, all fail, and none is left waiting."""
    items: dict[str, Any] = {}
    failures: list[Exception] = []

    def attempt() -> str | None:
        try:
            # Not a Checkpointer, which ends at a barrier that a failed process never reaches.
            with closing(_handler()) as handler:
                items.update(
                    handler.restore(_require("etils.epath", "sharded").Path(folder), args=request)
                )
        except MemoryError:
            raise
        except Exception as error:  # Orbax raises many kinds, a bare Exception among them
            failures.append(error)
            return str(error.__cause__ or error)
        return None

    for index, reason in enumerate(together(attempt)):
        if reason is not None:
            raise failures[0] if failures else OSError(f"in process {index}: {reason}")
    return items


@_logging_untouched()
def read_shards(
    folder: Path, shardings: Mapping[Array, Any]
) -> tuple[dict[Array, Any], list[Array]]:
    """The data of these arrays, and the ones among them that fail their checksums.

    An array whose sharding is None is read whole, into NumPy.
    """
    options = {
        array.orbax: orbax().RestoreArgs(restore_type=np.ndarray)
        if sharding is None
        else orbax().ArrayRestoreArgs(sharding=sharding)
        for array, sharding in shardings.items()
    }
    request = orbax().args.PyTreeRestore(
        dict.fromkeys(options, 0), restore_args=options, partial_restore=True
    )
    items = _restore(folder, request)
    stored = [items[array.orbax] for array in shardings]
    found, bad = {}, []
    for array, data, checksum in zip(shardings, stored, _checksums(stored), strict=True):
        if (data.shape, data.dtype, checksum) == (
            array.shape,
            _stored_dtype(array),
            array.checksum,
        ):
            found[array] = _viewed(data, parse_dtype(array.dtype))
        else:
            bad.append(array)
    return found, bad
