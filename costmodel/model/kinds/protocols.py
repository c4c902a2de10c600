"""What the rest of the package may ask of a kind of program."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from costmodel.features.core.machine import HardwareLike
from costmodel.features.core.nests import Machine
from costmodel.features.sets import Features, Stores
from costmodel.hardware.description import Hardware
from costmodel.model.provenance import TransferErrors
from costmodel.schedule.program import KindName, Program, ProgramTables


class Kind(Protocol):
    """A kind of program, as data sets, training and commands know it."""

    name: KindName
    features: Features
    """The columns that its shipped models and its default recipe read."""
    recipe: str
    """The shipped recipe that is used when none is named."""
    extra_metrics: tuple[str, ...]
    """What `evaluate` reports beyond the usual metrics."""
    drops_constant_columns: bool
    """Whether a network gets zero for a column that never varied in training, such as the flag of an unseen GPU."""
    transfer_errors: TransferErrors
    ranks_records: bool = True
    """Whether a task's records are ways to do one piece of work. If not, each is a workload, judged by its own time."""
    validation_figure: str = "pairwise"
    """The name of the figure that learning curves hold."""

    def shipped_model(self, machine_kind: str) -> str:
        """The name of the shipped model for a "cpu" or a "gpu"."""

    def kernel_of(self, key: str) -> str:
        """The kernel that a task's key names, if each kernel of this kind has an interval of its own."""
        return ""

    def check_read_by(self, features: Features) -> None:
        """Refuse a model whose features suit this kind, but are not enough for it."""
        return

    def is_host_bound(self, key: str) -> bool:
        """Whether the times of the task with this key are mostly the host's, so that nothing is learned from them."""
        return False

    def workload_key(self, key: str) -> str:
        """A task's key without the mark of being host-bound."""
        return key


class Candidates(NamedTuple):
    """A program's tables at a batch of N knobs."""

    stores: Stores
    place: Shaped[Array, "S #N"]
    """Each store's position in the program."""
    valid: Bool[Array, " N"]
    """Whether the machine's limits hold."""
    margins: Float[Array, "limit N"]
    """The room that is left in each limit, as `log2(limit / use)`."""


P = TypeVar("P", bound=Program, contravariant=True)
T = TypeVar("T", bound=ProgramTables)


class TabulatedKind(Kind, Protocol[P, T]):
    """A kind whose programs, P, we lower to tables, T, so that one jitted function scores them at any knobs."""

    starts_quickly: bool
    """Whether `predict` is compiled for a quick start, rather than for the highest rate."""

    def chunk_size(self, tables: T, candidates: int) -> int:
        """How many of so many candidates `predict` scores in one call."""

    def machine_kind(self, program: P) -> str:
        """Whether a program is for a "cpu" or a "gpu"."""

    def machine(
        self, features: Features, programs: Sequence[P], hardware: HardwareLike, fallback: Hardware | None
    ) -> Machine:
        """The machine's numbers, as these features read them. `fallback` is the model's own machine."""

    def stacked(self, tables: Sequence[T]) -> T:
        """Several programs' tables, padded to one shape and stacked along a new first axis."""

    def candidates(self, tables: T, knobs: Array | None, machine: Machine) -> Candidates:
        """Evaluate the tables at knobs `[knob, N]`. This is JAX code."""

    def limits_machine(self, hardware: HardwareLike) -> Machine:
        """The numbers that `candidates` needs to tell the margins."""

    def relaxed(self, function: Callable[[Array], Array], program: P, knobs: Array | np.ndarray) -> Array:
        """Interpolate a function of valid knobs at real ones `[..., knob]`."""
