"""What a product's masks mean for its tiles: which terms count, and which results are wanted.

In `sum(x * w, over=(e, k), where=start <= m and m < end)`, no test varies along `k`. So each `e` is a section
of the depth, and a tile takes only the sections that some of its rows keep.
"""

from collections.abc import Sequence
from dataclasses import replace

from kgen.dtypes import BOOL
from kgen.ir.bounds import all_of
from kgen.ir.nodes import TRUE, Node, apply, conjuncts, constant, is_call, walk
from kgen.lower.bounds import span_along
from kgen.lower.limits import limits_of
from kgen.lower.nest import Fold, Nest
from kgen.lower.products import Groups, Mask, Product, factors_of, with_factors
from kgen.lower.ranges import Ranges
from kgen.target import Target


def with_mask(product: Product, nest: Nest, ranges: Ranges, target: Target) -> Product:
    """The product with its depth cut into sections, and with what its tiles can tell from its masks."""
    wanted = _wanted_where(product, nest, ranges)
    if not (product.tests or wanted):
        return product
    cut = _sections(product, nest, ranges, target)
    product = product.with_sections(cut)
    limits = limits_of(product.tests, product.depth, nest, ranges)
    if not (limits or wanted or product.unapplied):
        return product
    span = span_along(product.depth[0], product.tests, product.folds[0].args, ranges, product.depth[1:])
    share = span.usual / span.extent if span else 1
    if any(gate.axes & {*product.sections} and product.side_of(gate) is not None for gate in limits.gates):
        share /= nest.points(product.sections)  # Each row usually keeps one.
    return replace(product, mask=Mask(limits, wanted, share, _groups(product, limits.gates, nest, ranges)))


def _groups(product: Product, gates: Sequence[Node], nest: Nest, ranges: Ranges) -> Groups | None:
    for side in (side for side in product.sides if len(side) == 1 and product.sections):
        own = [gate for gate in gates if gate.axes & {*side} and gate.axes <= {*side, *product.sections}]
        for solved, other in ((side, product.sections), (product.sections, side)):
            found = limits_of(own, solved, nest, ranges)
            if len(solved) == 1 and found.start and found.stop and found.start.axes & {*other}:
                return Groups(side[0], found.start, found.stop)
    return None


def _sections(product: Product, nest: Nest, ranges: Ranges, target: Target) -> int:
    """How many of the depth's loops, outermost first, number its sections."""
    depth, tests = product.depth, product.tests
    last = max((i for i, loop in enumerate(depth) if any(loop in test.axes for test in tests)), default=-1)
    cuts = [last, last + 1]
    # Bounds on an outer loop serve where sections would be short, if both factors run along it.
    is_shared = all(depth[last] in factor.value.axes for factor in product.pairs[0])
    if not is_shared or nest.points(depth[last + 1 :]) >= target.long_section:
        cuts.reverse()
    for cut in (cut for cut in cuts if 0 <= cut < len(depth)):
        limits = limits_of(tests, depth[cut:], nest, ranges)
        skips = limits.bounds or any(gate.axes & {*depth[:cut]} for gate in limits.gates)
        if skips and nest.points(depth[cut:]) >= target.product_side:
            return cut
    return 0


def _wanted_where(product: Product, nest: Nest, ranges: Ranges) -> tuple[Node, ...]:
    """Tests that hold wherever the nest uses any of the sums, and that may fail for a whole tile."""
    needed: dict[Node, list[Node]] = {store: [] for store in nest.stores}
    for node in reversed(walk(nest.stores, product.totals.__contains__)):
        for child, tests in () if node in product.totals else _uses(node, needed[node]):
            needed[child] = [test for test in needed.get(child, tests) if test in tests]
    first, *others = (needed[total] for total in product.totals)

    def is_told_early(test: Node) -> bool:
        if any(isinstance(node, Fold) for node in walk([test])):
            return False
        is_own = test.axes <= {*product.loops} - {*product.depth}
        return is_own and any(limits_of([test], side, nest, ranges) for side in product.sides)

    return tuple(test for test in first if all(test in own for own in others) and is_told_early(test))


def _uses(node: Node, tests: list[Node]) -> list[tuple[Node, list[Node]]]:
    """Each operand of a value that is needed where these tests hold, with those under which it is."""
    if is_call(node, "where"):
        keep, yes, no = node.children
        return [
            (keep, tests),
            (yes, tests + conjuncts(keep)),
            (no, [*tests, apply("logical_not", BOOL, keep)]),
        ]
    if isinstance(node, Fold):
        outside = [test for test in tests if test.axes.isdisjoint(node.loops)]
        inside = outside + conjuncts(node.where) if node.where else outside
        return [(child, outside if child is node.where else inside) for child in node.children]
    return [(child, tests) for child in node.children]


def with_masked_factors(fold: Fold, tests: Sequence[Node], skips: bool) -> Fold:
    """The same sum, with each of these tests of its `where` also zeroing the factors that it can.

    For floats the `where` stays, since a zero times the other factor's infinity would not leave the term out.
    So it does if tiles are skipped by it.
    """
    values, masked = factors_of(fold), []
    for value, other in (values, values[::-1]):
        own = [test for test in tests if test.axes.isdisjoint(other.axes - value.axes - {*fold.loops})]
        zero = constant(0, value.dtype)
        if own and is_call(value, "where") and value.children[2] is zero:
            own, value = own + conjuncts(value.children[0]), value.children[1]
        masked.append(apply("where", value.dtype, all_of(own) if own else TRUE, value, zero))
    result = with_factors(fold, masked)
    return result if skips or values[0].dtype.is_float else replace(result, where=None)
