"""What each value waits for: the order of statements, and what can stand ahead of a loop."""

from collections.abc import Callable, Collection, Iterable, Sequence

from kgen.ir.nodes import Node
from kgen.lower.nest import Fold


def invariants(
    roots: Iterable[Node], loops: Collection[str], is_known: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """The largest values under the roots that stay the same along `loops`. One that is known needs none."""
    found: dict[Node, None] = {}
    seen = set()
    pending = [(root, frozenset(loops)) for root in reversed(list(roots))]
    while pending:
        node, bound = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if node.axes.isdisjoint(bound):
            found[node] = None
        elif not is_known(node):
            inner = bound.union(node.loops) if isinstance(node, Fold) else bound
            pending += [(child, inner) for child in reversed(node.children)]
    return list(found)


def operands(node: Node, is_known: Callable[[Node], bool] = lambda _: False) -> Sequence[Node]:
    """What must be known before a value's own statement. For a fold, before its loops."""
    return invariants(node.children, node.loops, is_known) if isinstance(node, Fold) else node.children


def schedule(roots: Iterable[Node], stop: Callable[[Node], bool]) -> list[Node]:
    """The values that the roots need, operands first, short of those that `stop`."""
    done: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, entered = pending.pop()
        if entered:
            done[node] = None
        elif node not in done and not stop(node):
            pending += [(node, True), *((operand, False) for operand in reversed(operands(node, stop)))]
    return list(done)


def with_siblings_together(order: Sequence[Node]) -> list[Node | list[Fold]]:
    """Folds over the same loops that do not wait for each other become one step, after their operands."""
    levels: dict[Node, int] = {}
    siblings: dict[tuple[object, ...], list[Fold]] = {}
    for node in order:
        levels[node] = max((levels.get(operand, 0) for operand in operands(node)), default=0)
        if isinstance(node, Fold):
            levels[node] += 1
            siblings.setdefault((levels[node], node.loops, node.bounded, node.bounds), []).append(node)
    if any(len(folds) > 1 for folds in siblings.values()):
        order = sorted(order, key=lambda node: (levels[node], not isinstance(node, Fold)))
    groups = {folds[0]: folds for folds in siblings.values()}
    return [groups[n] if isinstance(n, Fold) else n for n in order if n in groups or not isinstance(n, Fold)]
