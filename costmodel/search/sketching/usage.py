"""What a GPU sketch uses of its target's limits, for many rows of integer knobs at once and without JAX."""

from collections.abc import Callable

import numpy as np

from costmodel.lowering.lower import lower
from costmodel.lowering.tabulation import limits
from costmodel.lowering.tabulation.counts import Counter
from costmodel.schedule.integers import tape
from costmodel.schedule.integers.scalar import Value
from costmodel.schedule.integers.tape import Symbol
from costmodel.schedule.rewrites import stored_values
from costmodel.schedule.sketch import Sketch

_INSTRUCTIONS: dict[int, Callable[..., np.ndarray]] = {
    tape.FMA: lambda a, b, c: a * b + c,
    tape.MIN: np.minimum,
    tape.MAX: np.maximum,
    tape.CEILDIV: lambda a, b: np.ceil(a / np.maximum(b, 1)),
    tape.CHOOSE: np.where,
    tape.EQUAL: lambda a, b: 1.0 * (a == b),
    tape.LESS: lambda a, b: 1.0 * (a < b),
    tape.DIVIDES: lambda a, b: 1.0 * (a % np.maximum(b, 1) == 0),
    tape.GATE: lambda a: 1.0 * (a > 1),
}


class Usage:
    """One column for each limit of each kernel: its name, the amount used and the amount allowed."""

    def __init__(self, sketch: Sketch) -> None:
        self.tape, rows = sketch.tape, _demands(sketch) if sketch.target.gpu else []
        self.names, self.used = [row[0] for row in rows], [row[1] for row in rows]
        self.allowed = np.array([row[2] for row in rows], float)

    def amounts(self, knobs: np.ndarray) -> np.ndarray:
        known = dict(zip(self.tape.knobs, knobs.T.astype(float)))

        def value(of: Value) -> np.ndarray | int:
            if isinstance(of, Symbol) and of not in known:
                known[of] = _INSTRUCTIONS[of.op](*map(value, of.args))
            return of if isinstance(of, int) else known[of]  # type: ignore[index]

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


def _demands(sketch: Sketch) -> list[tuple[str, Value, Value]]:
    nest = lower(sketch.state)
    flags = {b: limits.scalarised(b, Counter(b, stored_values(b.op)[0])) for b in nest.blocks.values()}
    names = [name.replace("_", " ") for name in limits.Usage._fields]
    allowed = limits.allowance(sketch.target)
    return [row for root in nest.roots for row in zip(names, limits.kernel_usage(root, flags), allowed)]
