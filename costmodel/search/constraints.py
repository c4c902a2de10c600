"""Constraints beyond the target's own limits: the user's, and an NPU's on-chip memories."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from costmodel.hardware.description import Hardware
from costmodel.npu.sketches import on_chip
from costmodel.schedule.sketch import Sketch
from costmodel.search.sketching.knobs import Knobs
from costmodel.search.steps import ROWS, Penalty

Constraint = Callable[[Sketch], Callable[[Float[Array, " knob"]], Any]]
"""From a sketch to a JAX function of one row of its knobs. That gives a margin or several; 0 or more is allowed."""

_BROKEN = 100.0
"""A schedule that breaks a constraint loses at least this much, so that it ranks below any that does not."""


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
        self._size = len(sketch.knobs)

    def hold(self, knobs: Knobs) -> Bool[np.ndarray, " N"]:
        return self._values(knobs).min(1, initial=0) >= 0

    def penalty(self, rows: Float[Array, "N K"]) -> Penalty:
        """For a block's padded rows. It grows with the logarithm of each shortfall, so its slope leads back inside."""
        if not self.names:
            return Penalty._make([np.zeros(len(rows), np.float32), np.zeros(rows.shape, np.float32)])
        return _assessed(self._functions, self._size, rows)[1]

    def explain(self, knobs: Knobs) -> str:
        values = np.nan_to_num(self._values(knobs), nan=-np.inf)
        if not (values < 0).any():
            return "no valid schedule was found: the model gives none a finite score. Check the model and hardware."
        worst = (values < 0).sum(0).argmax()
        return (
            f"no valid schedule was found. Most are ruled out by {self.names[worst]}, whose best margin is "
            f"{values[:, worst].max():.3g}. Relax that limit, or give a sketch that needs less."
        )

    def _values(self, knobs: Knobs) -> np.ndarray:
        if not (self.names and len(knobs)):
            return np.zeros((len(knobs), 0))
        rows = np.pad(knobs, ((0, -len(knobs) % ROWS), (0, 0)), "edge").astype(np.float32)
        parts = [_assessed(self._functions, self._size, chunk)[0] for chunk in np.split(rows, len(rows) // ROWS)]
        return np.concatenate(parts)[: len(knobs)]


@partial(jax.jit, static_argnums=1)
def _assessed(functions: list[jax.tree_util.Partial], size: int, rows: Array) -> tuple[Array, Penalty]:
    """The margins at the first `size` knobs of each row, and the penalty."""

    def shortfall(row: Array) -> tuple[Array, Array]:
        margins = jnp.concatenate([jnp.ravel(jnp.asarray(each(row[:size]), jnp.float32)) for each in functions])
        return jnp.log1p(jax.nn.relu(-jnp.nan_to_num(margins))).sum(), margins

    (short, margins), slope = jax.vmap(jax.value_and_grad(shortfall, has_aux=True))(rows)
    return margins, Penalty(jnp.where((margins >= 0).all(1), 0.0, _BROKEN * (1 + short)), _BROKEN * slope)
