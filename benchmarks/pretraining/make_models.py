"""Train the shipped `x86`, `gpu`, `triton` and `operators`.

    python make_models.py DATA [--seed 0] [-o FOLDER] [--only NAME]

DATA holds `cpu`, `roller`, `triton` and `operators`. `measured/` holds our C back end's times: `0.json.xz` is the
logs of `costmodel collect operators.txt --count 32 --packing ahead`, joined, and the others are measure_x86.py's, by
seed. Seed 2 is with --avx2, and seed 4 with --model, a model trained on all the rest.
"""

import argparse
from pathlib import Path

import moe_winners
import numpy as np
from msgspec.structs import replace

import costmodel as cm
from costmodel.training.recipe import load_recipe

HERE = Path(__file__).parent

TRITON_CARD = {
    "data": (
        "matmul, swiglu and paged_attention: the triton-dejavu files in github.com/besteguney/vllm-triton-backend, "
        "under Apache-2.0. strided_matmul: the times in github.com/AlnisM/autoheuristic-datasets, which states no "
        "licence. experts_matmul: the winners in github.com/zksainx/pipeweave, under Apache-2.0."
    ),
    "triton": "3.2, and about 3.0 for strided_matmul",
    "kernels": {
        "matmul": ["a100-80gb", "h100", "mi250", "v100-pcie"],
        "swiglu": ["a100-80gb", "mi250", "v100-pcie"],
        "strided_matmul": ["a100-80gb"],
        "paged_attention": ["h100", "mi250"],
        "experts_matmul": ["a100-80gb", "h800", "l40", "rtx-pro-6000"],
    },
    "dtype": "float16; for strided_matmul also bfloat16, float32 and TF32",
}

OPERATORS_CARD = {
    "data": (
        "bfloat16: NVIDIA's aiconfigurator-core 0.12.0, under Apache-2.0. float32: github.com/sitar-lab/NeuSight, "
        "under the MIT licence."
    ),
}


def x86(data: Path, seed: int) -> cm.Model:
    lists, tasks = data / "cpu/splits/epyc-zen3-train.txt", data / "cpu/network_info/all_tasks.pkl"
    model = cm.train(HERE / "measured/measure_records", lists=lists, tasks=tasks, config=HERE / "x86.toml", seed=seed)
    model.hardware = cm.load_hardware("epyc-zen3")  # where most of its records are from
    return model


def gpu(data: Path, seed: int) -> cm.Model:
    lists = [data / f"roller/splits/{name}-train.txt" for name in ("v100", "k80", "mi50")]
    return cm.train(lists=lists, tasks=data / "roller/network_info/all_tasks.pkl", seed=seed)


def triton(data: Path, seed: int) -> cm.Model:
    """A quick first model estimates the times of the configurations that did not win in `moe_winners`."""
    tables = sorted(data.glob("triton/*/*-train.csv.xz"))
    timed = cm.load_dataset(tables)
    recipe = load_recipe("triton")
    teacher = cm.fit(timed, config=replace(recipe, network=replace(recipe.network, members=1)), seed=seed)
    attention = cm.load_dataset(sorted(data.glob("triton/paged_attention/*.csv.xz")))
    winners = [moe_winners.signal(teacher, data, gpu, seed) for gpu in moe_winners.GPUS]
    every = cm.Dataset.join([timed, attention, *winners])
    model = cm.fit(every, seed=seed)

    # Go on with half the records of the easiest table and of the estimated one. The tasks, and so the folds, stay.
    is_thinned = np.array([task.kernel in ("strided_matmul", "experts_matmul") for task in every.tasks])
    is_kept = ~is_thinned[every.records["task"]] | (np.arange(len(every)) % 2 == 0)
    shorter = replace(recipe, training=replace(recipe.training, epochs=15))
    model = cm.fit(every.select(is_kept), config=shorter, seed=seed, init=model)
    model.info["card"] = TRITON_CARD
    return model


def operators(data: Path, seed: int) -> cm.Model:
    model = cm.train(sorted(data.glob("operators/*/*-train.csv.xz")), seed=seed)
    model.info["card"] = OPERATORS_CARD
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default=HERE.parent.parent / "costmodel/assets/models")
    parser.add_argument("--only", choices=["x86", "gpu", "triton", "operators"])
    options = parser.parse_args()
    for make in (each for each in (x86, gpu, triton, operators) if options.only in (None, each.__name__)):
        made = make(options.data, options.seed)
        made.info["shipped_as"] = make.__name__
        made.save(options.output / f"{make.__name__}.safetensors")
