"""Makes a scatter of each reduction whose mask equates one of its result's axes with an index.

sum((index - 1 == b) * x * gain, over=n, where=keep)
sum(x * gain.at(b=index - 1, outside=0), over=n, where=keep, into=b, at=index - 1)
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from kgen.dtypes import BOOL, INT64
from kgen.ir.bounds import all_of
from kgen.ir.exponentials import masks_through_exponentials
from kgen.ir.nodes import (
    FALSE,
    TRUE,
    Apply,
    At,
    Cast,
    Const,
    Index,
    Input,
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
from kgen.ir.products import axes_of, is_indicator, terms_of
from kgen.ir.program import Program
from kgen.ir.ranges import within
from kgen.passes.bounds import is_window
from kgen.passes.canonical import in_order
from kgen.passes.costs import Costs
from kgen.passes.scatter_methods import cheapest_method

# The least side of a product's tiles, and the instructions that make an element of a one-hot factor.
_TILE_SIDE, _ONE_HOT = 64, 16


def find_scatters(program: Program, costs: Costs) -> Program:
    def change(_: Node, node: Node) -> Node:
        return (isinstance(node, Reduce) and as_scatter(program, costs, node)) or node

    has_equality = any(is_call(node, "equal", "not_equal") for node in program.nodes)
    return program.rewritten(change) if has_equality else program


def as_scatter(program: Program, costs: Costs, written: Reduce) -> Scatter | None:
    if not costs.size(written.axes.union(written.over)) or is_window(costs, written):
        return None
    node = _with_whole_mask(costs, written)
    tests = map(_plain, conjuncts(node.where) if node.where else [])
    masks = [digit for test in tests for digit in _digits(costs, test, node.over)]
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
    pairs = _rows_of_pairs(program, written, [*node.args, *rest], indices) if indices else None
    if pairs is None:
        return None
    bins = tuple(axis for axis in program.axes if axis in indices)
    args, rest = (_in_own_bin(values, indices, pairs) for values in (node.args, rest))
    where = all_of(in_order(program, rest)) if rest else None
    at = tuple(indices[axis] for axis in bins)
    scatter = Scatter(node.dtype, node.how, tuple(args), node.over, where, node.empty, node.ddof, bins, at)
    scatter = _with_rows_reduced(costs, scatter)
    is_product = terms_of(written) and _product_cycles(scatter, costs) < cheapest_method(scatter, costs)[0]
    return None if is_product else scatter


def _rows_of_pairs(
    program: Program, user: Reduce, values: Sequence[Node], indices: Mapping[str, Node]
) -> set[RowOp] | None:
    """The rows in these values that vary along both the entries and the bins.

    None if one is needed for every entry and bin, since a scatter would then save nothing. Any other use
    counts as that, because a copy might round otherwise.
    """
    rows = (node for node in walk(values, lambda node: isinstance(node, At)) if isinstance(node, RowOp))
    pairs = {row for row in rows if row.axes & {*indices} and row.axes & {*user.over}}
    if not pairs:
        return pairs
    named = {*indices, *axes_of(indices.values())}
    if not all(isinstance(row, Reduce) and named.isdisjoint(row.over) for row in pairs):
        return None

    def is_read(node: Node) -> bool:
        return not (isinstance(node, Apply | Cast) or node in pairs)

    read = [*indices.values(), *filter(is_read, walk(values, is_read))]
    others = walk([*(output.value for output in program.outputs.values()), *read], lambda node: node is user)
    return pairs if user in others and pairs.isdisjoint(others) else None


def _with_rows_reduced(costs: Costs, scatter: Scatter) -> Scatter:
    """Entries that all go to one bin are reduced first, and then scattered as one."""
    naming = axes_of([*scatter.indices, scatter.where or TRUE])
    alike = tuple(axis for axis in scatter.over if axis in scatter.args[0].axes - naming)
    if scatter.how not in ("sum", "min", "max", "any", "all") or costs.size(alike) == 1:
        return scatter
    row = Reduce(scatter.dtype, scatter.how, scatter.args, alike)
    return replace(scatter, args=(row,), over=tuple(axis for axis in scatter.over if axis not in alike))


def _product_cycles(scatter: Scatter, costs: Costs) -> float:
    """As a matrix product, one of whose factors has a 1 for each entry, in the column of its bin."""
    entries, bins = costs.size(scatter.batches.union(scatter.over)), costs.size(scatter.bins)
    is_wide = costs.widths.holders(scatter.args[0])[0].size > 2
    points = entries * max(bins, _TILE_SIDE) * max(costs.size(scatter.columns), _TILE_SIDE)
    return costs.multiplying(points, is_wide) + costs.computing(entries * bins * _ONE_HOT)


def _with_whole_mask(costs: Costs, node: Reduce) -> Reduce:
    """With every condition under which an element counts in `where=`."""
    value, empty = node.args[0], node.empty
    masks: list[Node] = []
    if node.how == "sum":
        value = _unmasked(value, masks)
        hidden = masks_through_exponentials(value, costs.is_positive)
        masks += [test for test in hidden if any(isinstance(part, Input) for part in walk([test]))]
    elif node.how == "any":
        value, masks = TRUE, [value]
    while node.how in ("min", "max") and is_call(value, "where"):
        keep, yes, no = value.children
        if isinstance(yes, Const):
            keep, yes, no = apply("logical_not", BOOL, keep), no, yes
        low, high = (-math.inf, math.inf) if yes.dtype.is_float else costs.widths.range(yes)
        never_wins = isinstance(no, Const) and (no.value <= low if node.how == "max" else no.value >= high)
        if not never_wins or ((node.where or masks) and empty is not no):
            break
        value, masks, empty = yes, [*masks, keep], no
    where = all_of([node.where or TRUE, *masks])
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


def _digits(costs: Costs, mask: Node, over: Sequence[str]) -> list[Node]:
    """`index == p * 8 + q` as `index // 8 == p` and `index % 8 == q`, if `q` stays below 8."""
    span = costs.widths.range
    for side, other in (mask.children, mask.children[::-1]) if is_call(mask, "equal") else ():
        if side.dtype is not INT64 or side.axes & {*over} or span(side) == INT64.limits:
            continue
        sums = (side.children, side.children[::-1]) if is_call(side, "add") else [(side, constant(0))]
        for scaled, low in sums:
            for high, base in (scaled.children, scaled.children[::-1]) if is_call(scaled, "multiply") else ():
                if high.axes and base.uniform and within(span(low), (0, span(base)[0] - 1)):
                    parts = ((high, "floor_divide"), (low, "remainder"))
                    tests = (apply("equal", BOOL, apply(how, INT64, other, base), x) for x, how in parts)
                    return [digit for test in tests for digit in _digits(costs, test, over)]
    return [mask]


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
        if within(costs.widths.range(side.value), side.to.exact_integers):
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


def _in_own_bin(values: Sequence[Node], indices: Mapping[str, Node], rows: Collection[Node]) -> list[Node]:
    """Values that vary along the bins, at each entry's own bin. `rows` are worked out there."""

    def is_read(node: Node) -> bool:
        return node.axes.isdisjoint(indices) or not (isinstance(node, Apply | Cast) or node in rows)

    def change(_: Node, node: Node) -> Node:
        along = tuple(axis for axis in indices if axis in node.axes)
        if isinstance(node, Index) and along:
            return indices[node.axis]
        if not along:
            return node
        return At(node.dtype, node, along, tuple(indices[axis] for axis in along), constant(0, node.dtype))

    new = rewrite(values, change, is_read)
    return [new[value] for value in values]
