"""A model's score under constraints, arranged so that XLA compiles once for all the sketches of a search."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from costmodel.datasets.dataset import Dataset, TaskId
from costmodel.features import extract
from costmodel.features.core.compiling import jitted
from costmodel.hardware.description import Hardware, check_kind
from costmodel.lowering.tabulation.tables import Bucket, covering
from costmodel.lowering.tabulation.tabulate import SketchTables, tables_of
from costmodel.model.model import Model, Scored, evaluate
from costmodel.schedule.lattice import Lattice
from costmodel.schedule.sketch import Schedule, Sketch
from costmodel.search.constraints import Constraint, Margins
from costmodel.search.descent import MOVES, REMEMBERED, STARTS, STEPS, Descent, Steps, Tangents, descend, fingerprint
from costmodel.search.sketching.knobs import Knobs, domain_of
from costmodel.search.sketching.space import Space
from costmodel.training.loop import trained
from costmodel.training.recipe import Recipe, Training

_BRIEF = 1024
_FINE_TUNING = Training(
    tasks=4, min_steps=60, epochs=8, max_steps=300, validation=0, checks=1, learning_rate=1e-3, fine_tune_rate=1
)


class Objective:
    """Scores candidates for a search.

    The padded sizes are fixed at their first use, from the spaces' typical sketches.

    If it `descends`, plain scoring borrows the descent's program, since a second one would take seconds to compile.
    `evaluations` is about how many will be made.
    """

    def __init__(
        self,
        model: Model,
        hardware: Hardware,
        spaces: Sequence[Space],
        constraints: Sequence[Constraint] = (),
        descends: bool = True,
        evaluations: float = math.inf,
    ) -> None:
        for space in spaces:
            check_kind(hardware, space.target)
        self.model = self._start = model
        self.hardware, self.descends = hardware, descends
        self._level = int(evaluations >= _BRIEF)
        self._rows: dict[Schedule, np.ndarray] = {}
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

    def score(self, sketch: Sketch, knobs: Knobs) -> np.ndarray:
        """Score rows of knobs; -inf where a limit or a constraint is broken."""
        parts = [self._assess(sketch, knobs[n : n + STARTS]) for n in range(0, len(knobs), STARTS)]
        scores = np.concatenate([np.where(part.valid, part.score, -np.inf) for part in parts])[: len(knobs)]
        return self.model.checked(np.where(self.margins(sketch).hold(knobs), scores, -np.inf))

    def descend(self, sketch: Sketch, starts: Knobs, steps: Steps, known: Knobs) -> tuple[Knobs, np.ndarray]:
        """The starts and each row that a descent visits, with their scores. `known` rows are avoided."""
        places, margins, plan = domain_of(sketch).places(starts), self.margins(sketch), self._plan(starts)
        padded = (
            np.roll(_filled(ours, blank.shape), 1, 0).astype(blank.dtype) for ours, blank in zip(steps[:3], plan.steps)
        )
        plan = plan._replace(
            places=_filled(places, (STARTS, self.width)),
            length=np.int32(1 + len(steps.ranks)),
            steps=Steps._make([*padded, np.float32(steps.damping)]),
            visited=np.resize(fingerprint(np.r_[starts, known]), REMEMBERED),
        )
        trail, _ = self._run(sketch, margins.tangents(starts[0], places[0]), plan)
        real = np.r_[: len(starts), STARTS : STARTS * plan.length]
        found, scores, valid = (np.concatenate(np.asarray(array))[real] for array in trail)
        knobs = found[:, : starts.shape[1]].astype(np.int64)
        return knobs, self.model.checked(np.where(valid & margins.hold(knobs), scores, -np.inf))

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

    def _arguments(self, sketch: Sketch) -> tuple[Any, ...]:
        return self.model.design, self.model.weights, self.model.machine(sketch, self.hardware), *self._padded(sketch)

    def _assess(self, sketch: Sketch, knobs: Knobs) -> Scored:
        if self.descends:
            return self._run(sketch, (np.zeros(0), np.zeros((0, 0))), self._plan(knobs))[1]
        return jitted(evaluate, self._level, (0,))(
            *self._arguments(sketch)[:-1], _filled(knobs, (STARTS, self.width), 1).T
        )

    def _plan(self, knobs: Knobs) -> Any:
        """Score these rows, and take no step."""
        rows, ranks = _filled(knobs, (STARTS, self.width), 1), np.zeros((STEPS, STARTS), np.int32)
        moves = np.zeros((STEPS, STARTS, MOVES, self.width), np.float32)
        steps = Steps(ranks, moves, moves[..., 0], np.float32(0))
        return Descent._make([rows, rows, np.int32(len(knobs)), np.int32(1), steps, np.zeros(REMEMBERED, np.int32)])

    def _run(self, sketch: Sketch, tangents: tuple[np.ndarray, np.ndarray], plan: Descent) -> Any:
        shape = (_up(len(self.margins(sketch).names), 16), self.width)
        padded = Tangents._make([_filled(tangents[0], shape[:1]), _filled(tangents[1], shape)])
        return jitted(descend, self._level, (0,))(*self._arguments(sketch), padded, plan)

    def _featurise(self, schedules: Iterable[Schedule]) -> None:
        """Keep each schedule's `[store, column]`."""
        for schedule in schedules:
            if self.admits(schedule.sketch):
                rows, mask = map(np.asarray, self._assess(schedule.sketch, np.array([schedule.knobs], np.int64))[-2:])
            else:
                rows, mask, _ = extract.of_schedules(self.model.features, [schedule], self.hardware)
            self._rows[schedule] = rows[0, mask[0]]

    def _pad(self, sketch: Sketch) -> tuple[SketchTables, Lattice]:
        lattice = domain_of(sketch).lattice.padded(self._sizes)
        narrow = Lattice(*(array.astype(np.float32 if array.dtype.kind == "f" else np.int32) for array in lattice))
        return jax.device_put((tables_of(sketch).padded(self.bucket), narrow))


def _filled(array: np.ndarray, shape: tuple[int, ...], fill: float = 0) -> np.ndarray:
    filled = np.full(shape, fill, np.float32)
    filled[tuple(map(slice, array.shape))] = array
    return filled


def _up(size: int, step: int) -> int:
    return max(-(-size // step), 1) * step
