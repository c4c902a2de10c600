"""Schedules as C: generating, building, checking and timing kernels on this machine."""

from costmodel.measure.host import host_hardware, host_target
from costmodel.measure.kernel import Kernel, build
from costmodel.measure.runner import CRunner, Measurement, Runner
from costmodel.measure.source import CSource, c_source

__all__ = ["CRunner", "CSource", "Kernel", "Measurement", "Runner", "build", "c_source", "host_hardware", "host_target"]
