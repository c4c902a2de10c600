"""The shared-memory rule against Triton's compiler, on random configurations. It needs Triton, and no GPU.

python triton_compiler.py [--count 24] [--gpu NAME]
"""

import argparse
import random
import sys
from pathlib import Path

import costmodel as cm

sys.path.append(str(Path(__file__).parent.parent / "tests" / "triton"))
import triton_kernels as kernels


def drawn(name: str, chance: random.Random) -> dict[str, int]:
    launch = {"num_warps": chance.choice([4, 8]), "num_stages": chance.randint(1, 6)}
    if name == "attention":
        blocks = {knob: chance.choice([32, 64, 128]) for knob in ("HEAD_DIM", "BLOCK_M", "BLOCK_N")}
        return {"Z": 2, "H": 16, "N_CTX": 2048} | blocks | launch
    shape = {size: chance.choice([1024, 1024, 1024, 1000]) for size in "MNK"}
    blocks = {f"BLOCK_SIZE_{size}": chance.choice([16, 32, 64, 128, 128, 256]) for size in "MNK"}
    fits = blocks["BLOCK_SIZE_M"] * blocks["BLOCK_SIZE_N"] <= 2**15 and blocks["BLOCK_SIZE_K"] <= 128
    return shape | blocks | {"GROUP_SIZE_M": 8} | launch if fits else drawn(name, chance)  # others compile for minutes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=24, help="matmul's configurations a GPU; attention has a third")
    parser.add_argument("--gpu", action="append", choices=list(kernels.TARGETS))
    options = parser.parse_args()
    for gpu in options.gpu or list(kernels.TARGETS)[1:]:  # Triton 3.3 dropped Volta's tensor cores
        limit, chance = cm.load_hardware(gpu).shared_bytes_per_block, random.Random(gpu)
        for name, count in (("matmul", options.count), ("attention", options.count // 3)):
            equal = agreed = over = 0
            for knobs in (drawn(name, chance) for _ in range(count)):
                theirs, ours = kernels.compiled_bytes(name, gpu, knobs), kernels.modelled_bytes(name, gpu, knobs)
                equal, over = equal + (theirs == ours), over + (theirs > limit)
                agreed += (theirs > limit) == (ours > limit)
                if theirs != ours:
                    print(f"{gpu} {name} {list(knobs.values())}: compiled {theirs}, modelled {ours}", file=sys.stderr)
            print(f"{gpu} {name}: of {count}, {over} over the limit; {equal} equal, {agreed} with the same verdict")
