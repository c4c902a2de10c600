"""Work in a pool of other processes, with the results in order. Nothing here imports JAX."""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar, TypeVarTuple

import loky

from costmodel.support.errors import CostModelError

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

Pending = Callable[[], Result]
"""A function that waits for some work that has been started, and returns its result."""

_WORKER_NICENESS = 5
"""Workers run ahead of their parent, so where they share its cores it is the parent that a command waits for."""
_WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1"}
"""The workers fill the cores already. NumPy would start a thread on every core in each, and those threads spin."""
_PARENT_CHECK_SECONDS = 0.5


class LocalPool:
    """A pool of freshly started worker processes, which leave Ctrl-C to their parent, and end when it does."""

    def __init__(self, size: int) -> None:
        self.size = size
        warnings.filterwarnings("ignore", "A worker (stopped|was restarted)")  # loky takes JAX's growth for a leak
        self._executor = loky.ProcessPoolExecutor(
            size, initializer=_initialize_worker, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
        )

    def start(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Pending[Result]:
        """Start a call in some worker."""
        with _reporting_killed_workers():
            future = self._executor.submit(function, *arguments)

        def result() -> Result:
            with _reporting_killed_workers():
                return future.result()

        return result

    def close(self, finished: bool) -> None:
        """Let the workers end, or kill them if their work is not `finished`."""
        self._executor.shutdown(wait=False, kill_workers=not finished)


_standing_by: dict[tuple[int, tuple[str, ...]], LocalPool] = {}
"""Pools that were started early, by their size and the import path that their workers were given."""


def start_early(size: int, module: str) -> None:
    """Start a pool for a later `pool_of` to take. Its workers import a module meanwhile."""
    pool = _standing_by[size, tuple(sys.path)] = pool_of(size)
    for _ in range(size):
        pool.start(_import, module)


def pool_of(size: int) -> LocalPool:
    """A pool that was started early, or else a new one."""
    return _standing_by.pop((size, tuple(sys.path)), None) or LocalPool(size)


def _import(module: str) -> None:
    importlib.import_module(module)


@contextmanager
def _reporting_killed_workers() -> Iterator[None]:
    try:
        yield
    except loky.BrokenProcessPool as error:
        raise CostModelError(
            "A worker process was killed, most likely for lack of memory. Free some, and run the command again."
        ) from error


def _initialize_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if os.name == "posix":
        os.nice(_WORKER_NICENESS)
        threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


def in_order(
    start: Callable[[Item], Pending[Result]],
    items: Iterable[Item],
    least: int,
    weigh: Callable[[Item], float] = lambda _: 1.0,
) -> Iterator[Result]:
    """Start work on the items, and yield each one's result in order.

    Work begins at once, and runs ahead by at least `least` items, and by items whose weights sum to at least 1.

    >>> list(in_order(lambda n: lambda: n * n, range(4), 2))
    [0, 1, 4, 9]
    """
    waiting = iter(items)
    started = deque[tuple[float, Pending[Result]]]()

    def run_ahead() -> None:
        while len(started) < least or sum(weight for weight, _ in started) < 1:
            item = next(waiting, None)
            if item is None:
                return
            started.append((weigh(item), start(item)))

    def results() -> Iterator[Result]:
        while started:
            _, result = started.popleft()
            yield result()
            run_ahead()

    run_ahead()
    return results()


def may_start_processes() -> bool:
    """Whether this process may start a pool. A worker of `multiprocessing.Pool` is a daemon, and may not."""
    return not multiprocessing.current_process().daemon


def usable_cores() -> int:
    """How many logical cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def share_gpu() -> None:
    """Keep JAX from taking most of a GPU's memory when it starts, since kernels and other workers need some."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
