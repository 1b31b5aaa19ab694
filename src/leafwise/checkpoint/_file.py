"""One safetensors file: a manifest, and the arrays that it lists."""

import json
import os
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from leafwise.checkpoint import _manifest
from leafwise.checkpoint._atomic import sync
from leafwise.checkpoint._dtypes import SAFETENSORS, Host, as_bytes, little_endian, parse_dtype
from leafwise.checkpoint._errors import (
    RESTORE,
    LeafwiseDamageError,
    LeafwiseForeignFileError,
    damaged,
    from_library,
    named,
)
from leafwise.checkpoint._manifest import Manifest
from leafwise.checkpoint._outline import Array, arrays_in
from leafwise.tree import aligned_bytes, quoted

MAX_HEADER = 100_000_000
"""Bytes. This is safetensors' own limit."""
_KEY = "leafwise"
_RESERVED = "__metadata__"
_WORTH_A_THREAD = 1 << 18
"""The bytes from which a checksum takes longer than handing it to another thread."""


def _tensor_name(array: Array) -> str:
    return f"[{_RESERVED!r}]" if array.path == _RESERVED else array.path


def _tensor_form(array: Array) -> tuple[str, list[int]]:
    if array.dtype in SAFETENSORS:
        return SAFETENSORS[array.dtype], list(array.shape)
    return "U8", [*array.shape, parse_dtype(array.dtype).itemsize]


def _checksums(buffers: Iterable[Host]) -> list[str]:
    """Large buffers are summed by other threads, while this one fetches the next."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        sums = [
            pool.submit(zlib.crc32, data) if len(data) > _WORTH_A_THREAD else zlib.crc32(data)
            for data in (buffer.data for buffer in buffers)
        ]
        return [f"{crc.result() if isinstance(crc, Future) else crc:08x}" for crc in sums]


def data_to_store(array: Array) -> Any:
    """What is stored for an array that is in memory."""
    return jax.random.key_data(array.value) if array.key else array.value


def tensors_of(arrays: Sequence[Array]) -> dict[str, Host]:
    """The tensors to write for arrays in memory, whose checksums this fills in."""
    tensors = {}
    for array in arrays:
        host = little_endian(data_to_store(array))
        if array.dtype not in SAFETENSORS:
            host = as_bytes(host).reshape(_tensor_form(array)[1])
        tensors[_tensor_name(array)] = host
    for array, checksum in zip(arrays, _checksums(map(as_bytes, tensors.values())), strict=True):
        array.checksum = checksum
    return tensors


def write_file(file: Path, manifest: str, tensors: dict[str, Host]) -> None:
    """Write a new file, with ordinary permissions, and sync it."""
    import safetensors.numpy

    # safetensors makes its files private. An empty one shows what the umask asks for.
    file.touch()
    mode = file.stat().st_mode
    try:
        safetensors.numpy.save_file(tensors, file, metadata={_KEY: manifest})
    except safetensors.SafetensorError as error:
        raise from_library(error) from error
    if file.stat().st_mode != mode:
        file.chmod(mode)
    sync(file)


class FileReader:
    """An open file whose header has been checked against its manifest and its size.

    It reads for itself because safetensors' reader maps the file and copies from the map into
    buffers that JAX must copy again, and does not tell a truncated file from a foreign one.
    """

    def __init__(self, stream: BinaryIO, file: Path) -> None:
        self._stream, self._file = stream, file
        size = os.fstat(stream.fileno()).st_size
        header = self._header(size)
        metadata = header.pop(_RESERVED, None)
        if not (isinstance(metadata, dict) and isinstance(metadata.get(_KEY), str)):
            raise LeafwiseForeignFileError(
                f"{named(file)} is a safetensors file with no leafwise manifest.\n"
                "If another program wrote it, read it with safetensors.numpy.load_file."
            )
        self.manifest: Manifest = _manifest.loads(metadata[_KEY], file)
        self._starts = self._locate(header, size)

    def _header(self, size: int) -> dict[str, Any]:
        if size == 0:
            raise LeafwiseDamageError(f"{named(self._file)} is empty.\n{RESTORE}")
        length = int.from_bytes(self._stream.read(8), "little")
        if self._stream.read(1) != b"{" or not 2 <= length <= MAX_HEADER:
            raise LeafwiseDamageError(
                f"{named(self._file)} is not a leafwise checkpoint: it does not begin as a "
                "safetensors file does.\nPass a path that leafwise.save wrote."
            )
        if size < 8 + length:
            raise self._truncated(size, f"more than {8 + length:,}")
        try:
            header: dict[str, Any] = json.loads("{" + self._stream.read(length - 1).decode())
        except (ValueError, RecursionError) as error:
            raise damaged(self._file, "its header is not valid JSON") from error
        return header

    def _truncated(self, size: int, expected: str) -> LeafwiseDamageError:
        return LeafwiseDamageError(
            f"{named(self._file)} is truncated: it has {size:,} bytes of {expected}.\n{RESTORE}"
        )

    def _locate(self, header: dict[str, Any], size: int) -> dict[Array, int]:
        """Where each array starts. Together they must fill the rest of the file exactly."""
        spans = []
        for array in arrays_in(self.manifest.tree):
            if array.orbax:
                continue
            span = _span(header.pop(_tensor_name(array), None), array)
            if span is None:
                found = f"its header and its manifest disagree about {quoted(array.path)}"
                raise damaged(self._file, found)
            spans.append((*span, array))
        spans.sort(key=lambda span: span[:2])
        ends = [0, *(end for _, end, _ in spans)]
        base = self._stream.tell()
        if header or [start for start, _, _ in spans] != ends[:-1] or size > base + ends[-1]:
            raise damaged(self._file, "it holds data that its manifest does not list")
        if size < base + ends[-1]:
            raise self._truncated(size, f"{base + ends[-1]:,}")
        return {array: base + start for start, _, array in spans}

    def read(self, arrays: Sequence[Array]) -> tuple[dict[Array, Host], list[Array]]:
        """The data of these arrays, and the ones among them that fail their checksums."""
        arrays = sorted(arrays, key=self._starts.__getitem__)
        found: dict[Array, Host] = {}

        def fetch(array: Array) -> Host:
            size = array.nbytes
            data = aligned_bytes(size) if array.kind == "jax" else np.empty(size, np.uint8)
            self._stream.seek(self._starts[array])
            self._stream.readinto(data)  # type: ignore[attr-defined]
            found[array] = data.view(parse_dtype(array.dtype)).reshape(array.shape)
            return data

        sums = _checksums(map(fetch, arrays))
        return found, [a for a, crc in zip(arrays, sums, strict=True) if crc != a.checksum]


def _span(tensor: Any, array: Array) -> tuple[int, int] | None:
    """The offsets in a header's entry, if it describes this array."""
    match tensor:
        case {"dtype": dtype, "shape": shape, "data_offsets": [int(start), int(end)]}:
            if (dtype, shape) == _tensor_form(array) and end - start == array.nbytes:
                return start, end
    return None
