"""How long the pruning hook takes: its first call in a new process, and 1,000 configurations at each new shape.

python triton_hook.py [--runs 5]

The first run starts with an empty cache. It needs neither Triton nor a GPU.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

NAMES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")
SIDES = (16, 32, 64, 128, 256)


def one_run() -> dict[str, float]:
    """The first call's time includes importing `costmodel` and making the hook."""
    chance, cache = random.Random(0), Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
    every = list(itertools.product(SIDES, SIDES, SIDES, (1, 8), (2, 4, 8), (2, 3, 4, 5)))
    configs = [
        SimpleNamespace(kwargs=dict(zip(NAMES, each)), num_warps=each[4], num_stages=each[5])
        for each in chance.sample(every, 1000)
    ]
    start = time.perf_counter()
    from costmodel.triton import pruner

    prune = pruner("matmul", hardware="h100")
    prune(configs, {"M": 4096, "N": 4096, "K": 4096})
    first, compiled, times = time.perf_counter() - start, len(list(cache.iterdir())), []
    for _ in range(200):
        shape, start = {name: chance.randint(1, 16384) for name in "MNK"}, time.perf_counter()
        prune(configs, shape)
        times.append(1e3 * (time.perf_counter() - start))
    found = {"first_call_s": first, "median_ms": statistics.median(times), "slowest_ms": max(times)}
    late = {"share_over_20_ms": sum(each > 20 for each in times) / len(times)}
    return found | late | {"programs_compiled_later": len(list(cache.iterdir())) - compiled}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="processes after the first; 0 measures in this one")
    if not (runs := parser.parse_args().runs):
        print(json.dumps({name: round(value, 2) for name, value in one_run().items()}))
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        for _ in range(1 + runs):
            subprocess.run([sys.executable, __file__, "--runs", "0"], env=environment, check=True)
