"""Tune with MetaSchedule, and our pretrained model in place of "xgb"."""

import tempfile
from pathlib import Path

from tvm import te
from tvm.s_tir import meta_schedule

from costmodel.tvm import Builder, CostModel, export_target, without_tensor_intrinsics

A, B, k = te.placeholder((64, 64), name="A"), te.placeholder((64, 64), name="B"), te.reduce_axis((0, 64), "k")
C = te.compute((64, 64), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")

model = CostModel("x86-metaschedule")
with tempfile.TemporaryDirectory() as folder, without_tensor_intrinsics():
    database = meta_schedule.tune_tir(
        te.create_prim_func([A, B, C]),
        export_target("llvm"),
        folder,
        max_trials_global=4,
        cost_model=model,
        builder=Builder(workers=1),
        strategy=meta_schedule.search_strategy.EvolutionarySearch(population_size=64, genetic_num_iters=1),  # brief
    )
    model.save(Path(folder, "tuned.safetensors"))  # with what it learned from these trials

times = sorted(float(record.run_secs[0]) for record in database.get_all_tuning_records())
print(f"best of {len(times)} trials: {1e6 * times[0]:.1f} us")
