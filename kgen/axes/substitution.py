"""Puts an index in the place of an axis, as `.at` does, but right down to the values that are read."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from kgen.ir.nodes import Apply, At, Cast, Index, Node, RowOp, constant, rewrite


def substituted(
    roots: Iterable[Node],
    axis: str,
    index: Node,
    change: Callable[[Node, Node], Node],
    enters: Callable[[RowOp], bool] = lambda _: False,
    may_overrun: bool = False,
    taken: Callable[[Node], Node | None] = lambda _: None,
) -> dict[Node, Node]:
    """Each node under the roots, and what it becomes. `change` sees each that is made anew, as in `rewrite`.

    A row that it `enters` is worked out again at that index. Any other is read there. `taken` gives the
    branch of a choice that the index always takes, and the other is never looked at.
    """

    inside: dict[Node, Node] = {}

    def is_read(node: Node) -> bool:
        if isinstance(node, At):
            return (
                axis not in node.along and axis in node.value.axes and not index.axes.isdisjoint(node.along)
            )
        if isinstance(node, RowOp):
            return not (enters(node) and {*node.over, *node.into}.isdisjoint({axis, *index.axes}))
        return not isinstance(node, Apply | Cast | Index)

    def moved(old: Node, node: Node) -> Node:
        if axis not in old.axes:
            return old
        if branch := taken(old):
            inside.update(substituted([branch], axis, index, change, enters, may_overrun, taken))
            return inside[branch]
        if isinstance(old, Index):
            return index
        if is_read(old):
            return At(old.dtype, old, (axis,), (index,), constant(0, old.dtype) if may_overrun else None)
        if isinstance(old, At) and isinstance(node, At) and axis in old.along:
            node = replace(node, value=old.value)
        return change(old, node)

    new = rewrite(roots, moved, lambda node: axis not in node.axes or is_read(node) or bool(taken(node)))
    return inside | new
