"""Integer expressions as linear forms."""

from costmodel.graph.ir.dtypes import is_float
from costmodel.graph.ir.expr import Binary, Cast, Const, Expr, Select, Var


def affine(node: Expr) -> tuple[dict[Var, int], int] | None:
    """The non-zero coefficient of each variable and the constant, or None if `node` is not linear."""
    if is_float(node.dtype):
        return None
    if isinstance(node, Const):
        return {}, node.value
    if isinstance(node, Var):
        return {node: 1}, 0
    if isinstance(node, Cast) and node.dtype in ("int32", "int64"):
        return affine(node.args[0])
    if isinstance(node, Select) and isinstance(node.args[0], Const):
        return affine(node.args[1] if node.args[0] else node.args[2])
    if not (isinstance(node, Binary) and node.op in ("+", "-", "*")):
        return None
    left, right = map(affine, node.args)
    if left is None or right is None:
        return None
    if node.op == "*":
        (terms, constant), (other, scale) = (right, left) if right[0] else (left, right)
        return None if other else ({var: c * scale for var, c in terms.items() if scale}, constant * scale)
    sign = 1 if node.op == "+" else -1
    total = {var: left[0].get(var, 0) + sign * right[0].get(var, 0) for var in left[0] | right[0]}
    return {var: c for var, c in total.items() if c}, left[1] + sign * right[1]


def constant_of(node: Expr) -> int | None:
    """The value of an expression such as `4 + 4` or `(i + 1) * 4 - i * 4`; None if it varies."""
    form = affine(node)
    return form[1] if form is not None and not form[0] else None
