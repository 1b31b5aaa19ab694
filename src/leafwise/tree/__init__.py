"""Any pytree: paths, selectors, comparison and buffers. Private; import from `leafwise`."""
