"""The least and the greatest value that an index can have, whatever the data and the conditions around it."""

from collections.abc import Iterable, Mapping

from costmodel.graph.ir.dtypes import is_float, range_of
from costmodel.graph.ir.expr import Axis, Binary, Cast, Const, Expr, Select, walk

Interval = tuple[int, int]
"""Both ends belong to it."""

Box = Mapping[Expr, Interval]
"""Axes that do not run over their whole range."""


def intervals(roots: Iterable[Expr], box: Box) -> dict[Expr, Interval]:
    """The range of every node that is not of a floating-point type."""
    found: dict[Expr, Interval] = {}
    for node in walk(*roots):
        if isinstance(node, Axis):
            found[node] = box.get(node, (node.start, node.start + node.extent - 1))
        elif not is_float(node.dtype):
            least, most = range_of(node.dtype)
            low, high = _interval(node, found) or (least, most)
            wraps = node.dtype not in ("int32", "int64") or isinstance(node, Cast)  # addresses have 64 bits
            found[node] = (least, most) if wraps and (low < least or high > most) else (low, high)
    return found


def _interval(node: Expr, found: dict[Expr, Interval]) -> Interval | None:
    if isinstance(node, Const):
        return node.value, node.value
    if isinstance(node, Cast):
        return found.get(node.args[0])
    if not isinstance(node, Binary | Select) or node.dtype == "bool":
        return None
    (a, b), (c, d) = (found[arg] for arg in node.args[-2:])
    match node.op if isinstance(node, Binary) else "select":
        case "select":
            ends = [a, b, c, d]
        case "+":
            ends = [a + c, b + d]
        case "-":
            ends = [a - d, b - c]
        case "*":
            ends = [a * c, a * d, b * c, b * d]
        case "min":
            ends = [min(a, c), min(b, d)]
        case "max":
            ends = [max(a, c), max(b, d)]
        case "//" | "/" as op if c > 0 and (op == "//" or a >= 0):
            ends = [a // c, a // d, b // c, b // d]
        case "%" | "rem" as op if c > 0 and (op == "%" or a >= 0):
            ends = [a % c, b % c] if c == d and a // c == b // c else [0, d - 1]
        case _:
            return None
    return min(ends), max(ends)
