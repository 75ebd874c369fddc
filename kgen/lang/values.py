"""The Numbers rules: which type each operation works in, and what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgen.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, INT64, UINT8, UINT64, DType, Number, from_numpy
from kgen.ir.bits import bitcast
from kgen.ir.functions import FUNCTIONS, Rule
from kgen.ir.nodes import FALSE, TRUE, Apply, Const, Index, Node, apply, cast, constant
from kgen.ir.ranges import Range, range_in_any_call
from kgen.lang.powers import CARRY, FloatForm, exact_result, is_negative


class Invalid(Exception):
    """An expression breaks a rule. Whoever knows where it was written makes this a SpecError."""


@dataclass(frozen=True)
class Value:
    """A node, and what the type rules must know about where it came from."""

    node: Node
    # The narrowest declared type that holds it: uint8 for an input that is computed as int64.
    held: DType
    # The axes that it has by declaration. An omitted input has these, though it is a constant.
    axes: frozenset[str] = frozenset()
    # The dtypes of the integer data that it was computed from.
    sources: frozenset[DType] = frozenset()
    # Made of literals, params and sizes alone. It takes the type of the data beside it.
    weak: bool = False
    # What it is in floats, if it is made of a power of integers.
    floats: FloatForm | None = None
    # A weak value with an axis is a list. The host works out these items, and a kernel only picks one.
    items: tuple["Value", ...] = ()

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def may_be_inexact(self) -> bool:
        """Whether its integer form may have wrapped, or dropped a fraction."""
        return self.floats is not None and self.floats.exact is None

    @property
    def exact_range(self) -> Range | None:
        return self.floats.exact if self.floats else range_in_any_call(self.node)

    def to(self, dtype: DType) -> Node:
        if self.items:
            (axis,) = self.axes
            return by_index(axis, [item.to(dtype) for item in self.items])
        if self.floats and self.may_be_inexact and dtype.is_float:
            return cast(self.floats.as_type(FLOAT64 if self.weak else dtype), dtype)
        return cast(self.node, dtype)


def weak(node: Node) -> Value:
    return Value(node, node.dtype, weak=True)


def literal(number: Number) -> Value:
    if isinstance(number, bool | float):
        return weak(constant(number, BOOL if isinstance(number, bool) else FLOAT64))
    for dtype in (INT64, UINT64):
        if dtype.holds(number):
            return weak(constant(number, dtype))
    raise Invalid("this integer does not fit in 64 bits. Write it as a float.")


def by_index(axis: str, choices: Sequence[Node], ends: Sequence[Node] = ()) -> Node:
    """The first choice whose end lies past the index along an axis. With no ends, each has one place."""
    ends = ends or [constant(count + 1) for count in range(len(choices))]
    if len(choices) == 1:
        return choices[0]
    half = len(choices) // 2
    sides = by_index(axis, choices[:half], ends[:half]), by_index(axis, choices[half:], ends[half:])
    return apply("where", choices[0].dtype, apply("less", BOOL, Index(INT64, axis), ends[half - 1]), *sides)


def listed_along(axis: str, items: Sequence[Value], arithmetic: "Arithmetic") -> Value:
    """Literals, params and sizes along an axis, which widen nothing, as each alone would not."""
    value, nodes = arithmetic.one_of(items, on_host=True)
    value = replace(value, node=by_index(axis, nodes), axes=frozenset([axis]), items=tuple(items))
    is_inexact = value.dtype.is_int and any(item.may_be_inexact for item in items)
    return replace(value, floats=FloatForm.of(value.to)) if is_inexact else value


def data(node: Node, held: DType, axes: frozenset[str] = frozenset()) -> Value:
    return Value(node, held, axes, frozenset([held] if held.is_int else []))


def converted(value: Value, to: DType) -> Value:
    return data(value.to(to), to, value.axes)


def reinterpreted(value: Value, to: DType) -> Value:
    """A literal or a param has no width of its own, so it takes that of `to`."""
    node, held = value.node, value.held
    if value.weak and held.size != to.size:
        alike = [dtype for dtype in DTYPES.values() if (dtype.size, dtype.kind) == (to.size, held.kind)]
        if len(alike) == 1:
            (held,) = alike
            if held.is_int and isinstance(node, Const) and not held.limits[0] <= node.value < 256**to.size:
                raise Invalid(f"{node.value} does not fit in the {8 * to.size} bits of {to}.")
            node = value.to(held)
    if held.size != to.size:
        raise Invalid(
            f"`bitcast` keeps the width, and this value is {held}, with {8 * held.size} bits to {to}'s "
            f"{8 * to.size}. Arithmetic widens, so cast its result first."
        )
    return data(bitcast(node, held, to), to, value.axes)


def truth(value: Value) -> Node:
    return cast(value.node, BOOL)


def derived(node: Node, operands: Sequence[Value], held: DType | None = None) -> Value:
    sources = frozenset().union(*(operand.sources for operand in operands))
    return Value(
        node,
        held or node.dtype,
        frozenset().union(*(operand.axes for operand in operands)),
        sources if node.dtype.is_int else frozenset(),
        all(operand.weak for operand in operands),
    )


@dataclass(frozen=True)
class Arithmetic:
    """The rules within one line of a spec. `wide` says that it feeds a float64 output."""

    wide: bool = False

    def float_type(self, operands: Sequence[Value]) -> DType:
        floats = {v.dtype for v in operands if v.dtype.is_float and not v.weak}
        long_ints = any(source.size >= 4 for v in operands for source in v.sources)
        return FLOAT64 if self.wide or FLOAT64 in floats or (long_ints and not floats) else FLOAT32

    def common_type(self, operands: Sequence[Value], real: bool = False) -> DType:
        types = {operand.dtype for operand in operands}
        if real or any(dtype.is_float for dtype in types):
            return self.float_type(operands)
        if UINT64 in types:
            if any(source.kind == "signed" for v in operands for source in v.sources):
                raise Invalid("uint64 and signed data have no common type. Cast one of them.")
            return UINT64
        return BOOL if types == {BOOL} else INT64

    def as_float(self, value: Value) -> Value:
        """The float form of a power of integers, and any other value as it is."""
        if not value.may_be_inexact:
            return value
        if value.items:
            return listed_along(min(value.axes), [*map(self.as_float, value.items)], self)
        return derived(value.to(FLOAT64 if value.weak else self.float_type([value])), [value])

    def either(self, name: str, a: Value, b: Value) -> Value:
        """Python's `and` and `or`, which give one of their operands."""
        if a.dtype is b.dtype is BOOL:
            return self.call(name, a, b)
        return self.call("where", a, *((b, a) if name == "logical_and" else (a, b)))

    def one_of(self, choices: Sequence[Value], on_host: bool = False) -> tuple[Value, list[Node]]:
        """The first choice, typed for whichever of them is taken, and then each of them in that type."""
        dtype = self._working_type(Rule.CHOICE, choices, on_host)
        if dtype is UINT64:
            _refuse_negative(choices)
        nodes = [choice.to(dtype) for choice in choices]
        return derived(nodes[0], choices, _held(choices, dtype)), nodes

    def call(self, name: str, *args: Value) -> Value:
        if (lists := [arg for arg in args if arg.items]) and all(arg.weak for arg in args):
            return self._on_lists(name, args, lists)
        if name == "stop_gradient":
            return _stopped(*args)
        if plain := FUNCTIONS[name].plain:
            return _with_ties_of(name, self.call(plain, *args))
        if name == "bitwise_count":
            return _bit_count(*args)
        if FUNCTIONS[name].rule is Rule.ROUNDING:
            args = tuple(map(self.as_float, args))
        result = self._power(*args) if name == "power" else self._call(name, args)
        operands = args[1:] if name == "where" else args
        has_power = name == "power" or any(operand.floats for operand in operands)
        if not (has_power and name in CARRY and result.dtype.is_int):
            return result

        def in_floats(dtype: DType) -> Node:
            nodes = [operand.to(dtype) for operand in operands]
            if name == "power":
                return _power(dtype, *nodes)
            return apply(name, dtype, *[truth(args[0])] * (name == "where"), *nodes)

        spans = [(0, 1)] * (name == "where") + [operand.exact_range for operand in operands]
        exact = exact_result(name, result.dtype, [arg.node for arg in args], spans)
        return replace(result, floats=FloatForm.of(in_floats, exact))

    def _on_lists(self, name: str, args: Sequence[Value], lists: Sequence[Value]) -> Value:
        if len({(value.axes, len(value.items)) for value in lists}) > 1:
            return self.call(name, *map(self.unlisted, args))
        (axis,), count = lists[0].axes, len(lists[0].items)
        rows = zip(*(arg.items or [arg] * count for arg in args), strict=True)
        return listed_along(axis, [self.call(name, *row) for row in rows], self)

    def unlisted(self, value: Value) -> Value:
        """A list as data, and any other value as it is."""
        if not value.items:
            return value
        dtype = self.float_type([value]) if value.dtype.is_float else value.dtype
        return Value(value.to(dtype), dtype, value.axes, floats=value.floats)

    def _call(self, name: str, args: Sequence[Value]) -> Value:
        rule = FUNCTIONS[name].rule
        if rule is Rule.LOGIC:
            return derived(apply(name, BOOL, *map(truth, args)), args)
        operands = args[1:] if name == "where" else args
        dtype = self._working_type(rule, operands, all(arg.weak for arg in args))
        if rule in (Rule.BITWISE, Rule.SHIFT) and dtype.is_float:
            raise Invalid("this operator takes integers or bools, and an operand is a float.")
        if not dtype.is_float:
            if rule is Rule.ROUNDING or (name == "abs" and dtype is UINT64):
                return args[0]
            if rule is Rule.PREDICATE:
                return derived(TRUE if name == "isfinite" else FALSE, args)
            if name == "invert":
                return _invert(args[0])
        if dtype is UINT64 and rule is Rule.COMPARISON:
            return derived(_compare_unsigned(name, *(arg.node for arg in args)), args)
        if dtype is UINT64 and (rule is Rule.CHOICE or name in ("floor_divide", "remainder")):
            _refuse_negative(operands)
        nodes = [operand.to(dtype) for operand in operands]
        if name == "where":
            chosen = derived(apply(name, dtype, truth(args[0]), *nodes), operands)
            axes, is_weak = chosen.axes | args[0].axes, chosen.weak and args[0].weak
            return replace(chosen, held=_held(operands, dtype), axes=axes, weak=is_weak)
        if dtype is BOOL:
            name = _ON_BOOLS.get(name, name)
        result = BOOL if rule in (Rule.COMPARISON, Rule.PREDICATE) else dtype
        held = _held(operands, dtype) if rule in (Rule.CHOICE, Rule.BITWISE) else result
        return derived(apply(name, result, *nodes), args, held)

    def _working_type(self, rule: Rule, operands: Sequence[Value], on_host: bool) -> DType:
        dtype = self.common_type(operands, real=rule is Rule.REAL)
        if dtype.is_float and on_host:
            return FLOAT64  # As Python would work it out, so `1 - beta` loses nothing.
        return INT64 if dtype is BOOL and rule in (Rule.ARITHMETIC, Rule.SHIFT) else dtype

    def _power(self, base: Value, exponent: Value) -> Value:
        dtype = self._working_type(Rule.ARITHMETIC, [base, exponent], base.weak and exponent.weak)
        if is_negative(exponent.node) and not dtype.is_float:
            # Not folded, so that it can be refused if it is still an integer at the end.
            node: Node = Apply(dtype, FUNCTIONS["power"], (base.to(dtype), exponent.node))
        else:
            node = _power(dtype, base.to(dtype), exponent.to(dtype))
        return derived(node, [base, exponent])


def _power(dtype: DType, x: Node, exponent: Node) -> Node:
    known = exponent.value if isinstance(exponent, Const) else None
    if known in (2, 3):
        square = apply("multiply", dtype, x, x)
        return square if known == 2 else apply("multiply", dtype, square, x)
    return apply("power", dtype, x, exponent)


_ON_BOOLS = {
    "bitwise_and": "logical_and",
    "minimum": "logical_and",
    "bitwise_or": "logical_or",
    "maximum": "logical_or",
    "bitwise_xor": "not_equal",
}


def _held(operands: Sequence[Value], dtype: DType) -> DType:
    """The narrowest type that holds whichever operand is chosen."""
    strong = {operand.held for operand in operands if not operand.weak}
    if len(strong) > 1 and not dtype.is_float:
        strong = {from_numpy(np.result_type(*(held.numpy for held in strong)))}
    if len(strong) != 1 or (held := strong.pop()).computed is not dtype:
        return dtype
    others = (operand.node for operand in operands if operand.weak)
    return held if all(isinstance(n, Const) and held.holds(n.value) for n in others) else dtype


def _stopped(value: Value) -> Value:
    has_gradient = value.dtype.is_float and not value.node.uniform
    return replace(value, node=apply("stop_gradient", value.dtype, value.node)) if has_gradient else value


def _with_ties_of(name: str, value: Value) -> Value:
    node = value.node
    has_gradient = node.dtype.is_float and not node.uniform
    return replace(value, node=apply(name, node.dtype, *node.children)) if has_gradient else value


def _bit_count(value: Value) -> Value:
    if value.dtype.is_float:
        raise Invalid("`bitwise_count` takes integers or bools. For a float's bits, use `bitcast`.")
    count = cast(value.node, INT64) if value.dtype is BOOL else apply("bitwise_count", INT64, value.node)
    return weak(count) if value.weak else data(count, UINT8, value.axes)


def _invert(value: Value) -> Value:
    if value.dtype is BOOL:
        node = apply("logical_not", BOOL, value.node)
    elif value.held.kind == "unsigned":
        node = apply("bitwise_xor", value.dtype, value.node, constant(value.held.limits[1], value.dtype))
    else:
        node = apply("invert", value.dtype, value.node)
    return replace(value, node=node, floats=None)


def _compare_unsigned(name: str, a: Node, b: Node) -> Node:
    """A negative literal, param or index is below every uint64."""
    result = apply(name, BOOL, cast(a, UINT64), cast(b, UINT64))
    for node, when_negative in ((a, (-1, 0)), (b, (0, -1))):
        if node.dtype is INT64:
            negative = apply("less", BOOL, node, constant(0))
            answer = apply(name, BOOL, *map(constant, when_negative))
            result = apply("where", BOOL, negative, answer, result)
    return result


def _refuse_negative(operands: Sequence[Value]) -> None:
    for operand in operands:
        if isinstance(operand.node, Const) and is_negative(operand.node):
            raise Invalid(f"uint64 cannot hold {operand.node.value}. Cast the uint64 operand.")
