"""Makes a scatter of each reduction whose mask equates one of its result's axes with an index.

sum((index - 1 == b) * x * gain, over=n, where=keep)
sum(x * gain.at(b=index - 1, outside=0), over=n, where=keep, into=b, at=index - 1)
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from kgen.dtypes import BOOL, INT64
from kgen.ir.nodes import (
    FALSE,
    TRUE,
    Apply,
    At,
    Cast,
    Const,
    Index,
    Node,
    Reduce,
    RowOp,
    Scatter,
    apply,
    cast,
    conjuncts,
    constant,
    is_call,
    is_zero,
    rewrite,
    walk,
)
from kgen.ir.products import is_indicator, terms_of
from kgen.ir.program import Program
from kgen.ir.ranges import within
from kgen.passes.canonical import in_order
from kgen.passes.costs import Costs

_EXTREMES = {"max": -math.inf, "min": math.inf}


def find_scatters(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        return (isinstance(node, Reduce) and as_scatter(program, costs, node)) or node

    has_equality = any(is_call(node, "equal", "not_equal") for node in program.nodes)
    return program.rewritten(change) if has_equality else program


def as_scatter(program: Program, costs: Costs, written: Reduce) -> Scatter | None:
    if not costs.size(written.axes.union(written.over)) or terms_of(written):
        return None
    node = _with_whole_mask(written)
    masks = [_plain(mask) for mask in conjuncts(node.where)] if node.where else []
    indices: dict[str, Node] = {}
    rest: list[Node] = []
    for mask in in_order(program, masks):
        taken = {*indices}.union(*(index.axes for index in indices.values()))
        solutions = [
            (axis, index)
            for axis, index in _solutions(costs, mask)
            if axis in node.axes - taken and index.axes & {*node.over} and index.axes.isdisjoint(indices)
        ]
        if solutions:
            indices.update([max(solutions, key=lambda solution: costs.size(solution[:1]))])
        # An equality of floats holds only if the index is whole.
        rest += [mask] * (not solutions or mask.children[0].dtype.is_float)
    # Such a row is worked out for every entry and bin, so a scatter would save nothing.
    rows = (n for n in walk([*node.args, *rest], lambda n: isinstance(n, At)) if isinstance(n, RowOp))
    if not indices or any(row.axes & {*indices} and row.axes & {*node.over} for row in rows):
        return None
    bins = tuple(axis for axis in program.axes if axis in indices)
    args, rest = (_in_own_bin(values, indices) for values in (node.args, rest))
    where = reduce(_both, in_order(program, rest)) if rest else None
    at = tuple(indices[axis] for axis in bins)
    return Scatter(node.dtype, node.how, tuple(args), node.over, where, node.empty, node.ddof, bins, at)


def _both(a: Node, b: Node) -> Node:
    return apply("logical_and", BOOL, a, b)


def _with_whole_mask(node: Reduce) -> Reduce:
    """With every condition under which an element counts in `where=`."""
    value, empty = node.args[0], node.empty
    masks: list[Node] = []
    if node.how == "sum":
        value = _unmasked(value, masks)
    elif node.how == "any":
        value, masks = TRUE, [value]
    elif node.how in _EXTREMES and is_call(value, "where"):
        identity = constant(_EXTREMES[node.name], node.dtype) if node.dtype.is_float else None
        keep, yes, no = value.children
        if identity in (yes, no) and (node.where is None or empty is identity):
            value, keep = (yes, keep) if no is identity else (no, apply("logical_not", BOOL, keep))
            masks, empty = [keep], identity
    where = reduce(_both, masks, node.where or TRUE)
    return replace(node, args=(value,), where=where, empty=empty) if masks else node


def _unmasked(term: Node, masks: list[Node]) -> Node:
    """A term without the masks that make it zero, which join `masks`."""
    one = constant(1, term.dtype)
    if is_indicator(term):
        masks.append(term.children[0])
        return one
    if isinstance(term, Cast) and term.to is not BOOL:
        return cast(_unmasked(term.value, masks), term.to)
    if not isinstance(term, Apply) or term.uniform:
        return term
    name, args = term.function.name, term.args
    if name == "where" and any(map(is_zero, args[1:])):
        masks.append(args[0] if is_zero(args[2]) else apply("logical_not", BOOL, args[0]))
        return _unmasked(args[1] if is_zero(args[2]) else args[2], masks)
    if name == "multiply" and args[0] is not args[1]:
        a, b = (_unmasked(arg, masks) for arg in args)
        return a if b is one else b if a is one else apply(name, term.dtype, a, b)
    if name in ("negative", "divide"):
        return apply(name, term.dtype, _unmasked(args[0], masks), *args[1:])
    return term


def _plain(mask: Node) -> Node:
    """An equality, however it is spelt."""
    if is_call(mask, "logical_not") and is_call(mask.children[0], "not_equal"):
        return apply("equal", BOOL, *mask.children[0].children)
    if is_call(mask, "where") and mask.children[1] is FALSE:
        # A comparison with a uint64 first asks whether the other side is negative, which an axis never is.
        is_negative, _, otherwise = mask.children
        sides = is_negative.children
        if is_call(is_negative, "less") and isinstance(sides[0], Index) and is_zero(sides[1]):
            return otherwise
    return mask


def _solutions(costs: Costs, mask: Node) -> Iterator[tuple[str, Node]]:
    """Each axis for which an equality can be solved, with the one index at which it may hold."""
    if is_call(mask, "equal") and mask.children[0].dtype is not BOOL:
        for side, other in (mask.children, mask.children[::-1]):
            yield from ((axis, at) for axis, at in _isolated(costs, side, other) if axis not in at.axes)


def _isolated(costs: Costs, side: Node, other: Node) -> Iterator[tuple[str, Node]]:
    """Wrapping sums can be undone exactly."""
    if isinstance(side, Index):
        yield side.axis, other
    elif isinstance(side, Cast) and side.value.dtype is INT64:
        to = side.to
        exact = (-(2**to.precision), 2**to.precision) if to.is_float else to.limits
        if within(costs.widths.range(side.value), exact):
            yield from _isolated(costs, side.value, cast(other, INT64))
    elif side.dtype is INT64 and is_call(side, "add", "subtract"):
        a, b = side.children
        if is_call(side, "add"):
            yield from _isolated(costs, a, _plus(other, "subtract", b))
            yield from _isolated(costs, b, _plus(other, "subtract", a))
        else:
            yield from _isolated(costs, a, _plus(other, "add", b))
            yield from _isolated(costs, b, apply("subtract", INT64, a, other))


def _plus(a: Node, name: str, b: Node) -> Node:
    return a if isinstance(b, Const) and not b.value else apply(name, INT64, a, b)


def _in_own_bin(values: Sequence[Node], indices: Mapping[str, Node]) -> list[Node]:
    """Values that vary along the bins, at each entry's own bin."""

    def is_read(node: Node) -> bool:
        return node.axes.isdisjoint(indices) or not isinstance(node, Apply | Cast)

    def change(_: Node, node: Node) -> Node:
        along = tuple(axis for axis in indices if axis in node.axes)
        if isinstance(node, Index) and along:
            return indices[node.axis]
        if not along:
            return node
        return At(node.dtype, node, along, tuple(indices[axis] for axis in along), constant(0, node.dtype))

    new = rewrite(values, change, is_read)
    return [new[value] for value in values]
