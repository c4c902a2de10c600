"""Searches over schedules and tilings."""

from costmodel.search.knobs import sample
from costmodel.search.space import sample_schedules, sketches

__all__ = ["sample", "sample_schedules", "sketches"]
