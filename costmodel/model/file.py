"""The model file: safetensors, with a JSON description in its metadata. It holds no code."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
import safetensors.numpy

from costmodel.features.sets import Features
from costmodel.formats import migrations
from costmodel.hardware.description import Hardware
from costmodel.model.design import Design
from costmodel.model.networks.architecture import Architecture
from costmodel.model.networks.state import Weights
from costmodel.model.probe_values import ProbeValues, check_same_values, probe_values
from costmodel.model.shipped import UNFITTED, shipped_files, unfitted
from costmodel.support import files, plugins
from costmodel.support.errors import CostModelError, suggestion
from costmodel.support.files import PathLike

VERSION = 2
_METADATA_KEY = "costmodel"


class ModelFile(NamedTuple):
    """The contents of a model file. `hardware` is the machine that the model assumes when it is given none."""

    design: Design
    weights: Weights
    hardware: Hardware | None
    info: dict[str, Any]


class _ModelVersion(msgspec.Struct):
    """The one entry of the metadata that every version of the format has."""

    version: int


class _ModelMetadata(_ModelVersion):
    """The JSON description in a model file."""

    features: dict[str, Any]
    feature_versions: dict[str, int]
    network: Architecture
    hardware: Hardware | None
    info: dict[str, Any]
    sha256: str
    probe_values: ProbeValues = {}


def write_model(model: ModelFile, path: PathLike) -> None:
    """Write a model file atomically. A model that could not be read back is refused."""
    features, network = model.design
    arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in model.weights.items()}
    if any(label.startswith(plugins.UNNAMED) for label in network.parts):
        raise CostModelError(
            f"{path}: this model's network has no name, so no file can refer to it. Give `fit` a class."
        )
    if not _are_finite_float32(arrays):
        raise CostModelError(
            f"{path}: some of this model's weights are not finite, so it is not written. Train it again."
        )
    metadata = _ModelMetadata(
        version=VERSION,
        features=features.written(),
        feature_versions=features.versions,
        network=network,
        hardware=model.hardware,
        info=model.info,
        sha256=_checksum(model.design, arrays),
        probe_values=probe_values(model.design, model.weights),
    )
    files.write(path, safetensors.numpy.save(arrays, {_METADATA_KEY: msgspec.json.encode(metadata).decode()}))


def read_model(source: PathLike) -> ModelFile:
    """Read a model file, or a shipped model by its name. A file of that name takes precedence."""
    if Path(source).is_file():
        return _read_file(Path(source))
    shipped = shipped_files()
    if str(source) in shipped:
        return _read_file(shipped[str(source)], is_shipped=True)
    if str(source) == UNFITTED:
        design, weights = unfitted()
        return ModelFile(design, weights, hardware=None, info={})
    hint = suggestion(str(source), [*shipped, UNFITTED])
    raise CostModelError(f"{source}: neither a model file nor a shipped model. {hint}")


def is_model_file(path: Path) -> bool:
    """Whether a file starts as a safetensors file does: with the header's length in eight bytes, and then JSON."""
    try:
        with path.open("rb") as file:
            return file.read(9)[4:] == b"\0\0\0\0{"
    except OSError:
        return False


def _read_file(path: Path, is_shipped: bool = False) -> ModelFile:
    """The shapes of a shipped model's weights are not checked, since that would import Flax."""
    try:
        metadata, arrays = _unpack(path)
        design = _checked_design(metadata, arrays)
        if not (is_shipped or design.parts or _shapes_match(design, arrays)):
            raise ValueError("its weights do not match its description")
    except CostModelError as error:
        raise CostModelError(f"{path}: cannot use this model: {str(error).rstrip('.')}. Upgrade costmodel.") from error
    except OSError as error:
        raise CostModelError(f"{path}: cannot read it ({error}). Check the path.") from error
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise CostModelError(
            f"{path}: not a costmodel model file, or damaged ({str(error)[:120]}). Copy it again, or train a new one."
        ) from error
    if design.parts:
        design = _with_current_parts(design, arrays, metadata.probe_values, path)
    hardware = migrations.current_hardware(metadata.hardware) if metadata.hardware else None
    info = migrations.current_info(metadata.info, design.features.names, arrays, hardware)
    return ModelFile(design, jax.device_put(arrays), hardware, info)


def _unpack(path: Path) -> tuple[_ModelMetadata, dict[str, np.ndarray]]:
    with safetensors.safe_open(path, "np") as file:
        text = file.metadata()[_METADATA_KEY]
        names = file.keys()
        arrays = {name: file.get_tensor(name) for name in names}
    version = msgspec.json.decode(text, type=_ModelVersion).version
    if version > VERSION:
        raise CostModelError(f"it has format version {version}, and this release reads up to {VERSION}")
    return msgspec.json.decode(text, type=_ModelMetadata), arrays


def _checked_design(metadata: _ModelMetadata, arrays: dict[str, np.ndarray]) -> Design:
    """The design that the metadata describes. A ValueError says why the weights are not that design's."""
    design = Design(Features.read(metadata.features), metadata.network)
    if metadata.feature_versions != design.features.versions:
        raise CostModelError(f"it needs the feature sets {metadata.feature_versions}")
    if _checksum(design, arrays) != metadata.sha256:
        raise ValueError("its weights do not match its description and checksum")
    if not _are_finite_float32(arrays):
        raise ValueError("its weights are not finite float32 numbers")
    return design


def _with_current_parts(design: Design, arrays: dict[str, np.ndarray], stored: ProbeValues, path: Path) -> Design:
    """The design with a researcher's feature sets and network as they are defined in this process."""
    try:
        current = design.current()
        if not _shapes_match(current, arrays):
            raise CostModelError(
                "Its weights do not fit the network as that is now defined. Give the earlier definition."
            )
        if any(map(plugins.differ, design.parts, current.parts)):
            check_same_values(stored, current, dict(arrays))
    except CostModelError as error:
        raise CostModelError(f"{path}: {error}") from error
    return current


def _checksum(design: Design, arrays: dict[str, np.ndarray]) -> str:
    """A checksum of the weights and of the settings that give them meaning."""
    settings = (design.features.sets, design.features.cache_line, design.network.pooling)
    digest = hashlib.sha256(repr(settings).encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def _shapes_match(design: Design, arrays: dict[str, np.ndarray]) -> bool:
    expected = {name: (design.network.members, *shape) for name, shape in design.shapes().items()}
    return expected == {name: array.shape for name, array in arrays.items()}


def _are_finite_float32(arrays: dict[str, np.ndarray]) -> bool:
    return all(array.dtype == np.float32 and np.isfinite(array).all() for array in arrays.values())
