"""Random schedules over all of a space's sketches, drawn as arrays."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from costmodel.graph.graph import Graph
from costmodel.hardware.target import Target
from costmodel.schedule.family import Family, Placed, separated
from costmodel.schedule.sketch import Schedule, Sketch
from costmodel.search.sketching import knobs
from costmodel.search.sketching.knobs import NoValidScheduleError
from costmodel.search.sketching.placing import ABSENT, Drawn, Placer, can_place
from costmodel.search.sketching.rules import Rule
from costmodel.search.sketching.space import Space

Seed = int | np.random.Generator
Path = tuple[int, ...]
"""Answers, in the order of their questions."""

_ROUNDS = 8
_MOST_DRAWS = 4
"""In one round, for each schedule that was asked for."""


class _Part:
    """Schedules that share a family and the answers to their first questions."""

    def __init__(self, space: Space, path: Path, drawn: Drawn) -> None:
        self._space, self._path, self._drawn = space, path, drawn

    @property
    def family(self) -> Family:
        return self._drawn.family

    def unpack(self, row: int) -> tuple[Sketch, tuple[int, ...]]:
        answers, values = (tuple(n for n in array[row].tolist() if n != ABSENT) for array in self._drawn[1:])
        return self._space.replayed(self._path + answers), values


class Sample:
    """Distinct schedules, in random order."""

    def __init__(self, parts: list[_Part], positions: list[np.ndarray]) -> None:
        self.size, self._parts = sum(map(len, positions)), parts
        self.families = [Placed(at, part.family) for at, part in zip(positions, parts)]
        self._part, self._row = np.zeros((2, self.size), int)
        for number, at in enumerate(positions):
            self._part[at], self._row[at] = number, np.arange(len(at))

    def schedules(self, positions: np.ndarray) -> list[Schedule]:
        found = zip(self._part[positions].tolist(), self._row[positions].tolist())
        return [Schedule.deferred(self._parts[part], row) for part, row in found]


class Sampler:
    """Never gives the same schedule twice. The rules run once for each way of answering them that comes up."""

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self._space, self._rng = space, rng
        self._tree: dict[Path, int | Sketch | Placer] = {}  # a question's number of options, or a leaf
        self._leaves: dict[object, Sketch | Placer] = {}
        self._refused: dict[Sketch, NoValidScheduleError] = {}
        self._salts: dict[object, int] = {}
        self._given = np.zeros(0, np.uint64)

    def sample(self, count: int) -> Sample:
        """Draw `count` valid schedules; fewer if the space seems to hold no more."""
        parts: list[_Part] = []
        positions: list[np.ndarray] = []
        size, fresh = 0, 0.9
        for _ in range(_ROUNDS):
            if size >= count:
                break
            draws = min(int((count - size) / fresh), _MOST_DRAWS * count) + 32
            batches = list(self._draw(draws))
            if not batches:
                continue
            hashes = np.concatenate([self._hashes(self._tree[path], drawn) for path, drawn in batches])
            order = self._rng.permutation(len(hashes))
            first = np.unique(np.concatenate([self._given, hashes[order]]), return_index=True)[1] - len(self._given)
            new = order[np.sort(first[first >= 0])]
            kept, place = new[: count - size], np.full(len(hashes), -1)
            place[kept], self._given = size + np.arange(len(kept)), np.concatenate([self._given, hashes[kept]])
            ends = np.cumsum([drawn.family.size for _, drawn in batches])
            for (path, drawn), at in zip(batches, np.split(place, ends[:-1])):
                if len(rows := np.flatnonzero(at >= 0)):
                    parts.append(_Part(self._space, path, drawn.select(rows)))
                    positions.append(at[rows])
            size, fresh = size + len(kept), 0.7 * (len(new) + 1) / draws
            if not len(new) and draws > len(self._given):
                break
        if self._refused and not len(self._given):
            raise next(iter(self._refused.values()))
        return Sample(parts, positions)

    def _draw(self, count: int) -> Iterator[tuple[Path, Drawn]]:
        """Share the draws out among the answers to each question in turn."""
        waiting: list[tuple[Path, int]] = [((), count)]
        while waiting:
            path, count = waiting.pop()
            node = self._tree[path] if path in self._tree else self._explore(path)
            if isinstance(node, int):
                shares = self._rng.multinomial(count, self._space.odds(node)).tolist()
                waiting += [((*path, answer), share) for answer, share in enumerate(shares) if share]
            elif isinstance(node, Placer):
                yield from ((path, drawn) for drawn in node.draw(count, self._rng))
            elif node not in self._refused:
                try:
                    rows = knobs.sample_knobs(node, count, self._rng)
                    yield path, Drawn(separated(node.structure).family(rows), np.zeros((count, 0), np.int16), rows)
                except NoValidScheduleError as error:
                    self._refused[node] = error

    def _explore(self, path: Path) -> int | Sketch | Placer:
        """Follow a path, and from its end the default answers."""
        walked: list[int] = []
        unfinished: list[bool] = []

        def answer(_: str, options: int) -> int:
            self._tree[tuple(walked)] = options
            walked.append(path[len(walked)] if len(walked) < len(path) else 0)
            return walked[-1]

        def stop(sketch: Sketch) -> bool:
            unfinished.append(can_place(sketch))
            return unfinished[0]

        sketch = self._space.answered(answer, stop)
        if (key := (sketch.structure, any(unfinished))) not in self._leaves:
            self._leaves[key] = Placer(sketch, self._space.odds) if any(unfinished) else sketch
        self._tree[tuple(walked)] = self._leaves[key]
        return self._tree[path]

    def _hashes(self, leaf: object, drawn: Drawn) -> np.ndarray:
        """A 64-bit hash of each schedule."""
        salt = self._salts.setdefault((leaf, drawn.family.structure), len(self._salts))
        columns = np.column_stack([np.full(drawn.family.size, salt), *drawn[1:]]).astype(np.uint64)
        return columns @ multipliers(columns.shape[1])


@cache
def multipliers(count: int) -> np.ndarray:
    """A row of integers times these is its 64-bit hash."""
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)


def sample_schedules(
    graph: Graph, target: Target | str, count: int, seed: Seed = 0, rules: Sequence[Rule] = ()
) -> list[Schedule]:
    """Draw `count` distinct, valid, random schedules of a graph; fewer only if it has about that few.

    A schedule's sketch is built when it is first read. `Model.predict_schedules` does not read it.

    >>> import costmodel
    >>> graph = costmodel.workload("matmul", n=8, m=8, k=8)
    >>> len(set(sample_schedules(graph, "llvm", 20)))
    20
    """
    sample = Sampler(Space(graph, target, rules), np.random.default_rng(seed)).sample(count)
    return sample.schedules(np.arange(sample.size))
