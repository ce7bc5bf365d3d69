"""Index arithmetic, kept in a normal form so that two ways of reaching an element compare equal.

An index is a `sum` of atoms with constant coefficients. The atoms are a loop `var`; a `digit`, which is
`x // div % mod` for constants and an `x` that is never negative; a `size` given at run time; `times`, `over`,
`modulo` and `least` of run-time sizes; and a `lookup` of a value. Views of views cancel here, at no cost in a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from dispatch.ir.expr import Expr, make, walk

Index = Expr | int
Terms = dict[Expr, int]


def var(name: str, extent: Index) -> Expr:
    count = as_index(extent)
    return make("var", (count,), name, high=max(count.high - 1, 0))


def extent(variable: Expr) -> int:
    return variable.args[0].high


def size(number: int, value: int) -> Expr:
    """The kernel's run-time size with this number. Its value steers choices, but never appears in the source."""
    return make("size", (), (number, value), low=value, high=value)


def lookup(value: Expr, bound: int) -> Expr:
    """An integer value as an index. It may be used only where it is known to be below `bound`."""
    return make("lookup", (value,), bound, high=bound - 1)


def as_index(x: Index) -> Expr:
    return x if isinstance(x, Expr) else make("sum", (), ((), x), low=x, high=x)


def constant(x: Index) -> int | None:
    return x if isinstance(x, int) else x.data[1] if x.op == "sum" and not x.args else None


def terms(x: Index) -> tuple[Terms, int]:
    """Each atom's coefficient, and the constant."""
    if isinstance(x, int):
        return {}, x
    if x.op == "sum":
        return dict(zip(x.args, x.data[0])), x.data[1]
    return ({}, 0) if x.op == "var" and constant(x.args[0]) == 1 else ({x: 1}, 0)


def linear(scaled: Iterable[tuple[Index, int]], offset: int = 0) -> Expr:
    """The sum of indices times constants."""
    found: Terms = {}
    for x, factor in scaled:
        atoms, shift = terms(x)
        offset += shift * factor
        for atom, coefficient in atoms.items():
            found[atom] = found.get(atom, 0) + coefficient * factor
    pairs = sorted([pair for pair in found.items() if pair[1]], key=lambda pair: (-abs(pair[1]), pair[0].rank))
    if len(pairs) > 1 and (joined := _join_digits(pairs)) is not None:
        return linear(joined, offset)
    if len(pairs) == 1 and pairs[0][1] == 1 and not offset:
        return pairs[0][0]
    low = high = offset
    for atom, c in pairs:
        low, high = low + c * (atom.low if c > 0 else atom.high), high + c * (atom.high if c > 0 else atom.low)
    return make("sum", tuple([atom for atom, _ in pairs]), (tuple([c for _, c in pairs]), offset), None, low, high)


def _join_digits(pairs: list[tuple[Expr, int]]) -> list[tuple[Index, int]] | None:
    """Put two neighbouring digits of one number back together."""
    digits = [pair for pair in pairs if pair[0].op == "digit"]
    for lower, coefficient in digits:
        div, mod = lower.data
        for upper, scale in digits:
            if mod and upper.args == lower.args and upper.data[0] == div * mod and scale == coefficient * mod:
                whole = floordiv(lower.args[0], div)
                joined = modulo(whole, mod * upper.data[1]) if upper.data[1] else whole
                return [(joined, coefficient), *(pair for pair in pairs if pair[0] not in (lower, upper))]
    return None


def normal(x: Index) -> Expr:
    """An integer or a bare variable in normal form. A variable of extent 1 becomes 0, and needs no loop."""
    return x if isinstance(x, Expr) and x.op != "var" else linear([(x, 1)])


def add(*parts: Index) -> Expr:
    return linear([(part, 1) for part in parts])


def sub(a: Index, b: Index) -> Expr:
    return linear([(a, 1), (b, -1)])


def mul(a: Index, b: Index) -> Expr:
    if (factor := constant(b)) is not None:
        return linear([(a, factor)])
    if constant(a) is not None:
        return mul(b, a)
    x, y = as_index(a), as_index(b)
    corners = [p * q for p in (x.low, x.high) for q in (y.low, y.high)]
    return make("times", (x, y), low=min(corners), high=max(corners))


def least(a: Index, b: Index) -> Expr:
    x, y = as_index(a), as_index(b)
    return make("least", (x, y), low=min(x.low, y.low), high=min(x.high, y.high))


def greatest(a: Index, b: Index) -> Expr:
    return sub(add(a, b), least(a, b))


def floordiv(a: Index, b: Index) -> Expr:
    x, d = normal(a), constant(b)
    if d is None:
        y = as_index(b)
        return make("over", (x, y), low=min(x.low, 0), high=x.high // max(y.low, 1))
    if d == 1:
        return x
    whole, rest = _divide(x, d)
    if rest.high < d:
        return whole
    if factored := _factor(rest, d):
        factor, upper, _ = factored
        return add(whole, floordiv(upper, d // factor))
    if rest.op == "digit" and (rest.data[1] or d) % d == 0:
        div, mod = rest.data
        return add(whole, _digit(rest.args[0], div * d, mod and mod // d))
    return add(whole, _digit(rest, d, None))


def modulo(a: Index, b: Index) -> Expr:
    x, m = normal(a), constant(b)
    if m is None:
        y = as_index(b)
        return make("modulo", (x, y), low=min(x.low, 0), high=max(y.high - 1, 0))
    _, rest = _divide(x, m)
    if rest.high < m:
        return rest
    if factored := _factor(rest, m):
        factor, upper, lower = factored
        return linear([(modulo(upper, m // factor), factor), (lower, 1)])
    if rest.op == "digit" and (rest.data[1] or m) % m == 0:
        return _digit(rest.args[0], rest.data[0], m)
    return _digit(rest, 1, m)


def _divide(x: Expr, d: int) -> tuple[Expr, Expr]:
    """Write `x` as `d * whole + rest`, where `rest` is never negative."""
    atoms, offset = terms(x)
    rest = linear([(atom, c) for atom, c in atoms.items() if c % d], offset)
    carry = rest.low // d
    return linear([(atom, c // d) for atom, c in atoms.items() if not c % d], carry), add(rest, -carry * d)


def _factor(x: Expr, d: int) -> tuple[int, Expr, Expr] | None:
    """Write `x` as `factor * upper + lower`, where `factor` divides `d` and `lower` stays below it."""
    factor = d
    for coefficient in terms(x)[0].values():
        if (factor := math.gcd(factor, coefficient)) == 1:
            break
        upper, lower = _divide(x, factor)
        if lower.high < factor < d:
            return factor, upper, lower
    return None


def _digit(x: Expr, div: int, mod: int | None) -> Expr:
    if mod == 1:
        return as_index(0)
    top = x.high // div
    if mod is None or top < mod:
        return make("digit", (x,), (div, None), high=top)
    return make("digit", (x,), (div, mod), high=mod - 1)


def unravel(flat: Index, sizes: Sequence[Index]) -> list[Expr]:
    """The coordinates of a row-major position."""
    coordinates, rest = [], normal(flat)
    for n in reversed(sizes[1:]):
        coordinates.append(modulo(rest, n))
        rest = floordiv(rest, n)
    return [rest, *reversed(coordinates)][: len(sizes)]


def ravel(variables: Sequence[Expr]) -> Expr:
    """The row-major position of loop variables."""
    flat = as_index(0)
    for variable in variables:
        flat = add(mul(flat, variable.args[0]), variable)
    return flat


def solve(address: Expr, variables: Sequence[Expr], target: Expr) -> dict[Expr, Expr] | None:
    """The values of `variables` that make `address` equal `target`.

    None unless `address` merely reorders their digits, and so visits each of its places once.
    """
    atoms, offset = terms(address)
    digits: dict[Expr, list[tuple[int, int, Expr]]] = {variable: [] for variable in variables}
    place = 1
    for atom, coefficient in reversed(atoms.items()):
        variable, div = (atom.args[0], atom.data[0]) if atom.op == "digit" else (atom, 1)
        if coefficient != place or variable not in digits:
            return None
        digits[variable].append((div, atom.high + 1, modulo(floordiv(target, place), atom.high + 1)))
        place *= atom.high + 1
    for variable, parts in digits.items():
        covered = 1
        for div, count, _ in sorted(parts, key=lambda part: part[0]):
            covered = covered * count if div == covered else 0
        if covered != extent(variable):
            return None
    if offset:
        return None
    return {variable: linear((value, div) for div, _, value in parts) for variable, parts in digits.items()}


def boundaries(roots: Iterable[Expr], variable: Expr) -> set[int]:
    """The place values at which the expressions' divisions and remainders split `variable` into digits."""
    cuts = set()
    for expr in walk(roots):
        if expr.op == "digit" and (scale := abs(terms(expr.args[0])[0].get(variable, 0))):
            div, mod = expr.data
            cuts |= {cut // scale for cut in (div, div * (mod or 1)) if cut % scale == 0}
    return {cut for cut in cuts if 1 < cut < extent(variable)}


def stride(address: Expr, variable: Expr, step: int = 1) -> int:
    """How far `address` moves when `variable` goes from 0 to `step`. A guide to layout, not a guarantee."""
    at = [_evaluate(address, variable, value) for value in (0, step)]
    return abs(at[1] - at[0]) if extent(variable) > 1 else 0


def _evaluate(x: Expr, variable: Expr, value: int) -> int:
    if x.op in ("var", "lookup", "size"):
        return (
            x.low if x.op == "size" else value if x is variable or (x.op == "lookup" and variable.free <= x.free) else 0
        )
    args = [_evaluate(arg, variable, value) for arg in x.args]
    if x.op == "sum":
        return x.data[1] + sum(arg * c for arg, c in zip(args, x.data[0]))
    if x.op == "digit":
        return args[0] // x.data[0] % (x.data[1] or 1 << 62)
    a, b = args
    return a * b if x.op == "times" else min(a, b) if x.op == "least" else divmod(a, max(b, 1))[x.op == "modulo"]
