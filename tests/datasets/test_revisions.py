"""Files of release 0.2.0 for GPUs, whose work it counted otherwise.

That release wrote two logs of sampled schedules with random times, a data set of them, and a small model.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import costmodel as cm

STORED = Path(__file__).parents[1] / "data" / "gpu-revision-1"
MODEL = STORED / "model.safetensors"
LOGS = [STORED / "k80" / "log.json", STORED / "mi50" / "log.json"]


@pytest.fixture
def without_logs(tmp_path):
    return shutil.copytree(STORED / "set", tmp_path / "set")


def scores(model, source):
    return [row["score"] for row in cm.rank(model, source)]


def test_a_stored_model_reads_the_columns_that_its_release_computed(without_logs):
    features = cm.load_model(MODEL).features
    theirs, mask = cm.load_dataset(without_logs, features=features).padded()
    ours, _ = cm.load_dataset(LOGS, features=features).padded()
    np.testing.assert_allclose(ours[mask], theirs[mask], atol=1e-3)


def test_a_stored_model_keeps_its_scores_on_any_source(without_logs, tmp_path, caplog):
    expected = pytest.approx(scores(MODEL, without_logs), abs=1e-4)
    caplog.clear()
    cm.build_dataset(LOGS, output=tmp_path / "new", sets="analytic")
    for source in (LOGS, tmp_path / "new", cm.load_dataset(LOGS, features="analytic")):
        assert scores(MODEL, source) == expected
    assert "another release" not in caplog.text


def test_the_shipped_model_takes_a_stored_data_sets_columns_from_its_logs():
    expected = pytest.approx(scores("gpu", LOGS), abs=1e-4)
    assert scores("gpu", STORED / "set") == expected
    assert scores("gpu", cm.load_dataset(STORED / "set")) == expected


@pytest.mark.parametrize("opened", [str, cm.load_dataset])
def test_without_its_logs_a_stored_data_set_serves_with_a_warning(opened, without_logs, caplog):
    approximate = scores("gpu", opened(without_logs))
    assert "another release" in caplog.text
    assert np.corrcoef(approximate, scores("gpu", LOGS))[0, 1] > 0.9


def test_a_model_keeps_the_revision_that_it_was_trained_on(without_logs, tmp_path):
    for source, revision in ((without_logs, 1), (LOGS, 2)):
        cm.train(source, config="analytic-unfitted", output=tmp_path / "model")
        assert cm.load_model(tmp_path / "model").features.revision == revision
    assert cm.fit(cm.load_dataset(LOGS, features="analytic"), init=MODEL, steps=2).features.revision == 1
    assert cm.load_model("gpu").features.revision == 2
