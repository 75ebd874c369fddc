"""A Program with what its axes are in one call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from kgen.dtypes import INT64
from kgen.ir.algebra import Algebra
from kgen.ir.nodes import Node, Size
from kgen.ir.program import Program
from kgen.ir.scalars import Scalars
from kgen.ir.shapes import PART, Dim, Piece, Shapes
from kgen.passes.costs import Costs
from kgen.target import Target


@dataclass(frozen=True)
class Frame:
    program: Program
    shapes: Shapes
    scalars: Scalars
    target: Target
    # Of each input and output, along each dimension of its axes.
    strides: Mapping[str, Mapping[Dim, int]]
    # For each output that is a piece of one of the call's: where it lies.
    pieces: Mapping[str, Piece] = field(default_factory=dict)
    atomic: bool = False

    @cached_property
    def costs(self) -> Costs:
        lengths, contiguous = self.shapes.lengths, {}
        for name, strides in self.strides.items():
            moving = {dim: abs(step) for dim, step in strides.items() if step and lengths[dim[0]][dim[1]] > 1}
            if moving:
                contiguous[name] = min(moving, key=moving.__getitem__)[0]
        return Costs(self.shapes, self.scalars, self.target, contiguous, self.atomic)

    @cached_property
    def algebra(self) -> Algebra:
        return Algebra(self.scalars)

    def is_plain(self, axis: str) -> bool:
        """Whether it is one dimension, which `...` and the axis that `axis=` places need not be."""
        return len(self.shapes.lengths[axis]) == 1

    def length(self, axis: str) -> Node:
        """In terms of the spec's own axes."""
        return self.scalars.spelt(Size(INT64, axis))

    def fresh(self, axis: str, role: str, taken: Iterable[str] = ()) -> str:
        """The name of a new axis that is a part of this one."""
        stem, used = f"{axis.partition(PART)[0]}{PART}{role}", {*self.program.axes, *taken}
        return next(name for n in range(len(used) + 1) if (name := f"{stem}{n + 1 if n else ''}") not in used)

    def with_axes(self, lengths: Mapping[str, Node]) -> "Frame":
        """With these lengths for new axes, which its Program is yet to use."""
        sizes = {axis: self.scalars.integer(length) for axis, length in lengths.items()}
        shapes = Shapes({**self.shapes.lengths, **{axis: (size,) for axis, size in sizes.items()}}, {})
        scalars = replace(self.scalars, sizes=shapes.sizes, defined={**self.scalars.defined, **lengths})
        return replace(self, shapes=shapes, scalars=scalars)

    def simplified(self) -> "Frame":
        program = self.program.rewritten(self.algebra.simplified)
        return self if program is self.program else replace(self, program=program)
