"""Training recipes: the TOML files of `configs/recipes`."""

from typing import Annotated, Literal

import msgspec

from costmodel import config
from costmodel.config import Config
from costmodel.datasets.splits import Split
from costmodel.features.sets import Features
from costmodel.files import PathLike
from costmodel.model.design import Architecture

Loss = Literal["logistic", "hinge", "lambdarank", "listwise", "regression"]
_Count = Annotated[int, msgspec.Meta(ge=1)]
_Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class Training(Config, frozen=True, kw_only=True):
    """A step ranks `records` records of each of `tasks` tasks. Training lasts `epochs` passes over the records,
    within `min_steps` and `max_steps`, and stops early after `patience` worse validation results in a row."""

    loss: Loss = "logistic"
    epochs: Annotated[float, msgspec.Meta(ge=0)] = 10
    min_steps: Annotated[int, msgspec.Meta(ge=0)] = 200
    max_steps: Annotated[int, msgspec.Meta(ge=0)] = 1_000_000
    tasks: _Count = 8
    records: Annotated[int, msgspec.Meta(ge=2)] = 32
    learning_rate: Annotated[float, msgspec.Meta(gt=0)] = 2e-3
    weight_decay: Annotated[float, msgspec.Meta(ge=0)] = 0.01
    """For up to 4,000 records; beyond that it falls with their fourth root."""
    noise: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """Standard deviation of the noise added to the standardised features, drawn once for each task of a step."""
    sharpness: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    """Multiplies the scores inside a rank loss; with "analytic" pooling, in units of each task's typical gap."""
    calibration: Annotated[float, msgspec.Meta(ge=0)] = 0.1
    """With "analytic" pooling, the weight of the error in log seconds."""
    mix_tasks: bool = False
    """Rank a step's records as one list, by throughput relative to their task's best, as TenSet does."""
    validation: _Share = 0.1
    split: Split = "task"
    checks: _Count = 10
    patience: _Count = 4
    tolerance: _Share = 0.02
    """A check counts as worse only if its pairwise accuracy is this far below the best: validation is noisy."""
    fine_tune_rate: Annotated[float, msgspec.Meta(gt=0)] = 0.3
    """Multiplies the learning rate when training starts from a model."""
    fine_tune_steps: Annotated[int, msgspec.Meta(ge=0)] | None = None
    """Then replaces `min_steps`: a few records are soon overfitted."""


class Recipe(Config, frozen=True, kw_only=True):
    name: str = "custom"
    features: Features = Features()
    network: Architecture = Architecture()
    training: Training = Training()


def load_recipe(name: PathLike | Recipe) -> Recipe:
    return name if isinstance(name, Recipe) else config.load(Recipe, name, "recipes")
