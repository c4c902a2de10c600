"""The search methods by name, and `find_schedules`, which runs one."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from costmodel.graph.graph import Graph
from costmodel.hardware.description import Hardware, check_kind
from costmodel.hardware.machines import load_hardware, target_of
from costmodel.hardware.target import Target, as_target
from costmodel.model.kinds import LOOP_NESTS
from costmodel.model.model import Model, load_model
from costmodel.schedule.sketch import Sketch
from costmodel.search.arguments import check_whole_number, listed_functions
from costmodel.search.constraints import Constraint
from costmodel.search.objective import Objective
from costmodel.search.pool import Candidate, Pool
from costmodel.search.rounds import evolutionary_search, sample_sketches
from costmodel.search.sketching.rules import Rule
from costmodel.search.sketching.sampling import Sampler
from costmodel.search.sketching.space import GivenSpace, Space
from costmodel.support.errors import CostModelError, log, suggestion
from costmodel.support.files import PathLike

SearchMethod = Callable[[Pool], None]
"""Spends a pool's evaluations, and leaves in it what it has scored."""

DEFAULT = "evolution"
EVALUATIONS = 12288
_SEARCHES_PER_PROCESS = 16
"""A program that calls `find_schedules` is taken to call it about so often."""
_MAX_SAMPLE_SIZE = 1 << 17


def random_search(pool: Pool) -> None:
    """Score distinct random schedules of all the sketches, family by family.

    Constraints and an NPU's memories are functions of a sketch, so with those the search goes sketch by sketch.
    """
    objective = pool.objective
    if not objective.unconstrained:
        sample_sketches(pool)
        return
    sampler = Sampler(pool.space, pool.rng)
    while pool.left > 0:
        wanted = min(pool.left, _MAX_SAMPLE_SIZE)
        sample = sampler.sample(wanted)
        if sample.size:
            scores = objective.model.predict_families(sample.families, objective.hardware)
            pool.drawn.append((sample, scores))
            pool.spent += sample.size
        if sample.size < wanted:
            return


METHODS: dict[str, SearchMethod] = {
    "evolution": evolutionary_search,
    "random": random_search,
}


def method_named(name: str) -> SearchMethod:
    """The search method of this name."""
    if not isinstance(name, str) or name not in METHODS:
        raise CostModelError(f"There is no search {name!r}. {suggestion(str(name), METHODS)}")
    return METHODS[name]


def model_for(model: Model | PathLike | None, hardware: Hardware) -> Model:
    """The model that was asked for, or else the shipped one for the machine."""
    if model is not None:
        return load_model(model)
    if hardware.kind == "npu":
        log.warning("The starter model was trained on a CPU. For better guesses on %s, give --model.", hardware.name)
    return load_model(LOOP_NESTS.shipped_model(hardware.kind))


def find_schedules(
    what: Graph | Sketch | Sequence[Sketch],
    model: Model | PathLike | None,
    hardware: Hardware | PathLike | Mapping[str, float | str],
    target: Target | str | None = None,
    *,
    count: int = 8,
    method: str = DEFAULT,
    evaluations: int = EVALUATIONS,
    constraints: Sequence[Constraint] = (),
    rules: Sequence[Rule] = (),
    seed: int = 0,
) -> list[Candidate]:
    """Search for the valid schedules that a model scores highest. Nothing is measured.

    Args:
        what: A graph, whose sketches the rules make; or one or more sketches of your own, all of one graph.
        model: A model, its file or a shipped one's name. None is the shipped model for the machine.
        hardware: The machine: a shipped name, a file, a `Hardware` or a dict of its keys.
        target: What a graph's sketches are compiled for: by default `llvm`, or a GPU's own target. Your own sketches
            already have theirs.
        count: The most schedules to return.
        method: "evolution" or "random".
        evaluations: About how many schedules to score.
        constraints: Functions from a sketch to a JAX function of its knobs, whose results must not be negative.
        rules: Your own sketch rules for a graph, which are tried before the built-in ones.
        seed: The seed of the search. The same seed gives the same schedules.

    Returns:
        Pairs of `score` and `schedule`, best first.

    >>> import costmodel
    >>> graph = costmodel.workload("matmul", n=8, m=8, k=8)
    >>> best, second = find_schedules(graph, "x86", "epyc-zen3", count=2, method="random", evaluations=64)
    >>> best.score > second.score
    True
    """
    check_whole_number("count", count, least=1)
    check_whole_number("evaluations", evaluations, least=1)
    constraints = listed_functions("constraints", constraints)
    search = method_named(method)
    machine = load_hardware(hardware)
    space = _space_of(what, machine, target, listed_functions("rules", rules))
    objective = Objective(model_for(model, machine), machine, [space], constraints, _SEARCHES_PER_PROCESS * evaluations)
    pool = Pool(space, objective, evaluations, np.random.default_rng(seed))
    search(pool)
    pool.require_valid()
    return pool.best(count)


def _space_of(
    what: Graph | Sketch | Sequence[Sketch], machine: Hardware, target: Target | str | None, rules: Sequence[Rule]
) -> Space:
    if isinstance(what, Graph):
        if target is None:
            target = target_of(machine) if machine.kind == "gpu" else "llvm"
        return Space(what, target, rules)
    space = GivenSpace(what if isinstance(what, Sequence) else [what])
    if rules:
        raise CostModelError(
            "`rules` make the sketches of a graph, and these are made already. Give the graph instead."
        )
    for sketch in space.typical:
        check_kind(machine, sketch.target)
        if target is not None and as_target(target) != sketch.target:
            raise CostModelError(
                f"A sketch was made for the target {sketch.target.text!r}, and `target` is another. Leave `target` "
                "out, or make the sketch with it."
            )
    return space
