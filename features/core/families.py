"""Running an array function on families of any structures and tasks, with one compilation for each bucket."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import TypeVar

import jax
import numpy as np

from costmodel.features.core.batching import chunk_in_cache
from costmodel.lowering.tabulation.tables import Bucket, covering, layout_of
from costmodel.lowering.tabulation.tabulate import FamilyTables, GivenRows, ScheduleTables, empty_cells, side_by_side

Result = TypeVar("Result")

_STANDARD = (Bucket(24, 4, 4, 4, 1), Bucket(24, 8, 6, 6, 3))
"""Most schedules fit the first. Winograd's transforms, softmax and their like need the second."""

# The multiples that a bucket's sizes are rounded up to.
_LOOSE_MULTIPLES = Bucket(16, 4, 2, 2, 3)
_TIGHT_MULTIPLES = Bucket(2, 1, 1, 1, 1)
_LONG_PROGRAM_MULTIPLES = Bucket(2, 16, 1, 1, 1)

_LONG_PROGRAM_STORES = 32
"""Some tables grow with the square of the stores, so past this many, much padding would cost too much memory."""
_TOLERATED_PADDING = 1.25
_NEAR_PADDING = 2
_SHARE_OF_BUDGET_FOR_REUSE = 1 / 40
"""Where an unusual bucket must be compiled anyway, a loose one gains only the chance that others will fit it too."""
_CELLS_IN_CACHE = 1 << 20
_MOST_CELLS_A_CALL = 1 << 25


class PaddingBudget(float, Enum):
    """Cells of padding to accept before compiling for a tighter bucket."""

    IN_MEMORY = 2e9
    """About as much time as one compilation takes."""
    FROM_LOGS = 4e8
    """Less, since a command keeps what it compiles for its next run."""


class Buckets:
    """Chooses the padding buckets for one function.

    It starts with loose standard ones, so that other shapes and other logs find their program compiled. It compiles
    for a tighter bucket when the padding that this would have saved exceeds the budget.

    Attributes:
        busy: The tight buckets that were chosen for many schedules, whose programs are worth optimising in full.
    """

    def __init__(self, budget: float) -> None:
        self.busy: set[Bucket] = set()
        self._budget = budget
        self._compiled: set[Bucket] = set()
        self._wasted: Counter[Bucket] = Counter()

    def holding(self, families: Sequence[FamilyTables], many: bool = False) -> Bucket:
        """The bucket to run these families in. If `many` like them are likely to follow, it is never a loose one."""
        needed = covering(family.bucket for family in families)
        if needed.stores > _LONG_PROGRAM_STORES:
            return needed.multiples(_LONG_PROGRAM_MULTIPLES)
        tight = needed.multiples(_TIGHT_MULTIPLES)
        chosen = (self.compiled_near(needed) or tight) if many else self._loose(needed)
        if chosen not in self._compiled or _cells(chosen) > _TOLERATED_PADDING * _cells(tight):
            schedules = sum(family.size for family in families)
            self._wasted[tight] += (_cells(chosen) - _cells(tight)) * schedules
            is_new_and_unusual = chosen not in self._compiled and chosen != _STANDARD[0]
            share = _SHARE_OF_BUDGET_FOR_REUSE if is_new_and_unusual else 1
            if self._wasted[tight] > share * self._budget:
                chosen = tight
        if many and chosen not in self._compiled:
            self.busy.add(chosen)
        self._compiled.add(chosen)
        return chosen

    def compiled_near(self, needed: Bucket) -> Bucket | None:
        """The smallest compiled bucket that holds this one, unless it is far larger."""
        most_cells = _NEAR_PADDING * _cells(needed.multiples(_TIGHT_MULTIPLES))
        near = [each for each in self._compiled_around(needed) if _cells(each) <= most_cells]
        return min(near, key=_cells, default=None)

    def _loose(self, needed: Bucket) -> Bucket:
        standard = next((each for each in _STANDARD if each.holds(needed)), needed.multiples(_LOOSE_MULTIPLES))
        return min([standard, *self._compiled_around(needed)], key=_cells)

    def _compiled_around(self, needed: Bucket) -> list[Bucket]:
        return sorted(each for each in self._compiled if each.holds(needed))


def _cells(bucket: Bucket) -> int:
    return layout_of(bucket).size


def over_families(
    function: Callable[[ScheduleTables], Result], families: Iterable[FamilyTables], bucket: Bucket, given: GivenRows
) -> Result:
    """The function's results for all the families' schedules in order, as NumPy arrays with a row for each.

    JAX dispatches each call and returns at once, so XLA runs while Python takes the next family from `families`.
    """
    size = _chunk_size(bucket)
    results = []
    total = 0
    chunks = _chunks((family.padded(bucket) for family in families), size)
    for chunk, cells in zip(chunks, empty_cells(bucket, size)):
        given_rows = {name: rows[total : total + size] for name, rows in given.items()}
        results.append(function(side_by_side(chunk, cells, given_rows)))
        total += sum(family.size for family in chunk)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:total], *results)


def while_lowering(
    function: Callable[[ScheduleTables], jax.Array],
    families: Iterator[FamilyTables],
    buckets: Buckets,
    given: GivenRows,
    many: bool,
) -> np.ndarray:
    """A number for each schedule of some families that are yet to be lowered. `many` is as for `Buckets.holding`.

    The right bucket is known only once all are lowered. But if a compiled one suits the first family, XLA starts at
    once, and goes on for as long as the next family fits too.
    """
    first = next(families)
    early_bucket = buckets.compiled_near(first.bucket)
    late: Iterator[FamilyTables] = itertools.chain([first], families)
    results = []
    if early_bucket:

        def fits(family: FamilyTables) -> bool:
            return early_bucket.holds(family.bucket)

        early, late = itertools.tee(late)
        results.append(over_families(function, itertools.takewhile(fits, early), early_bucket, given))
        late = itertools.dropwhile(fits, late)
    rest = list(late)
    if rest:
        done = sum(map(len, results))
        given = {name: rows[done:] for name, rows in given.items()}
        results.append(over_families(function, rest, buckets.holding(rest, many), given))
    return np.concatenate(results)


def _chunk_size(bucket: Bucket) -> int:
    """The number of schedules in one call, which is a power of two."""
    if bucket.stores > _LONG_PROGRAM_STORES:
        wanted = 2 * _CELLS_IN_CACHE // _cells(bucket)
    elif jax.default_backend() != "cpu":
        wanted = 4096
    elif bucket in _STANDARD:
        wanted = 64  # few, since short logs use these buckets
    else:
        wanted = min(chunk_in_cache(bucket.stores), max(_CELLS_IN_CACHE // _cells(bucket), 64))
    size = max(min(wanted, _MOST_CELLS_A_CALL // _cells(bucket)), 1)
    return 1 << (size.bit_length() - 1)


def _chunks(families: Iterable[FamilyTables], size: int) -> Iterator[list[FamilyTables]]:
    """Cut and group the families, so that each chunk but the last has `size` schedules."""
    chunk: list[FamilyTables] = []
    room = size
    for family in families:
        start = 0
        while start < family.size:
            piece = family._replace(values=family.values[:, start : start + room])
            chunk.append(piece)
            start += piece.size
            room -= piece.size
            if not room:
                yield chunk
                chunk = []
                room = size
    if chunk:
        yield chunk


def store_order(families: Sequence[FamilyTables], stores: int) -> np.ndarray:
    """For each schedule, the rows of its stores in program order and then those of padding: `[schedule, stores]`."""
    schedules = sum(family.size for family in families)
    order = np.tile(np.arange(stores), (schedules, 1))
    start = 0
    for family in families:
        order[start : start + family.size, : family.bucket.stores] = family.field("place").argsort(0).T
        start += family.size
    return order
