"""Tries a mask that gives no bounds on each step of a sweep, once for all the matrices that share it."""

from dataclasses import dataclass, replace

from kgen.dtypes import BOOL, UINT8
from kgen.ir.bounds import all_of
from kgen.ir.nodes import Node, cast
from kgen.ir.products import axes_of
from kgen.lower.limits import Limits
from kgen.lower.nest import Buffer, Fold, Nest, Read, Store, position
from kgen.lower.reductions import builtin, finished
from kgen.lower.splits import dense_position
from kgen.lower.sweeps import Chained
from kgen.tile.job import Job, Step, ceil_div
from kgen.tile.kernel import Moves, Tiling
from kgen.tile.walks import WARP, Walk

# The loops over the tiles of rows and over their steps. No axis can have these names.
ROW_TILE, STEP = "row-tile#0", "column-tile#0"


@dataclass(frozen=True)
class Marks(Tiling):
    """A warp marks one step as empty, partial or full."""

    test: Node
    tile: tuple[int, int]
    tiles: Walk
    rows: Walk
    columns: Walk

    def moves(self) -> Moves:
        return Moves(True, True, {}, skips=True)


def is_worth_marking(job: Job, chained: Chained, limits: Limits) -> bool:
    nest, target = job.nest, job.target
    pairs = nest.points(chained.batch + chained.rows + chained.columns)
    own = nest.points(_batch(chained) + _rows(chained) + chained.columns)
    return bool(limits.unsolved) and pairs >= max(target.marked_pairs, own * target.marked_reuse)


def _batch(chained: Chained) -> tuple[str, ...]:
    return tuple(loop for loop in chained.batch if loop in axes_of(chained.tests))


def _rows(chained: Chained) -> tuple[str, ...]:
    return () if axes_of(chained.tests).isdisjoint(chained.rows) else chained.rows


def plan_marks(job: Job, chained: Chained, tile: tuple[int, int], tag: str) -> tuple[Step, Read]:
    """Its launch, and the read of a tile's first mark."""
    rows, test, old = _rows(chained), all_of(chained.tests), job.nest
    counts = {
        ROW_TILE: ceil_div(old.points(rows), tile[0]),
        STEP: ceil_div(old.points(chained.columns), tile[1]),
    }
    loops = (*_batch(chained), *[ROW_TILE] * bool(rows), STEP)
    nest = Nest({**old.extents, **counts}, loops, rows + chained.columns, (), old.labels, hints=old.hints)
    buffer, at = Buffer(f"marks {tag}", UINT8), dense_position(nest, loops)
    found = finished(Fold(BOOL, builtin("any", (BOOL,)), nest.row, (test,)))
    job = job.with_nest(replace(nest, stores=(Store(UINT8, buffer, at, cast(found, UINT8)),)))
    job = replace(
        job,
        counts=(
            nest.points(loops) * WARP,
            nest.points(rows) + tile[0],
            nest.points(chained.columns) + tile[1],
        ),
    )
    tiling = Marks(
        test=test,
        tile=(tile[0] if rows else 1, tile[1]),
        tiles=job.walk(loops, "tiles"),
        rows=job.walk(rows, "rows"),
        columns=job.walk(chained.columns, "columns"),
    )
    launches = job.launches(
        tiling,
        blocks=ceil_div(nest.points(loops) * WARP, job.target.threads),
        threads=job.target.threads,
        reason="The mask gives no bounds, so a warp finds out whether each step is empty, partial or full.",
    )
    first = position(0, (term for term in at.strides if term[0] != STEP))
    return (launches, {}), Read(UINT8.computed, buffer, first)
