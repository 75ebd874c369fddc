"""A Kernel is all that a template sees.

It holds no lengths but the very short ones. A Launch holds the rest, so a new shape rarely compiles anything.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kgen.dtypes import DType
from kgen.ir.nodes import Node
from kgen.lower.nest import Buffer, Nest, Scalar
from kgen.tile.operands import Copied
from kgen.tile.walks import Arg, Int, Walk, parts_of

PARTIALS, COUNTERS, CELLS = "block partials", "block counters", "atomic cells"
QUEUE = "row queue"
KEYS, TALLIES, BINS = "sorted keys", "row tallies", "row bins"
DIGITS, DIGIT_SUMS = "digit counts", "digit sums"

# Of a tile: each side's loops, and its length.
Sides = Sequence[tuple[tuple[str, ...], int]]


@dataclass(frozen=True)
class Needs:
    """What a tiling asks of its launch."""

    # Dynamic shared memory.
    shared_bytes: int = 0
    cluster: int = 1
    # It sets itself up while the stream's earlier kernels finish, and then waits for them.
    starts_early: bool = False
    # Its launch is often much of its time, and it loses nothing without `__restrict__`.
    is_brief: bool = False
    # The operands whose tensor maps are parameters, after the buffers.
    mapped: tuple[Copied, ...] = ()
    # The sums that come out of tiles, and those of their operands that threads work out themselves.
    totals: tuple[Node, ...] = ()
    factors: tuple[Node, ...] = ()
    # What it divides by, beside the radices of its walks.
    divisors: tuple[Int, ...] = ()
    # The bounds that it works out beside its stores, to skip what lies outside them.
    bounds: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Moves:
    """One kernel's part in the traffic of a nest that takes several."""

    takes_rows: bool
    stores: bool
    # The most of each workspace that it reads, and that it writes, as shares of the whole.
    workspace: Mapping[str, tuple[float, float]]
    # Some data lets it skip rows, or stop early.
    skips: bool = False


class Tiling:
    """How one kind of kernel shares a nest among threads. Each kind is a frozen dataclass."""

    def needs(self) -> Needs:
        return Needs()

    def scheduled_sides(self) -> Sides:
        """Those that a schedule's `tile` can change."""
        return ()

    def reloaded_sides(self) -> Sides:
        """Those of a tile of results, if operands are loaded again for each."""
        return ()

    def moves(self) -> Moves | None:
        """Only needed where a nest's kernels do more than hand each other their workspace."""
        return None


@dataclass(frozen=True)
class Kernel:
    tiling: Tiling
    # The most that a launch may have. Only a block that holds one row has fewer.
    threads: int
    # The blocks that must fit on a multiprocessor together, which limits the registers. 0 is any number.
    resident: int
    index: DType
    stores: tuple[Node, ...]
    labels: tuple[tuple[Node, str], ...]
    hints: tuple[tuple[Node, str], ...]
    parallel: tuple[str, ...]
    row: tuple[str, ...]
    # The loops that a thread runs by itself. Those with a known extent are unrolled.
    serial: tuple[tuple[str, Int], ...]
    # The parameters, in order.
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    integers: tuple[Arg, ...]
    scalars: tuple[Scalar, ...]
    # Set when the grid is too large for one launch.
    first_block: Arg | None
    # The inputs that it overwrites, and their outputs, each with the one parameter that stands for both.
    shared: tuple[tuple[Buffer, Buffer], ...] = ()
    # It is launched while the stream's earlier kernels finish, and begins by waiting for them.
    waits_first: bool = False

    @property
    def starts_early(self) -> bool:
        return self.waits_first or self.needs.starts_early

    def is_restricted(self, buffer: Buffer) -> bool:
        """Whether nothing changes its memory but through this parameter, as `__restrict__` promises."""
        if self.starts_early:  # The kernel before may still be writing.
            return False
        others = (*self.reads, *self.writes) if buffer in self.writes else self.writes
        return not any(other.name == buffer.name and other != buffer for other in others)

    @cached_property
    def nest(self) -> Nest:
        return Nest({}, self.parallel, self.row, self.stores, dict(self.labels))

    @cached_property
    def divisors(self) -> frozenset[Arg]:
        """The integers that come with a multiplier, so that dividing by them is quick."""
        radices = [
            radix for part in parts_of(self.tiling) if isinstance(part, Walk) for radix in part.radices
        ]
        radices += self.needs.divisors
        return frozenset(radix for radix in radices if isinstance(radix, Arg) and self.index.size == 4)

    @cached_property
    def needs(self) -> Needs:
        return self.tiling.needs()
