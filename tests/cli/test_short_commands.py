"""What a command keeps for its next run, and what it then does without."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "data" / "model-v1.safetensors"
WATCHED = """
import atexit, sys
from costmodel.cli import main
heavy = {"flax", "optax", "orbax", "rax", "scipy", "matplotlib", "ray", "tvm"}
atexit.register(lambda: print(*sorted(heavy & set(sys.modules)), end="", file=sys.stderr))
main()
"""


@pytest.fixture(scope="module")
def rank(measured, tmp_path_factory):
    """Ranks a log with a cache of its own, and returns the scores and the standard error."""
    home = tmp_path_factory.mktemp("home")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    # With the tests' XLA_FLAGS, the network compiles in about the least time for which a command keeps a program.
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    words = ["rank", STORED, measured / "epyc-zen3/log.json", "--tasks", measured / "tasks.pkl", "--json"]

    def run():
        done = subprocess.run(
            [sys.executable, "-c", WATCHED, *words],
            env=environment | {"XDG_CACHE_HOME": str(home), "HOME": str(home)},
            capture_output=True,
            text=True,
            check=True,
            timeout=120,
        )
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    return run, run(), home


def test_a_second_run_imports_no_library_for_networks_or_training(rank):
    run, (scores, errors), _ = rank
    assert errors.startswith("flax")
    assert run() == (scores, "")


def test_damaged_cache_entries_are_made_again_silently(rank):
    run, first, home = rank
    entries = [*home.rglob("output.pkl"), *home.rglob("*traced_*-cache")]
    assert len(entries) >= 4
    for n, path in enumerate(entries):
        data = path.read_bytes()
        path.write_bytes((data[: len(data) // 2], b"", data[:-9] + b"overwrite")[n % 3])
    damaged = [path.read_bytes() for path in entries]
    assert run() == first
    assert not any(path.read_bytes() == data for path, data in zip(entries, damaged))


def test_zeros_that_a_crash_left_after_a_kept_trace_do_no_harm(rank):
    run, (scores, _), home = rank
    for path in home.rglob("output.pkl"):
        path.write_bytes(path.read_bytes() + bytes(50))
    assert run()[0] == scores
