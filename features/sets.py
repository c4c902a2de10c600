"""The named, versioned feature sets, and the one function that extracts any combination of them."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
import msgspec
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from costmodel.features import ansor, loop_block, on_chip, steps, tir
from costmodel.features.analytic import columns as analytic
from costmodel.features.blocks import basic, operator
from costmodel.features.blocks import columns as blocks
from costmodel.features.blocks.tiles import Tiles
from costmodel.features.core.nests import Machine, Nests
from costmodel.features.own import KIND, FeatureSet, OwnSet
from costmodel.formats import migrations
from costmodel.hardware.description import Hardware
from costmodel.lowering.tabulation.tables import OptionalFields
from costmodel.npu.chip import FEATURE_NAMES
from costmodel.schedule.program import KindName
from costmodel.schedule.sketch import Structure
from costmodel.support import plugins
from costmodel.support.errors import CostModelError, suggestion

Sets = str | FeatureSet | Sequence[str | FeatureSet]
"""Feature sets as a user gives them. Names may be listed, or joined by commas or plus signs."""

Stores = Nests | Tiles
"""A batch of programs' stores as arrays, which feature sets read."""

SketchFunction = Callable[[Structure, Hardware], Partial]
"""Makes, for one sketch, the function from its knobs `[knob, N]` to its rows `[N, row, column]`."""

_METASCHEDULE_COLUMNS = 164
_REMEDIES = {
    KindName.LOOP_NESTS: "Use a model or a set made for Ansor logs.",
    KindName.BLOCK_PROGRAMS: "Use the model, recipe or set `triton`.",
    KindName.META_SCHEDULE: "Use the model `x86-metaschedule`, or train one on work folders.",
    KindName.OPERATORS: "Use the model or recipe `operators`.",
}


class _GrowingSet(NamedTuple):
    """A set that gains columns from release to release, so that a file names those which it holds or reads."""

    name: str
    columns: tuple[str, ...]
    modelled: tuple[str, ...]
    """Those that a new analytic model and its network read."""


_GROWING_SETS = (
    _GrowingSet("analytic", analytic.NAMES, analytic.MODELLED),
    _GrowingSet("triton", blocks.NAMES, blocks.MODELLED),
)


class Features(plugins.WithParts, frozen=True, kw_only=True):
    """Which columns to extract."""

    sets: tuple[str, ...] = ("ansor",)
    buffers: Annotated[int, msgspec.Meta(ge=1, le=64)] = 5
    """The buffer slots of `ansor`."""
    cache_line: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """The bytes of a cache line for `ansor`; by default the target's."""
    own: tuple[OwnSet, ...] | msgspec.UnsetType = msgspec.UNSET
    """The sets that are a researcher's. This is filled in from their definitions."""
    columns: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    """Some of the columns of the set that grows, which is `analytic` or `triton`, in place of all."""
    revision: Annotated[int, msgspec.Meta(ge=1, le=analytic.REVISION)] = analytic.REVISION
    """How `analytic` counts a GPU's work. A stored model keeps the revision that it was trained on."""

    def __post_init__(self) -> None:
        if "analytic" not in self.sets:
            msgspec.structs.force_setattr(self, "revision", analytic.REVISION)
        growing = self._growing
        if "operator" in self.sets and not self.columns:
            msgspec.structs.force_setattr(self, "columns", operator.TRITON_COLUMNS)
        if growing is None or not self.columns or self.columns == growing.columns:
            msgspec.structs.force_setattr(self, "columns", msgspec.UNSET)
        elif unknown := sorted(set(self.columns) - set(growing.columns)):
            hint = suggestion(unknown[0], growing.columns)
            raise CostModelError(f"The set `{growing.name}` has no column {unknown[0]!r}. {hint}")
        own = [self.own_sets.get(name) or _defined(name) for name in self.sets if name not in SETS]
        msgspec.structs.force_setattr(self, "own", tuple(own) or msgspec.UNSET)
        repeats = len(set(self.sets)) < len(self.sets)
        bad_size = self.buffers < 1 or (self.cache_line is not None and self.cache_line < 1)
        if not self.sets or repeats or bad_size:
            raise CostModelError("Name each feature set once, and give positive sizes.")
        if "steps" in self.sets and not self.by_step:
            raise CostModelError(
                "The set 'steps' has a row for each step, and the others for each store. Use it alone."
            )

    @property
    def _growing(self) -> _GrowingSet | None:
        return next((each for each in _GROWING_SETS if each.name in self.sets), None)

    @property
    def own_sets(self) -> dict[str, OwnSet]:
        """The researcher's sets, by name."""
        return {each.name: each for each in self.own or ()}

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(each.label for each in self.own or ())

    @property
    def extractors(self) -> dict[str, "Extractor"]:
        return {name: SETS.get(name) or Extractor.of(self.own_sets[name]) for name in self.sets}

    @property
    def names(self) -> list[str]:
        """The columns' names. Those of every set but `ansor` start with the set's name and a dot."""
        names = []
        for name, extractor in self.extractors.items():
            prefix = "" if name == "ansor" else f"{name}."
            names += [prefix + column for column in extractor.names(self)]
        return names

    @property
    def versions(self) -> dict[str, int]:
        return {name: extractor.version for name, extractor in self.extractors.items()}

    @property
    def kind(self) -> KindName | None:
        """The kind of program that these columns describe. None if they are all a researcher's, which may suit any."""
        kinds = [SETS[name].kind for name in self.sets if name in SETS]
        for kind in kinds:
            if kind is not None and self.describes(kind):
                return kind
        return kinds[0] if kinds else None  # `check_describes` refuses such a mixture

    @property
    def needs_hardware(self) -> bool:
        return any(extractor.needs_hardware for extractor in self.extractors.values())

    @property
    def fields(self) -> OptionalFields:
        """The optional fields of a loop nest's tables that some set reads."""
        return reduce(or_, (extractor.fields for extractor in self.extractors.values()))

    @property
    def has_analytic_model(self) -> bool:
        """Whether some set counts kinds of work, which the analytic model turns into a time."""
        return any(extractor.counts_work for extractor in self.extractors.values())

    @property
    def by_step(self) -> bool:
        """True if a row is one of a schedule's steps, and not a store."""
        return self.sets == ("steps",)

    @property
    def of_sketch(self) -> dict[str, SketchFunction]:
        """The sets that are computed from a sketch, and not from its tables."""
        return {name: extractor.of_sketch for name, extractor in self.extractors.items() if extractor.of_sketch}

    @property
    def arguments(self) -> dict[str, Any]:
        """These settings as keyword arguments of the functions that featurise."""
        own = {name: plugins.part(KIND, each.label) for name, each in self.own_sets.items()}
        sets = [own.get(name, name) for name in self.sets]
        return {"sets": sets, "buffers": self.buffers, "cache_line": self.cache_line}

    def written(self) -> dict[str, Any]:
        """These settings as a file holds them: with every column named, if a set grows."""
        table = msgspec.to_builtins(self)
        if self._growing:
            table["columns"] = self.columns or self._growing.columns
        return table

    @classmethod
    def read(cls, table: dict[str, Any]) -> "Features":
        """The settings that a file holds."""
        return msgspec.convert(migrations.current_features(table), cls)

    def modelled(self) -> "Features":
        """These features with only the columns of a growing set that the analytic model reads, if they are all here."""
        growing = self._growing
        if growing and set(self.columns or growing.columns) >= set(growing.modelled):
            return self.changed(columns=growing.modelled)
        return self

    def changed(self, **fields: Any) -> "Features":
        """A checked copy, with other values for some fields."""
        return Features(**msgspec.structs.asdict(self) | fields)

    def holds(self, other: "Features") -> bool:
        """Whether every column of `other` is among these, with the same meaning. Their `revision` may differ."""
        if self == other:
            return True
        if not other.versions.items() <= self.versions.items():
            return False
        if "ansor" in other.sets and (self.buffers, self.cache_line) != (other.buffers, other.cache_line):
            return False
        if any(plugins.differ(each.label, self.own_sets[name].label) for name, each in other.own_sets.items()):
            return False
        return set(other.names) <= set(self.names)

    def at_revision_of(self, stored: "Features | None") -> "Features":
        """These features at the revision of some that are stored, if those hold them and so can serve as they are."""
        return self.changed(revision=stored.revision) if stored and stored.holds(self) else self

    def describes(self, kind: KindName) -> bool:
        """Whether every shipped set among these is made for this kind of program."""
        return all(SETS[name].describes(kind) for name in self.sets if name in SETS)

    def check_describes(self, kind: KindName) -> None:
        """Refuse the shipped sets that are made for another kind of program."""
        for name in self.sets:
            if name in SETS and not SETS[name].describes(kind):
                raise CostModelError(
                    f"The feature set {name!r} describes {SETS[name].kind}, and not {kind}. {_REMEDIES[kind]}"
                )

    def extract(self, stores: Stores, machine: Machine) -> tuple[Float[Array, "column row N"], Bool[Array, "row N"]]:
        """The columns, and which rows are real. Padding holds finite numbers of no meaning."""
        columns = [extractor.extract(stores, machine, self) for extractor in self.extractors.values()]
        if self.by_step:
            return columns[0], (columns[0] != 0).any(0)
        return jnp.concatenate(columns), jnp.broadcast_to(stores.mask, stores.extent.shape[1:])


def features_named(sets: Sets, **options: Any) -> Features:
    """The features of these sets. `options` are the other fields of `Features`."""
    given = [sets] if isinstance(sets, str | FeatureSet) else list(sets)
    names = []
    own = []
    for each in given:
        if isinstance(each, FeatureSet):
            names.append(each.name)
            own.append(each.reference)
        elif isinstance(each, str):
            names += [name.strip() for name in each.replace("+", ",").split(",")]
        else:
            raise CostModelError(f"{each!r:.80} is not a feature set. Give a shipped set's name, or a FeatureSet.")
    return Features(sets=tuple(names), own=tuple(own), **options)


def _defined(name: str) -> OwnSet:
    found = plugins.find(KIND, name)
    if found is None:
        raise CostModelError(
            f"There is no feature set {name!r}. {suggestion(name, SETS)} For one of your own, give --plugins FILE.py."
        )
    return found.reference


class Extractor(NamedTuple):
    """How one feature set is computed."""

    kind: KindName | None
    """The kind of program that it describes."""
    names: Callable[[Features], Sequence[str]]
    extract: Callable[..., Array]
    """From that kind's `Stores`, the machine and the `Features`, to `[column, row, N]`."""
    needs_hardware: bool = False
    of_sketch: SketchFunction | None = None
    counts_work: bool = False
    fields: OptionalFields = OptionalFields.NONE
    version: int = 1
    """Goes up when a column changes its meaning. Stored models and data sets record it."""

    def describes(self, kind: KindName) -> bool:
        return self.kind is None or kind.is_described_by(self.kind)

    @classmethod
    def of(cls, own: OwnSet) -> "Extractor":
        """The extractor of a researcher's set."""
        return cls(
            kind=None,
            names=lambda _: own.columns,
            extract=lambda stores, machine, _: own.extract(stores, machine),
            needs_hardware=True,
            fields=OptionalFields.ALL,
            version=own.version,
        )


def _from_sketch(name: str, columns: Sequence[str], function: SketchFunction, needs_hardware: bool) -> Extractor:
    """A set that is computed from a sketch. Its rows come with the tables, or its function comes with the machine."""

    def extract(nests: Nests, machine: Machine, features: Features) -> Array:
        if nests.given:
            rows = jnp.asarray(nests.given[name])
        elif name in machine:
            rows = machine[name](nests.knobs)
        else:
            raise CostModelError(f"The `{name}` features take one sketch at a time. Score each sketch apart.")
        if features.by_step:
            return rows.T
        return jnp.broadcast_to(rows.T, (len(columns), *nests.extent.shape[1:]))

    return Extractor(KindName.LOOP_NESTS, lambda _: columns, extract, needs_hardware, function)


def _from_tvm(columns: Sequence[str]) -> Extractor:
    """A set that `costmodel.tvm` reads off TVM's own modules, and that no tables give."""

    def refuse(*_: object) -> Array:
        raise CostModelError(
            "These features are read off TVM's own modules, so they are only available for MetaSchedule's candidates "
            "and work folders. Use a model or a set made for Ansor logs."
        )

    return Extractor(KindName.META_SCHEDULE, lambda _: columns, refuse)


SETS = {
    "ansor": Extractor(
        KindName.LOOP_NESTS,
        names=lambda options: ansor.names(options.buffers),
        extract=lambda nests, _, options: ansor.extract(nests, options.buffers, options.cache_line),
        fields=OptionalFields.TVM_STRIDES,
    ),
    "loop_block": Extractor(
        KindName.LOOP_NESTS,
        names=lambda _: loop_block.NAMES,
        extract=lambda nests, *_: loop_block.extract(nests),
    ),
    "analytic": Extractor(
        KindName.LOOP_NESTS,
        names=lambda options: options.columns or analytic.NAMES,
        extract=lambda nests, machine, options: analytic.extract(
            nests, machine, options.columns or analytic.NAMES, options.revision
        ),
        fields=OptionalFields.WALKS,
        needs_hardware=True,
        counts_work=True,
    ),
    "on_chip": _from_sketch("on_chip", FEATURE_NAMES, on_chip.of_sketch, needs_hardware=True),
    "steps": _from_sketch("steps", steps.NAMES, steps.of_sketch, needs_hardware=False),
    "metaschedule": _from_tvm([str(column) for column in range(_METASCHEDULE_COLUMNS)]),
    "tir": _from_tvm(tir.NAMES),
    "triton": Extractor(
        KindName.BLOCK_PROGRAMS,
        names=lambda options: options.columns or blocks.NAMES,
        extract=lambda tiles, gpu, options: blocks.extract(tiles, gpu, options.columns or blocks.NAMES),
        needs_hardware=True,
        counts_work=True,
    ),
    "operator": Extractor(
        KindName.OPERATORS,
        names=lambda _: operator.NAMES,
        extract=lambda tiles, gpu, _: operator.extract(tiles, gpu),
        needs_hardware=True,
    ),
    "triton_basic": Extractor(
        KindName.BLOCK_PROGRAMS,
        names=lambda _: basic.NAMES,
        extract=lambda tiles, gpu, _: basic.extract(tiles, gpu),
        needs_hardware=True,
    ),
}

FROM_TVM = Features(sets=("metaschedule", "tir"))
"""The columns of every MetaSchedule candidate."""
