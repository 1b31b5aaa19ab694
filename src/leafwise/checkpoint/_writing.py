"""Save a tree as a file, or as a folder of shards."""

import itertools
import json
import shutil
import zlib
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from leafwise.checkpoint._atomic import publish, scratch_folders, scratch_in, sync, token_of
from leafwise.checkpoint._dtypes import Host
from leafwise.checkpoint._errors import named
from leafwise.checkpoint._file import tensors_of, write_file
from leafwise.checkpoint._manifest import SHARDS, Manifest, dumps
from leafwise.checkpoint._outline import Array, Branch, Entry, arrays_in, entries, outline, summary
from leafwise.checkpoint._processes import together
from leafwise.checkpoint._reading import INDEX, open_checkpoint
from leafwise.checkpoint._shards import orbax, write_shards
from leafwise.checkpoint._values import encode
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import quoted


def save_file(path: Path, tree: Any, metadata: dict[Any, Any]) -> None:
    """Replace the file at `path`, which has no symbolic links."""
    if path.exists() and not path.is_file():
        raise LeafwiseValueError(
            f"{named(path)} is a folder or a device, which a file cannot replace.\n"
            "Name a file, or pass sharded=True to write a folder."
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
        publish(scratch / INDEX, path)


def _prepare(tree: Any, metadata: dict[Any, Any]) -> tuple[Manifest, list[Array]]:
    manifest = Manifest(outline(tree, saving=True), encode(metadata, "metadata", data_only=True))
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


def _spans_processes(array: Array) -> bool:
    return array.kind == "jax" and not array.value.is_fully_addressable


def save_folder(path: Path, tree: Any, metadata: dict[Any, Any]) -> None:
    """Replace the folder at `path`, which has no symbolic links. Every process takes part."""
    save = _FolderSave(path)
    save.check_agreement(together(lambda: save.prepare(tree, metadata)))
    with ExitStack() as stack:
        scratch = Path(together(lambda: save.begin(stack))[0])
        together(lambda: _check_shared(scratch))
        shards = f"shards-{token_of(scratch)}" if save.in_shards else ""
        if shards:
            write_shards(scratch / shards, save.in_shards)
        together(lambda: save.commit(scratch, shards, stack))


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
        return str(stack.enter_context(scratch_in(path if path.is_dir() else path.parent)))

    def commit(self, scratch: Path, shards: str, stack: ExitStack) -> None:
        """Make the new checkpoint the one at the path, and only then remove the old shards."""
        if jax.process_index():
            return
        text = dumps(replace(self.manifest, shards=shards))
        for item in scratch.rglob("*"):
            sync(item)
        write_file(scratch / INDEX, text, self.tensors)
        sync(scratch)
        if not _renamed(scratch, self.path):
            if shards:
                (scratch / shards).rename(self.path / shards)
                sync(self.path)
            publish(scratch / INDEX, self.path / INDEX)
        stack.close()
        with suppress(OSError, LeafwiseError):  # the save has succeeded; the next one tries again
            _remove_old_shards(self.path)


def _is_replaceable(path: Path) -> bool:
    """Whether this is a checkpoint's folder, or one that holds nothing of the user's."""
    if not path.is_dir():
        return False
    others = set(path.iterdir()).difference(scratch_folders(path))
    unknown = [item for item in others if not SHARDS.fullmatch(item.name) and item.exists()]
    return not unknown or (path / INDEX).is_file()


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


def _renamed(scratch: Path, path: Path) -> bool:
    """Make a first checkpoint appear whole, unless another writer has been quicker."""
    if path.exists():
        return False
    try:
        scratch.rename(path)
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
