"""Plans a nest of stages for the CPU. A thread takes a tile, and works each stage out a line at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import UINT8
from kgen.ir.nodes import Apply, Node, walk
from kgen.ir.stencils import Staged, Tap, is_tap
from kgen.lower.loops import label_of
from kgen.lower.nest import Fold, Position, Store
from kgen.lower.stencils import with_converted_stages, with_exact_floats
from kgen.schedule.loops import grouping_rounds
from kgen.tile.boxes import Boxes
from kgen.tile.byte_pairs import are_extrema_of_bytes
from kgen.tile.halos import Extent, Layout, SharedTile
from kgen.tile.job import Job, Launch, ceil_div, in_position_order
from kgen.tile.kernel import Tiling
from kgen.tile.stages import Siblings, Stages
from kgen.tile.walks import Walk

# Starting a line costs as much as moving this many bytes, and a tile as much as this many lines.
_LINE, _TILE = 512, 8
# A tile is doubled only if its points then cost this much less.
_GAIN = 0.985
# So many tiles keep any number of threads about equally busy.
_FEWEST_TILES = 32
_VECTOR_BYTES = 64
# A window of up to this many batches is one chain of additions.
_CHAINED_BATCHES = 4
# A fold whose term has many operations, such as a median's, counts as a point for each so many.
_POINT_OPERATIONS = 16


@dataclass(frozen=True)
class Rolled:
    """The loops of a fold that go around the line, as it is too wide to unroll."""

    loops: tuple[str, ...]
    # If not 0, so many steps of the first go into a fresh state, which keeps a long sum accurate.
    batch: int


@dataclass(frozen=True)
class Lines:
    """Fills some tiles, or with none stores the results."""

    tiles: tuple[SharedTile, ...]
    layout: Layout
    box: tuple[Extent, ...]
    # Whether packed channels are all treated alike, so that lanes run over the elements of a line.
    is_flat: bool
    lanes: int
    # Whether it takes bytes to bytes by minima and maxima alone.
    in_bytes: bool
    wide: tuple[tuple[Node, Rolled], ...]


@dataclass(frozen=True)
class StencilLoops(Tiling):
    steps: Walk
    # The points of a tile along each loop.
    tile: tuple[tuple[str, int], ...]
    # Those along which every stage has just the tile's own point.
    batch: tuple[str, ...]
    # In running order, with the results last.
    phases: tuple[Lines, ...]
    bytes: int
    # The most lanes whose states are kept at once.
    most_lanes: int

    @property
    def tiles(self) -> list[SharedTile]:
        return [tile for phase in self.phases for tile in phase.tiles]


def plan_stencil_loops(job: Job) -> list[Launch]:
    job = job.with_nest(with_exact_floats(job.nest, job.ranges))
    job = in_position_order(job.with_nest(with_converted_stages(job.nest)))
    windows = frozenset(loop for fold in job.folds for loop in fold.loops)
    return _Planner(replace(job, fixed_loops=windows, fixed_stride=job.target.short_loop)).launches()


class _Planner:
    def __init__(self, job: Job) -> None:
        self.job, self.extents, self.stages = job, job.nest.extents, Stages(job)
        self.order = self.stages.siblings()
        self._uses = [
            (own, [1] * len(self.stages.layout(own).sides), self._sources(own)) for own in self.order
        ]
        self.is_threaded = job.points >= job.target.threaded_points

    def _sources(self, siblings: Siblings) -> set[Staged]:
        return {node.source for node in walk(self.stages.roots(siblings), is_tap) if isinstance(node, Tap)}

    def _counts(self, tile: Mapping[str, int]) -> dict[str, int]:
        return {loop: ceil_div(self.extents[loop], length) for loop, length in tile.items()}

    def _cost(self, tile: Mapping[str, int]) -> float:
        """Of all the tiles, in bytes. Those at the far ends are cut short."""
        stages, target, counts = self.stages, self.job.target, self._counts(tile)
        boxes, tiles = Boxes(stages, tile, self._uses), math.prod(counts.values())
        total = tiles * _TILE * _LINE
        for stage, box in (*boxes.of.items(), (None, boxes.results)):
            layout = stages.layouts[stage] if stage else stages.results
            lengths = [
                counts[side.along] * (n - tile[side.along] * side.scale)
                + self.extents[side.along] * side.scale
                if side.along
                else n
                for side, (_, n) in zip(layout.sides, box, strict=True)
            ]
            again = math.prod(n for loop, n in counts.items() if all(s.along != loop for s in layout.sides))
            line = math.prod(lengths[layout.line :]) * (stages.dtypes[stage].size if stage else 0)
            starts = counts.get(layout.lane.along or "", 1) * _LINE
            total += again * math.prod(lengths[: layout.line]) * (line + starts)
        # Beyond the cache's size, and with too few tiles to share out, everything takes longer.
        crowding = max(boxes.shared_bytes / target.cached_tile_bytes, 1)
        idling = 1 + self.is_threaded * max(_FEWEST_TILES / tiles - 1, 0) / 8
        return math.inf if boxes.shared_bytes > 2 * target.stencil_bytes else total * crowding * idling

    def _best(self) -> dict[str, int]:
        """It doubles the side that gains most, while any gains."""
        tile = {side.axis: 1 for side in self.stages.results.sides if side.along}
        cost = self._cost(tile)
        while longer := [{**tile, loop: 2 * n} for loop, n in tile.items() if n < self.extents[loop]]:
            least, best = min(((self._cost(own), own) for own in longer), key=lambda pair: pair[0])
            if not least < _GAIN * cost:
                break
            tile, cost = best, least
        return tile

    def launches(self) -> list[Launch]:
        job, stages, tile = self.job, self.stages, self._best()
        boxes, counts, batch = Boxes(stages, tile, self._uses), self._counts(tile), stages.batch(tile)

        def lines(siblings: Siblings) -> Lines:
            layout, roots = stages.layout(siblings), stages.roots(siblings)
            box = stages.placed(layout.sides, boxes.of[siblings[0]] if siblings else boxes.results, batch)
            tiles = (SharedTile(s, stages.dtypes[s], layout, box, None, boxes.offsets[s]) for s in siblings)
            dtypes = [stages.dtypes[stage] for stage in (*siblings, *self._sources(siblings))]
            dtypes += [store.buffer.dtype for store in stages.stores if not siblings]
            lanes = _VECTOR_BYTES // min(dtype.size for dtype in dtypes)
            # The compiler leaves the last vector of strided taps to scalar code anyway.
            is_strided = any(
                stages.layouts[s].lane.scale > layout.lane.scale for s in self._sources(siblings)
            )
            lanes = 1 if is_strided else lanes
            values = [root.value if isinstance(root, Store) else root for root in roots]
            in_bytes = {*dtypes} == {UINT8} and are_extrema_of_bytes(job, values)
            wide = tuple(self._wide(roots, layout))
            return Lines(
                tuple(tiles), layout, box, self._is_flat(siblings), lanes, in_bytes and not wide, wide
            )

        radices = tuple(job.arg(f"{label_of(loop)}_tiles", count) for loop, count in counts.items())
        loaded = [(stage,) for stage in job.stages if not stage.taps]
        tiling = StencilLoops(
            steps=Walk(tuple(counts), radices[1:], job.arg("tiles", math.prod(counts.values()))),
            tile=tuple(tile.items()),
            batch=batch,
            phases=tuple(map(lines, [*loaded, *self.order])),
            bytes=boxes.shared_bytes,
            most_lanes=max(job.target.lanes_across // 4, _VECTOR_BYTES),
        )
        return job.launches(
            tiling,
            blocks=1,
            threads=1 + self.is_threaded,
            reason="A thread takes a tile, and keeps each stage in the cache with its halo.",
            unrolled=job.fixed_loops,
        )

    def _is_flat(self, siblings: Siblings) -> bool:
        layout, extents = self.stages.layout(siblings), self.extents
        line = [side.axis for side in layout.sides[layout.line :]]

        def strides(node: Node) -> list[int]:
            if isinstance(node, Position):
                return [node.stride(loop) for loop in line]
            assert isinstance(node, Tap)
            own, shifts = (
                self.stages.layouts[node.source],
                dict(zip(node.source.sides, node.shifts, strict=True)),
            )
            sides = own.sides[own.line :]
            units = [math.prod(extents[s.axis] for s in sides[i + 1 :]) for i in range(len(sides))]
            pairs = list(zip(sides, units, strict=True))
            return [sum(dict(shifts[side].steps).get(loop, 0) * n for side, n in pairs) for loop in line]

        def is_even(node: Node) -> bool:
            own = strides(node)
            is_stepped = all(a == b * extents[x] for a, b, x in zip(own, own[1:], line[1:], strict=False))
            if isinstance(node, Position):
                # A stage that is worked out clamps its indices.
                return is_stepped and not (any(own) and siblings and siblings[0].taps)
            assert isinstance(node, Tap)
            rows, shifts = (
                self.stages.layouts[node.source].rows,
                zip(node.source.sides, node.shifts, strict=True),
            )
            return is_stepped and not any(x in line for s, i in shifts if s in rows for x, _ in i.steps)

        nodes = walk(self.stages.roots(siblings), is_tap)
        return len(line) > 1 and all(is_even(node) for node in nodes if isinstance(node, Position | Tap))

    def _wide(self, roots: Sequence[Node], layout: Layout) -> Iterator[tuple[Node, Rolled]]:
        """A vectorised loop can hold no other loop, and only so much unrolled code."""
        line, unrolled = {side.axis for side in layout.sides[layout.line :]}, dict[Fold, float]()
        for fold in walk(roots, is_tap):
            if not isinstance(fold, Fold) or fold.axes.isdisjoint(line):
                continue
            below = walk(fold.children, is_tap)
            inside = max(
                (unrolled.get(n, 1) for n in below if isinstance(n, Fold) and n.axes & {*fold.loops}),
                default=1,
            )
            operations = sum(isinstance(n, Apply) and not n.axes.isdisjoint(fold.loops) for n in below)
            inside = max(inside, operations // _POINT_OPERATIONS)
            rolled = (
                [*fold.loops] if fold.reducer.ordered else sorted(fold.loops, key=lambda x: -self.extents[x])
            )
            while rolled and inside * self.extents[rolled[-1]] <= self.job.target.unrolled_window:
                inside *= self.extents[rolled.pop()]
            unrolled[fold] = math.inf if rolled else inside
            if rolled:
                yield fold, Rolled(tuple(rolled), self._batch(fold, rolled[0]))

    def _batch(self, fold: Fold, loop: str) -> int:
        most, points = self.job.target.batch_steps, self.job.nest.points(fold.loops)
        if points <= _CHAINED_BATCHES * most or not grouping_rounds(fold.reducer):
            return 0
        return int(ceil_div(most * self.extents[loop], points))
