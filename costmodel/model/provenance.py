"""What a model was trained on: which kinds of machine, and which tasks."""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from costmodel.errors import CostModelError, log
from costmodel.graph.workloads.keys import canonical
from costmodel.hardware.target import Target

if TYPE_CHECKING:
    from costmodel.model.model import Model

_checked: "WeakKeyDictionary[Model, set[str]]" = WeakKeyDictionary()


def check_trained_for(model: "Model", kind: str) -> None:
    """Warn, once for each model, if it has never seen a CPU's schedules and is given some, or a GPU's."""
    if kind and kind not in _checked.setdefault(model, set()):
        _checked[model].add(kind)
        if (seen := kinds(model)) and kind not in seen:
            log.warning(
                f"This model was trained only on {seen.pop().upper()} schedules, and these are for a {kind.upper()}, "
                "so its scores mean little. Train one on logs of that machine."
            )


def kind_of(target: str) -> str:
    """`cpu` or `gpu`; empty for a MetaSchedule target that is neither."""
    try:
        return "gpu" if Target.recorded(target, None).gpu else "cpu"
    except CostModelError:
        return ""


def task_digest(key: str, target: str) -> str:
    return hashlib.sha256(f"{canonical(key)} {kind_of(target)}".encode(errors="replace")).hexdigest()[:12]


def trained_on(tasks: Iterable[tuple[str, str]], init: "Model | None") -> dict[str, Any]:
    """The entries of `Model.info` for these workload keys and targets, added to those of the starting model."""
    tasks = list(tasks)
    found = {kind_of(target) for _, target in tasks} | (kinds(init) if init else set())
    digests = {task_digest(*task) for task in tasks} | (task_digests(init) if init else set())
    return {"kinds": sorted(found - {""}), "task_digests": sorted(digests)}


def task_digests(model: "Model") -> set[str]:
    """Empty for a file that does not record them."""
    return _listed(model, "task_digests")


def kinds(model: "Model") -> set[str]:
    """Empty if nothing says. Where `info` does not, the mean of the column that flags a GPU does."""
    if "kinds" in model.info or not model.info.get("records"):
        return _listed(model, "kinds")
    names = model.features.names
    flags = [names.index(name) for name in ("analytic.gpu", "is_gpu") if name in names]
    described = {str(model.hardware.kind)} & {"cpu", "gpu"} if model.hardware else set()
    if not flags:
        return described
    share = np.asarray(model.weights["mean"])[:, flags[0]]
    found = {kind for kind, seen in (("cpu", share < 0.999), ("gpu", share > 0)) if seen.any()}
    return found | described


def _listed(model: "Model", name: str) -> set[str]:
    found = model.info.get(name)
    return set(map(str, found)) if isinstance(found, list) else set()
