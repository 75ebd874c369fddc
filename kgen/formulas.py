"""Numbers that remember how they were worked out, so that work on one shape can be replayed for another.

Run a function on Formulas in place of a call's lengths. Arithmetic gives new Formulas. A comparison gives a
plain bool, and leaves a guard that it comes out the same way. Anything else that needs the number itself,
such as `range`, `int` or a hash, leaves a guard that it is the same number. So other lengths that pass every
guard would take the same path through the function, and its results are their values of the same formulas.
"""

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeVar, cast

_Number = TypeVar("_Number", int, float)
# Gives the results for other inputs, or None if a guard fails.
Replay = Callable[..., Any]
_LARGEST_ALIGNMENT = 16


class Trace:
    """The steps of one run, as lines of Python."""

    def __init__(self) -> None:
        self.is_open = True
        self._inputs: list[str] = []
        self._constants: dict[str, object] = {"inf": math.inf, "math": math}
        self._formulas: dict[str, Formula] = {}
        # The text of each formula or guard, in order, with the name that it sets and those that it reads.
        self._steps: dict[str, tuple[str | None, tuple[str, ...]]] = {}

    def input(self, value: _Number) -> _Number:
        self._inputs.append(name := f"given{len(self._inputs)}")
        return cast(_Number, Formula(self, name, value))

    def constant(self, value: object) -> str:
        self._constants[name := f"constant{len(self._constants)}"] = value
        return name

    def formula(self, value: Any, form: str, *operands: Any) -> Any:
        """`form` has a `{}` for each operand, and gives `value`."""
        text, reads = self._spelt(form, operands)
        if text not in self._formulas:
            self._formulas[text] = Formula(self, f"t{len(self._formulas)}", value)
            self._steps[text] = self._formulas[text].name, reads
        return self._formulas[text]

    def guard(self, holds: bool, form: str, *operands: Any) -> bool:
        text, reads = self._spelt(f"not {form}" if holds else form, operands)
        self._steps[text] = None, reads
        return holds

    def _spelt(self, form: str, operands: Sequence[Any]) -> tuple[str, tuple[str, ...]]:
        own = [x.name if type(x) is Formula and x.trace is self else None for x in operands]
        names = (name or f"({plain(x)!r})" for name, x in zip(own, operands, strict=True))
        return form.format(*names), tuple(filter(None, own))

    def closed(self, results: object) -> Replay:
        """A function of the inputs that rebuilds these results: tuples, dicts and dataclasses of Formulas."""
        self.is_open, needed = False, set[str]()
        lines = [f"return {self._rebuilding(results, needed)}"]
        for text, (name, reads) in reversed(self._steps.items()):
            if name is None or name in needed:
                lines.append(f"{name} = {text}" if name else f"if {text}: return None")
                needed.update(reads)
        source = "\n ".join([f"def replay({', '.join(self._inputs)}):", *reversed(lines)])
        exec(source, self._constants)
        self._formulas.clear()
        self._steps.clear()
        return cast(Replay, self._constants["replay"])

    def _rebuilding(self, value: Any, needed: set[str]) -> str:
        def each(items: Any) -> str:
            return "".join(f"{self._rebuilding(item, needed)}, " for item in items)

        if type(value) is Formula:
            needed.add(value.name)
            return value.name
        if isinstance(value, Fixed):
            return self.constant(value.value)
        if isinstance(value, tuple):
            return f"({each(value)})"
        if isinstance(value, Mapping):
            return f"dict([{each(value.items())}])"
        if is_dataclass(value):
            return f"{self.constant(type(value))}({each(getattr(value, f.name) for f in fields(value))})"
        return self.constant(value)


@dataclass(frozen=True)
class Fixed:
    """A part of a trace's results that is the same in every replay."""

    value: object


def _arithmetic(function: Callable[[Any, Any], Any], symbol: str, identity: int | None = None) -> Any:
    """The method, and its reflection. An operator with an identity commutes."""

    def apply(a: Any, b: Any, trace: Trace) -> Any:
        if not all(isinstance(operand, int | float) for operand in (a, b)):
            return NotImplemented
        value = function(plain(a), plain(b))
        if not trace.is_open:
            return value
        if identity is not None:
            a, b = (a, b) if type(a) is Formula else (b, a)
            if type(b) is int and (b == identity or (b == 0 and isinstance(a, int))):
                return a if b == identity else 0
        return trace.formula(value, f"{{}} {symbol} {{}}", a, b)

    return (lambda a, b: apply(a, b, a.trace)), (lambda b, a: apply(a, b, b.trace))


def _comparison(function: Callable[[Any, Any], bool], symbol: str) -> Any:
    def compare(a: "Formula", b: Any) -> Any:
        if not isinstance(b, int | float):
            return NotImplemented
        holds = function(a.value, plain(b))
        return a.trace.guard(holds, f"{{}} {symbol} {{}}", a, b) if a.trace.is_open and a is not b else holds

    return compare


def _unary(function: Callable[..., Any], form: str) -> Any:
    def apply(a: "Formula", *more: int | None) -> Any:
        value = function(a.value, *more)
        return a.trace.formula(value, form, a, *more or [None]) if a.trace.is_open else value

    return apply


class Formula:
    """An int or a float of one trace. Once that is closed, it acts as its value."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` then takes it for a number. C code still asks for `__index__` or `__float__`.
        return type(self.value)

    def fixed(self) -> Any:
        """The number itself, which every replay must then have."""
        if self.trace.is_open:
            self.trace.guard(True, "{} == {}", self, self.value)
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

    def bit_length(self) -> int:
        """It is small, and almost always decides something, so it is fixed at once."""
        return int(_unary(int.bit_length, "{}.bit_length()")(self))

    __add__, __radd__ = _arithmetic(operator.add, "+", 0)
    __mul__, __rmul__ = _arithmetic(operator.mul, "*", 1)
    __sub__, __rsub__ = _arithmetic(operator.sub, "-")
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%")
    _power, __rpow__ = _arithmetic(operator.pow, "**")
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, "<<")
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, ">>")
    __and__, __rand__ = _arithmetic(operator.and_, "&")
    __or__, __ror__ = _arithmetic(operator.or_, "|")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __neg__, __abs__, __invert__ = (
        _unary(operator.neg, "-{}"),
        _unary(abs, "abs({})"),
        _unary(operator.invert, "~{}"),
    )
    __floor__, __ceil__ = _unary(math.floor, "math.floor({})"), _unary(math.ceil, "math.ceil({})")
    __round__ = _unary(round, "round({}, {})")


def plain(number: Any) -> Any:
    """Its value in this run, with no guard."""
    return number.value if type(number) is Formula else number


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


def _call(function: Callable[..., int], *numbers: Any) -> Any:
    """The C function alone would fix its operands."""
    for number in numbers:
        if type(number) is Formula and number.trace.is_open:
            form = f"math.{function.__name__}({', '.join(['{}'] * len(numbers))})"
            return number.trace.formula(function(*map(plain, numbers)), form, *numbers)
    return function(*numbers)


def gcd(*numbers: int) -> int:
    """A small one is an alignment, which decides something, so it is fixed at once."""
    common: int = _call(math.gcd, *numbers)
    return int(common) if plain(common) <= _LARGEST_ALIGNMENT else common


def isqrt(number: int) -> int:
    root: int = _call(math.isqrt, number)
    return root
