"""Finding the checkpoint that belongs to a training run, also if an earlier release began the run."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from costmodel.datasets.dataset import Dataset
from costmodel.features.analytic.columns import MODELLED_WITH_TYPICAL
from costmodel.features.sets import Features
from costmodel.formats import migrations
from costmodel.model.design import Design
from costmodel.model.model import Model
from costmodel.support import plugins
from costmodel.support.files import PathLike
from costmodel.training.checkpoints import VERSION, Checkpoint, Checkpoints
from costmodel.training.devices import Devices
from costmodel.training.recipe import Recipe, load_recipe

_RECORDS_AT_ONCE = 1 << 16
_SAMPLED_RECORDS = 256
_DIGEST_LENGTH = 16
_CORRECTIONS = 1 + np.linspace(-0.03, 0.03, 1201)
"""The factors by which corrected columns may have moved the features' sum since an earlier release, finely enough to
meet every rounded sum between."""


class RunInputs(NamedTuple):
    """All that decides the result of a training run. `data` has the columns that `design` reads, or more."""

    data: Dataset
    recipe: Recipe
    design: Design
    seed: int
    init: Model | None
    devices: Devices

    @property
    def tasks(self) -> int:
        """The tasks of a step: the recipe's, rounded up so that every device gets as many."""
        return -(-self.recipe.training.tasks // self.devices.count) * self.devices.count


def checkpoint_folder(output: PathLike) -> Path:
    """Where the checkpoints of a model that is to be written to `output` are kept."""
    return Path(f"{output}.checkpoints")


def features_to_load(features: Features, stored: Features | None, output: PathLike | None) -> Features:
    """The columns to load for training on `features`, so that any run that was begun for `output` can go on.

    An earlier release's run reads other columns of `analytic`, in revision 1. A data set of version 1 has `stored` no
    more than those.
    """
    if output is None or "analytic" not in features.sets:
        return features
    versions = Checkpoints(checkpoint_folder(output), 0).first_versions().values()
    if all(version == VERSION for version in versions):
        return features
    is_as_old = stored is not None and stored.columns == migrations.VERSION_1_COLUMNS
    columns = migrations.VERSION_1_COLUMNS if is_as_old else ()
    return features.changed(columns=columns, revision=1)


def resumed(inputs: RunInputs, checkpoints: Checkpoints | None) -> tuple[RunInputs, Checkpoint | None]:
    """The run's checkpoint if it has one, and the inputs under which that goes on. Every process must call this."""
    devices = inputs.devices
    if devices.count > 1:
        devices.check_agreement(run_digest(inputs, across_processes=True))
    message = b""
    if checkpoints:
        number, digest = _stored_form(inputs, checkpoints)
        checkpoint = checkpoints.resume(digest)
        if checkpoint:
            message = msgspec.msgpack.encode((number, checkpoint.to_bytes()))
    message = devices.broadcast(message)
    if not message:
        return inputs, None
    number, packed = msgspec.msgpack.decode(message)
    checkpoint = Checkpoint.from_bytes(packed)
    form = list(_forms(inputs))[number]
    training = form.recipe.training
    training = replace(training, **migrations.former_training(checkpoint.state.first_version, training.loss))
    return form._replace(recipe=replace(form.recipe, training=training)), checkpoint


def run_digest(inputs: RunInputs, across_processes: bool = False) -> str:
    """A digest of a run's inputs, which names its checkpoints.

    It does not depend on where the logs lie, on the last digits of a feature, or on settings that a later release adds
    with a default. To compare it `across_processes`, a researcher's part counts only by the values that it computes.
    """
    return next(_digests(inputs, [1.0], across_processes))


def _digests(inputs: RunInputs, factors: Iterable[float], across_processes: bool = False) -> Iterator[str]:
    """The run's digest, were the sum of its features multiplied by each factor."""
    data = inputs.data.narrowed(inputs.design.features)
    digest = hashlib.sha256()
    for start in range(0, len(data), _RECORDS_AT_ONCE):
        records = data.records[start : start + _RECORDS_AT_ONCE]
        for field in ("stores", "task", "time"):
            digest.update(np.nan_to_num(records[field]).tobytes())
    if inputs.init:
        for _, array in sorted(inputs.init.weights.items()):
            digest.update(np.asarray(array).tobytes())
    sample, _ = data.padded(slice(None, None, len(data) // _SAMPLED_RECORDS + 1))
    feature_sum = np.abs(sample).sum(dtype=float)
    settings = _chosen_settings(inputs.recipe)
    labels = [*inputs.design.parts, *inputs.recipe.training.parts]
    parts = list(map(plugins.result_in, labels)) if across_processes else labels
    for factor in factors:
        summary = [settings, inputs.tasks, inputs.seed, f"{factor * feature_sum:.3e}", *parts]
        whole = digest.copy()
        whole.update(msgspec.json.encode(summary, order="sorted"))
        yield whole.hexdigest()[:_DIGEST_LENGTH]


def _chosen_settings(recipe: Recipe) -> dict[str, msgspec.Raw]:
    """The recipe's keys that differ from their defaults, as JSON, apart from those that hold a researcher's part."""
    defaults = msgspec.to_builtins(Recipe())
    chosen = {}
    for table in ("features", "network", "training"):
        settings = getattr(recipe, table)
        for key, value in msgspec.to_builtins(settings).items():
            if value != defaults[table].get(key) and key not in ("own", "revision") and value not in settings.parts:
                chosen[f"{table}.{key}"] = msgspec.Raw(msgspec.json.encode(value, order="sorted"))
    return chosen


def _stored_form(inputs: RunInputs, checkpoints: Checkpoints) -> tuple[int, str]:
    """The number in `_forms` and the digest of the form that has a checkpoint, or else of today's."""
    digest = run_digest(inputs)
    if digest in checkpoints.digests():
        return 0, digest
    earlier = {stored for stored, version in checkpoints.first_versions().items() if version < VERSION}
    if earlier:
        for number, form in enumerate(_forms(inputs)):
            matches = earlier.intersection(_digests(form, _CORRECTIONS))
            if matches:
                return number, min(matches)
    return 0, digest


def _forms(inputs: RunInputs) -> Iterator[RunInputs]:
    """These inputs, and then what the same call would have given each earlier release."""
    recipes = [inputs.recipe]
    for name, former_settings in migrations.FORMER_RECIPES.items():
        shipped = load_recipe(name)
        if shipped.training == inputs.recipe.training:
            for settings in ({}, *former_settings):
                training = replace(shipped.training, **settings)
                recipes.append(replace(inputs.recipe, features=shipped.features, training=training))
    designs = [inputs.design]
    for former in _former_features(inputs.design.features):
        if not inputs.init and former != inputs.design.features and inputs.data.features.holds(former):
            designs.append(inputs.design._replace(features=former))
    for design in designs:
        for recipe in recipes:
            yield inputs._replace(recipe=recipe, design=design)


def _former_features(features: Features) -> list[Features]:
    """These features with the columns of `analytic` that each earlier release's models read."""
    if "analytic" not in features.sets:
        return []
    return [features.changed(columns=columns) for columns in (migrations.VERSION_1_COLUMNS, MODELLED_WITH_TYPICAL)]
