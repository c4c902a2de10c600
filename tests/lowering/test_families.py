"""A family is lowered once. Each of its schedules must get the features that it gets when it is lowered alone."""

import contextlib
import copy
import dataclasses
import pickle

import numpy as np
import pytest

import costmodel as cm
from costmodel import CostModelError, Sketch, te
from costmodel.features import extract
from costmodel.features.core.families import Buckets, while_lowering
from costmodel.features.core.machine import machine_of
from costmodel.features.sets import Features
from costmodel.graph.workloads import operators
from costmodel.lowering.lower import nest_of
from costmodel.lowering.tabulation import tabulate
from costmodel.lowering.tabulation.tables import Bucket, covering, layout_of
from costmodel.schedule.family import Family, families_of, merged

EVERYTHING = Features(sets=("ansor", "loop_block", "analytic"))
_IMAGE = {"n": 2, "h": 10, "w": 13, "padding": 1}
OPERATORS = {
    "matmul": {"n": 48, "m": 67, "k": 64, "bias": True, "activation": "relu"},
    "dense": {"n": 1, "m": 8, "k": 512},
    "batch_matmul": {"batch": 3, "n": 16, "m": 96, "k": 24},
    "conv2d": _IMAGE | {"ci": 72, "co": 16, "stride": 2},
    "conv3d": _IMAGE | {"n": 1, "d": 4, "ci": 4, "co": 8},
    "depthwise_conv2d": _IMAGE | {"c": 16, "layout": "NCHW"},
    "pool2d": _IMAGE | {"c": 80, "kernel": 3, "kind": "avg"},
    "softmax": {"n": 16, "m": 96},
    "layer_norm": {"n": 70, "m": 96},
    "reduce": {"shape": (8, 100), "kind": "argmax"},
}


class OneBucket:
    """So that these tests compile once for each kind of machine."""

    def holding(self, parts):
        return covering([Bucket(32, 8, 6, 6, 4), *(part.bucket for part in parts)])


def assert_as_if_alone(schedules):
    hardware = "v100" if schedules[0].sketch.target.gpu else "epyc-zen3"

    def rows(machine, parts, given=None):
        return extract.rows_of_families(EVERYTHING, OneBucket(), machine, parts, {})

    together = extract.by_target(rows, EVERYTHING, families_of(schedules), (), hardware)
    one_by_one = [
        tabulate.family_tables(Family.of(each.sketch.structure, np.array([each.knobs], int))) for each in schedules
    ]
    alone = rows(machine_of(hardware, schedules[0].sketch.target), one_by_one)
    np.testing.assert_array_equal(together[1], alone[1])
    np.testing.assert_array_equal(together[2], alone[2])
    # Work is counted for 256 iterations, and float32 leaves some 1e-5 of an operation in each where there is none.
    slack = np.array([16 * name.startswith(("analytic.cpu.", "analytic.gpu.")) for name in EVERYTHING.names])
    ours, theirs = (np.exp2(each[0].astype(float)) + slack for each in (together, alone))
    for n, store, column in np.argwhere(~np.isclose(ours, theirs, rtol=4e-3)):
        found = ours[n, store, column], theirs[n, store, column]
        pytest.fail(f"{EVERYTHING.names[column]} of store {store} is {found[0]}, not {found[1]}, in\n{schedules[n]}")


def test_every_operator_is_tried():
    assert set(OPERATORS) == set(operators.__all__)


@pytest.mark.parametrize("target", ["llvm", "cuda"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_sampled_schedules(operator, target, seed=0, count=96):
    """Both as they are drawn, and as a log gives them: from their steps."""
    graph = cm.workload(operator, **OPERATORS[operator])
    drawn, read = (cm.sample_schedules(graph, target, count // 2, seed + n) for n in (0, 1000))
    mixed = drawn + [each.sketch.schedule(each.knobs) for each in read]
    assert drawn[-1].origin
    assert_as_if_alone([read[0], *mixed])


def unruly(graph, structure, seed):
    """Any splits and order, the same for one `structure`; then any attach points, fusions and annotations."""
    sketch, same = Sketch(graph), np.random.default_rng(structure)
    stages = [stage for stage in sketch.state.stages if stage.definition.body]
    for stage in stages:
        for loop in sketch.loops(stage):
            if same.random() < 0.4:
                sketch.split(loop, None, inner=bool(same.random() < 0.8))
        loops = sketch.loops(stage)
        if same.random() < 0.3 and len(loops) > 1 and loops[0].reduce == loops[1].reduce:
            sketch.split(sketch.fuse(*loops[:2]), None)
        elif loops and same.random() < 0.5:
            sketch.reorder(*(loops[n] for n in same.permutation(len(loops))))
    return with_any_choices(sketch, np.random.default_rng([structure, seed]))


def with_any_choices(sketch, own):
    stages = [stage for stage in sketch.state.stages if stage.definition.body]
    for n, stage in reversed(list(enumerate(stages[:-1]))):
        hosts = [loop for host in stages[n + 1 :] for loop in host.loops]
        for _ in range(3 * (own.random() < 0.8)):
            trial, at = sketch.copy(), hosts[own.integers(len(hosts))]
            with contextlib.suppress(CostModelError):
                trial.compute_at(stage.op, trial.loops(at.stage.op)[at.stage.loops.index(at)])
                nest_of(trial.schedule([2] * len(trial.knobs)))
                sketch.compute_at(stage, at)
    for stage in stages:
        for _ in range(own.integers(3)):
            first = own.integers(len(stage.loops))
            if (
                len(parts := stage.loops[first : first + own.integers(2, 4)]) > 1
                and len({p.reduce for p in parts}) == 1
            ):
                sketch.fuse(*parts)
        for loop in stage.loops:
            if own.random() < 0.3:
                (sketch.parallel, sketch.vectorize, sketch.unroll)[own.integers(3)](loop)
        if own.random() < 0.5:
            sketch.auto_unroll(stage.loops[own.integers(len(stage.loops))])
    return sketch.schedule([own.integers(1, 5) if k.kind == "tile" else 16 * own.integers(3) for k in sketch.knobs])


def diamond():
    """A producer with two readers, one of which wraps its index."""
    a = te.placeholder((8, 12), name="A")
    b = te.compute(a.shape, lambda i, j: a[i, j] * 2, "B")
    k = te.reduce_axis((0, 3), "k")
    c = te.compute((8, 10), lambda i, j: te.sum(b[i, j + k], k), "C")
    return cm.Graph([a, te.compute((8, 10), lambda i, j: c[i, j] + b[i, j // 2] + c[i // 2, j], "D")])


UNRULY = [diamond(), cm.workload("softmax", 6, 10), cm.workload("pool2d", 1, 6, 5, 4, 3, padding=1)]


@pytest.mark.parametrize("structure", range(12))
def test_any_attach_points_fusions_and_annotations(structure):
    schedules = [unruly(UNRULY[structure % len(UNRULY)], structure, seed) for seed in range(16)]
    assert len(merged(families_of(schedules))) < len({each.sketch.steps for each in schedules}) / 2
    assert_as_if_alone(schedules)


@pytest.mark.parametrize("graph", UNRULY, ids=["diamond", "softmax", "pool2d"])
def test_schedules_that_lack_a_split_join_the_family_that_has_it(graph):
    def schedule(seed):
        sketch = Sketch(graph)
        *_, reduction = (stage for stage in sketch.state.stages if stage.definition.reducer)
        first = next(stage for stage in sketch.state.stages if stage.definition.body and stage is not reduction)
        if seed & 1:
            _, lanes = sketch.split(reduction.loops[len(reduction.op.axis) - 1], None)
            sketch.reorder(*(loop for loop in reduction.loops if loop.reduce), lanes)
        if seed & 2:
            sketch.split(first.loops[0], None)
        return with_any_choices(sketch, np.random.default_rng(seed))

    schedules = [schedule(seed) for seed in range(32)]
    sizes = [placed.family.size for placed in merged(families_of(schedules))]
    assert max(sizes) > 24  # each of the four structures has 8
    assert_as_if_alone(schedules)


def test_a_fused_loop_that_is_split_by_one_is_not_taken_for_the_loop_itself():
    def schedule(lengths):
        sketch = Sketch(cm.workload("matmul", 6, 10, 4))
        fused = sketch.fuse(*sketch.loops("matmul")[:2])
        sketch.split(sketch.loops("matmul")[1], None, None)
        if lengths:
            sketch.split(fused, None)
        return sketch.schedule([2, 2, *lengths])

    assert len(merged(families_of([schedule([]), schedule([1])]))) == 2


def test_the_number_of_lowerings_does_not_grow_with_the_schedules(monkeypatch, tmp_path):
    graph, lowered = cm.workload("softmax", 32, 48), []
    lower = tabulate.lower
    monkeypatch.setattr(tabulate, "lower", lambda *args, **options: lowered.append(1) or lower(*args, **options))
    schedules = cm.sample_schedules(graph, cm.Target.parse("llvm", (2, 64, 64, 0, 0, 0, 0, 0)), 2000)
    assert np.isfinite(cm.load_model("x86").predict_schedules(schedules)).all()
    assert len(lowered) <= 3 * 3 * 2  # how each reduction is shared out, and whether the exponential is inlined
    assert all(each.origin for each in schedules)
    assert len({each.sketch.steps for each in schedules[:200]}) > 150


def test_a_deferred_schedule_is_a_schedule_like_any_other():
    graph = cm.workload("matmul", 16, 16, 16)
    schedules, again = (cm.sample_schedules(graph, "llvm", 4, 7) for _ in range(2))
    assert type(schedules) is list
    assert pickle.loads(pickle.dumps(schedules[0])).steps == again[0].steps
    assert copy.copy(schedules[1]).steps == again[1].steps
    assert dataclasses.replace(schedules[2], knobs=again[2].knobs).steps == again[2].steps
    assert repr(schedules[3]) == repr(again[3].sketch.schedule(again[3].knobs))
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedules[3].knobs = ()


def test_one_schedule_that_cannot_be_lowered_leaves_the_rest_of_its_family(tmp_path):
    graph, records = cm.workload("softmax", 8, 16), []
    *_, largest, exponential, total, _ = (stage.op for stage in Sketch(graph).state.stages)
    for host in (exponential, exponential, total, exponential):  # `total` does not contain the reader of `largest`
        sketch = Sketch(graph)
        sketch.compute_at(largest, sketch.loops(host)[0])
        records.append(cm.Record.of(sketch.schedule()))
    cm.write_log(log := tmp_path / "log.json", records)
    assert cm.featurize(log)["mask"].any(1).tolist() == [True, True, False, True]
    with pytest.raises(CostModelError, match=r"log.json:3: .* does not contain its reader"):
        cm.featurize(log, strict=True)


def test_a_sketch_that_takes_more_steps_is_lowered_again():
    sketch = Sketch(cm.workload("matmul", 8, 8, 8))
    sketch.split(sketch.loops("matmul")[1], "width")
    before = tabulate.tables_of(sketch), cm.sample_knobs(sketch, 3)
    sketch.split(sketch.loops("matmul")[0], "height")
    after = tabulate.tables_of(sketch), cm.sample_knobs(sketch, 3)
    assert [(tables.program.knobs, knobs.shape[1]) for tables, knobs in (before, after)] == [(1, 1), (2, 2)]


def test_a_standard_bucket_serves_until_its_padding_has_used_up_the_budget():
    def part(size, *sizes):
        return [tabulate.FamilyTables(Bucket(*sizes), np.zeros(0), np.zeros((0, size)))]

    buckets = Buckets(budget=1e8)
    standard = buckets.holding(part(10, 19, 3, 3, 4, 1))
    chosen = [buckets.holding(part(4000, 10, 2, 3, 2, 1)) for _ in range(20)]
    assert list(dict.fromkeys(chosen)) == [standard, Bucket(10, 2, 3, 2, 1)]
    assert buckets.holding(part(10, 99, 30, 9, 9, 9)).holds(Bucket(99, 30, 9, 9, 9))


def numbered_family(first, size, *sizes):
    """Tables in which every cell holds its schedule's number."""
    bucket = Bucket(*sizes)
    numbers = np.arange(first, first + size, dtype=np.float32)
    values = np.stack([np.zeros_like(numbers), np.ones_like(numbers), numbers])
    return tabulate.FamilyTables(bucket, np.full(layout_of(bucket).size, 2), values)


def test_an_unusual_bucket_is_tight_from_the_start_if_its_padding_would_show():
    few, many = (Buckets(budget=4e8).holding([numbered_family(0, size, 10, 6, 4, 3, 2)]) for size in (60, 4000))
    assert (few, many) == (Bucket(24, 8, 6, 6, 3), Bucket(10, 6, 4, 3, 2))


def test_many_schedules_get_a_tight_bucket_unless_a_compiled_one_is_near():
    buckets = Buckets(budget=1e12)
    sizes = [(17, 3, 3, 4, 1), (15, 2, 3, 4, 1), (9, 2, 3, 2, 1)]
    chosen = [buckets.holding([numbered_family(0, 1, *each)], many=True) for each in sizes]
    assert chosen == [Bucket(18, 3, 3, 4, 1), Bucket(18, 3, 3, 4, 1), Bucket(10, 2, 3, 2, 1)]
    assert buckets.holding([numbered_family(0, 1, 2, 1, 2, 1, 1)]) == Bucket(10, 2, 3, 2, 1)


def test_scoring_starts_before_the_last_family_is_lowered_and_keeps_the_order():
    small, large = (4, 1, 2, 1, 1), (6, 2, 2, 1, 1)
    buckets, events = Buckets(budget=1e12), []
    buckets.holding([numbered_family(0, 1, *small)], many=True)

    def families():
        for number, sizes in enumerate([small, small, large, small]):
            events.append("lowered")
            yield numbered_family(700 * number, 700, *sizes)

    def function(tables):
        events.append(tables.bucket)
        return tables.cells[0] + tables.given["rows"]

    given = {"rows": 10_000.0 * np.arange(2800)}
    found = while_lowering(function, families(), buckets, given, many=True)
    np.testing.assert_array_equal(found, 10_001 * np.arange(2800))
    assert events[:2] == ["lowered", Bucket(*small)]
    assert events[-1] == Bucket(*large)
