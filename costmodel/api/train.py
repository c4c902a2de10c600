"""`costmodel train`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from costmodel import files
from costmodel.api.work_folders import read_work_folder
from costmodel.datasets.logs.paths import paths_among
from costmodel.datasets.logs.problems import report_training_data
from costmodel.datasets.sources import Logs, Reading, Sources
from costmodel.files import PathLike
from costmodel.model.model import Model, load_model
from costmodel.progress import progress
from costmodel.training.checkpoints import Checkpoints
from costmodel.training.devices import Devices
from costmodel.training.loop import fit
from costmodel.training.recipe import load_recipe


def train(
    logs: Logs = None,
    *,
    output: PathLike | None = None,
    config: PathLike = "default",
    seed: int = 0,
    init: PathLike | Model | None = None,
    checkpoint_seconds: float = 30.0,
    **reading: Unpack[Reading],
) -> Model:
    """Train on logs or data sets by a recipe, shipped or your own, and save the model to `output` if given.

    With `init`, training goes on from that model, and keeps its features and network. With `output`, a checkpoint is
    kept beside it every `checkpoint_seconds`, and the same call goes on from there after an interruption. Training uses
    every device; after `jax.distributed.initialize`, those of every process, of which number 0 alone writes files.
    """
    if output is not None:
        files.check_output(output, "model", paths_among(init, config))
    sources = Sources(logs, read_work_folder, **reading)
    recipe, start = load_recipe(config), None if init is None else load_model(init)
    devices, folder = Devices(every=True), Path(f"{output}.checkpoints")
    checkpoints = Checkpoints(folder, checkpoint_seconds) if output is not None and devices.leads else None
    with files.claimed(folder, transient=True) if checkpoints else nullcontext():
        data = sources.dataset(start.features if start else recipe.features)
        if recipe.network.pooling == "analytic" and data.features.needs_tvm:  # they lack its columns
            recipe = replace(
                recipe, network=replace(recipe.network, pooling="time", depth=max(recipe.network.depth, 1))
            )
        report_training_data(data)
        with progress("training") as report:
            model = fit(data, recipe, seed, start, report, devices, checkpoints)
        if output is not None and checkpoints:
            model.save(output)
            checkpoints.discard()
    return model
