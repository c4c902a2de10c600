"""Features of loop nests: of one sketch at any knobs, and of schedules that mix sketches, tasks and targets."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from costmodel.features.core.batching import in_chunks
from costmodel.features.core.compiling import quickly_compiled
from costmodel.features.core.families import Buckets, PaddingBudget, over_families, store_order
from costmodel.features.core.machine import HardwareLike, hardware_of, machine_of
from costmodel.features.core.nests import Machine, Nests
from costmodel.features.sets import Features
from costmodel.hardware.description import Hardware
from costmodel.hardware.target import Target
from costmodel.lowering.tabulation.tabulate import FamilyTables, GivenRows, ScheduleTables, SketchTables, all_lowered
from costmodel.schedule.family import IndexedFamily, families_of
from costmodel.schedule.program import KindName
from costmodel.schedule.sketch import Schedule, Structure

Result = TypeVar("Result")

HostRows = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Features `[N, store, column]`, zero in padding; which stores are real; which schedules are within the limits."""

OfSketch = tuple[Sequence[int], Structure, np.ndarray]
"""The positions of some schedules in a batch, their sketch, and their knobs."""

_SKETCH_CHUNK = 32
_call = jax.jit(operator.call)


def _rows(
    features: Features,
    machine: Machine,
    tables: SketchTables | ScheduleTables,
    knobs: Float[Array, "knob N"] | None = None,
) -> tuple[Float[Array, "N S column"], Bool[Array, "N S"], Bool[Array, " N"]]:
    """The arrays of `HostRows`, on the device."""
    features.check_describes(KindName.LOOP_NESTS)
    nests = Nests.of(tables, knobs)
    columns, mask = features.extract(nests, machine)
    return jnp.where(mask[None], columns, 0.0).T, mask.T, nests.valid


rows = jax.jit(_rows, static_argnums=0)
rows_from_host = quickly_compiled(_rows)
_unoptimised_rows = quickly_compiled(_rows, level=0)


def rows_of_families(
    features: Features,
    buckets: Buckets,
    machine: Machine,
    lowered: Iterable[FamilyTables],
    given: GivenRows,
    optimised: bool = True,
) -> HostRows:
    """Extract some families' features to the host, with each schedule's stores in the order of its program.

    A job of a thousand schedules ends sooner if its program is not `optimised`.
    """
    families = list(lowered)
    extract = partial(rows_from_host if optimised else _unoptimised_rows, features, machine)
    values, mask, valid = map(np.asarray, over_families(extract, families, buckets.holding(families), given))
    if features.by_step:
        return values, mask, valid
    stores = max(family.bucket.stores for family in families)
    order = store_order(families, stores)
    values = values[:, :stores]
    reordered = np.flatnonzero((order != np.arange(stores)).any(1))
    if len(reordered):
        values = np.require(values, requirements="W")
        values[reordered] = values[reordered[:, None], order[reordered]]
    return values, mask[:, :stores], valid


def by_sketch(schedules: Sequence[Schedule]) -> Iterator[OfSketch]:
    """Group schedules by sketch. This is lazy, since building sketches is slow and few feature sets need them."""
    groups: dict[Structure, list[int]] = {}
    for position, schedule in enumerate(schedules):
        groups.setdefault(schedule.sketch.structure, []).append(position)
    for structure, positions in groups.items():
        yield positions, structure, np.array([schedules[n].knobs for n in positions])


def given_rows(
    features: Features, sketches: Sequence[OfSketch], hardware: Hardware, positions: np.ndarray
) -> GivenRows:
    """The rows at these positions, for each set that is computed from sketches."""
    given: GivenRows = {}
    for name, function_for in features.of_sketch.items():
        wanted = set(positions.tolist())
        found: dict[int, np.ndarray] = {}
        for own, structure, knobs in sketches:
            if not wanted.isdisjoint(own):
                own_rows = in_chunks(_call, function_for(structure, hardware), knobs, _SKETCH_CHUNK)
                found.update(zip(own, own_rows))
        given[name] = np.stack([found[position] for position in positions.tolist()])
    return given


def by_target(
    function: Callable[[Machine, Iterator[FamilyTables], GivenRows], Result],
    features: Features,
    families: Iterable[IndexedFamily],
    sketches: Iterable[OfSketch],
    hardware: HardwareLike,
    fallback: Hardware | None = None,
) -> Result:
    """Lower some families, call a function on those of each target, and join its arrays in the schedules' order."""
    groups: dict[Target, list[IndexedFamily]] = {}
    for placed in families:
        groups.setdefault(placed.family.structure.target, []).append(placed)
    needed_sketches = list(sketches) if features.of_sketch else []
    positions = []
    results = []
    for target, group in groups.items():
        machine = machine_of(hardware, target, fallback)
        own, tables = all_lowered(group, features.fields)
        given = given_rows(features, needed_sketches, hardware_of(hardware, target, fallback), own)
        positions.append(own)
        results.append(function(machine, tables, given))
    return jax.tree.map(partial(_scattered, positions), *results)


def _scattered(positions: list[np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """One array that has each array's rows at its positions, padded with zeros to the largest."""
    row_shape = map(max, zip(*(array.shape[1:] for array in arrays)))
    whole = np.zeros((sum(map(len, arrays)), *row_shape), arrays[0].dtype)
    for own, array in zip(positions, arrays):
        corner = whole[(slice(None), *map(slice, array.shape[1:]))]
        corner[own] = array
    return whole


@cache
def _buckets(features: Features) -> Buckets:
    return Buckets(PaddingBudget.IN_MEMORY)


def of_schedules(
    features: Features, schedules: Sequence[Schedule], hardware: HardwareLike, fallback: Hardware | None = None
) -> HostRows:
    """Extract the features of schedules of any sketches and tasks, to the host."""
    function = partial(rows_of_families, features, _buckets(features))
    return by_target(function, features, families_of(schedules), by_sketch(schedules), hardware, fallback)
