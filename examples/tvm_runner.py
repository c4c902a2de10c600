"""Build, check and time our schedules with TVM. `tune` and `collect` do this with `--runner tvm`."""

from costmodel import sample_schedules, workload
from costmodel.tvm import Runner

schedules = sample_schedules(workload("matmul", n=128, m=128, k=128), "llvm", 4)
with Runner(jobs=1) as runner:
    for schedule, measurement in zip(schedules, runner(schedules)):
        print(schedule.knobs, measurement.message or f"{1e3 * min(measurement.costs):.3f} ms")
