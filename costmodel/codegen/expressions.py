"""Expressions as C, for one element or for a vector of them."""

import operator
from collections import Counter

from costmodel.codegen.linear import Linear, Variable
from costmodel.codegen.prelude import Prelude, computed, literal, mask_of, wrapping
from costmodel.codegen.work import Element, Negative, Position, Register, elements, specialised, varies
from costmodel.graph.evaluate import check_function
from costmodel.graph.ir.dtypes import HALVES, bytes_of, is_float, is_signed
from costmodel.graph.ir.expr import COMPARISONS, LOGICAL, Binary, Call, Cast, Const, Expr, Not, Select, walk

_SYMBOLS = {"and": "&&", "or": "||", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_HELPERS = {"min": "min", "max": "max", "//": "floordiv", "%": "floormod", "rem": "truncmod"}
_ON_INTEGERS = {"/": "truncdiv", "shift_left": "shift_left", "shift_right": "shift_right", "pow": "pow"}
_WORTH_A_NAME = 6
"""Nodes in a subexpression."""
_ALONE = Variable("lane", 1)


def below_zero(form: Linear) -> str:
    variable = form - form.constant
    if all(c < 0 for c in form.terms.values()):
        return f"{variable * -1} > {form.constant}"
    return f"{variable} < {-form.constant}"


def conjuncts(node: Expr) -> list[Expr]:
    both = isinstance(node, Binary) and node.op == "and"
    return [part for arg in node.args for part in conjuncts(arg)] if both else [node]


def unconditional(root: Expr) -> list[Expr]:
    """The nodes that no condition guards, the root first."""
    reached = {id(root): root}
    for node in reversed(list(walk(root))):
        guards = isinstance(node, Select) or (isinstance(node, Binary) and node.op in LOGICAL)
        reached |= {id(arg): arg for arg in node.args[: 1 if guards else None] if id(node) in reached}
    return list(reached.values())


def at_lane(node: Expr, lane: Variable, number: int) -> Expr:
    return specialised(node, {lane: Linear({}, number)})


class Printer:
    """A vector holds an expression's values over a `lane` variable. What has no vector form is built lane by lane."""

    def __init__(self) -> None:
        self.prelude = Prelude()

    def value(self, node: Expr, lane: Variable) -> str:
        if lane.extent == 1:
            return self.scalar(node)
        if not varies(node, lane):
            return self.prelude.call("splat", node.dtype, lane.extent, self.scalar(node))
        return self._vector(node, lane) or self._by_lane(node, lane)

    def store(self, target: Expr, value: Expr, lane: Variable) -> list[str]:
        if lane.extent == 1:
            return [self._store_one(target, value)]
        kind = self.prelude.type(value.dtype, lane.extent)
        if isinstance(target, Register):
            return [f"{target.name} = {self._whole(value, lane)};"]
        if isinstance(target, Element) and target.stride(lane) == 1 and target.dtype not in HALVES:
            return [f"*({kind} *)&{self._place(at_lane(target, lane, 0))} = {self._whole(value, lane)};"]
        held = Register("lanes", value.dtype, Position(lane.value))
        stores = [self._store_one(at_lane(target, lane, n), at_lane(held, lane, n)) for n in range(lane.extent)]
        return ["{", f"  {kind} lanes = {self._whole(value, lane)};", *("  " + line for line in stores), "}"]

    def scalar(self, node: Expr) -> str:
        match node:
            case Const():
                return literal(node.value, node.dtype)
            case Negative():
                return f"({below_zero(node.form)})"
            case Position():
                return f"({self.prelude.type(node.dtype)}){node.form.operand}"
            case Register():
                return self._place(node)
            case Element():
                return self._widened(self._place(node), node.dtype)
        args = [self.scalar(arg) for arg in node.args]
        match node:
            case Binary():
                return self._binary(node.op, node.dtype, *args)
            case Call():
                return self._call(node.name, node.dtype, args)
            case Select():
                return f"({args[0]} ? {args[1]} : {args[2]})"
            case Not():
                return f"!{args[0]}"
        if node.dtype in HALVES:
            return self._widened(self._narrowed(args[0], node.dtype), node.dtype)
        return f"({args[0]} != 0)" if node.dtype == "bool" else f"({self.prelude.type(node.dtype)}){args[0]}"

    def _whole(self, root: Expr, lane: Variable) -> str:
        """Print an expression, with a variable for each large subexpression that is always computed and used more than
        once.
        """
        uses, lines = Counter(id(arg) for node in walk(root) for arg in node.args), list[str]()
        certain, held = {id(node) for node in unconditional(root)}, dict[int, Expr]()
        for node in walk(root):
            args = [held[id(arg)] for arg in node.args]
            new = node if all(map(operator.is_, args, node.args)) else node.rebuilt(args)
            if uses[id(node)] > 1 and node.size >= _WORTH_A_NAME and id(node) in certain and node.dtype != "bool":
                own = lane if varies(new, lane) else _ALONE
                name, kind = f"t{len(lines)}", self.prelude.type(node.dtype, own.extent)
                lines.append(f"const {kind} {name} = {self.value(new, own)};")
                new = Register(name, node.dtype, *[Position(own.value)] * (own.extent > 1))
            held[id(node)] = new
        text = self.value(held[id(root)], lane)
        return f"({{ {' '.join(lines)} {text}; }})" if lines else text

    def _place(self, node: Expr) -> str:
        name = node.buffer.name if isinstance(node, Element) else node.name  # type: ignore[attr-defined]
        return name + "".join(f"[{at.form if isinstance(at, Position) else self.scalar(at)}]" for at in node.args)

    def _store_one(self, target: Expr, value: Expr) -> str:
        text = self._whole(value, _ALONE)
        return f"{self._place(target)} = {self._narrowed(text, target.dtype) if isinstance(target, Element) else text};"

    def _widened(self, text: str, dtype: str) -> str:
        return (
            self.prelude.call("widen", dtype, 1, text) if dtype == "bfloat16" else "(float)" * (dtype in HALVES) + text
        )

    def _narrowed(self, text: str, dtype: str) -> str:
        if dtype == "bfloat16":
            return self.prelude.call("narrow", dtype, 1, text)
        return "(_Float16)" * (dtype in HALVES) + text

    def _binary(self, op: str, dtype: str, a: str, b: str) -> str:
        if helper := _HELPERS.get(op) or (not is_float(dtype) and _ON_INTEGERS.get(op)):
            return self.prelude.call(helper, dtype, 1, a, b)
        if op in ("+", "-", "*") and dtype in ("int32", "int64", "uint16"):  # an overflow of these is undefined
            unsigned = self.prelude.type(wrapping("int32" if dtype == "uint16" else dtype))
            return f"({self.prelude.type(dtype)})(({unsigned}){a} {op} ({unsigned}){b})"
        text = f"({a} {_SYMBOLS.get(op, op)} {b})"
        if dtype == "bool":
            return text if op in COMPARISONS + LOGICAL else f"({text} != 0)"
        return f"({self.prelude.type(dtype)}){text}" if bytes_of(computed(dtype)) < 4 else text  # C widens to int

    def _call(self, name: str, dtype: str, args: list[str]) -> str:
        check_function(name)
        match name:
            case "rsqrt":
                return f"(1 / {_builtin('sqrt', dtype, *args)})"
            case "sigmoid":
                return f"(1 / (1 + {_builtin('exp', dtype, '-' + args[0])}))"
            case "round" | "round_away":
                return _builtin("nearbyint" if name == "round" else "round", dtype, *args)
            case "isnan":
                return f"({args[0]} != {args[0]})"
            case "bitwise_not":
                return f"!{args[0]}" if dtype == "bool" else f"({self.prelude.type(dtype)})~{args[0]}"
        exact = name in _SYMBOLS or (name in _ON_INTEGERS and not is_float(dtype))
        return self._binary(name, dtype, *args) if exact else _builtin(name, dtype, *args)

    def _by_lane(self, node: Expr, lane: Variable) -> str:
        lanes = ", ".join(self.scalar(at_lane(node, lane, n)) for n in range(lane.extent))
        return f"({self.prelude.type(node.dtype, lane.extent)}){{{lanes}}}"

    def _vector(self, node: Expr, lane: Variable) -> str | None:
        if node.dtype == "bool":
            return None
        kind = self.prelude.type(node.dtype, lane.extent)
        match node:
            case Register():
                return node.name
            case Element() if node.stride(lane) == 1 and node.dtype not in HALVES:
                return f"*(const {kind} *)&{self._place(at_lane(node, lane, 0))}"
            case Binary() if node.op in ("+", "-", "*") or (node.op == "/" and is_float(node.dtype)):
                a, b = (self.value(arg, lane) for arg in node.args)
                if not is_signed(node.dtype):
                    return f"({a} {node.op} {b})"
                unsigned = self.prelude.type(wrapping(node.dtype), lane.extent)
                return f"({kind})(({unsigned}){a} {node.op} ({unsigned}){b})"
            case Call() if node.name in _SYMBOLS:
                return f"({self.value(node.args[0], lane)} {_SYMBOLS[node.name]} {self.value(node.args[1], lane)})"
            case Call(name="shift_right", args=(value, Const(value=by))) if 0 <= by < 8 * bytes_of(node.dtype):
                return f"({self.value(value, lane)} >> {by})"
            case Binary() if node.op in ("min", "max"):
                return self.prelude.call(node.op, node.dtype, lane.extent, *(self.value(a, lane) for a in node.args))
            case Cast() if node.dtype not in HALVES and node.args[0].dtype != "bool":
                return f"__builtin_convertvector({self.value(node.args[0], lane)}, {kind})"
            case Call(name="exp") if computed(node.dtype) == "float32":
                return self.prelude.call("exp", node.dtype, lane.extent, self.value(node.args[0], lane))
            case Call(name="sigmoid"):
                return self.value(1 / (1 + Call("exp", node.dtype, -node.args[0])), lane)
            case Select():
                return self._select(node, lane)
        return None

    def _select(self, node: Select, lane: Variable) -> str | None:
        condition, a, b = node.args
        if not varies(condition, lane):
            return f"({self.scalar(condition)} ? {self.value(a, lane)} : {self.value(b, lane)})"
        tests = conjuncts(condition)
        if all(not varies(t, lane) or (isinstance(t, Negative) and t.form.stride(lane)) for t in tests):
            ends = [at_lane(test, lane, n) for test in tests for n in (0, lane.extent - 1)]  # so in every lane
            if any(isinstance(end, Const) and not end.value for end in ends):
                return None
            everywhere = " && ".join(dict.fromkeys(self.scalar(end) for end in ends if not isinstance(end, Const)))
            return f"({everywhere or 1} ? {self.value(a, lane)} : {self._by_lane(node, lane)})"
        read = {self._place(element) for element in elements(tests[0])}
        if node.lazy and not all(self._place(element) in read for element in elements(a, b, *tests[1:])):
            return None
        mask = self._mask(condition, mask_of(node.dtype), lane)
        return self.prelude.call("blend", node.dtype, lane.extent, mask, self.value(a, lane), self.value(b, lane))

    def _mask(self, node: Expr, dtype: str, lane: Variable) -> str:
        if isinstance(node, Binary) and node.op in LOGICAL:
            a, b = (self._mask(arg, dtype, lane) for arg in node.args)
            return f"({a} {'&' if node.op == 'and' else '|'} {b})"
        if isinstance(node, Binary) and node.op in COMPARISONS and mask_of(node.args[0].dtype) == dtype:
            a, b = (self.value(arg, lane) for arg in node.args)
            return f"({self.prelude.type(dtype, lane.extent)})({a} {node.op} {b})"
        return "-" + self._by_lane(Cast(dtype, node), lane)


def _builtin(name: str, dtype: str, *args: str) -> str:
    return f"__builtin_{name}{'f' * (computed(dtype) == 'float32')}({', '.join(args)})"
