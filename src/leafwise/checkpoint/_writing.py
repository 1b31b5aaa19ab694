"""Save a tree as a file, or as a folder of shards."""

import itertools
import json
import shutil
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from leafwise.checkpoint._atomic import publish, scratch_folders, scratch_in, sync, token_of
from leafwise.checkpoint._dtypes import Host
from leafwise.checkpoint._encoding import encode
from leafwise.checkpoint._errors import LeafwiseDamageError, LeafwiseOSError, named
from leafwise.checkpoint._file import data_to_store, tensors_of, write_file
from leafwise.checkpoint._manifest import SHARDS, Manifest, dumps
from leafwise.checkpoint._members import INDEX
from leafwise.checkpoint._outline import Array, Branch, Entry, arrays_in, entries, outline, summary
from leafwise.checkpoint._processes import together
from leafwise.checkpoint._reading import batches, open_checkpoint, opens
from leafwise.checkpoint._shards import check_shard_path, orbax, write_shards
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import quoted


def save_file(path: Path, tree: Any, metadata: dict[Any, Any]) -> None:
    """Replace the file at `path`, which has no symbolic links."""
    if path.exists() and not path.is_file():
        other = ", or pass sharded=True to write a folder" if _is_replaceable(path) else ""
        raise LeafwiseValueError(
            f"{named(path)} is a folder or a device, which a file cannot replace.\n"
            f"Name a file{other}."
        )
    manifest, arrays = _prepare(tree, metadata)
    for array in arrays:
        if _spans_processes(array) and not array.value.is_fully_replicated:
            raise LeafwiseValueError(
                f"{quoted(array.path)} is spread over several processes, so that none holds all of "
                "it.\nCall save with sharded=True in every process."
            )
    tensors = tensors_of(arrays)
    text = dumps(manifest)
    with scratch_in(path.parent) as scratch:
        write_file(scratch / INDEX, text, tensors)
        _read_back(scratch / INDEX, path)
        publish(scratch / INDEX, path)


def _read_back(written: Path, target: Path, shards: Mapping[str, Any] | None = None) -> None:
    """Refuse to publish what does not open, or fails a checksum.

    It reads the arrays of the file itself, or else `shards`: the sharding for each Orbax key.
    """
    shardings = {"": None} if shards is None else shards
    try:
        with open_checkpoint(written) as checkpoint:
            arrays = [a for a in arrays_in(checkpoint.manifest.tree) if a.orbax in shardings]
            for batch in batches((array, array.nbytes) for array in arrays):
                checkpoint.read({array: shardings[array.orbax] for array in batch})
    except LeafwiseDamageError as error:
        raise LeafwiseOSError(
            f"What was written for {named(target)} cannot be read back, so nothing there was "
            f"replaced: {str(error).splitlines()[0]}\nSave to another path or disk, and let no "
            "other thread change the arrays meanwhile."
        ) from error


def _prepare(tree: Any, metadata: dict[Any, Any]) -> tuple[Manifest, list[Array]]:
    manifest = Manifest(outline(tree, saving=True), encode(metadata, "metadata", data_only=True))
    _mark_namesakes(manifest.tree)
    arrays = arrays_in(manifest.tree)
    for array in arrays:
        if isinstance(array.value, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise LeafwiseTypeError(
                f"{quoted(array.path)} is a {type(array.value).__name__}, which has no data.\n"
                "Save real arrays, outside jit, grad, vmap and eval_shape."
            )
        if array.kind == "jax" and array.value.is_deleted():
            raise LeafwiseValueError(
                f"{quoted(array.path)} has been released or donated, so its data is gone.\n"
                "Save the tree before that, or save what the call returned."
            )
    return manifest, arrays


def _mark_namesakes(tree: Entry) -> None:
    """Classes that one function made share a name, by which `load` would make them all the last."""
    models = [(e, e.info) for _, e in entries(tree) if isinstance(e, Branch) and e.info]
    counts = Counter({info.cls: info.name for _, info in models}.values())
    for branch, info in models:
        branch.has_namesake = counts[info.name] > 1


def _spans_processes(array: Array) -> bool:
    return array.kind == "jax" and not array.value.is_fully_addressable


def _read_into(array: Array) -> Any:
    """Host memory, which spares the devices, unless no one host holds the array."""
    return data_to_store(array).sharding if _spans_processes(array) else None


def save_folder(path: Path, tree: Any, metadata: dict[Any, Any]) -> None:
    """Replace the folder at `path`, which has no symbolic links. Every process takes part."""
    save = _FolderSave(path)
    save.check_agreement(together(lambda: save.prepare(tree, metadata)))
    with ExitStack() as stack:
        scratch = Path(together(lambda: save.begin(stack))[0])
        together(lambda: _check_shared(scratch))
        shards = f"shards-{token_of(scratch)}" if save.in_shards else ""
        # Under its final name, so that it is read back through every part of its final path.
        draft = scratch / path.name
        if shards:
            write_shards(draft / shards, save.in_shards)
        together(lambda: save.write_index(draft, shards))
        together(lambda: _read_back(draft, path))
        if shards:  # Orbax and the checksums keep the processes in step
            _read_back(draft, path, {array.orbax: _read_into(array) for array in save.in_shards})
        together(lambda: save.commit(draft, shards, stack))


class _FolderSave:
    """The steps of a sharded save. Process 0 alone writes the index and moves things into place."""

    manifest: Manifest
    in_shards: list[Array]
    tensors: dict[str, Host]

    def __init__(self, path: Path) -> None:
        self.path = path

    def prepare(self, tree: Any, metadata: dict[Any, Any]) -> int:
        """Refuse what cannot be saved, and return a digest of all that the index will hold."""
        orbax()
        self.manifest, arrays = _prepare(tree, metadata)
        alone = jax.process_count() == 1
        # Orbax refuses empty arrays, and those that are local to one of several processes.
        self.in_shards = [
            a for a in arrays if a.kind == "jax" and a.nbytes and (alone or _spans_processes(a))
        ]
        if self.in_shards:
            check_shard_path(self.path)
        for number, array in enumerate(self.in_shards):
            array.orbax, array.checksum = str(number), "0" * 16
        self.tensors = tensors_of([array for array in arrays if not array.orbax])
        draft = json.loads(dumps(replace(self.manifest, shards="shards-" + "0" * 16)))
        # Metadata may well differ, if it holds the time; that of process 0 is kept.
        return zlib.crc32(json.dumps(draft["tree"]).encode())

    def check_agreement(self, digests: list[int]) -> None:
        """Refuse if some process holds a value that would be lost."""
        if len(set(digests)) == 1:
            return
        views = together(lambda: [[p, _identity(e)] for p, e in entries(self.manifest.tree)])
        rows = itertools.zip_longest(*views)
        row = next((row for row in rows if row.count(row[0]) < len(row)), [[""]])
        raise LeafwiseValueError(
            f"{quoted(next(filter(None, row))[0])} differs between processes, and only that of "
            "process 0 would be saved.\nMake it the same in all, or make it one global array with "
            "jax.make_array_from_process_local_data."
        )

    def begin(self, stack: ExitStack) -> str:
        """Make the scratch folder."""
        if jax.process_index():
            return ""
        path = self.path
        if path.exists() and not _is_replaceable(path):
            raise LeafwiseValueError(
                f"{named(path)} exists and is not a sharded checkpoint.\n"
                "Choose another path, or remove it first."
            )
        scratch = stack.enter_context(scratch_in(path if path.is_dir() else path.parent))
        (scratch / path.name).mkdir()
        return str(scratch)

    def write_index(self, draft: Path, shards: str) -> None:
        """Complete the draft, on the disk."""
        if jax.process_index():
            return
        text = dumps(replace(self.manifest, shards=shards))
        for item in draft.rglob("*"):
            sync(item)
        write_file(draft / INDEX, text, self.tensors)
        sync(draft)

    def commit(self, draft: Path, shards: str, stack: ExitStack) -> None:
        """Make the new checkpoint the one at the path, and only then remove the old shards."""
        if jax.process_index():
            return
        if not _renamed(draft, self.path):
            if shards:
                (draft / shards).rename(self.path / shards)
                sync(self.path)
            publish(draft / INDEX, self.path / INDEX)
        stack.close()
        with suppress(OSError, LeafwiseError):  # the save has succeeded; the next one tries again
            _remove_old_shards(self.path)


def _is_replaceable(path: Path) -> bool:
    """Whether this is a checkpoint's folder, or one that holds nothing of the user's."""
    if not path.is_dir():
        return False
    others = set(path.iterdir()).difference(scratch_folders(path))
    shards = {item for item in others if SHARDS.fullmatch(item.name)}
    if not any(item.exists() for item in others - shards):
        return True
    # An index that does not open is a damaged one only if it has shards. Else it may be anyone's.
    return (path / INDEX).is_file() and (bool(shards) or opens(path))


def _identity(entry: Entry) -> str:
    if isinstance(entry, Branch):
        return repr((summary(entry), {name: value.code for name, value in entry.static.items()}))
    return summary(entry) + (entry.checksum if isinstance(entry, Array) else "")


def _check_shared(scratch: Path) -> None:
    if not scratch.is_dir():
        raise LeafwiseValueError(
            f"{named(scratch.parent)} is not the same folder in every process.\n"
            "Save to a file system that all hosts share."
        )


def _renamed(draft: Path, path: Path) -> bool:
    """Make a first checkpoint appear whole, unless another writer has been quicker."""
    if path.exists():
        return False
    try:
        draft.rename(path)
    except OSError:
        if path.is_dir():
            return False
        raise
    sync(path.parent)
    return True


def _remove_old_shards(path: Path) -> None:
    # In this order: shards that are not current once their save has ended never will be.
    present = [item for item in path.iterdir() if SHARDS.fullmatch(item.name)]
    saving = {token_of(s) for folder in (path, path.parent) for s in scratch_folders(folder)}
    with open_checkpoint(path) as current:
        for item in present:
            if token_of(item) not in saving and item.name != current.manifest.shards:
                shutil.rmtree(item, ignore_errors=True)
