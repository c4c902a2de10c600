"""Loop nests: Ansor's schedules, for CPUs and GPUs."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array

from costmodel.features.analytic.columns import MODELLED
from costmodel.features.core import batching
from costmodel.features.core.machine import HardwareLike, hardware_of, machine_of
from costmodel.features.core.nests import Machine, Nests
from costmodel.features.sets import Features
from costmodel.hardware.description import Hardware
from costmodel.lowering.tabulation.tables import covering
from costmodel.lowering.tabulation.tabulate import SketchTables
from costmodel.model.kinds.protocols import Candidates, TabulatedKind
from costmodel.model.provenance import TransferErrors
from costmodel.model.relaxation import relaxed
from costmodel.schedule.knobs import groups_of
from costmodel.schedule.program import KindName
from costmodel.schedule.sketch import Sketch
from costmodel.support.errors import CostModelError


class LoopNestKind(TabulatedKind[Sketch, SketchTables]):
    """The kind of a `Sketch`."""

    name = KindName.LOOP_NESTS
    features = Features(sets=("analytic",), columns=MODELLED)
    recipe = "default"
    extra_metrics = ()
    drops_constant_columns = False
    starts_quickly = False
    transfer_errors = TransferErrors(between_machines=4.5)

    def shipped_model(self, machine_kind: str) -> str:
        return "gpu" if machine_kind == "gpu" else "x86"

    def chunk_size(self, tables: SketchTables, candidates: int) -> int:
        return batching.chunk_size(candidates, tables.bucket.stores)

    def machine_kind(self, program: Sketch) -> str:
        return "gpu" if program.target.gpu else "cpu"

    def machine(
        self, features: Features, programs: Sequence[Sketch], hardware: HardwareLike, fallback: Hardware | None
    ) -> Machine:
        """The machine's numbers. For a single sketch, also the functions of the sets that are computed from it."""
        first = programs[0]
        description = hardware_of(hardware, first.target, fallback)
        for target in {sketch.target for sketch in programs} - {first.target}:
            if hardware_of(hardware, target, fallback) != description:
                raise CostModelError("These sketches are for different machines. Score each machine's in its own call.")
        machine = machine_of(hardware, first.target, fallback)
        if len(programs) > 1:
            return machine
        functions = {name: make(first.structure, description) for name, make in features.of_sketch.items()}
        return {**machine, **functions}

    def stacked(self, tables: Sequence[SketchTables]) -> SketchTables:
        bucket = covering(each.bucket for each in tables).rounded()
        return jax.tree.map(lambda *arrays: np.stack(arrays), *(each.padded(bucket) for each in tables))

    def candidates(self, tables: SketchTables, knobs: Array | None, machine: Machine) -> Candidates:
        nests = Nests.of(tables, knobs)
        return Candidates(nests, nests.tables.place, nests.valid, nests.margins)

    def limits_machine(self, hardware: HardwareLike) -> Machine:
        if hardware is not None:
            raise CostModelError("A loop nest's limits are those of its sketch's target. Leave `hardware` out.")
        return {}

    def relaxed(self, function: Callable[[Array], Array], program: Sketch, knobs: Array | np.ndarray) -> Array:
        return relaxed(function, groups_of(program), knobs)
