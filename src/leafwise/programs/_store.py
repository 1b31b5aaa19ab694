"""Compiled programs that hold nothing of the user's, kept on disk between processes.

An entry is a digest and then the code. Nothing that goes wrong here costs more than a compilation.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import re
import secrets
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TypeVar

import jax
import jaxlib.version
import numpy as np

from leafwise.programs._checked import Rehearsal, as_faults, checked_iteration
from leafwise.programs._identity import settings_key
from leafwise.programs.native import NativeIteration, find_processor, llvm_version

T = TypeVar("T")

MAX_BYTES = 64 * 2**20
"""Room for every solver under a few versions of JAX. The least recently used go first."""

_PREFIX, _DRAFT = "solver-", ".leafwise-draft-"
_OUR_NAMES = re.compile(_PREFIX + "[0-9a-f]{40}(" + re.escape(_DRAFT) + r"\w+)?")

_DIGEST_BYTES = hashlib.sha256().digest_size


def stored_xla(
    name: str, device: jax.Device, compile_it: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """The program from the disk, or else from `compile_it`.

    `name` must say all that decides the program, other than JAX, its settings and the processor.
    """
    from jax.experimental import serialize_executable

    def load(data: bytes) -> jax.stages.Compiled:
        code, inputs, outputs = pickle.loads(data)
        compiled: jax.stages.Compiled = serialize_executable.deserialize_and_load(
            code, inputs, outputs, backend=device.client, execution_devices=[device]
        )
        return compiled

    def dump(compiled: jax.stages.Compiled) -> bytes:
        return pickle.dumps(serialize_executable.serialize(compiled))

    # XLA loses the kernels of a program that came from JAX's own cache, if it is serialised again.
    keeps = jax.config.values["jax_compilation_cache_dir"] is None
    return _stored((name, device.id, settings_key()), compile_it, dump if keeps else None, load)


def stored_iteration(
    name: str, rehearsal: Callable[[], Rehearsal], lengths: Sequence[int], *, is_wide: bool
) -> NativeIteration:
    """The same for native code, which is kept only if it passes a rehearsal that is made then."""
    processor = find_processor(None)

    def compile_it() -> bytes:
        return checked_iteration(rehearsal(), is_wide=is_wide)

    key = name, is_wide, processor, llvm_version()
    with as_faults():
        return NativeIteration(_stored(key, compile_it, bytes, bytes), lengths)


def source_digest(*sources: Traversable) -> str:
    """What identifies the code in these files and folders, which may be inside a zip archive."""
    with contextlib.suppress(OSError):
        code = [[file.read_bytes() for file in _modules(source)] for source in sources]
        if all(code):
            return hashlib.sha256(b"".join(map(b"".join, code))).hexdigest()
    return secrets.token_hex()  # a frozen application has no source, so it trusts no entry


def _modules(source: Traversable) -> Iterator[Traversable]:
    if source.name.endswith(".py"):
        yield source
    elif source.name != "__pycache__" and source.is_dir():
        for item in sorted(source.iterdir(), key=lambda item: item.name):
            yield from _modules(item)


def _stored(
    key: object,
    make: Callable[[], T],
    dump: Callable[[T], bytes] | None,
    load: Callable[[bytes], T],
) -> T:
    folder = _folder()
    if folder is None:
        return make()
    described = repr((key, _platform()))
    path = folder / (_PREFIX + hashlib.sha256(described.encode()).hexdigest()[:40])
    # Loading can fail in any way that XLA chooses.
    with contextlib.suppress(Exception):
        loaded = load(_read(path))
        with contextlib.suppress(OSError):
            os.utime(path)
        return loaded
    made = make()
    if dump:
        with contextlib.suppress(Exception):
            _write(path, dump(made))
            _trim(folder)
    return made


def _folder() -> Path | None:
    """The folder to use, unless there is none that only this user can write to."""
    import platformdirs

    named = os.environ.get("LEAFWISE_CACHE", "")
    if named.lower() == "off":
        return None
    try:
        folder = Path(named).expanduser() if named else platformdirs.user_cache_path("leafwise")
        if not (named or folder.is_absolute()):  # there is no home
            return None
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except (OSError, RuntimeError):
        return None


def _is_private(found: os.stat_result) -> bool:
    if not hasattr(os, "getuid"):  # on Windows, a user's cache folder is private by inheritance
        return True
    return found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _platform() -> tuple[object, ...]:
    """What machine code depends on. A home folder may be shared by unlike machines."""
    features: object = np.show_config(mode="dicts").get("SIMD Extensions"), platform.node()
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        features = next(line for line in lines if line.startswith(("flags", "Features")))
    versions = jax.__version__, jaxlib.version.__version__, platform.python_version()
    return *versions, platform.system(), platform.machine(), features


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        digest, data = file.read(_DIGEST_BYTES), file.read()
        if not _is_private(os.fstat(file.fileno())) or digest != _digest(path, data):
            raise ValueError(f"{path} is damaged, or may have been written by someone else")
    return data


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _write(path: Path, data: bytes) -> None:
    handle, draft = tempfile.mkstemp(prefix=path.name + _DRAFT, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(_digest(path, data) + data)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Make room. The folder may be shared, so only what is proved to be ours counts, or goes."""
    found = {path: path.lstat() for path in folder.iterdir() if _OUR_NAMES.fullmatch(path.name)}
    if sum(status.st_size for status in found.values()) <= MAX_BYTES:
        return
    room = MAX_BYTES
    for path in sorted(found, key=lambda path: -found[path].st_mtime):
        if _is_ours(path, found[path]):
            room -= found[path].st_size
            if room < 0:
                path.unlink(missing_ok=True)


def _is_ours(path: Path, status: os.stat_result) -> bool:
    """Whether this is the draft of a killed writer, or begins with the digest of the rest.

    An entry's name proves nothing: a user's file may be named after a Git commit, which is as long.
    """
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
        return False
    if _DRAFT in path.name:
        return True
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_DIGEST_BYTES) == _digest(path, file.read())
    return False
