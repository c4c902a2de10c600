"""Building, checking and timing kernels on this machine."""
