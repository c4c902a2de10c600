"""The conversion of files that earlier releases stored. The rest of the package knows only today's form of each.

Each function takes what was read from a file of any version, and returns it in today's form.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from costmodel.hardware.description import Hardware
from costmodel.hardware.machines import known_hardware, load_hardware, target_of, with_target_of_chip
from costmodel.hardware.target import Target

VERSION_1_COLUMNS = (
    "gpu", "clock_ghz", "turns", "iterations", "share", "flops", "multiply_adds", "element_bytes", "integer",
    "reduction", "guards", "branches", "scalarised", "recomputation", "allocated_bytes", "outer_iterations", "unrolled",
    "unrolled_reduction", "vector_depth", "parallel_depth", "written_in_body", "read_in_body", "written_hoisted",
    "read_hoisted", "packed", "inner0.extent", "inner0.reduces", "inner0.writes", "inner0.reads", "inner0.write_stride",
    "inner0.read_stride", "inner1.extent", "inner1.reduces", "inner1.writes", "inner1.reads", "inner1.write_stride",
    "inner1.read_stride", "inner2.extent", "inner2.reduces", "inner2.writes", "inner2.reads", "inner2.write_stride",
    "inner2.read_stride", "rolled0.extent", "rolled0.reduces", "rolled0.writes", "rolled0.reads",
    "rolled0.write_stride", "rolled0.read_stride", "rolled1.extent", "rolled1.reduces", "rolled1.writes",
    "rolled1.reads", "rolled1.write_stride", "rolled1.read_stride", "tasks", "core_use", "lanes", "lane_use",
    "lane_remainder", "vectorised", "automatic", "lane_rolled", "lanes_4", "lanes_8", "lanes_16", "lanes_32",
    "lanes_64", "contested", "written_stride", "read_stride", "contiguous_reads", "strided_reads", "broadcast_reads",
    "registers", "accumulators", "spilled", "code", "l1_traffic", "l2_traffic", "l3_traffic", "threads",
    "virtual_threads", "shared_bytes", "resident_blocks", "occupancy", "waves", "tail_use", "written_sectors",
    "read_sectors", "read_lanes", "conflicts", "runs", "barriers", "auto_unroll", "fetch_rounds", "fetch_use",
    "whole.arithmetic", "whole.dependency", "whole.shared_load", "whole.bank_conflict", "whole.global_request",
    "whole.l2_read", "whole.l2_write", "whole.memory", "whole.memory_latency", "whole.index", "whole.barrier",
    "whole.fetch_latency", "cpu.vector_arithmetic", "cpu.automatic_arithmetic", "cpu.unrolled_arithmetic",
    "cpu.scalar_arithmetic", "cpu.dependency", "cpu.division", "cpu.math_call", "cpu.load", "cpu.gather", "cpu.store",
    "cpu.scatter", "cpu.spill", "cpu.branch", "cpu.index", "cpu.loop", "cpu.false_sharing", "cpu.l2", "cpu.l3",
    "cpu.memory", "cpu.launch", "cpu.allocation", "cpu.packing", "gpu.arithmetic", "gpu.math_call", "gpu.dependency",
    "gpu.shared_load", "gpu.shared_store", "gpu.bank_conflict", "gpu.global_request", "gpu.l2_read", "gpu.l2_write",
    "gpu.memory", "gpu.memory_latency", "gpu.spill", "gpu.indexed_local", "gpu.branch", "gpu.index", "gpu.loop",
    "gpu.barrier", "gpu.fetch_latency", "gpu.block", "gpu.launch",
)  # fmt: skip
"""The columns of the `analytic` set in models and data sets of format version 1, which do not name them."""

FIRST_TRITON_COLUMNS = (
    "warp_groups", "volta", "rocm", "warps", "stages", "steps", "programs", "rows", "columns", "group", "shared_bytes",
    "accumulators", "staging", "pointers", "registers", "program_registers", "typical.resident", "typical.warps",
    "typical.waves", "typical.traffic", "typical.excess", "tile.m", "tile.n", "tile.k", "tile.use", "dot", "in_loop",
    "operations", "math_calls", "warp_group", "warp_rows", "warp_columns", "redundancy", "intensity", "requests",
    "written_vector", "load0.aligned", "load0.rows_aligned", "load0.alignment", "load0.vector", "load0.per_thread",
    "load0.run_bytes", "load0.buffers", "load0.tensor_bytes", "load0.typical_fetches", "load1.aligned",
    "load1.rows_aligned", "load1.alignment", "load1.vector", "load1.per_thread", "load1.run_bytes", "load1.buffers",
    "load1.tensor_bytes", "load1.typical_fetches", "time.tensor_core", "time.arithmetic", "time.math_call",
    "time.dependency", "time.shared_load", "time.shared_store", "time.spill", "time.accumulator_spill",
    "time.wide_access", "time.narrow_access", "time.l2_read", "time.l2_write", "time.memory", "time.memory_latency",
    "time.pipeline_latency", "time.barrier", "time.loop", "time.wave", "time.program", "time.launch", "least.compute",
    "least.memory",
)  # fmt: skip
"""The columns of the `triton` set in models and data sets of release 0.2.0, which do not name them."""

_GPU_FLAG_COLUMNS = ("analytic.gpu", "is_gpu")
_CORRECTED_MACHINE = "platinum-8272"
_CORES_BEFORE_CORRECTION = 8


def current_features(table: Mapping[str, Any]) -> dict[str, Any]:
    """The `features` table of a model or a data set, with its columns named and its revision given."""
    is_triton = "triton" in table.get("sets", ())
    return {"columns": FIRST_TRITON_COLUMNS if is_triton else VERSION_1_COLUMNS, "revision": 1, **table}


def were_made_from_graphs(sets: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether a model or a data set with these features may be of release 0.2.0, which read no kernel's source.

    Such a model knows `matmul` and `swiglu` as their graphs lower, and ranks tables of them best that way.
    """
    return "triton" not in sets or (bool(columns) and set(columns) <= set(FIRST_TRITON_COLUMNS))


def current_info(
    info: Mapping[str, Any], columns: Sequence[str], weights: Mapping[str, np.ndarray], hardware: Hardware | None
) -> dict[str, Any]:
    """A model's `info`, with the `kinds` of machine that it was trained on, and its `machine_intervals`.

    Release 0.2.0 kept one interval, which is that of the model's machine if it has only one. Release 0.1.0 did not list
    the kinds. They follow from that machine, and from the mean over the training data of the column that flags a GPU.
    """
    if hardware is not None and "time_factor" in info and "machine_intervals" not in info:
        interval = {"hardware": msgspec.to_builtins(hardware), "factor": info["time_factor"]}
        info = {**info, "machine_intervals": [interval]}
    if "kinds" in info or not info.get("records"):
        return dict(info)
    kinds: set[str] = set()
    if hardware is not None and hardware.kind != "npu":
        kinds.add(hardware.kind)
    flags = [columns.index(name) for name in _GPU_FLAG_COLUMNS if name in columns]
    if flags:
        gpu_share = weights["mean"][:, flags[0]]
        if (gpu_share < 0.999).any():
            kinds.add("cpu")
        if (gpu_share > 0).any():
            kinds.add("gpu")
    return {**info, "kinds": sorted(kinds)}


def current_hardware(stored: Hardware) -> Hardware:
    """A stored description with the same numbers as it had, and with the target that copies of shipped GPUs lacked."""
    return with_target_of_chip(stored)


def was_corrected(stored: Hardware) -> bool:
    """Whether this is a copy of a shipped description whose numbers were wrong, so that its features are too."""
    first_shipped = replace(load_hardware(_CORRECTED_MACHINE), cores=_CORES_BEFORE_CORRECTION)
    return replace(stored, backend=UNSET) == first_shipped


def corrected_hardware(stored: Hardware) -> Hardware:
    """The description to use in place of a stored one for new work: new features, or further trials."""
    if was_corrected(stored):
        return replace(load_hardware(_CORRECTED_MACHINE), backend=stored.backend)
    return current_hardware(stored)


def current_target(logged: Target) -> Target:
    """The target of a record that `tune` or `collect` logged for a shipped machine, as they would write it today.

    Earlier releases wrote only `cuda -model=NAME` for a GPU, whatever its maker and generation. Two targets stand for
    the same machine if their current targets have the same text and limits.
    """
    shipped = known_hardware(logged)
    if shipped is None:
        return logged
    is_bare_gpu = logged.text == f"cuda -model={shipped.name}"
    is_corrected_cpu = logged.text == f"llvm -model={_CORRECTED_MACHINE}"
    if is_bare_gpu or (is_corrected_cpu and logged.limits.cores == _CORES_BEFORE_CORRECTION):
        return replace(target_of(shipped), layout_rewrite=logged.layout_rewrite)
    return logged


def current_description(table: Mapping[str, Any]) -> dict[str, Any]:
    """The description of a data set, with the columns of its features named."""
    return {**table, "features": current_features(table["features"])}


def current_entry(table: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of a data set, with its columns named, its descriptions current, and its shards' `machines` listed."""
    entry = current_description(table)
    entry["given"] = _stored_hardware(table["given"])
    entry["described"] = _stored_hardware(table["described"])
    entry["shards"] = [_current_shard(shard) for shard in table["shards"]]
    return entry


def _current_shard(table: Mapping[str, Any]) -> dict[str, Any]:
    """A shard that lists no `machines` has one for all its targets, unless that is a generic one."""
    hardware = _stored_hardware(table["hardware"])
    if "machines" in table:
        machines = {target: _stored_hardware(machine) for target, machine in table["machines"].items()}
    elif hardware is None or hardware.name in ("generic-cpu", "generic-gpu"):
        machines = {}
    else:
        machines = {target: hardware for _, target in table["tasks"]}
    return {**table, "hardware": hardware, "machines": machines}


def _stored_hardware(table: Mapping[str, Any] | None) -> Hardware | None:
    return None if table is None else current_hardware(msgspec.convert(table, Hardware))


_DEFAULT_OF_RELEASE_0_2 = {
    "loss": "logistic",
    "epochs": 10.0,
    "tasks": 16,
    "records": 16,
    "calibration": 2.0,
    "cost_shrinkage": 0.0,
    "tolerance": 0.02,
}
_DEFAULT_OF_RELEASE_0_1 = _DEFAULT_OF_RELEASE_0_2 | {
    "epochs": 6.0,
    "min_steps": 500,
    "weight_decay": 3.0,
    "noise": 0.3,
    "sharpness": 1.3,
    "calibration": 0.1,
}
FORMER_RECIPES: dict[str, list[dict[str, Any]]] = {
    "default": [_DEFAULT_OF_RELEASE_0_1, _DEFAULT_OF_RELEASE_0_2],
    "tlp": [{"epochs": 30.0, "tasks": 32, "max_steps": 1500}],
    "triton": [{"loss": "lambdarank"}],
}
"""By shipped recipe, the keys of `[training]` that earlier releases set otherwise. Their checkpoints do not say."""


def checkpoint_arrays_folder(checkpoint: Path, version: int) -> Path:
    """Where Orbax keeps a checkpoint's arrays. Version 1 was written without its manager."""
    return checkpoint if version == 1 else checkpoint / "default"


def current_checkpoint(state: dict[str, Any], arrays: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's state and arrays in today's form.

    Version 1 held Adam's state by name, with moments for the columns' statistics too. Later ones hold the leaves of the
    optimiser's state: Adam's count, its two moments of each parameter, and the schedule's count.
    """
    state = {"first_version": state["version"]} | state
    if state["version"] > 1:
        return state, arrays
    arrays = dict(arrays)
    adam = arrays.pop("adam")
    parameters = sorted(arrays["weights"].keys() - {"mean", "scale"})
    moments = [adam[f"{moment}.{name}"] for moment in ("mu", "nu") for name in parameters]
    return state, arrays | {"optimizer": [adam["count"], *moments, adam["count"]]}


def former_training(first_version: int, loss: str) -> dict[str, Any]:
    """The keys of `[training]` that keep a run as it was, if a release with this version of checkpoints began it."""
    settings: dict[str, Any] = {}
    if first_version == 1:
        settings |= {"huber_delta": 0.5, "noise_fade": 0.0}
    if first_version <= 2 and loss == "lambdarank":
        settings["loss"] = "ndcg2"
    return settings
