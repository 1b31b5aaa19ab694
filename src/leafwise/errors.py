"""The errors and the warning that leafwise raises."""

import importlib
import warnings
from types import ModuleType

__all__ = ["LeafwiseError", "LeafwiseWarning"]


class LeafwiseError(Exception):
    """Base of every error leafwise raises.

    Each one is also the fitting built-in (`ValueError`, `TypeError`, ...), and its message gives
    the path, what was found, and the fix.
    """


class LeafwiseWarning(UserWarning):
    """Category of every warning leafwise gives."""


class LeafwiseValueError(LeafwiseError, ValueError):
    """A value of the right kind that cannot be used."""


class LeafwiseTypeError(LeafwiseError, TypeError):
    """A value of the wrong kind."""


class LeafwiseIndexError(LeafwiseError, IndexError):
    """A position past the end."""


class LeafwiseImportError(LeafwiseError, ImportError):
    """An optional library is missing."""


def _require(module: str, extra: str) -> ModuleType:
    """Import an optional library, naming its extra if it is missing."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LeafwiseImportError(
            f"This needs {module}, which could not be imported ({error}).\n"
            f"Install it with: pip install 'leafwise[{extra}]'"
        ) from error


def _warn(message: str, *, depth: int) -> None:
    """Warn at the user's line, `depth` frames above the caller."""
    warnings.warn(message, LeafwiseWarning, stacklevel=depth + 2)
