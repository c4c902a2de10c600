"""The two laws of the analytic models: on every shipped machine, for every type, at extreme sizes and for any weights.

Each program is featurised once for a machine, and every model scores those rows, so that little is compiled.
"""

import itertools
import math
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np
import pytest
from msgspec.structs import replace

import costmodel as cm
from costmodel import te
from costmodel.features import extract
from costmodel.features.blocks.tiles import Tiles, block_machine
from costmodel.features.core.families import over_families
from costmodel.features.core.machine import machine_of
from costmodel.hardware.machines import target_of
from costmodel.lowering.tabulation.tables import covering
from costmodel.lowering.tabulation.tabulate import all_lowered
from costmodel.model.model import Model
from costmodel.model.shipped import unfitted
from costmodel.schedule.family import families_of
from costmodel.support import config

MACHINES = {name: cm.load_hardware(name) for name in config.shipped("hardware")}
CPUS = [name for name, machine in MACHINES.items() if machine.kind == "cpu"]
GPUS = [name for name, machine in MACHINES.items() if machine.kind == "gpu"]

BYTES = {"float8": 1, "int8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "int32": 4, "float64": 8}
RESOURCES = ("cores", "clock_ghz", "flops_per_cycle", "vector_registers", "l1_bytes", "l2_bytes", "memory_gb_per_s")
CPU_RESOURCES = (*RESOURCES, "l3_bytes")
GPU_RESOURCES = (*RESOURCES, "threads_per_core", "blocks_per_core", "registers_per_core", "float64_rate")
TENSOR_RATES = tuple(f"tensor_{dtype}_rate" for dtype in ("bfloat16", "float32", "float64", "int8", "float8"))
BLOCK_RESOURCES = (*GPU_RESOURCES, "tensor_flops_per_cycle", "shared_bytes_per_block", *TENSOR_RATES)

X86, GPU, TRITON = (cm.load_model(name) for name in ("x86", "gpu", "triton"))


class Demand(NamedTuple):
    """What a program must do, counted from its formula."""

    flops: float
    elements: float
    dtype: str


def random_model(like, seed, bias=0.0):
    """A model with random weights. A `bias` far under 0 makes every kind of work nearly free."""
    random = np.random.default_rng(seed)
    weights = {name: random.normal(0, 0.1, each.shape).astype(np.float32) for name, each in like.weights.items()}
    weights["output.bias"] += bias
    return Model(like.design, weights)


def log_seconds(model, rows, mask):
    return -model.score_rows(rows, mask).mean(1).astype(float)


def log_roofline(demands, machine, rate):
    """`rate` gives a core's operations a cycle in a type."""
    nanoseconds = [
        max(
            each.flops / (machine.cores * machine.clock_ghz * rate(machine, each.dtype)),
            each.elements * BYTES[each.dtype] / machine.memory_gb_per_s,
        )
        for each in demands
    ]
    return np.log(1e-9 * np.array(nanoseconds))


def plain_rate(machine, dtype):
    """A CPU's vector holds half as many float64 as float32."""
    float64_rate = machine.parameters()["float64_rate"] if machine.kind == "gpu" else 0.5
    return machine.flops_per_cycle * (float64_rate if dtype == "float64" else 1)


def dot_rate(gpu, dtype):
    numbers = gpu.parameters()
    float16 = numbers["tensor_flops_per_cycle"]
    if ratio := numbers.get(f"tensor_{dtype}_rate"):
        return float16 * ratio
    if dtype in ("float16", "float8"):
        return float16
    return plain_rate(gpu, dtype) * (4 if dtype == "int8" else 1)


def scaled(machine, resource, factor):
    old = getattr(machine, resource) or machine.parameters()[resource]
    is_count = resource in ("cores", "vector_registers") or resource.endswith(("_bytes", "_core", "_block"))
    return replace(machine, **{resource: max(int(old * factor), 1) if is_count else old * factor})


def check_second_law(model, programs, machine, resources):
    """Doubling a resource slows none of the programs. The main resources speed up some."""
    machines = [machine, *(scaled(machine, resource, 2) for resource in resources)]
    rows, mask = map(np.concatenate, zip(*map(programs.rows, machines)))
    before, *after = log_seconds(model, rows, mask).reshape(len(machines), -1)
    changes = {resource: each - before for resource, each in zip(resources, after)}
    assert {resource: change.max() for resource, change in changes.items() if not change.max() < 1e-4} == {}
    for resource in changes.keys() & {"cores", "clock_ghz", "memory_gb_per_s"}:
        assert changes[resource].min() < -1e-4, resource


def reduced(machine, resources, seed):
    """The machine with less of each resource, by random factors."""
    random = np.random.default_rng(seed)
    for resource in resources:
        machine = scaled(machine, resource, 1 / random.uniform(1, 4))
    return machine


# Loop nests

NEST_TYPES = [dtype for dtype in BYTES if dtype != "float8"]
TARGETS = {"cpu": "llvm", "gpu": "cuda"}


def addition(size, dtype="float32"):
    a, b = te.placeholder((size,), dtype, "a"), te.placeholder((size,), dtype, "b")
    return cm.Graph([a, b, te.compute((size,), lambda i: a[i] + b[i], "c")])


def product(size, dtype):
    a, b = te.placeholder((size, size), dtype, "a"), te.placeholder((size, size), dtype, "b")
    k = te.reduce_axis((0, size), "k")
    return cm.Graph([a, b, te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), "c")])


def spread(graph, target, threads=64):
    """The schedule that only shares the outputs among the cores."""
    sketch = cm.Sketch(graph, target)
    outer, inner = sketch.split(sketch.loops("c")[0], threads)
    if target == "cuda":
        sketch.bind(outer, "blockIdx.x")
        sketch.bind(inner, "threadIdx.x")
    else:
        sketch.parallel(outer)
    return sketch.schedule()


class LoweredNests:
    """Some schedules, lowered once, and what each must do."""

    def __init__(self, cases):
        schedules, demands = zip(*cases)
        order, families = all_lowered(families_of(schedules))
        self.families = list(families)
        self.demands = [demands[n] for n in order]

    def rows(self, machine):
        extract_rows = partial(extract.rows_from_host, X86.features, machine_of(machine, target_of(machine)))
        rows, mask, _ = over_families(extract_rows, self.families, bucket_for(machine.kind), {})
        return np.asarray(rows), np.asarray(mask)


@cache
def typed_nests(kind):
    """Products and additions in every type, from the least size to sizes far past those of any memory."""
    target = TARGETS[kind]
    cases = []
    for dtype in NEST_TYPES:
        for size in (1, 1000, 2**40):
            cases.append((spread(product(size, dtype), target), Demand(2.0 * size**3, 3.0 * size**2, dtype)))
        for size in (1, 2**23, 2**60):
            cases.append((spread(addition(size, dtype), target), Demand(size, 3.0 * size, dtype)))
    for dtype, count in (("float32", 8), ("float64", 20)):
        tiled = cm.sample_schedules(product(768, dtype), target, count, 0)
        cases += [(schedule, Demand(2 * 768**3, 3 * 768**2, dtype)) for schedule in tiled]
    return LoweredNests(cases)


@cache
def sampled_nests(kind):
    """Random schedules of some operators."""
    graphs = [
        cm.workload("matmul", 200, 384, 1024),
        cm.workload("batch_matmul", 2, 64, 96, 256, transpose_b=True, dtype="int8"),
        cm.workload("conv2d", 1, 28, 28, 64, 48, padding=1, bias=True, activation="relu"),
        cm.workload("softmax", 1024, 4096),
    ]
    cases = []
    for graph in graphs:
        sizes = [math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in (*graph.inputs, *graph.outputs)]
        demand = Demand(graph.flops, sum(sizes), "int8")  # each element is a byte
        cases += [(schedule, demand) for schedule in cm.sample_schedules(graph, TARGETS[kind], 48, 0)]
    return LoweredNests(cases)


@cache
def bucket_for(kind):
    """One bucket for all the schedules here, so that each kind of machine is compiled for once."""
    return covering(family.bucket for family in typed_nests(kind).families + sampled_nests(kind).families)


NEST_MACHINES = {
    **{f"{name}-{backend}": replace(MACHINES[name], backend=backend) for name in CPUS for backend in ("llvm", "c")},
    **{name: MACHINES[name] for name in GPUS},
}
CLOSELY_TESTED = ("epyc-zen3-llvm", "epyc-zen3-c", "v100")
SHIPPED = {"cpu": X86, "gpu": GPU}
NEST_RESOURCES = {"cpu": CPU_RESOURCES, "gpu": GPU_RESOURCES}


def check_first_law(nests, machine, models):
    rows = nests.rows(machine)
    roofline = log_roofline(nests.demands, machine, plain_rate)
    for model in models:
        assert (log_seconds(model, *rows) >= roofline).all()
    excess = log_seconds(random_model(X86, 0, bias=-12.0), *rows) - roofline
    assert excess.min() >= 0 and np.median(excess) < math.log(1.2)
    assert np.isfinite(excess).all()


@pytest.mark.parametrize("name", NEST_MACHINES)
def test_no_loop_nest_of_any_type_or_size_is_under_its_roofline(name):
    machine = NEST_MACHINES[name]
    check_first_law(typed_nests(machine.kind), machine, [SHIPPED[machine.kind], Model(*unfitted())])


@pytest.mark.parametrize("name", CLOSELY_TESTED)
def test_no_schedule_is_under_the_compute_or_the_memory_bound(name):
    machine = NEST_MACHINES[name]
    for changes in ({}, {"flops_per_cycle": 2.0}, {"memory_gb_per_s": 0.5}):
        check_first_law(sampled_nests(machine.kind), replace(machine, **changes), [])


@pytest.mark.parametrize("name", NEST_MACHINES)
def test_more_of_a_resource_makes_no_loop_nest_of_any_type_or_size_slower(name):
    """Each machine takes a third of the resources, so that each resource is tried on several machines."""
    machine = NEST_MACHINES[name]
    resources = NEST_RESOURCES[machine.kind][list(NEST_MACHINES).index(name) % 3 :: 3]
    check_second_law(random_model(X86, 1), typed_nests(machine.kind), machine, resources)


@pytest.mark.parametrize("name", CLOSELY_TESTED)
def test_more_of_a_resource_makes_no_schedule_slower(name):
    machine = NEST_MACHINES[name]
    resources = NEST_RESOURCES[machine.kind]
    for seed, model in enumerate([SHIPPED[machine.kind], random_model(X86, 1), random_model(X86, 2)]):
        start = reduced(machine, resources, seed) if seed else machine
        check_second_law(model, sampled_nests(machine.kind), start, resources)


@pytest.mark.parametrize(("name", "tflops"), [("t4", 0.254), ("l40s", 1.41), ("k80", 1.46), ("v100", 7.8)])
def test_a_loop_nest_in_float64_runs_no_faster_than_the_vendor_says(name, tflops):
    nests = typed_nests("gpu")
    chosen = [demand == Demand(2 * 768**3, 3 * 768**2, "float64") for demand in nests.demands]
    rows = nests.rows(MACHINES[name])
    for model in (GPU, Model(*unfitted())):
        fastest = math.exp(log_seconds(model, *rows)[chosen].min())
        assert 0.99 < fastest / (2 * 768**3 / (tflops * 1e12)) < 8


@pytest.mark.parametrize("name", ["v100", "t4", "a100", "l40s", "h100"])
def test_a_streaming_kernel_on_a_gpu_takes_a_launch_and_about_its_roofline(name):
    """In float16 a warp asks for half as many bytes at a time, which leaves more of the latency exposed."""
    cases = itertools.product((2**10, 2**20, 2**23, 2**28), ("float32", "float16"))
    nests = LoweredNests(
        (spread(addition(size, dtype), "cuda", 1024), Demand(size, 3 * size, dtype)) for size, dtype in cases
    )
    seconds = np.exp(log_seconds(GPU, *nests.rows(MACHINES[name])))
    roofline = np.exp(log_roofline(nests.demands, MACHINES[name], plain_rate))
    allowed = [1.3 if demand.dtype == "float32" else 2.0 for demand in nests.demands]
    np.testing.assert_array_less(seconds, 5e-6 + roofline * allowed)


# Block programs

MATMUL, ATTENTION, SWIGLU = (cm.block_program(name) for name in ("matmul", "attention", "swiglu"))


@jax.jit
def block_rows(machine, tables, knobs):
    columns, _ = TRITON.features.extract(Tiles.of(tables, knobs), machine)
    return columns.T


class Configs(NamedTuple):
    """A block program with some knobs, and what it must do with each."""

    program: cm.BlockProgram
    knobs: np.ndarray
    demands: list

    def rows(self, gpu):
        # With equal sizes, all of a kernel's types share one compiled program.
        tables = self.program.tables()
        tables = tables._replace(program=tables.program.padded(64, 64))
        knobs = np.resize(np.float32(self.knobs), (100, len(self.program.knobs)))
        rows = np.asarray(block_rows(block_machine(gpu), tables, knobs.T))[: len(self.knobs)]
        return rows, np.ones(rows.shape[:2], bool)


def matmuls(dtype):
    random = np.random.default_rng(0)
    cubes = [[size] * 3 for size in (1, 8192, 2**31, 2**40, 2**60)]
    shapes = np.r_[np.repeat(cubes, 8, 0), random.choice([1, 24, 1000, 4096, 2**31 - 1], (60, 3))].astype(float)
    count = len(shapes)
    powers = np.c_[random.integers(5, 8, (count, 3)), random.integers(0, 4, (count, 2))]
    knobs = np.c_[shapes, 2**powers, random.integers(1, 5, count)]
    return Configs(
        MATMUL.typed(dtype), knobs, [Demand(2 * m * n * k, m * k + k * n + m * n, dtype) for m, n, k in shapes]
    )


def attentions(dtype):
    shapes = np.array(list(itertools.product((1, 2**31), (8, 2**31), (1, 64, 4096, 2**31), (64, 2**31))), float)
    knobs = np.array([[*shape, 64, 64, 4, 2] for shape in shapes])
    return Configs(
        ATTENTION.typed(dtype),
        knobs,
        [Demand(4 * z * h * n * n * d, 4 * z * h * n * d, dtype) for z, h, n, d in shapes],
    )


def swiglus(dtype):
    shapes = np.array(list(itertools.product((1, 4096, 2**31, 2**70), repeat=2)), float)
    knobs = np.array([[*shape, 1024, 4, 2] for shape in shapes])
    return Configs(SWIGLU.typed(dtype), knobs, [Demand(0, 3 * d * tokens, dtype) for d, tokens in shapes])


BLOCK_CASES = [*((matmuls, dtype) for dtype in BYTES), (attentions, "float16"), (swiglus, "float16")]


@pytest.mark.parametrize(("configs_for", "dtype"), BLOCK_CASES)
def test_no_block_program_is_under_its_roofline(configs_for, dtype):
    configs = configs_for(dtype)
    textbook = Model(*unfitted(TRITON.features))
    for gpu in (MACHINES[name] for name in GPUS):
        rows = configs.rows(gpu)
        roofline = log_roofline(configs.demands, gpu, dot_rate)
        for model in (TRITON, textbook):
            assert (log_seconds(model, *rows) >= roofline).all(), gpu.name
        excess = log_seconds(random_model(TRITON, 0, bias=-12.0), *rows) - roofline
        assert excess.min() >= 0 and np.median(excess) < math.log(1.2), gpu.name
        assert np.isfinite(excess).all(), gpu.name


@pytest.mark.parametrize(("configs_for", "dtype"), BLOCK_CASES)
def test_more_of_a_resource_makes_no_block_program_slower(configs_for, dtype):
    configs = configs_for(dtype)
    # Each case takes some of the GPUs, so that the cases together take them all.
    for name in GPUS[BLOCK_CASES.index((configs_for, dtype)) % 6 :: 6]:
        check_second_law(random_model(TRITON, 1), configs, MACHINES[name], BLOCK_RESOURCES)


@pytest.mark.parametrize(
    ("name", "dtype", "tflops"),
    [
        ("v100-pcie", "float16", 112),
        ("v100-pcie", "float8", 112),
        ("v100-pcie", "int8", 56),
        ("v100-pcie", "bfloat16", 14),
        ("v100-pcie", "float32", 14),
        ("v100-pcie", "float64", 7),
        ("t4", "int8", 130),
        ("t4", "float64", 0.254),
        ("a100", "bfloat16", 312),
        ("a100", "float8", 312),
        ("a100", "int8", 624),
        ("a100", "float32", 156),
        ("a100", "float64", 19.5),
        ("l40s", "float64", 1.41),
        ("h100", "float8", 1979),
        ("h100", "float32", 495),
        ("mi250x", "int8", 191.5),
        ("mi250x", "float32", 47.9),
    ],
)
def test_a_large_dot_runs_near_the_vendors_rate_for_its_type(name, dtype, tflops):
    """A GPU with no instructions for float8 multiplies it as float16."""
    tiles = itertools.product((64, 128), (64, 128), (32, 64), (8,), (4, 8), (1, 3))
    configs = Configs(MATMUL.typed(dtype), np.array([[8192, 8192, 8192, *tile] for tile in tiles]), [])
    fastest = math.exp(log_seconds(TRITON, *configs.rows(MACHINES[name])).min())
    assert 0.99 < fastest / (2 * 8192**3 / (tflops * 1e12)) < 2.5
