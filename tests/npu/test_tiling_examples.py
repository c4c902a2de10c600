"""Examples worked out on paper, for the cloud chip with half of each memory."""

from fractions import Fraction

import pytest
from tiling_kernels import band, conv, cube, elementwise, pieces, row_sum, tree

from costmodel import CostModelError, load_hardware
from costmodel.npu.analysis.constraints import allowed_tiles, divisible_factor
from costmodel.npu.analysis.cores import CoreBounds, adjust, core_bounds
from costmodel.npu.analysis.priority import raw_features, scores
from costmodel.npu.chip import SCOPES, Chip


def test_ranges_of_two_lengths_leave_two_candidates_and_a_symbolic_tile_is_a_variable():
    domain = "S0[i, j] : 0 <= i < 37 and 0 <= j < N; S1[i, j] : 0 <= i < 63 and 0 <= j < N"
    members = "S0[i, j] -> [(i)]; S1[i, j] -> [(i + 37)]", "S0[i, j] -> [(j)]; S1[i, j] -> [(j)]"
    first, second = tree(band(domain, *members, parameters="N", coincident=[1, 0])).to_dict()["axes"]
    assert (first["ranges"], first["extent"], first["level1"]["candidates"]) == ([[0, 37], [37, 100]], 100, [1, 100])
    assert (first["coincident"], second["coincident"]) == (True, False)
    assert (second["extent"], second["level1"]["variable"]) == ("N", "T1_0_1")


def test_overlapping_pieces_fix_the_tile():
    axis = pieces((0, 8), (7, 8)).axes[0]
    assert (axis.extent, axis.marks, axis.levels[1].fixed) == (8, {"SHIFT": {1}}, 16)


def test_abutting_pieces_allow_only_divisors_on_every_axis():
    axis, other = pieces((0, 8), (8, 8)).axes
    assert (axis.extent, axis.marks, list(allowed_tiles(axis))) == (8, {"MODSHIFT": {1}}, [1, 2, 4, 8])
    assert list(allowed_tiles(other)) == [1, 2, 3, 4, 6, 12]


def test_elementwise_buffers_overlap_only_where_they_must():
    report = elementwise()
    live = {b["tensor"]: (b["first"], b["last"]) for b in report.to_dict()["buffers"] if b["scope"] == "UB"}
    assert live == {"A": (0, 2), "B": (1, 2), "T": (2, 3), "O": (3, 4)}
    assert report.axis("j").marks == {"ALIGN_DMA": {"T", "O"}}


@pytest.mark.parametrize(
    ("tile", "operand", "result", "peaks"),
    [
        (100, 1792, 6400, (4800, 12800, 16384)),
        (50, 1024, 6400, (2400, 12800, 14848)),
        (36, 2304, 2304, (2400, 6912, 9216)),
    ],
)
def test_elementwise_sizes_are_padded(tile, operand, result, peaks):
    use = elementwise().check([8, tile]).scope("UB")
    assert (use.plain, use.aligned, use.total, use.budget) == (*peaks, 131072)
    assert use.by_step == (operand, 2 * operand, 2 * operand + result, 2 * result, result)


def test_elementwise_priorities_and_core_bounds():
    analysis = elementwise()._analysis
    (i, j), buffers = analysis.bands[0], analysis.timetable.buffers
    assert [raw_features(axis, buffers)[2] for axis in (i, j)] == [10, 20]
    assert (scores([i, j], buffers), i.priority, j.priority) == ([1, Fraction(3, 2)], 1, 0)
    assert core_bounds(analysis, i, {j.key: 100}) == CoreBounds(stored_bytes=200, least=1, low=2, high=2, pending=1)
    assert [adjust(analysis, i, tile, {j.key: 100}) for tile in (3, 8)] == [2, 8]
    bounds = core_bounds(analysis, j, {})
    assert (bounds.stored_bytes, bounds.least, bounds.pending) == (2, 16, 64)


def test_row_sum_fits_sixteen_rows_and_not_twenty_four():
    report = row_sum()
    (i, j), buffers = report.axes, report._analysis.timetable.buffers
    assert (i.levels[1].min, i.coincident, j.coincident) == (8, True, False)
    assert [raw_features(axis, buffers) for axis in (i, j)] == [(0, 0, 6), (2, 1, 6)]
    assert (scores([i, j], buffers), i.priority, j.priority) == ([1, Fraction(3, 2)], 1, 0)
    for rows, peak, fits in ((16, 128064, True), (24, 204903, False)):
        tiling = report.check([rows, 1000])
        assert (tiling.scope("UB").plain, tiling.scope("UB").aligned, tiling.fits) == (peak, peak, fits)


def test_cube_tiles_fill_the_operand_memories_exactly():
    report = cube()
    assert all(axis.role == axis.name for axis in report.axes)
    tiling = report.check({"mo": (8, 8), "no": (8, 8), "ko": (32, 8)})
    assert [tiling.scope(scope).aligned for scope in SCOPES[1:]] == [65536, 262144, 32768, 32768, 65536]
    assert tiling.allowed and tiling.fits
    assert [reason[:3] for reason in report.check({"mo": 8, "no": 4, "ko": (32, 9)}).refusals] == ["L0A"]


@pytest.mark.parametrize(("kernel", "pad", "least"), [(3, 1, [2, 1]), (7, 3, [4, 4])])
def test_conv_tiles_keep_the_trailing_pad_in_the_last_tile(kernel, pad, least):
    report = conv(kernel, pad)
    assert [report.axis(role).levels[1].min for role in "HW"] == least


def test_divisible_factor_is_the_largest_divisor_within_the_limit():
    cases = {(128, 100): 100, (30, 100): 25, (10, 97): 1, (40, 100): 25, (5, 100): 5, (10, 49): 7}
    assert {case: divisible_factor(*case) for case in cases} == cases
    for case in ((0, 4), (4, -1)):
        with pytest.raises(CostModelError, match="positive"):
            divisible_factor(*case)


@pytest.mark.parametrize(
    ("name", "kib", "cores"),
    [
        ("cloud", [256, 1024, 64, 64, 256], 32),
        ("mini", [248, 1024, 64, 64, 256], 2),
        ("phoenix", [120, 512, 32, 32, 128], 1),
        ("orlando", [120, 512, 32, 32, 128], 1),
    ],
)
def test_shipped_chips_give_half_of_each_memory(name, kib, cores):
    chip = Chip(load_hardware(name))
    assert ([chip.budget(scope) for scope in SCOPES[1:]], chip.cores) == ([512 * size for size in kib], cores)


def test_a_core_limit_only_lowers_the_count():
    assert [Chip(load_hardware("cloud"), core_limit=n).cores for n in (None, 64, 8, 1, 0, -3)] == [32, 32, 8, 1, 1, 1]
