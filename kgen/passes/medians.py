"""Writes the median of a small window as minima and maxima.

Each column is sorted first, as a stage that neighbouring windows share, and then each row. After that,
few elements can still be the median. Only the exchanges that lead to it remain in the graph.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from kgen.ir.nodes import Node, Ordering, apply
from kgen.ir.orders import median_of
from kgen.ir.stencils import Shift, Side
from kgen.passes.costs import Costs
from kgen.passes.sliding import slide_of, tap_of


def median_by_exchanges(node: Ordering, sides: Mapping[str, Side], lane: str, costs: Costs) -> Node:
    """`sides` has each axis around it, and `lane` is the results' last."""
    (tap,), over = node.args, sorted(costs.shapes.spanning(node.over))
    slides = {axis: found for axis in over if (found := slide_of(node, axis, sides))}
    across = next((axis for axis, (base, _) in slides.items() if sides[base].along == lane), None)
    each = (
        [(axis, Shift((), i)) for i in range(1 if axis == across else costs.size([axis]))] for axis in over
    )
    columns = [_sorted([tap_of(tap, (), dict(place)) for place in product(*each)])]
    if across:
        (base, step), own = slides[across], tuple(sides[axis] for axis in sorted(columns[0][0].axes))
        shifts = ({base: Shift(((base, 1),), step * i)} for i in range(costs.size([across])))
        columns = [[tap_of(rank, own, place) for rank in columns[0]] for place in shifts]
    rows = [_sorted(row) for row in zip(*columns, strict=True)]
    height, width = len(rows), len(columns)
    lower, upper, below, candidates = (height * width - 1) // 2, height * width // 2, 0, []
    for i, j in product(range(height), range(width)):
        if height * width - (height - i) * (width - j) < lower:
            below += 1
        elif (i + 1) * (j + 1) - 1 <= upper:
            candidates.append(rows[i][j])
    middle = _sorted(candidates)
    # Minima and maxima pass NaN on, and the median depends on every element.
    return median_of(middle[lower - below], middle[upper - below], middle[upper - below], node.dtype)


def _sorted(values: Sequence[Node]) -> list[Node]:
    found = list(values)
    for i, j in _exchanges(len(found)):
        pair = found[i], found[j]
        found[i], found[j] = (apply(name, pair[0].dtype, *pair) for name in ("minimum", "maximum"))
    return found


def _exchanges(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
    for run in (1 << level for level in range((count - 1).bit_length())):
        for gap in (run >> level for level in range(run.bit_length())):
            for first in range(gap % run, count - gap, 2 * gap):
                lows = range(first, min(first + gap, count - gap))
                yield from ((i, i + gap) for i in lows if i // (2 * run) == (i + gap) // (2 * run))
