"""Block programs: Triton's kernels. Their shapes are knobs, so each compiles once, for every shape and GPU."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from costmodel.blocks.kernel_tables import KernelTables
from costmodel.blocks.program import BlockProgram
from costmodel.blocks.tables import BlockTables
from costmodel.features.blocks.limits import limits_of, margins_of, verdicts_of
from costmodel.features.blocks.tiles import Tiles, block_machine
from costmodel.features.core.batching import in_chunks
from costmodel.features.core.compiling import quickly_compiled
from costmodel.features.core.machine import HardwareLike
from costmodel.features.core.nests import Machine, stored
from costmodel.features.sets import Features
from costmodel.hardware.description import Hardware
from costmodel.model.kinds.configurations import relaxed_configs
from costmodel.model.kinds.protocols import Candidates, TabulatedKind
from costmodel.model.provenance import TransferErrors
from costmodel.schedule.program import KindName
from costmodel.support.errors import CostModelError

_CHUNK = 1024
"""Most lists of configurations fit in one call, and no number of them compiles anything new."""


class BlockProgramKind(TabulatedKind[BlockProgram, BlockTables]):
    """The kind of a `BlockProgram`, and of a kernel that was read from its source."""

    name = KindName.BLOCK_PROGRAMS
    features = Features(sets=("triton",))
    recipe = "triton"
    extra_metrics = ("close", "picked5")
    drops_constant_columns = True
    starts_quickly = True
    transfer_errors = TransferErrors(between_machines=6.5, between_kernels=11.0)

    def shipped_model(self, machine_kind: str) -> str:
        return "triton"

    def kernel_of(self, key: str) -> str:
        return key.partition(" ")[0]

    def chunk_size(self, tables: BlockTables, candidates: int) -> int:
        return _CHUNK

    def machine_kind(self, program: BlockProgram) -> str:
        return "gpu"

    def machine(
        self, features: Features, programs: Sequence[BlockProgram], hardware: HardwareLike, fallback: Hardware | None
    ) -> Machine:
        return block_machine(hardware, fallback)

    def stacked(self, tables: Sequence[BlockTables]) -> BlockTables:
        raise CostModelError("Block programs are scored one at a time. Give one, with its shapes among the knobs.")

    def candidates(self, tables: BlockTables | KernelTables, knobs: Array | None, machine: Machine) -> Candidates:
        if isinstance(tables, KernelTables):
            tiles = Tiles.of_kernel(tables)
        else:
            assert knobs is not None
            tiles = Tiles.of(tables, knobs)
        limits = limits_of(tiles, machine)
        place = jnp.arange(len(tiles.mask))[:, None]
        return Candidates(tiles, place, ~(limits[..., 0] > 0).any(1), margins_of(limits))

    def limits_machine(self, hardware: HardwareLike) -> Machine:
        return block_machine(hardware)

    def relaxed(self, function: Callable[[Array], Array], program: BlockProgram, knobs: Array | np.ndarray) -> Array:
        return relaxed_configs(function, program, knobs)


@quickly_compiled
def _rows_and_limits(
    features: Features, machine: Machine, tables: BlockTables, knobs: Float[Array, "knob N"]
) -> tuple[Float[Array, "N S column"], Float[Array, "N limit 3"]]:
    tiles = Tiles.of(tables, knobs)
    columns, _ = features.extract(tiles, machine)
    return stored(columns.T), limits_of(tiles, machine)


def featurize_configs(
    features: Features, machine: Machine, program: BlockProgram, knobs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The features `[candidate, store, column]`, and for each candidate why it cannot run, or else None."""
    features.check_describes(program.kind)
    extract = partial(_rows_and_limits, features, machine)
    rows, limits = map(np.asarray, in_chunks(extract, program.tables(), knobs, _CHUNK))
    return rows, np.array(verdicts_of(limits).reasons, object)
