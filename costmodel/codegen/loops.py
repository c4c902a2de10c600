"""C loops, with the limits of splits that do not divide folded into their bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from costmodel.codegen.expressions import below_zero
from costmodel.codegen.linear import Linear, Variable
from costmodel.codegen.prelude import Prelude
from costmodel.codegen.work import Limit


@dataclass(frozen=True)
class Code:
    """Lines of C. `weight` counts their statements once unrolled; it is infinite if a loop stays rolled."""

    lines: Sequence[str] = ()
    weight: float = 0

    def __add__(self, other: Code) -> Code:
        return Code([*self.lines, *other.lines], self.weight + other.weight)

    def under(self, *headers: str, weight: float | None = None) -> Code:
        """This code in braces, after the last of the header lines."""
        lines = [*headers[:-1], f"{headers[-1]} {{".lstrip(), *("  " + line for line in self.lines), "}"]
        return Code(lines, self.weight if weight is None else weight)


def joined(parts: Iterable[Code]) -> Code:
    return sum(parts, Code())


class Scope(NamedTuple):
    """The variables of the loops around a place, and the limits that those loops do not yet enforce."""

    known: frozenset[Variable]
    limits: Sequence[Limit]


def least(forms: Sequence[Linear], prelude: Prelude, helper: str = "min") -> str:
    text = str(forms[0])
    for form in forms[1:]:
        text = prelude.call(helper, "int64", 1, text, str(form))
    return text


def bounds(variable: Variable, scope: Scope, prelude: Prelude) -> tuple[str, str, Scope]:
    """Where a loop starts and stops so as to skip iterations with nothing to do, and the scope inside it."""
    starts, stops, limits = [Linear()], [Linear({}, variable.extent)], []
    for limit in scope.limits:
        stride = limit.form.stride(variable)
        if not stride or variable.parallel or (limit.reduce and not variable.reduce):
            limits.append(limit)
            continue
        outer, inner = (limit.form - variable.value * stride).partition(lambda term: term.variables <= scope.known)
        quotient = (outer + inner.bounds[0]).divmod(abs(stride))[0]
        if stride < 0 and quotient.bounds[1] >= 0:
            starts.append(quotient + 1)
        elif stride > 0 and -quotient.bounds[1] < variable.extent:
            stops.append(quotient * -1)
        limits += [limit] if inner.terms else []
    if not any(stop.terms for stop in stops):
        stops = [min(stops, key=lambda stop: stop.constant)]
    return least(starts, prelude, "max"), least(stops, prelude), Scope(scope.known | {variable}, limits)


def guarded(scope: Scope, body: Callable[[Scope], Code]) -> Code:
    """Wrap `body` in a test of the limits whose variables are all known."""
    ready = [limit for limit in scope.limits if limit.form.variables <= scope.known]
    code = body(Scope(scope.known, [limit for limit in scope.limits if limit not in ready]))
    return code.under(f"if ({' && '.join(below_zero(limit.form) for limit in ready)})") if ready else code


def nested(
    variables: Sequence[Variable], scope: Scope, body: Callable[[Scope], Code], prelude: Prelude, unroll: bool = True
) -> Code:
    """Loops around `body`. Adjacent parallel ones share one team of threads."""
    if not variables:
        return body(scope)
    first = variables[0]
    if first.parallel:
        count = next((n for n, variable in enumerate(variables) if not variable.parallel), len(variables))
        inside = Scope(scope.known.union(variables[:count]), scope.limits)
        code = guarded(inside, lambda scope: nested(variables[count:], scope, body, prelude, unroll))
        pragma = "#pragma omp parallel for schedule(static)" + (f" collapse({count})" if count > 1 else "")
        return code.under(
            pragma, *(_header(each, "0", str(each.extent)) for each in variables[:count]), weight=math.inf
        )
    start, stop, inside = bounds(first, scope, prelude)
    code = guarded(inside, lambda scope: nested(variables[1:], scope, body, prelude, unroll))
    if unroll and start == "0" and stop.isdigit() and 0 < (weight := code.weight * int(stop)) <= first.unroll:
        return code.under(f"#pragma GCC unroll {stop}", _header(first, start, stop), weight=weight)
    return code.under(_header(first, start, stop), weight=math.inf)


def _header(variable: Variable, start: str, stop: str) -> str:
    return f"for (int64_t {variable} = {start}; {variable} < {stop}; {variable}++)"
