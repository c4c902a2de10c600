"""MetaSchedule with our pretrained model for 64 trials, against its default for 128.

    python benchmarks/tvm_tuning.py results.jsonl             # whatever is missing of six workloads and three seeds
    python benchmarks/tvm_tuning.py results.jsonl --pairs 1   # only the next one
    python benchmarks/tvm_tuning.py results.jsonl --pairs 0   # only the summary

A pair tunes one workload with one seed on both sides, back to back, retimes the two winners in turn, and appends a
line. Both sides have the same builder and runner, and consider as many candidates: the default in two batches of 64
from its population of 512, ours in four batches of 16 from a population of 256.
"""

import argparse
import json
import logging
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import metaschedule

TRIALS = {"default": 128, "ours": 64}
SEEDS = (0, 1, 2)


def tune(name: str, seed: int, side: str, tools: dict[str, Any]) -> tuple[str, dict[str, float]]:
    import tvm
    from tvm.s_tir import meta_schedule

    from costmodel.tvm import CostModel

    module, target, start = metaschedule.module(name), metaschedule.target(), time.perf_counter()
    if side == "ours":
        strategy = meta_schedule.search_strategy.EvolutionarySearch(population_size=256)
        model = CostModel("x86-metaschedule", seed=seed)
        tools = tools | {"cost_model": model, "num_trials_per_iter": 16, "strategy": strategy}
    with tempfile.TemporaryDirectory() as folder:
        database = meta_schedule.tune_tir(
            module, target, folder, TRIALS[side], seed=seed + 1, num_tuning_cores=metaschedule.CORES, **tools
        )
        best = meta_schedule.tir_integration.compile_tir(database, module, target)
        return tvm.ir.save_json(best.mod), {"trials": len(database), "seconds": round(time.perf_counter() - start, 1)}


def retime(modules: dict[str, str]) -> dict[str, float]:
    rounds = [{side: metaschedule.retime_module(text) for side, text in modules.items()} for _ in range(2)]
    return {side: min(each[side] for each in rounds) for side in modules}


def run(pairs: list[tuple[str, int]], results: Path) -> None:
    import numpy as np
    import tvm
    from tvm.s_tir import meta_schedule

    from costmodel.tvm import Builder, without_tensor_intrinsics

    if tvm.target.codegen.target_has_features("avx512f", metaschedule.target()):
        import tvm.s_tir.tensor_intrin
    logging.getLogger("tvm.s_tir.meta_schedule").setLevel(logging.ERROR)
    timing = meta_schedule.runner.EvaluatorConfig(number=1, repeat=1, min_repeat_ms=40)
    runner = meta_schedule.runner.LocalRunner(evaluator_config=timing)
    tools = {"builder": Builder(metaschedule.CORES), "runner": runner}
    for name, seed in pairs:
        np.random.seed(seed)  # the default's first predictions come from NumPy's global generator
        with without_tensor_intrinsics():
            tuned = {side: tune(name, seed, side, tools) for side in sorted(TRIALS, reverse=seed % 2 == 1)}
        times = metaschedule.isolated(retime, {side: module for side, (module, _) in tuned.items()})
        line = {"workload": name, "seed": seed} | {side: tuned[side][1] | {"ms": times[side]} for side in TRIALS}
        with results.open("a") as file:
            print(json.dumps(line), file=file)


def read(results: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--pairs", type=int, help="stop after this many")
    parser.add_argument("--only", nargs="+", choices=list(metaschedule.WORKLOADS), default=list(metaschedule.WORKLOADS))
    options = parser.parse_args()
    done = {(line["workload"], line["seed"]) for line in read(options.results)}
    if pairs := [(name, seed) for seed in SEEDS for name in options.only if (name, seed) not in done][: options.pairs]:
        run(pairs, options.results)
    lines = read(options.results)
    print(f"{'workload':14}{'seed':>5}{'default ms':>12}{'ours ms':>10}{'speed-up':>10}{'default s':>11}{'ours s':>8}")
    for line in lines:
        default, ours = line["default"], line["ours"]
        print(
            f"{line['workload']:14}{line['seed']:5}{default['ms']:12.3f}{ours['ms']:10.3f}"
            f"{default['ms'] / ours['ms']:10.2f}{default['seconds']:11.0f}{ours['seconds']:8.0f}"
        )
    if lines:
        mean = statistics.geometric_mean(line["default"]["ms"] / line["ours"]["ms"] for line in lines)
        print(
            f"geometric mean speed-up {mean:.2f}, over {len(lines)} of {len(SEEDS) * len(metaschedule.WORKLOADS)} pairs"
        )


if __name__ == "__main__":
    main()
