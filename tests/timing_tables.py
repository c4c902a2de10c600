"""Made-up timings of Triton's matmul."""

import itertools
import math

import numpy as np

HEADER = "M,N,K,BLOCK_SIZE_M,BLOCK_SIZE_N,BLOCK_SIZE_K,GROUP_SIZE_M,num_warps,num_stages,time_ms"
CONFIGS = [(m, n, 32, 8, warps, 2) for m, n, warps in itertools.product((16, 32, 64, 128), (32, 64, 128), (2, 4, 8))]


def milliseconds(m, n, warps):
    """A law that no GPU follows, and so no model knows untrained: tiles of 32 by 32 with 8 warps are best."""
    return 0.1 * (1 + 0.5 * abs(math.log2(m / 32))) * (n / 32) ** 0.4 * (8 / warps) ** 0.3


def write_table(path, sizes):
    """For each size, a task of `CONFIGS`, one that fails for no known reason, and one that cannot run."""
    random, lines = np.random.default_rng(sizes), [HEADER]
    for size in sizes:
        rows = [(*each, f"{milliseconds(*each[:2], each[4]) * random.uniform(0.97, 1.03):.5f}") for each in CONFIGS]
        rows += [(128, 128, 64, 8, 4, 3, ""), (64, 64, 32, 8, 3, 2, "")]
        lines += [",".join(map(str, (size, 2048, 1024, *row))) for row in rows]
    path.write_text("\n".join(lines) + "\n")
    return path
