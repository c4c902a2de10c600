"""The columns of the `analytic` set that describe a store's loops and operations alike on CPUs and GPUs."""

import jax.numpy as jnp
from jaxtyping import Array

from costmodel.features.analytic.body import Body, from_log

_LONGEST_STRIDE = 4096.0
"""Longer strides are not told apart."""
_INNERMOST_LOOPS = 3
_ROLLED_LOOPS = 2
_LOOPS = (*(f"inner{n}" for n in range(_INNERMOST_LOOPS)), *(f"rolled{n}" for n in range(_ROLLED_LOOPS)))
_TRAITS = ("extent", "reduces", "writes", "reads", "write_stride", "read_stride")
LOOP_NAMES = tuple(f"{loop}.{trait}" for loop in _LOOPS for trait in _TRAITS)
"""The columns for the three innermost serial loops and the two innermost rolled ones."""


def describe(body: Body) -> dict[str, Array]:
    """Each store's quantities, by column name."""
    return {**_operations(body), **_placement(body), **_unrolled_body(body), **_innermost_loops(body)}


def _operations(body: Body) -> dict[str, Array]:
    """What one execution of a store computes."""
    count = body.nests.count
    flops = count("float_add", "float_mul", "float_div", "float_cmp", "float_minmax", "float_call")
    has_no_float_reducer = count("float_add", "float_minmax", "float_cmp") == 0
    return {
        "flops": body.iterations * flops,
        "multiply_adds": body.multiply_adds,
        "element_bytes": body.nests.element.max(1),
        "reduction": body.accumulates,
        "integer": body.accumulates * jnp.float32(has_no_float_reducer),
        "guards": count("guard_cmp", "reduce_guard_cmp"),
        "branches": count("float_branch", "int_branch") * count("int_cmp"),
        "loads": body.loads.sum(1),
        "index_adds": count("int_add", "guard_add"),
        "index_multiplies": count("int_mul", "guard_mul"),
        "index_divisions": count("int_div", "target_div", "guard_div"),
        "comparisons": count("int_cmp", "float_cmp", "float_minmax"),
        "calls": count("float_call", "float_div"),
    }


def _placement(body: Body) -> dict[str, Array]:
    """Where a store is computed, and how often."""
    nests = body.nests
    tables = nests.tables
    tensor_elements = jnp.maximum(tables.shape[:, :, 0], 1.0).prod(0)
    held_elements = nests.allocated[:, 0]
    return {
        "iterations": body.iterations,
        "outer_iterations": body.outer_iterations,
        "recomputation": body.outer_iterations * held_elements / tensor_elements,
        "allocated_bytes": held_elements * nests.element[:, 0] * jnp.float32(tables.temporary),
        "temporary": tables.temporary,
        "root": nests.at_root,
        "packed": (tables.packed > 0).sum(1),
        "reduced": body.product(body.reduces),
        "inner_reduced": body.product(body.nth_innermost(body.reduces, 0)),
        "parallel_depth": (jnp.float32(body.spread) * body.exists * body.loops_inside).max(0),
    }


def _unrolled_body(body: Body) -> dict[str, Array]:
    """What the vector lanes and the unrolled loops cover, and for how long that stays in registers."""
    distinct = from_log(body.log_distinct)
    hoisted = from_log(body.log_hoisted)
    return {
        "scalarised": body.nests.tables.scalarised,
        "vector_depth": (body.vector * body.exists * body.loops_inside).sum(0),
        "unrolled": from_log(body.log_unrolled),
        "unrolled_reduction": body.product(body.unrolled * jnp.float32(body.reduces)),
        "written_in_body": distinct[:, 0],
        "read_in_body": (distinct * body.read).sum(1),
        "written_hoisted": hoisted[:, 0],
        "read_hoisted": (hoisted * body.read).max(1),
    }


def _innermost_loops(body: Body) -> dict[str, Array]:
    strides = jnp.minimum(body.strides, _LONGEST_STRIDE) * body.uses
    of_every_loop = {
        "extent": body.extent - 1,
        "reduces": jnp.broadcast_to(jnp.float32(body.reduces), body.extent.shape),
        "writes": body.uses[:, :, 0],
        "reads": (body.uses * body.read[None]).sum(2),
        "write_stride": strides[:, :, 0],
        "read_stride": (strides * body.read[None]).max(2),
    }
    loops = [
        *(body.nth_innermost(body.serial, n) for n in range(_INNERMOST_LOOPS)),
        *(body.nth_innermost(body.rolled, n) for n in range(_ROLLED_LOOPS)),
    ]
    values = [(loop * of_every_loop[trait]).sum(0) for loop in loops for trait in _TRAITS]
    return dict(zip(LOOP_NAMES, values, strict=True))
