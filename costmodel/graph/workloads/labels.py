"""Tasks in words, for tables and messages."""

import inspect
import math

from costmodel.graph.graph import Graph
from costmodel.graph.tensor import Operation
from costmodel.graph.workloads.keys import is_hash, parts_of
from costmodel.graph.workloads.named import LIBRARY, functions


def main_operation(graph: Graph) -> Operation:
    """The one with the most iterations."""
    computed = (op for op in graph.ops if op.body)
    return max(computed, key=lambda op: math.prod(axis.extent for axis in op.axis + op.reduce_axis))


def operation_of(graph: Graph) -> str:
    """The main operation and the shape of the result."""
    return f"{main_operation(graph).name} {'x'.join(map(str, graph.ops[-1].shape))}".strip()


def task_label(key: str, graph: Graph | None = None) -> str:
    """A named workload as the command line takes it; a hashed one by its graph, if known, and the start of its hash.

    >>> task_label('["costmodel.matmul", 8, 16, 4, "float32", true, null]')
    'matmul n=8 m=16 k=4 bias=True'
    """
    name, *arguments = parts_of(key) or [""]
    if is_hash(name) or not name:
        return f"{operation_of(graph)} ({name[:8] or key})" if graph else key
    parameters = list(inspect.signature(functions()[name]).parameters.values()) if name in functions() else []
    if len(parameters) < len(arguments) or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        return key
    given = [
        f"{p.name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for p, value in zip(parameters, arguments)
        if value != p.default
    ]
    return " ".join([name.removeprefix(LIBRARY), *given])
