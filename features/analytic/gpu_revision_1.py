"""The counts of a GPU's work in which revision 1 of the set `analytic` differs from `gpu`.

Models of release 0.2.0 and earlier were fitted to these, and would lose up to 0.02 pairwise on today's. They take every
access to be aligned, and scale nothing by the rate of its unit.
"""

import jax.numpy as jnp
from jaxtyping import Array

from costmodel.features.analytic import gpu, warps
from costmodel.features.analytic.body import Body, StoreAnalysis, Unrolling, from_log
from costmodel.features.core.nests import Machine, PerBuffer, PerStore

UNROLLING = Unrolling(statements=16, scalarised_loops=False)


def describe(body: Body, machine: Machine) -> StoreAnalysis:
    """As `gpu.describe`, with the counts of revision 1."""
    occupancy = gpu.occupancy_of(body, machine)
    instructions = gpu.instructions_of(body, machine, occupancy)
    request = warps.warp_request(body, machine, occupancy.threads)
    sectors = jnp.where(warps.is_simulated(body), request.sectors, _aligned_sectors(body, machine, occupancy.threads))
    request = request._replace(sectors=sectors)
    quantities, work = gpu.analysis_of(body, machine, occupancy, instructions, request)
    return StoreAnalysis(quantities, work | _unscaled_work(body, machine, occupancy, instructions, request))


def _aligned_sectors(body: Body, machine: Machine, threads: PerStore) -> PerBuffer:
    tables = body.nests.tables
    log_elements = jnp.log2(tables.lanes) + body.log_reached(body.vector)
    sectors = body.footprint_of(jnp.unstack(tables.warp), log_elements).lines
    return sectors * warps.warp_halves(body, machine, threads, sectors)


def _unscaled_work(
    body: Body, machine: Machine, occupancy: gpu.Occupancy, instructions: gpu.Instructions, request: warps.WarpRequest
) -> dict[str, Array]:
    executions = instructions.executions
    to_shared = instructions.requests * body.in_scope("shared")
    to_global = instructions.requests * body.in_scope("global")
    shared_loads = to_shared * body.read
    sectors = to_global * request.sectors
    cycles = executions * gpu.arithmetic_of(body) * gpu.cycles_per_instruction(machine)
    independent = occupancy.active_warps * jnp.sqrt(body.distinct[:, 0] + 1e-3)
    has_global_buffer = jnp.float32((body.scope["global"] & body.real).any(1))
    return {
        "dependency": (cycles + shared_loads.sum(1)) / independent,
        "shared_load": (shared_loads / jnp.sqrt(jnp.minimum(instructions.run, 4.0))).sum(1),
        "shared_store": to_shared[:, 0],
        "bank_conflict": (to_shared * (request.conflicts - 1)).sum(1),
        "global_request": to_global.sum(1),
        "l2_read": (sectors * body.read).sum(1),
        "l2_write": sectors[:, 0],
        "branch": executions * from_log(-body.log_lanes) * body.branches,
        "index": executions * body.nests.count("int_div") * has_global_buffer,
        "loop": body.rolled_trips(instructions.share),
        "block": occupancy.queued * jnp.float32(body.nests.at_root),
    }
