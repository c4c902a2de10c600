"""The work that the `analytic` set counts, on nests that are small enough to count by hand or by enumeration."""

import numpy as np
import pytest
from msgspec.structs import replace

import costmodel as cm
from costmodel import te
from costmodel.datasets.logs.featurizing import featurize_schedules
from costmodel.features.analytic.columns import KINDS, SLOTS
from costmodel.features.sets import Features

FEATURES = Features(sets=("analytic",))
EPYC = replace(cm.load_hardware("epyc-zen3"), backend="llvm")
V100 = cm.load_hardware("v100")


def stores_of(sketch, hardware):
    """Each store's quantities by name, and its work of each kind in cycles."""
    data = featurize_schedules(FEATURES, [sketch.schedule()], [1.0], hardware)
    rows, mask = data.padded()
    names = [name.removeprefix("analytic.") for name in data.columns]
    stores = [dict(zip(names, np.exp2(row.astype(float)) - 1)) for row in rows[mask]]
    for store in stores:
        store["work"] = {
            kind: store[f"time.{slot}"] * hardware.clock_ghz for slot, kind in zip(SLOTS, KINDS[hardware.kind])
        }
    return stores


def window_sum(channels_last):
    """Sums of three rows. The channel loop lies just around the window, which the compiler unrolls."""
    x = te.placeholder((18, 64) if channels_last else (64, 18))
    k = te.reduce_axis((0, 3))
    sums = te.compute((16, 64), lambda i, c: te.sum(x[i + k, c] if channels_last else x[c, i + k], axis=k))
    return cm.Sketch(cm.Graph([x, sums]), "llvm")


def test_a_contiguous_loop_around_an_unrolled_window_becomes_lanes():
    (contiguous,) = stores_of(window_sum(channels_last=True), EPYC)
    (strided,) = stores_of(window_sum(channels_last=False), EPYC)
    additions = 16 * 64 * 3
    assert (contiguous["lanes"], contiguous["automatic"]) == pytest.approx((64, 1), rel=1e-4)
    assert contiguous["work"]["automatic_arithmetic"] == pytest.approx(additions / 8, rel=1e-4)
    assert (contiguous["work"]["scalar_arithmetic"], strided["automatic"]) == pytest.approx((0, 0))
    assert strided["work"]["scalar_arithmetic"] == pytest.approx(additions, rel=1e-4)


@pytest.mark.parametrize(("window", "vectorised"), [(3, 1), (100, 0)])
def test_a_loop_becomes_lanes_only_if_the_stages_inside_it_are_unrolled(window, vectorised):
    x = te.placeholder((window, 64))
    k = te.reduce_axis((0, window))
    sums = te.compute((64,), lambda c: te.sum(x[k, c], axis=k), "sums")
    sketch = cm.Sketch(cm.Graph([x, te.compute((64,), lambda c: sums[c] * 2, "out")]), "llvm")
    sketch.compute_at("sums", sketch.loops("out")[0])
    producer, _ = stores_of(sketch, EPYC)
    assert producer["automatic"] == pytest.approx(vectorised, abs=1e-4)


def through_shared_memory(row, per_thread):
    """Each of 32 threads copies neighbouring elements of a row of `x`, which its block fetches in tiles."""
    x = te.placeholder((64, row), name="x")
    sketch = cm.Sketch(cm.Graph([x, te.compute((64, 32 * per_thread), lambda i, j: x[i, j] + 1, "out")]), "cuda")
    sketch.cache_read("x", "shared", ["out"])
    blocks, columns = sketch.loops("out")
    threads, _ = sketch.split(columns, per_thread)
    sketch.bind(blocks, "blockIdx.x")
    sketch.bind(threads, "threadIdx.x")
    sketch.compute_at("x.shared", threads)
    _, fetching = sketch.split(sketch.fuse(*sketch.loops("x.shared")), 32)
    sketch.bind(fetching, "threadIdx.x")
    return sketch


@pytest.mark.parametrize(("per_thread", "loads"), [(1, 1), (2, 1), (3, 3), (4, 1), (6, 3), (8, 2)])
def test_aligned_neighbours_in_shared_memory_are_loaded_as_vectors(per_thread, loads):
    _, reader = stores_of(through_shared_memory(256, per_thread), V100)
    assert reader["work"]["shared_load"] == pytest.approx(loads, rel=1e-3)


@pytest.mark.parametrize("row", [64, 66, 67, 68])
def test_a_fetch_from_unaligned_rows_takes_the_sectors_that_its_addresses_fall_in(row):
    fetch, _ = stores_of(through_shared_memory(row, 1), V100)
    addresses = 4 * (row * np.arange(64)[:, None] + np.arange(32))
    sectors = np.mean([len(set(of_warp // 32)) for of_warp in addresses])
    assert fetch["read_sectors"] == pytest.approx(sectors, rel=1e-3)


def test_the_work_of_units_that_all_cores_share_does_not_fall_with_more_cores():
    x = te.placeholder((1 << 20,))
    sketch = cm.Sketch(cm.Graph([x, y := te.compute(x.shape, lambda i: x[i] + 1)]), "cuda")
    blocks, threads = sketch.split(sketch.loops(y)[0], 64)
    sketch.bind(blocks, "blockIdx.x")
    sketch.bind(threads, "threadIdx.x")
    machines = [replace(V100, cores=64), replace(V100, cores=128), replace(V100, cores=64, memory_gb_per_s=1800)]
    usual, more_cores, more_bandwidth = (stores_of(sketch, machine)[0]["work"] for machine in machines)
    assert more_cores["arithmetic"] == pytest.approx(usual["arithmetic"] / 2, rel=1e-4)
    for kind in ("block", "l2_read", "l2_write"):
        assert more_cores[kind] == pytest.approx(usual[kind], rel=1e-4)
    assert more_bandwidth["l2_read"] == pytest.approx(usual["l2_read"] / 2, rel=1e-4)
