"""`costmodel dataset`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from costmodel import files
from costmodel.api.paths import Paths, find_logs, is_dataset, is_work_folder, listed
from costmodel.api.sources import LogReader
from costmodel.errors import CostModelError
from costmodel.files import PathLike
from costmodel.formats.catalog import Definitions
from costmodel.hardware.description import Hardware
from costmodel.hardware.machines import load_hardware

if TYPE_CHECKING:
    from costmodel.features.sets import Features
    from costmodel.training.store import Store


def build_dataset(
    logs: Paths = None,
    *,
    output: PathLike,
    sets: str | Sequence[str] | None = None,
    buffers: int | None = None,
    cache_line: int | None = None,
    prune: bool = False,
    tasks: Any = None,
    workloads: Paths = None,
    lists: Paths = None,
    hardware: PathLike | Hardware | None = None,
    strict: bool = False,
    ray: str | None = None,
) -> dict[str, Any]:
    """Featurise logs into the folder `output`, which `train`, `rank` and `evaluate` then take in place of them.

    Only what is new or has changed is featurised. The data set keeps its other logs, unless `prune` is set, and its
    feature sets, unless `sets` names others; a new one has `analytic`. Returns its `sets`, `logs`, `records` and
    `bytes`, and how many logs this call `featurised` and `removed`.
    """
    from costmodel.training.problems import reported
    from costmodel.training.store import Store
    from costmodel.training.updating import Update

    store = Store(folder := Path(output))
    exists = (folder / files.DATASET).exists()
    named = find_logs(logs, lists) if listed(logs) or listed(lists) or prune or not exists else []
    for path in filter(is_dataset, named):
        raise CostModelError(f"{Path(path).parent}: this is a data set, and not a log. Name it with -o, to update it.")
    if not exists and folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise CostModelError(f"{folder}: this is not a data set, and not an empty folder. Choose a new folder.")
    definitions = Definitions(listed(tasks), listed(workloads))
    machine = None if hardware is None else load_hardware(hardware)
    with files.claimed(folder):
        earlier = _earlier(store, bool(named)) if exists else None
        features = _features(earlier, sets, any(map(is_work_folder, named)), buffers=buffers, cache_line=cache_line)
        update = Update(store, named, features, machine, definitions.catalog(), prune)
        reader = LogReader(list(update.due), definitions, features.needs_hardware, strict, ray)
        update.run(reported(reader.featurized(features, lambda path: update.due[path].origin), strict, update.sound))
        shards = [shard for entry in update.entries.values() for shard in entry.shards]
        return {
            "sets": list(features.sets),
            "logs": len(update.entries),
            "records": sum(shard.records for shard in shards),
            "bytes": sum(path.stat().st_size for shard in shards for path in shard.paths(store.shards)),
            "featurised": len(update.due),
            "removed": len(update.removed),
        }


def _earlier(store: "Store", named: bool) -> "Features | None":
    """The features that a data set has. If its description is damaged, an entry still knows them."""
    from costmodel.training.shards import DamagedError

    try:
        description = store.description()
    except DamagedError:
        return next((store.entry(number).features for number in store.numbers()), None)
    if not (description.complete or named):
        raise CostModelError(f"{store.folder}: its last update did not finish. Name the same logs as that one did.")
    return description.features


def _features(earlier: "Features | None", sets: Any, work_folders: bool, **options: int | None) -> "Features":
    from costmodel.features.extract import features_named
    from costmodel.features.sets import FROM_TVM

    kept = {name: getattr(earlier, name) for name in options} if earlier else {}
    given = {name: value for name, value in options.items() if value is not None}
    usual = earlier.sets if earlier else FROM_TVM.sets if work_folders else "analytic"
    features = features_named(sets or usual, **kept | given)
    if work_folders and features.sets != FROM_TVM.sets:
        raise CostModelError(
            "MetaSchedule's work folders have the feature sets `metaschedule` and `tir`, and no others. "
            "Give them a data set of their own, without --set."
        )
    return features
