"""Vectors into answers. Private; import from `leafwise`."""
