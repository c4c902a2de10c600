"""How one store walks one buffer: which loops index it, how far, and by what stride. Loops go by their depth."""

from costmodel.lowering.index import Index, Part, Term, widen
from costmodel.lowering.loops import Digit
from costmodel.schedule.arith.scalar import Value, choose, equal, less, lowest, maximum, minimum, nonzero

_FAR = 1 << 40


def uses(index: Index) -> dict[int, Value]:
    """For each loop, the flag that its variable is left in the simplified index."""
    if "uses" not in (memo := index.memo):
        found: dict[int, Value] = {}
        for term, c in index.terms.items():
            inner = {term.loop.depth: term.live} if isinstance(term, Digit) else uses(term.base)
            for loop, flag in inner.items():
                found[loop] = maximum(found.get(loop, 0), flag * nonzero(c))
        memo["uses"] = found
    return memo["uses"]


def spans(indices: list[Index], depth: int) -> list[Value]:
    """Entry `n`: the length of the range that these indices cover while loop `n` and those inside it run.

    It may stop short where the rest would be 1.
    """
    if len(indices) > 1:
        return _spans(indices, depth)
    memo = indices[0].memo
    if depth not in memo:
        memo[depth] = _spans(indices, depth) if indices[0].terms else []
    return memo[depth]


def _spans(indices: list[Index], depth: int) -> list[Value]:
    first = indices[0]
    if len(indices) == 1 and all(type(term) is Digit for term in first.terms):
        size: Value = 1
        row = [size] * depth
        for digit in sorted(first.terms, key=lambda digit: digit.rank, reverse=True):  # type: ignore[union-attr]
            size = widen(size, abs(first.terms[digit]), digit.extent)  # type: ignore[union-attr]
            row[: digit.loop.depth + 1] = [size] * (digit.loop.depth + 1)  # type: ignore[union-attr]
        return row
    row = [1] * depth
    for level in sorted({depth - 1, *(loop.depth for index in indices for loop in index.loops())}, reverse=True):
        low, high = first.bounds(level)
        for index in indices[1:]:
            other = index.bounds(level)
            low, high = minimum(low, other[0]), maximum(high, other[1])
        row[: level + 1] = [high + 1 - low] * (level + 1)
    return row


def present(term: Term, c: Value) -> Value:
    """The flag that a term is left in its index. Unlike `Digit.live` it has no slope."""
    return term.present if c == 1 else nonzero(c) * term.present


def merged(index: Index) -> dict[Term, Value]:
    """For each digit, the flag that TVM merges it into the next of its fused loop: `x // 4 * 4 + x % 4` is `x`."""
    found: dict[Term, Value] = {}
    digits = [(term, c) for term, c in index.terms.items() if isinstance(term, Digit) and term.fused]
    for outer, a in digits:
        for inner, b in digits:
            if inner.loop is outer.loop and inner.rank > outer.rank:
                fits = equal(outer.below, inner.below * inner.extent) * equal(a, b * inner.extent)
                found[outer] = found.get(outer, 0) + fits * present(outer, a) * present(inner, b)
    return found


def coefficients(index: Index) -> dict[int, Value]:
    """What TVM takes for each loop's coefficient.

    It reads the terms from the largest scale down and keeps the last factor that it meets after the variable, unless
    it met an addition first. A variable met again with no factor gets a placeholder value, 2.
    """
    if "coefficients" not in (memo := index.memo):
        memo["coefficients"] = _coefficients(index)
    return memo["coefficients"]


def _coefficients(index: Index) -> dict[int, Value]:
    if len(index.terms) == 1 and type(only := next(iter(index.terms))) is Digit:
        return {only.loop.depth: abs(index.terms[only])}
    last = _last_factor(index)
    if len(index.loops()) == len(index.terms) and all(
        type(t) is Digit and lowest(c) > 0 for t, c in index.terms.items()
    ):
        return {term.loops[0].depth: minimum(last, c) for term, c in index.terms.items()}
    gone, steepest = merged(index), 0
    mentions: dict[int, list[tuple[Value, Value]]] = {}
    subtracted: list[int] = []
    for term, c in index.terms.items():
        kept = present(term, c) * (1 - gone.get(term, 0))
        if lowest(c) < 0:  # these come last, the steepest last of all, and a subtraction is not an addition
            steepest = maximum(steepest, kept * -c)  # type: ignore[assignment]
            subtracted += [loop.depth for loop in term.loops]
        elif isinstance(term, Digit):
            mentions.setdefault(term.loop.depth, []).append((kept, c))
        else:
            summed = less(1, _count(term.base))
            for loop, inner in coefficients(term.base).items():
                seen = choose(summed * less(inner, 2), 1, choose(less(1, c), c, inner))
                mentions.setdefault(loop, []).append((kept * less(0, uses(term.base)[loop]), seen))
    found = dict.fromkeys(subtracted, maximum(steepest, 1))
    for loop, options in mentions.items():
        least = options[0][1]
        if len(options) > 1:
            least, scaled = _FAR, 0
            for kept, c in options:
                least, scaled = minimum(least, choose(kept, c, _FAR)), maximum(scaled, kept * less(1, c))  # type: ignore[assignment]
            least = choose(less(least, _FAR), least + scaled * less(least, 2), 1)
        found[loop] = minimum(last, least)
    for part, c in index.terms.items():  # in `x + (a * 4 + b) % 7`, x comes first and so takes the factor 4
        if isinstance(part, Part) and part.modulo and (others := found.keys() - {loop.depth for loop in part.loops}):
            factor, unscaled = _last_factor(part.base), present(part, c) * less(c, 2)
            takes = (
                unscaled
                * less(factor, _FAR)
                * less(1, _count(part.base))
                * less(_count(index) - nonzero(index.constant), 3)
            )
            for loop in (loop for loop in found if loop in others):
                found[loop] = choose(takes, factor, found[loop])
    return found


def _last_factor(index: Index) -> Value:
    """The least coefficient above 1."""
    last: Value = _FAR
    for term, c in index.terms.items():
        if c != 1:
            last = minimum(last, choose(present(term, c) * less(1, c), c, _FAR))
    return last


def _count(index: Index) -> Value:
    return sum((present(term, c) for term, c in index.terms.items()), nonzero(index.constant))


def strides(accesses: list[list[Index]], shape: list[Value]) -> dict[int, tuple[Value, Value]]:
    """For each loop that may index a buffer: the flag that it does, and its stride in the last such dimension."""
    found: dict[int, tuple[Value, Value]] = {}
    for access in accesses:
        own: dict[int, tuple[Value, Value]] = {}
        step: Value = 1
        for index, extent in zip(reversed(access), reversed(shape)):
            if index.terms:
                scales = coefficients(index)
                for loop, flag in uses(index).items():
                    later, stride = own.get(loop) or (0, 0)
                    own[loop] = maximum(flag, later), choose(later, stride, scales[loop] * step)
            step = step * extent
        for loop, (flag, stride) in own.items():
            if loop in found:
                earlier, other = found[loop]
                flag, stride = (
                    maximum(flag, earlier),
                    choose(earlier, choose(flag, minimum(stride, other), other), stride),
                )
            found[loop] = flag, stride
    return found
