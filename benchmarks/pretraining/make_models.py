"""Train the shipped `x86` and `gpu`.

    python make_models.py DATA [--seed 0] [-o FOLDER]

DATA holds the data sets `cpu` and `roller`. `measured/` holds our C back end's times: `0.json.xz` is the logs of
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default=HERE.parent.parent / "costmodel/assets/models")
    options = parser.parse_args()
    for make in (x86, gpu):
        made = make(options.data, options.seed)
        made.info["shipped_as"] = make.__name__
        made.save(options.output / f"{make.__name__}.safetensors")
