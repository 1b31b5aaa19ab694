"""Classes as pytrees. Private; import from `leafwise`."""
