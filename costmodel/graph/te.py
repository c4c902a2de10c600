"""The language that graphs are written in, spelled as TVM's `te` is.

>>> from costmodel import Graph, te
>>> A, B = te.placeholder((4, 8), name="A"), te.placeholder((8, 2), name="B")
>>> k = te.reduce_axis((0, 8), name="k")
>>> C = te.compute((4, 2), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
>>> Graph([A, B, C]).flops
128
"""

import builtins
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from costmodel.errors import CostModelError
from costmodel.graph import expr
from costmodel.graph.affine import constant_of
from costmodel.graph.expr import Axis, Call, Const, Expr, Var, as_expr, binary, bytes_of, is_float
from costmodel.graph.tensor import Operation, Reducer, Tensor
from costmodel.graph.workloads import register_workload

__all__ = [
    "abs", "all", "any", "argmax", "argmin", "cast", "ceil", "comm_reducer", "compute", "const", "cos", "erf",
    "exp", "floor", "floordiv", "floormod", "if_then_else", "indexdiv", "indexmod", "log", "max", "max_value",
    "min", "min_value", "placeholder", "power", "reduce_axis", "register_workload", "round", "rsqrt", "select",
    "sigmoid", "sin", "sqrt", "sum", "tanh",
]  # fmt: skip

_LARGEST_FLOAT = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028234663852886e38}


@dataclass(frozen=True)
class _Reduction:
    """A reduction on its way to `compute`, whose whole body it must be."""

    reducer: Reducer
    sources: tuple[Expr, ...]
    axes: tuple[Axis, ...]
    where: Expr | None

    def _nested(self, *_: Any) -> Any:
        raise CostModelError("A reduction must be the whole body of te.compute. Do the rest in a second te.compute.")

    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _nested


def _integer(value: Any, name: str) -> int:
    found = constant_of(as_expr(value))
    if found is None:
        raise CostModelError(f"The axis {name!r} has the bound {value!r}. Give a constant integer.")
    return found


def _axes(shape: Any, names: Sequence[str]) -> tuple[Axis, ...]:
    return tuple(Axis(name, _integer(extent, name)) for name, extent in zip(names, shape))


def _shape(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, tuple | list) else (shape,)


def placeholder(shape: Any, dtype: str | None = None, name: str = "placeholder") -> Tensor:
    """An input of the graph; float32 by default."""
    shape, dtype = _shape(shape), dtype or "float32"
    bytes_of(dtype)
    return Operation(name, _axes(shape, [f"{name}.i{n}" for n in range(len(shape))]), (dtype,)).outputs[0]


def reduce_axis(dom: tuple[Any, Any], name: str = "rv") -> Axis:
    """An axis to reduce over, from `dom[0]` up to but not including `dom[1]`."""
    start, stop = (_integer(bound, name) for bound in dom)
    return Axis(name, stop - start, start, reduce=True)


def compute(
    shape: Any, fcompute: Callable[..., Any], name: str = "compute", tag: str = "", attrs: dict[str, Any] | None = None
) -> Any:
    """The tensor whose element at `(i, j, ...)` is `fcompute(i, j, ...)`; a tuple of them for several outputs.

    `attrs={"FLOP": n}` overrides the operation count, and `attrs={"layout_free_placeholders": [B]}` lets a
    schedule repack `B`. `tag` is accepted for TVM's sake and has no effect.
    """
    shape = _shape(shape)
    parameters = inspect.signature(fcompute).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    if builtins.any(p.kind is p.VAR_POSITIONAL for p in parameters):
        names += [f"i{n}" for n in range(len(names), len(shape))]
    if len(names) != len(shape):
        raise CostModelError(f"{name} has {len(shape)} dimensions, but its function takes {len(names)} indices.")
    axes = _axes(shape, names)
    result = fcompute(*axes)
    if isinstance(result, _Reduction):
        body, rest = result.sources, (result.axes, result.reducer, result.where)
    else:
        body, rest = tuple(map(as_expr, _shape(result))), ((), None, None)  # type: ignore[assignment]
    op = Operation(name, axes, tuple(value.dtype for value in body), body, *rest, attrs=dict(attrs or {})).check()
    return op.outputs if len(body) > 1 else op.outputs[0]


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Any:
    """A reduction such as `sum`, from its combining function and its identity. Both take tuples for several outputs."""

    def reduce(source: Any, axis: Axis | Sequence[Axis], where: Any = None) -> Any:
        several = isinstance(source, tuple | list)
        sources, axes = tuple(map(as_expr, _shape(source))), _shape(axis)
        if not axes or not builtins.all(isinstance(one, Axis) and one.reduce for one in axes):
            raise CostModelError(f"te.{name} reduces over {list(axes)}. Make each axis with te.reduce_axis.")
        lhs, rhs = (tuple(Var(f"{side}{n}", s.dtype) for n, s in enumerate(sources)) for side in "xy")
        result = fcombine(lhs, rhs) if several else fcombine(lhs[0], rhs[0])
        identity = fidentity(*(s.dtype for s in sources))
        typed = [tuple(cast(s.dtype, v) for s, v in zip(sources, _shape(values))) for values in (result, identity)]
        return _Reduction(Reducer(lhs, rhs, *typed), sources, axes, None if where is None else as_expr(where))

    return reduce


def const(value: float, dtype: str | None = None) -> Expr:
    return cast(dtype, as_expr(value, dtype)) if dtype else as_expr(value)


def cast(dtype: str, value: Any) -> Expr:
    return expr.cast(dtype, value)


def max_value(dtype: str) -> Expr:
    """The largest finite value of a type."""
    if is_float(dtype):
        return Const(_LARGEST_FLOAT.get(dtype, 1.7976931348623157e308), dtype)
    return Const(2 ** (8 * bytes_of(dtype) - dtype.startswith("int")) - 1, dtype)


def min_value(dtype: str) -> Expr:
    """The most negative finite value of a type."""
    if is_float(dtype):
        return -max_value(dtype)
    return Const(-(2 ** (8 * bytes_of(dtype) - 1)) * dtype.startswith("int"), dtype)


sum = comm_reducer(lambda x, y: x + y, lambda dtype: 0, "sum")


def _extreme(op: str, identity: Callable[[str], Expr]) -> Callable[..., Any]:
    reduce = comm_reducer(functools.partial(binary, op), identity, op)

    def extreme(first: Any, *others: Any, axis: Any = None, where: Any = None) -> Any:
        """With `axis`, a reduction; otherwise the extreme of the arguments."""
        if axis is None and len(others) == 1 and builtins.all(getattr(o, "reduce", False) for o in _shape(others[0])):
            axis = others[0]
        if axis is not None:
            return reduce(first, axis, where)
        return functools.reduce(functools.partial(binary, op), others, first)

    return extreme


max, min = _extreme("max", min_value), _extreme("min", max_value)


def _position(op: str, identity: Callable[[str], Expr]) -> Callable[..., Any]:
    def combine(x: tuple[Expr, Expr], y: tuple[Expr, Expr]) -> tuple[Expr, Expr]:
        better = binary(op, x[1], y[1])
        return select(better | ((x[1] == y[1]) & (x[0] < y[0])), x[0], y[0]), select(better, x[1], y[1])

    reduce = comm_reducer(combine, lambda _, dtype: (-1, identity(dtype)), "argmax")

    def position(value: Any, axis: Axis) -> Any:
        """Two outputs: the first position of the extreme value along `axis`, and that value."""
        return reduce((axis, value), axis)

    return position


def if_then_else(condition: Any, a: Any, b: Any) -> Expr:
    """`a` where the condition holds, else `b`. Only the chosen one is evaluated, so it can guard a read."""
    return expr.select(condition, a, b, lazy=True)


def select(condition: Any, a: Any, b: Any) -> Expr:
    """As `if_then_else`, but both values may be evaluated."""
    return expr.select(condition, a, b, lazy=False)


argmax, argmin = _position(">", min_value), _position("<", max_value)


def all(*conditions: Any) -> Expr:
    return functools.reduce(functools.partial(binary, "and"), conditions, as_expr(True))


def any(*conditions: Any) -> Expr:
    return functools.reduce(functools.partial(binary, "or"), conditions, as_expr(False))


def _function(name: str) -> Callable[[Any], Expr]:
    def function(value: Any) -> Expr:
        value = as_expr(value)
        if not is_float(value.dtype):
            if name in ("floor", "ceil", "round"):
                return value
            if name == "fabs":
                return select(value >= 0, value, -value)
            value = cast("float32", value)
        return Call(name, value.dtype, value)

    return function


exp, log, sqrt, rsqrt, tanh, erf, sigmoid, sin, cos, abs, floor, ceil, round = map(
    _function, ["exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "sin", "cos", "fabs", "floor", "ceil", "round"]
)


def power(base: Any, exponent: Any) -> Expr:
    a, b = expr.unify(base, exponent)
    return Call("pow", a.dtype, a, b)


floordiv = indexdiv = functools.partial(binary, "//")
floormod = indexmod = functools.partial(binary, "%")
