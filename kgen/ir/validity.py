"""What every Program must satisfy, before and after each pass. A violation is a fault of kgen's own."""

from collections.abc import Iterator

from kgen.dtypes import BOOL, INT64
from kgen.ir.functions import Rule
from kgen.ir.nodes import Apply, At, Cast, Input, Node, Ordering, Put, Reducer, RowOp, Scan, Scatter
from kgen.ir.printer import show_value
from kgen.ir.program import Program
from kgen.ir.reductions import BUILTINS


def violations(program: Program) -> list[str]:
    found = [
        f"`{name}` varies along an axis that it does not declare"
        for name, output in program.outputs.items()
        if not output.value.axes <= set(output.axes)
    ]
    for node in program.nodes:
        found += [f"{problem}: {show_value(node)}" for problem in _problems(program, node)]
    return found


def _problems(program: Program, node: Node) -> Iterator[str]:
    if node.dtype.computed is not node.dtype:
        yield f"no arithmetic is done in {node.dtype}"
    if not node.axes <= set(program.axes):
        yield "an axis is unknown"
    match node:
        case Input() if (
            node.name not in program.inputs
            or program.inputs[node.name].size != node.stored.size
            or node.stored.computed is not node.dtype
        ):
            yield "an input is unknown, or has another dtype"
        case Cast() if node.to.computed is not node.dtype:
            yield "a cast is held in the wrong type"
        case Apply():
            yield from _of_call(node)
        case At():
            if len(set(node.along)) != len(node.indices) or any(i.dtype is not INT64 for i in node.indices):
                yield "each axis takes one int64 index"
            if any(
                part.dtype is not node.dtype for part in (node.value, node.outside) if isinstance(part, Node)
            ):
                yield "the value and its fill differ in type"
        case Put():
            if len(set(node.along)) != len(node.indices) or any(i.dtype is not INT64 for i in node.indices):
                yield "each axis takes one int64 index"
            if {node.value.dtype, node.new.dtype, node.held.computed} != {node.dtype}:
                yield "the old and the new values differ in type"
        case RowOp():
            yield from _of_row(node)


def _of_call(node: Apply) -> Iterator[str]:
    rule, types = node.function.rule, [arg.dtype for arg in node.args]
    if len(types) != node.function.arity:
        yield "the number of operands is wrong"
    if node.function.name == "where" and types.pop(0) is not BOOL:
        yield "a condition is no bool"
    gives = BOOL if rule in (Rule.COMPARISON, Rule.PREDICATE) else node.function.gives or types[0]
    if len(set(types)) > 1 or node.dtype is not gives:
        yield "the operands and the result differ in type"
    wants_float = rule in (Rule.REAL, Rule.PREDICATE, Rule.ROUNDING)
    if (wants_float and not types[0].is_float) or (rule in (Rule.BITWISE, Rule.SHIFT) and types[0].is_float):
        yield f"the function does not take {types[0]}"
    if rule is Rule.LOGIC and types[0] is not BOOL:
        yield "logic takes bools"


def _of_row(node: RowOp) -> Iterator[str]:
    if not node.over or len(set(node.over)) < len(node.over):
        yield "`over` takes different axes"
    if node.where and node.where.dtype is not BOOL:
        yield "a mask is no bool"
    if node.empty and (node.empty.dtype is not node.dtype or node.empty.axes):
        yield "`empty` takes a scalar of the result's type"
    if isinstance(node, Scatter):
        if len(set(node.bins)) != len(node.indices) or any(i.dtype is not INT64 for i in node.indices):
            yield "each axis of the bins takes one int64 index"
        if any(child.axes & set(node.bins) for child in node.children):
            yield "an operand varies along the bins"
    types = [arg.dtype for arg in node.args]
    if isinstance(node.how, Reducer):
        if types != [slot.dtype for slot in node.how.args]:
            yield "the operands are not the reducer's"
        return
    builtin = BUILTINS[node.how]
    if len(types) != builtin.arity or (node.how in ("sum", "dot", "prod") and set(types) != {node.dtype}):
        yield "the operands are not the reduction's"
    if builtin.orders != isinstance(node, Ordering) or (isinstance(node, Scan) and not builtin.scans):
        yield "this kind of node cannot do that"
