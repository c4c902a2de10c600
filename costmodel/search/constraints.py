"""Constraints beyond the target's own limits: the user's, and an NPU's on-chip memories."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from costmodel.hardware.description import Hardware
from costmodel.npu.sketches import on_chip
from costmodel.schedule.sketch import Sketch
from costmodel.search.sketching.knobs import Knobs

Constraint = Callable[[Sketch], Callable[[Float[Array, " knob"]], Any]]
"""From a sketch to a JAX function of one row of its knobs. That gives a margin or several; 0 or more is allowed."""

_CHUNK, _SLACK = 32, 1e-3


class Margins:
    """All the extra margins of one sketch. They are compiled apart from the model, which so compiles only once."""

    def __init__(self, sketch: Sketch, hardware: Hardware, constraints: Sequence[Constraint]) -> None:
        self._functions: list[jax.tree_util.Partial] = []
        self.names: list[str] = []
        if hardware.kind == "npu":
            chip = on_chip(sketch, hardware)
            self._functions.append(jax.tree_util.Partial(type(chip).margins, chip))
            self.names += chip.names
        row = jax.ShapeDtypeStruct((len(sketch.knobs),), jnp.float32)
        for number, constraint in enumerate(constraints):
            function = constraint(sketch)
            self._functions.append(jax.tree_util.Partial(function))
            label = f"constraint {number} ({getattr(constraint, '__name__', type(constraint).__name__)})"
            count = jax.eval_shape(lambda knobs, function=function: jnp.asarray(function(knobs)), row).size
            self.names += [label] if count == 1 else [f"margin {n} of {label}" for n in range(count)]

    def hold(self, knobs: Knobs) -> Bool[np.ndarray, " N"]:
        return self._linear(knobs)[0].min(1, initial=0) >= 0

    def tangents(self, knobs: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The margins' tangents at one row, as `offset + slope @ places`, scaled to change by about 1 a step."""
        values, slope = (np.nan_to_num(array[0], posinf=0, neginf=0) for array in self._linear(knobs[None]))
        slope = slope * np.maximum(knobs, 1) * np.log(2)
        scale = np.maximum(np.abs(slope).max(1, initial=0), 1e-9)
        slope /= scale[:, None]
        return np.clip(values / scale, -100, 100) - slope @ places + _SLACK, slope

    def explain(self, knobs: Knobs) -> str:
        values = np.nan_to_num(self._linear(knobs)[0], nan=-np.inf)
        if not (values < 0).any():
            return "no valid schedule was found: the model gives none a finite score. Check the model and hardware."
        worst = (values < 0).sum(0).argmax()
        return (
            f"no valid schedule was found. Most are ruled out by {self.names[worst]}, whose best margin is "
            f"{values[:, worst].max():.3g}. Relax that limit, or give a sketch that needs less."
        )

    def _linear(self, knobs: Knobs) -> tuple[np.ndarray, np.ndarray]:
        count, size = knobs.shape
        if not (self.names and count):
            return np.zeros((count, 0)), np.zeros((count, 0, size))
        rows = np.pad(knobs, ((0, -count % _CHUNK), (0, 0)), "edge").astype(np.float32)
        parts = [_with_slopes(self._functions, chunk) for chunk in np.split(rows, len(rows) // _CHUNK)]
        values, slopes = (np.concatenate(arrays)[:count] for arrays in zip(*parts))
        return values, slopes


@jax.jit
def _with_slopes(functions: list[jax.tree_util.Partial], rows: Array) -> tuple[Array, Array]:
    def margins(knobs: Array) -> Array:
        return jnp.concatenate([jnp.ravel(jnp.asarray(function(knobs), jnp.float32)) for function in functions])

    return jax.vmap(margins)(rows), jax.vmap(jax.jacfwd(margins))(rows)
