"""What a GPU sketch uses of its target's limits, for many rows of integer knobs at once and without JAX."""

from collections.abc import Callable

import numpy as np

from costmodel.graph.expr import bytes_of
from costmodel.schedule import scalar
from costmodel.schedule.lower import lower
from costmodel.schedule.scalar import Symbol, Value, product
from costmodel.schedule.sketch import Sketch
from costmodel.schedule.steps import THREADS, Kind

_INSTRUCTIONS: dict[int, Callable[..., np.ndarray]] = {
    scalar.FMA: lambda a, b, c: a * b + c,
    scalar.MIN: np.minimum,
    scalar.MAX: np.maximum,
    scalar.CEILDIV: lambda a, b: np.ceil(a / np.maximum(b, 1)),
    scalar.LESS: lambda a, b: 1.0 * (a < b),
    scalar.DIVIDES: lambda a, b: 1.0 * (a % np.maximum(b, 1) == 0),
    scalar.GATE: lambda a: 1.0 * (a > 1),
}


class Usage:
    """One column for each limit of each kernel: its name, the amount used and the amount allowed."""

    def __init__(self, sketch: Sketch) -> None:
        self.tape, rows = sketch.state.tape, _demands(sketch) if sketch.target.gpu else []
        self.names, self.used = [row[0] for row in rows], [row[1] for row in rows]
        self.allowed = np.array([row[2] for row in rows], float)

    def amounts(self, knobs: np.ndarray) -> np.ndarray:
        known = dict(zip(self.tape.knobs, knobs.T.astype(float)))

        def value(of: Value) -> np.ndarray | int:
            if isinstance(of, Symbol) and of not in known:
                known[of] = _INSTRUCTIONS[of.op](*map(value, of.args))
            return known[of] if isinstance(of, Symbol) else of

        return np.array([np.broadcast_to(value(each), len(knobs)) for each in self.used]).reshape(-1, len(knobs)).T

    def broken(self, knobs: np.ndarray) -> np.ndarray:
        return self.amounts(knobs) > self.allowed if self.names and len(knobs) else np.zeros((len(knobs), 0), bool)

    def explain(self, knobs: np.ndarray) -> str:
        """Which limit most of these rows break."""
        worst = self.broken(knobs).sum(0).argmax()
        return (
            f"no valid schedule was found. The limit on {self.names[worst]} is {self.allowed[worst]:g}, and the "
            f"candidates need {self.amounts(knobs)[:, worst].min():g} or more. Raise that limit in the target, or "
            "give a sketch that needs less."
        )


def _demands(sketch: Sketch) -> list[tuple[str, Value, int]]:
    nest, limits, rows = lower(sketch.state), sketch.target.limits, []
    for root in nest.roots:
        blocks = [block for block in nest.blocks.values() if block is root or (block.outer or [0])[0] in root.loops]
        for name, kinds, most in (
            ("threads a block", THREADS, limits.threads),
            ("virtual threads", (Kind.VTHREAD,), limits.virtual_threads),
        ):
            rows.append((name, product([loop.extent for loop in root.loops if loop.kind in kinds]), most))
        for scope, most in (("shared", limits.shared_bytes), ("local", limits.local_bytes)):
            sizes = [
                product([span.size for span in block.region]) * sum(map(bytes_of, block.op.dtypes))
                for block in blocks
                if block.scope == scope
            ]
            rows.append((f"bytes of {scope} memory", sum(sizes), most))
        for block in blocks:
            lanes = [loop.extent for loop in block.loops if loop.kind == Kind.VECTORIZE]
            rows += [("bytes a vector", each * bytes_of(block.op.dtypes[0]), limits.vector_bytes) for each in lanes]
    return rows
