"""Composes the kernel of a product whose windows slide over a tile in shared memory."""

import math
from dataclasses import dataclass, replace

from kgen.dtypes import DType
from kgen.formulas import gcd
from kgen.ir.nodes import Node
from kgen.lower.loops import label_of
from kgen.lower.nest import Access
from kgen.lower.slides import Slide
from kgen.tile.job import Job, Step, ceil_div
from kgen.tile.kernel import Needs, Sides, Tiling
from kgen.tile.methods import Method, Total
from kgen.tile.shared import Member, total_bytes
from kgen.tile.walks import WARP, Int, Walk
from kgen.tile.window_forms import CHUNK, RUN
from kgen.tile.window_tiles import WARP_RUNS, Columns, Share, WindowTiles


@dataclass(frozen=True)
class Side:
    """One loop of the places."""

    slide: Slide
    # A tile's places, and the points that their windows cover. Then the same for the whole loop.
    length: int
    covered: int
    end: Int
    halo_end: Int


@dataclass(frozen=True)
class Staging:
    """A factor on its way into chunks."""

    value: Node
    # The read that it is, if its bits need only be copied.
    copied: Access | None
    is_async: bool
    stored: DType
    parts: int
    packs: Walk
    along_channels: bool
    # The neighbouring points of each item.
    points: int
    share: Share


@dataclass(frozen=True)
class WindowProduct(Tiling):
    """A block stages its weights once, and for each tile what the windows cover. Warps slide over that."""

    method: Method
    total: Total
    windows: Staging
    weights: Staging
    sides: tuple[Side, ...]
    channels: Walk
    passes: int
    batch: Walk
    columns: Walk
    # For sums that are done again, one term at a time.
    depth: Walk | None
    # A warp's task is one part of the tile's places, and some of the block's columns.
    row_parts: int
    kept: Columns
    # In chunks: a layer and each side but the last, a residue along the last, and a column of weights.
    pitches: tuple[int, ...]
    residue_chunks: int
    column_chunks: int
    shared: tuple[Member, ...]
    # A lane's packs in one strip of results. They run along the places if `turned`.
    results: Walk
    turned: bool
    crosses: bool
    # Neighbouring lanes take this many columns, whose results alternate in memory.
    woven: int
    tiles: Walk
    # Blocks with the same weights are a team, whose members take tiles in turn.
    column_tiles: Int
    teams: Int
    members: Int

    def scheduled_sides(self) -> Sides:
        return [((side.slide.place,), side.length) for side in self.sides if side.length > 1]

    def needs(self) -> Needs:
        redone = filter(None, (*self.total.factors, self.total.where)) if self.depth else ()
        return Needs(
            shared_bytes=total_bytes(self.shared),
            totals=(self.total.value,),
            factors=(self.windows.value, self.weights.value, *redone),
        )


def _staging(tiles: WindowTiles, side: int) -> Staging:
    loader, method, share = tiles.form.loaders[side], tiles.form.method, tiles.shares[side]
    return Staging(
        value=loader.factor.value,
        copied=loader.factor.lead if loader.is_copy else None,
        is_async=loader.is_async,
        stored=method.stored[side],
        parts=method.parts[side],
        packs=loader.packing.whole_walk(share.batch * share.together * loader.packs),
        along_channels=loader.along_channels,
        points=loader.points,
        share=share,
    )


def _tile_walk(job: Job, tiles: WindowTiles) -> Walk:
    places = tuple(slide.place for slide in tiles.form.slides)
    counts = zip(places[1:], tiles.tile_counts[1:], strict=True)
    radices = tuple(job.arg(f"{label_of(place)}_tiles", count) for place, count in counts)
    return Walk(places, radices, job.arg("tiles", math.prod(tiles.tile_counts)))


def _reason(tiles: WindowTiles) -> str:
    form, kept = tiles.form, tiles.columns
    return (
        f"mma.sync slides windows over tiles of {' x '.join(map(str, tiles.lengths))} places,"
        f" which are staged with their halos and {form.channel_count} channels"
        + f", in {tiles.passes} passes" * (tiles.passes > 1)
        + f". A block keeps the weights of {kept.count} columns"
        + f" in {kept.groups} groups" * (kept.groups > 1)
        + "."
    )


def plan_window_product(tiles: WindowTiles) -> Step:
    form, product, extents = tiles.form, tiles.form.product, tiles.form.job.nest.extents
    blocks = tiles.teams * tiles.members
    job = replace(
        form.job,
        counts=(2 * math.prod(tiles.tile_counts), blocks, form.groups, form.columns),
        window_loops=frozenset({*product.sides[0], *product.depth, *(slide.halo for slide in form.slides)}),
        values={},
    )
    strip = WARP_RUNS * CHUNK * (RUN if form.turned else tiles.columns.across)
    radices = tuple(int(extents[loop]) for loop in form.channels[1:])
    tiling = WindowProduct(
        method=form.method,
        total=Total(
            product.totals[0], (product.pairs[0][0].value, product.pairs[0][1].value), product.folds[0].where
        ),
        windows=_staging(tiles, 0),
        weights=_staging(tiles, 1),
        sides=tuple(
            Side(slide, length, covered, job.extent(slide.place), job.extent(slide.halo))
            for slide, length, covered in zip(form.slides, tiles.lengths, tiles.covered, strict=True)
        ),
        channels=Walk(form.channels, radices, form.channel_count),
        passes=tiles.passes,
        batch=job.walk(product.batch, "groups"),
        columns=job.walk(product.sides[1], "columns"),
        depth=job.walk(product.depth, "terms") if form.redoes else None,
        row_parts=tiles.row_parts,
        kept=tiles.columns,
        pitches=tiles.pitches,
        residue_chunks=tiles.residue_chunks,
        column_chunks=tiles.column_chunks,
        shared=tiles.shared,
        results=form.results.lane_walk(ceil_div(strip, WARP * form.results.vector)),
        turned=form.turned,
        crosses=form.crosses,
        woven=gcd(form.outlet.woven, CHUNK) if form.turned and form.results.vector == 1 else 1,
        tiles=_tile_walk(job, tiles),
        column_tiles=job.number("column_tiles", ceil_div(form.columns, tiles.columns.count)),
        teams=job.number("teams", tiles.teams),
        members=job.arg("members", tiles.members),
    )
    reason = _reason(tiles)
    return job.launches(
        tiling, blocks=blocks, threads=tiles.threads, reason=reason, resident=tiles.resident
    ), {}
