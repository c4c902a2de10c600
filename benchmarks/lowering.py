"""How many lowerings 4,000 sampled schedules need, if each schedule, sketch or family is lowered, and the time for one.

    python benchmarks/lowering.py [DATA]

With DATA, it also counts the families in the logs of its set `cpu`.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import metaschedule as peer
import numpy as np

import costmodel
from costmodel.formats.catalog import Catalog
from costmodel.lowering.tabulation.tabulate import family_tables
from costmodel.schedule.family import Family, families_of, merged

WORKLOADS = ("conv2d", "softmax")
SAMPLED = 4000
_MOST_TIMED = 50

Item = TypeVar("Item")


def cell(lower: Callable[[Item], object], items: Sequence[Item]) -> str:
    """The number of items, and the mean time to lower one."""
    seconds = []
    for item in items[:_MOST_TIMED]:
        start = time.process_time()
        lower(item)
        seconds.append(time.process_time() - start)
    return f"{len(items):,} at {1e3 * statistics.mean(seconds):.1f} ms"


def column(name: str) -> dict[str, str]:
    schedules = costmodel.sample_schedules(peer.graph(name), "llvm", SAMPLED)
    families = [placed.family for placed in merged(families_of(schedules))]
    sketches = {schedule.sketch.structure: schedule.sketch for schedule in schedules}
    alone = [Family.of(schedule.sketch.structure, np.array([schedule.knobs])) for schedule in schedules]
    return {
        "Schedule": cell(family_tables, alone),
        "Sketch": cell(costmodel.Sketch.tables, list(sketches.values())),
        "Family": cell(family_tables, families),
    }


def count_logged(folder: Path) -> str:
    catalog = Catalog([folder / "network_info/all_tasks.pkl"])
    logs = sorted(path for path in (folder / "measure_records").rglob("*") if path.is_file())
    schedules = [catalog.schedule(record) for log in logs for record in costmodel.read_log(log)]
    return f"The {len(schedules):,} records of `{folder.name}` form {len(merged(families_of(schedules))):,} families."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    options = parser.parse_args()
    columns = [column(name) for name in WORKLOADS]
    print(f"| Lowering each | {' | '.join(WORKLOADS)} |")
    for unit in columns[0]:
        print(f"| {unit} | {' | '.join(each[unit] for each in columns)} |")
    if options.data:
        print(count_logged(options.data / "cpu"))


if __name__ == "__main__":
    main()
