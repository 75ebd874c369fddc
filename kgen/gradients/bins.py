"""The gradient of a scatter with the spec's own reducer, in time and memory for its entries alone.

The entries are sorted by bin. Each bin's result is then the last of a scan that starts afresh at the bin.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kgen.dtypes import BOOL, INT64
from kgen.gradients.adjoints import Adjoint
from kgen.gradients.moves import named_axis
from kgen.gradients.scans import PullBack, Recurrence
from kgen.gradients.tape import Axes, Share, adjoint_at, flat_index, moved
from kgen.ir.algebra import ONE, minus, plus, ravelled, unravelled
from kgen.ir.bounds import all_of, is_inside
from kgen.ir.nodes import (
    FALSE,
    At,
    Index,
    Node,
    Ordering,
    Reduce,
    Reducer,
    Scan,
    Size,
    Slot,
    apply,
    conjuncts,
    constant,
)
from kgen.ir.products import axes_of, count_of


def bins_of(node: Reduce) -> dict[str, Node]:
    """The index that its mask gives each entry along each axis of its bins, if it scatters."""
    found: dict[str, Node] = {}
    for test in conjuncts(node.where) if node.where else ():
        named = named_axis(test, node.axes - axes_of(found.values()) - found.keys())
        if named and not named[1].axes.isdisjoint(node.over) and named[1].axes.isdisjoint(found):
            found[named[0]] = named[1]
    return found


def _in_a_line(over: Sequence[str], axes: Axes) -> tuple[str, dict[str, Node]]:
    """One axis for all the entries, and where each lies along the axes that it stands for."""
    if len(over) == 1:
        return over[0], {}
    line = axes.new(over[0], "flat", count_of(over))
    return line, unravelled(Index(INT64, line), {axis: Size(INT64, axis) for axis in over})


def through_bins(node: Reduce, adjoint: Adjoint, pull_back: PullBack, axes: Axes) -> Iterator[Share]:
    assert node.where
    (axis, places), bins = _in_a_line(node.over, axes), bins_of(node)
    there = moved([node.where, *node.args], bins, bins)
    counts = all_of([there[node.where], is_inside([*bins], [*bins.values()])])
    key = apply("where", INT64, counts, ravelled(bins.items()), constant(-1))
    own_bins, over = adjoint_at(adjoint, bins, bins), (axis,)
    lined = moved([key, own_bins.value(), *(there[arg] for arg in node.args)], places)
    order = Ordering(INT64, "argsort", (lined[key],), over, ranks=over)

    def at(value: Node, index: Node, outside: Node | None = None) -> Node:
        return At(value.dtype, value, over, (index,), outside) if axis in value.axes else value

    rank: Node = replace(order, args=(order,))
    rank = at(rank, flat_index(node.over)) if places else rank
    keys, here = at(lined[key], order), Index(INT64, axis)
    is_first, is_last = (
        apply("not_equal", BOOL, keys, at(keys, beside, constant(-2)))
        for beside in (minus(here, ONE), plus(here, ONE))
    )
    seed = Adjoint.of(at(lined[own_bins.value()], order)).where(is_last).value()
    args = [at(lined[there[arg]], order) for arg in node.args]
    recurrence = Recurrence(
        Scan(node.dtype, node.how, tuple(args), over),
        pull_back,
        lambda scan: _in_segments(scan, is_last if scan.reverse else is_first),
    )
    for position, value in recurrence.gradients(seed, None):
        share = Adjoint.of(at(value, rank)).where(all_of([node.where, *own_bins.hard]))
        yield node.args[position], share, node.axes.union(node.over)


def _in_segments(scan: Scan, starts: Node) -> Node:
    """An exclusive scan that forgets all before each element that `starts`."""
    reducer = scan.how
    assert isinstance(reducer, Reducer)
    arg, state, a, b = (Slot(BOOL, owner, "starts_afresh") for owner in ("arg", "state", "a", "b"))
    fields = zip(reducer.fields, reducer.combine, strict=True)
    combine = [apply("where", field.dtype, b, replace(field, owner="b"), rule) for field, rule in fields]
    segmented = replace(
        reducer,
        name=f"segmented_{reducer.name}",
        args=(*reducer.args, arg),
        fields=(*reducer.fields, state),
        empty=(*reducer.empty, FALSE),
        lift=(*reducer.lift, arg),
        combine=(*combine, apply("logical_or", BOOL, a, b)),
    )
    nothing = reducer.empty[reducer.fields.index(reducer.finish)]
    return apply(
        "where", scan.dtype, starts, nothing, replace(scan, how=segmented, args=(*scan.args, starts))
    )
