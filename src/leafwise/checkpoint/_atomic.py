"""Write beside the target, sync, and rename: the target is always wholly old or wholly new."""

import errno
import os
import re
import secrets
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".leafwise-saving-"
SCRATCH = re.compile(re.escape(_PREFIX) + "[0-9a-f]{8}-[0-9a-f]{16}")
_ABANDONED_AFTER = 7 * 24 * 3600
"""Seconds after which a scratch folder is removed, even if another host may have made it."""
_NAMES_LISTED_PER_SAVE = 100
"""On average. Listing a large folder on every save would make many saves to it quadratic."""
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY
"""How network and FUSE file systems decline a kind of sync."""


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def token_of(scratch: Path) -> str:
    """The random part of a scratch folder's name."""
    return scratch.name.rpartition("-")[2]


def scratch_folders(folder: Path) -> list[Path]:
    """The scratch folders of the saves that have begun in `folder` and not ended."""
    return list(folder.glob(f"{_PREFIX}{'[0-9a-f]' * 8}-{'[0-9a-f]' * 16}"))


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A new, hidden folder, removed on exit or, if this process is killed, by a later one."""
    _make_folder(folder)
    _sweep(folder)
    with ExitStack() as stack:
        while True:  # another process's sweep may take the folder before it is locked
            scratch = folder / f"{_PREFIX}{_host()}-{secrets.token_hex(8)}"
            scratch.mkdir()
            with suppress(FileNotFoundError):
                stack.enter_context(_locked(scratch, wait=True))
            if scratch.exists():
                break
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield scratch


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Whether the lock was had. The system frees it when its process dies, however that happens."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        held = False
        with suppress(OSError):  # taken, or a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held
    finally:
        os.close(descriptor)


_saves_until_sweep: dict[tuple[int, Path], int] = {}


def _sweep(folder: Path) -> None:
    """Remove what killed saves have left."""
    key = os.getpid(), folder  # a forked process inherits the dict, and has swept nothing
    if _saves_until_sweep.get(key):
        _saves_until_sweep[key] -= 1
        return
    names = os.listdir(folder) if os.access(folder, os.R_OK) else []  # noqa: PTH208
    if skipped := len(names) // _NAMES_LISTED_PER_SAVE:
        _saves_until_sweep[key] = skipped
    for scratch in (folder / name for name in names if SCRATCH.fullmatch(name)):
        with suppress(OSError), _locked(scratch, wait=False) as unowned:
            killed = unowned and _host() in scratch.name  # locks may not reach across hosts
            if killed or time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(scratch)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        _flush(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if not (error.errno in _UNSUPPORTED and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def _flush(descriptor: int) -> None:
    """On macOS, `fsync` leaves the data in the drive's cache, which a power cut empties."""
    if sys.platform != "win32":
        import fcntl

        if hasattr(fcntl, "F_FULLFSYNC"):
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
    os.fsync(descriptor)


def publish(file: Path, target: Path) -> None:
    """Move a finished file into place, with the permissions of the one it replaces."""
    with suppress(FileNotFoundError, PermissionError):  # no file yet, or no modes, as on FAT
        shutil.copymode(target, file)
    file.replace(target)
    sync(target.parent)
