"""Numbers that remember how they were worked out, so that work on one shape can be replayed for another.

Run a function on Formulas in place of a call's lengths. Arithmetic gives new Formulas. A comparison gives a
plain bool, and leaves a guard that it comes out the same way. Anything else that needs the number itself,
such as `range`, `int` or a hash, leaves a guard that it is the same number. So other lengths that pass every
guard would take the same path through the function, and its results are their values of the same formulas.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from kgen.formulas import polynomials
from kgen.formulas.polynomials import ONE, Polynomial
from kgen.formulas.traces import INT64, Atom, Operand, Operation, Trace

_Number = TypeVar("_Number", int, float)
# By a positive constant.
_QUOTIENT, _RESIDUE = Operation("quotient", operator.floordiv), Operation("residue", operator.mod)


def given(trace: Trace, value: _Number) -> _Number:
    """The trace's next input."""
    formula = Formula(trace, trace.atom(Atom(None, (), value)), value)
    if isinstance(value, int):
        _ = INT64[0] <= formula <= INT64[1]
    return cast(_Number, formula)


def plain(number: Any) -> Any:
    """Its value in this run, with no guard."""
    return number.value if type(number) is Formula else number


def trace_of(*numbers: Any) -> Trace | None:
    """The open one that any of them belongs to."""
    for number in numbers:
        if type(number) is Formula and number.trace.is_open:
            return number.trace
    return None


def operand_of(number: Any, trace: Trace) -> Operand:
    if type(number) is Formula and number.trace is trace:
        return number.terms
    number = plain(number)
    return number if isinstance(number, float) else polynomials.constant(int(number))


def _terms(number: Any, trace: Trace) -> Polynomial:
    return cast(Polynomial, operand_of(number, trace))


def _integer(trace: Trace, terms: Polynomial, value: int) -> Any:
    return Formula(trace, terms, value) if len(terms) > (ONE in terms) else value


def applied(operation: Operation, *numbers: Any) -> Any:
    """An operation that no polynomial gives. If its result is a bool, that is a guard."""
    value = operation.function(*map(plain, numbers))
    if not (trace := trace_of(*numbers)):
        return value
    terms = trace.atom(Atom(operation, tuple(operand_of(x, trace) for x in numbers), value))
    formula = Formula(trace, terms, value)
    return formula != 0 if isinstance(value, bool) else formula


def _sum(trace: Trace, a: Any, b: Any, sign: int = 1) -> Any:
    return _integer(
        trace, polynomials.added(_terms(a, trace), _terms(b, trace), sign), plain(a) + sign * plain(b)
    )


def _product(trace: Trace, a: Any, b: Any) -> Any:
    return _integer(trace, polynomials.multiplied(_terms(a, trace), _terms(b, trace)), plain(a) * plain(b))


def _parted(trace: Trace, a: Any, divisor: int) -> tuple[Any, Any, int, int]:
    """As `whole * divisor + rest * unit + offset`, where the last two are below the divisor and the unit."""
    terms = _terms(a, trace)
    rest: Polynomial = {monomial: own for monomial, own in terms.items() if monomial and own % divisor}
    unit = math.gcd(divisor, *rest.values())
    start, offset = divmod(terms.get(ONE, 0) % divisor, unit)
    rest = polynomials.added(
        {monomial: own // unit for monomial, own in rest.items()}, polynomials.constant(start)
    )
    whole = polynomials.added(polynomials.added(terms, rest, -unit), polynomials.constant(offset), -1)
    whole = {monomial: own // divisor for monomial, own in whole.items()}
    values = (trace.value_of(own) for own in (whole, rest))
    first, second = (_integer(trace, own, value) for own, value in zip((whole, rest), values, strict=True))
    return first, second, unit, offset


def _floor_divide(trace: Trace, a: Any, b: Any) -> Any:
    value = plain(a) // plain(b)
    if type(b) is Formula:
        exact = polynomials.divided(_terms(a, trace), b.terms) if b != 0 else None
        return applied(_FLOOR_DIVIDE, a, b) if exact is None else _integer(trace, exact, value)
    if b < 0:
        return -a // -b
    if polynomials.factored(a.terms)[0] < 0:
        return -((b - 1 - a) // b)
    whole, rest, unit, _ = _parted(trace, a, b)
    return whole + applied(_QUOTIENT, rest, b // unit)


def _remainder(trace: Trace, a: Any, b: Any) -> Any:
    if type(b) is Formula or b < 0:
        is_exact = b != 0 and polynomials.divided(_terms(a, trace), _terms(b, trace)) is not None
        return 0 if is_exact else applied(_REMAINDER, a, b)
    _, rest, unit, offset = _parted(trace, a, b)
    return applied(_RESIDUE, rest, b // unit) * unit + offset


def _power(_: Trace, a: Any, b: Any) -> Any:
    return math.prod([a] * int(b)) if 0 <= int(b) <= _HIGHEST_POWER else int(a) ** int(b)


_HIGHEST_POWER = 4
_ROUND_TO = Operation("round to", round)
_FLOOR_DIVIDE, _REMAINDER = Operation("//", operator.floordiv), Operation("%", operator.mod)


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any], on_integers: Any = None) -> Any:
    """The method, and its reflection."""
    operation = Operation(symbol, function)

    def apply(a: Any, b: Any) -> Any:
        x, y = plain(a), plain(b)
        if not (isinstance(x, int | float) and isinstance(y, int | float)):
            return NotImplemented
        if not (trace := trace_of(a, b)):
            return function(x, y)
        # What is left of an earlier trace is just a number.
        a, b = (own if trace_of(own) else plain(own) for own in (a, b))
        if on_integers and isinstance(x, int) and isinstance(y, int):
            return on_integers(trace, a, b)
        if symbol == "*" and any(type(own) is int and own == 1 for own in (a, b)):
            return b if type(a) is int else a
        return applied(operation, a, b)

    return apply, lambda b, a: apply(a, b)


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    operation, is_equality = Operation(symbol, function), symbol in ("==", "!=")

    def compare(a: "Formula", b: Any) -> Any:
        if not isinstance(y := plain(b), int | float):
            return NotImplemented
        trace, holds = trace_of(a, b), function(a.value, y)
        if not trace:
            return holds
        if isinstance(a.value, float) or (isinstance(y, float) and trace_of(b)):
            return applied(operation, a, b)
        if isinstance(y, float):
            if not math.isfinite(y) or (is_equality and y % 1):
                return holds
            b = y = math.ceil(y) if symbol in ("<", ">=") else math.floor(y)
        gap, size = polynomials.added(_terms(a, trace), _terms(b, trace), -1), a.value - y
        if is_equality and size:
            trace.require_not_zero(gap)
            return holds
        # The gap stays on its side of 0, and may be 0 if that gives the same answer.
        margin = int(function(0, 0) != holds)
        if function(1, 0) == holds or is_equality:
            trace.require_at_least(gap, margin)
        if function(-1, 0) == holds or is_equality:
            trace.require_at_least(polynomials.scaled(gap, -1), margin)
        return holds

    return compare


def _rounding(function: Callable[[Any], int]) -> Any:
    operation = Operation(function.__name__, function)
    return lambda a: applied(operation, a) if isinstance(a.value, float) else a


class Formula:
    """An int or a float of one trace. Once that is closed, it acts as its value."""

    __slots__ = ("terms", "trace", "value")

    def __init__(self, trace: Trace, terms: Polynomial, value: Any) -> None:
        self.trace, self.terms, self.value = trace, terms, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` then takes it for a number. C code still asks for `__index__` or `__float__`.
        return type(self.value)

    def fixed(self) -> Any:
        """The number itself, which every replay must then have."""
        _ = self == self.value
        return self.value

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __format__(self, form: str) -> str:
        # Text only explains a plan, and no replay keeps it.
        return format(self.value, form)

    def __repr__(self) -> str:
        return repr(self.value)

    def __pow__(self, exponent: Any, modulus: int | None = None) -> Any:
        return self._power(exponent) if modulus is None else pow(int(self % modulus), exponent, modulus)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __invert__(self) -> Any:
        return -1 - self

    def __round__(self, digits: int | None = None) -> Any:
        return self._rounded() if digits is None else applied(_ROUND_TO, self, digits)

    def bit_length(self) -> int:
        """It is small, and almost always decides something, so it is fixed at once."""
        length: int = self.value.bit_length()
        _ = 1 << length >> 1 <= abs(self) < 1 << length
        return length

    __add__, __radd__ = _arithmetic("+", operator.add, _sum)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, lambda trace, a, b: _sum(trace, a, b, -1))
    __mul__, __rmul__ = _arithmetic("*", operator.mul, _product)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _arithmetic("%", operator.mod, _remainder)
    _power, __rpow__ = _arithmetic("**", operator.pow, _power)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift, lambda _, a, b: a * (1 << int(b)))
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift, lambda _, a, b: a // (1 << int(b)))
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __floor__, __ceil__, _rounded = _rounding(math.floor), _rounding(math.ceil), _rounding(round)
