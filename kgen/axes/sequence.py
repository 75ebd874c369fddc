"""The changes to a Program's axes, in the order that they are made."""

from collections.abc import Sequence

from kgen.axes.frame import Frame
from kgen.axes.pieces import cut_into_pieces
from kgen.axes.residues import solve_residues, with_whole_residues
from kgen.axes.splits import join_same_axes, split_divided_axes
from kgen.ir.algebra import division_of
from kgen.ir.nodes import Apply, Index, Node, Param, walk


def with_true_axes(given: Frame, joined: Sequence[str]) -> Frame:
    """`joined` has the axes along which `stack` and `concatenate` have put values."""
    program = given.program
    dividends = [division.dividend for division in map(division_of, program.nodes) if division]
    divided = {n.axis for n in walk(dividends, lambda n: not isinstance(n, Apply)) if isinstance(n, Index)}
    if not (divided or joined) or not all(given.shapes.sizes[axis] for axis in program.axes):
        return given
    frame = solve_residues(split_divided_axes(with_whole_residues(given.simplified())))
    for axis in joined:
        frame = cut_into_pieces(frame, axis) if axis in frame.program.axes else frame
    if frame.program is program:
        return given
    frame = join_same_axes(frame, divided)
    # A plan is kept for other values of the floats, so it may rely on no new integer that one decides.
    return frame if _decided_by_floats(frame) <= _decided_by_floats(given) else given


def _decided_by_floats(frame: Frame) -> set[Node]:
    """The integers and bools that the host works out from floats that params decide."""
    varying: set[Node] = set()
    for node in frame.program.nodes:
        if isinstance(node, Param) or not varying.isdisjoint(node.children):
            varying.add(node)
    integers = (node for node in varying if node.uniform and not node.dtype.is_float)
    return {node for node in integers if any(c in varying and c.dtype.is_float for c in node.children)}
