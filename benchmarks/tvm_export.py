"""How many real Ansor records become TVM schedules, and whether those are right.

    python benchmarks/tvm_export.py DATA/cpu epyc-zen3 --each all       # every successful record exports
    python benchmarks/tvm_export.py DATA/cpu epyc-zen3 --each 2 --run   # a sample builds and matches NumPy
    python benchmarks/tvm_export.py DATA/roller v100 --each 10          # a sample passes TVM's GPU verification

The first argument is a folder in TenSet's layout. A record counts as exported once TVM has read it back from a
work folder and replayed it.
"""

import argparse
import collections
import json
import random
import re
import tempfile
import time
from pathlib import Path

from tvm.s_tir import meta_schedule

from costmodel import CostModelError, Schedule, read_log
from costmodel.formats.catalog import Catalog
from costmodel.formats.log import ERRORS
from costmodel.tvm import Runner, export_record, export_target, export_workload, without_tensor_intrinsics


def verdict(schedule: Schedule) -> str:
    target = export_target(schedule.sketch.target)
    with tempfile.TemporaryDirectory() as folder:
        try:
            export_record(schedule, folder)
        except CostModelError as error:
            return "refused: " + re.sub(r"\d+", "N", str(error))[:120]
        database = meta_schedule.database.JSONDatabase(work_dir=folder)
        found = database.query_schedule(export_workload(schedule.sketch.graph), target, "main")
    if found is None:
        return "not found in the database"
    if schedule.sketch.target.gpu:
        check = meta_schedule.postproc.VerifyGPUCode()
        with without_tensor_intrinsics():
            context = meta_schedule.TuneContext(target=target, num_threads=1)
        check._initialize_with_tune_context(context)
        return "exported and verified" if check.apply(found) else "fails GPU verification"
    return "exported"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("machine")
    parser.add_argument("--each", default="2", help="records drawn from each log, or 'all'")
    parser.add_argument("--run", action="store_true", help="also build, run and compare with NumPy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    catalog, draw = Catalog([options.folder / "network_info" / "all_tasks.pkl"]), random.Random(options.seed)
    counts: collections.Counter[str] = collections.Counter()
    logs, start = sorted((options.folder / "measure_records" / options.machine).iterdir()), time.perf_counter()
    with Runner(repeats=1, repeat_seconds=0.001) as runner:
        for path in logs:
            records = [record for record in read_log(path) if not record.error]
            if options.each != "all":
                records = draw.sample(records, min(int(options.each), len(records)))
            schedules = list(map(catalog.schedule, records))
            verdicts = list(map(verdict, schedules))
            if options.run:
                verdicts = [
                    f"{ERRORS[each.error]}: {each.message}" if each.error else f"{before}, and matches NumPy"
                    for before, each in zip(verdicts, runner(schedules))
                ]
            for record, found in zip(records, verdicts):
                if not found.startswith("exported"):
                    print(f"{path.name}:{record.line}: {found}", flush=True)
            counts.update(verdicts)
    print(
        json.dumps(
            {"logs": len(logs), "records": counts.total(), "seconds": round(time.perf_counter() - start)} | counts
        )
    )


if __name__ == "__main__":
    main()
