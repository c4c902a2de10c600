"""Random schedules over all of a space's sketches, drawn as arrays."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt64

from costmodel.graph.graph import Graph
from costmodel.hardware.target import Target
from costmodel.schedule.family import Family, IndexedFamily, separated
from costmodel.schedule.sketch import Schedule, Sketch, Structure
from costmodel.search.sketching.knobs import NoValidScheduleError, sample_knobs
from costmodel.search.sketching.placing import ABSENT, DrawnFamily, Placer, can_place
from costmodel.search.sketching.rules import Rule
from costmodel.search.sketching.space import Space
from costmodel.support.garbage import garbage_collection_paused

_Answers = tuple[int, ...]
"""The answers to a space's first questions, in order: a path in the tree of decisions."""
_Leaf = Sketch | Placer
"""The end of a path: a finished sketch, or a placer that draws the rest of the answers as arrays."""

_MAX_ROUNDS = 8
_MAX_DRAWS_PER_SCHEDULE = 4
"""The most draws in one round, for each schedule that was asked for."""
_EXTRA_DRAWS = 32


class _LeafDraws(NamedTuple):
    """One family of schedules, and the path to the leaf that they were drawn from."""

    path: _Answers
    drawn: DrawnFamily


class _DeferredFamily:
    """A family of sampled schedules, whose sketches are built only when they are read."""

    def __init__(self, space: Space, path: _Answers, drawn: DrawnFamily) -> None:
        self._space = space
        self._path = path
        self._drawn = drawn

    @property
    def family(self) -> Family:
        return self._drawn.family

    def unpack(self, row: int) -> tuple[Sketch, tuple[int, ...]]:
        """The sketch and the knobs of one schedule."""
        answers = self._path + _present(self._drawn.answers[row])
        return self._space.replayed(answers), _present(self._drawn.knobs[row])


def _present(row: np.ndarray) -> tuple[int, ...]:
    return tuple(value for value in row.tolist() if value != ABSENT)


class ScheduleSample:
    """Distinct schedules in random order, held as families. `positions` says where each family's schedules stand."""

    def __init__(self, parts: list[_DeferredFamily], positions: list[np.ndarray]) -> None:
        self.size = sum(map(len, positions))
        self.families = [IndexedFamily(own, part.family) for own, part in zip(positions, parts)]
        self._parts = parts
        self._part_at = np.zeros(self.size, int)
        self._row_at = np.zeros(self.size, int)
        for number, own in enumerate(positions):
            self._part_at[own] = number
            self._row_at[own] = np.arange(len(own))

    def schedules(self, positions: np.ndarray) -> list[Schedule]:
        """The schedules at these positions."""
        parts = self._part_at[positions].tolist()
        rows = self._row_at[positions].tolist()
        return [Schedule.deferred(self._parts[part], row) for part, row in zip(parts, rows)]


class Sampler:
    """Draws random schedules of a space, never the same one twice.

    The rules run once for each way of answering them that comes up, and the results are kept as a tree of decisions.
    """

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self._space = space
        self._rng = rng
        self._tree: dict[_Answers, int | _Leaf] = {}  # an inner node is its question's number of options
        self._leaves: dict[tuple[Structure, bool], _Leaf] = {}
        self._refusals: dict[Sketch, NoValidScheduleError] = {}
        self._salts: dict[tuple[int | _Leaf, Structure], int] = {}
        self._seen = np.zeros(0, np.uint64)  # the hash of every schedule that has been returned

    def sample(self, count: int) -> ScheduleSample:
        """Draw `count` valid schedules, or fewer if the space seems to hold no more."""
        parts: list[_DeferredFamily] = []
        positions: list[np.ndarray] = []
        size = 0
        share_new = 0.9  # the share of draws that are expected to be no duplicates
        for _ in range(_MAX_ROUNDS):
            missing = count - size
            if missing <= 0:
                break
            draws = min(int(missing / share_new), _MAX_DRAWS_PER_SCHEDULE * count) + _EXTRA_DRAWS
            batches = list(self._draw(draws))
            if not batches:
                continue
            hashes = np.concatenate([self._hashes(batch) for batch in batches])
            new = self._shuffled_new(hashes)
            kept = new[:missing]
            self._seen = np.concatenate([self._seen, hashes[kept]])

            position_of = np.full(len(hashes), -1)
            position_of[kept] = size + np.arange(len(kept))
            ends = np.cumsum([batch.drawn.family.size for batch in batches])
            for batch, own_positions in zip(batches, np.split(position_of, ends[:-1])):
                rows = np.flatnonzero(own_positions >= 0)
                if len(rows):
                    parts.append(_DeferredFamily(self._space, batch.path, batch.drawn.select(rows)))
                    positions.append(own_positions[rows])

            size += len(kept)
            share_new = 0.7 * (len(new) + 1) / draws
            if not len(new) and draws > len(self._seen):
                break
        if self._refusals and not len(self._seen):
            raise next(iter(self._refusals.values()))
        return ScheduleSample(parts, positions)

    def _shuffled_new(self, hashes: UInt64[np.ndarray, " draw"]) -> np.ndarray:
        """The indices, in random order, of one draw of each schedule that has not been returned before."""
        order = self._rng.permutation(len(hashes))
        _, first = np.unique(np.concatenate([self._seen, hashes[order]]), return_index=True)
        first_new = first[first >= len(self._seen)] - len(self._seen)
        return order[np.sort(first_new)]

    def _draw(self, total: int) -> Iterator[_LeafDraws]:
        """Share so many draws among the answers to each question in turn, and draw at the leaves."""
        waiting: list[tuple[_Answers, int]] = [((), total)]
        while waiting:
            path, count = waiting.pop()
            if path not in self._tree:
                self._explore(path)
            node = self._tree[path]
            if isinstance(node, int):
                shares = self._rng.multinomial(count, self._space.odds(node)).tolist()
                waiting += [((*path, answer), share) for answer, share in enumerate(shares) if share]
            elif isinstance(node, Placer):
                for drawn in node.draw(count, self._rng):
                    yield _LeafDraws(path, drawn)
            elif node not in self._refusals:
                try:
                    yield _LeafDraws(path, self._draw_knobs(node, count))
                except NoValidScheduleError as error:
                    self._refusals[node] = error

    def _draw_knobs(self, sketch: Sketch, count: int) -> DrawnFamily:
        knobs = sample_knobs(sketch, count, self._rng)
        no_answers = np.zeros((count, 0), np.int16)
        return DrawnFamily(separated(sketch.structure).family(knobs), no_answers, knobs)

    def _explore(self, path: _Answers) -> None:
        """Add to the tree the nodes along a path, and from its end those along the default answers."""
        walked: list[int] = []
        needs_placer = False

        def answer(question: str, options: int) -> int:
            self._tree[tuple(walked)] = options
            walked.append(path[len(walked)] if len(walked) < len(path) else 0)
            return walked[-1]

        def stop(sketch: Sketch) -> bool:
            nonlocal needs_placer
            needs_placer = can_place(sketch)
            return needs_placer

        sketch = self._space.answered(answer, stop)
        key = (sketch.structure, needs_placer)
        if key not in self._leaves:
            self._leaves[key] = Placer(sketch, self._space.odds) if needs_placer else sketch
        self._tree[tuple(walked)] = self._leaves[key]

    def _hashes(self, batch: _LeafDraws) -> UInt64[np.ndarray, " draw"]:
        """A hash of each schedule, from its leaf, its structure, its answers and its knobs."""
        family, answers, knobs = batch.drawn
        salt = self._salts.setdefault((self._tree[batch.path], family.structure), len(self._salts))
        return row_hashes(np.column_stack([np.full(family.size, salt), answers, knobs]))


def row_hashes(rows: Int[np.ndarray, "row column"]) -> UInt64[np.ndarray, " row"]:
    """A 64-bit hash of each row of integers."""
    return rows.astype(np.uint64) @ _hash_multipliers(rows.shape[1])


@cache
def _hash_multipliers(count: int) -> UInt64[np.ndarray, " column"]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


@garbage_collection_paused()
def sample_schedules(
    graph: Graph, target: Target | str, count: int, seed: int | np.random.Generator = 0, rules: Sequence[Rule] = ()
) -> list[Schedule]:
    """Draw distinct, valid, random schedules of a graph, from all its sketches.

    A schedule's sketch is built when it is first read. `Model.predict_schedules` does not read it.

    Args:
        graph: What to compute.
        target: What the schedules are compiled for, such as "llvm" or "cuda".
        count: The number of schedules.
        seed: A seed, or a NumPy generator to draw from.
        rules: Your own sketch rules, which are tried before the built-in ones.

    Returns:
        `count` schedules in random order; fewer only if the graph has about that few.

    >>> import costmodel
    >>> graph = costmodel.workload("matmul", n=8, m=8, k=8)
    >>> len(set(sample_schedules(graph, "llvm", 20)))
    20
    """
    sampler = Sampler(Space(graph, target, rules), np.random.default_rng(seed))
    sample = sampler.sample(count)
    return sample.schedules(np.arange(sample.size))
