"""A trained model: the extractor and the network as one jitted function of a program's knobs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from costmodel.blocks.kernel_tables import KernelScores, TabulatedKernel
from costmodel.features import extract
from costmodel.features.blocks.tiles import block_machine, gpu_of
from costmodel.features.core import batching
from costmodel.features.core.batching import KnobsLike, Programs, programs_in
from costmodel.features.core.families import Buckets, PaddingBudget, while_lowering
from costmodel.features.core.machine import HardwareLike
from costmodel.features.core.nests import Machine
from costmodel.features.extract import OfSketch, by_sketch
from costmodel.features.sets import Features
from costmodel.hardware.description import Hardware
from costmodel.lowering.tabulation.tabulate import FamilyTables, GivenRows, ScheduleTables
from costmodel.model import read_kernels, scoring
from costmodel.model.design import Design
from costmodel.model.file import ModelFile, read_model, write_model
from costmodel.model.kinds import KINDS, TABULATED, Kind
from costmodel.model.networks.state import Weights, filled, flat
from costmodel.model.programs import machine_for, over_programs
from costmodel.model.provenance import Provenance
from costmodel.model.shipped import unfitted
from costmodel.schedule.family import IndexedFamily, families_of
from costmodel.schedule.program import KindName, Program
from costmodel.schedule.sketch import Schedule
from costmodel.support.errors import CostModelError
from costmodel.support.files import PathLike, Paths
from costmodel.support.plugins import load_plugins, name_in

if TYPE_CHECKING:
    from flax import nnx

_SCHEDULES_LOWERED_AT_ONCE = 1 << 16
_MANY_SCHEDULES = 1000
"""Whoever scores so many in one call is taken to be searching, and gets a program with little padding."""
_ROWS_CHUNK = 256
_STORES_MULTIPLE = 4

_Static = tuple[Design, Hardware | None, Provenance]


@lru_cache(maxsize=64)
def _buckets(design: Design) -> Buckets:
    return Buckets(PaddingBudget.IN_MEMORY)


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A trained cost model. It is a pytree, so `jax.grad` reaches its weights and a jitted function can take it.

    `load_model`, `train` and `fit` make one.

    Attributes:
        state: the network's NNX state, with a leading axis over the ensemble's members.
        info: how it was trained.
        hardware: the machine that it was trained for, if there was only one.

    >>> import costmodel
    >>> sketch = costmodel.Sketch(costmodel.workload("matmul", n=64, m=64, k=64))
    >>> outer, inner = sketch.split(sketch.loops("matmul")[0], None)
    >>> gradient = jax.grad(lambda model: model.score(sketch, [8.0]))(load_model("x86"))
    >>> bool(gradient.state["output"]["bias"][...].any())
    True
    """

    def __init__(
        self,
        design: Design,
        state: "nnx.State | Mapping[str, Array | np.ndarray]",
        hardware: Hardware | None = None,
        info: dict[str, Any] | None = None,
    ) -> None:
        """The state may be given as arrays by path, as a file holds it. Flax is then imported only when needed."""
        self.design = design
        self.hardware = hardware
        self.provenance = Provenance(info or {})
        if isinstance(state, dict):
            self._stored: Weights = state
        else:
            self.state = cast("nnx.State", state)

    @cached_property
    def state(self) -> "nnx.State":
        return filled(self.design.skeleton.state, self._stored)

    @property
    def weights(self) -> Weights:
        """The arrays of `state`, by path."""
        return flat(self.state) if "state" in vars(self) else self._stored

    @property
    def info(self) -> dict[str, Any]:
        return self.provenance.info

    @property
    def features(self) -> Features:
        return self.design.features

    def score(self, sketch: Programs, knobs: KnobsLike, hardware: HardwareLike = None) -> Float[Array, "..."]:
        """Score real-valued knobs; higher is faster. This composes with JAX's transformations.

        A GPU's limits are not applied: see `margins`. The slope by a count or a capacity of the machine, such as
        `cores` or `l1_bytes`, is that of a real step to a quarter more. All other slopes are derivatives.

        Args:
            sketch: a sketch, a block program, or a list of sketches of any tasks on one machine.
            knobs: `[..., knob]`; for a list, `[sketch, ..., knob]`, padded to the most knobs.
            hardware: a shipped name, a file, a `Hardware`, or a dict of some of `Hardware.parameters()`, by which the
                score can be differentiated. By default it is the machine that the target names, or else the model's.

        Returns:
            The scores, `[...]`.
        """
        return over_programs(self._bound(scoring.scores, sketch, hardware), sketch, knobs)

    def relaxed_score(self, sketch: Programs, knobs: KnobsLike, hardware: HardwareLike = None) -> Float[Array, "..."]:
        """A score for optimisers, whose result `round_knobs` makes valid. The arguments are those of `score`.

        It equals `score` at valid knobs: where a loop nest's tiles divide, or a block program's sizes are powers of
        two, and the limits hold. Between, it is a weighted mean of the valid schedules around, so it is continuous and
        has no peak of its own. It falls past an extent or a GPU's limit.

        >>> import costmodel
        >>> sketch = costmodel.Sketch(costmodel.workload("matmul", n=64, m=64, k=64))
        >>> outer, inner = sketch.split(sketch.loops("matmul")[0], None)
        >>> low, between, high = load_model("x86").relaxed_score(sketch, [[4], [32**0.5], [8]])
        >>> bool(abs(between - (low + high) / 2) < 1e-4)
        True
        """
        function = self._bound(scoring.penalised_scores, sketch, hardware)
        array = batching.checked(sketch, knobs)

        def of_one(program: Program, own: Array | np.ndarray) -> Array:
            at_valid_knobs = partial(over_programs, function, program)
            return TABULATED[program.kind].relaxed(at_valid_knobs, program, own[..., : len(program.least_knobs)])

        if isinstance(sketch, Sequence):
            return jnp.stack([of_one(program, own) for program, own in zip(sketch, array)])
        return of_one(sketch, array)

    def uncertainty(self, sketch: Programs, knobs: KnobsLike, hardware: HardwareLike = None) -> Float[Array, "..."]:
        """The standard deviation of `score` over an ensemble's members; 0 for one network. It takes the same."""
        return over_programs(self._bound(scoring.spreads, sketch, hardware), sketch, knobs)

    def predict(self, sketch: Program, knobs: KnobsLike, hardware: HardwareLike = None) -> np.ndarray:
        """Score any number of candidates, from NumPy to NumPy, on every core and in bounded memory.

        Args:
            sketch: a sketch or a block program.
            knobs: `[candidate, knob]`.
            hardware: the machine, as for `score`.

        Returns:
            A score for each candidate, which is -inf where it breaks a limit of the machine.
        """
        (program,) = programs_in([sketch])
        kind = TABULATED[program.kind]
        compiled = scoring.valid_scores_quick_start if kind.starts_quickly else scoring.valid_scores
        function = self._bound(compiled, program, hardware)
        candidates = batching.candidates_of(program, knobs)
        tables = program.tables()
        scores = batching.in_chunks(function, tables, candidates, kind.chunk_size(tables, len(candidates)))
        return self.checked(np.asarray(scores))

    def predict_schedules(self, schedules: Sequence[Schedule], hardware: HardwareLike = None) -> np.ndarray:
        """Score schedules of any sketches, tasks and targets. Those that share a tiling structure are lowered as one.

        A call with 1,000 schedules or more compiles for their sizes, unless it finds a program that nearly fits.

        Args:
            schedules: loop nests' schedules, such as `sample_schedules` gives.
            hardware: the machine, as for `score`. By default each schedule is scored on that of its own target.

        Returns:
            A score for each schedule, as from `predict`.
        """
        scores = [np.zeros(0, np.float32)]
        for start in range(0, len(schedules), _SCHEDULES_LOWERED_AT_ONCE):
            some = schedules[start : start + _SCHEDULES_LOWERED_AT_ONCE]
            scores.append(self.predict_families(families_of(some), hardware, sketches=by_sketch(some)))
        return np.concatenate(scores)

    def predict_families(
        self, families: Sequence[IndexedFamily], hardware: HardwareLike, sketches: Iterable[OfSketch] = ()
    ) -> np.ndarray:
        """Score the schedules of some families, by position."""
        self.features.check_describes(KindName.LOOP_NESTS)
        for placed in families:
            self.provenance.check("gpu" if placed.family.structure.target.gpu else "cpu")
        buckets = _buckets(self.design)
        many = sum(placed.family.size for placed in families) >= _MANY_SCHEDULES

        def of_target(machine: Machine, tables: Iterator[FamilyTables], given: GivenRows) -> np.ndarray:
            weights, machine = jax.device_put((self.weights, machine))

            def score(chunk: ScheduleTables) -> Array:
                compiled = scoring.valid_scores if chunk.bucket in buckets.busy else scoring.valid_scores_quick_start
                return compiled(self.design, weights, machine, chunk)

            return while_lowering(score, tables, buckets, given, many)

        return self.checked(extract.by_target(of_target, self.features, families, sketches, hardware, self.hardware))

    def score_kernel(self, kernel: TabulatedKernel, hardware: HardwareLike = None) -> KernelScores:
        """Score every configuration of a Triton kernel that was read. No kernel compiles anything that another has not.

        Args:
            kernel: what `tabulate_kernel` gives.
            hardware: the GPU, as for `score`.

        Returns:
            A score and a time for each configuration, and why Triton will refuse it, or may.
        """
        model = self.for_kind(TABULATED[kernel.tables.kind])
        gpu = gpu_of(hardware, model.hardware)
        scores, verdicts = read_kernels.score(model.design, model.weights, block_machine(gpu), kernel)
        times = model.times(model.checked(scores), gpu, kernel.name)
        return KernelScores(scores, verdicts.refusals, verdicts.doubts, times)

    def score_rows(self, rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Each member's score `[N, member]` of features `[N, store, column]` that have been extracted already."""
        weights = self.weights
        extra_stores = math.ceil(mask.shape[1] / _STORES_MULTIPLE) * _STORES_MULTIPLE - mask.shape[1]

        def run(part: slice) -> Array:
            padding = ((0, _ROWS_CHUNK - len(rows[part])), (0, extra_stores))
            padded_rows = np.pad(rows[part], (*padding, (0, 0)))
            return scoring.scores_of_rows(self.design, weights, padded_rows, np.pad(mask[part], padding))  # type: ignore[arg-type]

        return np.asarray(batching.map_chunks(run, len(rows), _ROWS_CHUNK))

    def times(self, scores: ArrayLike, hardware: Hardware | None = None, kernel: str = "") -> dict[str, np.ndarray]:
        """`predicted_ms` for these scores, and its interval's `low_ms` and `high_ms`; empty if scores are no times.

        The interval is wider unless the model was validated on this `hardware`, and wider again for a Triton `kernel`
        whose name it has no timings of. It is NaN if the model has none.
        """
        if not self.design.network.timed:
            return {}
        kind = KINDS[self.features.kind or KindName.LOOP_NESTS]
        factor = self.provenance.interval_factor(hardware, kind.kernel_of(kernel), kind.transfer_errors)
        ms = 1e3 * np.exp(-np.asarray(scores, np.float64))
        return {"predicted_ms": ms, "low_ms": ms / factor, "high_ms": ms * factor}

    def checked(self, scores: np.ndarray) -> np.ndarray:
        """The scores as they are, unless a researcher's part has made a NaN among them."""
        if self.design.parts and np.isnan(scores).any():
            parts = [f"the feature set {name_in(label)!r}" for label in self.features.parts]
            parts += [f"the network {name_in(label)!r}" for label in self.design.network.parts]
            raise CostModelError(
                f"{int(np.isnan(scores).sum())} of {scores.size} scores are NaN. They come from {' or '.join(parts)}. "
                "Guard its logarithms, roots and divisions."
            )
        return scores

    def require(self, features: Features) -> None:
        """Refuse features that this model was not trained on."""
        if features.holds(self.features):
            return
        ours = " + ".join(self.features.sets)
        theirs = " + ".join(features.sets)
        difference = f"and these are {theirs}" if ours != theirs else "but with other options or another definition"
        raise CostModelError(
            f"This model was trained on the feature set {ours}, {difference}. Train a model on this kind of data."
        )

    def machine(self, sketch: Programs, hardware: HardwareLike = None) -> Machine:
        """The numbers of the machine that this model scores these programs on."""
        machine = machine_for(self.features, sketch, hardware, self.hardware)
        first = programs_in(sketch)[0]
        self.provenance.check(TABULATED[first.kind].machine_kind(first))
        return machine

    def for_kind(self, kind: Kind) -> "Model":
        """This model, if it reads this kind of program. The unfitted analytic model has a form for several kinds."""
        is_unfitted = not self.info and self.design.network.timed
        if is_unfitted and kind.features.has_analytic_model and self.features.kind != kind.name:
            return _unfitted(kind.features)
        self.features.check_describes(kind.name)
        kind.check_read_by(self.features)
        return self

    def _bound(
        self, function: Callable[..., Array], programs: Programs, hardware: HardwareLike
    ) -> Callable[..., Array]:
        """A function of `scoring` with its design, weights and machine given, so that it takes tables and knobs."""
        model = self.for_kind(TABULATED[programs_in(programs)[0].kind])
        return partial(function, model.design, model.weights, model.machine(programs, hardware))

    def save(self, path: PathLike) -> None:
        """Write the model to a safetensors file, atomically.

        Args:
            path: the file, which `load_model` then opens.
        """
        write_model(ModelFile(self.design, self.weights, self.hardware, self.info), path)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, "nnx.State"]], _Static]:
        return [(jax.tree_util.GetAttrKey("state"), self.state)], (self.design, self.hardware, self.provenance)

    @classmethod
    def tree_unflatten(cls, static: _Static, children: Sequence["nnx.State"]) -> "Model":
        design, hardware, provenance = static
        model = cls(design, children[0], hardware)
        model.provenance = provenance
        return model

    def __repr__(self) -> str:
        count = sum(array.size for array in self.weights.values())
        return f"<model on {' + '.join(self.features.sets)}, {count:,} weights>"


@lru_cache
def _unfitted(features: Features) -> Model:
    with jax.ensure_compile_time_eval():
        return Model(*unfitted(features))


def load_model(source: PathLike | Model, plugins: Paths = None) -> Model:
    """Open a model.

    Args:
        source: a model file, or the name of a shipped model: `x86`, `gpu`, `triton`, `operators`,
            `x86-metaschedule` or `analytic-unfitted`. A file of that name wins. A `Model` is returned as it is.
        plugins: Python files that define the researcher's parts which the model names, unless they are imported.

    >>> load_model("x86").features.sets
    ('analytic',)
    """
    load_plugins(plugins)
    return source if isinstance(source, Model) else Model(*read_model(source))
