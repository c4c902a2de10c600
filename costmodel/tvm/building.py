"""Building kernels without TVM's tensor intrinsics, whose import can outlast the default builder's time-out."""

import importlib.util
import inspect
import os
import re
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.builder import BuilderInput, BuilderResult, PyBuilder
from tvm.s_tir.meta_schedule.builder.local_builder import default_export
from tvm.support.popen_pool import PopenPoolExecutor, StatusKind

TIMED_OUT = "Timeout: the build was stopped"
_INTRINSICS = "tvm.s_tir.tensor_intrin"


@derived_object
class Builder(PyBuilder):
    """A builder to use in place of MetaSchedule's "local" one.

    Its processes start once, and import no tensor intrinsics.

    A candidate for tensor cores needs the index maps that CUDA's intrinsics register, so it goes to processes that
    import those, outside the time-out.

    >>> builder = Builder(workers=1)
    >>> len(builder.build([]))
    0
    >>> builder.close()
    """

    def __init__(self, workers: int | None = None, timeout: float = 30.0) -> None:
        self.timeout = timeout
        # TVM's compiler leaks a little with each build, so a process is replaced now and then.
        self.pools = [
            PopenPoolExecutor(workers or os.cpu_count(), timeout, _start, (intrinsics,), maximum_process_uses=512)
            for intrinsics in (False, True)
        ]
        for pool in self.pools:  # at exit, a pool's own clean-up comes too late, and prints errors
            weakref.finalize(self, pool.shutdown)

    def build(self, build_inputs: list[BuilderInput]) -> list[BuilderResult]:
        results = []
        pool = self.pools[any(map(_uses_tensor_cores, build_inputs))]
        for status, value in pool.map_with_error_catching(_build, [(each.mod, each.target) for each in build_inputs]):
            if status == StatusKind.COMPLETE:
                results.append(BuilderResult(value, None))
            else:
                message = f"{TIMED_OUT} after {self.timeout:g} s" if status == StatusKind.TIMEOUT else str(value)
                results.append(BuilderResult(None, message))
        return results

    def close(self) -> None:
        """End the processes."""
        for pool in self.pools:
            pool.shutdown()


def _uses_tensor_cores(job: BuilderInput) -> bool:
    return (
        "gpu" in job.target.keys and re.search(r"wmma|[._]mma|mma_|mfma|m16n8k8|\"warp\"", job.mod.script()) is not None
    )


def _start(intrinsics: bool) -> None:
    """Unpickling this function imports TVM, which so does not count against the first build's time."""
    if intrinsics:
        load_tensor_intrinsics(only_cuda=True)


def load_tensor_intrinsics(only_cuda: bool) -> None:
    """A trace names its intrinsics, so it replays only once they are defined. CUDA's take under half the time."""
    # TVM's parser inspects the stack for each intrinsic, and a frame with no file makes that search every module.
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename.startswith("<")]
    fileless = {frame.f_code.co_filename for frame in frames} | {
        f"<frozen importlib._bootstrap{n}>" for n in ("", "_external")
    }
    inspect.modulesbyfile.update(dict.fromkeys(fileless - inspect.modulesbyfile.keys(), "importlib"))
    if only_cuda:
        with without_tensor_intrinsics():
            importlib.import_module(f"{_INTRINSICS}.cuda")
        return
    if (stand_in := sys.modules.get(_INTRINSICS)) and getattr(stand_in, "skipped", False):
        del sys.modules[_INTRINSICS]
    importlib.import_module(_INTRINSICS)


def _build(job: tuple[tvm.IRModule, tvm.target.Target]) -> str:
    module, target = job
    unpacked = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    return default_export(tvm.tirx.build(unpacked, target))


@contextmanager
def without_tensor_intrinsics() -> Iterator[None]:
    """A context in which MetaSchedule's tuners start at once, since they do not define TVM's tensor intrinsics
    first.

    Not for targets whose default rules use those: x86 with AVX-512 or VNNI, Arm, RISC-V, Hexagon and tensor cores.

    >>> with without_tensor_intrinsics():
    ...     pass  # meta_schedule.tune_tir(...)
    """
    spec = None if _INTRINSICS in sys.modules else importlib.util.find_spec(_INTRINSICS)
    if spec:
        sys.modules[_INTRINSICS] = stand_in = importlib.util.module_from_spec(spec)
        vars(stand_in)["skipped"] = True
    try:
        yield
    finally:
        if spec and sys.modules.get(_INTRINSICS) is stand_in:
            del sys.modules[_INTRINSICS]
