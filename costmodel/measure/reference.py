"""What a graph's kernels are checked with: seeded inputs, NumPy's outputs, and how far a kernel may stray."""

import math
from typing import NamedTuple

import numpy as np

from costmodel.graph.evaluate import HALVES, evaluate, numpy_dtype
from costmodel.graph.expr import Load, is_float, walk
from costmodel.graph.graph import Graph
from costmodel.graph.tensor import Tensor

_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Reference(NamedTuple):
    """An error may be `tolerance` times the sum of the element's own size and a typical element's."""

    inputs: list[np.ndarray]
    outputs: tuple[np.ndarray, ...]
    tolerance: float


def reference(graph: Graph) -> Reference:
    """Signed inputs show most mistakes; positive ones are used where those would leave a function's domain."""
    for signed in (True, False):
        generator = np.random.default_rng(0)
        inputs = [_random(graph, tensor, generator, signed) for tensor in graph.inputs]
        outputs = evaluate(graph, *inputs)
        if all(np.isfinite(output).all() for output in outputs):
            break
    return Reference(inputs, outputs, _tolerance(graph))


def _random(graph: Graph, tensor: Tensor, generator: np.random.Generator, signed: bool) -> np.ndarray:
    values: np.ndarray
    if is_float(tensor.dtype):
        values = generator.random(tensor.shape, np.float64 if tensor.dtype == "float64" else np.float32)
        values = values * 2 - 1 if signed else values + 0.5
    elif indexed := _indexed_extents(graph, tensor):
        values = generator.integers(0, min(*indexed, 128), tensor.shape)
    elif tensor.dtype == "bool":
        values = generator.integers(0, 2, tensor.shape, np.int8)
    else:  # never zero, since it may be a divisor
        values = generator.integers(1, 100, tensor.shape, np.int8)
        if signed and tensor.dtype.startswith("int"):
            values = values * (generator.integers(0, 2, tensor.shape, np.int8) * 2 - 1)
    return np.asarray(values).astype(numpy_dtype(tensor.dtype), copy=False)


def _indexed_extents(graph: Graph, tensor: Tensor) -> list[int]:
    """The extents of the dimensions that values of `tensor` are indices into."""
    return [
        extent
        for op in graph.ops
        for load in op.loads
        for index, extent in zip(load.args, load.tensor.shape)
        if any(isinstance(node, Load) and node.tensor is tensor for node in walk(index))
    ]


def _tolerance(graph: Graph) -> float:
    """Rounding errors grow with the root of the longest sum."""
    root = math.sqrt(max(math.prod(axis.extent for axis in op.reduce_axis) for op in graph.ops))
    dtypes = {node.dtype for op in graph.ops for node in walk(*op.body) if is_float(node.dtype)}
    bounds = [_EPSILON[dtype] * (4 + root if dtype in HALVES else max(1000, 30 * root)) for dtype in dtypes]
    return min(max(bounds, default=0.0), 0.25)
