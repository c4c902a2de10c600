"""Stages as C: their buffers, their outer loops, and the stages computed inside those."""

import itertools
from collections.abc import Sequence

from costmodel.codegen.expressions import Printer
from costmodel.codegen.linear import Variable
from costmodel.codegen.loops import Code, Scope, guarded, joined, nested
from costmodel.codegen.microkernel import Microkernel
from costmodel.codegen.prelude import stored_type
from costmodel.codegen.tiles import Tile, plan
from costmodel.codegen.work import Buffer, Names, Work
from costmodel.hardware.description import Hardware

_ALIGNMENT = 64
_STACK_BYTES = 64 * 1024


class Function:
    """The body of one C function. Buffers go on the stack while they fit, and then in one block from the heap."""

    def __init__(self, printer: Printer, hardware: Hardware, names: Names) -> None:
        self.printer, self.hardware, self.names = printer, hardware, names
        self.stack = self.shared = self.per_thread = 0

    def body(self, stages: Sequence[Work]) -> Code:
        code = joined(self._stage(work, frozenset()) for work in stages)
        if not self.shared + self.per_thread:
            return code
        size = f"{self.shared + _ALIGNMENT}" + " + per_thread * omp_get_max_threads()" * (self.per_thread > 0)
        start = [
            *[f"const size_t per_thread = {self.per_thread};"] * (self.per_thread > 0),
            f"char *const heap = malloc({size});",
            "if (!heap) return 1;",
            f"char *const shared = heap + -(uintptr_t)heap % {_ALIGNMENT};",
            *[f"char *const threads = shared + {self.shared};"] * (self.per_thread > 0),
        ]
        return Code(start) + code + Code(["free(heap);"])

    def _allocate(self, buffer: Buffer) -> str:
        kind, size = stored_type(buffer.dtype), -(-buffer.bytes // _ALIGNMENT) * _ALIGNMENT
        if self.stack + size <= _STACK_BYTES:
            self.stack += size
            return f"{kind} {buffer.name}[{buffer.size}] __attribute__((aligned({_ALIGNMENT})));"
        if buffer.threaded:
            place = f"threads + per_thread * omp_get_thread_num() + {self.per_thread}"
            self.per_thread += size
        else:
            place = f"shared + {self.shared}"
            self.shared += size
        return f"{kind} *restrict {buffer.name} = ({kind} *)({place});"

    def _stage(self, work: Work, known: frozenset[Variable]) -> Code:
        tile = plan(work, self.hardware, self.names)
        buffers = Code([self._allocate(buffer) for buffer in work.allocates])
        code = guarded(Scope(known, tile.work.limits), lambda scope: self._steps(tile, tile.work.steps, scope, True))
        return buffers + (code if code.lines[0].startswith(("for", "#", "if")) else code.under(""))

    def _steps(self, tile: Tile, steps: Sequence[Variable | Work], scope: Scope, fresh: bool) -> Code:
        """The code of these loops around a tile. `fresh` says that no reduction loop has begun."""
        if not steps:
            return Microkernel(tile, self.printer, fresh).code(scope)
        first = steps[0]
        if isinstance(first, Work):
            return self._stage(first, scope.known) + self._steps(tile, steps[1:], scope, fresh)
        if first.reduce and fresh:
            return self._initial(tile, steps, scope) + self._steps(tile, steps, scope, False)
        run = itertools.takewhile(lambda step: isinstance(step, Variable) and not (fresh and step.reduce), steps)
        loops = [step for step in run if isinstance(step, Variable)]
        rest = steps[len(loops) :]
        return nested(loops, scope, lambda scope: self._steps(tile, rest, scope, fresh), self.printer.prelude)

    def _initial(self, tile: Tile, steps: Sequence[Variable | Work], scope: Scope) -> Code:
        work = tile.work
        assert work.reducer
        spatial = [step for step in [*steps, *tile.variables] if isinstance(step, Variable) and not step.reduce]
        limits = [limit for limit in scope.limits if not limit.reduce]
        return self._stage(Work([*spatial], work.targets, work.reducer.identity, limits), scope.known)
