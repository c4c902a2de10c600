"""The XGBoost baseline, with Ansor's objective: a record's score is the sum of its stores' predictions."""

from typing import Annotated, Any

import msgspec
import numpy as np

from costmodel.config import Config
from costmodel.datasets.dataset import Dataset
from costmodel.errors import require


class Trees(Config, frozen=True, kw_only=True):
    """XGBoost's own names, with the values that TenSet gives them."""

    rounds: Annotated[int, msgspec.Meta(ge=1)] = 300
    max_depth: Annotated[int, msgspec.Meta(ge=1, le=64)] = 6
    eta: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.2
    gamma: Annotated[float, msgspec.Meta(ge=0)] = 0.003
    min_child_weight: Annotated[float, msgspec.Meta(ge=0)] = 2.0


def tree_scores(train: Dataset, test: Dataset, settings: Trees, seed: int) -> np.ndarray:
    """Scores of `test`, after minimising `y * (sum over stores - y)^2`, where y is throughput over its task's best."""
    xgboost, groups, times = require("xgboost", "xgboost"), train.learnable(), train.records["time"]
    wanted = np.concatenate([times[own].min() / times[own] for own in groups])
    rows, owner = _stores(train.select(np.concatenate(groups)))

    def objective(parts: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        return (wanted * (np.bincount(owner, parts) - wanted))[owner], wanted[owner]

    options = msgspec.structs.asdict(settings) | {"seed": seed, "base_score": 0.0, "verbosity": 0}
    rounds = options.pop("rounds")
    booster = xgboost.train(options, xgboost.DMatrix(rows), rounds, obj=objective)
    rows, owner = _stores(test)
    scores = np.bincount(owner, booster.predict(xgboost.DMatrix(rows)), len(test))
    return np.where(test.records["stores"] > 0, scores, np.nan)


def _stores(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Every store's row, and the number of its record."""
    rows, mask = data.padded()
    return rows[mask], np.nonzero(mask)[0]
