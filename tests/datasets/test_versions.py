"""Data sets that earlier releases stored. Each holds the first twelve of the demo's test records."""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

import costmodel as cm
from costmodel.formats.migrations import VERSION_1_COLUMNS

DATA = Path(__file__).parents[1] / "data"
FIRST = DATA / "dataset-v1-analytic"


@pytest.fixture
def tasks(measured):
    return measured / "tasks.pkl"


@pytest.fixture
def log(measured, tmp_path):
    """The log of the stored data sets, at the place where a copy of them in `tmp_path` looks for it."""
    path = tmp_path / "epyc-zen3" / "log.json"
    path.parent.mkdir()
    path.write_text("".join((measured / "test" / "test.json").read_text().splitlines(keepends=True)[:12]))
    return path


def scores(rows):
    return [row["score"] for row in rows]


def test_the_columns_that_a_version_1_data_set_lacks_come_from_its_log(log, tasks, tmp_path):
    stored = shutil.copytree(FIRST, tmp_path / "set")
    before = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
    assert cm.rank(None, stored, tasks=tasks, strict=True) == cm.rank("x86", log, tasks=tasks)
    assert cm.evaluate(None, stored, tasks=tasks)["model"] == "x86"
    assert cm.train(stored, tasks=tasks, config="analytic-unfitted").features == cm.load_model("x86").features
    assert {path: path.read_bytes() for path in before} == before
    with pytest.raises(cm.CostModelError, match=r"nothing defines the workload of .*log\.json.*--tasks"):
        cm.rank("x86", stored)


def test_without_its_log_a_version_1_data_set_is_still_judged_and_the_log_is_named(caplog):
    for call in (lambda: cm.rank("x86", FIRST), lambda: cm.train(FIRST)):
        with pytest.raises(cm.CostModelError, match=r"the log /logs/epyc-zen3/log\.json is gone"):
            call()
    assert cm.evaluate(None, FIRST)["model"] == "analytic-unfitted"
    assert "/logs/epyc-zen3/log.json is gone" in caplog.text
    rows = cm.rank(None, FIRST)
    assert len(set(scores(rows))) == 12 and rows == cm.rank("analytic-unfitted", FIRST)
    names = cm.featurize(FIRST, sets="analytic")["names"]
    assert names.tolist() == [f"analytic.{column}" for column in VERSION_1_COLUMNS]


def test_a_version_1_model_ranks_a_version_1_data_set_as_it_does_the_log(log, tasks, tmp_path):
    model = DATA / "model-v1.safetensors"
    assert cm.rank(model, shutil.copytree(FIRST, tmp_path / "set"), tasks=tasks) == cm.rank(model, log, tasks=tasks)


def test_a_version_2_data_set_ranks_as_its_log_does(log, tasks, tmp_path, caplog):
    stored = shutil.copytree(DATA / "dataset-v2", tmp_path / "set")
    rows, of_log = cm.rank("x86", stored, strict=True), cm.rank("x86", log, tasks=tasks)
    assert np.corrcoef(scores(rows), scores(of_log))[0, 1] > 0.99  # some of its columns have been corrected since
    assert {row["hardware"] for row in rows} == {"epyc-zen3"}
    assert "have been corrected" in caplog.text

    assert cm.build_dataset(output=stored, tasks=tasks)["featurised"] == 1
    caplog.clear()
    assert scores(cm.rank("x86", stored)) == pytest.approx(scores(of_log), abs=1e-4)
    assert cm.build_dataset(output=stored, tasks=tasks)["featurised"] == 0 and not caplog.text


def test_a_new_data_set_stores_only_the_columns_that_the_shipped_model_reads(log, tasks, tmp_path):
    cm.build_dataset(log, output=tmp_path / "set", tasks=tasks)
    [rows] = tmp_path.glob("set/shards/*.rows.npy")
    columns = cm.load_model("x86").features.names
    assert np.load(rows).shape[1] == len(columns) < len(cm.feature_names("analytic"))
    assert json.loads((tmp_path / "set" / "costmodel-dataset.json").read_text())["version"] == 2
    assert cm.featurize(tmp_path / "set", sets="analytic", tasks=tasks)["names"].tolist() == columns


def test_features_from_a_description_that_was_corrected_are_made_again(log, tasks, tmp_path):
    wrong = msgspec.structs.replace(cm.load_hardware("platinum-8272"), cores=8)
    cm.build_dataset(log, output=tmp_path / "set", tasks=tasks, hardware=wrong)
    right = cm.rank("x86", log, tasks=tasks, hardware="platinum-8272")
    assert cm.rank("x86", tmp_path / "set", tasks=tasks, strict=True) == right != cm.rank("x86", tmp_path / "set")
    with pytest.raises(cm.CostModelError, match=r"has been corrected.*--tasks"):
        cm.rank("x86", tmp_path / "set", strict=True)
    assert cm.build_dataset(output=tmp_path / "set", tasks=tasks)["featurised"] == 1
    assert cm.rank("x86", tmp_path / "set", strict=True) == right
