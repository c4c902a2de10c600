"""`costmodel demo`."""

import lzma
import tempfile
from pathlib import Path
from typing import Any

from costmodel.api.rank import evaluate
from costmodel.api.train import train
from costmodel.errors import log
from costmodel.files import PathLike, write
from costmodel.formats.catalog import Catalog
from costmodel.graph.flops import count_flops

_DATA = Path(__file__).parent.parent / "data" / "demo"


def demo(folder: PathLike | None = None, seed: int = 0) -> dict[str, Any]:
    """Train on the bundled measurements, and return `evaluate`'s verdict on tasks that the model has not seen.

    With `folder`, the logs, the task file and the model stay there.
    """
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(folder or scratch)
        tasks = unpack_demo(root)
        log.info("Training on schedules that were timed on an AMD EPYC...")
        model = train(root / "train", tasks=tasks, config="fast", seed=seed, output=root / "model.safetensors")
        log.info("Ranking the schedules of unseen tasks...")
        result = evaluate(model, root / "test", tasks=tasks)
        graphs = Catalog([tasks])
    for row in result["by_task"]:
        ops = graphs.graph(row["workload_key"]).ops
        main = max(ops, key=count_flops)
        row["operation"] = f"{main.name} {'x'.join(map(str, ops[-1].shape))}"
    return result | {"trained_on": model.info["records"]}


def unpack_demo(folder: PathLike) -> Path:
    """Write the bundled logs to `train/` and `test/` in `folder`, and return the path of their task file."""
    for packed in _DATA.glob("*.json.xz"):
        write(
            Path(folder, packed.name.partition(".")[0], packed.name.replace(".xz", "")),
            lzma.decompress(packed.read_bytes()),
        )
    write(tasks := Path(folder, "tasks.pkl"), lzma.decompress((_DATA / "tasks.pkl.xz").read_bytes()))
    return tasks
