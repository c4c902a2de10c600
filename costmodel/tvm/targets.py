"""Targets as logs spell them, in the form that today's TVM takes."""

from functools import lru_cache
from typing import Any

import tvm

from costmodel.errors import CostModelError
from costmodel.hardware import Target
from costmodel.measure.host import host_hardware

_TEXT_OPTIONS = ("mcpu", "mtriple", "arch", "model")


@lru_cache(maxsize=64)
def export_target(target: Target | str) -> tvm.target.Target:
    """TVM's target for one such as `llvm -mcpu=core-avx2`, with its cores or its GPU limits.

    `-mcpu=native`, or this machine's `-model`, names its processor. Options that today's TVM lacks are dropped.
    """
    target = Target.parse(target) if isinstance(target, str) else target
    options = dict(word.lstrip("-").partition("=")[::2] for word in target.text.split()[1:])
    config: dict[str, Any] = {"kind": target.kind} | {name: options[name] for name in _TEXT_OPTIONS if name in options}
    if "mattr" in options:
        config["mattr"] = options["mattr"].split(",")
    here = target.kind == "llvm" and target.model == host_hardware().name
    if config.get("mcpu", "native" if here else "") == "native":
        config["mcpu"] = tvm.target.codegen.llvm_get_system_cpu()
    limits = target.limits
    if target.kind == "llvm":
        config["num-cores"] = max(limits.cores, 1)
    elif target.kind in ("cuda", "rocm", "metal", "opencl", "vulkan"):
        config |= {
            "max_threads_per_block": limits.threads,
            "max_shared_memory_per_block": limits.shared_bytes,
            "thread_warp_size": limits.warp_size,
        }
    try:
        return tvm.target.Target(config)
    except Exception as error:
        raise CostModelError(
            f"TVM does not take the target {target.text!r} ({reason(error)}). Give one such as 'llvm -mcpu=core-avx2'."
        ) from error


def reason(error: BaseException | str) -> str:
    """The part of one of TVM's long errors that says what went wrong."""
    text = str(error).rpartition("Error message:")[2].strip()
    if "Traceback" in text:
        text = text.splitlines()[-1]
    return " ".join(text.split())[:300].rstrip(".") or type(error).__name__
