"""Make the shipped model for MetaSchedule, from measured Ansor schedules and with no measuring of its own.

    python benchmarks/tvm_pretrain.py DATA/cpu epyc-zen3 -o costmodel/tvm/x86-metaschedule.safetensors

Each schedule is exported, and described by TVM's own features. It trains on the train list, less any task like one of
the tuning benchmark's, and reports on the test list.
"""

import argparse
import json
from pathlib import Path

import metaschedule
import numpy as np

from costmodel import Record, read_log
from costmodel.formats.catalog import Catalog
from costmodel.model.network import Architecture
from costmodel.training import metrics
from costmodel.training.dataset import Dataset, TaskId
from costmodel.training.loop import fit
from costmodel.training.recipe import Recipe, Training
from costmodel.tvm import export_schedule, export_target
from costmodel.tvm.datasets import FEATURES
from costmodel.tvm.stores import context_for, store_rows

RECIPE = Recipe(
    name="x86-metaschedule",
    features=FEATURES,
    network=Architecture(pooling="time", members=3),
    training=Training(epochs=25, validation=0, checks=1),
)


def rows_of(records: list[Record], catalog: Catalog) -> list[np.ndarray]:
    context = context_for(str(export_target(records[0].target)))
    return store_rows(context, [export_schedule(catalog.schedule(record)) for record in records])


def dataset(folder: Path, names: Path, catalog: Catalog) -> Dataset:
    benchmarks = {(graph.flops, graph.outputs[0].shape) for graph in map(metaschedule.graph, metaschedule.WORKLOADS)}
    parts = []
    for name in names.read_text().splitlines():
        records = [record for record in read_log(folder / name) if not record.error]
        if not records or ((graph := catalog.graph(records[0].key)).flops, graph.outputs[0].shape) in benchmarks:
            print(f"left out: {name}")
            continue
        tasks = [TaskId(record.key, record.target.text, "") for record in records]
        parts.append(Dataset.of(FEATURES, rows_of(records, catalog), [record.time for record in records], tasks, name))
    return Dataset.join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("machine")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    catalog, splits = Catalog([options.folder / "network_info" / "all_tasks.pkl"]), options.folder / "splits"
    model = fit(dataset(options.folder, splits / f"{options.machine}-train.txt", catalog), RECIPE)
    model.save(options.output)
    test = dataset(options.folder, splits / f"{options.machine}-test.txt", catalog)
    figures = metrics.summarise(test, metrics.member_scores(model, test).mean(1))
    trained = {name: model.info[name] for name in ("tasks", "records")}
    print(json.dumps(trained | {name: round(figures[name], 3) for name in ("pairwise", "top1", "top5")}))


if __name__ == "__main__":
    main()
