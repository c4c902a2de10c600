"""A model's score under constraints, arranged so that XLA compiles once for all the sketches of a search."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import msgspec
import numpy as np

from costmodel.features import extract
from costmodel.hardware import Hardware, check_kind
from costmodel.model.model import Model
from costmodel.schedule.sketch import Schedule, Sketch
from costmodel.schedule.tables import Tables, bucket_of, covering, pad, stack
from costmodel.search.constraints import Constraint, Margins
from costmodel.search.descent import STARTS, STEPS, Assessed, Planes, assess, compiled, descend
from costmodel.search.knobs import Knobs, domain_of
from costmodel.search.lattice import Lattice
from costmodel.search.space import Space
from costmodel.training.dataset import Dataset, TaskId
from costmodel.training.loop import fit
from costmodel.training.recipe import Recipe, Training

_FINE_TUNING = Training(
    min_steps=60, epochs=8, max_steps=300, validation=0, checks=1, learning_rate=1e-3, fine_tune_rate=1
)


class Objective:
    """The padded sizes are fixed at the start, from the spaces' typical sketches.

    If it `descends`, plain scoring borrows the descent's program, since a second one would take seconds to compile.
    """

    def __init__(
        self,
        model: Model,
        hardware: Hardware,
        spaces: Sequence[Space],
        constraints: Sequence[Constraint] = (),
        descends: bool = True,
    ) -> None:
        for space in spaces:
            check_kind(hardware, space.target)
        self.model = self._start = model
        self.hardware, self.descends = hardware, descends
        self._rows: dict[Schedule, np.ndarray] = {}
        self.margins = lru_cache(maxsize=256)(lambda sketch: Margins(sketch, hardware, constraints))
        typical = [sketch for space in spaces for sketch in space.typical]
        tight = covering(bucket_of(sketch.tables) for sketch in typical)
        self.bucket = tight._replace(head=tight.head + 8, levels=tight.levels + 2).rounded()
        states, options, groups, levels, _ = np.max(
            [domain_of(sketch).lattice.sizes for sketch in typical], axis=0
        ).tolist()
        self.width = _up(self.bucket.knobs, 16)
        self._sizes = (_up(states + 32, 256), _up(options, 32), _up(groups + 1, 8), max(levels, 3), self.width)
        self._padded = lru_cache(maxsize=256)(self._pad)

    def admits(self, sketch: Sketch) -> bool:
        """Whether a sketch fits the padded sizes. The rare one that does not is not worth another compilation."""
        ours = (*self.bucket, *self._sizes)
        return all(a <= b for a, b in zip((*bucket_of(sketch.tables), *domain_of(sketch).lattice.sizes), ours))

    def score(self, sketch: Sketch, knobs: Knobs) -> np.ndarray:
        """-inf where a limit or a constraint is broken."""
        parts = [self._assess(sketch, knobs[n : n + STARTS]) for n in range(0, len(knobs), STARTS)]
        scores = np.concatenate([np.where(part.valid, part.score, -np.inf) for part in parts])[: len(knobs)]
        return np.where(self.margins(sketch).hold(knobs), scores, -np.inf)

    def descend(self, sketch: Sketch, starts: Knobs, luck: np.ndarray) -> tuple[Knobs, np.ndarray]:
        """Every row that a descent from `starts` visits, with its score. `luck` is `[step, start, knob]`."""
        places, margins, (count, size) = domain_of(sketch).places(starts), self.margins(sketch), starts.shape
        trail, _ = self._descend(sketch, starts, margins.planes(starts, places), np.r_[places[None], luck])
        found, scores, valid = (np.asarray(array)[: len(luck) + 1, :count] for array in trail)
        knobs = found[..., :size].reshape(-1, size).astype(np.int64)
        return knobs, np.where(valid.ravel() & margins.hold(knobs), scores.ravel(), -np.inf)

    def learn(self, groups: Sequence[tuple[Sequence[Schedule], np.ndarray]]) -> None:
        """Replace the model by the starting one, fine-tuned on each task's schedules and times."""
        matrices = [self._features(schedule) for schedules, _ in groups for schedule in schedules]
        tasks = [TaskId(str(n), "", "") for n, (schedules, _) in enumerate(groups) for _ in schedules]
        data = Dataset.of(self.model.features, matrices, np.concatenate([times for _, times in groups]).tolist(), tasks)
        settings = msgspec.structs.replace(_FINE_TUNING, tasks=1 if len(groups) == 1 else 4)
        self.model = replace(fit(data, Recipe(training=settings), init=self._start), hardware=self.hardware)

    def explain(self, sketch: Sketch, knobs: Knobs) -> str:
        """Which limit rules these rows out."""
        domain = domain_of(sketch)
        return self.margins(sketch).explain(knobs) if domain.fits(knobs).any() else domain.usage.explain(knobs)

    def _arguments(self, sketch: Sketch) -> tuple[Any, ...]:
        return self.model.design, self.model.weights, self.model.machine(sketch, self.hardware), *self._padded(sketch)

    def _assess(self, sketch: Sketch, knobs: Knobs) -> Assessed:
        if not self.descends:
            return compiled(assess)(*self._arguments(sketch)[:-1], _filled(knobs, (STARTS, self.width), 1))[0]
        trail, columns = self._descend(sketch, knobs, (np.zeros((0, 0)), np.zeros((0, 0, 0))), np.zeros((1, 0, 0)))
        return Assessed(np.asarray(trail.score)[0], np.asarray(trail.valid)[0], columns)  # type: ignore[arg-type]

    def _descend(self, sketch: Sketch, starts: Knobs, planes: tuple[np.ndarray, np.ndarray], luck: np.ndarray) -> Any:
        shape = (STARTS, _up(len(self.margins(sketch).names), 16), self.width)
        return compiled(descend)(
            *self._arguments(sketch),
            Planes(_filled(planes[0], shape[:2]), _filled(planes[1], shape)),
            _filled(starts, shape[::2], 1),
            _filled(luck, (STEPS, *shape[::2])),
            np.int32(len(luck)),
        )

    def _features(self, schedule: Schedule) -> np.ndarray:
        """A schedule's `[store, column]`."""
        if schedule not in self._rows:
            sketch, stores = schedule.sketch, schedule.sketch.tables.extent.shape[1]
            if self.admits(sketch):
                rows = np.asarray(self._assess(sketch, np.array([schedule.knobs])).columns).T
            else:
                machine, tables = self.model.machine(sketch, self.hardware), schedule.tables
                stacked = stack([tables], bucket_of(tables).roomy())
                rows = np.asarray(extract.rows_of_schedules(self.model.features, machine, stacked)[0])
            self._rows[schedule] = rows[0, :stores].copy()
        return self._rows[schedule]

    def _pad(self, sketch: Sketch) -> tuple[Tables, Lattice]:
        lattice = domain_of(sketch).lattice.padded(self._sizes)
        narrow = Lattice(*(array.astype(np.float32 if array.dtype.kind == "f" else np.int32) for array in lattice))
        return jax.device_put((pad(sketch.tables, self.bucket), narrow))


def _filled(array: np.ndarray, shape: tuple[int, ...], fill: float = 0) -> np.ndarray:
    filled = np.full(shape, fill, np.float32)
    filled[tuple(map(slice, array.shape))] = array
    return filled


def _up(size: int, step: int) -> int:
    return max(-(-size // step), 1) * step
