import itertools
import math

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.s_tir import meta_schedule

from costmodel import workload
from costmodel.features.sets import FROM_TVM
from costmodel.search.sketching.sampling import sample_schedules
from costmodel.tvm import export_schedule, export_target, export_workload, without_tensor_intrinsics
from costmodel.tvm.meta_schedule.nests import read_stores
from costmodel.tvm.meta_schedule.stores import context_for, store_rows

TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 2})
CONV = workload("conv2d", n=1, h=6, w=6, ci=4, co=8, kernel=3, padding=1, bias=True)


def columns(schedule, target=TARGET):
    (rows,) = store_rows(context_for(str(target)), [schedule])
    return [dict(zip(FROM_TVM.names, row.tolist())) for row in rows]


def tiled_matmul(width):
    """18 x 96 x 20: nine parallel tasks, each with register tiles of 6 rows and `width` columns."""
    a, b, r = te.placeholder((18, 20), name="A"), te.placeholder((20, 96), name="B"), te.reduce_axis((0, 20), "k")
    c = te.compute((18, 96), lambda i, j: te.sum(a[i, r] * b[r, j], r), "C")
    schedule = tvm.s_tir.Schedule(te.create_prim_func([a, b, c]))
    i, j, k = schedule.get_loops(block := schedule.get_sblock("C"))
    (i0, i1), (j0, j1, j2) = schedule.split(i, [3, 6]), schedule.split(j, [3, None, width])
    schedule.reorder(i0, j0, j1, k, i1, j2)
    schedule.parallel(outer := schedule.fuse(i0, j0))
    schedule.vectorize(j2)
    schedule.annotate(outer, "pragma_auto_unroll_max_step", 16)
    schedule.decompose_reduction(block, k)
    return schedule


def candidates(graph, target, count):
    """As MetaSchedule makes them, after its post-processing."""
    strategy = meta_schedule.search_strategy.ReplayTrace()
    with without_tensor_intrinsics():
        context = meta_schedule.TuneContext(
            export_workload(graph), target=target, space_generator="post-order-apply", search_strategy=strategy,
            num_threads=1, rand_state=1,
        )  # fmt: skip
    context.pre_tuning(count, count)
    return [each.sch for each in context.generate_measure_candidates()]


def test_accesses_match_an_enumeration():
    (store,) = read_stores(tiled_matmul(16).mod)
    assert (store.extents, store.kinds) == ([9, 2, 20, 6, 16], ["parallel", "serial", "serial", "serial", "vector"])

    def indices(fused, j1, k, i1, j2):
        i, j = fused // 3 * 6 + i1, fused % 3 * 32 + j1 * 16 + j2
        return (i, j), (i, k), (k, j)

    for n, (access, shape) in enumerate(
        zip([store.written, *store.reads], [(18, 96), (18, 20), (20, 96)], strict=True)
    ):
        for level in range(6):
            points = itertools.product(*[[0]] * level, *map(range, store.extents[level:]))
            assert access.spans[level].prod() == len({indices(*point)[n] for point in points})
        steps = [np.ravel_multi_index(indices(*point)[n], shape) for point in np.eye(5, dtype=int)]
        assert access.strides.tolist() == steps
    assert store.reads[0].moves.tolist() == [
        True,
        False,
        True,
        True,
        False,
    ]  # the fused loop's first step stays in A's row


def test_a_register_tile_is_counted_as_by_hand():
    (row,) = columns(tiled_matmul(16))
    amounts = {
        "share": 1, "recomputed": 1, "reduced": 20, "parallel": 9, "idle": 10 / 9, "launches": 1, "grain": 3840,
        "vector.extent": 16, "vector.padding": 1, "loop1.extent": 6, "loop2.read_stride": 97,
        "tile.registers": 12, "tile.loads": 8 / 12, "tile.steps": 12, "tile.trips": 20, "unrolled.steps": 12,
        "bytes.1k": 4 * (96 + 6 + 16) / 96, "lines.1k": (6 + 6 + 1) / 96,
        "bytes.32k": 4 * (18 * 96 + 18 * 20 + 20 * 96) / 34560, "lines.32k": (108 + 23 + 120) / 34560,
    }  # fmt: skip
    assert {name: 2 ** row[f"tir.{name}"] for name in amounts} == pytest.approx(amounts, rel=1e-5)
    flags = {
        "guarded": 0, "temporary": 0, "reads": 2, "vector.power_of_two": 1, "loop0.vector": 1, "loop0.reads_still": 1,
        "loop0.reads_along": 1, "loop1.unrolled": 1, "loop1.writes_apart": 1, "loop2.reduces": 1, "loop2.unrolled": 0,
    }  # fmt: skip
    assert {name: row[f"tir.{name}"] for name in flags} == flags


def test_an_awkward_vector_and_its_guard_show():
    (row,) = columns(tiled_matmul(12))
    assert [row[f"tir.vector.{name}"] for name in ("power_of_two", "by_4", "by_8", "pieces")] == [0, 1, 0, 2]
    assert 2 ** row["tir.vector.padding"] == pytest.approx(16 / 12)
    assert row["tir.guarded"] == 1


@pytest.mark.parametrize("graph", [CONV, workload("softmax", n=8, m=32), workload("dense", n=8, m=12, k=16)])
def test_our_stores_are_tvms_rows_in_the_same_order(graph):
    for schedule in candidates(graph, TARGET, 12):
        theirs = [row["metaschedule.161"] for row in columns(schedule)]
        ours = [math.log2(1 + store.iterations) for store in read_stores(schedule.mod)]
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_gpu_candidates_and_several_outputs_have_finite_rows():
    gpu = export_target("cuda -arch=sm_70")
    found = [
        columns(each, gpu) for graph in (CONV, workload("softmax", n=8, m=64)) for each in candidates(graph, gpu, 8)
    ]
    argmax = workload("reduce", shape=(8, 16), kind="argmax")
    found += [columns(export_schedule(each)) for each in sample_schedules(argmax, "llvm", 2)]
    assert len(found) > 8
    for rows in found:
        assert np.isfinite([list(row.values()) for row in rows]).all()
        assert any(row["tir.loop0.present"] for row in rows)


def test_a_store_with_no_loops_has_a_row():
    a = te.placeholder((), name="A")
    (row,) = columns(tvm.s_tir.Schedule(te.create_prim_func([a, te.compute((), lambda: a() + 1, "B")])))
    assert (row["tir.reads"], row["tir.loop0.present"]) == (1, 0)
    assert np.isfinite(list(row.values())).all()
