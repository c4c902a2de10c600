"""Time random operators with the C back end, as training data for `x86` or as fresh tasks to judge it on.

    python measure_x86.py FOLDER --seed 1 --tasks 80 [--avx2] [--model x86]

A third of the operators have extents that few tiles divide, and a quarter have narrow types. A fifth of the schedules
get a tile that does not divide. With --model, half of each task's schedules are that model's favourites.
"""

import argparse
import itertools
import math
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import numpy as np

import costmodel as cm
from costmodel.hardware.origin import description
from costmodel.search import moves
from costmodel.search.sketching.knobs import domain_of

FAMILIES = (
    *("matmul", "conv2d", "depthwise_conv2d", "batch_matmul", "softmax", "dense", "conv2d", "pool2d"),
    *("matmul", "layer_norm", "conv2d", "batch_matmul", "reduce", "depthwise_conv2d", "dense", "conv3d", "matmul"),
)
SIDES = (32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 448, 640, 768)
PIXELS = (8, 10, 12, 16, 18, 20, 24, 30, 32, 36, 40, 48, 64, 96)
"""None of the CPU test list's or the benchmarks' image sizes."""
CHANNELS = (3, 8, 16, 24, 32, 48, 64, 96, 128, 144, 192, 256, 384)
TYPES = (*[{}] * 9, {"dtype": "float16"}, {"dtype": "int8"}, {"dtype": "int8", "out_dtype": "int32"})


def arguments(family: str, rng: random.Random) -> dict[str, Any]:
    odd = rng.random() < 1 / 3

    def pick(options: tuple[int, ...]) -> int:
        return rng.choice(options) + (rng.randrange(-3, 8) if odd and options[-1] > 8 and rng.random() < 0.7 else 0)

    sides, types = {axis: pick(SIDES) for axis in "nmk"}, rng.choice(TYPES)
    tail = types | rng.choice([{}, {}, {"bias": True}, {"bias": True, "activation": "relu"}])
    size, kernel = pick(PIXELS), rng.choice([1, 3, 3, 3, 5] if family == "conv2d" else [3, 3, 3, 5])
    image = {
        "n": rng.choice([1, 1, 1, 2, 4]),
        "h": size,
        "w": size,
        "kernel": kernel,
        "stride": rng.choice([1, 1, 1, 2]),
    }
    image["padding"] = rng.choice([0, kernel // 2, kernel // 2, kernel // 2])
    flat, channels = {"layout": rng.choice(["NHWC", "NHWC", "NCHW"])}, {"ci": pick(CHANNELS), "co": pick(CHANNELS[1:])}
    rows = pick(SIDES) * rng.choice([1, 2, 4, 8]), pick(SIDES) * rng.choice([1, 2, 4])
    floats = types if types == {"dtype": "float16"} else {}
    return {
        "matmul": sides | tail,
        "dense": sides | {"n": rng.choice([1, 8, 32, sides["n"], sides["n"]])} | tail,
        "batch_matmul": sides | {"batch": rng.choice([1, 2, 4, 6, 16]), "transpose_b": rng.random() < 0.5} | types,
        "conv2d": image | flat | channels | rng.choice([*[{}] * 6, {"groups": 4}, {"dilation": 2}]) | tail,
        "conv3d": image | channels | {"d": rng.choice([4, 6, 8]), "kernel": 3},
        "depthwise_conv2d": image | flat | {"c": pick(CHANNELS[1:])} | tail,
        "pool2d": image | flat | {"c": pick(CHANNELS[1:]), "kind": rng.choice(["max", "avg"])},
        "softmax": dict(zip("nm", rows)) | floats,
        "layer_norm": dict(zip("nm", rows)) | floats,
        "reduce": {"shape": rows, "axis": rng.choice([0, 1]), "kind": rng.choice(["sum", "max", "mean", "argmax"])},
    }[family]


def graphs(seed: int) -> Iterator[cm.Graph]:
    """Workloads that take from some microseconds to some milliseconds."""
    rng = random.Random(seed)
    for family in itertools.islice(itertools.cycle(FAMILIES), seed % len(FAMILIES), None):
        while True:
            try:
                graph = cm.workload(family, **arguments(family, rng))
            except cm.CostModelError:
                continue
            if 1e5 <= graph.flops <= (1.2e8 if "matmul" in family or "conv" in family or family == "dense" else 2e7):
                yield graph
                break


def uneven(schedule: cm.Schedule, rng: np.random.Generator) -> cm.Schedule:
    """The schedule with one tile changed to a size nearby, which seldom divides."""
    knobs = list(schedule.knobs)
    if tiles := [n for n, knob in enumerate(schedule.sketch.knobs) if knob.kind == "tile" and knobs[n] > 2]:
        at = rng.choice(tiles)
        knobs[at] = int(np.clip(round(knobs[at] * rng.choice([0.625, 0.75, 1.25, 1.5])), 2, 64))
    return schedule.sketch.schedule(knobs)


def mutated(schedule: cm.Schedule, rng: np.random.Generator) -> cm.Schedule:
    return schedule.sketch.schedule(moves.mutated(domain_of(schedule.sketch), np.array([schedule.knobs]), rng)[0])


def schedules_of(graph: cm.Graph, machine: cm.Hardware, options: Any, rng: np.random.Generator) -> list[cm.Schedule]:
    target = msgspec.structs.replace(cm.host_target(int(rng.integers(3))), text=f"llvm -model={machine.name}")
    drawn = cm.sample_schedules(graph, target, 1500 if options.model else options.count, rng)
    chosen = [uneven(each, rng) if rng.random() < 0.2 else each for each in drawn[: options.count]]
    if options.model:
        model, quarter = cm.load_model(options.model), options.count // 4
        best = [drawn[n] for n in np.argsort(-model.predict_schedules(drawn, machine))[: 4 * quarter]]
        for _ in range(4):  # climb from those, by mutation
            near = list(dict.fromkeys(best + [mutated(each, rng) for each in best for _ in range(6)]))
            near += [uneven(each, rng) for each in best]
            scores = model.predict_schedules(near, machine)
            best = [near[n] for n in np.unique(-scores, return_index=True)[1][: 4 * quarter]]
        chosen[: 2 * quarter] = best[::2]
    return list(dict.fromkeys(chosen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, default in (("seed", 0), ("tasks", 50), ("count", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--avx2", action="store_true", help="on a machine with AVX-512, build without it")
    parser.add_argument("--model")
    options = parser.parse_args()
    machine, rng = cm.host_hardware(), np.random.default_rng(options.seed)
    if options.avx2:
        narrow = {"vector_bytes": 32, "vector_registers": 16, "flops_per_cycle": 32.0}
        machine, os.environ["CC"] = (
            msgspec.structs.replace(machine, name=f"{machine.name}-avx2", **narrow),
            "cc -mno-avx512f",
        )
    (options.folder / "hardware").mkdir(parents=True, exist_ok=True)
    (options.folder / "hardware" / f"{machine.name}.toml").write_text(description(machine))
    records: list[cm.Record] = []
    runner = cm.CRunner(repeats=5, repeat_seconds=0.006, cutoff=math.inf, timeout=2, build_timeout=10)
    with runner, mock.patch("costmodel.codegen.source.host_hardware", lambda: machine):
        for graph in itertools.islice(graphs(options.seed), options.tasks):
            schedules = schedules_of(graph, machine, options, rng)
            for schedule, found in zip(schedules, runner(schedules)):  # the median, since noise only adds time
                records.append(cm.Record.of(schedule, [np.median(found.costs or 0)], found.error))
            cm.write_log(options.folder / "measure_records" / machine.name / f"{options.seed}.json.xz", records)
            print(len(records), graph.key, flush=True)


if __name__ == "__main__":
    main()
