"""Compiled programs that hold nothing of the user's, kept on disk between processes.

An entry is a digest and then the code. Nothing that goes wrong here costs more than a compilation.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import stat
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import jaxlib.version
import numpy as np

from leafwise.programs._checked import Rehearsal, as_faults, checked_in_place
from leafwise.programs._identity import settings_key
from leafwise.programs.native import InPlaceProgram, find_processor, llvm_version

T = TypeVar("T")

MAX_BYTES = 64 * 2**20
"""Room for every solver under a few versions of JAX. The least recently used go first."""

_PREFIX = "solver-"
"""The folder may be shared with other files, which are left alone."""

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

    return _stored((name, device.id, settings_key()), compile_it, dump, load)


def stored_in_place(
    name: str, rehearsal: Callable[[], Rehearsal], lengths: Sequence[int], *, is_wide: bool
) -> InPlaceProgram:
    """The same for native code, which is kept only if it passes a rehearsal that is made then."""
    processor = find_processor(None)

    def compile_it() -> bytes:
        return checked_in_place(rehearsal(), is_wide=is_wide)

    key = name, is_wide, processor, llvm_version()
    with as_faults():
        return InPlaceProgram(_stored(key, compile_it, bytes, bytes), lengths)


def _stored(
    key: object, make: Callable[[], T], dump: Callable[[T], bytes], load: Callable[[bytes], T]
) -> T:
    folder = _folder()
    if folder is None:
        return make()
    described = repr((key, _platform()))
    path = folder / (_PREFIX + hashlib.sha256(described.encode()).hexdigest()[:40])
    # Loading can fail in any way that XLA chooses.
    with contextlib.suppress(Exception):
        return load(_read(path))
    made = make()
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
    with contextlib.suppress(OSError):
        path.touch()
    return data


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _write(path: Path, data: bytes) -> None:
    handle, draft = tempfile.mkstemp(prefix=_PREFIX, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(_digest(path, data) + data)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    entries = sorted(((path.stat(), path) for path in folder.glob(f"{_PREFIX}*")), key=_age)
    room = MAX_BYTES
    for found, path in entries:
        room -= found.st_size
        if room < 0:
            path.unlink(missing_ok=True)


def _age(entry: tuple[os.stat_result, Path]) -> float:
    return -entry[0].st_mtime
