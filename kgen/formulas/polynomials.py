"""Integer polynomials in numbered variables, and the least and most that one can be."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

# The variables that are multiplied, in order. A polynomial maps each to a coefficient that is not 0.
Monomial = tuple[int, ...]
Polynomial = Mapping[Monomial, int]
# A polynomial with no constant and no common factor, whose first term is positive and of the highest degree.
Primitive = tuple[tuple[Monomial, int], ...]
Bounds = tuple[int, int]

ONE: Monomial = ()


def constant(number: int) -> Polynomial:
    return {ONE: number} if number else {}


def added(a: Polynomial, b: Polynomial, times: int = 1) -> Polynomial:
    total = dict(a)
    for monomial, coefficient in b.items():
        if own := total.get(monomial, 0) + coefficient * times:
            total[monomial] = own
        else:
            total.pop(monomial, None)
    return total


def scaled(a: Polynomial, times: int) -> Polynomial:
    return {monomial: coefficient * times for monomial, coefficient in a.items()} if times else {}


def multiplied(a: Polynomial, b: Polynomial) -> Polynomial:
    rows = ({tuple(sorted(own + other)): x * y for other, y in b.items()} for own, x in a.items())
    return reduce(added, rows, {})


def divided(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """The exact quotient, if `b` is one term that divides each of a's."""
    if len(b) != 1:
        return None
    ((divisor, factor),), quotient = b.items(), {}
    for monomial, coefficient in a.items():
        rest = list(monomial)
        if coefficient % factor or any(rest.count(x) < divisor.count(x) for x in divisor):
            return None
        for variable in divisor:
            rest.remove(variable)
        quotient[tuple(rest)] = coefficient // factor
    return quotient


def factored(a: Polynomial) -> tuple[int, Primitive, int]:
    """As `factor * primitive + offset`."""
    terms = sorted((item for item in a.items() if item[0]), key=lambda item: (-len(item[0]), item[0]))
    factor = math.gcd(*(coefficient for _, coefficient in terms)) * (-1 if terms and terms[0][1] < 0 else 1)
    return factor, tuple((monomial, own // factor) for monomial, own in terms), a.get(ONE, 0)


def variables(a: Polynomial) -> set[int]:
    return {variable for monomial in a for variable in monomial}


def substituted(a: Polynomial, new: Mapping[int, Polynomial]) -> Polynomial:
    if variables(a).isdisjoint(new):
        return a
    terms = (
        reduce(multiplied, (new.get(x, {(x,): 1}) for x in monomial), constant(coefficient))
        for monomial, coefficient in a.items()
    )
    return reduce(added, terms, {})


def span(a: Polynomial, bounds: Sequence[Bounds] | Mapping[int, Bounds]) -> Bounds:
    """Measured from each variable's least value, so that `h * w - w` is seen not to be negative."""
    shifted = substituted(a, {x: added({(x,): 1}, constant(bounds[x][0])) for x in variables(a)})
    reaches = [
        coefficient * math.prod(bounds[x][1] - bounds[x][0] for x in monomial)
        for monomial, coefficient in shifted.items()
        if monomial
    ]
    start = shifted.get(ONE, 0)
    return start + sum(n for n in reaches if n < 0), start + sum(n for n in reaches if n > 0)
