"""Schedules scored a second, beside TVM's MetaSchedule and the last release on the same cores.

    python benchmarks/throughput.py [CASE...] [--data DATA] [--seeds N] [--short] [--json]

  summary    the main ratios of `sketch`, `mixed`, `logs` and `commands`, in about five minutes
  sketch     one sketch that is already lowered: scores, gradients and small batches
  mixed      `sample_schedules`, then `predict_schedules`, over all the sketches of a new shape
  search     `find_schedules(method="random")` over all sketches
  logs       whole commands on logs shaped like TenSet's, and the memory at ten times as many
  commands   whole commands on the logs in DATA, which holds the `cpu`, `roller` and `public` sets
  scores     how far the shipped models' scores on DATA's test lists are from the last release's

`--short` compares with the last release in about three minutes, without MetaSchedule. It runs `sketch` on one workload
with the shipped model, `mixed` on two operators, and the quicker `commands`.

MetaSchedule scores candidates that are already built. The `fast` recipe is trained on the bundled measurements: the
weights do not affect the speed. TVM v0.8 has no wheel, so it cannot run beside the commands.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import metaschedule as peer
import numpy as np
import one_sketch
import release
from processes import timed

import costmodel

Rows = Iterator[dict[str, Any]]
SAMPLED, EVALUATIONS, TASKS = 4000, 100_000, 12
_IMAGE = {"n": 1, "kernel": 3, "padding": 1}
SHAPES: dict[str, list[dict[str, int]]] = {
    "matmul": [
        {"n": n, "m": m, "k": k} for n, m, k in ((512, 512, 512), (384, 768, 256), (128, 1000, 2048), (640, 96, 320))
    ],
    "batch_matmul": [
        {"batch": b, "n": n, "m": n, "k": k} for b, n, k in ((12, 128, 64), (16, 256, 32), (8, 384, 96), (4, 64, 80))
    ],
    "conv2d": [_IMAGE | {"h": h, "w": h, "ci": c, "co": c} for h, c in ((56, 64), (28, 128), (14, 256), (112, 32))],
    "depthwise_conv2d": [_IMAGE | {"h": h, "w": h, "c": c} for h, c in ((56, 128), (28, 192), (14, 576), (112, 32))],
    "pool2d": [_IMAGE | {"h": h, "w": h, "c": c} for h, c in ((56, 128), (112, 64), (28, 256), (36, 192))],
    "softmax": [{"n": n, "m": m} for n, m in ((1024, 1024), (384, 512), (1536, 128), (64, 1000))],
    "layer_norm": [{"n": n, "m": m} for n, m in ((512, 768), (128, 1024), (384, 512), (2048, 256))],
}  # fmt: skip
"""The first shape of each operator compiles, and each seed times one of the others."""
SHORT_CASES = ("sketch", "mixed", "commands")
SHORT_OPERATORS = ("conv2d", "softmax")
SHORT_COMMANDS = ("help", "tiling", "rank-1000", "features-cpu")


def sample_and_score(operator: str, seeds: int) -> list[float]:
    model, rates = costmodel.load_model("x86"), []
    for seed, shape in enumerate(SHAPES[operator][: seeds + 1]):
        start = time.perf_counter()
        schedules = costmodel.sample_schedules(costmodel.workload(operator, **shape), "llvm", SAMPLED, seed)
        model.predict_schedules(schedules)
        rates.append(len(schedules) / (time.perf_counter() - start))
    return rates[1:]


def search(name: str, path: str, seeds: int) -> list[float]:
    """Evaluations a second. The first search compiles; each later one samples and lowers afresh."""
    from costmodel.search.methods import METHODS, random_search

    model, hardware, rates, spent = costmodel.load_model(path), costmodel.load_hardware("epyc-zen3"), [], []

    def counted(pool: Any) -> None:  # a small space runs out before the budget does
        random_search(pool)
        spent.append(pool.spent)

    METHODS["random"] = counted
    for seed in range(seeds + 1):
        start = time.perf_counter()
        costmodel.find_schedules(peer.graph(name), model, hardware, method="random", evaluations=EVALUATIONS, seed=seed)
        rates.append(spent[-1] / (time.perf_counter() - start))
    return rates[1:]


def write_sampled_logs(folder: Path) -> None:
    """A log for each of `TASKS` tasks, taken evenly from those of the demo that have enough schedules."""
    tasks, written = costmodel.read_tasks(costmodel.unpack_demo(folder)), 0
    step = len(tasks) // TASKS
    for task in (task for first in range(step) for task in tasks[first::step]):
        schedules = costmodel.sample_schedules(task.graph, task.target, SAMPLED)
        if len(schedules) == SAMPLED:
            costmodel.write_log(folder / "logs" / f"{written:02}.json", map(costmodel.Record.of, schedules))
            if (written := written + 1) == TASKS:
                return


def train_fast(folder: Path) -> str:
    tasks = costmodel.unpack_demo(folder)
    costmodel.train(folder / "train", tasks=tasks, config="fast", output=folder / "fast")
    return str(folder / "fast")


def shipped_scores(data: Path) -> dict[str, np.ndarray]:
    """The loop-nest models' scores of each machine's test list, with NaN for an invalid schedule."""
    machines = {"epyc-zen3": ("x86", "cpu"), **dict.fromkeys(("v100", "k80", "mi50"), ("gpu", "roller"))}
    scores = {}
    for machine, (model, folder) in machines.items():
        lists = data / folder / f"splits/{machine}-test.txt"
        rows = costmodel.rank(model, lists=lists, tasks=data / folder / "network_info/all_tasks.pkl")
        scores[machine] = np.array([row["score"] for row in rows], float)
    return scores


class Benchmark:
    def __init__(self, scratch: Path, data: Path | None, seeds: int, short: bool) -> None:
        self.scratch, self.data, self.seeds, self.short = scratch, data, seeds, short
        self.sides = {"release": release.install(scratch / "release"), "ours": release.install(scratch / "ours", None)}
        self.theirs = cache(lambda name: peer.isolated(one_sketch.theirs, name))

    @cached_property
    def models(self) -> dict[str, str]:
        return {"fast": release.call(self.sides["release"], train_fast, self.scratch / "demo"), "default": "x86"}

    def summary(self) -> Rows:
        ours = partial(release.call, self.sides["ours"])
        yield from self._beside_metaschedule("sketch", lambda name: ours(one_sketch.score_rate, name, "x86"))
        yield from self._beside_metaschedule(
            "mixed", lambda name: statistics.median(ours(sample_and_score, name, self.seeds))
        )
        yield self._command("features-sampled", self._sampled_features)
        yield self._command("rank-1000", self._commands["rank-1000"], first_runs=self.seeds)

    def sketch(self) -> Rows:
        if self.short:
            for side, installed in self.sides.items():
                found = release.call(installed, one_sketch.ours, "matmul", "x86")
                yield {"workload": "matmul", "recipe": "default", "side": side} | found
            return
        for name in one_sketch.WORKLOADS:
            for recipe, path in self.models.items():
                for side, installed in self.sides.items():
                    found = release.call(installed, one_sketch.ours, name, path)
                    ratios = {"metaschedule": self.theirs(name), "ratio": found["score"] / self.theirs(name)}
                    yield {"workload": name, "recipe": recipe, "side": side} | ratios | found

    def mixed(self) -> Rows:
        means, medians = [], {}
        for operator in SHORT_OPERATORS if self.short else SHAPES:
            rates = {side: release.call(at, sample_and_score, operator, self.seeds) for side, at in self.sides.items()}
            ratios = [ours / theirs for ours, theirs in zip(rates["ours"], rates["release"])]
            means.append(statistics.geometric_mean(ratios))
            medians[operator] = statistics.median(rates["ours"])
            yield {"operator": operator} | rates | {"ratios": ratios, "ratio": means[-1]}
        yield {"operator": "all", "ratio": statistics.geometric_mean(means)}
        if not self.short:
            yield from self._beside_metaschedule("mixed", medians.__getitem__)

    def _beside_metaschedule(self, case: str, rate_of: Callable[[str], float]) -> Rows:
        """Our rate and MetaSchedule's for each of three operators, and the geometric mean of the ratios."""
        ratios = []
        for name in one_sketch.WORKLOADS:
            ours, theirs = rate_of(name), self.theirs(name)
            ratios.append(ours / theirs)
            yield {"case": case, "operator": name, "ours": ours, "metaschedule": theirs, "ratio": ratios[-1]}
        yield {"case": case, "operator": "geometric mean", "ratio": statistics.geometric_mean(ratios)}

    def search(self) -> Rows:
        for recipe, path in self.models.items():
            means = []
            for name in peer.WORKLOADS:
                rates = release.call(self.sides["ours"], search, name, path, self.seeds)
                means.append(statistics.geometric_mean(rates) / self.theirs(name))
                row = {"workload": name, "recipe": recipe, "metaschedule": self.theirs(name)}
                yield row | {"ours": rates, "ratio": means[-1]}
            yield {"workload": "all", "recipe": recipe, "ratio": statistics.geometric_mean(means)}

    @cached_property
    def _sampled_features(self) -> list:
        """The command that featurises the sampled logs, which this writes."""
        folder = self.scratch / "sampled"
        release.call(self.sides["ours"], write_sampled_logs, folder)
        return ["features", folder / "logs", "--tasks", folder / "tasks.pkl", "-o", self.scratch / "out"]

    def logs(self) -> Rows:
        yield self._command("features-sampled", self._sampled_features)
        folder, out = self.scratch / "sampled", self.scratch / "out"
        tasks = ["--tasks", folder / "tasks.pkl"]
        for copy in range(10):
            for log in (folder / "logs").iterdir():
                (new := folder / "tenfold" / str(copy) / log.name).parent.mkdir(parents=True, exist_ok=True)
                new.write_bytes(log.read_bytes())
        for words in (["features", "-o", out], ["dataset", "-o", self.scratch / "set"], ["rank", "x86", "--json"]):
            found = timed(
                [*words, folder / "tenfold", *tasks], self.scratch / "features-sampled-ours", self.sides["ours"]
            )
            yield {"command": words[0], "records": 10 * TASKS * SAMPLED} | found
        words = ["features", "-o", out, folder / "tenfold", *tasks]
        found = timed(words, self.scratch / "features-sampled-release", self.sides["release"])
        yield {"command": "the release's features", "records": 10 * TASKS * SAMPLED} | found

    @property
    def _commands(self) -> dict[str, list]:
        assert self.data is not None
        cpu, roller, out = self.data / "cpu", self.data / "roller", self.scratch / "out"
        cpu_tasks, gpu_tasks = (["--tasks", each / "network_info/all_tasks.pkl"] for each in (cpu, roller))
        log, workloads = self.data / "public/ansor/x86_conv2d_1k.json.xz", release.ROOT / "tests/data/workloads.py"
        return {
            "help": ["--help"],
            "tiling": ["tiling", "softmax", "n=128", "m=1000"],
            "rank-1000": ["rank", "x86", log, "--workloads", workloads.resolve(), "--json"],
            "features-cpu": ["features", cpu / "measure_records", *cpu_tasks, "-o", out],
            "rank-cpu": ["rank", "x86", cpu / "measure_records", *cpu_tasks, "--json"],
            "features-v100": ["features", roller / "measure_records/v100", *gpu_tasks, "-o", out],
            "demo": ["demo"],
        }

    def commands(self) -> Rows:
        if self.data is None:
            return
        for name in SHORT_COMMANDS if self.short else self._commands:
            yield self._command(name, self._commands[name])

    def scores(self) -> Rows:
        if self.data is None:
            return
        theirs, ours = (release.call(installed, shipped_scores, self.data) for installed in self.sides.values())
        for machine in ours:
            moved = np.abs(np.nan_to_num(ours[machine]) - np.nan_to_num(theirs[machine]))
            yield {"machine": machine, "largest": moved.max(), "share_within_1e-4": np.mean(moved <= 1e-4)}

    def _command(self, name: str, words: list, first_runs: int = 1) -> dict[str, Any]:
        """The median of `first_runs` runs with an empty cache, then that of `seeds` more. The sides take turns."""
        row: dict[str, Any] = {"command": name}
        caches = {side: self.scratch / f"{name}-{side}" for side in self.sides}
        for run, count in (("first", first_runs), ("second", self.seeds)):
            rounds = []
            for _ in range(count):
                if run == "first":
                    for folder in caches.values():
                        shutil.rmtree(folder, ignore_errors=True)
                rounds.append({side: timed(words, caches[side], at) for side, at in self.sides.items()})
            for side in self.sides:
                row[f"{side}_{run}"] = sorted((each[side] for each in rounds), key=itemgetter("seconds"))[count // 2]
            row[f"speedup_{run}"] = row[f"release_{run}"]["seconds"] / row[f"ours_{run}"]["seconds"]
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = ("sketch", "mixed", "search", "logs", "commands", "scores")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default, all but summary")
    parser.add_argument("--data", type=lambda text: Path(text).resolve())
    parser.add_argument("--seeds", type=int, default=3, choices=(1, 2, 3))
    parser.add_argument("--short", action="store_true", help="a small part of sketch, mixed and commands")
    parser.add_argument("--json", action="store_true", help="end with a line that holds every figure, unrounded")
    options = parser.parse_args()
    offered = SHORT_CASES if options.short else cases
    known = offered if options.short else ("summary", *cases)
    if set(options.cases) - set(known) or ({"summary", "commands"} & set(options.cases) and not options.data):
        parser.error(f"choose from {', '.join(known)}; summary and commands need --data")
    results: dict[str, list[dict[str, Any]]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(Path(scratch), options.data, options.seeds, options.short)
        for case in options.cases or offered:
            for row in getattr(benchmark, case)():
                results.setdefault(case, []).append(row)
                rounded = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.3g}"))
                print(case, json.dumps(rounded), flush=True)
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
