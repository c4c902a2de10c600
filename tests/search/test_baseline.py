"""The unscheduled program is timed first, and nothing slower is returned."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import costmodel
from costmodel import Measurement, te, workload

GRAPH = workload("matmul", n=16, m=16, k=16)
MACHINE = {"name": "board", "cores": 2, "clock_ghz": 1.0, "flops_per_cycle": 4}
QUICK = {"method": "random", "evaluations": 32, "hardware": MACHINE}


def taking(unscheduled, tiled, asked=None):
    def runner(schedules):
        if asked is not None:
            asked.extend(schedules)
        return [Measurement((tiled if each.steps else unscheduled,)) for each in schedules]

    return runner


def test_it_is_timed_first_and_once_and_is_no_trial(tmp_path):
    asked = []
    for trials in (2, 3):
        result = costmodel.tune(GRAPH, trials, tmp_path, runner=taking(1e-5, 2e-6, asked), **QUICK)
    assert [bool(each.steps) for each in asked] == [False, True, True, True]
    assert result.trials == len(list(costmodel.read_log(tmp_path / "records.json"))) == 3
    assert (result.baseline_ms, result.best_ms) == pytest.approx((1e-2, 2e-3))
    assert result.share_of_peak == pytest.approx(2 * 16**3 / 2e-6 / 8e9)


@pytest.mark.parametrize("packing", ["timed", "ahead"])
def test_it_is_the_result_if_no_trial_beats_it(packing, tmp_path):
    for trials in (2, 0):
        result = costmodel.tune(GRAPH, trials, tmp_path, runner=taking(1e-3, 2e-3), packing=packing, **QUICK)
        assert (result.schedule.steps, result.best_ms) == ((), 1.0)
    assert runpy.run_path(str(tmp_path / "schedule.py"))["schedule"](GRAPH).steps == ()
    a, b = np.random.default_rng(0).random((2, 16, 16), np.float32)
    np.testing.assert_allclose(result(a, b), a @ b, rtol=1e-5)


@pytest.mark.parametrize("margin", [lambda knobs: knobs[0], lambda knobs: knobs.size - 1.0])
def test_it_cannot_win_unless_the_constraints_allow_it(margin):
    result = costmodel.tune(GRAPH, 2, runner=taking(1e-3, 2e-3), constraints=[lambda _: margin], **QUICK)
    assert (result.baseline_ms, result.best_ms) == (1.0, 2.0)


def test_tuning_goes_on_without_one_that_fails(caplog):
    def runner(schedules):
        return [Measurement((1e-3,)) if each.steps else Measurement((), 7) for each in schedules]

    result = costmodel.tune(GRAPH, 2, runner=runner, **QUICK)
    assert (result.baseline_ms, result.best_ms) == (None, 1.0) and "no baseline (run time-out)" in caplog.text


def test_an_edited_body_has_a_baseline_of_its_own(tmp_path):
    for by, seconds in (2, 1e-3), (3, 2e-3):

        @te.register_workload
        def scaled(n, by=by):
            x = te.placeholder((n, n))
            return [x, te.compute((n, n), lambda i, j: x[i, j] * by)]

        graph = costmodel.Graph(workload("scaled", 128).tensors, '["scaled", 128]')
        assert costmodel.tune(graph, 1, tmp_path, runner=taking(seconds, 1.0), **QUICK).baseline_ms == 1e3 * seconds


def test_a_stored_baseline_still_counts(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "data" / "baselines-v0.6", tmp_path / ".baselines")
    assert costmodel.tune(GRAPH, 1, tmp_path, runner=taking(1.0, 2.0), **QUICK).baseline_ms == pytest.approx(1e-2)
