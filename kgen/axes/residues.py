"""Makes a sum whose mask picks one residue of an index run over that residue alone.

    sum(where((p.inner + 1 - r) % 2 == 0, x.at(h=p.outer + (p.inner + 1 - r) // 2), 0) * w, over=r)
    sum(x.at(h=p.outer + p.inner - r.step) * w.at(r=2 * r.step + 1 - p.inner), over=r.step)

So a transposed convolution of stride s is a dense one for each of its s residues.
"""

from collections.abc import Iterator
from dataclasses import replace

from kgen.axes.frame import Frame
from kgen.axes.pieces import in_whole_runs
from kgen.axes.splits import split_divided_axes
from kgen.axes.substitution import substituted
from kgen.dtypes import BOOL, INT64
from kgen.ir.algebra import ONE, ZERO, Division, Linear, division_of, minus, over, plus, times
from kgen.ir.nodes import TRUE, Index, Node, Reduce, apply, conjuncts, constant, is_call, is_zero, walk
from kgen.ir.products import has_matrix_product, is_indicator


def solve_residues(frame: Frame) -> Frame:
    found = (_solved(frame, node, test) for node in _sums(frame) for test in _masks(node))
    return solve_residues(solved) if (solved := next(filter(None, found), None)) else frame


def with_whole_residues(frame: Frame) -> Frame:
    """Splits each axis along which a large sum's results come in runs of residues.

    It is first rounded up to whole runs, as an axis of those results alone. So it is no obstacle that
    windows elsewhere slide along it, as they do in a filter's gradient.
    """
    for axis, run, lead in _runs(frame):
        is_whole = frame.shapes.sizes[axis] % frame.algebra.value(run) == 0
        if is_whole and axis not in split_divided_axes(frame).program.axes:
            continue
        if rounded := in_whole_runs(frame, axis, run, lead):
            split = split_divided_axes(rounded)
            if {*split.program.axes}.isdisjoint({*rounded.program.axes} - {*frame.program.axes}):
                return with_whole_residues(split)
    return frame


def _runs(frame: Frame) -> Iterator[tuple[str, Node, int]]:
    """Each such axis, the length of a run, and how early runs start if all of one are to share a window."""
    costs, algebra = frame.costs, frame.algebra
    for node in _sums(frame):
        if costs.computing(costs.size(node.kept | {*node.over})) < frame.target.launch_cycles:
            continue
        for division, wanted in filter(None, (_congruence(frame, test) for test in _masks(node))):
            by, dividend = algebra.value(division.divisor), algebra.linear(division.dividend)
            steps = {t.axis: algebra.value(f) for t, f in dividend.terms.items() if isinstance(t, Index)}
            taps = [steps[axis] for axis in node.over if axis in steps]
            for axis in (axis for axis in steps if taps and axis in node.kept):
                if 1 < by < frame.shapes.sizes[axis] // 2:
                    # Along a run, its results' first taps then count up from 0, or down to it.
                    tap = 0 if taps[0] * steps[axis] < 0 else by - 1
                    rest = algebra.value(dividend.offset) + taps[0] * tap - algebra.value(wanted)
                    # A product's schedule shifts whole runs itself, if that pays.
                    is_shifted = frame.shapes.sizes[axis] % by or not has_matrix_product([node])
                    yield axis, division.divisor, int(rest * steps[axis] % by) if is_shifted else 0


def _congruence(frame: Frame, test: Node) -> tuple[Division, Node] | None:
    """The remainder that a test of equality takes, and what it wants that to be."""
    left, wanted = sorted(test.children, key=lambda side: side.uniform)
    division = division_of(left)
    if not (division and division.is_remainder and wanted.uniform and frame.algebra.is_tractable(division)):
        return None
    return division, wanted


def _sums(frame: Frame) -> list[Reduce]:
    return [node for node in frame.program.nodes if isinstance(node, Reduce) and node.how == "sum"]


def _masks(node: Reduce) -> Iterator[Node]:
    """The tests without which a term is left out, or has a factor of 0."""
    factors = walk(node.args, lambda n: not is_call(n, "multiply"))
    zeroed = (f for f in factors if is_indicator(f) or (is_call(f, "where") and is_zero(f.children[2])))
    masks = [*filter(None, [node.where]), *(factor.children[0] for factor in zeroed)]
    return (test for mask in masks for test in conjuncts(mask) if is_call(test, "equal"))


def _solved(frame: Frame, node: Reduce, test: Node) -> Frame | None:
    algebra, sizes = frame.algebra, frame.shapes.sizes
    if not (congruence := _congruence(frame, test)):
        return None
    division, wanted = congruence
    divisor, dividend = division.divisor, algebra.linear(division.dividend)
    by, summed = algebra.value(divisor), [axis for axis in node.over if axis in test.axes]
    if len(summed) != 1 or not 0 <= algebra.value(wanted) < by:
        return None
    (axis,) = summed
    others = dict(dividend.terms)
    sign = others.pop(Index(INT64, axis), ZERO)
    # The factors that had the axis will vary along the others instead. A long one would undo a product.
    is_short = all(isinstance(term, Index) and sizes[term.axis] <= by for term in others)
    if abs(algebra.value(sign)) != 1 or not is_short or sizes[axis] < by or not frame.is_plain(axis):
        return None
    gap = (Linear({}, wanted) - Linear(others, dividend.offset)) * sign
    first = apply("remainder", INT64, algebra.spelt(gap), divisor)
    index, steps = algebra.simplified(first, first), list[str]()
    if sizes[axis] > by:
        steps = [frame.fresh(axis, "step")]
        frame = frame.with_axes({steps[0]: over(plus(frame.length(axis), minus(divisor, ONE)), divisor)})
        index = plus(times(Index(INT64, steps[0]), divisor), index)
    overruns = sizes[axis] % by != 0
    inside = apply("less", BOOL, index, frame.length(axis)) if overruns else TRUE

    def change(old: Node, new: Node) -> Node:
        return inside if old is test else frame.algebra.simplified(old, new)

    new = substituted(node.children, axis, index, change, may_overrun=overruns)
    term, where = new[node.args[0]], new[node.where] if node.where else TRUE
    rest = tuple(kept for old in node.over for kept in (steps if old == axis else [old]))
    total: Node = apply("where", node.dtype, where, term, constant(0, node.dtype))
    if rest:
        total = replace(node, args=(term,), over=rest, where=None if where is TRUE else where)
    program = frame.program.rewritten(lambda old, same: total if old is node else same)
    axes = tuple(kept for old in program.axes for kept in (old, *(steps if old == axis else ())))
    program = replace(program.with_copies(new, frame.program), axes=axes)
    return replace(frame, program=program)
