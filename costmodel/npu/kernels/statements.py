"""From expressions to statements: the accesses, cube operands and guards in an assignment."""

from collections.abc import Callable, Collection, Iterator, Mapping

from costmodel.graph.ir.affine import affine, constant_of
from costmodel.graph.ir.expr import Binary, Cast, Const, Expr, Load, Select, Var, walk
from costmodel.graph.tensor import Tensor
from costmodel.npu.kernels.kernel import Access, BandLoop, Statement, Subscript

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def statement_of(
    name: str,
    write: Load,
    value: Expr,
    guard: Expr | None,
    loops: Mapping[str, BandLoop],
    operands: tuple[Load, ...] = (),
    tensor_name: Callable[[Tensor], str] = lambda tensor: tensor.name,
) -> Statement:
    """Make the statement `write = value` where `guard` holds.

    Variables that are not among `loops` are symbolic sizes.
    """

    def access(load: Load) -> Access:
        return Access(tensor_name(load.tensor), tuple(_index(arg, loops) for arg in load.args))

    nodes = list(walk(value, *write.args))
    terms = list(_conjuncts(guard)) if guard is not None else []
    return Statement(
        name,
        access(write),
        tuple(access(node) for node in nodes if isinstance(node, Load)),
        loops,
        operands=tuple(map(access, operands)),
        select=any(isinstance(node, Select) for node in nodes),
        bounds=tuple(bound for term in terms if (bound := _bound(term)) and bound[0] in loops),
        lookup=any(map(_is_lookup, terms)),
    )


def factors(term: Expr) -> tuple[Load, ...]:
    """The two loads whose product `term` is, casts aside; empty if it is no such product."""
    term = _uncast(term)
    sides = [_uncast(side) for side in term.args] if isinstance(term, Binary) and term.op == "*" else []
    loads = tuple(side for side in sides if isinstance(side, Load))
    return loads if len(loads) == 2 else ()


def is_matrix_product(write: Load, a: Load, b: Load) -> bool:
    """Each operand has a variable of the result to itself, and they share one that is summed over."""
    out, left, right = ({node.name for node in walk(load) if isinstance(node, Var)} for load in (write, a, b))
    sliding = any(len(form[0]) > 1 for index in (*a.args, *b.args) if (form := affine(index)))
    return not sliding and all((out & left - right, out & right - left, left & right - out))


def _uncast(node: Expr) -> Expr:
    return _uncast(node.args[0]) if isinstance(node, Cast) else node


def _index(index: Expr, loops: Collection[str]) -> Subscript:
    nodes = list(walk(index))
    variables = dict.fromkeys(node.name for node in nodes if isinstance(node, Var) and node.name in loops)
    divisors = [constant_of(node.args[1]) for node in nodes if isinstance(node, Binary) and node.op in ("%", "rem")]
    return Subscript(tuple(variables), constant_of(index), tuple(abs(divisor) for divisor in divisors if divisor))


def _conjuncts(guard: Expr) -> Iterator[Expr]:
    if isinstance(guard, Binary) and guard.op == "and":
        for side in guard.args:
            yield from _conjuncts(side)
    else:
        yield guard


def _bound(term: Expr) -> tuple[str, int | None, int | None] | None:
    if not (isinstance(term, Binary) and term.op in _MIRRORED):
        return None
    for (variable, other), op in ((term.args, term.op), (term.args[::-1], _MIRRORED[term.op])):
        if isinstance(variable, Var) and (value := constant_of(other)) is not None:
            if op in (">", ">="):
                return variable.name, value + (op == ">"), None
            return variable.name, None, value - (op == "<")
    return None


def _is_lookup(term: Expr) -> bool:
    if not (isinstance(term, Binary) and term.op == "=="):
        return False
    sides = [_uncast(side) for side in term.args]
    return any(isinstance(a, Load) and isinstance(b, Var | Const) for a, b in (sides, sides[::-1]))
