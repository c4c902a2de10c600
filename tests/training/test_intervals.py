"""The interval around a predicted time: each validated machine's own, and the wider one of any other."""

import math

import msgspec
import numpy as np
import pytest

import costmodel as cm
from costmodel.datasets.tasks import TaskId
from costmodel.formats import migrations
from costmodel.model.kinds import LOOP_NESTS
from costmodel.training.intervals import HeldOutErrors, interval_entries

V100, K80, MI50 = map(cm.load_hardware, ("v100", "k80", "mi50"))
UNFITTED = cm.load_model("analytic-unfitted")


def held_out(hardware, tasks, spread):
    """Ten records a task, whose errors are normal with this standard deviation."""
    ids = [TaskId(f'["task {n}"]', "cuda", hardware.name, hardware) for n in range(tasks) for _ in range(10)]
    data = cm.Dataset.of(UNFITTED.features, [np.zeros((0, 0))] * len(ids), [1.0] * len(ids), ids)
    return HeldOutErrors(data, spread * np.random.default_rng(tasks).standard_normal(len(ids)))


def model_with(info):
    return cm.Model(UNFITTED.design, UNFITTED.weights, None, info)


def factor(model, hardware):
    times = model.times(np.zeros(1), hardware)
    assert times["high_ms"] * times["low_ms"] == pytest.approx(times["predicted_ms"] ** 2)
    return float(times["high_ms"][0] / times["predicted_ms"][0])


def test_each_validated_machine_has_its_own_interval_under_any_name():
    model = model_with(interval_entries(None, [held_out(V100, 300, 0.1), held_out(K80, 400, 0.5)]))
    assert math.log(factor(model, V100)) == pytest.approx(1.645 * 0.1, rel=0.06)
    assert math.log(factor(model, K80)) == pytest.approx(1.645 * 0.5, rel=0.06)
    assert factor(model, msgspec.structs.replace(V100, name="mine")) == factor(model, V100)


def test_any_other_machine_adds_the_error_between_machines():
    model = model_with(interval_entries(None, [held_out(V100, 300, 0.3), held_out(K80, 2, 0.3)]))
    wide = math.exp(math.hypot(1.645 * 0.3, math.log(LOOP_NESTS.transfer_errors.between_machines)))
    for hardware in (MI50, K80, None, msgspec.structs.replace(V100, cores=40)):
        assert factor(model, hardware) == pytest.approx(wide, rel=0.02)


def test_fine_tuning_on_a_few_records_keeps_a_wide_interval():
    start = model_with(interval_entries(None, [held_out(V100, 300, 0.3)]))
    for errors in ([], [held_out(K80, 1, 0.01)]):
        tuned = model_with(interval_entries(start, errors))
        assert factor(tuned, K80) == factor(tuned, V100) == factor(start, K80)
    assert interval_entries(None, []) == {}


def test_a_model_of_one_machine_from_an_earlier_release_keeps_its_interval_there():
    model = model_with(migrations.current_info({"time_factor": 1.5}, [], {}, V100))
    assert factor(model, V100) == pytest.approx(1.5) and factor(model, K80) > 4


def test_the_shipped_gpu_model_has_intervals_of_its_own_gpus_and_a_wide_one_elsewhere():
    model = cm.load_model("gpu")
    assert [factor(model, hardware) for hardware in (V100, K80, MI50)] == pytest.approx([1.63, 1.67, 5.40], abs=0.01)
    assert factor(model, cm.load_hardware("a100")) > 4
