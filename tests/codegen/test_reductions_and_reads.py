"""Reductions with moving bounds or a start, reads outside a tensor, and long chains of stages."""

import numpy as np
import pytest

import costmodel
from costmodel import CostModelError, CRunner, Graph, Record, Sketch, build, c_source, te
from costmodel.graph.evaluate import evaluate

X = np.random.default_rng(0).normal(size=(24, 24)).astype("float32")


def summed(bounds, **options):
    x = te.placeholder(X.shape, name="x")

    def row(i):
        k = te.reduce_axis(bounds(i), "k")
        return te.sum(x[i, k], k, **{name: function(x, i, k) for name, function in options.items()})

    return Graph([x, te.compute(20, row, "y")])


CASES = {
    "triangle": (lambda: summed(lambda i: (0, i + 1)), [X[i, : i + 1].sum() for i in range(20)]),
    "window": (lambda: summed(lambda i: (i, i + 5)), [X[i, i : i + 5].sum() for i in range(20)]),
    "band": (lambda: summed(lambda i: (te.max(i - 3, 0), i)), [X[i, max(i - 3, 0) : i].sum() for i in range(20)]),
    "init": (lambda: summed(lambda i: (0, 24), init=lambda x, i, k: x[0, i]), X[:20].sum(1) + X[0, :20]),
    "init and where": (
        lambda: summed(lambda i: (2, 24), init=lambda *_: 5, where=lambda x, i, k: k > i),
        [5 + X[i, max(i + 1, 2) :].sum() for i in range(20)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_reduction_holds_under_any_schedule(name):
    graph, truth = CASES[name][0](), CASES[name][1]
    factored = Sketch(graph)
    factored.rfactor(factored.split(factored.loops("y")[1], 5)[1])
    for schedule in [factored.schedule(), *costmodel.sample_schedules(graph, "llvm", 3, 0)]:
        np.testing.assert_allclose(build(schedule)(X), truth, 1e-4, 1e-5)
        np.testing.assert_allclose(evaluate(schedule.replayed_graph(), X)[0], truth, 1e-4, 1e-5)


def test_bounds_from_data_are_refused_with_the_way_round():
    starts = te.placeholder(21, "int32")
    with pytest.raises(CostModelError, match=r"read from data.*where="):
        summed(lambda i: (starts[i], starts[i + 1]))


def test_the_replayed_graph_has_the_stages_that_steps_add():
    sketch = Sketch(costmodel.workload("matmul", n=6, m=4, k=10))
    work = sketch.cache_write("matmul")
    sketch.cache_read("A", "local", [work])
    sketch.rfactor(sketch.split(sketch.loops(work)[2], 4)[0], 2)
    graph, a, b = sketch.schedule().replayed_graph(), X[:6, :10], X[:10, :4]
    shapes = {op.name: op.shape for op in graph.ops}
    assert shapes == {
        "A": (6, 10), "A.local": (6, 10), "B": (10, 4), "matmul.local.rf": (6, 4, 3), "matmul.local": (6, 4),
        "matmul": (6, 4),
    }  # fmt: skip
    np.testing.assert_allclose(evaluate(graph, a, b)[0], a @ b, 1e-4, 1e-5)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, i: x[i - 1],
        lambda x, i: x[2 * i],
        lambda x, i: te.if_then_else(i > 0, x[i + 1], 0),
        lambda x, i: x[i ^ 8],
    ],
)
def test_a_read_outside_is_refused_but_still_featurises(body):
    x = te.placeholder(8, name="x")
    schedule = Sketch(graph := Graph([x, te.compute(8, lambda i: body(x, i), "y")])).schedule()
    with pytest.raises(CostModelError, match="y reads outside x"):
        build(schedule)
    assert costmodel.featurize([Record.of(schedule)], tasks=graph)["mask"].any()


def test_a_guarded_read_builds():
    x = te.placeholder(8)
    graph = Graph([x, te.compute(8, lambda i: te.if_then_else((i > 0) & (i != 7), x[i - 1] + x[i + 1], 0))])
    assert build(Sketch(graph).schedule())(np.arange(8, dtype="f")).tolist() == [0, 2, 4, 6, 8, 10, 12, 0]


def test_a_gather_through_a_stage_is_checked_on_valid_or_given_indices():
    table, wide = te.placeholder((5, 8), name="table"), te.placeholder(16, "int64", "wide")
    rows = te.compute(16, lambda i: wide[i].astype("int32"), "rows")
    schedule = Sketch(Graph([table, wide, te.compute((16, 8), lambda i, j: table[rows[i], j])])).schedule()
    for inputs in (None, {"wide": np.arange(16) % 5}):
        with CRunner(repeats=1, repeat_seconds=0.001, inputs=inputs) as runner:
            assert [found.error for found in runner([schedule])] == [0]
    with CRunner(inputs={"wide": np.arange(16)}) as runner, pytest.raises(CostModelError, match="outside table"):
        list(runner([schedule]))
    with pytest.raises(CostModelError, match="outside table"):
        build(schedule)(X[:5, :8], np.arange(16))


def chain(stages, step):
    last = x = te.placeholder(32, name="x")
    for n in range(stages):
        last = te.compute(32, lambda i, last=last: step(last[i]), f"s{n}")
    return Graph([x, last])


@pytest.mark.parametrize(
    ("stages", "step"), [(16, lambda x: x * x * 0.1 + 1), (200, lambda x: x + 1), (400, lambda x: x)]
)
def test_a_long_chain_of_stages_builds(stages, step):
    graph, truth = chain(stages, step), X.ravel()[:32]
    for _ in range(stages):
        truth = step(truth)
    sketch = costmodel.sketches(graph, limit=1)[0]
    np.testing.assert_allclose(
        build(sketch.schedule(costmodel.sample_knobs(sketch, 1)[0]))(X.ravel()[:32]), truth, 1e-4
    )


def test_the_source_grows_in_step_with_the_inlined_stages():
    sizes = []
    for stages in (5, 10):
        sketch = Sketch(chain(stages, lambda x: x * x + 1))
        for n in range(stages - 1):
            sketch.compute_inline(f"s{n}")
        sizes.append(len(c_source(sketch.schedule()).source))
    assert sizes[1] < 2 * sizes[0]


def test_an_endless_extent_is_refused():
    x = te.placeholder(2**61 - 1)
    with pytest.raises(CostModelError, match="too long to tile"):
        costmodel.sample_schedules(Graph([x, te.compute(x.shape, lambda i: x[i] + 1)]), "llvm", 4)


def test_a_printed_nest_keeps_its_parentheses():
    x = te.placeholder(32, "int32", "x")
    sketch = Sketch(Graph([x, te.compute(32, lambda i: x[i] * i - (x[i] - i) % (i + 1), "y")]))
    sketch.split(sketch.loops("y")[0], 8)
    text = str(sketch.schedule()).splitlines()[-1].partition(" = ")[2].replace("i.", "i")
    assert eval(text, {"x": range(32), "i0": 2, "i1": 3}) == 19 * 19


@pytest.mark.parametrize(("dtype", "out_dtype"), [("int8", "int16"), ("float16", "float32")])
def test_products_accumulate_in_the_out_dtype(dtype, out_dtype):
    graph = costmodel.workload("dense", n=4, m=4, k=24, dtype=dtype, out_dtype=out_dtype)
    a = (X[:4] * 9).astype(dtype)
    found = build(Sketch(graph).schedule())(a, a)
    assert found.dtype == out_dtype
    np.testing.assert_allclose(found, a.astype(out_dtype) @ a.T.astype(out_dtype), 1e-5)
    assert costmodel.workload("dense", 4, 4, 24).key == '["costmodel.dense", 4, 4, 24, "float32", false, null]'
