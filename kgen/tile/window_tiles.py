"""The tilings of a product whose windows slide over a tile in shared memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from kgen.formulas import estimate, greatest, least, surely_at_most
from kgen.lower.slides import Slide
from kgen.target import PACK_BYTES, REGISTERS, RESERVED_BYTES
from kgen.tile.job import ceil_div
from kgen.tile.packing import WORD
from kgen.tile.shared import Member, Named, total_bytes
from kgen.tile.walks import WARP
from kgen.tile.window_forms import CHUNK, RUN, WindowForm

# A warp's task is this many runs, by up to this many fragments of eight columns.
WARP_RUNS, _MOST_ACROSS = 16, 4
# A thread's registers, by the fragments that it has across: of whole factors, and of parts.
_REGISTERS = (64, 80, 128, 128), (128, 128, 256, 256)
# The most items that a thread loads at once, and the registers that they may fill.
_MOST_BATCH, _MOST_LOADED = 8, 48
_LONGEST_FITTED = 64


@dataclass(frozen=True)
class Columns:
    """Those whose weights a block keeps, and how its warps' tasks share them."""

    groups: int
    # Each group's columns are in this many parts, of this many fragments.
    parts: int
    fragments: int
    # A task takes this many narrow groups, whose results lie side by side in memory.
    task_groups: int = 1

    @property
    def count(self) -> int:
        """In each group."""
        return self.parts * self.fragments * CHUNK

    @property
    def across(self) -> int:
        """The fragments of a task."""
        return self.fragments * self.task_groups

    @property
    def tasks(self) -> int:
        return self.groups // self.task_groups * self.parts


@dataclass(frozen=True)
class Share:
    """How threads share out the staging of one factor."""

    # The layers that are staged at once. An item is one of them or all, whose channels are then constants.
    layers: int
    together: int
    items: int
    # The items that a thread loads before it waits.
    batch: int


@dataclass(frozen=True)
class WindowTiles:
    """A block keeps the weights of its groups and columns, and takes tile after tile of places."""

    form: WindowForm
    lengths: tuple[int, ...]
    columns: Columns
    # A tile's layers are staged in this many passes, so that they do not crowd shared memory.
    passes: int
    threads: int

    @cached_property
    def covered(self) -> list[int]:
        return [slide.covered(n) for slide, n in zip(self.form.slides, self.lengths, strict=True)]

    @property
    def period(self) -> int:
        """How far apart runs start. Points are stored by their residue, so that runs are neighbours."""
        return RUN * self.form.slides[-1].step

    @property
    def residue_chunks(self) -> int:
        return ceil_div(self.covered[-1], self.period) | 1

    @cached_property
    def pitches(self) -> tuple[int, ...]:
        """In chunks: of a layer, and of each side but the last. Eight runs in a row share no bank."""
        pitches, size, runs = [], self.period * self.residue_chunks, self.lengths[-1] // RUN
        for i in reversed(range(len(self.lengths) - 1)):
            if self.lengths[i] > 1 and runs % CHUNK:
                step = self.form.slides[i].step
                size += next((n for n in range(CHUNK) if ((size + n) * step - runs) % CHUNK == 0), 0)
            pitches.append(size)
            size, runs = size * self.covered[i], runs * self.lengths[i]
        return (size | 1, *pitches[::-1])

    @property
    def column_chunks(self) -> int:
        """The pitch of a column's weights."""
        return self.form.lines * self.form.slides[-1].taps | 1

    @property
    def row_parts(self) -> int:
        return ceil_div(math.prod(self.lengths), RUN * WARP_RUNS)

    @cached_property
    def shared(self) -> tuple[Member, ...]:
        form, columns = self.form, self.columns

        def chunks(name: str, side: int, each: int) -> Member:
            count, parts = columns.groups * each, form.method.parts[side]
            return Member(
                name, "ChunkedTile", (form.method.stored[side], count), (parts,), count * PACK_BYTES
            )

        # The padding spreads the lanes' sums over the banks.
        strip = (CHUNK, WARP_RUNS * RUN + 4) if form.turned else (WARP_RUNS, (columns.across | 1) * CHUNK)
        warps = Named("WARPS", self.threads // WARP)
        return (
            chunks("windows", 0, form.layers // self.passes * self.pitches[0]),
            chunks("weights", 1, columns.count * self.column_chunks),
            *[Member("strips", "Strip", strip, (warps,), math.prod(strip) * WORD)] * form.crosses,
        )

    @cached_property
    def resident(self) -> int:
        """The blocks that one multiprocessor runs at once."""
        target = self.form.job.target
        room = (target.block_shared_bytes + RESERVED_BYTES) // (total_bytes(self.shared) + RESERVED_BYTES)
        threads = REGISTERS // _REGISTERS[self.form.method.products > 1][self.columns.across - 1]
        return min(room, min(threads, max(target.threads_per_multiprocessor, self.threads)) // self.threads)

    @cached_property
    def tile_counts(self) -> list[int]:
        return [ceil_div(*pair) for pair in zip(self.form.places, self.lengths, strict=True)]

    @cached_property
    def teams(self) -> int:
        """Each has weights of its own."""
        form, columns = self.form, self.columns
        return ceil_div(form.groups, columns.groups) * ceil_div(form.columns, columns.count)

    @cached_property
    def typical_count(self) -> float:
        """Of tiles."""
        sides = zip(self.form.slides, self.lengths, strict=True)
        return math.prod(self.form.typical.tiles(slide.place, length) for slide, length in sides)

    def typical_members(self, most: int) -> int:
        return min(estimate(most), math.ceil(self.typical_count))

    @cached_property
    def most_members(self) -> int:
        """The blocks of a team. If many would be idle in one wave, there are several."""
        room, teams = self.resident * self.form.job.target.multiprocessors, self.teams

        def steps(most: int) -> float:
            members = self.typical_members(most)
            turns = self.form.typical.turns(self.typical_count, members)
            return ceil_div(members * estimate(teams), room) * (turns + 1)

        return min((greatest(waves * room // teams, 1) for waves in (1, 2, 4)), key=steps)

    @property
    def members(self) -> int:
        return least(self.most_members, math.prod(self.tile_counts))

    @cached_property
    def shares(self) -> tuple[Share, Share]:
        """Loads may fill half of a thread's registers, unless sums wait there between passes."""
        form, registers = self.form, min(REGISTERS // (self.resident * self.threads), 128)
        windows = math.prod(self.covered) // form.loaders[0].points
        weights = self.columns.count * math.prod(slide.taps for slide in form.slides)
        spare = min(registers // 2, _MOST_LOADED) if self.passes == 1 else max(registers // 4, 2 * CHUNK)
        return self._share(0, form.layers // self.passes, windows, spare), self._share(
            1, form.layers, weights, 32
        )

    def _share(self, side: int, layers: int, points: int, registers: int) -> Share:
        loader = self.form.loaders[side]
        gains = len(self.form.channels) > 1 or not loader.along_channels
        together = layers if gains and layers * loader.registers <= registers else 1
        items = self.columns.groups * points * layers // together
        each = ceil_div(items, self.threads)
        most = 1 if loader.is_async else max(min(registers // (together * loader.registers), _MOST_BATCH), 1)
        return Share(layers, together, items, ceil_div(each, ceil_div(each, most)))


def _evenly(extent: int, most: int) -> int:
    """A length of tiles. Only a short side has one of its own, so that few shapes need a new kernel."""
    is_short = surely_at_most(extent, min(4 * most, _LONGEST_FITTED))
    return int(ceil_div(extent, ceil_div(extent, most))) if is_short else most


def _boxes(extents: Sequence[int], slides: Sequence[Slide], points: int) -> Iterator[tuple[int, ...]]:
    """Of at most so many points. Only where windows slide is a box better than a line."""
    if len(extents) <= 1:
        yield tuple(_evenly(extent, points) for extent in extents)
        return
    shares = (1, 2, 4, 8) if any(slide.tap for slide in slides[:-1]) else (1,)
    for length in dict.fromkeys(_evenly(extents[-1], max(points // share, 1)) for share in shares):
        yield from ((*rest, length) for rest in _boxes(extents[:-1], slides[:-1], points // length))


def _shapes(form: WindowForm, runs: int) -> Iterator[tuple[int, ...]]:
    whole, narrower = ceil_div(form.places[-1], RUN), (n for n in (4, 8, 16, 32) if n < runs)
    for across in dict.fromkeys(_evenly(whole, n) for n in (*narrower, runs)):
        yield from (
            (*box, across * RUN) for box in _boxes(form.places[:-1], form.slides[:-1], runs // across)
        )


def _columns(form: WindowForm) -> Iterator[Columns]:
    fragments, turned = ceil_div(form.columns, CHUNK), form.turned
    wide = _evenly(fragments, _MOST_ACROSS)
    # Narrower parts only serve where wide ones fill the registers, or their weights shared memory.
    weight_bytes = form.lines * form.slides[-1].taps * CHUNK * PACK_BYTES * form.method.parts[1]
    room = form.job.target.block_shared_bytes
    widths = [wide] + [2] * (wide > 2 and form.method.products > 1)
    parts = [(_evenly(ceil_div(fragments, width), n), width) for width in widths for n in (4, 2, 1)]
    parts += [(1, n) for n in (2, 1) if n < wide and 8 * n * weight_bytes > room]
    # Where groups lie side by side in memory, a block takes enough of them to move whole sectors.
    counts = (1, 2, 4, 8) if form.loaders[0].along_channels or not turned else (1,)
    for groups, (count, across) in itertools.product(
        dict.fromkeys(_evenly(form.groups, n) for n in counts), dict.fromkeys(parts)
    ):
        yield Columns(groups, count, across)
        joined = max(n for n in range(1, _MOST_ACROSS + 1) if groups % n == 0)
        if fragments == 1 and not turned and joined > 1:
            yield Columns(groups, count, across, joined)


def window_tilings(form: WindowForm) -> Iterator[WindowTiles]:
    job = form.job
    staged = (max(n for n in range(1, most + 1) if form.layers % n == 0) for most in (form.layers, 4, 2, 1))
    larger = [2 * job.threads] * (not job.schedule.threads and 2 * job.threads <= job.target.most_threads)
    for layers, columns, threads in itertools.product(
        dict.fromkeys(staged), _columns(form), [job.threads, *larger]
    ):
        # Sums wait in registers between passes, so then a warp has one task.
        for turns in (1, 2, 4) if layers == form.layers else (1,):
            runs = turns * threads // WARP // columns.tasks * WARP_RUNS
            for lengths in _shapes(form, runs) if runs else ():
                if (tiles := WindowTiles(form, lengths, columns, form.layers // layers, threads)).resident:
                    yield tiles
