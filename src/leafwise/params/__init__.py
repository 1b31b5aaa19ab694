"""Pytrees to vectors and back. Private; import from `leafwise`."""
