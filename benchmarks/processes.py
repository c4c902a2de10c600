"""Timing the command line from outside, with its memory."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def command(words: list) -> list[str]:
    return [sys.executable, "-m", "costmodel", *map(str, words)]


def timed(words: list, cache: Path, installed: Path | None = None) -> dict[str, float]:
    """Wall seconds, and the peaks of what the command and its workers hold between them, sampled ten times a second.

    `peak_mb` is resident memory. `private_mb` leaves out mapped files, which the system can drop at any time.
    `installed` is a folder that holds the `costmodel` to run.
    """
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # or the command would use that, and not `cache`
    start, peak, private = time.perf_counter(), 0, 0
    process = psutil.Popen(
        command(words), env=environment, cwd=installed, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while True:
        with suppress(psutil.TimeoutExpired):
            if process.wait(0.1):
                sys.exit(f"failed: {command(words)}")
            return {
                "seconds": round(time.perf_counter() - start, 2),
                "peak_mb": peak >> 20,
                "private_mb": private >> 20,
            }
        with suppress(psutil.NoSuchProcess):
            held = [each.memory_info() for each in [process, *process.children(recursive=True)]]
            peak = max(peak, sum(each.rss for each in held))
            private = max(private, sum(each.rss - each.shared for each in held))
