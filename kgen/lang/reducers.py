"""Gives a reducer's state and rules their types, for the arguments of one use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from kgen.ir.nodes import Node, Reducer, Slot, Sweep
from kgen.lang.expressions import Context, Meaning, Reader
from kgen.lang.spec import ReducerSpec
from kgen.lang.syntax import Expression
from kgen.lang.values import Arithmetic, Value

_Rules = Mapping[str, Expression]


def type_reducer(
    spec: ReducerSpec, args: Sequence[Value], context: Context, arithmetic: Arithmetic
) -> tuple[Reducer, Value]:
    """The typed reducer, and its result as a value of its fields."""
    labels: dict[Node, str] = {}

    def read(rules: _Rules, names: Mapping[str, Meaning]) -> dict[str, Value]:
        scope = dict(names)
        needed = {name for rule in rules.values() for name in rule.names}
        for name, part in reversed(list(spec.parts.items())):
            if name in needed:
                needed |= part.names
        for name, part in spec.parts.items():
            if name in needed:
                scope[name] = value = Reader(context, part, scope, arithmetic).read()
                labels[value.node] = name
        return {key: Reader(context, rule, scope, arithmetic).read() for key, rule in rules.items()}

    def widest(name: str, candidates: Sequence[Value]) -> Value:
        dtype = arithmetic.common_type(candidates)
        sources = frozenset().union(*(candidate.sources for candidate in candidates))
        return Value(Slot(dtype, "state", name), dtype, sources=sources if dtype.is_int else frozenset())

    def state(owner: Literal["a", "b"]) -> dict[str, Value]:
        return {name: replace(v, node=Slot(v.dtype, owner, name)) for name, v in fields.items()}

    def nodes(values: Mapping[str, Value]) -> tuple[Node, ...]:
        return tuple(values.get(name, v).to(v.dtype) for name, v in fields.items())

    slots = tuple(Slot(arg.dtype, "arg", name) for name, arg in zip(spec.args, args, strict=True))
    elements = {
        slot.name: replace(arg, node=slot, axes=frozenset(), weak=False, floats=None)
        for slot, arg in zip(slots, args, strict=True)
    }
    empty, lift = read(spec.empty, {}), read(spec.lift, elements)
    fields = {name: widest(name, [empty[name], lift[name]]) for name in empty}
    while True:
        combine = read(spec.combine, {"a": state("a"), "b": state("b")})
        wider = {name: widest(name, [fields[name], combine[name]]) for name in fields}
        if wider == fields:
            break
        fields = wider
    result = read({"finish": spec.finish}, fields)["finish"]
    sweeps = tuple(
        Sweep(nodes(read(step, fields | elements)), nodes(read(then, fields)) if then else ())
        for step, then in spec.sweeps
    )
    reducer = Reducer(
        name=spec.name,
        args=slots,
        fields=tuple(Slot(value.dtype, "state", name) for name, value in fields.items()),
        empty=nodes(empty),
        lift=nodes(lift),
        combine=nodes(combine),
        finish=result.node,
        sweeps=sweeps,
        labels=tuple(labels.items()),
    )
    return reducer, result
