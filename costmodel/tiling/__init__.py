"""Tiling analysis for accelerators whose on-chip memories are managed by the program."""
