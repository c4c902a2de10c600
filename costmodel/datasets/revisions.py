"""Telling whether stored features are of another revision of the set `analytic` than those that are wanted."""

from collections.abc import Iterable

from costmodel.features.sets import Features
from costmodel.model.provenance import machine_kind

OTHER_REVISION = (
    "its columns count a GPU's work as another release does, and they cannot be made again from its logs. "
    "Scores are then less accurate."
)


def need_another_revision(targets: Iterable[str], stored: Features, wanted: Features) -> bool:
    """Whether the records of these targets would get other values as `wanted`. Revisions differ only on a GPU."""
    if "analytic" not in wanted.sets or stored.revision == wanted.revision:
        return False
    return any(machine_kind(target) == "gpu" for target in set(targets))
