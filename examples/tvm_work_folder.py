"""Train on a MetaSchedule work folder, then rank and evaluate its records."""

import tempfile

from costmodel import CRunner, evaluate, rank, sample_schedules, train, workload
from costmodel.tvm import export_record

with tempfile.TemporaryDirectory() as folder:
    # Any folder that tune_tir wrote will do. To be quick, this one gets a few of our schedules, timed as C.
    schedules = sample_schedules(workload("matmul", n=64, m=64, k=64), "llvm", 16)
    with CRunner(repeats=1, repeat_seconds=0.002) as runner:
        for schedule, measurement in zip(schedules, runner(schedules)):
            if not measurement.error:
                export_record(schedule, folder, measurement.costs)

    model = train(folder)
    print(model)
    print("the best line:", min(rank(model, folder), key=lambda row: row["rank"])["line"])
    print("pairwise accuracy on what it learned from:", evaluate(model, folder)["pairwise"])
