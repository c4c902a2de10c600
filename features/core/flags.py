"""What XLA is told. Our programs often run for less time than it would spend on optimising them."""

import os
from typing import Any


def cpu_options(level: int) -> dict[str, Any]:
    """Compiler options for an optimisation level from 0 to 2, less those that the user's `XLA_FLAGS` sets."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False, "xla_llvm_disable_expensive_passes": True}
    options |= {"xla_cpu_prefer_vector_width": 512} if level == 2 else {}
    options["xla_backend_optimization_level"] = level
    return {name: value for name, value in options.items() if f"--{name}=" not in os.environ.get("XLA_FLAGS", "")}


def optimise_less() -> None:
    """Cut a third from a search's compilation. XLA takes these only from the environment, when it starts."""
    passes = "xla_cpu_disable_slp_vectorizer,xla_cpu_disable_loop_unrolling,xla_cpu_optimize_for_size"
    os.environ.setdefault("XLA_FLAGS", f"--xla_backend_extra_options={passes}")
