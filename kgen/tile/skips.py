"""The steps of a row for which a team need load nothing, since a mask is known to leave them out."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from kgen.dtypes import BOOL
from kgen.ir.nodes import FALSE, TRUE, Apply, Node, apply, conjuncts, is_call, rewrite, walk
from kgen.lower.bounds import ignores, span_along
from kgen.lower.nest import Fold, Nest, Read
from kgen.tile.job import Job


@dataclass(frozen=True)
class Skip:
    loop: str
    start: Node
    stop: Node
    # The masks that are false outside those bounds, and those that are true.
    false: tuple[Node, ...]
    true: tuple[Node, ...]
    # Nothing happens there at all.
    is_idle: bool = False
    # A step outside takes a shorter way. Otherwise it only skips its loads, which costs less if few steps do.
    branches: bool = False

    def outside(self, roots: Iterable[Node]) -> Mapping[Node, Node]:
        """What each value is there."""
        settled: dict[Node, Node] = dict.fromkeys(self.false, FALSE) | dict.fromkeys(self.true, TRUE)

        def change(old: Node, node: Node) -> Node:
            if isinstance(node, Apply) and is_call(node, "where", "logical_and", "logical_or", "logical_not"):
                node = apply(node.function.name, node.dtype, *node.args)
            return settled.get(old, node)

        return rewrite(roots, change, lambda node: self.loop not in node.axes)


def skip_for(job: Job, stepped: Collection[str], packed: Collection[str]) -> Skip | None:
    """A team steps along `stepped`, and a thread takes several points of `packed` at once."""
    nest = job.nest
    folds = [fold for stage in nest.stages for fold in stage]
    masks = _masks(nest, folds)
    if not masks or job.is_small or nest.cross_folds or nest.points(nest.row) < job.target.skipping_points:
        return None
    roots = [*(term for fold in folds for term in fold.terms), *nest.row_stores]
    for loop, tests in ((loop, tests) for tests in _tests(masks) for loop in stepped):
        span = span_along(loop, tests, roots, job.ranges, {*nest.row, *packed} - {loop})
        if not (span and span.is_worth_testing and span.axes <= {*nest.parallel}):
            continue
        used = {test for test, _ in span.tests}
        false = tuple(mask for mask in masks if used <= {*conjuncts(mask)})
        true = tuple(mask for mask in masks if used == {apply("logical_not", BOOL, mask)})
        skip = Skip(loop, span.start, span.stop, false, true)
        there = skip.outside(roots)
        left = [there[store] for store in nest.row_stores]
        left += [there[term] for fold in folds if not ignores(fold, there) for term in fold.terms]
        needed = walk(left, lambda node: not nest.along_row(node))
        if not any(isinstance(node, Read | Fold) and nest.along_row(node) for node in needed):
            return replace(skip, is_idle=not left, branches=not (left and span.is_data))
    return None


def _masks(nest: Nest, folds: Iterable[Fold]) -> list[Node]:
    chosen = (node.children[0] for node in nest.nodes if is_call(node, "where"))
    found = dict.fromkeys([*filter(None, (fold.where for fold in folds)), *chosen])
    return [mask for mask in found if nest.along_row(mask)]


def _tests(masks: Iterable[Node]) -> Iterator[list[Node]]:
    for mask in masks:
        yield conjuncts(mask)
        yield [apply("logical_not", BOOL, mask)]
