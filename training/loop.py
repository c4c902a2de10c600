"""The training loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from costmodel.errors import CostModelError
from costmodel.model.model import Design, Model, Weights
from costmodel.training import metrics
from costmodel.training.dataset import Dataset
from costmodel.training.recipe import Recipe, Training
from costmodel.training.sampling import Sampler, comparable
from costmodel.training.splits import held_out
from costmodel.training.step import ADAM, Rates
from costmodel.training.step import step as take_step

Progress = Callable[[int, int, str], None]
"""Told the steps done, the steps planned, and the latest validation result."""

_LEAST_SPREAD = 0.3
_FEW_RECORDS = 4000
_WARM_UP = 0.05
_MOST_VALIDATION = 50_000


def fit(
    data: Dataset, recipe: Recipe, seed: int = 0, init: Model | None = None, progress: Progress | None = None
) -> Model:
    """Train a model, or go on from `init`, whose features and network then replace the recipe's.

    The members of an ensemble hold out different folds, so together they learn from every task.
    """
    design = init.design if init else Design(data.features, recipe.network)
    if init:
        init.require(data.features)
    groups = comparable(data)
    if not groups:
        raise CostModelError(
            "Nothing to learn from: no task has two measured records with different times. Give more logs."
        )
    data, settings = data.select(np.concatenate(groups)), recipe.training
    decay = settings.weight_decay * min(1.0, (_FEW_RECORDS / len(data)) ** 0.25)
    settings = msgspec.structs.replace(settings, weight_decay=decay)
    steps = round(settings.epochs * len(data) / (settings.tasks * settings.records))
    steps = min(max(steps, settings.min_steps), settings.max_steps)
    count, members, curves = design.network.members, [], []
    for member in range(count):
        mask = held_out(data, settings.split, settings.validation, seed, member)
        if not comparable(data.select(~mask)):
            mask[:] = False
        if init:
            weights = {name: array[member] for name, array in init.weights.items()}
        else:
            weights = design.fresh(seed * count + member) | _statistics(data.select(~mask))

        def report(done: int, note: str, member: int = member) -> None:
            if progress:
                progress(member * steps + done, count * steps, note)

        anchor = weights if init else {name: np.zeros(array.shape, np.float32) for name, array in weights.items()}
        rate = settings.learning_rate * (settings.fine_tune_rate if init else 1)
        weights, curve = _fit_member(
            design, weights, jax.device_put(anchor), data, mask, settings, steps, rate, (seed, member), report
        )
        members.append(weights)
        curves.append(curve)
    info = {
        "recipe": msgspec.to_builtins(recipe),
        "seed": seed,
        "records": len(data),
        "tasks": len(groups),
        "curves": curves,
    }
    hardware = data.hardware or (init.hardware if init else None)
    return Model(
        design, {name: jnp.asarray(np.stack([each[name] for each in members])) for name in members[0]}, hardware, info
    )


def _statistics(data: Dataset) -> Weights:
    """From at most 20,000 evenly spaced records. A column that hardly varies is not blown up."""
    rows, mask = data.padded(slice(None, None, max(len(data) // 10_000, 1)))
    real = rows[mask].astype(np.float64)
    scale = 1 / np.maximum(real.std(0), _LEAST_SPREAD)
    return {"mean": jnp.asarray(real.mean(0).astype(np.float32)), "scale": jnp.asarray(scale.astype(np.float32))}


def _fit_member(
    design: Design, weights: Weights, anchor: Weights, data: Dataset, mask: np.ndarray, settings: Training,
    steps: int, rate: float, seed: tuple[int, int], report: Callable[[int, str], None],
) -> tuple[Weights, list[dict[str, Any]]]:  # fmt: skip
    """The last weights that validated within the tolerance of the best, and the learning curve."""
    single = design._replace(network=msgspec.structs.replace(design.network, members=1))
    sampler = Sampler(data.select(~mask), int(data.records["stores"].max()), settings.tasks, settings.records, seed)
    validation = data.select(np.flatnonzero(mask)[:: -(-int(mask.sum() + 1) // _MOST_VALIDATION)])
    state, best, best_figure, waited = ADAM.init(weights), weights, -np.inf, 0
    curve: list[dict[str, Any]] = []
    losses, note = [], ""
    for step in range(steps):
        share = min((step + 1) / (_WARM_UP * steps), 1) * (0.51 + 0.49 * np.cos(np.pi * step / steps))
        numbers = rate * share, settings.weight_decay, settings.noise, settings.sharpness, settings.calibration
        rates = Rates(*map(np.float32, numbers))
        draw = np.uint32(hash((*seed, step)) % 2**32)
        weights, state, loss = take_step(
            single, settings.loss, settings.mix_tasks, weights, anchor, state, sampler.batch(step), rates, draw
        )
        losses.append(loss)
        if (step + 1) * settings.checks // steps > step * settings.checks // steps:
            figure = _validate(single, weights, validation)
            curve.append({"step": step + 1, "loss": float(np.mean(losses)), "validation": figure})
            if not np.isfinite(curve[-1]["loss"]):
                raise CostModelError("Training diverged. Lower `learning_rate` in the recipe.")
            losses, note = [], "" if figure is None else f"validation pairwise {figure:.3f}"
            best_figure = max(best_figure, figure or 0)
            best, waited = (weights, 0) if (figure or 0) >= best_figure - settings.tolerance else (best, waited + 1)
            if waited >= settings.patience:
                break
        report(step + 1, note)
    report(steps, note)
    return best, curve


def _validate(design: Design, weights: Weights, data: Dataset) -> float | None:
    groups = comparable(data)
    if not groups:
        return None
    member: Any = {name: np.asarray(array)[None] for name, array in weights.items()}
    scores = metrics.member_scores(Model(design, member), data)[:, 0]
    return float(np.mean([metrics.pairwise(scores[own], data.records["time"][own]) for own in groups]))
