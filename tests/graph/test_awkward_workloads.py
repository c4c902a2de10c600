"""Workloads on which similar tools crash, crawl or give up. Smaller cases lie with the code that they test."""

import cProfile
import pstats

import jax
import numpy as np
import pytest

import costmodel as cm
from costmodel.datasets.logs.lowering import Piece, lower_piece
from costmodel.formats.catalog import Definitions

QUICK = {"method": "evolution", "evaluations": 64}


def test_a_prime_extent_with_unequal_padding_and_dilation_is_tuned_like_any_other():
    graph = cm.workload("conv2d", n=1, h=11, w=13, ci=3, co=17, padding=(2, 0, 1, 3), dilation=2)
    result = cm.tune(graph, 3, **QUICK)
    data, weight = (np.random.default_rng(0).random(tensor.shape, np.float32) for tensor in graph.inputs)
    padded = np.pad(data, ((0, 0), (2, 1), (0, 3), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (1, 2))[..., ::2, ::2]
    np.testing.assert_allclose(result(data, weight), np.einsum("nyxcij,ijcf->nyxf", windows, weight), rtol=1e-4)
    assert [record.error for record in result.tasks[0].records] == [0] * 3


def test_buffers_past_two_to_the_31_elements_are_tuned_with_right_counts():
    graph = cm.workload("matmul", n=2**17, m=2**17, k=64)

    def by_model(schedules):
        return (cm.Measurement((1.0 + n,)) for n, _ in enumerate(schedules))

    schedule = cm.tune(graph, 4, runner=by_model, packing="none", **QUICK).schedule
    features, _ = cm.extract_features(schedule.sketch, schedule.knobs)
    assert np.asarray(features)[:, cm.feature_names().index("float_mul")].max() == pytest.approx(40, abs=1e-3)


@pytest.mark.parametrize(("kind", "flops"), [("max", 4), ("avg", 5)])
def test_pooling_counts_its_comparisons_and_additions(kind, flops):
    assert cm.workload("pool2d", n=1, h=4, w=6, c=2, kernel=2, stride=2, kind=kind).flops == 2 * 3 * 2 * flops


def test_features_and_their_slopes_are_finite_for_random_schedules(recorded):
    """Forward derivatives along one direction compile much sooner than a gradient, and meet the same operations."""
    random = np.random.default_rng(0)
    schedules = [cm.sample_schedules(task.graph, "llvm", 1, random)[0] for task in cm.read_tasks(recorded[0])]
    sketches, most = [each.sketch for each in schedules], max(len(each.knobs) for each in schedules)
    valid = np.array([np.pad(each.knobs, (0, most - len(each.knobs)), constant_values=1) for each in schedules])
    knobs = np.float32(
        np.stack([valid, np.ones_like(valid), valid * random.uniform(1, 3, valid.shape), 0 * valid + 1e4], 1)
    )
    values, slopes = jax.jvp(
        lambda knobs: cm.extract_features(sketches, knobs, "analytic", hardware="epyc-zen3")[0], [knobs], [knobs]
    )
    assert np.isfinite(values).all() and np.isfinite(slopes).all() and np.asarray(slopes).any()


def test_lowering_winograd_takes_under_three_times_the_work_of_other_convolutions(shared):
    """Work is counted in Python calls, which unlike a time do not vary. Lowering is most of what featurising takes."""
    definitions, calls = Definitions([shared / "cpu/network_info/all_tasks.pkl"]), {True: [], False: []}
    for log in sorted(shared.glob("cpu/measure_records/*/*.json")):
        names = " ".join(op.name for op in definitions.catalog().graph(next(cm.read_log(log)).key).ops).lower()
        if ("bgemm" in names or "conv2d" in names) and len(own := calls["bgemm" in names]) < 4:
            with cProfile.Profile() as profile:
                lowered = lower_piece(Piece(str(log)), definitions)
            own.append(pstats.Stats(profile).total_calls / len(lowered.line))
    assert len(calls[True]) == len(calls[False]) == 4
    assert np.mean(calls[True]) < 3 * np.mean(calls[False])
