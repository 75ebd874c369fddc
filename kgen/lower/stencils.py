"""Lowers a group's stages. Their sides and their taps' shifts come to name loops."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property

from kgen.dtypes import FLOAT32
from kgen.ir.nodes import Apply, Cast, Const, Node, RowOp, apply, cast, is_call
from kgen.ir.ranges import within
from kgen.ir.stencils import Shift, Side, Staged, Tap, is_tap, shift, stages_of, unshifted
from kgen.lower.inline import Binding, Inliner
from kgen.lower.nest import Fold, Nest
from kgen.lower.ranges import Ranges


class StencilInliner(Inliner):
    def lowered(self, node: Node, bindings: Mapping[str, Binding]) -> Node:
        if isinstance(node, Staged):
            value = self.lower(node.value, self._in_place)
            sides = tuple(own for side in node.sides for own in self._sides(side))
            return Staged(
                node.dtype, value, sides, node.fill and self.lower(node.fill, {}), self._stages.index(node)
            )
        if isinstance(node, Tap):
            source = self.lower(node.source, {})
            assert isinstance(source, Staged)
            return Tap(
                node.dtype, source, tuple(s for index in node.shifts for s in self._shifts(index, bindings))
            )
        return super().lowered(node, bindings)

    def needs_own_loops(self, node: RowOp) -> bool:
        return not self._spread.isdisjoint(node.over)

    @cached_property
    def _in_place(self) -> dict[str, Binding]:
        return self.identity(self.program.axes)

    @cached_property
    def _stages(self) -> list[Staged]:
        return stages_of(output.value for output in self.program.outputs.values())

    @cached_property
    def _spread(self) -> set[str]:
        """The axes that threads share out, in any stage."""
        return {*self.program.parallel, *(side.axis for s in self._stages if s.taps for side in s.sides)}

    def _sides(self, side: Side) -> Iterator[Side]:
        own = self.loops([side.axis])
        for loop, along in zip(
            own, self.loops([side.along]) if side.along else [None] * len(own), strict=True
        ):
            yield replace(side, axis=loop, along=along)

    def _shifts(self, index: Shift, bindings: Mapping[str, Binding]) -> list[Shift]:
        """Only an axis that is not shifted may have several loops."""
        loops = {axis: [loop for at in bindings[axis].indices for loop in at.axes] for axis, _ in index.steps}
        if several := next((own for own in loops.values() if len(own) > 1), None):
            return list(map(unshifted, several))
        return [shift(((loops[axis][0], step) for axis, step in index.steps), index.offset)]


def with_exact_floats(nest: Nest, ranges: Ranges) -> Nest:
    """Converts taps to float32 before their arithmetic, where that is exact. Windows share their taps."""

    @cache
    def exact(node: Node) -> Node | None:
        if not within(ranges(node), FLOAT32.exact_integers):
            return None
        if isinstance(node, Tap | Const):
            return cast(node, FLOAT32)
        # Any other product could give -0.
        is_square = is_call(node, "multiply") and len({*node.children}) == 1
        if not (isinstance(node, Apply) and (is_square or is_call(node, "add", "subtract", "abs"))):
            return None
        args = [arg for arg in map(exact, node.args) if arg]
        return apply(node.function.name, FLOAT32, *args) if len(args) == len(node.args) else None

    def change(_: Node, node: Node) -> Node:
        converts = isinstance(node, Cast) and node.to is FLOAT32 and node.value.dtype.is_int
        return (converts and not windows.isdisjoint(node.axes) and exact(node.children[0])) or node

    windows = {loop for node in nest.nodes if isinstance(node, Fold) for loop in node.loops}
    return nest.rewritten(change)


def with_converted_stages(nest: Nest) -> Nest:
    """Converts an integer stage to float32 once, if every tap of it would be converted."""
    others = (node for node in nest.nodes if not (isinstance(node, Cast) and node.to is FLOAT32))
    kept = {tap.source for node in others for tap in node.children if isinstance(tap, Tap)}

    def change(old: Node, node: Node) -> Node:
        if isinstance(node, Staged) and node.dtype.is_int and old not in kept:
            return replace(
                node,
                dtype=FLOAT32,
                value=cast(node.value, FLOAT32),
                fill=node.fill and cast(node.fill, FLOAT32),
            )
        if isinstance(node, Tap):
            return replace(node, dtype=node.source.dtype)
        is_done = isinstance(node, Cast) and is_tap(node.value) and node.value.dtype is node.to
        return node.children[0] if is_done else node

    return nest.rewritten(change)
