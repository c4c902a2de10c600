"""Schedules as C: generating, building, checking and timing kernels on this machine."""

from costmodel.measure.kernel import Kernel, build
from costmodel.measure.reads import check_reads
from costmodel.measure.reference import Inputs
from costmodel.measure.results import Measurement, Runner, measurements
from costmodel.measure.runner import CRunner
from costmodel.measure.source import CSource, c_source

__all__ = [
    "CRunner", "CSource", "Inputs", "Kernel", "Measurement", "Runner", "build", "c_source", "check_reads",
    "measurements",
]  # fmt: skip
