"""The child process that checks and times kernels: a line of JSON in, a line of JSON out.

It runs as a script and imports only NumPy, so that it starts quickly.
"""

import ctypes
import json
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

RUN_ERROR, WRONG_ANSWER = 4, 5
_MARGIN = 64
_POISON = 0xFF
"""Bytes that make a NaN of every floating-point type."""


def aligned(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts on a cache line, with a margin of its `base` on both sides."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 3 * _MARGIN, np.uint8)
    return np.ndarray(shape, dtype, raw, _MARGIN + -raw.ctypes.data % _MARGIN)


def pointers(arrays: Sequence[np.ndarray]) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(array.ctypes.data) for array in arrays]


def mismatch(found: np.ndarray, expected: np.ndarray, tolerance: float) -> str:
    """What is wrong with an output; nothing if it is right. Integers must be equal."""
    if found.dtype.kind in "iub":
        wrong = found != expected
    else:
        wide = np.float64 if found.dtype == np.float64 else np.float32
        found, expected = found.astype(wide, copy=False), expected.astype(wide, copy=False)
        sample = np.abs(expected.ravel()[:: expected.size // 4096 | 1])
        sample = sample[(sample > 0) & (sample < 1e30)]
        typical = float(np.quantile(sample, 0.75)) if sample.size else 0.0
        wrong = ~np.isclose(found, expected, tolerance, tolerance * typical, equal_nan=True)
    if not wrong.any():
        return ""
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return f"{wrong.sum()} of {wrong.size} elements are wrong: at {at} it is {found[at]}, and NumPy has {expected[at]}"


@lru_cache(maxsize=2)
def _arrays(files: tuple[tuple[str, str, tuple[int, ...]], ...]) -> list[np.ndarray]:
    arrays = []
    for path, dtype, shape in files:
        if dtype == "bfloat16":
            import ml_dtypes  # noqa: F401 - teaches NumPy the name
        arrays.append(aligned(shape, np.dtype(dtype)))
        arrays[-1][...] = np.fromfile(path, dtype).reshape(shape)
    return arrays


@lru_cache(maxsize=1)
def _outputs(files: tuple[tuple[str, str, tuple[int, ...]], ...]) -> list[np.ndarray]:
    return [aligned(array.shape, array.dtype) for array in _arrays(files)]


def _measure(job: dict[str, Any]) -> dict[str, Any]:
    """With no `calls`, check the kernel and estimate its time. Else time so many calls, after `warm_up` more."""
    files = [tuple((path, dtype, tuple(shape)) for path, dtype, shape in job[key]) for key in ("inputs", "outputs")]
    inputs, expected, outputs = list(_arrays(files[0])), _arrays(files[1]), _outputs(files[1])
    library = ctypes.CDLL(job["library"])
    for position, function, size in job["packers"]:
        plain, inputs[position] = inputs[position], aligned((size,), inputs[position].dtype)
        library[function](*pointers([plain, inputs[position]]))
    kernel, arguments = library["kernel"], pointers(inputs + outputs)

    def run(number: int) -> float:
        """Seconds a call. The alarm ends this process, even if its parent has gone."""
        signal.setitimer(signal.ITIMER_REAL, job["timeout"] + 4 * job["repeat_seconds"])
        start = time.perf_counter()
        for _ in range(number):
            if kernel(*arguments):
                raise MemoryError("the kernel could not allocate its buffers")
        seconds = time.perf_counter() - start
        signal.setitimer(signal.ITIMER_REAL, 0)
        return seconds / max(number, 1)

    if "calls" in job:
        run(job["warm_up"])
        return {"seconds": run(job["calls"])}
    blocks: list[Any] = [output.base for output in outputs]
    for block in blocks:
        block[:] = _POISON
    estimate, number = run(1), 1
    for n, (output, truth, block) in enumerate(zip(outputs, expected, blocks)):
        start = output.ctypes.data - block.ctypes.data
        if (block[:start] != _POISON).any() or (block[start + output.nbytes :] != _POISON).any():
            return {"error": WRONG_ANSWER, "message": f"the kernel wrote outside output {n}"}
        if message := mismatch(output, truth, job["tolerance"]):
            return {"error": WRONG_ANSWER, "message": f"output {n}: {message}"}
    while estimate < job["repeat_seconds"] and (estimate := run(number)) * number < job["repeat_seconds"] / 16:
        number *= 4
    return {"seconds": estimate}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a kernel prints stays out of the replies
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for line in sys.stdin:
        try:
            reply = _measure(json.loads(line))
        except (OSError, MemoryError) as error:
            signal.setitimer(signal.ITIMER_REAL, 0)
            reply = {"error": RUN_ERROR, "message": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
