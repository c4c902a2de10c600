"""Running a sketch's register program on a batch of knobs.

Every register is kept twice: as a float32, which carries the gradient, and as an integer modulo 2^32, which keeps
quotients and remainders exact past 2^24.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from costmodel.schedule import scalar
from costmodel.schedule.tables import FIRST_KNOB, LANES, Tables

_INT_RANGE = 2.0**31 - 256


def run(tables: Tables, knobs: Float[Array, "knob batch"]) -> Float[Array, "register batch"]:
    """Every register's value. Rows of `knobs` past the sketch's own are ignored."""
    head, levels, batch = len(tables.constants), len(tables.program), knobs.shape[1]
    given = knobs[: head - FIRST_KNOB]
    given = jnp.pad(given, ((FIRST_KNOB, head - FIRST_KNOB - len(given)), (0, 0)))
    slot = jnp.arange(head)[:, None] - FIRST_KNOB
    is_knob = (slot >= 0) & (slot < tables.sizes[0])
    values = jnp.where(is_knob, given, tables.constants[:, None])
    if not levels:
        return values
    integers = jnp.where(is_knob, _nearest(given), tables.wrapped[:, None])

    def level(state: tuple[Array, Array], at: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        code, start = at
        operands = [[file.at[code[:, n]].get(mode="promise_in_bounds") for n in (1, 2, 3)] for file in state]
        results = _execute(code[:, :1], *operands)
        real, whole = (jax.lax.dynamic_update_slice_in_dim(file, new, start, 0) for file, new in zip(state, results))
        return (real, whole), None

    files = [jnp.concatenate([file, jnp.zeros((levels * LANES, batch), file.dtype)]) for file in (values, integers)]
    starts = tables.sizes[1] + LANES * jnp.arange(levels, dtype=jnp.int32)
    return jax.lax.scan(level, (files[0], files[1]), (tables.program, starts))[0][0]


def _nearest(x: Array) -> Array:
    return jnp.floor(jnp.clip(x, -_INT_RANGE, _INT_RANGE) + 0.5 * (jnp.abs(x) < 2.0**23)).astype(jnp.int32)


def _pick(op: Array, results: dict[int, Array | float], default: Array) -> Array:
    for code, result in results.items():
        default = jnp.where(op == code, result, default)
    return default


@jax.custom_jvp
def _execute(op: Int[Array, "lane 1"], real: list[Array], whole: list[Array]) -> tuple[Array, Array]:
    (a, b, c), (i, j, k) = real, whole
    divisor = jnp.maximum(b, 1.0)
    ratio, unit = a / divisor, jnp.maximum(j, 1)
    # A float quotient, corrected by the exact remainder: unlike integer division, this vectorises.
    quotient = _nearest(ratio)
    quotient += _nearest((i - quotient * unit).astype(jnp.float32) / unit.astype(jnp.float32))
    remainder = i - quotient * unit
    large = jnp.maximum(jnp.abs(a), jnp.abs(b))
    integral = (a == jnp.floor(a)) & (b == jnp.floor(b)) & (c == jnp.floor(c))
    below = jnp.where((large < _INT_RANGE) & (large > 2.0**23), i < j, a < b - 0.5)
    first = jnp.where(op == scalar.MIN, (a < b) | below, a > b)
    flags = {
        scalar.LESS: below.astype(jnp.float32),
        scalar.DIVIDES: (remainder == 0).astype(jnp.float32),
        scalar.GATE: jnp.clip(a - 1, 0, 1),
    }
    smooth = {scalar.FMA: a * b + c, scalar.CEILDIV: jnp.where(ratio > 0, jnp.maximum(ratio, 1), ratio)}
    value = _pick(op, flags | smooth, jnp.where(first, a, b))
    exact = _pick(op, {scalar.FMA: i * j + k, scalar.CEILDIV: quotient + (remainder > 0)}, jnp.where(first, i, j))
    trusted = integral & (op <= scalar.CEILDIV) & ((op != scalar.CEILDIV) | (divisor < _INT_RANGE))
    fits = trusted & (jnp.abs(value) < _INT_RANGE)
    return jnp.where(fits, exact.astype(jnp.float32), value), jnp.where(trusted, exact, _nearest(value))


@_execute.defjvp
def _execute_jvp(primals: tuple, tangents: tuple) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The slopes of the unrounded instructions. At a kink they lean towards the tilings that divide."""
    op, (a, b, _), _ = primals
    value, whole = _execute(*primals)
    one, zero, divisor = jnp.ones_like(a), jnp.zeros_like(a), jnp.maximum(b, 1.0)
    sloped = jnp.where((a <= 0) | (a >= divisor * (1 - 1e-6)), 1 / divisor, 0)
    first = jnp.where(op == scalar.MIN, a < b * (1 - 1e-6), a > b).astype(a.dtype)
    gate = jnp.where(a == 2, 0.5, (a >= 1) & (a < 2))
    by_a = _pick(
        op, {scalar.FMA: b, scalar.MIN: first, scalar.MAX: first, scalar.CEILDIV: sloped, scalar.GATE: gate}, zero
    )
    by_b = _pick(
        op,
        {scalar.FMA: a, scalar.MIN: one - first, scalar.MAX: one - first, scalar.CEILDIV: -sloped * a / divisor},
        zero,
    )
    da, db, dc = tangents[1]
    slope = by_a * da + by_b * db + jnp.where(op == scalar.FMA, dc, 0)
    return (value, whole), (slope, jnp.zeros(whole.shape, jax.dtypes.float0))
