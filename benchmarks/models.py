"""The shipped models: the two laws, ranking, predicted times, and a GPU that was not trained on.

    python models.py laws
    python models.py unseen DATA [--x86 FILE...] [--gpu FILE...]
    python models.py other-gpu DATA [--seeds 0 1 2]

`pretraining/make_models.py --seed` makes the files of other seeds. `pretraining/fresh` was timed with
`measure_x86.py --seed 10 --tasks 63 --count 16`, and nothing was trained on it.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import costmodel as cm
from costmodel.hardware.machines import target_of

GPUS = ("v100", "k80", "mi50")
RESOURCES = ("l1_bytes", "l2_bytes", "l3_bytes", "vector_registers", "memory_gb_per_s", "clock_ghz", "flops_per_cycle")
OPERATORS = (
    cm.workload("matmul", 384, 640, 448),
    cm.workload("dense", 32, 1000, 2048, bias=True, activation="relu"),
    cm.workload("batch_matmul", 1, 256, 256, 256, transpose_b=True, dtype="int8"),
    cm.workload("conv2d", 1, 56, 56, 64, 64, padding=1),
    cm.workload("conv3d", 1, 8, 14, 14, 32, 32),
    cm.workload("depthwise_conv2d", 1, 56, 56, 128, padding=1),
    cm.workload("pool2d", 4, 112, 112, 64, kernel=3),
    cm.workload("softmax", 1024, 1024),
    cm.workload("layer_norm", 2048, 768),
    cm.workload("reduce", (4096, 2048), 0),
)


def laws() -> None:
    for name, machine, backend in (("x86", "epyc-zen3", "llvm"), ("x86", "epyc-zen3", "c"), ("gpu", "v100", None)):
        model, usual = cm.load_model(name), cm.load_hardware(machine)
        usual = msgspec.structs.replace(usual, backend=backend or msgspec.UNSET)
        schedules = [each for graph in OPERATORS for each in cm.sample_schedules(graph, target_of(usual), 300, 0)]
        flops, size = np.array([(each.sketch.graph.flops, each.sketch.graph.bytes) for each in schedules], float).T
        closest, slower = math.inf, -math.inf
        for changes in ({}, {"flops_per_cycle": 2.0}, {"memory_gb_per_s": usual.memory_gb_per_s / 16}):
            hardware = msgspec.structs.replace(usual, **changes)
            scores = model.predict_schedules(schedules, hardware)
            peak = hardware.cores * hardware.clock_ghz * hardware.flops_per_cycle
            bound = 1e-9 * np.maximum(flops / peak, size / hardware.memory_gb_per_s)
            closest = min(closest, (np.exp(-scores) / bound).min())
            for resource in (*RESOURCES, "cores", "registers_per_core"):
                doubled = msgspec.structs.replace(hardware, **{resource: 2 * getattr(hardware, resource)})
                slower = max(slower, np.expm1(scores - model.predict_schedules(schedules, doubled)).max())
        print(f"{name} {backend or ''}: {len(schedules)} schedules; least time over its bound {closest:.4f}; ", end="")
        print(f"most slowing when a resource is doubled {slower:.2e}")


def logs_of(data: Path, machines: Any, side: str) -> dict[str, Any]:
    folder = data / ("roller" if machines[0] in GPUS else "cpu")
    lists = [folder / f"splits/{name}-{side}.txt" for name in machines]
    return {"lists": lists, "tasks": folder / "network_info/all_tasks.pkl", "features": cm.load_model("gpu").features}


def judged(model: Any, data: cm.Dataset) -> dict[str, float]:
    rows, verdict, ms = cm.rank(model, data), cm.evaluate(model, data), 1e3 * data.times
    predicted, low, high = (
        np.array([row[f"{name}_ms"] for row in rows], float) for name in ("predicted", "low", "high")
    )
    error, real = np.abs(np.log(predicted / ms)), data.usable
    partial = data.padded()[0][:, :, data.columns.index("analytic.guards")].any(1)
    return {name: verdict[name] for name in ("pairwise", "top1", "top5")} | {
        "within 2": np.mean(error[real] < math.log(2)),
        "within 1.4": np.mean(error[real] < math.log(1.4)),
        "factor": np.nanmedian(high / predicted),
        "coverage": np.mean(((low <= ms) & (ms <= high))[real]),
        "partial tiles": np.mean(partial[real]),
        "their median factor": np.exp(np.median(error[real & partial])) if (real & partial).any() else math.nan,
        "the others'": np.exp(np.median(error[real & ~partial])),
    }


def report(label: str, each: list[dict[str, float]]) -> None:
    means = ", ".join(f"{name} {np.mean([own[name] for own in each]):.3f}" for name in each[0])
    print(f"{label}: {means}; pairwise by seed {[round(own['pairwise'], 3) for own in each]}", flush=True)


def unseen(options: Any) -> None:
    fresh = Path(__file__).parent / "pretraining/fresh/measure_records"
    sets = {name: logs_of(options.data, [name], "test") for name in ("epyc-zen3", *GPUS)}
    for name, reading in (sets | {"fresh C": {"logs": fresh, "features": cm.load_model("x86").features}}).items():
        data = cm.load_dataset(**reading)
        report(name, [judged(model, data) for model in (options.gpu if name in GPUS else options.x86)])


def other_gpu(options: Any) -> None:
    for name in GPUS:
        train = cm.load_dataset(**logs_of(options.data, [each for each in GPUS if each != name], "train"))
        test = cm.load_dataset(**logs_of(options.data, [name], "test"))
        report(name, [judged(cm.fit(train, seed=seed), test) for seed in options.seeds])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("laws", "unseen", "other-gpu"))
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for shipped in ("x86", "gpu"):
        parser.add_argument(f"--{shipped}", nargs="+", default=[shipped])
    given = parser.parse_args()
    {"laws": lambda _: laws(), "unseen": unseen, "other-gpu": other_gpu}[given.part](given)
