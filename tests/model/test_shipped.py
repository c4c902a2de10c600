"""The shipped models: which one a command takes, the back end that it is told of, and the times that it predicts."""

import json
import math
from pathlib import Path

import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

import costmodel as cm
from costmodel.cli import app
from costmodel.features.sets import Features
from costmodel.model.shipped import shipped_files

DATA = Path(__file__).parents[1] / "data"
GRAPH = cm.workload("matmul", 64, 64, 64)


def logged(path, *targets):
    schedules = [each for target in targets for each in cm.sample_schedules(GRAPH, target, 3, 0)]
    cm.write_log(path, [cm.Record.of(each, [1e-4]) for each in schedules])
    return path


def steady(schedules):
    return [cm.Measurement([1e-3]) for _ in schedules]


def backends(logs, **reading):
    features = Features(sets=("analytic",)).modelled()
    data = cm.load_dataset(logs, features=features, **reading)
    return {"c" if flag else "llvm" for flag in data.padded()[0][:, 0, data.columns.index("analytic.c_backend")]}


@pytest.mark.parametrize("name", sorted(shipped_files()))
def test_a_shipped_model_passes_the_checks_of_any_other_file(name):
    assert cm.load_model(shipped_files()[name]).design == cm.load_model(name).design


def test_the_shipped_files_are_small():
    assert {"x86", "gpu"} <= shipped_files().keys()
    assert all(path.stat().st_size < 1e6 for path in shipped_files().values())


def test_with_no_model_each_record_gets_the_one_for_its_target(tmp_path):
    log = logged(tmp_path / "log.json", "llvm -model=epyc-zen3", "cuda -model=v100")
    rows = cm.rank(None, log)
    assert rows == cm.rank("x86", log)[:3] + cm.rank("gpu", log)[3:]
    printed = CliRunner().invoke(app, ["rank", str(log), "--json"]).stdout
    assert list(map(json.loads, printed.splitlines())) == rows
    row = rows[0]
    assert row["predicted_ms"] == pytest.approx(1e3 * math.exp(-row["score"]))
    assert f"{row['predicted_ms']:.3g} ({row['low_ms']:.3g} to" in CliRunner().invoke(app, ["rank", str(log)]).stdout


def test_a_model_file_named_like_a_log_is_still_the_model(tmp_path):
    cm.load_model("analytic-unfitted").save(model := tmp_path / "model.json")
    log = logged(tmp_path / "log.json", "llvm -model=epyc-zen3")
    rows = list(map(json.loads, CliRunner().invoke(app, ["rank", str(model), str(log), "--json"]).stdout.splitlines()))
    assert rows == [row | {"model": str(model)} for row in cm.rank("analytic-unfitted", log)]
    assert rows[0]["predicted_ms"] > 0 and rows[0]["low_ms"] is None


def test_the_interval_holds_most_times_of_unseen_tasks(measured):
    rows = cm.rank("x86", measured / "test", tasks=measured / "tasks.pkl", hardware="epyc-zen3")
    times = [1e3 * record.time for record in cm.read_log(measured / "test" / "test.json")]
    held = np.mean([row["low_ms"] <= ms <= row["high_ms"] for row, ms in zip(rows, times) if ms > 0])
    assert 0.85 < held < 0.99


def test_a_guess_has_a_predicted_time_from_the_model_for_its_machine():
    [task] = cm.tune(GRAPH, 0, hardware="v100", method="random", evaluations=32).tasks
    [score] = cm.load_model("gpu").predict_schedules([task.schedule], "v100")
    assert task.low_ms < task.predicted_ms == pytest.approx(1e3 * math.exp(-score), rel=1e-3)


def test_the_back_end_is_known_from_the_target_or_given_with_the_machine(tmp_path):
    ours, tvms = logged(tmp_path / "a.json", "llvm -model=epyc-zen3"), logged(tmp_path / "b.json", "llvm -keys=cpu")
    machine = cm.load_hardware("epyc-zen3")
    assert (backends(ours), backends(tvms, hardware=machine)) == ({"c"}, {"llvm"})
    assert backends(ours, hardware=msgspec.structs.replace(machine, backend="llvm")) == {"llvm"}


def test_a_log_keeps_its_runners_back_end_and_takes_no_other(tmp_path):
    def runner(schedules):
        return steady(schedules)

    runner.backend = "llvm"
    cm.collect(GRAPH, tmp_path, 2, runner=runner)
    assert backends(tmp_path / "measure_records") == backends(tmp_path / "measure_records", hardware="host") == {"llvm"}
    with pytest.raises(cm.CostModelError, match="timed with the back end 'llvm'"):
        cm.collect(GRAPH, tmp_path, 3)
