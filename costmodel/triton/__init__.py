"""Hooks for `triton.autotune`. Importing them imports neither Triton nor JAX."""

from costmodel.triton.device import device_hardware
from costmodel.triton.listening import record_timings
from costmodel.triton.pruning import pruner

__all__ = ["device_hardware", "pruner", "record_timings"]
