"""NumPy evaluation against the operators written out by hand."""

import numpy as np
import pytest
from scipy import signal, special

from costmodel.graph import evaluate as module
from costmodel.graph import te
from costmodel.graph.evaluate import evaluate
from costmodel.graph.graph import Graph
from costmodel.graph.workloads.named import workload


def convolved(data, weight):
    padded = np.pad(data[0], ((1, 1), (1, 1), (0, 0)))
    planes = [signal.correlate(padded, weight[..., c], "valid")[::2, ::2] for c in range(weight.shape[-1])]
    return np.concatenate(planes, -1)[None]


CASES = {
    "matmul": (workload("matmul", 5, 7, 9, bias=True, activation="relu"), lambda a, b, c: np.maximum(a @ b + c, 0)),
    "int8": (workload("dense", 5, 7, 9, "int8"), lambda a, b: a.astype(int) @ b.T.astype(int)),
    "conv2d": (workload("conv2d", 1, 6, 7, 3, 4, stride=2, padding=1), convolved),
    "pool2d": (workload("pool2d", 1, 6, 4, 3), lambda x: x.reshape(1, 3, 2, 2, 2, 3).max((2, 4))),
    "softmax": (workload("softmax", 4, 11), lambda x: special.softmax(x, 1)),
    "argmin": (workload("reduce", (23, 4), 0, "argmin", "int8"), lambda x: x.argmin(0)),
    "mean": (workload("reduce", (5, 6), (0, 1), "mean"), np.mean),
}


@pytest.mark.parametrize("chunk", [module.CHUNK, 10])
@pytest.mark.parametrize("case", CASES)
def test_operators_agree_with_numpy_whatever_the_chunk(case, chunk, monkeypatch):
    monkeypatch.setattr(module, "CHUNK", chunk)
    (graph, truth), rng = CASES[case], np.random.default_rng(0)
    inputs = [rng.uniform(-9, 9, tensor.shape).astype(tensor.dtype) for tensor in graph.inputs]
    (found,) = evaluate(graph, *inputs)
    assert (found.shape, found.dtype) == (graph.outputs[0].shape, graph.outputs[0].dtype)
    np.testing.assert_allclose(found, truth(*inputs), atol=1e-4)


def test_reductions_honour_their_start_their_condition_and_unused_axes():
    x, k = te.placeholder((6,), "int32"), te.reduce_axis((2, 6))
    prefix = te.compute((6,), lambda i: te.sum(x[k], k, where=k <= i))
    repeated = te.compute((6,), lambda i: te.sum(x[i], k))
    found = evaluate(Graph([x, prefix, repeated]), np.arange(6, dtype="int32"))
    assert [each.tolist() for each in found] == [[0, 0, 2, 5, 9, 14], [0, 4, 8, 12, 16, 20]]
