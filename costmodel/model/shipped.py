"""The models that come with the package, and which of them fits a machine or a data set."""

from pathlib import Path

from costmodel.features.analytic.columns import MODELLED
from costmodel.features.sets import Features
from costmodel.model.design import Architecture, Design, Weights

UNFITTED = "analytic-unfitted"
TRITON = "triton"
"""The name of the model, the recipe and the feature set for block programs."""
_FOLDER = Path(__file__).parent.parent / "assets" / "models"


def shipped_files() -> dict[str, Path]:
    return {path.stem: path for path in _FOLDER.glob("*.safetensors")}


def shipped_for(kind: str) -> str:
    """The name of the model for a kind of machine."""
    return "gpu" if kind == "gpu" else "x86"


def unfitted(features: Features | None = None) -> tuple[Design, Weights]:
    """The analytic model with its textbook constants. It has no file."""
    features = features or Features(sets=("analytic",), columns=MODELLED)
    design = Design(features, Architecture(pooling="analytic", depth=0, members=1))
    return design, {name: array[None] for name, array in design.fresh(0).items()}
