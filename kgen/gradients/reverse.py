"""Reverse-mode differentiation, from a Program to a Program.

y = sum(where(x > 0, sqrt(x), 0) * w, over=k)
grad_x = where(x > 0, grad_y * w * 0.5 / sqrt(x), 0)
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kgen.gradients.adjoints import Adjoint, added
from kgen.gradients.bins import bins_of, through_bins
from kgen.gradients.inverses import inverse_of
from kgen.gradients.moves import summed_by_index, through_at, through_put
from kgen.gradients.pointwise import through_call
from kgen.gradients.readers import Inverse
from kgen.gradients.rows import through_ordering, through_reduction
from kgen.gradients.scans import in_built_ins, through_reducer, through_scan
from kgen.gradients.softmaxes import normalisers, row_is_used, steadying_values
from kgen.gradients.tape import Axes, Share
from kgen.ir.nodes import Apply, At, Cast, Node, Ordering, Put, Reduce, Reducer, Scan, is_call, rewrite, walk


@dataclass
class Reverse:
    axes: Axes
    inverses: Mapping[At, Inverse] = field(default_factory=dict)
    # The adjoint of each value that has one.
    adjoints: dict[Node, Adjoint] = field(default_factory=dict)
    steadying: set[Node] = field(default_factory=set)

    def run(self, seeds: Sequence[Share], leaves: Sequence[Node]) -> dict[Node, Adjoint]:
        """From the adjoints of some values to those of the leaves that they depend on."""
        roots = [root for root, *_ in seeds]
        nodes, active = walk(roots), set(leaves)
        self.steadying = steadying_values(roots)
        for node in nodes:
            passes = node.dtype.is_float and not is_call(node, "stop_gradient") and node not in self.steadying
            if passes and not active.isdisjoint(node.children):
                active.add(node)
        self._uses = Counter([*roots, *(child for node in nodes for child in node.children)])
        self._shortcuts: dict[Node, tuple[Adjoint, frozenset[str]]] = {}
        shares = defaultdict[Node, list[Adjoint]](list)

        def hand(operand: Node, adjoint: Adjoint, axes: frozenset[str]) -> None:
            if operand in active and not adjoint.is_zero:
                shares[operand].append(summed_by_index(adjoint, self.axes.in_order(axes - operand.axes)))

        for seed in seeds:
            hand(*seed)
        for node in reversed(nodes):
            if own := [share for share in shares.pop(node, []) if not share.is_zero]:
                self.adjoints[node] = adjoint = added(own)
                for share in self._through(node, adjoint) if node not in leaves else ():
                    hand(*share)
        return {leaf: self.adjoints[leaf] for leaf in leaves if leaf in self.adjoints}

    def _through(self, node: Node, adjoint: Adjoint) -> Iterator[Share]:
        adjoint = adjoint.where(row_is_used(node, self.steadying), soft=True)
        match node:
            case Cast():
                yield node.value, adjoint.converted(node.value.dtype), node.axes
            case Apply():
                for position, own in through_call(node, adjoint):
                    shortcut = self._shortcuts.get(node) if position == 1 else None
                    yield node.args[position], *(shortcut or (own, node.axes))
            case At():
                yield from through_at(
                    node, adjoint, self.inverses.get(node) or inverse_of(node, self.axes, None)
                )
            case Put():
                yield from through_put(node, adjoint)
            case Ordering():
                yield from through_ordering(node, adjoint, self.axes)
            case Scan():
                yield from through_scan(node, adjoint, self._of_rule)
            case Reduce() if isinstance(node.how, Reducer) and bins_of(node):
                yield from through_bins(node, adjoint, self._of_rule, self.axes)
            case Reduce() if isinstance(node.how, Reducer):
                yield from through_reducer(node, adjoint, self._of_rule)
            case Reduce():
                for user, own in normalisers(node, adjoint, self._uses) if node.how == "sum" else ():
                    self._shortcuts[user] = own, node.axes
                yield from through_reduction(node, adjoint)

    def _of_rule(self, seeds: Sequence[tuple[Node, Adjoint]], leaves: Sequence[Node]) -> dict[Node, Adjoint]:
        floats = [leaf for leaf in leaves if leaf.dtype.is_float]
        return Reverse(self.axes).run([(root, adjoint, frozenset()) for root, adjoint in seeds], floats)


def with_plain_reducers(roots: Sequence[Node]) -> dict[Node, Node]:
    """Each node, with the built-in reductions in place of any reducer that is made of them."""

    def change(_: Node, node: Node) -> Node:
        is_own = isinstance(node, Reduce) and isinstance(node.how, Reducer) and node.dtype.is_float
        return (isinstance(node, Reduce) and is_own and in_built_ins(node)) or node

    return rewrite(roots, change)
