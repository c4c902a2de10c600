"""The training loop."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from msgspec.structs import replace

from costmodel.datasets.dataset import Dataset
from costmodel.model.analytic import check_trainable
from costmodel.model.design import Design
from costmodel.model.model import Model
from costmodel.model.networks.state import Weights
from costmodel.model.provenance import trained_on
from costmodel.support import plugins
from costmodel.support.errors import CostModelError, log
from costmodel.training import metrics, parts
from costmodel.training.checkpoints import Checkpoint, Checkpoints, TrainingState
from costmodel.training.devices import Devices
from costmodel.training.intervals import HeldOutErrors, interval_entries
from costmodel.training.recipe import Recipe, for_times
from costmodel.training.resuming import RunInputs, resumed
from costmodel.training.step import Hyperparameters, Learner, StepFault, StepOutcome, fresh_state, take_step

Progress = Callable[[int, int, str], None]
"""Is told the steps done, the steps planned, and the latest validation result."""

_LEAST_DEVIATION = 0.3
"""A column's standard deviation counts as at least this, so that one which hardly varies is not blown up."""
_FULL_DECAY_RECORDS = 4000
_MOST_VALIDATION_RECORDS = 50_000
_STATISTICS_RECORDS = 10_000
_MOST_UNREAD_OUTCOMES = 64


def trained(
    data: Dataset,
    recipe: Recipe,
    seed: int = 0,
    init: Model | None = None,
    progress: Progress | None = None,
    devices: Devices | None = None,
    checkpoints: Checkpoints | None = None,
) -> Model:
    """Train a model, or go on from `init`, whose features and network then replace the recipe's.

    The members of an ensemble hold out different folds, so together they learn from every task. Of several processes,
    only the one that leads has `checkpoints`.
    """
    devices = devices or Devices(every=False)
    inputs = _inputs(data, recipe, seed, init, devices)
    with devices.reporting_lost_processes():
        inputs, checkpoint = resumed(inputs, checkpoints)
        if inputs.design.network.timed and not (init or checkpoint):
            check_trainable(inputs.design.features.names)
        run = _Run(inputs, checkpoint)
        for note in run.steps():
            if checkpoints and checkpoints.due:
                run.read_outcomes()
                checkpoints.save(run.state, run.arrays)
            if progress:
                progress(run.steps_done, run.members * run.steps_per_member, note)
    return run.model()


def _inputs(data: Dataset, recipe: Recipe, seed: int, init: Model | None, devices: Devices) -> RunInputs:
    """A run's inputs, with the researcher's parts identified as they are at this moment."""
    if init:
        init.require(data.features)
    design = init.design if init else Design(replace(recipe, features=data.features).read, recipe.network)
    if not data.kind.ranks_records:
        recipe = for_times(recipe, design.network, data.kind)
    inputs = RunInputs(data, recipe, design, seed, init, devices)
    recipe, design = parts.identified(recipe, design, inputs.tasks)
    return inputs._replace(recipe=recipe, design=design)


class _Fold(NamedTuple):
    """What one member learns from, as the record numbers of each task, and what it is validated on."""

    tasks: list[np.ndarray]
    validation: Dataset


class _Run:
    """One training run. All that changes is in `state` and `arrays`, and the rest follows from its inputs."""

    def __init__(self, inputs: RunInputs, checkpoint: Checkpoint | None) -> None:
        self.inputs = inputs
        self.data = inputs.data.narrowed(inputs.design.features)
        self.settings = settings = inputs.recipe.training
        self.members = inputs.design.network.members
        self.member_design = inputs.design._replace(network=replace(inputs.design.network, members=1))
        penalises_factors = bool(settings.shrinkage or settings.evenness)
        self.learner = Learner(
            self.member_design, settings.loss, settings.optimizer or None, settings.mix_tasks, penalises_factors
        )
        self.tasks = self.data.learnable()
        self.records = sum(map(len, self.tasks))
        self.steps_per_member = self._planned_steps()
        self.hyperparameters = self._hyperparameters()
        self.state, self.arrays = checkpoint or Checkpoint(TrainingState(), {})
        self._unread: list[StepOutcome] = []
        if inputs.tasks != settings.tasks:
            log.info(
                f"A step takes {inputs.tasks} tasks and not {settings.tasks}, to share among {inputs.devices.count} "
                "devices."
            )

    def _planned_steps(self) -> int:
        settings = self.settings
        for_epochs = round(settings.epochs * self.records / (self.inputs.tasks * settings.records))
        least = settings.min_steps
        if self.inputs.init and settings.fine_tune_steps is not None:
            least = settings.fine_tune_steps
        return min(max(for_epochs, least), settings.max_steps)

    def _hyperparameters(self) -> Hyperparameters:
        settings = self.settings
        rate_factor = settings.fine_tune_rate if self.inputs.init else 1
        decay_factor = min(1.0, (_FULL_DECAY_RECORDS / self.records) ** 0.25)
        return Hyperparameters(
            learning_rate=np.float32(settings.learning_rate * rate_factor),
            weight_decay=np.float32(settings.weight_decay * decay_factor),
            steps=np.float32(self.steps_per_member),
            noise=np.float32(settings.noise),
            generation_dropout=np.float32(settings.generation_dropout),
            sharpness=np.float32(settings.sharpness),
            calibration=np.float32(settings.calibration),
            cost_shrinkage=np.float32(settings.cost_shrinkage),
            shrinkage=np.float32(settings.shrinkage),
            evenness=np.float32(settings.evenness),
            huber_delta=np.float32(settings.huber_delta),
        )

    @property
    def steps_done(self) -> int:
        """The steps of all members so far, counting those that stopped early as complete."""
        return (len(self.state.curves) - 1) * self.steps_per_member + self.state.step

    def steps(self) -> Iterator[str]:
        """Train the members that are not finished. After each step, this yields the latest validation result."""
        for member in range(max(len(self.state.curves) - 1, 0), self.members):
            yield from self._member_steps(member)
            self.arrays[f"member{member}"] = jax.tree.map(np.asarray, self.arrays["best"])

    def _member_steps(self, member: int) -> Iterator[str]:
        settings = self.settings
        devices = self.inputs.devices
        fold = self._fold(member)
        anchor = self._anchor(member)
        if member == len(self.state.curves):
            self._begin(anchor if self.inputs.init else self._fresh_weights(member, fold))
        anchor = devices.replicate(anchor)
        self._place_arrays()
        shape = (self.inputs.tasks, settings.records)
        stores = self.data.most_stores(self.tasks)
        sampler = self.data.sampler(fold.tasks, shape, (self.inputs.seed, member), stores, settings.by_records)
        local_tasks = devices.local_tasks(self.inputs.tasks)
        state = self.state
        arrays = self.arrays
        note = ""
        while state.step < self.steps_per_member and state.waited < settings.patience:
            batch = devices.shard(sampler.batch(state.step, local_tasks))
            seed = np.uint32(hash((self.inputs.seed, member, state.step)) % 2**32)
            arrays["weights"], arrays["optimizer"], outcome = take_step(
                self.learner, arrays["weights"], anchor, arrays["optimizer"], batch, self._faded(state.step), seed
            )
            state.step += 1
            self._unread.append(outcome)
            if self._checks_within(state.step) > self._checks_within(state.step - 1):
                note = self._check(fold.validation)
            elif state.step == 1 or len(self._unread) >= _MOST_UNREAD_OUTCOMES:
                self.read_outcomes()
            yield note

    def _fold(self, member: int) -> _Fold:
        """A member's split of the records. If it would leave nothing to learn from, nothing is held out."""
        settings = self.settings
        is_held_out = self.data.held_out(settings.split, settings.validation, self.inputs.seed, member, self.tasks)
        kept = self.data.comparable([records[~is_held_out[records]] for records in self.tasks])
        if not kept:
            return _Fold(self.tasks, self.data.select(np.zeros(0, int)))
        held_out = np.concatenate([records[is_held_out[records]] for records in self.tasks])
        held_out = held_out[self.data.trusted[held_out]]
        stride = len(held_out) // _MOST_VALIDATION_RECORDS + 1
        return _Fold(kept, self.data.select(held_out[::stride]))

    def _anchor(self, member: int) -> Weights:
        """What a member's weights decay towards: those of the starting model, or else zero."""
        if self.inputs.init:
            return {name: np.asarray(array)[member] for name, array in self.inputs.init.weights.items()}
        return {name: np.zeros(shape, np.float32) for name, shape in self.inputs.design.shapes().items()}

    def _fresh_weights(self, member: int, fold: _Fold) -> Weights:
        weights = self.inputs.design.fresh(self.inputs.seed * self.members + member)
        return weights | _column_statistics(self.data, fold.tasks)

    def _begin(self, weights: Weights) -> None:
        """Start the next member with these weights."""
        self.arrays |= {"weights": weights, "best": weights}
        self.arrays.pop("optimizer", None)
        self.state = TrainingState(curves=[*self.state.curves, []], first_version=self.state.first_version)

    def _place_arrays(self) -> None:
        """Put the weights and the optimiser's state on the devices. A checkpoint holds only that state's leaves."""
        arrays = self.arrays
        optimizer = fresh_state(self.learner, arrays["weights"], self.hyperparameters)
        if "optimizer" in arrays:
            optimizer = jax.tree.unflatten(jax.tree.structure(optimizer), jax.tree.leaves(arrays["optimizer"]))
        arrays["weights"] = self.inputs.devices.replicate(arrays["weights"])
        arrays["optimizer"] = self.inputs.devices.replicate(optimizer)

    def _faded(self, step: int) -> Hyperparameters:
        """A step's settings, with the noise fading out towards the end."""
        share_left = 1 - step / self.steps_per_member
        if share_left >= self.settings.noise_fade:
            return self.hyperparameters
        strength = np.float32(share_left / self.settings.noise_fade)
        return self.hyperparameters._replace(noise=self.hyperparameters.noise * strength)

    def _checks_within(self, steps: int) -> int:
        return steps * self.settings.checks // self.steps_per_member

    def read_outcomes(self) -> None:
        """Record the latest steps' losses, and raise their first fault. This waits for the device, so it is rare."""
        first_step = self.state.step - len(self._unread) + 1
        for step, outcome in enumerate(jax.device_get(self._unread), first_step):
            if outcome.fault:
                raise CostModelError(self._describe(StepFault(int(outcome.fault)), step))
            self.state.losses.append(float(outcome.loss))
        self._unread.clear()

    def _describe(self, fault: StepFault, step: int) -> str:
        """The message for a number that was not finite in this step."""
        network = self.inputs.design.network
        if not (network.parts or self.settings.parts):
            return "Training diverged. Lower `learning_rate` in the recipe."
        part, label = {
            StepFault.SCORES: ("network", network.module),
            StepFault.LOSS: ("loss", self.settings.loss),
            StepFault.GRADIENT: ("network", network.module),
            StepFault.UPDATE: ("optimizer", self.settings.optimizer),
        }[fault]
        if label and not label.startswith(plugins.UNNAMED):
            part += f" {plugins.name_in(label)!r}"
        symptom = "has a gradient" if fault is StepFault.GRADIENT else "gives a number"
        remedy = "Lower the learning rate, or guard" if step > 1 or fault is StepFault.UPDATE else "Guard"
        return (
            f"The {part} {symptom} that is NaN or infinite, in step {step}. {remedy} its logarithms, roots and "
            "divisions."
        )

    def _check(self, validation: Dataset) -> str:
        """Validate the weights, and keep them as the best if they are within the tolerance of the best figure."""
        self.read_outcomes()
        state = self.state
        devices = self.inputs.devices
        accuracy = self._accuracy(self.arrays["weights"], validation) if devices.leads else None
        accuracy = msgspec.json.decode(devices.broadcast(msgspec.json.encode(accuracy)))
        state.curves[-1].append({"step": state.step, "loss": float(np.mean(state.losses)), "validation": accuracy})
        state.losses = []
        state.best_figure = max(state.best_figure, accuracy or 0)
        if (accuracy or 0) >= state.best_figure - self.settings.tolerance:
            self.arrays["best"] = self.arrays["weights"]
            state.waited = 0
        else:
            state.waited += 1
        return "" if accuracy is None else f"validation {self.data.kind.validation_figure} {accuracy:.3f}"

    def _accuracy(self, weights: Weights, data: Dataset) -> float | None:
        """One member's mean accuracy over the tasks, or None if no task has a pair.

        That is pairwise, or for records that are not ranked the mean ratio of the shorter time to the longer.
        """
        tasks = data.comparable()
        if not tasks:
            return None
        scores = self._scores(weights, data)
        accuracy = metrics.pairwise if data.kind.ranks_records else metrics.closeness
        return float(np.mean([accuracy(scores[records], data.times[records]) for records in tasks]))

    def _scores(self, weights: Weights, data: Dataset) -> np.ndarray:
        model = Model(self.member_design, {name: np.asarray(array)[None] for name, array in weights.items()})
        return metrics.member_scores(model, data)[:, 0]

    def model(self) -> Model:
        """The model of a finished run."""
        design = self.inputs.design
        init = self.inputs.init
        members = [self.arrays[f"member{member}"] for member in range(self.members)]
        weights = {name: jnp.asarray(np.stack([member[name] for member in members])) for name in members[0]}
        if design.network.parts:
            _warn_if_padding_counts(Model(design, weights), self.data.select(np.concatenate(self.tasks)[:8]))
        info = self._info()
        if design.network.timed:
            info |= interval_entries(init, self._held_out_errors(members))
        hardware = self.data.hardware or (init.hardware if init else None)
        return Model(design, weights, hardware, info)

    def _held_out_errors(self, members: list[Weights]) -> list[HeldOutErrors]:
        errors = []
        for member, weights in enumerate(members):
            validation = self._fold(member).validation
            if self.settings.validation and len(validation):
                errors.append(HeldOutErrors(validation, self._scores(weights, validation) + np.log(validation.times)))
        return errors

    def _info(self) -> dict[str, Any]:
        """The JSON that records how the model was trained, and on what."""
        data = self.data
        earlier = self.inputs.init.provenance if self.inputs.init else None
        trusted = data.trusted
        counted = [records for records in self.tasks if trusted[records[0]]]
        learned = [data.tasks[data.records["task"][records[0]]] for records in counted]
        return {
            "recipe": msgspec.to_builtins(replace(self.inputs.recipe, features=data.features.changed(columns=()))),
            "seed": self.inputs.seed,
            "records": sum(map(len, counted)),
            "tasks": len(counted),
            "curves": self.state.curves,
            **trained_on(((task.key, task.target) for task in learned), earlier),
        }


def _column_statistics(data: Dataset, tasks: list[np.ndarray]) -> Weights:
    """Each column's `mean` and `scale`, from evenly spaced records of these tasks.

    Some kinds of program leave out a column that never varies, so that the flag of an unseen kind of GPU meets no
    untrained weights.
    """
    records = np.concatenate(tasks)
    rows, mask = data.padded(records[:: max(len(records) // _STATISTICS_RECORDS, 1)])
    stores = rows[mask].astype(np.float64)
    scale = 1 / np.maximum(stores.std(0), _LEAST_DEVIATION)
    if data.kind.drops_constant_columns:
        scale[np.ptp(stores, axis=0) == 0] = 0
    return {"mean": stores.mean(0).astype(np.float32), "scale": scale.astype(np.float32)}


def _warn_if_padding_counts(model: Model, data: Dataset) -> None:
    rows, mask = data.padded()
    wider_rows, wider_mask = data.padded(stores=mask.shape[1] + 4)
    if not np.allclose(model.score_rows(rows, mask), model.score_rows(wider_rows, wider_mask), rtol=1e-3, atol=1e-3):
        log.warning(
            f"The network {plugins.name_in(str(model.design.network.module))!r} gives other scores when there is more "
            "padding, so they will differ between training and search. Leave out the stores where `mask` is false."
        )
