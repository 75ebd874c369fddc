"""Lowers a group's stages. Their sides and their taps' shifts come to name loops."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from kgen.ir.nodes import Node, RowOp
from kgen.ir.stencils import Shift, Side, Staged, Tap, shift, stages_of, unshifted
from kgen.lower.inline import Binding, Inliner


class StencilInliner(Inliner):
    def lowered(self, node: Node, bindings: Mapping[str, Binding]) -> Node:
        if isinstance(node, Staged):
            value = self.lower(node.value, self._in_place)
            sides = tuple(own for side in node.sides for own in self._sides(side))
            return Staged(node.dtype, value, sides, node.fill and self.lower(node.fill, {}))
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
    def _spread(self) -> set[str]:
        """The axes that threads share out, in any stage."""
        stages = stages_of(output.value for output in self.program.outputs.values())
        return {
            *self.program.parallel,
            *(side.axis for stage in stages if stage.taps for side in stage.sides),
        }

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
