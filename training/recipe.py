"""Training recipes: the TOML files of `configs/recipes`, and how one is fitted to a kind of program and a data set."""

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec.structs import replace

from costmodel.datasets.dataset import Dataset
from costmodel.datasets.splits import Split
from costmodel.features.sets import Features
from costmodel.model.kinds import LOOP_NESTS, Kind
from costmodel.model.networks.architecture import Architecture
from costmodel.support import plugins
from costmodel.support.config import Config, load
from costmodel.support.errors import CostModelError, log, suggestion
from costmodel.support.files import PathLike

if TYPE_CHECKING:
    import optax
    from flax import nnx

    from costmodel.training.losses import Loss

DEFAULT = "default"
"""Given as a recipe, this word stands for the default one of the data's kind of program, as None does."""

TIME_LOSS = "time"
"""The loss that ranks nothing: it is the Huber loss of the error in log seconds alone."""
SHIPPED_LOSSES = ("logistic", "top_heavy", "hinge", "lambdarank", "ndcg2", "listwise", "regression", TIME_LOSS)
"""That, and the names in `losses.LOSSES`, which is slow to import."""

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_Exponent = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Training(plugins.WithParts, frozen=True, kw_only=True):
    """The `[training]` table of a recipe.

    A step ranks `records` records of each of `tasks` tasks. Training lasts `epochs` passes over the records, within
    `min_steps` and `max_steps`, and stops early after `patience` worse validation results in a row.
    """

    loss: str = "logistic"
    """A shipped loss, or a researcher's."""
    optimizer: str | msgspec.UnsetType = msgspec.UNSET
    """A researcher's Optax optimiser, in place of AdamW with `learning_rate` and `weight_decay`."""
    epochs: Annotated[float, msgspec.Meta(ge=0)] = 10
    min_steps: Annotated[int, msgspec.Meta(ge=0)] = 200
    max_steps: Annotated[int, msgspec.Meta(ge=0)] = 1_000_000
    tasks: _Count = 8
    records: Annotated[int, msgspec.Meta(ge=2)] = 32
    learning_rate: Annotated[float, msgspec.Meta(gt=0)] = 2e-3
    """The highest rate of a cosine schedule."""
    weight_decay: Annotated[float, msgspec.Meta(ge=0)] = 0.01
    """The decay for up to 4,000 records. Beyond that it falls with their fourth root.

    When training starts from a model, it pulls towards that model's weights.
    """
    noise: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """The standard deviation of the noise added to the standardised features, drawn once for each task of a step."""
    noise_fade: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.25
    """The last share of the steps, over which the noise fades out. Without that, times are right only under noise."""
    generation_dropout: _Share = 0.0
    """For operators, the share of a step's tasks whose GPU's generation the network is not told.

    It so learns what all generations have in common, which is what it gives for one that it has never seen.
    """
    sharpness: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    """Multiplies the scores inside a rank loss; with "analytic" pooling, in units of each task's typical gap."""
    calibration: Annotated[float, msgspec.Meta(ge=0)] = 0.1
    """With "analytic" pooling, the weight of the error in log seconds."""
    cost_shrinkage: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """With "analytic" pooling, the weight of the mean squared logarithm of the fitted costs over the textbook's."""
    shrinkage: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """The same for the network's factors on those costs.

    It keeps a factor near 1 where the data say little of it, as they do of work that only another kernel has.
    """
    evenness: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """With "analytic" pooling, the weight of the variance of those logarithms among a store's kinds of work.

    One GPU's times seldom tell which resource a delay is due to. This spreads it, so that it carries over to others.
    """
    huber_delta: Annotated[float, msgspec.Meta(gt=0)] = 0.25
    """The error in log seconds beyond which its loss grows linearly."""
    mix_tasks: bool = False
    """Rank a step's records as one list, by throughput relative to their task's best, as TenSet does."""
    by_records: bool | _Exponent = False
    """Draw a task in proportion to its records, or to this power of them, and not each as often as any other."""
    validation: _Share = 0.1
    """The share that is held out. The members of an ensemble hold out different folds."""
    split: Split = "task"
    """What is held out: "task"s, "machine"s, or records "within-task"."""
    checks: _Count = 10
    """How many times the validation share is judged. Training keeps the last weights that were not worse."""
    patience: _Count = 4
    tolerance: _Share = 0.02
    """A check counts as worse only if its pairwise accuracy is this far below the best, since validation is noisy."""
    fine_tune_rate: Annotated[float, msgspec.Meta(gt=0)] = 0.3
    """Multiplies the learning rate when training starts from a model."""
    fine_tune_steps: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """Replaces `min_steps` when training starts from a model, since a few records are soon overfitted."""

    def __post_init__(self) -> None:
        if self.loss not in SHIPPED_LOSSES and self.loss not in self.parts:
            if plugins.find("loss", self.loss) is None:
                raise CostModelError(
                    f"There is no loss {self.loss!r}. {suggestion(self.loss, SHIPPED_LOSSES)} "
                    "For one of your own, give --plugins FILE.py."
                )
            self._replace_name_by_label("loss", self.loss)
        if self.optimizer is not msgspec.UNSET and self.optimizer not in self.parts:
            self._replace_name_by_label("optimizer", self.optimizer)

    def _replace_name_by_label(self, field: str, name: str) -> None:
        label = plugins.label_of(field, plugins.part(field, name), name)
        msgspec.structs.force_setattr(self, field, label)


class Recipe(Config, frozen=True, kw_only=True):
    """The features, the network and the training of a model. Its `name` is only for messages and records."""

    name: str = "custom"
    features: Features = Features()
    network: Architecture = Architecture()
    training: Training = Training()

    @property
    def read(self) -> Features:
        """The columns that its network reads."""
        return self.features.modelled() if self.network.timed else self.features


def load_recipe(source: PathLike | Recipe) -> Recipe:
    """A shipped recipe by its name, or the recipe in a file."""
    return source if isinstance(source, Recipe) else load(Recipe, source, "recipes")


def recipe_for(config: PathLike | Recipe | None, kind: Kind) -> Recipe:
    """The recipe `config` for a kind of program, or without one that kind's default recipe.

    A recipe that is written for loop nests serves every kind: it keeps its settings and the researcher's feature sets,
    and reads that kind's columns in place of the shipped sets that it names.
    """
    recipe = load_recipe(kind.recipe if config is None or config == DEFAULT else config)
    features = recipe.features
    if features.describes(kind.name) or not features.describes(LOOP_NESTS.name):
        return recipe
    features = features.changed(sets=(*kind.features.sets, *features.own_sets))
    return replace(_with_columns(recipe, features), features=features)


def for_times(recipe: Recipe, network: Architecture, kind: Kind) -> Recipe:
    """The recipe for a kind whose times are predicted, and not ranked. It trains this `network`.

    The usual rank losses give way to the loss `time`. Any other, and a network that predicts no time, are refused.
    """
    if not network.timed:
        raise CostModelError(
            f"The times of {kind.name} come from the analytic model, which chooses each one's configuration, and this "
            f'network has none. Use the recipe `{kind.recipe}`, or one with pooling = "analytic" and no `module`.'
        )
    training = recipe.training
    if training.loss not in (TIME_LOSS, "logistic", "top_heavy"):
        raise CostModelError(
            f"The loss {plugins.name_in(training.loss)!r} ranks a task's records, and those of {kind.name} are "
            f'different shapes, whose times are to be predicted. Use loss = "{TIME_LOSS}".'
        )
    if training.loss == TIME_LOSS:
        return recipe
    return replace(recipe, training=replace(training, loss=TIME_LOSS, split="within-task"))


def recipe_to_fit(
    config: PathLike | Recipe | None,
    data: Dataset,
    *,
    fine_tuning: bool = False,
    network: "str | Callable[..., nnx.Module] | None" = None,
    loss: "str | Loss | None" = None,
    optimizer: "str | optax.GradientTransformation | None" = None,
    steps: int | None = None,
) -> Recipe:
    """The recipe by which to train on all the columns of a data set. What is not None replaces the recipe's."""
    recipe = recipe_for(config, data.kind)
    default = recipe_for(None, data.kind)
    is_default = replace(recipe, name=default.name) == default
    lacking = [name for name in recipe.features.sets if name not in data.features.sets]
    if lacking and not (is_default or fine_tuning):
        log.warning(f"The recipe {recipe.name!r} is meant for the feature set {lacking[0]!r}, which the data lack.")
    recipe = _with_columns(recipe, data.features)
    if network is not None:
        members = 1 if is_default else recipe.network.members  # the default's ensemble is of its own network only
        recipe = replace(recipe, network=replace(recipe.network, members=members).with_module(network))
    return replace(recipe, training=_with_overrides(recipe.training, loss, optimizer, steps))


def _with_columns(recipe: Recipe, features: Features) -> Recipe:
    """The recipe for data with these features. If the analytic model's are missing, times are learned outright."""
    if features.has_analytic_model or not (recipe.network.timed and recipe.features.has_analytic_model):
        return recipe
    network = replace(recipe.network, pooling="time", depth=max(recipe.network.depth, 1))
    return replace(recipe, network=network)


def _with_overrides(
    training: Training,
    loss: "str | Loss | None",
    optimizer: "str | optax.GradientTransformation | None",
    steps: int | None,
) -> Training:
    fields = msgspec.structs.asdict(training)
    for field, part in (("loss", loss), ("optimizer", optimizer)):
        if part is not None:
            fields[field] = part if isinstance(part, str) else plugins.label_of(field, part)
    if steps is not None:
        if not isinstance(steps, numbers.Integral) or steps < 0:
            raise CostModelError(f"Cannot train for {steps!r} steps. Give a whole number of 0 or more.")
        fields |= dict.fromkeys(("min_steps", "max_steps", "fine_tune_steps"), int(steps))
    return Training(**fields)
