"""How many operations of each kind a store executes, once TVM has simplified it."""

from collections.abc import Iterable
from typing import NamedTuple

from costmodel.graph.ir.dtypes import is_float
from costmodel.graph.ir.expr import COMPARISONS, LOGICAL, Binary, Call, Cast, Const, Expr, Load, Not, Select, Var
from costmodel.lowering.index import DivModTerm, Index, Term
from costmodel.lowering.loops import Digit
from costmodel.lowering.math_costs import math_cost
from costmodel.lowering.nest import LoweredStage
from costmodel.lowering.region import span_of
from costmodel.lowering.tabulation.access import is_present, merged_digits
from costmodel.schedule.arith.scalar import Value, divides, equal, less, maximum, minimum, nonzero
from costmodel.schedule.rewrites import Running

_TYPED_OPERATIONS = ("add", "mul", "div", "cmp", "minmax", "call", "branch", "cast")
_INDEX_OPERATIONS = ("add", "mul", "div")
COUNTS = (
    *(f"{number}_{name}" for number in ("float", "int") for name in _TYPED_OPERATIONS),
    "logic",
    "select",
    "load",
    *(f"target_{name}" for name in _INDEX_OPERATIONS),
    *(f"{guard}_{name}" for guard in ("guard", "reduce_guard") for name in (*_INDEX_OPERATIONS, "cmp")),
    "math_cost",
)
"""The stored value's operations (`branch` is `if_then_else`), then those of the index stored to and of the guards.

`math_cost` weighs each of the `float_call`s by what it costs in the C back end.
"""

_COLUMN = {name: column for column, name in enumerate(COUNTS)}
_OPERATION_OF = {
    **dict.fromkeys(("+", "-"), "add"),
    "*": "mul",
    **dict.fromkeys(("/", "//", "%", "rem"), "div"),
    **dict.fromkeys(("min", "max"), "minmax"),
    **dict.fromkeys(COMPARISONS, "cmp"),
}


class IndexOperations(NamedTuple):
    """The arithmetic in an index. `div` counts divisions and remainders."""

    add: Value
    mul: Value
    div: Value


def index_operations(index: Index) -> IndexOperations:
    """The operations that compute an index in TVM's simplified form."""
    memo = index.memo
    if "operations" not in memo:
        memo["terms"], memo["operations"] = _count_index(index)
    return memo["operations"]


def _is_single_term(index: Index) -> Value:
    """The flag that TVM's simplified form of an index is not a sum."""
    index_operations(index)
    return less(index.memo["terms"], 2)


def _count_index(index: Index) -> tuple[Value, IndexOperations]:
    """The number of terms in the simplified index, and its operations."""
    terms = nonzero(index.constant)
    add: Value = 0
    mul: Value = 0
    div: Value = 0
    merged = merged_digits(index)
    for term, coefficient in index.terms.items():
        present = is_present(term, coefficient)
        term_add, term_mul, term_div = _term_operations(term)
        terms += present
        add += present * term_add
        mul += present * (term_mul + less(1, abs(coefficient)))
        div += present * term_div
        is_merged = merged.get(term, 0)
        if is_merged:
            terms -= is_merged
            mul -= is_merged
            div -= 2 * is_merged
    return terms, IndexOperations(add + maximum(terms - 1, 0), mul, div)


def _term_operations(term: Term) -> IndexOperations:
    if isinstance(term, Digit):
        return IndexOperations(0, 0, less(1, term.below) + less(1, term.above))
    add, mul, div = index_operations(term.base)
    single = _is_single_term(term.base)
    absorbed = sum(
        is_present(inner, coefficient) * less(abs(coefficient), 2) * _absorbs(inner, term)
        for inner, coefficient in term.base.terms.items()
    )
    return IndexOperations(add, mul, div + (1 - single * absorbed))


def _absorbs(inner: Term, outer: DivModTerm) -> Value:
    """The flag that `outer`, applied to `inner` alone, only changes a constant, as in `x // 2 // 3`."""
    if isinstance(inner, DivModTerm):
        if inner.modulo != outer.modulo:
            return 0
        return divides(outer.by, inner.by) if inner.modulo else 1
    wraps = less(1, inner.above)
    even = divides(outer.by, inner.extent)
    if outer.modulo:
        return wraps * even
    return less(1, inner.below) * (1 - wraps * (1 - even))


def _is_quotient(term: Term) -> Value:
    """The flag that TVM writes a term with a division outermost. It writes `x // 2 % 3` as `x % 6 // 2`."""
    if isinstance(term, Digit):
        return less(1, term.below)
    if not term.modulo:
        return 1
    quotients = sum(
        is_present(inner, coefficient) * less(abs(coefficient), 2) * _is_quotient(inner)
        for inner, coefficient in term.base.terms.items()
    )
    return _is_single_term(term.base) * quotients


class Condition(NamedTuple):
    """An index that a guard or a branch tests, wherever the flag `active` is set."""

    active: Value
    tested: Index


class _Proof(NamedTuple):
    """The flag that a condition always holds. A comparison of two indices also has the difference of its sides."""

    always: Value
    difference: Index | None = None


class OperationCounter:
    """Counts the operations of one store.

    `counts` follows `COUNTS`. `conditions` holds the comparisons that the loops' bounds do not settle.
    A `weight` below is the flag that a node survives TVM's simplifier.
    """

    def __init__(self, lowered: LoweredStage, value: Expr) -> None:
        self.counts: list[Value] = [0] * len(COUNTS)
        self.conditions: list[Condition] = []
        self._lowered = lowered
        self._proofs: dict[Expr, _Proof] = {}
        self._guarded_spans = lowered.spans(lowered.values, {}) if lowered.guards else {}

        self._add_indices("target_add", [lowered.values[axis] for axis in lowered.op.axis], 1)
        for guard in lowered.guards:
            first = "reduce_guard_add" if guard.reduce else "guard_add"
            self._add(first, (*index_operations(guard.index), 1), guard.active)
        self._visit(value, 1)

    def _add(self, first: str, amounts: Iterable[Value], weight: Value) -> None:
        """Add to consecutive counts, starting at the one named `first`."""
        for column, amount in enumerate(amounts, _COLUMN[first]):
            if amount:
                self.counts[column] += amount * weight

    def _add_indices(self, first: str, indices: list[Index], weight: Value) -> None:
        totals = [sum(amounts) for amounts in zip(*map(index_operations, indices))]
        self._add(first, totals, weight)

    def _add_one(self, name: str, weight: Value) -> None:
        self.counts[_COLUMN[name]] += weight

    def _add_typed(self, operation: str, dtype: str, weight: Value) -> None:
        self._add_one(f"float_{operation}" if is_float(dtype) else f"int_{operation}", weight)

    def _visit(self, node: Expr, weight: Value) -> None:
        if not weight or isinstance(node, Const):
            return
        if isinstance(node, Load):
            self._visit_load(node, weight)
            return
        if node.dtype == "bool" and not isinstance(node, Var):
            always, difference = self._proof(node)
            weight *= 1 - always
            if isinstance(node, Binary) and difference is not None:
                self._visit_index_comparison(node, difference, weight)
                return
        else:
            index = self._lowered.index(node)
            if index is not None:
                self._add("int_add", index_operations(index), weight)
                return
        self._visit_operation(node, weight)

    def _visit_operands(self, node: Expr, weight: Value) -> None:
        for operand in node.args:
            self._visit(operand, weight)

    def _visit_load(self, node: Load, weight: Value) -> None:
        if isinstance(node, Running):  # it is read at the index that is stored to
            self._add("int_add", self.counts[_COLUMN["target_add"] : _COLUMN["target_div"] + 1], weight)
            self._add_one("load", weight)
            return
        self._add_one("load", weight)
        affine = [index for index in map(self._lowered.index, node.args) if index is not None]
        if len(affine) == len(node.args):
            self._add_indices("int_add", affine, weight)
        else:
            self._visit_operands(node, weight)

    def _visit_operation(self, node: Expr, weight: Value) -> None:
        if isinstance(node, Select):
            self._visit_select(node, weight)
            return
        if isinstance(node, Not) or (isinstance(node, Binary) and node.op in LOGICAL):
            remains = weight
            for operand in node.args:
                remains *= 1 - self._proof(operand).always
            self._add_one("logic", remains)
        elif isinstance(node, Binary):
            self._add_typed(_OPERATION_OF[node.op], node.args[0].dtype, weight)
        elif isinstance(node, Call):
            self._add_typed("call", node.dtype, weight)
            if is_float(node.dtype):
                self._add("math_cost", [math_cost(node)], weight)
        else:
            assert isinstance(node, Cast), node
            self._add_typed("cast", node.dtype, weight)
        self._visit_operands(node, weight)

    def _visit_select(self, node: Select, weight: Value) -> None:
        """Where the condition always holds, only the first value remains."""
        condition, if_true, if_false = node.args
        undecided = weight * (1 - self._proof(condition).always)
        if node.lazy:
            self._add_typed("branch", node.dtype, undecided)
        else:
            self._add_one("select", undecided)
        self._visit(condition, weight)
        self._visit(if_true, weight)
        self._visit(if_false, undecided)

    def _visit_index_comparison(self, node: Binary, difference: Index, weight: Value) -> None:
        """TVM moves constants to one side. In an inequality, a lone term also loses its factor and its division."""
        if not weight:
            return
        variables = Index(difference.terms)
        add, mul, div = index_operations(variables)
        if node.op in ("<", "<="):
            single = _is_single_term(variables)
            merged = merged_digits(variables)
            for term, coefficient in variables.terms.items():
                lone = single * (is_present(term, coefficient) - merged.get(term, 0))
                mul -= lone * less(1, abs(coefficient))
                div -= lone * _is_quotient(term)
        self._add("int_add", (add, mul, div, 1), weight)
        self.conditions.append(Condition(weight, difference))

    def _proof(self, condition: Expr) -> _Proof:
        """What the loops' bounds prove about a condition."""
        if condition not in self._proofs:
            self._proofs[condition] = self._prove(condition)
        return self._proofs[condition]

    def _prove(self, condition: Expr) -> _Proof:
        if not isinstance(condition, Binary):
            return _Proof(0)
        if condition.op in LOGICAL:
            left, right = (self._proof(operand).always for operand in condition.args)
            return _Proof(left * right if condition.op == "and" else maximum(left, right))
        return self._prove_comparison(condition)

    def _prove_comparison(self, condition: Binary) -> _Proof:
        left, right = map(self._lowered.index, condition.args)
        if left is None or right is None or condition.op not in COMPARISONS:
            return _Proof(0)
        flipped = not left.terms  # so that the variables keep positive coefficients
        difference = right - left if flipped else left - right
        low, high = difference.bounds()
        if self._guarded_spans:
            minuend, subtrahend = reversed(condition.args) if flipped else condition.args
            high = self._tightened(high, minuend, subtrahend)

        slack = 1 if condition.op == "<=" else 0
        if condition.op == "==":
            always = equal(low, 0) * equal(high, 0)
        elif condition.op == "!=":
            always = less(0, low) + less(high, 0)
        elif flipped:
            always = less(-slack, low)
        else:
            always = less(high, slack)
        return _Proof(always, difference)

    def _tightened(self, high: Value, minuend: Expr, subtrahend: Expr) -> Value:
        """An upper bound of a difference, lowered to what the stage's guards allow."""
        first = span_of(minuend, self._guarded_spans)
        second = span_of(subtrahend, self._guarded_spans)
        if first is None or second is None:
            return high
        span = first.plus(second.times(-1))
        _, highest_start = span.start.bounds()
        return minimum(high, highest_start + span.size - 1)
