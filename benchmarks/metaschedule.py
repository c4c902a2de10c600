"""The peer: TVM's MetaSchedule on six workloads, each written in TVM's own `te` beside our operator.

Import this before TVM. It holds the workloads, the tuner, and the one way in which both sides' kernels are retimed.
"""

import functools
import importlib
import logging
import multiprocessing
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from costmodel import Graph, Schedule, workload

CORES = len(os.sched_getaffinity(0))
os.environ.setdefault("TVM_NUM_THREADS", str(CORES))  # by default TVM takes every other processor

WORKLOADS: dict[str, tuple[str, dict[str, int]]] = {
    "matmul": ("matmul", {"n": 512, "m": 512, "k": 512}),
    "conv2d": ("conv2d", {"n": 1, "h": 56, "w": 56, "ci": 64, "co": 64, "kernel": 3, "padding": 1}),
    "depthwise": ("depthwise_conv2d", {"n": 1, "h": 56, "w": 56, "c": 128, "kernel": 3, "padding": 1}),
    "batch_matmul": ("batch_matmul", {"batch": 12, "n": 128, "m": 128, "k": 64}),
    "prime_matmul": ("matmul", {"n": 251, "m": 257, "k": 509}),
    "softmax": ("softmax", {"n": 1024, "m": 1024}),
}
OTHER_SHAPES: dict[str, tuple[str, dict[str, int]]] = {
    "matmul_2": ("matmul", {"n": 320, "m": 768, "k": 288}),
    "conv2d_2": ("conv2d", {"n": 1, "h": 28, "w": 28, "ci": 96, "co": 128, "kernel": 3, "padding": 1}),
    "depthwise_2": ("depthwise_conv2d", {"n": 1, "h": 28, "w": 28, "c": 240, "kernel": 5, "padding": 2}),
    "batch_matmul_2": ("batch_matmul", {"batch": 8, "n": 192, "m": 96, "k": 80}),
    "prime_matmul_2": ("matmul", {"n": 197, "m": 383, "k": 311}),
    "softmax_2": ("softmax", {"n": 768, "m": 1536}),
}
"""Kept for judging: no setting of the search, the tuner or the back end is chosen on them."""


def graph(name: str) -> Graph:
    """Our side of a workload."""
    operator, arguments = (WORKLOADS | OTHER_SHAPES)[name]
    return workload(operator, **arguments)


def module(name: str, packed: bool = True) -> Any:
    """TVM's side of a workload. If `packed`, it may lay the weights out as it likes, ahead of time."""
    import tvm
    from tvm import te

    operator, arguments = (WORKLOADS | OTHER_SHAPES)[name]

    def free(weight: Any) -> dict[str, Any] | None:
        return {"layout_free_placeholders": [weight]} if packed else None

    def pad(data: Any, by: int) -> Any:
        n, h, w, c = data.shape

        def element(b: Any, y: Any, x: Any, f: Any) -> Any:
            inside = te.all(y >= by, y < h + by, x >= by, x < w + by)
            return te.if_then_else(inside, data[b, y - by, x - by, f], 0.0)

        return te.compute((n, h + 2 * by, w + 2 * by, c), element, "padded")

    def matmul(n: int, m: int, k: int) -> list[Any]:
        a, b, r = te.placeholder((n, k), name="A"), te.placeholder((k, m), name="B"), te.reduce_axis((0, k), "k")
        return [a, b, te.compute((n, m), lambda i, j: te.sum(a[i, r] * b[r, j], r), "C", attrs=free(b))]

    def batch_matmul(batch: int, n: int, m: int, k: int) -> list[Any]:
        a, b = te.placeholder((batch, n, k), name="A"), te.placeholder((batch, k, m), name="B")
        r = te.reduce_axis((0, k), "k")
        out = te.compute((batch, n, m), lambda p, i, j: te.sum(a[p, i, r] * b[p, r, j], r), "C", attrs=free(b))
        return [a, b, out]

    def conv2d(n: int, h: int, w: int, ci: int, co: int, kernel: int, padding: int) -> list[Any]:
        data, weight = te.placeholder((n, h, w, ci), name="data"), te.placeholder((kernel, kernel, ci, co), name="W")
        padded, grow = pad(data, padding), 2 * padding - kernel + 1
        ry, rx, rc = (te.reduce_axis((0, size), axis) for size, axis in ((kernel, "ry"), (kernel, "rx"), (ci, "rc")))

        def element(b: Any, y: Any, x: Any, f: Any) -> Any:
            return te.sum(padded[b, y + ry, x + rx, rc] * weight[ry, rx, rc, f], [ry, rx, rc])

        return [data, weight, te.compute((n, h + grow, w + grow, co), element, "conv2d", attrs=free(weight))]

    def depthwise_conv2d(n: int, h: int, w: int, c: int, kernel: int, padding: int) -> list[Any]:
        data, weight = te.placeholder((n, h, w, c), name="data"), te.placeholder((kernel, kernel, c), name="W")
        padded, grow = pad(data, padding), 2 * padding - kernel + 1
        ry, rx = te.reduce_axis((0, kernel), "ry"), te.reduce_axis((0, kernel), "rx")

        def element(b: Any, y: Any, x: Any, f: Any) -> Any:
            return te.sum(padded[b, y + ry, x + rx, f] * weight[ry, rx, f], [ry, rx])

        return [data, weight, te.compute((n, h + grow, w + grow, c), element, "depthwise", attrs=free(weight))]

    def softmax(n: int, m: int) -> list[Any]:
        data, r, s = te.placeholder((n, m), name="data"), te.reduce_axis((0, m), "k"), te.reduce_axis((0, m), "k")
        peak = te.compute((n,), lambda i: te.max(data[i, r], r), "peak")
        exp = te.compute((n, m), lambda i, j: te.exp(data[i, j] - peak[i]), "exp")
        total = te.compute((n,), lambda i: te.sum(exp[i, s], s), "total")
        return [data, te.compute((n, m), lambda i, j: exp[i, j] / total[i], "softmax")]

    define: Any = {f.__name__: f for f in (matmul, batch_matmul, conv2d, depthwise_conv2d, softmax)}[operator]
    return tvm.IRModule({"main": te.create_prim_func(define(**arguments)).with_attr("global_symbol", "main")})


def target() -> Any:
    import tvm

    return tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": CORES})


class Tuned(NamedTuple):
    """The best schedule's module as JSON, its time as the tuner measured it, and the tuner's wall time."""

    module: str
    best_ms: float
    trials: int
    seconds: float


def prepare() -> None:
    """Before any tuning: define TVM's tensor intrinsics if this machine's rules use them, and ask for less logging."""
    import tvm

    if platform.machine() != "x86_64" or tvm.target.codegen.target_has_features("avx512f", target()):
        importlib.import_module("tvm.s_tir.tensor_intrin")
    logging.getLogger("tvm.s_tir.meta_schedule").setLevel(logging.ERROR)


@functools.cache
def tools() -> dict[str, Any]:
    """TVM's own runner, and a builder whose processes skip an import that can outlast the default's time-out."""
    from tvm.s_tir import meta_schedule

    from costmodel.tvm import Builder

    prepare()
    return {"builder": Builder(CORES), "runner": meta_schedule.runner.LocalRunner(), "num_tuning_cores": CORES}


def tune(name: str, trials: int, seed: int, **settings: Any) -> Tuned:
    """MetaSchedule with its defaults. `settings`, such as `cost_model`, go to `tune_tir`.

    Its time leaves out starting Python and defining TVM's tensor intrinsics, which can take a minute.
    """
    import tvm
    from tvm.s_tir import meta_schedule

    from costmodel.tvm import without_tensor_intrinsics

    settings, mod, start = tools() | settings, module(name), time.perf_counter()
    np.random.seed(seed)  # the default model's first predictions come from NumPy's global generator
    with tempfile.TemporaryDirectory() as folder, without_tensor_intrinsics():
        database = meta_schedule.tune_tir(mod, target(), folder, trials, seed=seed + 1, **settings)
        seconds, records = time.perf_counter() - start, database.get_all_tuning_records()
        best = min(statistics.mean(map(float, record.run_secs)) for record in records)
        schedule = meta_schedule.tir_integration.compile_tir(database, mod, target())
    return Tuned(tvm.ir.save_json(schedule.mod), 1e3 * best, len(records), seconds)


def retime(*calls: Callable[[], Any], seconds: float = 1.0) -> list[float]:
    """Milliseconds for each call: the median of its batches of about 20 ms, after a warm-up.

    The calls take turns, since a shared machine's speed can halve for seconds at a time.
    """

    def batch(call: Callable[[], Any], length: float) -> float:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < length:
            call()
            count += 1
        return elapsed / count

    for call in calls:
        batch(call, 0.2)
    rounds = [[batch(call, 0.02) for call in calls] for _ in range(round(seconds / 0.02))]
    return [1e3 * statistics.median(times) for times in zip(*rounds)]


def exported(schedule: Schedule) -> str:
    """One of our schedules, as a `Tuned.module`."""
    import tvm

    from costmodel.tvm import export_schedule

    return tvm.ir.save_json(export_schedule(schedule).mod)


def call_of(text: str) -> Callable[[], Any]:
    """A `Tuned.module` as the tuner ran it, with any weights already packed."""
    import tvm
    from tvm.s_tir.meta_schedule.arg_info import ArgInfo
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    mod = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(tvm.ir.load_json(text))
    rng = np.random.default_rng(0)
    shapes = [tuple(info.shape) for info in ArgInfo.from_prim_func(mod["main"])]
    arrays = [tvm.runtime.tensor(rng.uniform(-1, 1, shape).astype("float32")) for shape in shapes]
    return functools.partial(tvm.driver.build(mod, target=target())["main"], *arrays)


def isolated(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call in a fresh process, so that one side's threads, which spin and pin themselves, never slow the other's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args, **kwargs).result()
