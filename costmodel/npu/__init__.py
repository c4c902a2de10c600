"""Tiling analysis for accelerators with explicit on-chip memory."""
