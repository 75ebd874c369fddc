"""Plans for writes that may meet at one place, of which the last must win.

With few entries, each block looks through the later ones itself, and one launch does it all. With many, each
entry first claims its place in a table, and a map then stores those that no later one has beaten.
"""

from dataclasses import dataclass, replace

from kgen.dtypes import BOOL, INT64, UINT8, UINT32, UINT64, DType
from kgen.ir.nodes import TRUE, apply, constant
from kgen.lower.loops import label_of
from kgen.lower.nest import Buffer, Nest, Read, Store, position
from kgen.lower.puts import Contest
from kgen.schedule.maps import lane_of_map, plan_map, plan_plain
from kgen.target import PACK_BYTES
from kgen.tile.job import Job, Launch, Step, ceil_div, power_above, power_below
from kgen.tile.kernel import Moves, Needs, Tiling
from kgen.tile.packing import Packing, best_packing
from kgen.tile.walks import Int, Walk

CLAIMS = "claims"
_MOST_UNROLL = 8
# A block's table has this many cells for each of its threads, so that most searches end at the first.
_CELLS_FOR_A_THREAD, _MOST_CELLS = 4, 2048
# The table has a cell for each place, unless a hash table would be smaller.
_PLACES_FOR_AN_ENTRY = 8


@dataclass(frozen=True)
class InOrder(Tiling):
    """For the CPU: one thread makes every write, in order."""


@dataclass(frozen=True)
class LastWins(Tiling):
    """A map whose steps run through one entry after another. A block has at most an entry for each thread."""

    packs: Walk
    entries: Walk
    entry_packs: Int
    rivals: Int
    cells: int

    def needs(self) -> Needs:
        return Needs(divisors=(self.entry_packs,))


@dataclass(frozen=True)
class Claim(Tiling):
    """A thread for each entry. The buffer has a flag for each entry, and from `table` on it has the cells."""

    entries: Walk
    buffer: str
    table: Int
    cell: DType
    # If the cells are a hash table, their number less 1.
    mask: Int | None

    def moves(self) -> Moves:
        return Moves(takes_rows=True, stores=True, workspace={self.buffer: (1, 1)})


def plan_contest(job: Job, tag: str) -> Step:
    nest = job.nest
    assert isinstance(nest, Contest)
    entries = job.in_order(nest.store.entry)
    columns = [loop for loop in nest.parallel if loop not in entries]
    if job.target.is_cpu:
        job = job.with_nest(replace(nest, parallel=(*entries, *columns)))
        reason = "One thread makes every write, in order."
        return job.launches(InOrder(), blocks=1, threads=1, reason=reason, serial=job.nest.parallel), {}
    if job.target.tuned and (launches := _in_one_launch(job, nest, entries, columns)):
        return launches, {}
    return _with_claims(job, nest, entries, f"{CLAIMS} {tag}")


def _in_one_launch(job: Job, nest: Contest, entries: list[str], columns: list[str]) -> list[Launch]:
    target, lane = job.target, lane_of_map(job, list(nest.parallel))
    if columns and lane in entries and not job.is_small:
        return []
    loops = (*entries, *sorted(columns, key=lambda loop: loop == lane))
    packing = Packing(job, loops, loops[-1], (), tuple(nest.accesses))
    packing = best_packing(packing, ragged=None) if columns else packing
    entry_packs = nest.points(columns) // packing.vector
    items = nest.points(entries) * entry_packs
    room = target.batched_registers // max(packing.registers(packing.loads()), 1)
    unroll = power_below(
        min(items // (job.threads * target.multiprocessors), entry_packs // 2, room, _MOST_UNROLL)
    )
    blocks = ceil_div(items, job.threads * unroll)
    if nest.rivals > target.rival_entries or blocks * nest.rivals > max(target.rival_checks, items):
        return []
    tiling = LastWins(
        packing.walks(loops, unroll)[0],
        job.walk(entries, "entries"),
        job.number("entry_packs", entry_packs),
        job.arg("rivals", nest.rivals),
        min(_CELLS_FOR_A_THREAD * power_above(job.threads), _MOST_CELLS),
    )
    reason = (
        f"Each thread takes {unroll} x {packing.vector} points along `{label_of(loops[-1])}`. "
        f"The {nest.rivals:,} writes of a batch may meet, so each block looks through those after its own."
    )
    return job.launches(tiling, blocks=blocks, threads=job.threads, reason=reason)


def _with_claims(job: Job, nest: Contest, entries: list[str], name: str) -> Step:
    count, store = nest.points(entries), nest.store
    # A hashed cell holds both a place and an entry.
    is_hashed = nest.places > _PLACES_FOR_AN_ENTRY * count and nest.places * count < 2**64
    cells = power_above(2 * count) if is_hashed else nest.places
    cell = UINT64 if is_hashed or count >= 2**32 else UINT32
    table = ceil_div(count, PACK_BYTES) * PACK_BYTES
    words = ceil_div(table + cells * cell.size, PACK_BYTES) * PACK_BYTES // UINT32.size

    def mapped(own: Nest) -> list[Launch]:
        part = job.with_nest(own)
        return plan_map(part) if job.target.tuned else plan_plain(part, "The plain skeleton runs any nest.")

    zeros = Store(UINT32, Buffer(name, UINT32), position(0, [("word#0", 1)]), constant(0))
    clearing = mapped(Nest({"word#0": words}, ("word#0",), (), (zeros,), {}))

    flags = Buffer(name, UINT8)
    beating = replace(store, dtype=UINT8, buffer=flags, at=store.entry, value=constant(1), gather=None)
    claims = job.with_nest(replace(nest, parallel=tuple(entries), stores=(beating,)))
    claims = replace(claims, counts=(count, words * UINT32.size))
    mask = claims.arg("cell_mask", cells - 1) if is_hashed else None
    tiling = Claim(claims.walk(entries, "entries"), name, claims.arg("table_start", table), cell, mask)
    kind = "hash table" if is_hashed else "table"
    reason = f"Writes may meet, so each of the {count:,} claims its place in a {kind}, where the last wins."
    claiming = claims.launches(
        tiling, blocks=ceil_div(count, job.threads), threads=job.threads, reason=reason
    )

    stands = apply("equal", BOOL, Read(INT64, flags, store.entry), constant(0))
    guard = apply("logical_and", BOOL, store.guard or TRUE, stands)
    stores = tuple(
        Store(s.dtype, s.buffer, s.at, s.value, s.gather, guard) for s in nest.stores if isinstance(s, Store)
    )
    storing = mapped(Nest(nest.extents, nest.parallel, (), stores, nest.labels))
    return [*clearing, *claiming, *storing], {name: words * UINT32.size}
