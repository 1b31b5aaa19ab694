"""Compiled programs that hold nothing of the user's, kept on disk between processes.

An entry is a digest and then a pickle. Nothing that goes wrong here costs more than a compilation.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

from leafwise.programs._identity import settings_key

MAX_BYTES = 64 * 2**20
"""Room for every solver under a few versions of JAX. The least recently used go first."""

_PREFIX = "solver-"
"""The folder may be shared with other files, which are left alone."""

_DIGEST_BYTES = hashlib.sha256().digest_size


def stored(name: str, device: Any, compile_it: Callable[[], Any]) -> Any:
    """The program from the disk, or else from `compile_it`.

    `name` must say all that decides the program, other than JAX, its settings and the processor.
    """
    folder = _folder()
    if folder is None:
        return compile_it()
    described = repr((name, device.id, settings_key(), _platform()))
    path = folder / (_PREFIX + hashlib.sha256(described.encode()).hexdigest()[:40])
    # Loading can fail in any way that XLA chooses.
    with contextlib.suppress(Exception):
        return _read(path, device)
    compiled = compile_it()
    with contextlib.suppress(Exception):
        _write(path, compiled)
        _trim(folder)
    return compiled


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
    versions = jax.__version__, jaxlib.__version__, platform.python_version()
    return *versions, platform.system(), platform.machine(), features


def _read(path: Path, device: Any) -> Any:
    from jax.experimental import serialize_executable

    with path.open("rb") as file:
        digest, data = file.read(_DIGEST_BYTES), file.read()
        if not _is_private(os.fstat(file.fileno())) or digest != _digest(path, data):
            raise ValueError(f"{path} is damaged, or may have been written by someone else")
    with contextlib.suppress(OSError):
        path.touch()
    return serialize_executable.deserialize_and_load(
        *pickle.loads(data), backend=device.client, execution_devices=[device]
    )


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _write(path: Path, compiled: Any) -> None:
    from jax.experimental import serialize_executable

    data = pickle.dumps(serialize_executable.serialize(compiled))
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
