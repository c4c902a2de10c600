"""A candidate's features: a row for each store, with TVM's own columns and then ours."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import tvm
from tvm.s_tir import meta_schedule

from costmodel.features import tir
from costmodel.features.sets import FROM_TVM
from costmodel.tvm.building import without_tensor_intrinsics
from costmodel.tvm.meta_schedule.nests import read_stores

_THEIRS = len(FROM_TVM.names) - len(tir.NAMES)
_ITERATIONS = _THEIRS - 3
"""TVM's column for log2(1 + the product of the extents around a store)."""


def store_rows(context: meta_schedule.TuneContext, schedules: Sequence[tvm.s_tir.Schedule]) -> list[np.ndarray]:
    """Each schedule's features, as `[store, column]`.

    There are no rows if nothing is stored, or if TVM cannot lower it.
    """
    context = context_for("llvm") if context.target is None else context
    cores = max(int(context.target.attrs.get("num-cores", 1)), 1)
    return [
        np.hstack([theirs, _ours(schedule.mod, theirs, cores)])
        for schedule, theirs in zip(schedules, _theirs(context, schedules))
    ]


@cache
def context_for(target: str) -> meta_schedule.TuneContext:
    """What `store_rows` needs outside a tuning run, for a target in TVM's JSON."""
    with without_tensor_intrinsics():
        return meta_schedule.TuneContext(target=tvm.target.Target(target), num_threads="logical")


def _theirs(context: meta_schedule.TuneContext, schedules: Sequence[tvm.s_tir.Schedule]) -> list[np.ndarray]:
    candidates = [meta_schedule.MeasureCandidate(schedule, []) for schedule in schedules]
    try:
        found = meta_schedule.feature_extractor.PerStoreFeature().extract_from(context, candidates)
    except (RuntimeError, ValueError):  # one bad candidate stops the whole batch
        if len(schedules) == 1:
            return [np.zeros((0, _THEIRS), np.float32)]
        half = len(schedules) // 2
        return _theirs(context, schedules[:half]) + _theirs(context, schedules[half:])
    return [np.nan_to_num(rows.numpy().astype(np.float32).reshape(-1, _THEIRS), posinf=0, neginf=0) for rows in found]


def _ours(module: tvm.IRModule, theirs: np.ndarray, cores: int) -> np.ndarray:
    """Our columns for each of TVM's rows.

    TVM lowers the module first, which can add stores, as for a reduction across threads. Then each row takes the store
    whose number of iterations is nearest.
    """
    stores = read_stores(module) if len(theirs) else []
    if not stores:
        return np.zeros((len(theirs), len(tir.NAMES)), np.float32)
    rows = tir.describe(stores, cores)
    if len(rows) == len(theirs):
        return rows
    iterations = np.log2([1.0 + store.iterations for store in stores])
    return rows[np.abs(theirs[:, _ITERATIONS, None] - iterations).argmin(1)]
