"""The single-sketch case of `throughput.py`, through public names alone, so that any release can run it.

Ours runs from integer knobs on the host to results on the host; MetaSchedule's from candidates that are already built.
"""

import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import metaschedule as peer
import numpy as np

import costmodel

WORKLOADS = ("matmul", "conv2d", "softmax")
BATCHES = (1, 16, 256, 4096)
_MANY, _CHUNK = 65536, 512


def rate(call: Callable[[], Any], count: int, seconds: float = 1.0) -> float:
    """Items a second: the median over at least three calls, after one to warm up."""
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return count / statistics.median(times)


def theirs(name: str, count: int = 256) -> float:
    """MetaSchedule's features and score."""
    from tvm.s_tir import meta_schedule as ms

    from costmodel.tvm import without_tensor_intrinsics

    peer.prepare()
    with without_tensor_intrinsics():  # which take a minute to define, and which these workloads do not use
        context = ms.TuneContext(
            peer.module(name, packed=False), target=peer.target(), space_generator="post-order-apply",
            search_strategy="replay-trace", num_threads=peer.CORES, rand_state=1,
        )  # fmt: skip
        context.pre_tuning(max_trials=count, num_trials_per_iter=count, design_spaces=context.generate_design_space())
        candidates = context.generate_measure_candidates()
    extractor = ms.feature_extractor.PerStoreFeature()
    model = ms.cost_model.XGBModel(extractor=extractor, num_warmup_samples=0, num_tuning_cores=peer.CORES)
    times = np.random.default_rng(0).uniform(1, 2, len(candidates))  # the trees' speed does not depend on their labels
    model.update(context, candidates, [ms.runner.RunnerResult([float(each)], None) for each in times])
    return rate(lambda: model.predict(context, candidates), len(candidates))


def sketch_of(name: str) -> costmodel.Sketch:
    """SSRSRS tiling into a local buffer, with any padding computed inside the parallel loop.

    A softmax has no tiles, and gets the sketch that the rules make by default, which has six stores.
    """
    if name == "softmax":
        return costmodel.sketches(peer.graph(name), limit=1)[0]
    sketch = costmodel.Sketch(peer.graph(name))
    local = sketch.cache_write(name)
    spatial = [sketch.split(loop, None, None, None) for loop in sketch.loops(local) if not loop.reduce]
    reducing = [sketch.split(loop, None) for loop in sketch.loops(local) if loop.reduce]
    levels = (spatial, 0), (spatial, 1), (reducing, 0), (spatial, 2), (reducing, 1), (spatial, 3)
    sketch.reorder(*(parts[level] for axes, level in levels for parts in axes))
    outer = [sketch.follow_split(loop, parts[0], 2) for loop, parts in zip(sketch.loops(name), spatial)]
    sketch.reorder(*(parts[level] for level in range(3) for parts in outer))
    sketch.compute_at(local, outer[-1][1])
    if name == "conv2d":
        sketch.compute_at("padded", outer[-1][0])
    sketch.parallel(sketch.fuse(*(parts[0] for parts in outer)))
    sketch.vectorize(spatial[-1][3])
    sketch.vectorize(outer[-1][2])
    sketch.auto_unroll(spatial[0][0])
    return sketch


def sign_agreement(
    sketch: costmodel.Sketch, knobs: np.ndarray, slopes: np.ndarray, predict: Callable[..., Any]
) -> float:
    """How often the gradient's sign says whether raising one tile to its next valid size raises the score."""
    moved, origin = [], []
    for n, row in enumerate(knobs):
        for column, knob in enumerate(sketch.knobs):
            others = [row[k] for k, other in enumerate(sketch.knobs) if other.step == knob.step and k != column]
            room = (knob.extent or 0) // int(np.prod(others))
            if size := next((size for size in range(row[column] + 1, room + 1) if room % size == 0), None):
                moved.append(np.where(np.arange(len(row)) == column, size, row))
                origin.append((n, column))
    rows, columns = np.array(origin).T
    return float(np.mean((predict(np.array(moved)) > predict(knobs)[rows]) == (slopes[rows, columns] > 0)))


def score_rate(name: str, path: str) -> float:
    """The `score` of `ours` alone."""
    model, sketch = costmodel.load_model(path), sketch_of(name)
    return rate(partial(model.predict, sketch, costmodel.sample_knobs(sketch, _MANY, 0)), _MANY, 3.0)


def ours(name: str, path: str) -> dict[str, Any]:
    start = time.perf_counter()
    import jax

    model, sketch = costmodel.load_model(path), sketch_of(name)
    knobs, predict = costmodel.sample_knobs(sketch, _MANY, 0), partial(model.predict, sketch)
    predict(knobs[:4096])
    found: dict[str, Any] = {"cold_seconds": time.perf_counter() - start}
    found["score"] = rate(lambda: predict(knobs), len(knobs), 3.0)
    found["by_batch"] = {size: rate(partial(predict, knobs[:size]), size, 0.5) for size in BATCHES}
    found["ms_for_one"] = 1e3 / found["by_batch"][1]
    found["ms_for_one_in_jax"] = 1e3 / rate(lambda: float(model.score(sketch, knobs[0])), 1)

    @jax.jit
    def with_gradient(rows: Any) -> Any:
        scores, back = jax.vjp(partial(model.score, sketch), rows)
        return scores, back(jax.numpy.ones_like(scores))[0]

    chunks = np.split(knobs[:16384].astype(np.float32), 16384 // _CHUNK)
    slopes = np.asarray(with_gradient(chunks[0])[1])
    with ThreadPoolExecutor(peer.CORES) as threads:  # as `predict` shares out its chunks

        def gradients() -> None:
            list(threads.map(lambda rows: jax.device_get(with_gradient(rows)), chunks))

        # The two take turns, since the cores' speed changes from one second to the next.
        turns = [(rate(partial(predict, knobs[:16384]), 16384, 0), rate(gradients, 16384, 0)) for _ in range(5)]
    found["gradient"] = statistics.median(gradient for _, gradient in turns)
    found["gradient_cost"] = statistics.median(score / gradient for score, gradient in turns)
    found["sign_agreement"] = sign_agreement(sketch, knobs[:_CHUNK], slopes, predict)
    found["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return found
