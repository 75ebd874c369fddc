"""Plans the search of sorted rows for the place where each bin starts."""

from dataclasses import dataclass

from kgen.schedule.orders import Order, Ordering
from kgen.tile.job import Step, ceil_div
from kgen.tile.kernel import Moves, Tiling
from kgen.tile.walks import Int


@dataclass(frozen=True)
class Starts(Tiling):
    """A block finds the stretch of a row that holds a tile of bins, and its threads bisect only that."""

    order: Order
    each: int
    tiles: Int

    def moves(self) -> Moves:
        return Moves(takes_rows=True, stores=True, workspace={}, skips=True)


def plan_starts(ordering: Ordering) -> Step:
    job, threads = ordering.job, ordering.job.target.threads
    each = job.target.searched_bins
    tiles = ceil_div(ordering.wanted, threads * each)
    return job.launches(
        Starts(ordering.order, each, job.arg("tiles", tiles)),
        blocks=ordering.rows * tiles,
        threads=threads,
        reason=f"Each thread finds where {each} bins start in a sorted row.",
    ), {}
