"""Measure MetaSchedule's own candidates, for the shipped model to learn from.

    python benchmarks/tvm_measure.py FOLDER --model MODEL --workloads 32

It adds the next workloads of one fixed random sequence to a work folder. None has the output shape of a workload of
the tuning benchmark. Each gets one batch, partly random and mostly the model's choice, so retraining between calls
shows the model its own mistakes.
"""

import argparse
import functools
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import metaschedule
import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.runner import PyRunner, RunnerInput
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture
from tvm.support.popen_pool import PopenPoolExecutor

from costmodel import CostModelError, workload
from costmodel.tvm import Builder, CostModel, export_workload, without_tensor_intrinsics
from costmodel.tvm.meta_schedule.folders import open_database

TRIALS = 40
FAMILIES = (
    *("matmul", "conv2d", "depthwise_conv2d", "batch_matmul", "softmax", "awkward", "conv2d", "dense"),
    *("depthwise_conv2d", "matmul", "layer_norm", "conv2d", "batch_matmul", "pool2d", "awkward", "reduce"),
)
SIDES = (32, 48, 64, 80, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 1024)
PIXELS = (7, 14, 16, 20, 28, 32, 36, 40, 48, 56, 64, 112)
CHANNELS = (16, 24, 32, 48, 64, 96, 128, 144, 192, 256, 384, 512)


def draw(family: str, rng: random.Random) -> tuple[str, dict[str, Any]]:
    pick = rng.choice
    sides, tail = {axis: pick(SIDES) for axis in "nmk"}, pick([{}, {}, {"bias": True, "activation": "relu"}])
    size, kernel = pick(PIXELS), pick([1, 3, 3, 3, 5] if family == "conv2d" else [3, 3, 3, 5])
    image = {"n": 1, "h": size, "w": size, "kernel": kernel, "stride": pick([1, 1, 1, 2]), "padding": kernel // 2}
    image["layout"] = pick(["NHWC", "NHWC", "NHWC", "NCHW"])
    rows = pick(SIDES) * pick([1, 2, 4]), pick(SIDES) * pick([1, 2])
    return {
        "matmul": ("matmul", sides | tail),
        "awkward": ("matmul", {axis: rng.randrange(41, 600, 2) for axis in "nmk"}),
        "dense": ("dense", sides | {"n": pick([1, 8, 32, 64, 128])} | tail),
        "batch_matmul": ("batch_matmul", sides | {"batch": pick([4, 6, 8, 16, 24]), "transpose_b": rng.random() < 0.3}),
        "conv2d": ("conv2d", image | {"ci": pick(CHANNELS), "co": pick(CHANNELS)} | tail),
        "depthwise_conv2d": ("depthwise_conv2d", image | {"c": pick(CHANNELS)} | tail),
        "pool2d": ("pool2d", image | {"c": pick(CHANNELS), "kind": pick(["max", "avg"])}),
        "softmax": ("softmax", dict(zip("nm", rows))),
        "layer_norm": ("layer_norm", dict(zip("nm", rows))),
        "reduce": ("reduce", {"shape": rows, "axis": pick([0, 1]), "kind": pick(["sum", "max"])}),
    }[family]


def modules() -> Iterator[tuple[str, tvm.IRModule]]:
    """Workloads that take from some microseconds to some milliseconds. A third may not repack their weights."""
    rng, taken = random.Random(0), {metaschedule.graph(name).outputs[0].shape for name in metaschedule.WORKLOADS}
    for family in itertools.cycle(FAMILIES):
        while True:
            operator, arguments = draw(family, rng)
            try:
                graph = workload(operator, **arguments)
            except CostModelError:
                continue
            if 3e5 <= graph.flops <= 2.5e8 and graph.outputs[0].shape not in taken:
                break
        function, packed = export_workload(graph)["main"], rng.random() > 1 / 3
        function = function if packed else function.without_attr("layout_free_buffers")
        yield f"{graph.key} packed={packed}", tvm.IRModule({"main": function})


def time_batch(kernels: list[tuple[str, list[tuple[int, ...]]]]) -> list[float]:
    """Each kernel's least time in three rounds; one round is enough for those twenty times slower than the best."""

    @functools.cache
    def argument(position: int, shape: tuple[int, ...]) -> tvm.runtime.Tensor:  # a packed weight's shape varies
        return tvm.runtime.tensor(np.random.default_rng(position).random(shape, np.float32))

    def timer(path: str, shapes: list[tuple[int, ...]]) -> Callable[[], float]:
        module, arrays = tvm.runtime.load_module(path), [argument(*each) for each in enumerate(shapes)]
        evaluate = module.time_evaluator(module.entry_name, tvm.cpu(), number=1, min_repeat_ms=5)
        return lambda: evaluate(*arrays).mean

    timers = [timer(*kernel) for kernel in kernels]
    times = [each() for each in timers]
    for _ in range(2):
        times = [min(old, each()) if old < 20 * min(times) else old for old, each in zip(times, timers)]
    return times


@derived_object
class RoundRunner(PyRunner):
    """Times a batch in rounds, since a shared machine's speed can halve for seconds at a time."""

    def __init__(self) -> None:
        self.pool = PopenPoolExecutor(1, timeout=120, maximum_process_uses=16)

    def run(self, runner_inputs: list[RunnerInput]) -> list[LocalRunnerFuture]:
        kernels = [
            (str(each.artifact_path), [tuple(map(int, info.shape)) for info in each.args_info])
            for each in runner_inputs
        ]
        try:
            return [LocalRunnerFuture([seconds]) for seconds in self.pool.submit(time_batch, kernels).result()]
        except (TimeoutError, ChildProcessError) as error:
            return [LocalRunnerFuture(error_message=repr(error)) for _ in kernels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="x86-metaschedule")
    parser.add_argument("--workloads", type=int, default=32)
    options = parser.parse_args()
    metaschedule.prepare()
    database, runner = open_database(options.folder), RoundRunner()
    tools = {"builder": Builder(metaschedule.CORES), "runner": runner, "database": database}
    missing = ((n, name, module) for n, (name, module) in enumerate(modules()) if not database.has_workload(module))
    for number, name, module in itertools.islice(missing, options.workloads):
        search = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=80, genetic_num_iters=4, eps_greedy=0.2
        )
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as logs, without_tensor_intrinsics():
            meta_schedule.tune_tir(
                module, metaschedule.target(), logs, TRIALS, cost_model=CostModel(options.model, learn=False),
                strategy=search, seed=number + 1, num_tuning_cores=metaschedule.CORES, **tools,
            )  # fmt: skip
        print(f"{number:4}{time.perf_counter() - start:5.0f} s  {name}", flush=True)
    runner.pool.shutdown()


if __name__ == "__main__":
    main()
