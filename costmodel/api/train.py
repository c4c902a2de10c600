"""`costmodel train`."""

from typing import TYPE_CHECKING, Unpack

from msgspec.structs import replace

from costmodel import files
from costmodel.api.progress import progress
from costmodel.api.sources import Paths, Reading, Sources, report_unusable
from costmodel.errors import CostModelError, log
from costmodel.files import PathLike

if TYPE_CHECKING:
    from costmodel.model.model import Model


def train(
    logs: Paths = None,
    *,
    output: PathLike | None = None,
    config: PathLike = "default",
    seed: int = 0,
    init: "PathLike | Model | None" = None,
    **reading: Unpack[Reading],
) -> "Model":
    """Train on logs by a recipe, shipped or your own, and save the model to `output` if given.

    With `init`, training goes on from that model, and keeps its features and network.
    """
    if output is not None:
        files.check_writable(output)
    sources = Sources(logs, **reading)
    from costmodel.formats.log import describe_errors
    from costmodel.model.file import load_model
    from costmodel.training.loop import fit
    from costmodel.training.recipe import load_recipe
    from costmodel.training.sampling import comparable

    recipe, start = load_recipe(config), None if init is None else load_model(init)
    data = sources.dataset(start.features if start else recipe.features)
    if sources.work_folders and recipe.network.pooling == "analytic":  # TVM's features have no physics to build on
        recipe = replace(recipe, network=replace(recipe.network, pooling="time", depth=max(recipe.network.depth, 1)))
    if len(data) and (data.records["error"] != 0).all():
        raise CostModelError(
            f"{data.files[0]}: every measurement failed ({describe_errors(data.records['error'])}), so there is "
            "nothing to learn from. Give logs that hold measured times."
        )
    report_unusable(data)
    if idle := len(data.tasks) - len(comparable(data)):
        log.info(f"{idle} of {len(data.tasks)} tasks have no two different times, and add no pairs.")
    with progress("training") as report:
        model = fit(data, recipe, seed, start, report)
    if output is not None:
        model.save(output)
    return model
