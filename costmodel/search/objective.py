"""A model's score under constraints, arranged so that XLA compiles once for all the sketches of a search."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from costmodel.datasets.dataset import Dataset, TaskId
from costmodel.features import extract
from costmodel.features.core.compiling import jitted
from costmodel.hardware.description import Hardware, check_kind
from costmodel.lowering.tabulation.tables import Bucket, covering
from costmodel.lowering.tabulation.tabulate import SketchTables, tables_of
from costmodel.model.model import Model, Scored
from costmodel.schedule.lattice import Lattice
from costmodel.schedule.sketch import Schedule, Sketch
from costmodel.search.constraints import Constraint, Margins
from costmodel.search.moves import crossovers, mutations
from costmodel.search.sketching.knobs import Knobs, domain_of
from costmodel.search.sketching.space import Space
from costmodel.search.steps import MOVES, ROWS, SLOTS, STEPS, Block, Draws, Trail, advance, exact_gradient, slots
from costmodel.training.loop import trained
from costmodel.training.recipe import Recipe, Training

_BRIEF = {False: 40_000, True: 150_000}
"""Up to so many evaluations, optimising the program without the gradient, or with it, takes longer than it saves."""
_DECAY = 0.8
_FINE_TUNING = Training(
    tasks=4, min_steps=60, epochs=8, max_steps=300, validation=0, checks=1, learning_rate=1e-3, fine_tune_rate=1
)


class Start(NamedTuple):
    """Up to a block of one sketch's knobs, and how many `steps` to score, their own included.

    With a `rate` they descend. Without, they evolve, and rows of one `owner` follow the best among them.
    """

    sketch: Sketch
    knobs: Knobs
    steps: int = 1
    rate: float | None = None
    owner: np.ndarray | None = None


class Objective:
    """Scores and steps blocks for a search. `evaluations` is about how many this process will make.

    The padded sizes are fixed at their first use, from the spaces' typical sketches.
    """

    def __init__(
        self,
        model: Model,
        hardware: Hardware,
        spaces: Sequence[Space],
        constraints: Sequence[Constraint],
        evaluations: int,
    ) -> None:
        for space in spaces:
            check_kind(hardware, space.target)
        self.model = self._start = model
        self.hardware, self._levels = hardware, {kind: int(evaluations > most) for kind, most in _BRIEF.items()}
        self._rows: dict[Schedule, np.ndarray] = {}
        self._compiled: set[bool] = set()
        self.margins = lru_cache(maxsize=256)(lambda sketch: Margins(sketch, hardware, constraints))
        self.unconstrained = not constraints and hardware.kind != "npu" and not model.features.of_sketch
        self._spaces, self._padded = spaces, lru_cache(maxsize=256)(self._pad)

    @cached_property
    def _typical(self) -> list[Sketch]:
        return [sketch for space in self._spaces for sketch in space.typical]

    @cached_property
    def bucket(self) -> Bucket:
        tight = covering(tables_of(sketch).bucket for sketch in self._typical)
        return tight._replace(head=tight.head + 8, levels=tight.levels + 2).rounded()

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        """The sizes of the padded lattices."""
        states, options, groups, levels, knobs = map(max, zip(*(domain_of(s).lattice.sizes for s in self._typical)))
        return _up(states + 32, 256), _up(options, 32), _up(groups + 1, 8), max(levels, 3), _up(knobs, 16)

    @property
    def width(self) -> int:
        return self._sizes[-1]

    def admits(self, sketch: Sketch) -> bool:
        """Whether a sketch fits the padded sizes. The rare one that does not is not worth another compilation."""
        ours = (*self.bucket, *self._sizes)
        return all(a <= b for a, b in zip((*tables_of(sketch).bucket, *domain_of(sketch).lattice.sizes), ours))

    def has_compiled(self, start: Start) -> bool:
        return bool(start.rate) in self._compiled

    def advance(self, start: Start, known: Knobs, rng: np.random.Generator) -> Trail:
        """Every row that a block's steps score. They avoid the `known` ones."""
        trail = self._advance(start, known, rng)[0]
        knobs, score, valid = (np.concatenate(array[:, : len(start.knobs)]) for array in trail)
        self.model.checked(score)
        return Trail(knobs[:, : start.knobs.shape[1]].astype(np.int64), score, valid & np.isfinite(score))

    def learn(self, groups: Sequence[tuple[Sequence[Schedule], np.ndarray]]) -> None:
        """Replace the model by the starting one, fine-tuned on each task's schedules and times."""
        every = [schedule for schedules, _ in groups for schedule in schedules]
        self._featurise(dict.fromkeys(schedule for schedule in every if schedule not in self._rows))
        matrices = [self._rows[schedule] for schedule in every]
        sketches = [(n, schedule.sketch) for n, (schedules, _) in enumerate(groups) for schedule in schedules]
        tasks = [TaskId(sketch.graph.key, sketch.target.kind, str(n)) for n, sketch in sketches]
        data = Dataset.of(self.model.features, matrices, np.concatenate([times for _, times in groups]).tolist(), tasks)
        self.model = trained(data, Recipe(training=_FINE_TUNING), init=self._start)
        self.model.hardware = self.hardware

    def allows(self, schedule: Schedule) -> bool:
        """Whether the constraints hold."""
        return self.unconstrained or bool(self.margins(schedule.sketch).hold(np.array([schedule.knobs], np.int64))[0])

    def explain(self, sketch: Sketch, knobs: Knobs) -> str:
        """Which limit rules these rows out."""
        domain = domain_of(sketch)
        return self.margins(sketch).explain(knobs) if domain.fits(knobs).any() else domain.usage.explain(knobs)

    def _advance(self, start: Start, known: Knobs, rng: np.random.Generator) -> tuple[Trail, Scored]:
        """Constraints are compiled apart from the model, so with any, each step is a call of its own."""
        sketch, draws, margins = start.sketch, self._draws(start, rng), self.margins(start.sketch)
        seen, shape = np.zeros(SLOTS, bool), (ROWS, self.width)
        seen[slots(known, draws.salt)] = True
        places, lowest = _filled(domain_of(sketch).places(start.knobs), shape), np.full(ROWS, -np.inf, np.float32)
        block = Block._make([_filled(start.knobs, shape, 1), places, places, lowest, np.zeros_like(places), seen])

        model, level, trails = self.model, self._levels[bool(start.rate)], []
        program = partial(jitted(advance, level, (0, 1)), model.design, exact_gradient if start.rate else None)
        arrays = (model.weights, model.machine(sketch, self.hardware), *self._padded(sketch))
        for first, last in itertools.pairwise(range(start.steps + 1) if margins.names else (0, start.steps)):
            steps = np.array([first, last], np.int32)
            block, trail, scored = program(*arrays, block, draws, margins.penalty(block.knobs), steps)
            trails.append([np.asarray(array)[first:last] for array in trail])
        self._compiled.add(bool(start.rate))
        return Trail(*map(np.concatenate, zip(*trails))), scored

    def _draws(self, start: Start, rng: np.random.Generator) -> Any:
        domain, count = domain_of(start.sketch), (start.steps - 1) * ROWS
        moves = _filled(mutations(domain, count * MOVES, rng), (STEPS * ROWS * MOVES, self.width))
        crossed = _filled(crossovers(domain, count, rng), (STEPS * ROWS, self.width)) > 0
        return Draws._make(
            [
                moves.reshape(STEPS, ROWS, MOVES, -1),
                np.float32((start.rate or 0) * _DECAY ** np.arange(STEPS)),
                np.int32(np.arange(ROWS) if start.owner is None else start.owner),
                rng.integers(ROWS, size=(STEPS, ROWS), dtype=np.int32),
                crossed.reshape(STEPS, ROWS, -1),
                rng.integers(2**31, size=self.width, dtype=np.int32),
            ]
        )

    def _featurise(self, schedules: Iterable[Schedule]) -> None:
        """Keep each schedule's `[store, column]`."""
        for schedule in schedules:
            if self.admits(schedule.sketch):
                start = Start(schedule.sketch, np.array([schedule.knobs], np.int64))
                rows, mask = map(np.asarray, self._advance(start, start.knobs, np.random.default_rng(0))[1][-2:])
            else:
                rows, mask, _ = extract.of_schedules(self.model.features, [schedule], self.hardware)
            self._rows[schedule] = rows[0, mask[0]]

    def _pad(self, sketch: Sketch) -> tuple[SketchTables, Lattice]:
        lattice = domain_of(sketch).lattice.padded(self._sizes).narrowed()
        return jax.device_put((tables_of(sketch).padded(self.bucket), lattice))


def _filled(array: np.ndarray, shape: tuple[int, ...], fill: float = 0) -> np.ndarray:
    filled = np.full(shape, fill, np.float32)
    filled[tuple(map(slice, array.shape))] = array
    return filled


def _up(size: int, step: int) -> int:
    return max(-(-size // step), 1) * step
