import pytest
import tvm

from costmodel import CostModelError, Sketch, Target, workload
from costmodel.tvm import Runner


def tiled(graph, width, rewrite=0):
    sketch = Sketch(graph, Target.parse("llvm", layout_rewrite=rewrite))
    i, j, k = sketch.loops(graph.outputs[0])
    outer, inner = sketch.split(j, width)
    sketch.reorder(outer, i, k, inner)
    return sketch


@pytest.fixture(scope="module")
def runner():
    with Runner(repeats=2, repeat_seconds=0.002, jobs=1) as running:
        yield running


def test_schedules_are_timed_in_order_and_a_refused_one_only_fails_itself(runner):
    small, large = workload("matmul", n=4, m=12, k=4), workload("matmul", n=128, m=128, k=128)
    refused = tiled(small, 4)
    refused.pragma(refused.loops("matmul")[0], "debug_skip_region")
    sketches = [tiled(small, 5, rewrite=2), refused, tiled(large, 8)]
    first, second, third = runner([sketch.schedule() for sketch in sketches])
    assert (first.error, second.error, third.error) == (0, 1, 0)
    assert "debug_skip_region" in second.message
    assert len(first.costs) == 2
    assert 0 < min(first.costs) < min(third.costs)


def test_a_kernel_that_differs_from_numpy_is_a_wrong_answer(runner):
    from costmodel.tvm import import_workload
    from costmodel.tvm.importing import originals

    data = tvm.te.placeholder((8,))
    graph = import_workload([data, tvm.te.compute((8,), lambda i: data[i] + 1)])
    originals[graph] = [data, tvm.te.compute((8,), lambda i: data[i] + 2)]
    (measurement,) = runner([Sketch(graph).schedule()])
    assert (measurement.error, measurement.costs) == (5, ())


def test_a_slow_kernel_is_stopped(runner, monkeypatch):
    monkeypatch.setattr(runner, "repeat_seconds", 5.0)
    monkeypatch.setattr(runner, "timeout", 0.3)
    (measurement,) = runner([tiled(workload("matmul", n=4, m=12, k=4), 4).schedule()])
    assert measurement.error == 7


def test_a_gpu_schedule_needs_a_gpu(runner):
    if tvm.runtime.enabled("rocm") and tvm.runtime.device("rocm").exist:
        pytest.skip("this machine has one")
    with pytest.raises(CostModelError, match="no rocm device"):
        runner([Sketch(workload("matmul", n=4, m=4, k=4), "rocm").schedule()])
