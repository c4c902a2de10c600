"""A time at or near a bound is put down to that bound's resource."""

import numpy as np
import pytest

import costmodel as cm
from costmodel import te
from costmodel.explanation import block_programs
from costmodel.explanation.breakdown import breakdown


def main_cause(times):
    return max(times["by_cause"], key=times["by_cause"].get)


def check_parts_add_up(times):
    parts = [times["by_cause"].values(), *([row["ms"] for row in times[key]] for key in ("by_store", "by_work"))]
    np.testing.assert_allclose([sum(each) for each in parts], times["predicted_ms"], rtol=1e-6)


def matrix_vector_product(target):
    matrix, vector = te.placeholder((8192, 8192), name="matrix"), te.placeholder((8192,), name="vector")
    k = te.reduce_axis((0, 8192), "k")
    result = te.compute((8192,), lambda j: te.sum(vector[k] * matrix[k, j], axis=k), "result")
    sketch = cm.Sketch(cm.Graph([matrix, vector, result]), target)
    j, k = sketch.loops("result")
    outer, middle, inner = sketch.split(j, 64, 8)
    sketch.reorder(outer, k, middle, inner)
    sketch.parallel(outer)
    sketch.vectorize(inner)
    return sketch.schedule()


def with_costs_scaled(model, factor):
    """The model with each kind of work this many times as costly."""
    bias = np.array(model.weights["output.bias"])
    bias[:, 0] += np.log(factor)
    return cm.Model(model.design, {**model.weights, "output.bias": bias}, model.hardware, model.info)


# How near the bound a model can come depends on its fitted cost of memory, so the nearest case halves the costs.
@pytest.mark.parametrize(("share", "cost_factor"), [(0.6, 1), (0.76, 1), (0.9, 0.5)])
def test_a_matrix_vector_product_near_the_bandwidth_is_put_down_to_memory(share, cost_factor):
    schedule = matrix_vector_product("llvm")
    model = with_costs_scaled(cm.load_model("x86"), cost_factor)
    for bandwidth in 2.0 ** np.arange(6, 0, -0.125):
        times = breakdown(model, schedule, cm.load_hardware({"cores": 2, "memory_gb_per_s": bandwidth}))
        bound_ms = 4 * (8192**2 + 2 * 8192) / bandwidth / 1e6
        if bound_ms >= share * times["predicted_ms"]:
            break
    assert times["by_cause"]["memory"] >= 0.999 * bound_ms >= 0.999 * share * times["predicted_ms"]
    assert main_cause(times) == "memory"
    check_parts_add_up(times)


@pytest.mark.parametrize(("dtype", "element_bytes"), [("float32", 4), ("float16", 2)])
def test_an_addition_on_a_gpu_is_put_down_to_memory(dtype, element_bytes):
    a, b = te.placeholder((2**23,), dtype, "a"), te.placeholder((2**23,), dtype, "b")
    sketch = cm.Sketch(cm.Graph([a, b, te.compute(a.shape, lambda i: a[i] + b[i], "c")]), "cuda")
    thread_blocks, threads = sketch.split(sketch.loops("c")[0], 1024)
    sketch.bind(thread_blocks, "blockIdx.x")
    sketch.bind(threads, "threadIdx.x")
    times = breakdown(cm.load_model("gpu"), sketch.schedule(), cm.load_hardware("h100"))
    assert times["by_cause"]["memory"] >= 0.999 * 3 * 2**23 * element_bytes / 3350e6
    assert main_cause(times) == "memory"
    check_parts_add_up(times)


@pytest.mark.parametrize(("gpu", "dtype", "tflops"), [("a100", "float16", 312), ("v100-pcie", "float32", 14)])
def test_a_dot_near_its_types_peak_is_put_down_to_compute(gpu, dtype, tflops):
    program = cm.block_program("matmul").typed(dtype)
    schedule = program.schedule(**dict(zip(program.knobs, (8192, 8192, 8192, 128, 128, 32, 8, 4, 3))))
    times = block_programs.times(cm.load_model("triton"), schedule, cm.load_hardware(gpu))
    assert times["roofline"]["flops"] == 2 * 8192**3
    assert times["roofline"]["peak_gflops"] == pytest.approx(1e3 * tflops, rel=0.01)
    assert times["by_cause"]["compute"] >= 0.99 * 2 * 8192**3 / (tflops * 1e9)
    assert main_cause(times) == "compute"
    check_parts_add_up(times)
