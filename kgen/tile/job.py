"""One nest on its way to a kernel: the facts that every skeleton's planner needs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

from kgen.dtypes import INT32, INT64, DType
from kgen.formulas import alike, estimate, greatest, surely_at_most
from kgen.ir.nodes import Node, is_draw, walk
from kgen.ir.philox import WORDS
from kgen.ir.scalars import Scalars
from kgen.ir.stencils import Staged, stages_of
from kgen.lang.spec import Schedule
from kgen.lower.bounds import span_of, with_bounds
from kgen.lower.divisions import Gpu
from kgen.lower.draws import affine_part, blocks_and_rest
from kgen.lower.loops import axes_of, label_of
from kgen.lower.narrow import narrow
from kgen.lower.nest import Access, Buffer, Fold, Nest, Position, Read, Scalar, Store, renamed, where_of
from kgen.lower.ranges import Ranges
from kgen.target import Target
from kgen.tile.kernel import Kernel, Sides, Tiling
from kgen.tile.operands import TensorMap
from kgen.tile.walks import ONE_POINT, Address, Arg, Int, Patch, Walk, parts_of


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    threads: int
    integers: tuple[int, ...]
    # Why the kernel is tiled as it is, in words.
    reason: str
    job: "Job" = field(compare=False, repr=False)
    maps: tuple[TensorMap, ...] = ()


# Launches, and the bytes of each scratch buffer that they need.
Step = tuple[list[Launch], Mapping[str, int]]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def power_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


@dataclass
class Job:
    nest: Nest
    scalars: Scalars
    # The address of each argument, modulo 16. Scratch is aligned.
    misalignment: Mapping[str, int]
    schedule: Schedule
    target: Target
    # The maps that have stored factors for earlier products, and whose results still hold.
    stored: list[Nest] = field(default_factory=list, kw_only=True)
    # The most that the kernel counts up to, if it does not number the nest's points one by one.
    counts: tuple[int, ...] = ()
    # Strides up to this are written into the kernel.
    fixed_stride: int = 1
    # So are the short strides along these loops, and any index that is made of these alone.
    fixed_loops: frozenset[str] = frozenset()
    # So are the indices of these loops' windows, such as `2 * p + r - 3`.
    window_loops: frozenset[str] = frozenset()
    values: dict[Arg, int] = field(default_factory=dict)
    # Each of the nest's nodes, as the kernel has it.
    generalised: Mapping[Node, Node] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._args = {(arg.label, alike(value)): arg for arg, value in self.values.items()}
        self._labels = Counter(arg.label for arg in self.values)

    def with_nest(self, nest: Nest) -> "Job":
        return replace(self, nest=nest, counts=(), values={})

    @property
    def threads(self) -> int:
        return self.schedule.threads or self.target.threads

    def asked_side(self, loops: Iterable[str]) -> int | None:
        """What the schedule's `tile` gives for these loops together."""
        axes = {axis for loop in loops for axis in axes_of(loop)}
        sides = [side for axis, side in self.schedule.tile if axis in axes]
        return math.prod(sides) if sides else None

    def misfit(self, sides: Sides, threads: int | None = None) -> float:
        """How many doublings a tiling is from the schedule's. The nearest comes before the quickest."""
        pairs = [*((self.asked_side(loops), own) for loops, own in sides), (self.schedule.threads, threads)]
        return sum(abs(math.log2(asked / own)) for asked, own in pairs if asked and own)

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.nest.extents, self.scalars)

    @cached_property
    def folds(self) -> list[Fold]:
        return [node for node in self.nest.nodes if isinstance(node, Fold) and not node.running]

    @cached_property
    def draws(self) -> list[Node]:
        return [*filter(is_draw, self.nest.nodes)]

    def draws_along(self, loop: str | None) -> list[Node]:
        """Those whose neighbouring numbers, and so whose Philox blocks, lie along a loop."""
        return [draw for draw in self.draws if abs(affine_part(draw.children[1]).stride(loop or "")) == 1]

    @cached_property
    def stages(self) -> list[Staged]:
        return stages_of(self.nest.stores)

    @cached_property
    def points(self) -> int:
        nest = self.nest
        inner = (nest.points({*nest.parallel, *fold.axes, *fold.loops}) for fold in self.folds)
        return greatest(nest.points(nest.parallel + nest.row), *inner, 0)

    @property
    def is_small(self) -> bool:
        return estimate(self.points) < self.target.small_points

    @cached_property
    def major(self) -> list[Access]:
        """The accesses that make up most of the traffic, largest first."""
        size = self.nest.footprint
        ranked = sorted(self.nest.accesses, key=lambda access: (-size(access), isinstance(access, Read)))
        return [access for access in ranked if 16 * size(access) >= size(ranked[0])]

    @cached_property
    def index(self) -> DType:
        nest = self.nest
        reaches = (
            abs(node.offset) + sum(abs(stride) * (nest.extents[loop] - 1) for loop, stride in node.strides)
            for node in nest.nodes
            if isinstance(node, Position)
        )
        counts = (
            *(self.counts or [nest.points(nest.parallel + nest.row)]),
            *(nest.points(s.axes) for s in nest.stores),
            *nest.extents.values(),
        )
        return (
            INT32
            if all(surely_at_most(n, self.target.index_limit - 1) for n in (*reaches, *counts))
            else INT64
        )

    def arg(self, label: str, value: int) -> Arg:
        """The argument with this label and value. Planners may change its value between launches."""
        found = self._args.get((label, alike(value)))
        if found is None or self.values[found] != value:
            found = self._args[label, alike(value)] = Arg(label, self._labels[label])
            self._labels[label] += 1
            self.values[found] = value
        return found

    def number(self, label: str, value: int) -> Int:
        """An argument, unless it is 0, 1 or -1, which simplify the code that they are written into."""
        return value if abs(estimate(value)) <= 1 and abs(value) <= 1 else self.arg(label, value)

    def extent(self, loop: str) -> Arg:
        return self.arg(f"{label_of(loop)}_size", self.nest.extents[loop])

    def walk(self, loops: Iterable[str], label: str, lane_steps: tuple[str, int] | None = None) -> Walk:
        """A walk over `loops`, the last of them in `lane_steps` (a noun and a number) if given."""
        loops = tuple(loops)
        if not loops:
            return ONE_POINT
        noun, steps = lane_steps or ("size", self.nest.extents[loops[-1]])
        last = self.arg(f"{label_of(loops[-1])}_{noun}", steps)
        if len(loops) == 1:
            return Walk(loops, (), last)
        count = self.arg(label, self.nest.points(loops[:-1]) * steps)
        return Walk(loops, (*map(self.extent, loops[1:-1]), last), count)

    def in_order(self, at: Node) -> list[str]:
        """The loops of a position, so that it counts their points."""
        assert isinstance(at, Position)
        return sorted(at.axes, key=lambda loop: -at.stride(loop))

    def value(self, number: Int) -> int:
        return number if isinstance(number, int) else self.values[number]

    def launches(
        self,
        tiling: Tiling,
        *,
        blocks: int,
        threads: int,
        reason: str,
        unrolled: Iterable[str] = (),
        serial: Iterable[str] = (),
        workspace: tuple[Buffer, ...] = (),
        most_threads: int = 0,
        resident: int = 0,
    ) -> list[Launch]:
        """Narrows the nest, leaves its numbers to the launch, and cuts the grid to the limit."""
        nest = self.nest
        new = self.generalised = self._generalised(tiling, unrolled)
        tiling = _with_nodes(tiling, new)
        inner = [loop for fold in self.folds if nest.is_inner(fold) for loop in fold.loops]
        own: dict[str, Int] = {loop: nest.extents[loop] for loop in unrolled}
        own |= {loop: self.extent(loop) for loop in (*serial, *inner) if loop not in own}
        order = [*nest.parallel, *nest.row, *inner]
        stores = tuple(new[store] for store in nest.stores)
        needs = tiling.needs()
        nodes = walk([*stores, *needs.factors])
        rules = [rule for node in nodes if isinstance(node, Fold) for rule in node.reducer.rules]
        # A tensor map brings its own strides and bounds.
        computed = walk([*stores, *rules, *needs.factors, *needs.bounds], set(needs.totals).__contains__)
        addresses = [node for node in computed if isinstance(node, Address)]
        used = {part for part in parts_of((tiling, *own.values())) if isinstance(part, Arg)}
        used |= {n for a in addresses for n in (a.offset, *dict(a.strides).values()) if isinstance(n, Arg)}
        integers = [arg for arg in self.values if arg in used]
        # A whole number of clusters, whatever their size.
        most = self.target.max_blocks // self.target.max_cluster * self.target.max_cluster
        first_block = Arg("first_block", 0) if blocks > most else None
        # The pieces of an output share its buffer, and one may be read while another is written.
        writes = dict.fromkeys(node.buffer for node in stores if isinstance(node, Store))
        reads = dict.fromkeys(node.buffer for node in nodes if isinstance(node, Read))
        kernel = Kernel(
            tiling=tiling,
            threads=most_threads or threads,
            resident=resident,
            index=self.index,
            stores=stores,
            labels=tuple(renamed(nest.labels, new).items()),
            hints=tuple(item for item in renamed(nest.hints, new).items() if item[0].children),
            parallel=nest.parallel,
            row=nest.row,
            serial=tuple(sorted(own.items(), key=lambda item: order.index(item[0]))),
            reads=tuple(buffer for buffer in reads if buffer not in writes),
            writes=(*writes, *workspace),
            integers=(*integers, *([first_block] if first_block else [])),
            scalars=tuple(node for node in computed if isinstance(node, Scalar)),
            first_block=first_block,
            waits_first=self.target.starts_early
            and not needs.starts_early
            and (needs.is_brief or self.is_small),
        )
        numbers = tuple(self.values[arg] for arg in integers)
        return [
            Launch(
                kernel,
                min(most, blocks - first),
                threads,
                (*numbers, first) if first_block else numbers,
                reason,
                self,
            )
            for first in (part * most for part in range(ceil_div(blocks, most)))
        ]

    def _generalised(self, tiling: Tiling, unrolled: Iterable[str]) -> dict[Node, Node]:
        nest = self.nest
        # A tiling may have worked values out from the nest's, such as the bounds of its mask.
        derived = [part for part in parts_of(tiling) if isinstance(part, Node)]
        staged = [node for node in walk(derived) if isinstance(node, Read)] if self.window_loops else []
        owners = {access.at: access.buffer.name.split()[0] for access in reversed(nest.accesses + staged)}
        places = {read.at: nest.hints[read] for read in nest.accesses if read in nest.hints}
        in_runs = {
            (where_of(part.access), loop)
            for part in parts_of(tiling)
            if isinstance(part, Patch)
            for loop, _ in part.run
        }

        # A field's place in its record is written into the kernel anyway.
        in_records = {
            p.access.at
            for p in parts_of(tiling)
            if isinstance(p, Patch) and p.is_shared and where_of(p.access).offset == -p.start
        }

        # The parts of the indices of random numbers. Their short steps show which points share a block.
        drawn = {part for draw in self.draws for part in blocks_and_rest(draw.children[1], self.ranges)}

        def address(at: Position) -> Node:
            hint = nest.labels.get(at) or nest.hints.get(at) or ("draw" if at in drawn else None)
            owner = owners.get(at) or hint or "index"
            if hint and at not in owners and not at.axes:
                return Address(self.index, self.number(hint, at.offset), ())
            is_fixed = at not in owners and bool(at.axes) and at.axes <= self.fixed_loops | self.window_loops

            def number(label: str, value: int, fixed: bool = False) -> Int:
                return value if fixed else self.number(f"{owner}_{label}", value)

            strides = tuple(
                (
                    loop,
                    number(
                        f"{label_of(loop)}_stride" if at in owners else f"per_{label_of(loop)}",
                        stride,
                        (at, loop) in in_runs
                        or (at in drawn and abs(stride) < WORDS)
                        or (is_fixed and loop in self.window_loops)
                        or surely_at_most(
                            abs(stride),
                            self.target.window_points if loop in self.fixed_loops else self.fixed_stride,
                        ),
                    ),
                )
                for loop, stride in sorted(at.strides, key=lambda term: (-abs(term[1]), term[0]))
            )
            is_written = is_fixed or at in in_records
            # The first slab shares its kernel with the others, though its offsets are 0.
            moves = nest.slab and any(nest.slab.axis in axes_of(loop) for loop in at.axes)
            given = self.arg if moves else self.number
            offset = at.offset if is_written else given(f"{places.get(at, owner)}_offset", at.offset)
            return Address(self.index, offset, strides)

        packed = {p.loops[-1] for p in parts_of(tiling) if isinstance(p, Walk) and p.vector > 1}
        own = {*packed, *unrolled, *(nest.extents.keys() - nest.parallel)}
        gpu = None if self.target.is_cpu else Gpu(own, self.target.fast_float64)
        return narrow(replace(nest, stores=(*nest.stores, *derived)), self.scalars, address, gpu)


def _with_nodes(value: Any, new: Mapping[Node, Node]) -> Any:
    if isinstance(value, Node):
        return new[value]
    if isinstance(value, tuple):
        return tuple(_with_nodes(item, new) for item in value)
    if is_dataclass(value) and not isinstance(value, type | DType):
        return replace(value, **{f.name: _with_nodes(getattr(value, f.name), new) for f in fields(value)})
    return value


def serialised(job: Job) -> Job:
    """The nest with its row run serially, so that its outer folds are inner ones."""
    return job.with_nest(replace(job.nest, row=()))


def in_position_order(job: Job) -> Job:
    """Runs each serial fold's loops so that positions only grow, and the first of equals wins."""

    def change(old: Node, node: Node) -> Node:
        if not (isinstance(node, Fold) and node.reducer.ordered) or job.nest.is_outer(old):
            return node
        at = node.args[-1]
        assert isinstance(at, Position)
        return replace(node, loops=tuple(sorted(node.loops, key=lambda loop: -at.stride(loop))))

    return job.with_nest(job.nest.rewritten(change))


def with_bounded_loops(job: Job) -> Job:
    """Each serial fold runs only within the bounds of its mask, along a loop that is too long to unroll."""
    inner = filter(job.nest.is_inner, job.folds)
    spans = {
        fold: span for fold in inner if (span := span_of([fold], job.ranges, job.target.unrolled_points))
    }
    return job.with_nest(with_bounds(job.nest, spans)) if spans else job
