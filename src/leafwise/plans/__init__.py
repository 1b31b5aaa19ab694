"""Pytrees into compiled calls. Private; import from `leafwise`."""
