import numpy as np
import pytest
from tiling_kernels import conv, cube, elementwise, filter_gradient, nest, pieces, row_sum, tensors

from costmodel import CostModelError
from costmodel.npu.analysis.constraints import allowed_tiles, allows
from costmodel.npu.analysis.cores import adjust, core_bounds


def tiles(axis, level=1, outer=None):
    return allowed_tiles(axis, level, outer).tolist()


def user(*constraints, **options):
    return elementwise(constraints=list(constraints), **options)


def test_pass_down_makes_a_loop_whole():
    report = nest({"i": 4, "j": 6}, tensors("A B", 4, 6), {"body": "B[i, j] = A[i, j]", "pass_down": ["j"]})
    assert list(map(tiles, report.axes)) == [[1, 2, 3, 4], [6]]


def test_cast_records_the_smaller_element():
    arrays = tensors("A", 64, 8, dtype="int8") | tensors("S", 64)
    axis = nest({"i": 64, "j": 8}, arrays, "S[i] += float32(A[i, j])").axes[0]
    assert (axis.bytes, axis.levels[1].min) == (1, 32)


def test_reduce_keeps_a_block_of_results_or_forbids_a_tail():
    assert tiles(row_sum(16).axes[0]) == list(range(8, 17))
    assert tiles(row_sum(12).axes[0]) == [1, 2, 3, 4, 6, 12]


def test_vectorized_axis_takes_whole_instructions_unless_it_is_shorter():
    def copy(size):
        return nest({"i": size}, tensors("A B", size, dtype="float16"), "B[i] = exp(A[i])").axes[0]

    assert (tiles(copy(400)), tiles(copy(5))) == ([128, 256, 384], [1, 2, 3, 4, 5])


def test_tensor_of_tensor_fixes_a_dma_axis_to_one():
    def gather(temporary):
        arrays = tensors("A", 4, 8, temporary=temporary) | tensors("B", 4, 8, temporary=temporary) | tensors("T", 4)
        guarded = {"body": "B[i, j] = A[i, j]", "guard": "T[i] == j"}
        return nest({"i": 4, "j": 8}, arrays, "A[i, j] = 0", guarded).axes[1]

    assert (tiles(gather(False)), tiles(gather(True))) == ([1], list(range(1, 9)))


def test_mod_terms_combine_by_their_least_common_multiple():
    report = nest({"i": 2, "j": 40}, tensors("A B", 2, 40), "B[i, j] = A[i, j % 4] + A[i, j % 6]")
    assert tiles(report.axes[1]) == [12, 24, 36]


def test_conv_fixes_the_batch_the_window_and_the_blocks():
    report = conv()
    fixed = {axis.role: axis.levels[1].fixed for axis in report.axes}
    assert fixed == {"N": 1, "C1": None, "H": None, "W": None, "C0": 16, "C1_in": None, "kh": 3, "kw": 3, "C0_in": 16}
    assert report.axis("N").levels[0].fixed == 1
    assert [level.fixed for level in conv(channel="c1").axis("C1_in_out").levels] == [1, 1]
    assert conv(batch="N").axis("C1_in").levels[1].fixed == 4
    assert tiles(conv(size=1).axis("H")) == [1]
    with pytest.raises(CostModelError, match="batch index c1"):
        conv(feature_batch="c1")


def test_filter_gradient_has_whole_rows_and_meets_the_cube_memories_at_both_levels():
    report = filter_gradient()
    assert [axis.role for axis in report.axes] == ["C1_out", "kh", "kw", "C1_in", "C0_in", "C0_out", "N", "H", "W"]
    assert report.axis("W").levels[1].fixed == 14
    small = {"co": (8, 1), "ci": (8, 1), "h": (2, 2)}
    assert any(reason.startswith("L0C needs 589824 bytes for the level-1") for reason in report.check(small).refusals)
    assert filter_gradient(size=1, batch=1).check(small | {"h": 1}).fits


def test_gemm_fixes_blocks_to_sixteen_and_batches_to_one():
    arrays = tensors("A B C", 3, 64, 64)
    report = nest({"b": 3, "i": 64, "j": 64, "k": 64}, arrays, "C[b, i, j] += A[b, i, k] * B[b, k, j]")
    fixed = {axis.role: [level.fixed for level in axis.levels] for axis in report.axes}
    assert fixed == {"bi": [1, 1], "mi": [16, 16], "ni": [16, 16], "ki": [16, 16]}
    assert report.check({"i": 32}).refusals[0] == "The level-1 tile of i (0.1) is 32, but must be 16 (rule: GEMM)."


def test_three_loops_in_a_gemm_group_are_refused():
    arrays = tensors("A C", 2, 2, 2, 2) | tensors("B", 2, 2)
    with pytest.raises(CostModelError, match=r"3 m loops \(a, b, c\)"):
        nest(dict.fromkeys("abcjk", 2), arrays, "C[a, b, c, j] += A[a, b, c, k] * B[k, j]")


def test_conflicting_ranges_leave_one_or_everything():
    assert tiles(pieces((4, 8), (6, 8)).axes[0]) == [1, 14]
    assert tiles(pieces((0, 8), (7, 8), (14, 8)).axes[0]) == [24]
    guarded = [{"body": body, "guard": "i >= 2 and j <= 7"} for body in ("B[i, j] = A[i, j]", "B[i, j] = A[i % 2, j]")]
    plain, modular = (nest({"i": 6, "j": 8}, tensors("A B", 6, 8), statement) for statement in guarded)
    assert (tiles(plain.axes[0]), tiles(plain.axes[0], 0), tiles(modular.axes[0])) == ([1, 6], [1, 6], [6])
    assert tiles(plain.axes[1]) == list(range(1, 9))


@pytest.mark.parametrize(
    ("parts", "allowed"),
    [
        ({"min": 97}, [97, 98, 99, 100]),
        ({"min": "MIN"}, [1]),
        ({"max": 3}, [1, 2, 3]),
        ({"min": 5, "max": "FULL"}, [100]),
        ({"max": 3, "factor": 7}, [7]),
        ({"candidates": [30, 10, 200, 10]}, [10, 30]),
        ({"mod": 32}, [32, 64, 96]),
        ({"mod": 32, "forbid_isolate": True, "min": 20}, [20, 25, 50, 100]),
        ({"mod": 10, "forbid_isolate": True}, [10, 20, 50, 100]),
        ({"forbid_isolate": False, "min": 99}, [99, 100]),
    ],
)
def test_user_constraints_apply_by_axis_or_by_tensor(parts, allowed):
    for target in ({"axis": (0, 1)}, {"axis": "j"}, {"tensor": "[AB]", "dimension": 1}):
        axis = user(target | parts).axes[1]
        assert tiles(axis) == allowed
        assert (1 + np.flatnonzero(allows(axis, 1, np.arange(1, 300)))).tolist() == allowed


def test_user_priority_role_and_expansion():
    report = user({"axis": "j", "priority": 5, "role": "lane"}, {"tensor": "A", "expansion": 3})
    assert ([axis.priority for axis in report.axes], report.axis("lane").name) == ([None, 5], "j")
    assert report.check([8, 100]).scope("UB").plain == 5 * 1600


def test_user_patterns_match_whole_names_and_skip_missing_dimensions(caplog):
    assert tiles(user({"tensor": "*", "dimension": 2, "factor": 2}).axes[0]) == list(range(1, 65))
    assert not caplog.text
    assert tiles(user({"tensor": "AB*", "dimension": 0, "factor": 2}).axes[0]) == list(range(1, 65))
    assert "No tensor matches" in caplog.text
    with pytest.raises(CostModelError, match="A has 2 dimensions"):
        user({"tensor": "A", "dimension": 2, "factor": 2})
    with pytest.raises(CostModelError, match="Did you mean 'factor'"):
        user({"axis": "i", "facter": 2})


def test_level_zero_lies_within_level_one():
    axis = cube(constraints=[{"axis": "ko", "level": 0, "mod": 4}]).axis("ko")
    assert (tiles(axis, 0, outer=9), tiles(axis, 0, outer=3)) == ([4, 8], [1, 2, 3])
    assert "not exceed the level-1 tile" in cube().check({"ko": (2, 4)}).refusals[0]


def test_an_axis_without_any_tile_is_reported():
    report = user({"axis": "j", "min": 70, "mod": 64})
    assert not report.best
    assert report.notes == [
        "j (0.1) is left with no allowed level-1 tile (user constraint 1: min 70; user constraint 1: multiple of 64)."
    ]


def test_dynamic_limit_reaches_the_axis_and_symbolic_tensors_are_left_out():
    report = elementwise(rows="2 * N", limits={"N": 512})
    assert [axis.limit for axis in report.axes] == [1024, None]
    assert "A, B, T, O" in report.notes[0]
    assert report.best[0].tiles[0, 0] == ("T1_0_0", "T0_0_0")


def test_shift_fixes_the_tile_over_all_pieces_even_against_the_user():
    assert tiles(pieces((0, 5), (4, 5), (8, 5), constraints=[{"axis": "i", "factor": 2}]).axes[0]) == [15]


def test_mod_shift_covers_all_pieces_once_the_minimum_exceeds_one_piece():
    axis, other = pieces((0, 4), (4, 4), (8, 4), constraints=[{"axis": "i", "min": 5}]).axes
    assert (axis.marks, tiles(axis), other.forbid_isolate) == ({"MODSHIFT": {2}}, [12], None)


def test_dynamic_bound_takes_the_gcd_of_all_starts():
    axis = pieces((0, "N"), (6, "N"), (16, "N"), (32, "N")).axes[0]
    assert (axis.marks, axis.levels[1].mod, axis.forbid_isolate) == ({"DYNAMIC_BOUND": {2}}, 2, "dynamic bound")


def test_no_rule_cuts_an_inner_axis():
    loops = {"i": 6, "j": {"extent": 8, "inner": True}}
    guarded = {"body": "B[i, j] = A[i, j]", "guard": "j >= 2"}
    axis = nest(loops, tensors("A B", 6, 8), guarded, constraints=[{"axis": "j", "factor": 2}]).axes[1]
    assert (tiles(axis, 1), tiles(axis, 0)) == ([8], [8])


@pytest.mark.parametrize(
    ("body", "classes", "marks", "full_bytes"),
    [
        ("B[i, j] = A[j, i]", ["dma", "transpose"], {"ALIGN_TRANSPOSE": ["B"]}, 256),
        ("B[i, j] = A[i, j] * V[j]", ["broadcast", "dma", "elementwise"], {"ALIGN_DMA": ["B"]}, 256),
        ("B[i, j] = V[i + j]", ["dma", "transform"], {"ALIGN_DMA": ["B"]}, 256),
        ("B[i, 0] = A[i, j]", ["dma", "reduce"], {"ALIGN_DMA": ["A"], "REDUCE_AXIS": []}, 8 * 256),
        ("B[i, j] = A[i, j] if A[i, j] > 0 else 0", [], {}, 256),
    ],
)
def test_statements_are_classed_by_their_reads(body, classes, marks, full_bytes):
    found = nest({"i": 8, "j": 8}, tensors("A B", 8, 8) | tensors("V", 16), body).to_dict()
    assert (found["statements"][0]["classes"], found["axes"][1]["marks"]) == (classes, marks)
    assert found["buffers"][-1]["full_bytes"] == full_bytes


def test_temporaries_are_copied_only_between_vector_and_cube_statements():
    arrays = tensors("X B O", 32, 32) | tensors("A C", 32, 32, temporary=True)
    statements = [
        {"body": "A[i, k] = X[i, k] * 2", "loops": ["i", "k"]},
        {"body": "C[i, j] += A[i, k] * B[k, j]", "loops": ["i", "k", "j"]},
        {"body": "O[i, j] = C[i, j] + 1", "loops": ["i", "j"]},
    ]
    found = nest(dict.fromkeys("ijk", 32), arrays, *statements).to_dict()
    order = "X.UB A.UB A.L1 A.L0A B.L1 B.L0B C.L0C C.UB O.UB O.GM"
    assert [step["writes"] for step in found["timetable"]] == order.split()
    buffers = {buffer["name"]: buffer for buffer in found["buffers"]}
    assert [(buffers[name]["first"], buffers[name]["last"]) for name in ("A.L1", "B.GM")] == [(2, 6), (0, 4)]
    assert (buffers["B.L1"]["allocated_at"], buffers["C.L0C"]["allocated_at"]) == ((0, 1), (0, 0))


def test_each_statement_gets_its_own_copy_of_an_external_tensor_and_im2col_reads_from_l1():
    statements = "B[i] = A[i]", "C[i] = A[i]", {"body": "D[i] = A[i]", "im2col": True}
    found = nest({"i": 8}, tensors("A B C D", 8), *statements).to_dict()
    assert [b["name"] for b in found["buffers"] if b["tensor"] == "A"] == ["A.GM", "A.UB", "A.UB.2", "A.L1"]


def test_later_axes_get_the_cores_that_earlier_ones_leave():
    analysis = elementwise(64, 4096)._analysis
    i, j = analysis.bands[0]
    assert [core_bounds(analysis, j, {i.key: tile}).high for tile in (64, 16, 3, 1)] == [128, 512, 195, 128]
    assert [adjust(analysis, j, tile, {i.key: 64}) for tile in (4, 100, 200, 1024)] == [4, 64, 128, 1024]
