"""Every operator, on every pair of types, gives what NumPy itself gives or is refused by name."""

import itertools
import operator
import warnings
from unittest import mock

import numpy as np
import pytest

import costmodel
from costmodel import CostModelError, Graph, Hardware, Sketch, build, te
from costmodel.codegen import source
from costmodel.graph.evaluate import evaluate

INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]
NAMES = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"
BINARY = {name: (getattr(operator, name),) * 2 for name in NAMES.split()}
BINARY |= {"min": (te.min, np.minimum), "max": (te.max, np.maximum)}
UNARY = {name: (getattr(operator, name),) * 2 for name in ("neg", "invert", "abs")}
VECTORS = {"add", "sub", "mul", "truediv", "and_", "or_", "xor", "rshift", "min", "max", "neg", "abs"}
SIZE = 256


def values(dtype, seed):
    """Sixteen awkward values, ordered so that two seeds meet in every pair."""
    rng = np.random.default_rng(seed)
    if dtype in FLOATS:
        some = [0, 1, -1, 0.1, 0.5, 2.5, -7, 3, 49, np.nan, np.inf, -np.inf, *rng.normal(0, 9, 4)]
    elif dtype == "bool":
        some = [False, True] * 8
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        small = [0, 1, 2, 3, 7, 8, 31, 64, *((-1, -3) if least else (5, 33))]
        some = [*small, least, most, most - 1, *rng.integers(least, most, 3, dtype).tolist()]
    return (np.repeat, np.tile)[seed](np.array(some, dtype), 16)


def results(tensors, outputs, arrays):
    """By name: from the evaluator, from scalar C and, where C has a vector form, from that."""
    vectors = {name: output for name, output in outputs.items() if VECTORS & set(name.split())}
    for chosen, vector_bytes in (outputs, 0), (outputs, 1), (vectors, 16):
        graph = Graph([*tensors, *chosen.values()]) if len(chosen) > 1 else Graph([*tensors, *outputs.values()])
        inputs = [arrays[tensors.index(tensor)] for tensor in graph.inputs]
        with mock.patch.object(source, "host_hardware", lambda size=vector_bytes: Hardware(name="", vector_bytes=size)):
            found = build(Sketch(graph).schedule())(*inputs) if vector_bytes else evaluate(graph, *inputs)
        yield from zip(chosen if len(chosen) > 1 else outputs, found)


def check(cases, tensors, arrays):
    """A case is a name, our function of the elements, and NumPy's of the arrays. Returns those that we refuse."""
    outputs, truths, refused = {}, {}, []
    for name, ours, theirs in cases:
        try:
            with warnings.catch_warnings(action="ignore"):
                truths[name] = theirs(*arrays)
        except (TypeError, OverflowError, ValueError):
            truths[name] = None
        try:
            outputs[name] = te.compute((SIZE,), lambda i, ours=ours: ours(*(tensor[i] for tensor in tensors)))
        except CostModelError:
            refused.append(name)
    for name, found in results(tensors, outputs, arrays):
        if (truth := truths[name]) is None:
            assert "pow" in name, f"NumPy refuses {name}"  # for a negative exponent among the data
        elif truth.dtype.kind == "f":
            tolerance = 4 * max(np.finfo(each.dtype).eps for each in (found, truth))
            np.testing.assert_allclose(found, truth, tolerance, 1e-30, err_msg=name)
        else:
            assert found.tolist() == truth.tolist(), name
    return [name for name in refused if truths[name] is not None]


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_operators_on_one_type(dtype):
    x, y, a, b = te.placeholder(SIZE, dtype), te.placeholder(SIZE, dtype), values(dtype, 0), values(dtype, 1)
    cases = [(name, *pair) for name, pair in BINARY.items()]
    cases += [(name, *(lambda x, _, f=f: f(x) for f in pair)) for name, pair in UNARY.items()]
    if dtype in INTEGERS[1:]:
        cases.append(("small power", lambda x, y: x ** (y & 15), lambda x, y: x ** (y & 15)))
        cases.append(("overflow", lambda x, _: x + 1 > x, lambda x, _: x + 1 > x))
    assert check(cases, [x, y], [a, b]) == []


@pytest.mark.parametrize("left", ["bool", "uint8", "int32", "uint32", "uint64"])
def test_operators_on_two_integer_types(left):
    for right in ("int8", "int64"):
        tensors, arrays = [te.placeholder(SIZE, left), te.placeholder(SIZE, right)], [values(left, 0), values(right, 1)]
        assert check([(name, *pair) for name, pair in BINARY.items()], tensors, arrays) == []


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_operators_with_a_constant(dtype):
    cases = []
    for (name, pair), c in itertools.product(BINARY.items(), [-1, 3, 256, 2**40]):
        cases.append((f"x {name} {c}", *(lambda x, f=f, c=c: f(x, c) for f in pair)))
        if c == 3:
            cases.append((f"{c} {name} x", *(lambda x, f=f, c=c: f(c, x) for f in pair)))
    assert check(cases, [te.placeholder(SIZE, dtype)], [values(dtype, 0)]) == []


def test_floats_and_integers_compare_by_value():
    x, h = te.placeholder(SIZE, "int32"), te.placeholder(SIZE, "float16")
    cases = [("wide", *[lambda x, _: x > 2147483646.5] * 2), ("half", *[lambda _, h: h < 0.1] * 2)]
    cases += [("quotient", lambda _, h: te.floor(h.astype("float32") / 49), lambda _, h: np.floor(h.astype("f") / 49))]
    cases += [("ties", lambda _, h: te.round(h), lambda _, h: np.round(h))]
    assert check(cases, [x, h], [values("int32", 0), values("float16", 1)]) == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: te.min(x, 255), "255 does not fit int8"),
        (lambda x: x // 256, "256 does not fit int8"),
        (lambda x: te.if_then_else(x > 0, x, 200), "200 does not fit int8"),
        (lambda x: x.astype("float32") & 1, "& does not take float32"),
        (lambda x: x**-1, "no negative power"),
    ],
)
def test_what_numpy_refuses_is_refused_by_name(function, message):
    with pytest.raises(CostModelError, match=message):
        function(te.placeholder(4, "int8")[0])


def test_a_slash_in_an_index_still_rounds_down():
    x = te.placeholder(4)
    graph = Graph([x, te.compute(7, lambda i: x[i / 2])])
    assert build(Sketch(graph).schedule())(np.float32([1, 2, 3, 4])).tolist() == [1, 1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("kind", ["max", "min", "argmax", "argmin"])
def test_nan_and_infinity_reduce_as_in_numpy_under_every_schedule(kind):
    data = np.random.default_rng(0).normal(size=(8, 96)).astype("float32")
    data[0, 0] = data[1, -1] = data[2, 40] = data[2, 70] = np.nan
    data[3], data[4] = -np.inf, np.inf
    graph = costmodel.workload("reduce", shape=data.shape, kind=kind)
    for schedule in [Sketch(graph).schedule(), *costmodel.sample_schedules(graph, "llvm", 5, 0)]:
        np.testing.assert_array_equal(build(schedule)(data), getattr(np, kind)(data, 1))


def test_the_argmax_of_the_lowest_value_is_the_first():
    graph = costmodel.workload("reduce", shape=(2, 5), kind="argmax", dtype="int8")
    assert build(Sketch(graph).schedule())(np.full((2, 5), -128, "int8")).tolist() == [0, 0]
