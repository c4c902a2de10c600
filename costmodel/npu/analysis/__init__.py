"""A kernel's axes and buffers, and the rules that narrow each axis's tiles."""
