"""The operation count of a graph, by TVM's rules."""

import math

from costmodel.graph.ir.dtypes import is_float
from costmodel.graph.ir.expr import Binary, Expr, Load, Not, Select
from costmodel.graph.tensor import Operation


def count_flops(op: Operation) -> int:
    """Arithmetic and comparisons on the kind of number that `op` produces; indices and calls are free."""
    if "FLOP" in op.attrs:
        return int(op.attrs["FLOP"])
    kind = _kind(op.dtypes[0])
    each = sum(_count(value, kind) for value in op.body)
    if op.reducer:  # TVM counts the whole reduction once for each of its outputs
        each += sum(_count(value, kind) for value in op.reducer.result)
        each *= math.prod(axis.extent for axis in op.reduce_axis) * len(op.body)
    return math.prod(op.shape) * each


def _kind(dtype: str) -> str:
    return "float" if is_float(dtype) else "signed" if dtype.startswith("int") else "unsigned"


def _count(node: Expr, kind: str) -> int:
    if isinstance(node, Load):
        return 0
    inner = [_count(arg, kind) for arg in node.args]
    if isinstance(node, Select) and not node.lazy:
        return inner[0] + max(inner[1:])
    return sum(inner) + (isinstance(node, Binary | Not) and _kind(node.args[0].dtype) == kind)
