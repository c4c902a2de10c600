"""Whole commands, timed from outside: first with an empty compilation cache, then again.

    python benchmarks/commands.py DATA [NAME...]

DATA holds the `cpu` and `roller` sets. TVM v0.8 has no wheel, so it cannot run beside them.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from processes import timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="help, features-v100, features-cpu, rank, train-v100, demo"
    )
    options = parser.parse_args()
    cpu, roller = options.data / "cpu", options.data / "roller"
    cpu_tasks, gpu_tasks = (["--tasks", each / "network_info/all_tasks.pkl"] for each in (cpu, roller))
    with tempfile.TemporaryDirectory() as scratch:
        out, workloads = Path(scratch, "out"), Path(__file__).parent.parent / "tests/data/workloads.py"
        commands = {
            "help": ["--help"],
            "features-v100": ["features", roller / "measure_records/v100", *gpu_tasks, "-o", out],
            "features-cpu": ["features", cpu / "measure_records", *cpu_tasks, "-o", out],
            "rank": [
                "rank",
                "x86",
                options.data / "public/ansor/x86_conv2d_1k.json.xz",
                "--workloads",
                workloads,
                "--json",
            ],
            "train-v100": ["train", "--list", roller / "splits/v100-train.txt", *gpu_tasks, "-o", out],
            "demo": ["demo"],
        }
        for name in options.names or commands:
            for run in ("cold",) if name in ("train-v100", "demo") else ("cold", "warm"):
                result = timed(commands[name], Path(scratch, name))
                if name.startswith("features"):
                    with np.load(out) as arrays:
                        result["records_per_second"] = round(len(arrays["line"]) / result["seconds"])
                print(json.dumps({"command": name, "cache": run} | result), flush=True)


if __name__ == "__main__":
    main()
