"""The feature set `metaschedule`: a row for each store, from TVM's own extractor."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import tvm
from tvm.s_tir import meta_schedule

from costmodel.tvm.building import without_tensor_intrinsics

SET = "metaschedule"
COLUMNS = 164


def store_rows(context: meta_schedule.TuneContext, schedules: Sequence[tvm.s_tir.Schedule]) -> list[np.ndarray]:
    """For each schedule an array [store, column]. It has no rows if nothing is stored, or if TVM cannot lower it."""
    candidates = [meta_schedule.MeasureCandidate(schedule, []) for schedule in schedules]
    try:
        found = meta_schedule.feature_extractor.PerStoreFeature().extract_from(context, candidates)
    except (RuntimeError, ValueError):  # one bad candidate stops the whole batch
        if len(schedules) == 1:
            return [np.zeros((0, COLUMNS), np.float32)]
        half = len(schedules) // 2
        return store_rows(context, schedules[:half]) + store_rows(context, schedules[half:])
    return [np.nan_to_num(rows.numpy().astype(np.float32).reshape(-1, COLUMNS), posinf=0, neginf=0) for rows in found]


@cache
def context_for(target: str) -> meta_schedule.TuneContext:
    """What `store_rows` needs outside a tuning run, for a target in TVM's JSON."""
    with without_tensor_intrinsics():
        return meta_schedule.TuneContext(target=tvm.target.Target(target), num_threads="logical")
