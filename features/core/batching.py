"""Applying an array function of tables and knobs to a batch of any shape or size.

`over_knobs` works under JAX's transformations. `in_chunks` goes from NumPy to NumPy, in bounded memory.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from costmodel.schedule.program import Program
from costmodel.support.errors import CostModelError
from costmodel.support.workers import usable_cores

Tables = TypeVar("Tables")
Result = TypeVar("Result")

Programs = Program | Sequence[Program]
KnobsLike = ArrayLike | Sequence["KnobsLike"]
"""An array of knobs, or nested lists of numbers."""

CHUNK = 512
"""Candidates in one call: enough to hide XLA's overhead for each operation, and few enough to stay in the cache."""
_STORES_IN_CACHE = 1024
"""The features of about so many stores stay in a core's cache while the network reads them."""
_SMALL_CHUNK = 32
_ACCELERATOR_CHUNK = 32 * CHUNK
_KNOB_MULTIPLE = 32
"""The knob axis is padded to a multiple of this, so that programs with different knobs share a compilation."""


def programs_in(programs: Programs) -> list[Program]:
    """One program or several, as a list. Anything else is refused."""
    found = list(programs) if isinstance(programs, Sequence) else [programs]
    if not found or not all(hasattr(each, "tables") for each in found):
        raise CostModelError(
            f"Give a sketch or a list of sketches, not {programs!r:.200}. A schedule has `.sketch` and `.knobs`."
        )
    if len({each.kind for each in found}) > 1:
        raise CostModelError("These programs are of different kinds. Score each kind in a call of its own.")
    return found


def checked(programs: Programs, knobs: KnobsLike) -> Array | np.ndarray:
    """The knobs as a float32 array: `[..., knob]` for one program, and `[program, ..., knob]` for several."""
    names = max((program.least_knobs for program in programs_in(programs)), key=len)
    array = np.asarray(knobs, np.float32) if isinstance(knobs, np.ndarray) else jnp.asarray(knobs, jnp.float32)
    if array.shape[-1:] != (len(names),):
        raise CostModelError(
            f"The knobs have shape {array.shape}, but their last axis must have length {len(names)}. It must hold "
            f"{', '.join(names) or 'nothing'}."
        )
    if isinstance(programs, Sequence) and (array.ndim < 2 or len(array) != len(programs)):
        raise CostModelError(
            f"{len(programs)} sketches need as many rows of knobs, not an array of shape {array.shape}."
        )
    return array


def candidates_of(program: Program, knobs: KnobsLike) -> np.ndarray:
    """Valid knobs as a NumPy array `[candidate, knob]`."""
    array = np.asarray(knobs)
    least = program.least_knobs
    has_form = array.dtype.kind in "iuf" and array.shape[1:] == (len(least),)
    if not (has_form and np.isfinite(array).all() and (array >= list(least.values())).all()):
        raise CostModelError(
            f"Give the knobs as an array [candidate, {len(least)}] of {', '.join(least) or 'nothing'}, with every "
            "size at least 1 and nothing negative."
        )
    return array


def over_knobs(function: Callable[[Tables, Array], Result], tables: Tables, knobs: Array | np.ndarray) -> Result:
    """Apply a function of knobs `[knob, N]` to knobs `[..., knob]`. Its results' first axis, N, becomes `...`."""
    result = function(tables, _as_columns(knobs))
    return result if knobs.ndim == 2 else _with_batch_shape(result, knobs.shape[:-1])


def _padded_count(knobs: int) -> int:
    return max(math.ceil(knobs / _KNOB_MULTIPLE), 1) * _KNOB_MULTIPLE


@jax.jit
def _as_columns(knobs: Array) -> Array:
    *batch, count = knobs.shape
    columns = knobs.reshape(math.prod(batch), count).T
    return jnp.pad(columns, ((0, _padded_count(count) - count), (0, 0)), constant_values=1)


@partial(jax.jit, static_argnums=1)
def _with_batch_shape(result: Result, batch: tuple[int, ...]) -> Result:
    return jax.tree.map(lambda array: array.reshape((*batch, *array.shape[1:])), result)


def chunk_in_cache(stores: int) -> int:
    """How many candidates of so many stores to give one call on a CPU. It is a power of two."""
    fitting = min(max(_STORES_IN_CACHE // stores, 2 * _SMALL_CHUNK), CHUNK)
    return 1 << (fitting.bit_length() - 1)


def chunk_size(candidates: int, stores: int = 1) -> int:
    """How many candidates to give one call. There are few answers, since XLA compiles for each."""
    if candidates == 1:
        return 1
    if candidates <= 2 * _SMALL_CHUNK:
        return _SMALL_CHUNK
    if jax.default_backend() == "cpu":
        return chunk_in_cache(stores)
    return CHUNK if candidates <= CHUNK else _ACCELERATOR_CHUNK


def in_chunks(
    function: Callable[[Tables, np.ndarray], Result], tables: Tables, knobs: np.ndarray, chunk: int | None = None
) -> Result:
    """Apply a jitted function of knobs `[knob, N]` to `[candidate, knob]`. A short chunk is filled up with ones."""
    total, count = knobs.shape
    size = chunk or chunk_size(total)

    def run(part: slice) -> Result:
        rows = knobs[part]
        columns = np.ones((_padded_count(count), size), np.float32)
        columns[:count, : len(rows)] = rows.T
        return function(tables, columns)

    return map_chunks(run, total, size)


def _calling_threads() -> int:
    """How many threads it takes to keep the device busy. On a CPU, one of them is usually waiting for Python."""
    return usable_cores() + 1 if jax.default_backend() == "cpu" else 2


def map_chunks(run: Callable[[slice], Result], total: int, size: int) -> Result:
    """Call `run` on each slice of `size` out of `total` rows, on all cores, and join its arrays as NumPy's.

    `run` returns a pytree of arrays that have `size` rows, or more where the slice is short.
    """
    first = jax.tree.map(np.asarray, run(slice(0, size)))  # alone, so that only one thread compiles
    if total <= size:
        return jax.tree.map(lambda array: array[:total], first)
    joined = jax.tree.map(lambda array: np.empty((total, *array.shape[1:]), array.dtype), first)

    def fill(start: int) -> None:
        part = slice(start, start + size)
        result = run(part) if start else first
        for whole, array in zip(jax.tree.leaves(joined), jax.tree.leaves(result)):
            whole[part] = np.asarray(array)[: total - start]

    with ThreadPoolExecutor(_calling_threads()) as threads:
        list(threads.map(fill, range(0, total, size)))
    return joined
