"""Train the shipped `x86`, `gpu` and `triton`.

    python make_models.py DATA [--seed 0] [-o FOLDER] [--only NAME]

DATA holds `cpu`, `roller` and `triton`. `measured/` holds our C back end's times: `0.json.xz` is the logs of
`costmodel collect operators.txt --count 32 --packing ahead`, joined, and the others are measure_x86.py's, by seed.
Seed 2 is with --avx2, and seed 4 with --model, a model trained on all the rest.
"""

import argparse
from pathlib import Path

import costmodel as cm

HERE = Path(__file__).parent


def x86(data: Path, seed: int) -> cm.Model:
    lists, tasks = data / "cpu/splits/epyc-zen3-train.txt", data / "cpu/network_info/all_tasks.pkl"
    model = cm.train(HERE / "measured/measure_records", lists=lists, tasks=tasks, config=HERE / "x86.toml", seed=seed)
    model.hardware = cm.load_hardware("epyc-zen3")  # where most of its records are from
    return model


def gpu(data: Path, seed: int) -> cm.Model:
    lists = [data / f"roller/splits/{name}-train.txt" for name in ("v100", "k80", "mi50")]
    return cm.train(lists=lists, tasks=data / "roller/network_info/all_tasks.pkl", seed=seed)


def triton(data: Path, seed: int) -> cm.Model:
    model = cm.train(sorted(data.glob("triton/*/*-train.csv.xz")), seed=seed)
    model.info["card"] = {
        "data": "The triton-dejavu files in github.com/besteguney/vllm-triton-backend, under Apache-2.0",
        "triton": "3.2",
        "kernels": {
            "matmul": ["a100-80gb", "h100", "mi250x", "v100-pcie"],
            "swiglu": ["a100-80gb", "mi250x", "v100-pcie"],
        },
        "dtype": "float16",
    }
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default=HERE.parent.parent / "costmodel/assets/models")
    parser.add_argument("--only", choices=["x86", "gpu", "triton"])
    options = parser.parse_args()
    for make in (each for each in (x86, gpu, triton) if options.only in (None, each.__name__)):
        made = make(options.data, options.seed)
        made.info["shipped_as"] = make.__name__
        made.save(options.output / f"{make.__name__}.safetensors")
