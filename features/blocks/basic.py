"""The `triton_basic` set: what one would give XGBoost. It has the shape, the configuration, the GPU, and 18 columns
derived from those. Every column is `log2(1 + x)`, and the first store's row holds them all."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from costmodel.features.blocks.columns import stacked
from costmodel.features.blocks.compiled import Compiled
from costmodel.features.blocks.tiles import Tiles, over_accesses
from costmodel.features.core.nests import Machine

_GPU = (
    "cores", "tensor_flops_per_cycle", "memory_gb_per_s", "shared_bytes_per_block", "l2_bytes", "vector_bytes",
    "async_copies",
)  # fmt: skip
_GIVEN = ("m", "n", "k", "tile.m", "tile.n", "tile.k", "group", "warps", "stages")
_DERIVED = (
    "programs", "steps", "per_core", "waves", "wave_use", "tile_use", "aligned0", "aligned1", "rows_aligned",
    "shared_bytes", "shared_share", "resident", "intensity", "accumulators", "loaded", "aspect", "compute", "traffic",
)  # fmt: skip
NAMES = (*_GPU, *_GIVEN, *_DERIVED)


def extract(tiles: Tiles, machine: Machine) -> Float[Array, "column S N"]:
    launch, store, access = tiles
    compiled, points = Compiled.of(tiles, machine), store.m * store.n * store.k
    per_core, read = launch.programs / machine["cores"], over_accesses(access.rows * access.inner)
    resident = jnp.minimum(
        machine["l1_bytes"] / jnp.maximum(compiled.shared_bytes, 1), machine["threads_per_core"] / compiled.threads
    )
    given = (launch.rows * store.m, access.row_length[1:2], access.row_length[:1], store.m, store.n, store.k)
    derived = (
        launch.programs,
        launch.steps,
        per_core,
        per_core / jnp.maximum(jnp.floor(resident), 1),
        per_core / jnp.ceil(per_core),
        store.points / (points * launch.steps * launch.programs),
        access.aligned[:1],
        access.aligned[1:2],
        access.rows_aligned[:1],
        compiled.shared_bytes,
        compiled.shared_bytes / machine["shared_bytes_per_block"],
        resident,
        points / jnp.maximum(read, 1),
        store.m * store.n / compiled.threads,
        read / compiled.threads,
        store.m / store.n,
        jnp.ceil(per_core) * launch.steps * points / store.points * machine["cores"],
        launch.programs * launch.steps * read / store.points * 1024,
    )
    values = (*(machine[name] for name in _GPU), *given, launch.group, launch.warps, launch.stages, *derived)
    columns = stacked(tiles, NAMES, dict(zip(NAMES, values, strict=True)))
    return columns.at[:, 1:].set(0)
