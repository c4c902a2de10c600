"""Candidates scored a second, beside TVM's MetaSchedule on the same cores.

    python benchmarks/throughput.py [--model FILE] [--json]

Ours runs from integer knobs on the host to scores on the host; MetaSchedule's from candidates that are already built.
Without --model, the `fast` recipe is trained on the bundled measurements: the weights do not affect the speed.
"""

import argparse
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import metaschedule as peer
import numpy as np

import costmodel

WORKLOADS = ("matmul", "conv2d")
BATCHES = (1, 16, 256, 4096, 65536)


def rate(call: Callable[[], Any], count: int, seconds: float = 1.0) -> float:
    """Items a second: the median over at least three calls, after one to warm up."""
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return count / statistics.median(times)


def theirs(name: str, count: int = 256) -> dict[str, float]:
    from tvm.s_tir import meta_schedule as ms

    from costmodel.tvm import without_tensor_intrinsics

    with without_tensor_intrinsics():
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
    return {
        "features": rate(lambda: extractor.extract_from(context, candidates), len(candidates)),
        "score": rate(lambda: model.predict(context, candidates), len(candidates)),
    }


def sketch_of(name: str) -> costmodel.Sketch:
    """SSRSRS tiling into a local buffer, with any padding computed inside the parallel loop."""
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


def ours(name: str, path: str, thorough: bool) -> dict[str, Any]:
    start = time.perf_counter()
    import jax

    from costmodel.features import extract
    from costmodel.features.batching import in_chunks

    model, sketch = costmodel.load_model(path), sketch_of(name)
    knobs, predict = costmodel.sample_knobs(sketch, max(BATCHES), 0), partial(model.predict, sketch)
    predict(knobs[:4096])
    found: dict[str, Any] = {"cold_seconds": time.perf_counter() - start}
    found["score"] = rate(lambda: predict(knobs), len(knobs))
    kernel = model.kernel(sketch)

    @jax.jit
    def with_gradient(kernel: Any, tables: Any, columns: Any) -> Any:
        scores, back = jax.vjp(lambda columns: kernel(tables, columns).score, columns)
        return scores, back(jax.numpy.ones_like(scores))[0].T

    gradient = partial(in_chunks, partial(with_gradient, kernel), sketch.tables)
    found["gradient"] = rate(lambda: gradient(knobs[:16384]), 16384)
    found["sign_agreement"] = sign_agreement(sketch, knobs[:512], gradient(knobs[:512])[1], predict)
    if not thorough:
        return found
    features = partial(in_chunks, partial(extract.rows, model.features, model.machine(sketch)), sketch.tables)
    found["features"] = rate(lambda: features(knobs[:16384]), 16384)
    found["by_batch"] = {size: rate(partial(predict, knobs[:size]), size, 0.3) for size in BATCHES[:-1]} | {
        len(knobs): found["score"]
    }
    for count in (100_000, 1_000_000):
        many, start = np.resize(knobs, (count, knobs.shape[1])), time.perf_counter()
        predict(many)
        found[f"seconds_for_{count}"] = time.perf_counter() - start
    found["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    rows, mask, _ = features(knobs[:512])
    columns, network = jax.device_put((rows.T, mask.T)), jax.jit(model.design.scores)
    flops = 2 * mask.size * sum(array.size for key, array in model.weights.items() if key.endswith("kernel"))
    found["network_gflops"] = rate(lambda: network(model.weights, *columns).block_until_ready(), flops) / 1e9
    square = np.ones((1024, 1024), np.float32)
    found["matmul_gflops"] = rate(lambda: square @ square, 2 * 1024**3) / 1e9
    return found


def train_fast(folder: str) -> str:
    tasks = costmodel.unpack_demo(folder)
    costmodel.train(Path(folder, "train"), tasks=tasks, config="fast", output=Path(folder, "fast"))
    return str(Path(folder, "fast"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a model trained by the `fast` recipe")
    parser.add_argument("--json", action="store_true", help="end with a line that maps each workload to its figures")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        fast = options.model or peer.isolated(train_fast, folder)
        for name in WORKLOADS:
            base, own, default = (
                peer.isolated(theirs, name),
                peer.isolated(ours, name, fast, True),
                peer.isolated(ours, name, "x86", False),
            )
            ratios = {"ratio": own["score"] / base["score"], "default_ratio": default["score"] / base["score"]}
            results[name] = ratios | {"fast": own, "default": default, "metaschedule": base}
            print(f"{name}: {ratios['ratio']:.0f} times MetaSchedule; default recipe {ratios['default_ratio']:.0f}")
            for side in ("metaschedule", "fast", "default"):
                print(
                    f"  {side}:",
                    json.dumps(
                        json.loads(json.dumps(results[name][side]), parse_float=lambda x: float(f"{float(x):.3g}"))
                    ),
                    flush=True,
                )
    print(f"geometric mean: {statistics.geometric_mean(each['ratio'] for each in results.values()):.0f} times")
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
