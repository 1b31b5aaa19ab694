"""How reading and writing fail."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from leafwise.errors import LeafwiseError, LeafwiseValueError
from leafwise.tree import printable

RESTORE = "Restore it from a backup, or save it again."
_ERRNO = re.compile(r"[(\[]os(?: error |_error_code=')(\d+)", re.IGNORECASE)


class LeafwiseOSError(LeafwiseError, OSError):
    """The file system refused."""

    def __reduce__(self) -> tuple[type, tuple[object, ...], dict[str, object]]:
        return type(self), self.args, {**vars(self), "errno": self.errno}


class LeafwiseFileNotFoundError(LeafwiseOSError, FileNotFoundError):
    """There is nothing at the path."""


class LeafwiseFileExistsError(LeafwiseOSError, FileExistsError):
    """Something is in the way."""


class LeafwisePermissionError(LeafwiseOSError, PermissionError):
    """The path is not this user's to read or write."""


class LeafwiseIsADirectoryError(LeafwiseOSError, IsADirectoryError):
    """A folder is where a file is needed."""


class LeafwiseNotADirectoryError(LeafwiseOSError, NotADirectoryError):
    """A file is where a folder is needed."""


class LeafwiseDamageError(LeafwiseValueError):
    """A file that is not a whole checkpoint."""


class LeafwiseForeignFileError(LeafwiseDamageError):
    """A safetensors file that another program wrote."""


def named(path: Path) -> str:
    """A file's path as messages show it."""
    return f"'{printable(str(path))}'"


def damaged(path: Path, found: str) -> LeafwiseDamageError:
    """The error for a checkpoint that is no longer as it was written."""
    return LeafwiseDamageError(f"{named(path)} is damaged: {printable(found)}.\n{RESTORE}")


@contextmanager
def explaining_os_errors(action: str, path: Path, fix: str) -> Iterator[None]:
    """Turn an `OSError` into one of ours, with the same `errno`."""
    try:
        yield
    except LeafwiseError:
        raise
    except OSError as error:
        message = f"Cannot {action} {named(path)}: {error.strerror or error}.\n{fix}"
        raise os_error(error.errno, message) from error


def explaining_read_errors(path: Path) -> AbstractContextManager[None]:
    """The same, for any read."""
    return explaining_os_errors("read", path, "Check the path and its permissions.")


def os_error(number: int | None, message: str) -> LeafwiseOSError:
    """Our error for an `errno`, which is also the built-in that Python raises for it."""
    builtin = type(OSError(number, message))
    kinds = (kind for kind in LeafwiseOSError.__subclasses__() if builtin in kind.__bases__)
    error = next(kinds, LeafwiseOSError)(message)
    error.errno = number
    return error


def from_library(error: Exception) -> OSError:
    """The `OSError` behind a failure of safetensors or TensorStore, which keep it only as text."""
    if found := _ERRNO.search(str(error)):
        return OSError(int(found[1]), os.strerror(int(found[1])))
    return OSError(str(error).partition(" [")[0])
