"""Pausing Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """For a short step that makes many small objects, which all live until it ends.

    The collector would take them for long-lived ones, and so soon trace the whole heap, which with JAX loaded takes
    longer than the step itself. After the pause, it frees them as young ones.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
