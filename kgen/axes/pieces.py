"""Writes an output that `stack` or `concatenate` has put together piece by piece.

    y[m, k] = where(k < size(i), a.at(i=k), b.at(j=k - size(i))) * 2
    y[m, :i] = a * 2; y[m, i:] = b * 2

Each part is then worked out only where it is used, and is read and written as any other array is.
Pieces of different lengths take a launch each, so a few light parts may stay together.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import pairwise

from kgen.axes.frame import Frame
from kgen.axes.substitution import substituted
from kgen.dtypes import INT64
from kgen.ir.algebra import ZERO, minus, over, plus, times
from kgen.ir.nodes import Apply, At, Cast, Index, Input, Node, RowOp, constant, is_call, walk
from kgen.ir.program import Output
from kgen.ir.shapes import Piece
from kgen.lang.values import by_index
from kgen.passes.costs import instructions
from kgen.target import PACK_BYTES, Target

# Measured: how much longer a choice among guarded reads takes than its instructions say, in whole packs
# and where a seam breaks them.
_GUARDED, _UNALIGNED = 1.5, 2.4


def cut_into_pieces(frame: Frame, axis: str) -> Frame:
    seams = _Seams.of(frame, axis)
    if not seams:
        return frame
    edges = _edges(frame, axis, [test.children[1] for test in seams.tests])
    size, target = frame.shapes.sizes[axis], frame.target
    step = min(abs(frame.strides[name][axis, 0]) * out.dtype.size for name, out in seams.outputs.items())
    # Stores of very short pieces would each fill a part of a sector.
    if step * size < target.piece_bytes * (len(edges) - 1):
        is_stack, run = len(edges) > size, _run(size, step, target)
        if not run or (size > target.unrolled_points and not is_stack):
            return frame
        frame = frame if is_stack else _point_by_point(frame, seams)
        edges, seams = [constant(edge) for edge in range(0, size + 1, run)], _Seams.of(frame, axis)
    edges = _quickest(frame, seams, edges, step) if seams else []
    return _cut(frame, seams, edges) if seams and len(edges) > 2 else frame


def in_whole_runs(frame: Frame, axis: str, run: Node, lead: int) -> Frame | None:
    """With each output as one piece of whole runs. It starts `lead` points early, and may end late."""
    runs = over(plus(frame.length(axis), plus(run, constant(lead - 1))), run)
    seams, start = _Seams.around(frame, axis, [Index(INT64, axis)], tests=[]), constant(-lead)
    return _cut(frame, seams, [start, plus(times(runs, run), start)], overhangs=True) if seams else None


def _run(size: int, step: int, target: Target) -> int | None:
    """How many points, `step` bytes apart, a thread takes together. It knows each one's part beforehand."""
    runs = [run for run in range(target.short_loop, 0, -1) if size % run == 0]
    packed = (run for run in runs if run == size or run * step % PACK_BYTES == 0)
    # Scattered stores are slow, but not as slow as a choice among very many parts.
    return next(packed, runs[0] if size > target.unrolled_points else None)


@dataclass(frozen=True)
class _Seams:
    axis: str
    # Each is `axis < bound`.
    tests: Collection[Node]
    # All that depends on a test, at its own place along the axis.
    nodes: Set[Node]
    outputs: Mapping[str, Output]

    @classmethod
    def of(cls, frame: Frame, axis: str) -> "_Seams | None":
        index, less = Index(INT64, axis), (node for node in frame.program.nodes if is_call(node, "less"))
        tests = [node for node in less if node.children[0] is index and node.children[1].uniform]
        return cls.around(frame, axis, tests, tests)

    @classmethod
    def around(cls, frame: Frame, axis: str, roots: Iterable[Node], tests: Iterable[Node]) -> "_Seams | None":
        """None if something reduces or moves along the axis, and would work the parts out a second time."""
        program, nodes = frame.program, set(roots)
        for node in (node for node in program.nodes if not nodes.isdisjoint(node.children)):
            if not _keeps(node, axis):
                return None
            nodes.add(node)
        outputs = {name: output for name, output in program.outputs.items() if output.value in nodes}
        return cls(axis, dict.fromkeys(tests), nodes, outputs) if outputs and frame.is_plain(axis) else None

    def within(
        self, frame: Frame, roots: Iterable[Node], index: Node, overhangs: bool = False
    ) -> dict[Node, Node]:
        """The values at an index, without the parts that it never reaches."""
        algebra = frame.algebra
        ends = algebra.range(algebra.linear(index))

        def decided(test: Node) -> bool | None:
            known = {end < algebra.value(test.children[1]) for end in ends} if test in self.tests else set()
            return known.pop() if len(known) == 1 else None

        def taken(node: Node) -> Node | None:
            holds = decided(node.children[0]) if is_call(node, "where") else None
            return None if holds is None else node.children[1 if holds else 2]

        return substituted(
            roots, self.axis, index, algebra.simplified, self.nodes.__contains__, overhangs, taken
        )


def _point_by_point(frame: Frame, seams: _Seams) -> Frame:
    """With each concatenation as a stack of its points, whose reads need no guards."""
    program = frame.program

    def is_join(node: Node) -> bool:
        return is_call(node, "where") and node.children[0] in seams.tests

    joins = [*filter(is_join, walk((output.value for output in seams.outputs.values()), is_join))]
    points = [seams.within(frame, joins, constant(i)) for i in range(frame.shapes.sizes[seams.axis])]
    stacks = {join: by_index(seams.axis, [point[join] for point in points]) for join in joins}
    stacked = program.rewritten(stacks.get)
    for point in points:
        stacked = stacked.with_copies({old: new for old, new in point.items() if old not in joins}, program)
    return replace(frame, program=stacked)


def _cut(frame: Frame, seams: _Seams, edges: Sequence[Node], overhangs: bool = False) -> Frame:
    program, axis, outputs = frame.program, seams.axis, seams.outputs
    kept = {name: output for name, output in program.outputs.items() if name not in outputs}
    strides, pieces, parts = dict(frame.strides), dict(frame.pieces), list[str]()
    copies = []
    for number, (start, end) in enumerate(pairwise(edges)):
        frame, own = _with_axis_for(frame, axis, minus(end, start), parts)
        place = plus(Index(INT64, own[0]) if own else ZERO, start)
        copies.append(
            new := seams.within(frame, (output.value for output in outputs.values()), place, overhangs)
        )
        for name, output in outputs.items():
            piece, steps = f"{name} piece {number}", dict(strides[name])
            axes = tuple(part for old in output.axes for part in (own if old == axis else [old]))
            kept[piece] = replace(output, axes=axes, value=new[output.value])
            step, outer = steps.pop((axis, 0)), pieces.get(name, Piece(name))
            strides[piece] = steps | {(part, 0): step for part in own}
            first = frame.algebra.value(start)
            limit = {(part, 0): 1 for part in own}, first, frame.shapes.sizes[axis]
            pieces[piece] = Piece(
                outer.whole, outer.start + first * step, outer.limits + (limit,) * overhangs
            )
    axes = tuple(part for old in program.axes for part in (old, *(parts if old == axis else ())))
    cut = replace(program, axes=axes, outputs=kept)
    for new in copies:
        cut = cut.with_copies(new, program)
    return replace(frame, program=cut, strides=strides, pieces=pieces)


def _keeps(node: Node, axis: str) -> bool:
    """Whether it takes its operands at its own place along the axis."""
    if isinstance(node, RowOp):
        return axis in node.kept
    return axis not in node.along if isinstance(node, At) else isinstance(node, Apply | Cast)


def _edges(frame: Frame, axis: str, bounds: Sequence[Node]) -> list[Node]:
    """Where the pieces start and end, in order."""
    value, edges = frame.algebra.value, list[Node]([ZERO])
    for bound in sorted(bounds, key=value):
        if value(edges[-1]) < value(bound) < frame.shapes.sizes[axis]:
            edges.append(bound)
    return [*edges, frame.length(axis)]


def _with_axis_for(frame: Frame, axis: str, length: Node, parts: list[str]) -> tuple[Frame, list[str]]:
    """A piece of one point needs none. Pieces of one length share theirs, so they can share a kernel."""
    size = frame.algebra.value(length)
    if size == 1:
        return frame, []
    if same := [part for part in parts if frame.shapes.sizes[part] == size]:
        return frame, same
    parts.append(frame.fresh(axis, "part", parts))
    return frame.with_axes({parts[-1]: length}), parts[-1:]


def _quickest(frame: Frame, seams: _Seams, edges: list[Node], step: int) -> list[Node]:
    """Neighbours share a piece while choosing among them hides behind memory, since a launch does not."""
    outputs, costs, parts = seams.outputs.values(), frame.costs, len(edges) - 1
    below = walk((output.value for output in outputs), lambda n: isinstance(n, Input | RowOp))
    if any(isinstance(node, RowOp) for node in below):
        return edges
    size = sum(costs.size(output.axes) * output.dtype.size for output in outputs)
    points = max(costs.size(output.axes) for output in outputs)
    is_aligned = all(frame.algebra.value(edge) * step % PACK_BYTES == 0 for edge in edges)
    choosing = costs.computing(
        points * (_GUARDED if is_aligned else _UNALIGNED) * sum(map(instructions, below))
    )

    def cycles(count: int) -> float:
        ends = map(frame.algebra.value, [*edges[:-1:count], edges[-1]])
        lengths = sorted(end - start for start, end in pairwise(ends))
        launches = sum(a != b for a, b in pairwise(lengths))
        # Where two kernels meet in a line, both may move the memory around the seam.
        moved = 2 * size + launches * frame.target.seam_bytes * size / max(
            step * frame.shapes.sizes[seams.axis], 1
        )
        return max(costs.moving(moved), choosing * count / parts) + launches * frame.target.launch_cycles

    return [*edges[: -1 : min(range(1, parts + 1), key=cycles)], edges[-1]]
