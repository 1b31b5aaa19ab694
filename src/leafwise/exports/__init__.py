"""Compiled functions to disk and back. Private; import from `leafwise`."""

from leafwise.exports._api import export, load_export

__all__ = ["export", "load_export"]
