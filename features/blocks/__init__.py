"""The feature sets of block programs: `triton`, and the baseline's `triton_basic`."""
