"""Tuning, beside MetaSchedule. Each mode prints a line of JSON a workload, then one that sums them up.

python benchmarks/tuning.py kernels [WORKLOAD...]   both tuners from a cold start; both best kernels retimed alike
python benchmarks/tuning.py search [WORKLOAD...]    the searches at equal model evaluations, and at equal time
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import metaschedule as peer
import numpy as np

from costmodel import Record, read_log

RETIMINGS = 3


def tune_ours(name: str, options: argparse.Namespace) -> tuple[Record, dict[str, Any]]:
    """The command, timed from outside: Python's start, XLA's compilation, building and measuring all count."""
    operator, arguments = peer.WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        words = [operator, *(f"{key}={value}" for key, value in arguments.items()), "-o", folder, "--json"]
        for flag in ("trials", "packing", "model", "seed", "search"):
            words += [f"--{flag}", str(getattr(options, flag))] if getattr(options, flag) is not None else []
        cache = {} if options.warm else {"XDG_CACHE_HOME": folder}
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "costmodel", "tune", *words],
            env=os.environ | cache,
            stdout=subprocess.DEVNULL,
            check=True,
        )
        seconds, records = time.perf_counter() - start, list(read_log(Path(folder, "records.json")))
    best = records[np.nanargmin([record.time for record in records])]
    failed = sum(bool(record.error) for record in records)
    return best, {"trials": len(records), "failed": failed, "seconds": seconds, "tuner_ms": 1e3 * best.time}


def retime_ours(record: Record) -> float:
    """As the peer's kernel is called: on arrays that exist already, with any weights packed already."""
    from costmodel.formats.catalog import Catalog
    from costmodel.measure.kernel import build
    from costmodel.measure.worker import aligned, pointers

    kernel, rng = build(Catalog().schedule(record)), np.random.default_rng(0)
    arrays = [aligned(tensor.shape, np.dtype("float32")) for tensor in (*kernel.graph.inputs, *kernel.graph.outputs)]
    for array in arrays:
        array[...] = rng.uniform(-1, 1, array.shape)
    inputs = [getattr(each, "array", each) for each in kernel.pack(*arrays[:-1])]
    function, arguments = kernel._library[kernel.name], pointers([*inputs, arrays[-1]])
    return peer.retime(lambda: function(*arguments))[0]


def kernels(name: str, options: argparse.Namespace) -> dict[str, Any]:
    record, ours = tune_ours(name, options)
    if not options.peer_trials:
        return {"ours": ours | {"ms": peer.isolated(retime_ours, record)}}
    tuned = peer.isolated(peer.tune, name, options.peer_trials, options.packing == "ahead", options.seed)
    pairs = [
        (peer.isolated(retime_ours, record), peer.isolated(peer.retime_modules, tuned.module)[0])
        for _ in range(RETIMINGS)
    ]
    our_ms, their_ms = map(statistics.median, zip(*pairs))
    theirs = {"trials": tuned.trials, "seconds": tuned.seconds, "tuner_ms": tuned.best_ms, "ms": their_ms}
    ratios = {"kernel_ratio": our_ms / their_ms, "wall_ratio": ours["seconds"] / tuned.seconds}
    return {"ours": ours | {"ms": our_ms}, "metaschedule": theirs} | ratios


def sum_up_kernels(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Ratios are ours over theirs, so lower is better."""
    seconds = sum(row["ours"]["seconds"] for row in rows)
    if "metaschedule" not in rows[0]:
        return {"seconds": seconds}
    ratios = [row["kernel_ratio"] for row in rows]
    wall = seconds / sum(row["metaschedule"]["seconds"] for row in rows)
    mean = statistics.geometric_mean(ratios)
    met = mean <= 1 and max(ratios) <= 1.3 and wall <= 1 / 3
    return {"kernel_ratio": mean, "worst_kernel_ratio": max(ratios), "wall_ratio": wall, "floors_met": met}


def search(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Mean best score over seeds. Every method has its program compiled first, and lowers its sketches anew."""
    from costmodel.hardware.host import host_hardware, host_target
    from costmodel.model.model import load_model
    from costmodel.search.methods import DESCENDING, EVALUATIONS, METHODS
    from costmodel.search.objective import Objective
    from costmodel.search.pool import Pool
    from costmodel.search.sketching.space import Space

    graph, model, target = (
        peer.graph(name),
        load_model(options.model or "x86"),
        host_target(2 * (options.packing == "ahead")),
    )

    def run(method: str, evaluations: int, seed: int) -> tuple[float, float]:
        space = Space(graph, target)
        objective = Objective(model, host_hardware(), [space], descends=method in DESCENDING)
        pool, start = Pool(space, objective, evaluations, np.random.default_rng(seed)), time.perf_counter()
        METHODS[method](pool)
        return pool.best(1)[0].score, time.perf_counter() - start

    def averaged(method: str, evaluations: int) -> dict[str, float]:
        score, seconds = np.mean([run(method, evaluations, options.seed + n) for n in range(options.seeds)], axis=0)
        return {"evaluations": evaluations, "score": round(score, 4), "seconds": round(seconds, 3)}

    budget, methods = options.evaluations or EVALUATIONS, ("gradient", "evolution", "random")
    for method in methods[:2]:
        run(method, 64, 0)
    equal = {method: averaged(method, budget) for method in (*methods, "hybrid")}
    scaled = {method: round(budget * equal["gradient"]["seconds"] / equal[method]["seconds"]) for method in methods[1:]}
    timed = {"gradient": equal["gradient"]} | {method: averaged(method, count) for method, count in scaled.items()}
    return {"equal_evaluations": equal, "equal_time": timed}


def sum_up_search(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """On how many workloads gradient search is ahead of both rivals, level with the better one, and behind."""
    summary = {}
    for basis in ("equal_evaluations", "equal_time"):
        scores = [{method: result["score"] for method, result in row[basis].items()} for row in rows]
        leads = np.array([each["gradient"] - max(each["evolution"], each["random"]) for each in scores])
        summary[basis] = {"ahead": int(sum(leads > 0)), "level": int(sum(leads == 0)), "behind": int(sum(leads < 0))}
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["kernels", "search"])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(peer.WORKLOADS))
    parser.add_argument("--model", help="a model file; by default the bundled starter")
    parser.add_argument("--packing", choices=["ahead", "none"], default="ahead", help="of weights, on both sides")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--peer-trials", type=int, default=192, help="0 leaves MetaSchedule out")
    parser.add_argument("--search", help="the tuner's method, if not its default")
    parser.add_argument("--warm", action="store_true", help="let our tuner use its cache of XLA compilations")
    parser.add_argument("--evaluations", type=int, help="by default, those of one round of tuning")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(peer.WORKLOADS):
        parser.error(f"no workload {unknown.pop()!r}")
    measure, sum_up = {"kernels": (kernels, sum_up_kernels), "search": (search, sum_up_search)}[options.mode]
    rows = []
    for name in options.workloads or peer.WORKLOADS:
        rows.append({"workload": name} | measure(name, options))
        print(json.dumps(rows[-1]), flush=True)
    print(json.dumps({"workloads": len(rows)} | sum_up(rows)))


if __name__ == "__main__":
    main()
