"""Which axes to shrink first: the one with the highest score keeps the most memory."""

from collections.abc import Sequence
from fractions import Fraction

from costmodel.npu.analysis.axes import TileAxis
from costmodel.npu.analysis.buffers import ChipBuffer

_WEIGHTS = (2, 1, 3)
_SCOPE_WEIGHTS = {"GM": 2, "UB": 1}


def raw_features(axis: TileAxis, buffers: Sequence[ChipBuffer]) -> tuple[int, int, int]:
    """Dependency, parallelism and vectorization."""
    return (
        axis.position + 1 if "REDUCE_AXIS" in axis.marks else 0,
        int(not axis.coincident),
        sum((b.axes.index(axis.key) + 1) * _SCOPE_WEIGHTS.get(b.scope, 0) for b in buffers if axis.key in b.axes),
    )


def scores(band: Sequence[TileAxis], buffers: Sequence[ChipBuffer]) -> list[Fraction]:
    """The weighted mean of the features, each scaled to run from 1 to the number of axes."""
    totals = [Fraction(0)] * len(band)
    for weight, values in zip(_WEIGHTS, zip(*(raw_features(axis, buffers) for axis in band))):
        least, spread = min(values), max(values) - min(values) or 1
        totals = [t + weight * (1 + Fraction((len(band) - 1) * (x - least), spread)) for t, x in zip(totals, values)]
    return [total / sum(_WEIGHTS) for total in totals]


def assign_priorities(band: Sequence[TileAxis], buffers: Sequence[ChipBuffer]) -> None:
    """Leaves a band alone if the user gave any of its axes a priority."""
    if all(axis.priority is None for axis in band):
        rising = sorted(zip(scores(band, buffers), band), key=lambda pair: (pair[0], pair[1].position))
        for priority, (_, axis) in enumerate(reversed(rising)):
            axis.priority = priority


def tiling_order(band: Sequence[TileAxis]) -> list[TileAxis]:
    """Axes without a priority, then the others by falling priority."""
    return sorted(band, key=lambda axis: (axis.priority is not None, -(axis.priority or 0), axis.position))
