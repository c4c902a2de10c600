"""The work that goes on while XLA compiles."""

import threading

import jax
import numpy as np
import pytest

from costmodel.features.core import compiling
from costmodel.features.sets import Features


@pytest.fixture
def doubled(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_cache_folder", lambda: tmp_path)
    function = compiling.quickly_compiled(lambda _, x: jax.lax.add(x, x), level=0)
    return lambda size: function(Features(), np.ones(size, np.float32)).tolist()


def test_other_work_runs_once_on_another_thread_and_only_if_something_compiles(doubled):
    threads = []

    def work():
        threads.append(threading.current_thread())
        raise ValueError("which is dropped")

    with compiling.while_compiling(work):
        assert (doubled(1), doubled(2)) == ([2], [2, 2])
    assert len(threads) == 1 and threads[0] is not threading.current_thread()

    with compiling.while_compiling(work):
        doubled(1)
    doubled(3)
    assert len(threads) == 1
