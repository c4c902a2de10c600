"""Whole commands, timed from outside: first with an empty compilation cache, then again.

    python benchmarks/commands.py DATA [NAME...]

DATA holds the `cpu` and `roller` sets. TVM v0.8 has no wheel, so it cannot run beside them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil


def timed(words: list, cache: Path) -> dict[str, float]:
    """Wall seconds, and the peak of the memory that the command and its workers hold between them."""
    command, environment = (
        [sys.executable, "-m", "costmodel", *map(str, words)],
        os.environ | {"XDG_CACHE_HOME": str(cache)},
    )
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        try:
            if process.wait(0.2):
                sys.exit(f"failed: {command}")
            return {"seconds": round(time.perf_counter() - start, 2), "peak_mb": peak >> 20}
        except psutil.TimeoutExpired:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            except psutil.NoSuchProcess:
                continue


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
