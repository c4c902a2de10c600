"""Scoring block programs. Shapes are knobs, so each kernel compiles once, for every shape and GPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from costmodel.errors import CostModelError
from costmodel.features.blocks.compiled import LIMITS, Compiled
from costmodel.features.blocks.tiles import Tiles
from costmodel.features.core.batching import streamed
from costmodel.features.core.compiling import quickly_compiled
from costmodel.features.core.nests import Machine, stored
from costmodel.features.sets import Features
from costmodel.lowering.tabulation.blocks import BlockTables, block_tables
from costmodel.model.design import Design, Weights
from costmodel.schedule.blocks.program import BlockProgram

_CHUNK = 256


def rows_of(features: Features, machine: Machine, tables: BlockTables, knobs: Float[Array, "knob N"]) -> Any:
    """The features `[N, store, column]`, and the limits `[N, limit, 3]`."""
    tiles = Tiles.of(tables, knobs)
    limits = Compiled.of(tiles, machine).limits(tiles, machine)
    return stored(features.extract(tiles, machine)[0].T), jnp.moveaxis(limits, 2, 0)


def _scored(design: Design, weights: Weights, machine: Machine, tables: BlockTables, knobs: Array) -> Any:
    rows, limits = rows_of(design.features, machine, tables, knobs)
    return design.scores(weights, rows, jnp.ones(rows.shape[:2], bool)).T, limits[..., 0].any(1)


def _predicted(design: Design, *arrays: Any) -> Array:
    scores, broken = _scored(design, *arrays)
    return jnp.where(broken, -jnp.inf, scores.mean(1))


_traced, _predict, _rows = jax.jit(_scored, static_argnums=0), quickly_compiled(_predicted), quickly_compiled(rows_of)


def _check(sketch: BlockProgram, shape: tuple[int, ...]) -> None:
    if shape[-1:] != (len(sketch.knobs),):
        raise CostModelError(f"The knobs have shape {shape}, but their last axis must hold {', '.join(sketch.knobs)}.")


def member_scores(
    design: Design, weights: Weights, machine: Machine, sketch: BlockProgram, knobs: ArrayLike | Sequence[Any]
) -> Array:
    """Scores `[..., member]` of real-valued knobs `[..., knob]`, under any of JAX's transformations."""
    array = jnp.asarray(knobs, jnp.float32)
    _check(sketch, array.shape)
    scores = _traced(design, weights, machine, block_tables(sketch), array.reshape(-1, array.shape[-1]).T)[0]
    return scores.reshape(*array.shape[:-1], -1)


def _in_chunks(kernel: Callable[..., Any], sketch: BlockProgram, knobs: np.ndarray) -> Any:
    """Every call has one size, so that no number of candidates compiles anything new."""
    _check(sketch, knobs.shape if knobs.ndim == 2 else (*knobs.shape, 0))
    tables, padded = block_tables(sketch), np.ones((len(knobs) // _CHUNK * _CHUNK + _CHUNK, knobs.shape[1]), np.float32)
    padded[: len(knobs)] = knobs
    return streamed(lambda start: kernel(tables, padded[start : start + _CHUNK].T.copy()), len(knobs), _CHUNK)


def predicted(design: Design, weights: Weights, machine: Machine, sketch: BlockProgram, knobs: np.ndarray) -> Any:
    """NumPy scores of `[candidate, knob]`; -inf for one that cannot run."""
    return _in_chunks(partial(_predict, design, weights, machine), sketch, knobs)


def featurised(features: Features, machine: Machine, sketch: BlockProgram, knobs: np.ndarray) -> Any:
    """The NumPy features `[candidate, store, column]`, and for each candidate why it cannot run, or else None."""
    rows, limits = _in_chunks(partial(_rows, features, machine), sketch, knobs)
    reasons, first = np.full(len(knobs), None, object), limits[..., 0].argmax(1)
    for n in np.flatnonzero(limits[..., 0].any(1)):
        reasons[n] = LIMITS[first[n]].format(*limits[n, first[n], 1:])
    return rows, reasons
