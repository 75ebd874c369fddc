"""What the planner hands on.

A Kernel is all that a template sees, and it holds no lengths but the very short ones. A Launch
holds the rest, so a new shape rarely compiles anything.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from kgen.dtypes import DType
from kgen.lang.graph import Node
from kgen.lower.nest import Access, Buffer, Nest, Scalar

if TYPE_CHECKING:
    from kgen.plan.job import Job

WARP, WARPGROUP = 32, 128
# The rows and columns of a product that a warp finishes at a time.
PIECE = 16, 32

# Who multiplies: each lane by itself, a warp with mma.sync, or a warpgroup with wgmma.
Engine = Literal["lanes", "warps", "warpgroups"]
Loading = Literal["tensor_map", "async", "registers"]


@dataclass(frozen=True)
class Arg:
    """An integer that the launch supplies."""

    label: str
    number: int


Int = int | Arg
_Number = TypeVar("_Number", bound=Int)


@dataclass(frozen=True, eq=False, repr=False)
class Address(Node):
    """A Position whose numbers may be left to the launch."""

    offset: Int
    strides: tuple[tuple[str, Int], ...]

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        return frozenset(loop for loop, _ in self.strides)


@dataclass(frozen=True)
class Patch:
    """The elements of one access that a thread moves together, and keeps in registers."""

    access: Access
    # The loops that stay within one contiguous run, with their strides.
    run: tuple[tuple[str, int], ...]
    # Where the run starts, relative to the first element, and how long it is.
    start: int
    length: int
    # The bytes that the run's start is aligned to. Below 4, the run is put together from words.
    alignment: int
    # The loops that take one run each.
    repeats: tuple[str, ...]


@dataclass(frozen=True)
class Peel:
    """Skips to the first point at which a patch is aligned: `-address / unit * inverse % period`."""

    access: Access
    start: int
    unit: int
    inverse: int
    period: int


@dataclass(frozen=True)
class Walk:
    """Numbers the points of some loops, so that threads can share them out.

    The last loop is the lane. It advances `vector` points at a step.
    """

    loops: tuple[str, ...]
    # The steps along each loop but the first.
    radices: tuple[Int, ...]
    count: Int
    vector: int = 1
    patches: tuple[Patch, ...] = ()
    peel: Peel | None = None
    # On a walk over the edges that packs leave: the points that packs cover, after the peeled ones.
    skip: Int | None = None
    # Where the last pack of a ragged lane starts, if it overlaps the one before.
    last: Int | None = None
    # The steps that a thread takes at once.
    unroll: int = 1


@dataclass(frozen=True)
class Plain:
    """One thread for each result, and serial loops inside."""

    results: Walk


@dataclass(frozen=True)
class Map:
    packs: Walk
    edges: Walk | None
    # The packs and the edge points in one row of the lane.
    row_packs: Int = 0
    row_edges: Int = 0


@dataclass(frozen=True)
class Tile:
    """A map whose operands run along different loops. Reads cross over in shared memory."""

    tiles: Walk
    # Along the loop that stores follow, and along the one that staged reads follow.
    shape: tuple[int, int]
    extents: tuple[Int, Int]
    vectors: tuple[int, int]
    staged: tuple[Patch, ...]
    patches: tuple[Patch, ...]


@dataclass(frozen=True)
class Split:
    """How the blocks that share a result combine their states."""

    how: Literal["last_block", "atomic", "first_pass", "second_pass", "cluster"]
    blocks: Int
    tiles: Int = 0


@dataclass(frozen=True)
class Reduce:
    """A team of threads for each step of `results`, whose members share out the steps of `packs`."""

    results: Walk
    packs: Walk
    edges: Walk | None
    members: Int
    teams: Int
    # Neighbouring threads are in neighbouring teams, since the contiguous loop is not reduced.
    across: bool
    # One batch of loads covers the row, which stays in registers for every stage.
    held: bool
    # There is no room to load what only the stores need until each pack is stored.
    crowded: bool
    split: Split | None

    @property
    def in_warp(self) -> bool:
        return not self.across and (self.teams != 1 or self.members == WARP)


@dataclass(frozen=True)
class Scan:
    """A thread, a warp or a block for each row, or for each tile of a long one."""

    results: Walk
    packs: Walk
    members: int
    # If rows have several tiles: how many, the cells for their totals, and the tiles of all rows.
    tiles: Int | None = None
    cells: Int = 0
    blocks: Int = 0
    # How many packs ahead such a tile prefetches.
    ahead: Int = 0


@dataclass(frozen=True)
class Order:
    """What every kernel of an ordering knows."""

    results: Walk
    elements: Walk
    ranks: Walk | None
    # Each key carries its element's index.
    indexed: bool


@dataclass(frozen=True)
class TeamSort:
    """A thread, part of a warp or a block sorts each row in registers, `each` keys to a member."""

    order: Order
    members: int
    each: int


@dataclass(frozen=True)
class Select:
    """A warp keeps the best 32 keys of a row, or of a part of one."""

    order: Order
    unroll: int
    # This pass's keys come from an earlier one's, and go to a later one.
    is_first: bool
    is_last: bool
    count: Int
    chunks: Int
    # Chunks are visited this far apart, so that a sorted row is no worse than a shuffled one.
    hop: Int
    parts: Int
    # Where in KEYS this pass reads and writes.
    source: Int
    sink: Int


@dataclass(frozen=True)
class LongSort:
    """One phase of a merge sort through memory, and of what is then picked from the sorted rows."""

    order: Order
    phase: Literal["clear", "count", "runs", "merge", "longest", "first", "finish"]
    each: int
    tiles: Int
    # Which half of KEYS has the sorted runs, and the tiles in one of them.
    side: Int
    width: Int
    # A row whose keys span no more than this is counted, and not sorted. 0 if none is.
    bins: int


@dataclass(frozen=True)
class Sliding(Generic[_Number]):
    """Along one dimension, a window starts at `place * step + start`, and is read `tap * dilation` on."""

    place: str | None
    tap: str | None
    step: _Number
    dilation: _Number
    start: _Number


@dataclass(frozen=True)
class Operand:
    """A factor of a product, and its way into shared memory."""

    value: Node
    # The read that it is, if its bits need only be copied.
    copied: Access | None
    stored: DType
    # Numbers its rows or columns.
    free: Walk
    loading: Loading
    # Whether packs run along the depth, and whether the tile's lines do.
    along_depth: bool
    depth_major: bool
    packs: Walk
    # The last pack of a line starts early, so that it ends with the line.
    overlaps: bool
    # The packs of one line that neighbouring threads take, and the lines that each takes together.
    abreast: int
    together: int
    # For a tensor map: its box, and the loops of its last dimensions.
    box: tuple[int, int] | None
    mapped_batch: tuple[str, ...]
    # The two middle dimensions, if the map gathers windows.
    sliding: tuple[Sliding[Int], ...]


@dataclass(frozen=True)
class Contract:
    """A block multiplies tiles of two operands in shared memory, and runs the epilogue on its sums."""

    engine: Engine
    sums: DType
    # The bfloat16 parts that each float32 is split into, or 1.
    parts: int
    swizzled: bool
    total: Node
    operands: tuple[Operand, Operand]
    batch: Walk
    depth: Walk
    # If the depth is split, the terms of each part. The parts are the first loop of the batch.
    part_depth: Int | None
    # Rows, columns and depth.
    tile: tuple[int, int, int]
    # The warps that multiply, down and across, and the threads that load.
    warps: tuple[int, int]
    loaders: int
    # What each of those two kinds of thread keeps, if they differ.
    registers: tuple[int, int] | None
    stages: int
    shared_bytes: int
    cluster: int
    # Tiles are taken down bands of this many rows.
    band: int
    # Down and across one matrix, counting a cluster's tiles as one.
    tiles: tuple[Int, Int]
    # With warpgroups, this many clusters stay resident and take tile after tile.
    clusters: Int | None
    # Results are stored along the rows, and not along the columns.
    turned: bool
    results: Walk
    # If results wait in registers while the next tile is multiplied, the packs that they are stored in.
    held_stores: Walk | None
    # Those results are too many to stay in the cache, so they should not push the operands out of it.
    streams: bool


@dataclass(frozen=True)
class Loops:
    """Any nest, for the CPU. Threads share the steps of `results`, or else the parts of each row."""

    results: Walk
    # Vector lanes follow the last loop of `results`, the last of `batches`, or neither.
    across: bool = False
    along: bool = False
    lanes: int = 1
    lane_length: Int = 1
    # The row, in batches of up to `batch` points of its last loop, whose length is `run`.
    batches: Walk = Walk((), (), 1)
    batch: int = 1
    run: Int = 1
    part_batches: Int = 1
    shares_rows: bool = False
    # For each outer fold, the narrowest types that hold a batch's fields. More of those fit in a vector.
    batch_types: tuple[tuple[Node, tuple[DType, ...]], ...] = ()
    # The folds whose batches keep the number of a step, in place of the far wider position.
    stepped: tuple[Node, ...] = ()
    # Contiguous reads that are asked for ahead of the lanes.
    prefetched: tuple[Access, ...] = ()
    order: Order | None = None


Tiling = Plain | Map | Tile | Reduce | Scan | TeamSort | Select | LongSort | Contract | Loops

PARTIALS, COUNTERS, CELLS = "block partials", "block counters", "atomic cells"
KEYS, TALLIES, BINS = "sorted keys", "row tallies", "row bins"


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

    @cached_property
    def nest(self) -> Nest:
        return Nest({}, self.parallel, self.row, self.stores, dict(self.labels))

    @cached_property
    def divisors(self) -> frozenset[Arg]:
        """The integers that come with a multiplier, so that dividing by them is quick."""
        radices = [
            radix for part in parts_of(self.tiling) if isinstance(part, Walk) for radix in part.radices
        ]
        if isinstance(tiling := self.tiling, Reduce) and tiling.teams != 1:
            radices.append(tiling.teams if tiling.across else tiling.members)
        return frozenset(radix for radix in radices if isinstance(radix, Arg) and self.index.size == 4)

    @property
    def shared_bytes(self) -> int:
        """The dynamic shared memory."""
        return self.tiling.shared_bytes if isinstance(self.tiling, Contract) else 0

    @property
    def by_warpgroups(self) -> bool:
        return isinstance(self.tiling, Contract) and self.tiling.engine == "warpgroups"

    @property
    def starts_early(self) -> bool:
        """Whether it sets itself up while the stream's earlier kernels finish, and then waits for them."""
        return self.by_warpgroups

    @property
    def mapped(self) -> tuple[Operand, ...]:
        """The operands whose tensor maps are parameters, after the buffers."""
        return mapped_operands(self.tiling)

    @property
    def cluster(self) -> int:
        if isinstance(self.tiling, Contract):
            return self.tiling.cluster
        split = self.tiling.split if isinstance(self.tiling, Reduce) else None
        return split.blocks if split and isinstance(split.blocks, int) and split.how == "cluster" else 1


@dataclass(frozen=True)
class Corners:
    """Where windows start in two dimensions: from `lower`, in `steps`, to `upper` past the last element."""

    lower: tuple[int, int]
    upper: tuple[int, int]
    steps: tuple[int, int]


@dataclass(frozen=True)
class TensorMap:
    """What the copy engine is told about an array of four dimensions, the contiguous one first."""

    buffer: str
    # These two are in bytes.
    offset: int
    strides: tuple[int, ...]
    lengths: tuple[int, ...]
    # What one copy takes of the first two dimensions. Its lines are swizzled by their width.
    box: tuple[int, int] = (0, 0)
    # With these, a box's lines are those of one window after another, through the last three dimensions.
    corners: Corners | None = None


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


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    # The bytes of each buffer that is no argument. COUNTERS and CELLS are zero before and after.
    scratch: Mapping[str, int]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(dict.fromkeys(launch.kernel for launch in self.launches))


def mapped_operands(tiling: Tiling) -> tuple[Operand, ...]:
    return tuple(o for o in tiling.operands if o.box) if isinstance(tiling, Contract) else ()


def parts_of(value: Any) -> Iterator[Any]:
    """Everything inside a tiling, without entering its nodes."""
    yield value
    if isinstance(value, tuple):
        for item in value:
            yield from parts_of(item)
    elif is_dataclass(value) and not isinstance(value, Node):
        for entry in fields(value):
            yield from parts_of(getattr(value, entry.name))
