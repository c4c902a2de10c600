"""Making the loops of one of TVM's blocks into those of a stage."""

from collections.abc import Iterable, Sequence
from typing import Any

from tvm import s_tir, tirx

from costmodel.graph.ir.expr import Axis
from costmodel.schedule.stage import Fusion, Iterator, Relation, Stage


class Loops:
    """A block's own loops, outermost first, by the stage's iterator that each stands for."""

    def __init__(self, tir: s_tir.Schedule, block: Any, stage: Stage, axes: Sequence[Axis], around: int = 0) -> None:
        """`axes` names the block's loops, but for the `around` outer ones that belong to other stages."""
        self.tir, self.block, self.stage = tir, block, stage
        self.of: dict[Iterator, Any] = {
            stage.roots[axis]: loop for axis, loop in zip(axes, tir.get_loops(block)[around:])
        }

    def sizes(self) -> dict[Axis, int]:
        """The extents that TVM inferred for the axes; the whole axis where one is not a constant."""
        found = {axis: self.tir.get(self.of[root]).extent for axis, root in self.stage.roots.items()}
        return {
            axis: int(extent if isinstance(extent, tirx.IntImm) else self.stage.domain[axis])  # type: ignore[arg-type]
            for axis, extent in found.items()
        }

    def derive(self, relations: Iterable[Relation], extents: dict[Iterator, Any]) -> None:
        for relation in relations:
            if isinstance(relation, Fusion):
                self.fuse(relation.whole, relation.parts)
            elif len(relation.parts) == 1:
                self._replace([relation.whole], {relation.parts[0]: self.of[relation.whole]})
            else:
                factors = [extents[part] for part in relation.parts]
                if not isinstance(self.tir.get(self.of[relation.whole]).extent, tirx.IntImm):
                    factors[0] = None
                pieces = self.tir.split(self.of[relation.whole], factors)
                self._replace([relation.whole], dict(zip(relation.parts, pieces)))

    def fuse(self, whole: Iterator, parts: list[Iterator]) -> None:
        if not parts:
            self.of = {whole: self.tir.add_unit_loop(next(iter(self.of.values()), self.block))} | self.of
            return
        others = [each for each in self.of if each not in parts]
        first = min(map(list(self.of).index, parts))
        self.reorder([*others[:first], *parts, *others[first:]])
        loops = [self.of[part] for part in parts]
        self._replace(parts, {whole: self.tir.fuse(*loops) if len(loops) > 1 else loops[0]})

    def reorder(self, order: list[Iterator]) -> None:
        moved = [self.of[new] for new, old in zip(order, self.of) if new is not old]
        if moved:
            self.tir.reorder(*moved)
        self.of = {each: self.of[each] for each in order}

    def _replace(self, old: list[Iterator], new: dict[Iterator, Any]) -> None:
        items = list(self.of.items())
        at = list(self.of).index(old[0])
        self.of = dict([*items[:at], *new.items(), *items[at + len(old) :]])
