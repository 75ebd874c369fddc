"""Lengths as formulas, and what a planner may ask of one without tying its plan to that length.

On plain numbers, each of these is the ordinary function.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar, cast

from kgen.formulas.numbers import Formula, applied, operand_of, plain, trace_of
from kgen.formulas.polynomials import Polynomial
from kgen.formulas.traces import Operation

_Number = TypeVar("_Number", int, float)
_LARGEST_ALIGNMENT = 16
_GCD, _ISQRT = Operation("gcd", math.gcd), Operation("isqrt", math.isqrt)
_LEAST, _GREATEST = Operation("least", min), Operation("greatest", max)


class _Alike:
    """Equal to another Formula of the same value, with a guard that the two stay equal."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    def __hash__(self) -> int:
        return hash((self.formula.trace, self.formula.value))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Alike)
            and other.formula.trace is self.formula.trace
            and bool(other.formula == self.formula)
        )


def alike(number: Any) -> Hashable:
    """A key that does not fix a Formula. Use it only to share work, as two numbers may be equal by chance."""
    return _Alike(number) if type(number) is Formula else number


def gcd(*numbers: int) -> int:
    """A small one is an alignment, which decides something, so it is fixed at once."""
    common = math.gcd(*map(plain, numbers))
    if not (trace := trace_of(*numbers)):
        return common
    if all(operand_of(number, trace) == operand_of(numbers[0], trace) for number in numbers):
        return abs(numbers[0])
    known = math.gcd(*(number for number in numbers if not trace_of(number)))
    if common > _LARGEST_ALIGNMENT or not common:
        found: int = applied(_GCD, *numbers)
        return found
    if known & (known - 1) or not known:
        return int(applied(_GCD, *numbers))
    # Beside a power of two, residues say it all, and are shared with the other tests of these numbers.
    odd = next(number for number in (known, *numbers) if plain(number) % (2 * common))
    _ = all(number % common == 0 for number in numbers) and odd % (2 * common) != 0
    return common


def isqrt(number: int) -> int:
    root: int = applied(_ISQRT, number)
    return root


def least(*numbers: int) -> int:
    """`min`, with no guard on which it is."""
    found: int = _extreme(_LEAST, numbers)
    return found


def greatest(*numbers: int) -> int:
    found: int = _extreme(_GREATEST, numbers)
    return found


def _extreme(operation: Operation, numbers: Sequence[Any]) -> Any:
    """A number that the guards show cannot win is left out."""
    if not (trace := trace_of(*numbers)):
        return operation.function(numbers)

    def beats(a: Any, b: Any) -> bool:
        gap = a - b if operation is _GREATEST else b - a
        return trace.is_never_negative(cast(Polynomial, operand_of(gap, trace)))

    rivals: list[Any] = []
    for number in numbers:
        if not any(beats(rival, number) for rival in rivals):
            rivals = [*(rival for rival in rivals if not beats(number, rival)), number]
    return applied(operation, *rivals) if len(rivals) > 1 else rivals[0]


# The rest tell what decides a plan's speed from what makes it right. A loose trace guards only the second.


def is_loose(*numbers: Any) -> bool:
    trace = trace_of(*numbers)
    return bool(trace and trace.loose)


def estimate(number: _Number) -> _Number:
    """A number that only chooses among ways that are each right for any value of it."""
    found: _Number = plain(number) if is_loose(number) else number
    return found


def surely_equal(a: int, b: int) -> bool:
    """For a test that allows a short cut. What follows from False must be right if they are equal too."""
    return False if is_loose(a, b) and plain(a) != plain(b) else a == b


def surely_at_most(a: int, b: int) -> bool:
    """Likewise."""
    return False if is_loose(a, b) and plain(a) > plain(b) else a <= b


def alignment(*numbers: int) -> int:
    """Their greatest common divisor, where any other common divisor would be right too."""
    if not is_loose(*numbers):
        return gcd(*numbers)
    common = math.gcd(*map(plain, numbers))
    return common if common and all(number % common == 0 for number in numbers) else gcd(*numbers)
