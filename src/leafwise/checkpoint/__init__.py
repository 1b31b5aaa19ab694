"""Pytrees to disk and back. Private; import from `leafwise`."""
