"""The sketches of a graph: one for each way of answering the questions that the rules ask."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from costmodel.graph.graph import Graph
from costmodel.hardware.target import Target, as_target
from costmodel.schedule.sketch import Schedule, Sketch
from costmodel.schedule.steps import Step, knob_count, open_knobs
from costmodel.search.sketching import cpu, gpu
from costmodel.search.sketching.rules import Option, Rule
from costmodel.support.errors import CostModelError

Answerer = Callable[[str, int], int]
"""Takes a question and its number of options, and returns the index of one."""

_SketchKey = tuple[Target, tuple[Step, ...]]

_USUAL_SKETCHES = 8
_RANDOM_TYPICAL_SKETCHES = 12
_RECOGNISED_SKETCHES = 512
"""A logged schedule is compared with at most so many of a space's sketches."""
_ANNOTATION_DISTANCE = 3
"""In the order of a space's sketches, one changed place or annotation counts as so many changed rules."""


class Decision(NamedTuple):
    """The answer to one question, out of so many `options`. It is `structural` if a rule asked, not the final pass."""

    answer: int
    options: int
    structural: bool


class Change(NamedTuple):
    """Another answer to one of the questions behind a sketch."""

    question: str
    answer: int
    structural: bool


class _QueuedSketch(NamedTuple):
    """A sketch that is yet to be built, ordered by its distance from the default one."""

    distance: int
    tie_breaker: int
    build: Callable[[], Sketch]


class _Questions:
    """The questions that are asked while one sketch is built, each under a key that no other has."""

    def __init__(self, answer: Answerer) -> None:
        self.decisions: dict[str, Decision] = {}
        self._answer = answer
        self._times_asked = Counter[str]()

    def ask(self, stage: int | None, question: str, options: Sequence[Option]) -> Option:
        """Choose an option for a rule at this stage, or with no stage for the final pass."""
        if not options:
            raise CostModelError(f"A rule asked {question!r} with no options. Give `choose` at least one.")
        topic = question if stage is None else f"{stage} {question}"
        self._times_asked[topic] += 1
        key = f"{topic} {self._times_asked[topic]}"
        answer = self._answer(key, len(options))
        self.decisions[key] = Decision(answer, len(options), structural=stage is not None)
        return options[answer]


class Space:
    """A graph's sketches for one target. They are built on demand, and equal sketches are one object."""

    def __init__(self, graph: Graph, target: Target | str, rules: Sequence[Rule] = ()) -> None:
        self.graph = graph
        self.target = as_target(target)
        built_in = gpu if self.target.gpu else cpu
        self._rules = (*rules, *built_in.RULES)
        self._finish = built_in.finish
        self._built: dict[_SketchKey, Sketch] = {}
        self._decisions: dict[Sketch, dict[str, Decision]] = {}
        self._changed: dict[tuple[Sketch, Change], Sketch] = {}
        self._replayed: dict[tuple[int, ...], Sketch] = {}
        self._by_open_steps: dict[_SketchKey, Sketch] = {}
        self._unindexed = itertools.islice(self, _RECOGNISED_SKETCHES)

    @staticmethod
    def odds(options: int) -> Float[np.ndarray, " option"]:
        """The chance of each answer in a random sketch. The default is favoured, the more so the fewer there are."""
        uniform_share = min(0.5 + 0.05 * options, 1.0)
        odds = np.full(options, uniform_share / options)
        odds[0] += 1 - uniform_share
        return odds

    def build(self, answers: Mapping[str, int] | None = None, rng: np.random.Generator | None = None) -> Sketch:
        """The sketch with these answers. Other questions get their default, or with `rng` a random answer."""
        given = answers or {}

        def answer(question: str, options: int) -> int:
            fallback = int(self.odds(options).cumsum().searchsorted(rng.random())) if rng else 0
            return given.get(question, fallback) % options

        return self.answered(answer)

    def replayed(self, answers: tuple[int, ...]) -> Sketch:
        """The sketch with these answers, which are in the order of its questions."""
        if answers not in self._replayed:
            remaining = iter(answers)
            self._replayed[answers] = self.answered(lambda question, options: next(remaining))
        return self._replayed[answers]

    def answered(self, answer: Answerer, stop: Callable[[Sketch], bool] = lambda _: False) -> Sketch:
        """Apply the rules, and then the final pass that places and annotates, unless `stop` holds before that."""
        sketch = Sketch(self.graph, self.target)
        questions = _Questions(answer)
        for number, stage in reversed(list(enumerate(sketch.state.stages))):
            if not stage.definition.body:
                continue
            for rule in self._rules:
                if rule(sketch, stage, partial(questions.ask, number)):
                    break
        if stop(sketch):
            return sketch
        self._finish(sketch, partial(questions.ask, None))
        sketch = self._built.setdefault((sketch.target, sketch.steps), sketch)
        self._decisions.setdefault(sketch, questions.decisions)
        return sketch

    def changes(self, sketch: Sketch) -> list[Change]:
        """Every other answer to each of the questions behind a sketch."""
        return [
            Change(question, other, decision.structural)
            for question, decision in self._decisions.get(sketch, {}).items()
            for other in range(decision.options)
            if other != decision.answer
        ]

    def changed(self, sketch: Sketch, change: Change) -> Sketch:
        """The sketch that differs from this one by one answer."""
        if (sketch, change) not in self._changed:
            answers = {question: decision.answer for question, decision in self._decisions.get(sketch, {}).items()}
            answers[change.question] = change.answer
            self._changed[sketch, change] = self.build(answers)
        return self._changed[sketch, change]

    def mutate(self, sketch: Sketch, rng: np.random.Generator) -> Sketch:
        """A sketch with one random answer changed, if there is any to change."""
        changes = self.changes(sketch)
        if not changes:
            return sketch
        return self.changed(sketch, changes[rng.integers(len(changes))])

    def __iter__(self) -> Iterator[Sketch]:
        """Every sketch: the default, then the other structures, then ever more changes of place and annotation."""
        tie_breaker = itertools.count()
        seen = set()
        queue = [_QueuedSketch(0, next(tie_breaker), self.build)]
        while queue:
            distance, _, build = heapq.heappop(queue)
            sketch = build()
            if sketch in seen:
                continue
            seen.add(sketch)
            yield sketch
            for change in self.changes(sketch):
                further = distance + (1 if change.structural else _ANNOTATION_DISTANCE)
                build = partial(self.changed, sketch, change)
                heapq.heappush(queue, _QueuedSketch(further, next(tie_breaker), build))

    @cached_property
    def typical(self) -> list[Sketch]:
        """The most usual sketches and some random ones: enough to tell how large any sketch's tables are."""
        usual = list(itertools.islice(self, _USUAL_SKETCHES))
        rng = np.random.default_rng(0)
        random = [self.build(rng=rng) for _ in range(_RANDOM_TYPICAL_SKETCHES)]
        return list(dict.fromkeys(usual + random))

    def adopt(self, schedule: Schedule) -> Schedule:
        """Restate a schedule from a log with one of this space's sketches, if one has the same steps."""
        sketch = self._sketch_like(schedule)
        if sketch is None:
            return schedule
        knobs: list[int] = []
        for own_step, logged_step in zip(sketch.steps, schedule.steps):
            if knob_count(own_step):
                _, values = open_knobs([logged_step])
                lengths = getattr(own_step, "lengths", [None])  # an unroll pragma has one number, and it is open
                knobs += [value for value, length in zip(values, lengths) if length is None]
        restated = Schedule(sketch, tuple(knobs))
        return restated if restated.steps == schedule.steps else schedule

    def _sketch_like(self, schedule: Schedule) -> Sketch | None:
        """The sketch whose steps are the schedule's, numbers aside. Sketches are indexed only as far as is needed."""
        wanted = _open_key(schedule.sketch.target, schedule.steps)
        while wanted not in self._by_open_steps:
            sketch = next(self._unindexed, None)
            if sketch is None:
                return None
            self._by_open_steps[_open_key(sketch.target, sketch.steps)] = sketch
        return self._by_open_steps[wanted]


def _open_key(target: Target, steps: tuple[Step, ...]) -> _SketchKey:
    opened, _ = open_knobs(steps)
    return target, opened


class GivenSpace(Space):
    """A space of the user's own sketches of one graph, in place of those that the rules would make."""

    def __init__(self, given: Sequence[Sketch]) -> None:
        if not given or not all(isinstance(sketch, Sketch) and sketch.graph is given[0].graph for sketch in given):
            raise CostModelError("Give a graph, or one or more sketches of the same graph.")
        super().__init__(given[0].graph, given[0].target)
        self.typical = [sketch.copy() for sketch in given]

    @staticmethod
    def odds(options: int) -> Float[np.ndarray, " option"]:
        return np.full(options, 1 / options)

    def answered(self, answer: Answerer, stop: Callable[[Sketch], bool] = lambda _: False) -> Sketch:
        return self.typical[answer("sketch", len(self.typical))]

    def changes(self, sketch: Sketch) -> list[Change]:
        return [Change("sketch", number, True) for number, other in enumerate(self.typical) if other is not sketch]


def sketches(graph: Graph, target: Target | str = "llvm", rules: Sequence[Rule] = (), limit: int = 64) -> list[Sketch]:
    """List the sketches that the rules make of a graph.

    Args:
        graph: What to compute.
        target: What the schedules are compiled for, such as "llvm" or "cuda".
        rules: Your own sketch rules, which are tried before the built-in ones.
        limit: The most sketches to return.

    Returns:
        Distinct sketches, the most usual first.

    >>> from costmodel import workload
    >>> [knob.name for knob in sketches(workload("matmul", n=64, m=64, k=64))[0].knobs][:4]
    ['matmul.i.1', 'matmul.i.2', 'matmul.i.3', 'matmul.j.1']
    """
    return list(itertools.islice(Space(graph, target, rules), limit))
