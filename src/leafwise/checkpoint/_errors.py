"""How reading and writing fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from leafwise.errors import LeafwiseError, LeafwiseValueError
from leafwise.tree import printable

RESTORE = "Restore it from a backup, or save it again."


class LeafwiseOSError(LeafwiseError, OSError):
    """The file system refused."""


class LeafwiseFileNotFoundError(LeafwiseOSError, FileNotFoundError):
    """There is nothing at the path."""


class LeafwiseDamageError(LeafwiseValueError):
    """A file that is not a whole checkpoint."""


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
        missing = isinstance(error, FileNotFoundError)
        ours = (LeafwiseFileNotFoundError if missing else LeafwiseOSError)(
            f"Cannot {action} {named(path)}: {error.strerror or error}.\n{fix}"
        )
        ours.errno = error.errno
        raise ours from error
