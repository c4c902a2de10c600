"""Where a training run has got to, and keeping that with Orbax."""

import hashlib
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import safetensors.numpy

from costmodel.datasets.dataset import Dataset
from costmodel.errors import CostModelError, log
from costmodel.model.model import Model
from costmodel.training.recipe import Recipe

VERSION = 1
_SPARE_BYTES = 1 << 20


class TrainingState(msgspec.Struct):
    """`step` steps of the last member in `curves` are done. `losses` are those since its last check."""

    version: int = VERSION
    step: int = 0
    best_figure: float = 0.0
    waited: int = 0
    losses: list[float] = []
    curves: list[list[dict[str, Any]]] = []


class Checkpoint(NamedTuple):
    """`arrays` are by group, then name: `member0` and on, and the last one's `weights`, `best` and `adam`."""

    position: TrainingState
    arrays: dict[str, dict[str, Any]]

    def packed(self) -> bytes:
        """For the other processes of a run."""
        flat = {f"{group}/{name}": np.asarray(a) for group, own in self.arrays.items() for name, a in own.items()}
        return msgspec.msgpack.encode((self.position, safetensors.numpy.save(flat)))

    @classmethod
    def unpacked(cls, packed: bytes) -> "Checkpoint":
        position, flat = msgspec.msgpack.decode(packed, type=tuple[TrainingState, bytes])
        arrays: dict[str, dict[str, Any]] = {}
        for path, array in safetensors.numpy.load(flat).items():
            group, _, name = path.partition("/")
            arrays.setdefault(group, {})[name] = array
        return cls(position, arrays)


def run_digest(data: Dataset, recipe: Recipe, tasks: int, seed: int, init: Model | None) -> str:
    """Of all that decides a run's result. It does not depend on where the logs lie, on the last digits of a feature,
    or on settings that a later release adds with a default."""
    digest, usual = hashlib.sha256(), msgspec.to_builtins(Recipe())
    for start in range(0, len(data), 1 << 16):
        for name in ("stores", "task", "time"):
            digest.update(np.nan_to_num(data.records[name][start : start + (1 << 16)]).tobytes())
    for _, array in sorted(init.weights.items()) if init else ():
        digest.update(np.asarray(array).tobytes())
    chosen = {
        f"{table}.{key}": value
        for table in ("features", "network", "training")
        for key, value in msgspec.to_builtins(getattr(recipe, table)).items()
        if value != usual[table][key]
    }
    level = np.abs(data.padded(slice(None, None, len(data) // 256 + 1))[0]).sum(dtype=float)
    digest.update(msgspec.json.encode([chosen, tasks, seed, f"{level:.3e}"], order="sorted"))
    return digest.hexdigest()[:16]


class Checkpoints:
    """The latest checkpoint of each run, in a subfolder named by its digest. One process alone uses this."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.seconds = folder.absolute(), seconds
        self._run, self._saved = self.folder, time.monotonic()

    def resume(self, digest: str) -> Checkpoint | None:
        """Begin the run of this digest. A checkpoint that cannot be read only costs the work that it held."""
        self._run, self._saved = self.folder / digest, time.monotonic()
        if others := [path for path in self.folder.glob("[!.]*") if path != self._run]:
            log.warning(f"{others[0]}: this checkpoint is of other records or settings. It is not used, and is kept.")
        if not self._numbers():
            return None
        path = self._run / str(self._numbers()[-1])
        try:
            with _checkpointer() as checkpointer:
                arrays = checkpointer.restore(path)
                position = msgspec.convert(checkpointer.metadata(path).custom_metadata, TrainingState)
        except Exception as error:  # Orbax and TensorStore raise errors of many kinds
            log.warning(f"{path}: this checkpoint is damaged ({str(error)[:120]}), so training starts afresh.")
            return None
        if position.version > VERSION:
            raise CostModelError(f"{path}: a later release wrote this checkpoint. Upgrade costmodel, or delete it.")
        log.info(f"Going on from step {position.step} of member {len(position.curves)}, in {path}.")
        return Checkpoint(position, arrays)

    @property
    def due(self) -> bool:
        return time.monotonic() - self._saved >= self.seconds

    def save(self, checkpoint: Checkpoint) -> None:
        """Orbax writes under another name and renames. The earlier one goes only then, and a failure stops nothing."""
        path = self._run / str(max(self._numbers(), default=0) + 1)
        arrays = {group: {name: np.asarray(a) for name, a in own.items()} for group, own in checkpoint.arrays.items()}
        try:
            with tempfile.TemporaryFile(dir=self.folder) as probe:  # Orbax fails noisily, from many threads
                probe.write(bytes(_SPARE_BYTES + sum(a.nbytes for own in arrays.values() for a in own.values())))
            with _checkpointer() as checkpointer:
                checkpointer.save(path, arrays, custom_metadata=msgspec.to_builtins(checkpoint.position))
        except Exception as error:
            log.warning(f"{path}: cannot write a checkpoint ({str(error)[:120]}). Training goes on; free some space.")
        kept = self._numbers()[-1:]
        for other in self._run.glob("*"):
            if other.name not in map(str, kept):
                shutil.rmtree(other, ignore_errors=True)
        self._saved = time.monotonic()

    def discard(self) -> None:
        """Once the run's model is safe."""
        if self._run != self.folder:
            shutil.rmtree(self._run, ignore_errors=True)

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self._run.glob("*") if path.name.isdecimal())


@contextmanager
def _checkpointer() -> Iterator[Any]:
    """Orbax is imported only now, since that takes longer than a small run does."""
    import jax
    import orbax.checkpoint as ocp

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={jax.process_index()})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    chatter = logging.getLogger("absl")
    level = chatter.level
    chatter.setLevel(logging.CRITICAL)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer
    finally:
        chatter.setLevel(level)
