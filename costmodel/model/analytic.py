"""The analytic model: a store's time is its work of each kind, times what one unit of that work costs in cycles."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from costmodel.errors import CostModelError
from costmodel.features.analytic.columns import PER, WORK

CAUSES = ("compute", "l1", "l2", "l3", "memory", "overhead")
"""On a GPU, `l1` is shared memory and there is no `l3`."""

CYCLES = {
    "cpu.vector_arithmetic": (0.5, "compute"),
    "cpu.automatic_arithmetic": (1.0, "compute"),
    "cpu.unrolled_arithmetic": (0.25, "compute"),
    "cpu.scalar_arithmetic": (0.5, "compute"),
    "cpu.dependency": (4.0, "compute"),
    "cpu.division": (5.0, "compute"),
    "cpu.math_call": (10.0, "compute"),
    "cpu.load": (0.5, "l1"),
    "cpu.gather": (1.0, "l1"),
    "cpu.store": (1.0, "l1"),
    "cpu.scatter": (1.0, "l1"),
    "cpu.spill": (0.5, "l1"),
    "cpu.branch": (1.0, "overhead"),
    "cpu.index": (0.5, "overhead"),
    "cpu.loop": (1.0, "overhead"),
    "cpu.false_sharing": (10.0, "l2"),
    "cpu.l2": (2.0, "l2"),
    "cpu.l3": (4.0, "l3"),
    "cpu.memory": (1.0, "memory"),
    "cpu.launch": (5000.0, "overhead"),
    "cpu.allocation": (50.0, "overhead"),
    "cpu.packing": (20.0, "overhead"),
    "gpu.arithmetic": (1.0, "compute"),
    "gpu.math_call": (4.0, "compute"),
    "gpu.dependency": (4.0, "compute"),
    "gpu.shared_load": (1.0, "l1"),
    "gpu.shared_store": (1.0, "l1"),
    "gpu.bank_conflict": (1.0, "l1"),
    "gpu.global_request": (1.0, "l2"),
    "gpu.l2_read": (0.5, "l2"),
    "gpu.l2_write": (1.0, "l2"),
    "gpu.memory": (1.0, "memory"),
    "gpu.memory_latency": (200.0, "memory"),
    "gpu.spill": (4.0, "l1"),
    "gpu.indexed_local": (0.2, "l1"),
    "gpu.branch": (1.0, "overhead"),
    "gpu.index": (0.2, "overhead"),
    "gpu.loop": (0.5, "overhead"),
    "gpu.barrier": (20.0, "overhead"),
    "gpu.fetch_latency": (50.0, "memory"),
    "gpu.block": (10.0, "overhead"),
    "gpu.launch": (5000.0, "overhead"),
}
"""Each constant's textbook value, before any fitting, and the cause that it counts towards."""

assert list(CYCLES) == [f"{kind}.{name}" for kind, names in WORK.items() for name in names]

_PACE = 4.0
"""Constants are stored as `log(fitted / textbook) / _PACE`, so that one learning rate suits them and the network."""


class AnalyticModel(nnx.Module):
    def __init__(self, columns: list[str]) -> None:
        if "analytic.clock_ghz" not in columns:
            raise CostModelError(
                'The analytic model reads the `analytic` feature set. Add "analytic" to the recipe\'s sets.'
            )
        self.clock, self.first = columns.index("analytic.clock_ghz"), columns.index(f"analytic.{next(iter(CYCLES))}")
        self.trips = columns.index("analytic.turns")
        self.adjustment = nnx.Param(jnp.zeros(len(CYCLES)))

    @property
    def cycles(self) -> Float[Array, " constant"]:
        return jnp.exp(_PACE * self.adjustment[...]) * np.array([cycles for cycles, _ in CYCLES.values()], np.float32)

    def seconds(self, row: Float[Array, " column"]) -> Float[Array, " constant"]:
        """One store's time for each kind of work."""
        columns = np.r_[self.trips, self.clock, self.first : self.first + len(CYCLES)]
        trips, clock, counts = jnp.split(jnp.expm1(row[columns] * math.log(2)), [1, 2])
        return counts * (trips / PER**2) * self.cycles / (1e9 * jnp.maximum(clock, 1e-3))
