"""`save`, `load` and `read_metadata`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

import jax

from leafwise.checkpoint._atomic import SCRATCH
from leafwise.checkpoint._building import Classes, build, obstacles
from leafwise.checkpoint._errors import explaining_os_errors, named
from leafwise.checkpoint._matching import Matching
from leafwise.checkpoint._migrations import arrays_to_migrate, migrate
from leafwise.checkpoint._names import LeafwiseMissingError
from leafwise.checkpoint._outline import Array, Entry, arrays_in, entries, is_setting, outline
from leafwise.checkpoint._placing import Place, load_arrays, place_for
from leafwise.checkpoint._positions import leaf_orders, reordered_vectors
from leafwise.checkpoint._raw import build_raw
from leafwise.checkpoint._reading import Checkpoint, listing, open_checkpoint
from leafwise.checkpoint._renaming import checked_rules, rename_fields, renaming_advice
from leafwise.checkpoint._templates import with_stored_objects
from leafwise.checkpoint._values import decode
from leafwise.checkpoint._writing import save_file, save_folder
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _warn

T = TypeVar("T")
PathLike = str | os.PathLike[str]
Rename = Mapping[str, str] | None


def save(
    path: PathLike,
    tree: Any,
    *,
    metadata: Mapping[str, Any] | None = None,
    sharded: bool = False,
) -> None:
    """Write a tree to one safetensors file, or to a folder of shards.

    The save is atomic and durable: `path` holds the old checkpoint until all of the new one is on
    the disk and has been read back. What cannot be stored is refused before anything is written.
    Of a function, only the name is recorded, so `load` needs `like` to supply it. Missing parent
    folders are made.

    Args:
        path: Where to write. A checkpoint that is there already is replaced.
        tree: Any pytree of arrays and plain Python data.
        metadata: Plain data to keep with it, which `read_metadata` returns.
        sharded: Write a folder through Orbax, each process writing its own shards. Every process
            must make the call. Needs the extra `sharded`.
    """
    target = as_path(path)
    if not isinstance(metadata, Mapping | None):
        raise LeafwiseTypeError(
            f"metadata is a {type(metadata).__name__}.\nPass a dict, such as {{'step': 100}}."
        )
    fix = "Check the path, its permissions and the free space. An earlier checkpoint there is safe."
    with explaining_os_errors("write", target, fix):
        write = save_folder if sharded else save_file
        write(_resolved(target), tree, dict(metadata or {}))


@overload
def load(
    path: PathLike,
    like: None = None,
    *,
    partial: bool = ...,
    device: Any = ...,
    raw: bool = ...,
    rename: Rename = ...,
) -> Any: ...
@overload
def load(
    path: PathLike, like: T, *, partial: bool = ..., device: Any = ..., rename: Rename = ...
) -> T: ...
def load(
    path: PathLike,
    like: Any = None,
    *,
    partial: bool = False,
    device: Any = None,
    raw: bool = False,
    rename: Rename = None,
) -> Any:
    """Read a tree that `save` wrote, checking its checksums and migrating old class versions.

    Nothing in the file is run, nothing it names is imported, and no `__init__` is called.

    Args:
        path: A file or a sharded folder. Every process must make the call for a folder.
        like: A tree of the same structure, whose leaves may be `jax.ShapeDtypeStruct`s. It is
            needed for functions, and for nodes other than built-in containers and leafwise classes.
            Paths, static values, parameterizations, shapes and dtypes must match. Its arrays decide
            whether each leaf goes to NumPy or JAX, and with which sharding; quantities are
            converted to its units. For the saved result of a fit, pass just its model.
        partial: Keep what `like` has wherever the checkpoint does not match it, and warn with those
            paths instead of refusing.
        device: A `jax.Device` or sharding for every JAX array, overriding those of `like`.
        raw: Give each object as a dict of its fields, so that no class is needed. Paths stay the
            same, no migration runs, and what is not data, such as a function, is a description.
        rename: Maps stored paths to the new name of their last part, as in `{"**.scale": "gain"}`,
            before anything is matched or migrated. A rule that matches nothing is an error.
    """
    return load_with(as_path(path), like, partial=partial, device=device, raw=raw, rename=rename)


def load_with(
    path: Path, like: Any, *, partial: bool, device: Any, raw: bool, rename: Rename
) -> Any:
    """The work of `load`, for a public function to call directly: warnings skip just that frame."""
    rules = checked_rules(rename)
    if not isinstance(device, jax.Device | jax.sharding.Sharding | None):
        raise LeafwiseTypeError(
            f"device is {device!r}.\nPass a sharding or a device, such as jax.devices('cpu')[0]."
        )
    if partial and like is None:
        raise LeafwiseValueError(
            "partial=True fills in a tree, but none was given.\nPass it as like=."
        )
    if raw and like is not None:
        raise LeafwiseValueError(
            "raw=True gives dicts, and like= gives the classes of a template.\nPass only one."
        )
    wanted = None if like is None else outline(like)
    with open_checkpoint(path) as checkpoint:
        rename_fields(checkpoint.manifest.tree, rules, named(path))
        if raw:
            stored = checkpoint.manifest.tree
            load_arrays(checkpoint, {a: place_for(a, None, device) for a in arrays_in(stored)})
            return build_raw(stored)
        classes = Classes(checkpoint.manifest.tree, wanted)
        orders = leaf_orders(checkpoint.manifest.tree)
        stored = _up_to_date(checkpoint, classes, wanted, device)
        if wanted is None:
            loaded = _load_alone(checkpoint, stored, classes, device)
        else:
            wanted = with_stored_objects(stored, wanted, classes)
            loaded = _load_like(checkpoint, stored, wanted, partial, device)
    for doubt in reordered_vectors(orders, loaded):
        _warn(f"In {named(path)}, {doubt}", depth=2)
    return loaded


def read_metadata(path: PathLike) -> dict[str, Any]:
    """The metadata given to `save`, or an empty dict. Reads no array data."""
    with open_checkpoint(as_path(path)) as checkpoint:
        try:
            return dict(decode(checkpoint.manifest.metadata))
        except LeafwiseMissingError as error:
            raise LeafwiseValueError(f"The metadata of {named(checkpoint.path)} {error}") from None


def as_path(path: Any) -> Path:
    """The path that a user gave, checked, with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise LeafwiseTypeError(
            f"A checkpoint's path is a string or a Path, but got a {type(path).__name__}.\n"
            "The path comes first, as in save('model.safetensors', model)."
        )
    text = os.fsdecode(path)
    if not text or "://" in text or "\0" in text or not _is_encodable(text):
        raise LeafwiseValueError(
            f"{text!r} is not a path on a file system.\nName a local or mounted file."
        )
    # Unlike Path's, this leaves a ~ alone if it names no user.
    expanded = Path(os.path.expanduser(text))  # noqa: PTH111
    if os.pardir in expanded.parts and not os.path.lexists(expanded):
        # A save passes through a missing folder and back without making it, so a read must too.
        return Path(os.path.realpath(expanded))
    return expanded


def _is_encodable(text: str) -> bool:
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return False
    return True


def _resolved(target: Path) -> Path:
    path = Path(os.path.realpath(target))
    if any(map(SCRATCH.fullmatch, path.parts)):
        raise LeafwiseValueError(
            f"{named(target)} has the name of a save's scratch folder, and the next save would "
            "remove it.\nChoose another path."
        )
    return path


def _up_to_date(checkpoint: Checkpoint, classes: Classes, like: Entry | None, device: Any) -> Entry:
    stored = checkpoint.manifest.tree
    if arrays := list(arrays_to_migrate(stored, classes)):
        # Most arrays pass through a migration unchanged, so they go straight to their shardings.
        hints = {(a.path, a.shape): a for a in arrays_in(like)} if like else {}
        places = {a: place_for(a, hints.get((a.path, a.shape)), device) for a in arrays}
        load_arrays(checkpoint, places)
    return migrate(stored, classes)


def _indented(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def _load_alone(checkpoint: Checkpoint, stored: Entry, classes: Classes, device: Any) -> Any:
    if reasons := obstacles(stored, classes):
        raise LeafwiseValueError(
            f"Cannot rebuild {named(checkpoint.path)}:{_indented(reasons)}\n"
            "To read it without its classes, pass raw=True."
        )
    load_arrays(checkpoint, {a: place_for(a, None, device) for a in arrays_in(stored)})
    return build(stored, classes)


def _load_like(
    checkpoint: Checkpoint, stored: Entry, like: Entry, partial: bool, device: Any
) -> Any:
    settings = (entry for _, entry in entries(stored) if is_setting(entry))
    load_arrays(checkpoint, {a: Place(in_jax=False) for s in settings for a in arrays_in(s)})
    matching = Matching(stored, like, partial=partial)
    file, differences = named(checkpoint.path), _indented(matching.differences)
    if differences and not partial:
        migrate_it = " add a migration if a class has changed," * matching.can_migrate
        raise LeafwiseValueError(
            f"{file} does not match like:{differences}\nChange like,{migrate_it} or pass "
            f"partial=True to keep what like has at these paths.{renaming_advice(stored, like)}"
        )
    if empty := matching.without_values():
        raise LeafwiseValueError(
            f"{file} has nothing for {listing(empty)}, where like has only a ShapeDtypeStruct:"
            f"{differences}\nPut real arrays there."
        )
    places = {
        source.stored: place_for(source.stored, wanted, device)
        for wanted, source in matching.sources.items()
        if isinstance(source.stored, Array)
    }
    load_arrays(checkpoint, places)
    if differences:
        _warn(f"Loading {file} skipped these, keeping what like has:{differences}", depth=3)
    if matching.unchecked:
        _warn(
            f"{file} was written by a leafwise that stored nothing of {listing(matching.unchecked)}"
            ", so what like has there is kept unchecked.\nSave it again to store it whole.",
            depth=3,
        )
    for doubt in matching.doubts:
        _warn(f"In {file}, {doubt}", depth=3)
    return matching.fill(like)
