"""The record of one run on Formulas: what it worked out, and the guards under which it takes that path."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kgen.formulas import polynomials
from kgen.formulas.polynomials import Bounds, Polynomial, Primitive

# An integer is a polynomial in atoms, and a float is one atom or a number.
Operand = Polynomial | float
INT64 = (-(2**63), 2**63 - 1)
# For an integer of which nothing is known. A guard that rests on this is never dropped.
_ANY = (-(2**4096), 2**4096)


@dataclass(frozen=True)
class Operation:
    name: str
    function: Callable[..., Any]
    # The expression of the spec that it works out, if any.
    node: Any = None


@dataclass(frozen=True)
class Atom:
    """A number that is no polynomial of others. An input has no operation."""

    operation: Operation | None
    operands: tuple[Operand, ...]
    value: Any

    @property
    def name(self) -> str:
        return self.operation.name if self.operation else "input"


@dataclass(frozen=True)
class Guard:
    """A polynomial lies between these, where there are any, and is none of those."""

    polynomial: Polynomial
    least: int | None
    most: int | None
    excluded: tuple[int, ...] = ()


class Trace:
    """A `loose` one asks only that its plan is right for other lengths, and not that they would get it."""

    def __init__(self, loose: bool = False) -> None:
        self.loose, self.is_open = loose, True
        self.atoms: list[Atom] = []
        self._numbers: dict[Hashable, int] = {}
        self._limits: dict[Primitive, list[Any]] = {}
        self._excluded: dict[Primitive, set[int]] = {}
        self._closed: tuple[list[Guard], list[Bounds]] = [], []

    def atom(self, atom: Atom) -> Polynomial:
        operands = (x if isinstance(x, float) else frozenset(x.items()) for x in atom.operands)
        key = (atom.operation, *operands) if atom.operation else len(self.atoms)
        if (number := self._numbers.setdefault(key, len(self.atoms))) == len(self.atoms):
            self.atoms.append(atom)
        return {(number,): 1}

    def value_of(self, polynomial: Polynomial) -> int:
        """In this run."""
        return sum(
            coefficient * math.prod(self.atoms[number].value for number in monomial)
            for monomial, coefficient in polynomial.items()
        )

    def is_never_negative(self, polynomial: Polynomial) -> bool:
        """Whether the guards so far on single atoms prove it."""
        bounds = {}
        for number in polynomials.variables(polynomial):
            least, most = self._limits.get((((number,), 1),), _ANY)
            bounds[number] = max(least, _ANY[0]), min(most, _ANY[1])
        return polynomials.span(polynomial, bounds)[0] >= 0

    def require_at_least(self, polynomial: Polynomial, least: int) -> None:
        factor, primitive, offset = polynomials.factored(polynomial)
        if not primitive:
            return
        # The primitive is at least this, or with a negative factor at most.
        bound = -((offset - least) // factor) if factor > 0 else (least - offset) // factor
        atom = self._atom_alone(primitive)
        if atom and atom.name == "quotient":
            dividend, divisor = atom.operands
            assert not isinstance(dividend, float) and not isinstance(divisor, float)
            step = divisor[polynomials.ONE]
            if factor > 0:
                self.require_at_least(dividend, bound * step)
            else:
                self.require_at_least(polynomials.scaled(dividend, -1), 1 - (bound + 1) * step)
            return
        limits = self._limits.setdefault(primitive, [-math.inf, math.inf])
        if factor > 0:
            limits[0] = max(limits[0], bound)
        else:
            limits[1] = min(limits[1], bound)

    def require_not_zero(self, polynomial: Polynomial) -> None:
        factor, primitive, offset = polynomials.factored(polynomial)
        if primitive and offset % factor == 0:
            self._limits.setdefault(primitive, [-math.inf, math.inf])
            self._excluded.setdefault(primitive, set()).add(-offset // factor)

    def _atom_alone(self, primitive: Primitive) -> Atom | None:
        return self.atoms[primitive[0][0][0]] if len(primitive) == len(primitive[0][0]) == 1 else None

    def close(self) -> tuple[list[Guard], list[Bounds]]:
        """The guards that those of single atoms do not imply, and each atom's bounds where all hold."""
        if not self.is_open:
            return self._closed
        self.is_open = False
        guards: list[Guard | None] = []
        bounds: list[Bounds] = []
        for number, atom in enumerate(self.atoms):
            natural, alone = _natural_bounds(atom, bounds), (((number,), 1),)
            guards.append(guard := self._guard(alone, natural) if alone in self._limits else None)
            ends = (guard.least, guard.most) if guard else (None, None)
            low, high = (own if end is None else end for own, end in zip(natural, ends, strict=True))
            bounds.append((low, high))
        guards += (
            self._guard(primitive, polynomials.span(dict(primitive), bounds))
            for primitive in self._limits
            if not self._atom_alone(primitive)
        )
        self._numbers, self._limits, self._excluded = {}, {}, {}
        self._closed = [guard for guard in guards if guard], bounds
        return self._closed

    def _guard(self, primitive: Primitive, known: Bounds) -> Guard | None:
        (least, most), excluded = self._limits[primitive], self._excluded.get(primitive, set())
        least, most = max(least, known[0]), min(most, known[1])
        while least in excluded:
            least += 1
        while most in excluded:
            most -= 1
        guard = Guard(
            dict(primitive),
            least if least > known[0] else None,
            most if most < known[1] else None,
            tuple(sorted(number for number in excluded if least < number < most)),
        )
        return None if (guard.least, guard.most, guard.excluded) == (None, None, ()) else guard

    def needed(self, roots: Iterable[Polynomial]) -> list[int]:
        """The atoms that these are worked out from, in order."""
        found = {number for root in roots for number in polynomials.variables(root)}
        for number in reversed(range(len(self.atoms))):
            for operand in self.atoms[number].operands if number in found else ():
                found |= set() if isinstance(operand, float) else polynomials.variables(operand)
        return sorted(found)


def _natural_bounds(atom: Atom, bounds: Sequence[Bounds]) -> Bounds:
    if isinstance(atom.value, bool):
        return 0, 1
    if atom.name not in ("quotient", "residue", "least", "greatest"):
        return _ANY
    spans = [polynomials.span(x, bounds) for x in atom.operands if not isinstance(x, float)]
    if atom.name in ("least", "greatest"):
        pick = min if atom.name == "least" else max
        return pick(low for low, _ in spans), pick(high for _, high in spans)
    (low, high), (divisor, _) = spans
    return (low // divisor, high // divisor) if atom.name == "quotient" else (0, divisor - 1)
