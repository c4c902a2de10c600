"""`costmodel train`, and its two halves: `load_dataset` and `fit`."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Unpack

from costmodel.datasets.dataset import Dataset
from costmodel.datasets.problems import report_training_data
from costmodel.datasets.sources.combined import Logs, Sources
from costmodel.datasets.sources.loaded import in_form_for
from costmodel.datasets.sources.options import Reading
from costmodel.features.sets import Features, Sets, features_named
from costmodel.model.model import Model, load_model
from costmodel.support.errors import CostModelError
from costmodel.support.files import PathLike
from costmodel.support.outputs import check_output, claimed
from costmodel.support.plugins import load_plugins
from costmodel.support.progress import progress
from costmodel.training.checkpoints import Checkpoints
from costmodel.training.devices import Devices
from costmodel.training.loop import trained
from costmodel.training.recipe import Recipe, load_recipe, recipe_for, recipe_to_fit
from costmodel.training.resuming import checkpoint_folder, features_to_load

if TYPE_CHECKING:
    import optax
    from flax import nnx

    from costmodel.training.losses import Loss


def load_dataset(logs: Logs = None, *, features: Sets | Features | None = None, **reading: Unpack[Reading]) -> Dataset:
    """Read records with their features. The features of a data set on disk stay there.

    Args:
        logs: files and folders of any format, `Record`s, or a `Dataset`.
        features: shipped sets' names and `FeatureSet`s. By default they are what a data set has, or else those of the
            default recipe for the records' kind.
        **reading: how the logs are read: `tasks`, `workloads`, `plugins`, `lists`, `hardware`, `kernel`,
            `same_machine` and `strict`, as on the command line.

    Returns:
        The records, in input order.

    >>> import costmodel
    >>> tasks = costmodel.unpack_demo("data")
    >>> data = load_dataset("data/test", tasks=tasks, features="loop_block")
    >>> first, second = data.split(by="task", share=0.3)
    >>> next(first.batches(tasks=2, records=8)).labels.shape
    (2, 8)
    """
    sources = Sources.open(logs, **reading)
    if features is None:
        return sources.dataset(sources.stored_features or recipe_for(None, sources.kind).features)
    if isinstance(features, Features):
        return sources.dataset(features)
    return sources.dataset(sources.columns_at_hand(features_named(features)))


def fit(
    data: Dataset,
    network: "str | Callable[..., nnx.Module] | None" = None,
    loss: "str | Loss | None" = None,
    optimizer: "str | optax.GradientTransformation | None" = None,
    steps: int | None = None,
    *,
    config: PathLike | Recipe | None = None,
    seed: int = 0,
    init: PathLike | Model | None = None,
    output: PathLike | None = None,
    checkpoint_seconds: float = 30.0,
) -> Model:
    """Train a model on all the columns of a data set. What is not given is as in the recipe.

    Args:
        data: the records, from `load_dataset`.
        network: an NNX module's class.
        loss: a function with Rax's signature, or a shipped loss's name.
        optimizer: one of Optax's.
        steps: how many steps to train for.
        config: a shipped recipe's name, or a TOML file; by default the recipe for the data's kind of program.
        seed: the same seed gives the same model.
        init: a model to go on from, whose features and network are kept.
        output: where to save the model. A checkpoint is kept beside it, from which the same call goes on.
        checkpoint_seconds: the time between two checkpoints.

    Returns:
        The trained model.

    >>> import costmodel, optax, rax
    >>> data = load_dataset("data/test", tasks=costmodel.unpack_demo("data"), features="loop_block")
    >>> model = fit(data, loss=rax.softmax_loss, optimizer=optax.adam(3e-3), steps=50, config="fast")
    >>> costmodel.evaluate(model, data)["pairwise"] > 0.6
    True
    """
    if not isinstance(data, Dataset):
        raise CostModelError(f"{data!r:.80} is not a data set. `load_dataset` makes one, and `train` takes logs.")
    if init is not None and network is not None:
        raise CostModelError("Training from `init` keeps that model's network. Give `init` or `network`, not both.")
    _check_model_path(output, init, config)
    start = None if init is None else load_model(init).for_kind(data.kind)
    recipe = recipe_to_fit(
        config, data, fine_tuning=init is not None, network=network, loss=loss, optimizer=optimizer, steps=steps
    )
    if start is not None:
        data = in_form_for(data, start.features)
    devices = Devices(every=True)
    folder = checkpoint_folder(output) if output is not None and devices.leads else None
    checkpoints = Checkpoints(folder, checkpoint_seconds) if folder else None
    with claimed(folder, transient=True) if folder else nullcontext():
        report_training_data(data)
        with progress("training") as report:
            model = trained(data, recipe, seed, start, report, devices, checkpoints)
        if output is not None and checkpoints:
            model.save(output)
            checkpoints.discard()
    return model


def train(
    logs: Logs = None,
    *,
    output: PathLike | None = None,
    config: PathLike | None = None,
    seed: int = 0,
    init: PathLike | Model | None = None,
    checkpoint_seconds: float = 30.0,
    **reading: Unpack[Reading],
) -> Model:
    """Train a model on measured records, by a recipe.

    Training uses every device. After `jax.distributed.initialize` it uses those of every process, of which number 0
    alone writes files.

    Args:
        logs: files and folders of any format, `Record`s, or a `Dataset`.
        output: where to save the model. A checkpoint is kept beside it, from which the same call goes on.
        config: a shipped recipe's name, or a TOML file; by default the recipe for the records' kind of program.
        seed: the same seed gives the same model.
        init: a model to go on from, whose features and network are kept.
        checkpoint_seconds: the time between two checkpoints.
        **reading: how the logs are read, as for `load_dataset`.

    Returns:
        The trained model.

    >>> import costmodel
    >>> model = train("data/test", tasks=costmodel.unpack_demo("data"), config="analytic-unfitted")
    >>> model.info["tasks"]
    8
    """
    _check_model_path(output, init, config)
    load_plugins(reading.pop("plugins", None))
    if config is not None:
        load_recipe(config)  # a faulty recipe is refused before any log is opened
    sources = Sources.open(logs, **reading)
    recipe = recipe_for(config, sources.kind)
    start = None if init is None else load_model(init).for_kind(sources.kind)
    stored = sources.stored_features
    wanted = start.features if start else recipe.read.at_revision_of(stored)
    features = features_to_load(wanted, stored, output)
    fixed = sources.fixed_features
    if fixed is not None and not fixed.holds(features):
        features = fixed  # `fit` then adapts the recipe, or refuses
    data = sources.dataset(features)
    return fit(data, config=config, seed=seed, init=start, output=output, checkpoint_seconds=checkpoint_seconds)


def _check_model_path(output: PathLike | None, init: PathLike | Model | None, config: PathLike | Recipe | None) -> None:
    """Fail before any work if the model could not be saved, or would replace an input."""
    if output is not None:
        inputs = [each for each in (init, config) if isinstance(each, str | os.PathLike)]
        check_output(output, "model", inputs)
