"""A closed trace as a Python function, which gives its results for other inputs."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, cast

from kgen.formulas.numbers import Formula
from kgen.formulas.polynomials import Polynomial, variables
from kgen.formulas.traces import Atom, Guard, Operand, Trace

# Gives the results for other inputs, or None if a guard fails.
Replay = Callable[..., Any]
_OPERATORS = {"quotient": "//", "residue": "%"}


def replay_of(trace: Trace, results: object) -> Replay:
    """`results` are tuples, dicts and dataclasses of Formulas. This closes the trace."""
    guards, _ = trace.close()
    writer = _Writer()
    rebuilt = writer.rebuilding(results) or writer.constant(results)
    inputs = [f"t{number}" for number, atom in enumerate(trace.atoms) if not atom.operation]
    # Each guard comes as early as it can, so that the wrong replay is left quickly.
    tests: dict[int, list[Guard]] = {}
    for guard in guards:
        tests.setdefault(max(variables(guard.polynomial)), []).append(guard)
    lines = []
    for number in trace.needed([*writer.used, *(guard.polynomial for guard in guards)]):
        atom, own = trace.atoms[number], tests.get(number, [])
        if isinstance(atom.value, bool):  # Its one guard is its only use.
            lines.append(f"if {'not ' * atom.value}{writer.operation(atom)}: return None")
            continue
        lines += [f"t{number} = {writer.operation(atom)}"] if atom.operation else []
        lines += [f"if {' or '.join(test for x in own for test in _failures(x))}: return None"] if own else []
    body = "".join(f"  {line}\n" for line in [*lines, f"return {rebuilt}"])
    # An atom may be worked out before the guard that keeps it defined.
    exec(
        f"def replay({', '.join(inputs)}):\n try:\n{body} except (ArithmeticError, ValueError): return None",
        writer.constants,
    )
    return cast(Replay, writer.constants["replay"])


def _polynomial(terms: Polynomial) -> str:
    products = (
        "*".join([hex(coefficient)] * (coefficient != 1 or not monomial) + [f"t{x}" for x in monomial])
        for monomial, coefficient in terms.items()
    )
    return f"({' + '.join(products) or 0})"


def _failures(guard: Guard) -> Iterator[str]:
    value = _polynomial(guard.polynomial)
    if guard.least is not None and guard.least == guard.most:
        yield f"{value} != {guard.least:#x}"
        return
    yield from [f"{value} < {guard.least:#x}"] if guard.least is not None else []
    yield from [f"{value} > {guard.most:#x}"] if guard.most is not None else []
    yield from [f"{value} in {set(guard.excluded)}"] if guard.excluded else []


def _copy(kind: type, members: Mapping[str, Any], /, **changed: Any) -> Any:
    """A frozen dataclass's own constructor takes several times as long."""
    new: Any = object.__new__(kind)
    new.__dict__.update(members, **changed)
    return new


class _Writer:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}
        self.used: list[Polynomial] = []

    def constant(self, value: object) -> str:
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name

    def _operand(self, operand: Operand) -> str:
        if not isinstance(operand, float):
            return _polynomial(operand)
        return f"({float(operand)!r})" if math.isfinite(operand) else self.constant(operand)

    def operation(self, atom: Atom) -> str:
        assert atom.operation
        name, operands = _OPERATORS.get(atom.name, atom.name), map(self._operand, atom.operands)
        if name[0].isalpha():
            return f"{self.constant(atom.operation.function)}({', '.join(operands)})"
        return f" {name} ".join(operands)

    def rebuilding(self, value: Any) -> str | None:
        """None if it holds no Formula."""
        if type(value) is Formula:
            self.used.append(value.terms)
            return _polynomial(value.terms)
        if is_dataclass(value):
            members = {field.name: getattr(value, field.name) for field in fields(value)}
            changed = [f"{name}={text}" for name, own in members.items() if (text := self.rebuilding(own))]
            copy = self.constant(partial(_copy, type(value), members))
            return f"{copy}({', '.join(changed)})" if changed else None
        if isinstance(value, tuple):
            form, parts = "({})", list(value)
        elif isinstance(value, Mapping):
            form, parts = "dict([{}])", list(value.items())
        else:
            return None
        spelt = [*map(self.rebuilding, parts)]
        if not any(spelt):
            return None
        return form.format(
            "".join(f"{text or self.constant(part)}, " for text, part in zip(spelt, parts, strict=True))
        )
