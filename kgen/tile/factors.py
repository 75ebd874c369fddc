"""How a factor of a product gets from memory into its tile."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.dtypes import DType
from kgen.formulas import alignment, estimate, gcd
from kgen.ir.nodes import Apply, Node, is_call, is_draw, walk
from kgen.lower.loops import label_of
from kgen.lower.nest import Access, Nest, Position, Read, dense_strides, where_of
from kgen.lower.products import Factor, Product
from kgen.target import LINE_BYTES, PACK_BYTES, SECTOR_BYTES
from kgen.tile.job import Job, ceil_div, power_below
from kgen.tile.operands import Loading, Operand, Sliding, TensorMap
from kgen.tile.packing import WORD, Packing
from kgen.tile.walks import Int, Walk
from kgen.tile.windows import Windows, find_summed_windows, find_windows

_MOST_MAPPED_BATCHES = 2
_MOST_MAPPED_STRIDE = 2**40
_MOST_MAPPED_LENGTH = 2**31 - 2**10


def widest_packing(
    job: Job, product: Product, lane: str, accesses: Sequence[Access], lead: Access | None, most: int
) -> Packing:
    """Packs that divide the lane evenly, and move `lead` with one instruction where any can."""
    nest = job.nest
    scalar = Packing(job, product.loops, lane, (), tuple(accesses))
    if lead is None:
        return scalar
    size = lead.buffer.dtype.size
    most = min(most, PACK_BYTES // size, job.schedule.vector or most)
    packing = replace(scalar, vector=alignment(nest.extents[lane], power_below(most)))
    patch = next((patch for patch in packing.patches if patch.access is lead and patch.run), None)
    if patch is None or patch.length != packing.vector:
        return scalar
    return packing if patch.alignment < WORD else replace(packing, vector=patch.alignment // size)


_DRAW_WORK = 16


def work_of(nodes: Iterable[Node]) -> int:
    """About how many more instructions the inexact functions and random numbers among these take."""
    return sum(
        4 * node.function.ulps + _DRAW_WORK * is_draw(node) for node in nodes if isinstance(node, Apply)
    )


def row_work(nest: Nest, nodes: Iterable[Node]) -> int:
    """That for each point of the row: of those of these nodes that lie along it, and of its folds' steps."""
    sweeps = (sweep for stage in nest.stages for fold in stage for sweep in fold.reducer.sweeps)
    return work_of(filter(nest.along_row, nodes)) + sum(work_of(walk(sweep.step)) for sweep in sweeps)


def _indices_of(gather: Node) -> list[tuple[Node, int]]:
    """A gathered offset as indices, each with its stride."""
    if is_call(gather, "add") and all(is_call(term, "add", "multiply") for term in gather.children):
        return [found for term in gather.children for found in _indices_of(term)]
    if is_call(gather, "multiply") and isinstance(stride := gather.children[1], Position) and not stride.axes:
        return [(gather.children[0], stride.offset)]
    return [(gather, 1)]


@dataclass(frozen=True)
class Source:
    """A factor, as one engine would keep it."""

    job: Job
    product: Product
    factor: Factor
    # 0 along the rows, and 1 along the columns.
    side: int
    stored: DType
    parts: int
    # Whether the tile's lines must run along the depth. None if they can follow memory.
    depth_major_only: bool | None
    # Whether the copy engine may be used.
    maps: bool

    @property
    def is_split(self) -> bool:
        """Whether the threads that load it split it into parts."""
        return self.parts > 1 and not self.factor.parted

    @property
    def loads(self) -> list["Source"]:
        """Itself, or each of its stored parts."""
        parted = self.factor.parted
        if not parted:
            return [self]
        reads = [node for node in walk(parted.parts) if isinstance(node, Read)]
        pairs = zip(parted.parts, reads, strict=True)
        return [replace(self, factor=replace(self.factor, value=part, lead=read)) for part, read in pairs]

    @cached_property
    def work(self) -> int:
        return work_of(walk([self.factor.value]))

    @property
    def along_depth(self) -> bool:
        """Whether threads take packs along the depth, and not along the rows or columns."""
        return self.factor.contiguous not in self.factor.free

    @property
    def depth_major(self) -> bool:
        return self.along_depth if self.depth_major_only is None else self.depth_major_only

    @cached_property
    def packing(self) -> Packing:
        factor = self.factor
        reads = [node for node in walk([factor.value]) if isinstance(node, Read)]
        loops, most = (
            self.product.depth if self.along_depth else factor.free,
            PACK_BYTES // self.stored.size,
        )
        even = widest_packing(self.job, self.product, loops[-1], reads, factor.lead, most)
        if factor.lead is None or factor.contiguous != loops[-1] or factor.lead.guard:
            return even
        # Rather than take a word at a time, take whole packs however they lie, the last one overlapping.
        size = factor.lead.buffer.dtype.size
        vector = power_below(min(most, PACK_BYTES // size, self.job.schedule.vector or most, even.length))
        ragged = even.length % vector > 0
        if even.vector * size > WORD or (ragged and len(loops) > 1):
            return even
        return replace(even, vector=vector, overlap=ragged)

    @property
    def is_copy(self) -> bool:
        lead = self.factor.lead
        return (
            lead is not None
            and self.factor.is_copy
            and lead.buffer.dtype is self.stored
            and not self.is_split
        )

    @cached_property
    def loading(self) -> Loading:
        if not self.is_copy or self.depth_major != self.along_depth or self.job.target.arch < 80:
            return "registers"
        if self.maps and self.tensor_map:
            return "tensor_map"
        packing = self.packing
        whole = (
            patch.access is self.factor.lead
            and not (patch.repeats or patch.start or packing.overlap)
            and patch.alignment == packing.vector * self.stored.size >= WORD
            for patch in packing.patches
        )
        return "async" if any(whole) else "registers"

    @property
    def registers_each(self) -> float:
        """The registers that one element takes between its load and its store, with its pack's address."""
        packing = self.packing
        ends = sum(1 for patch in packing.patches if patch.run and patch.alignment < WORD)
        taken = 1 + packing.registers(packing.patches) + ends * WORD // 2
        return taken / packing.vector if self.loading == "registers" else 0

    @property
    def mapped_batch(self) -> tuple[str, ...]:
        return self._batch if self.loading == "tensor_map" and not self.windows else ()

    @property
    def _batch(self) -> tuple[str, ...]:
        lead, loops = self.factor.lead, self.product.batch + self.product.sections
        return tuple(loop for loop in loops if lead and loop in lead.at.axes)

    @property
    def picks(self) -> tuple[Node, ...]:
        """The indices from data that are its tensor map's last coordinates."""
        return tuple(index for index, _ in self._gathered) if self.loading == "tensor_map" else ()

    @property
    def _gathered(self) -> list[tuple[Node, int]]:
        lead = self.factor.lead
        return _indices_of(lead.gather) if lead and lead.gather else []

    @property
    def windows(self) -> Windows | None:
        """Those that the copy engine gathers."""
        return self._possible_windows if self.loading == "tensor_map" else None

    @cached_property
    def _possible_windows(self) -> Windows | None:
        """Plain boxes come first, where the copy engine can take them."""
        lead = self.factor.lead
        if lead is None or lead.gather or self.product.sections or self._whole_array:
            return None
        if self.along_depth:
            return find_windows(self.job, lead, self.factor.free, self.product.depth)
        return find_summed_windows(self.job, lead, self.product.depth, self.factor.free)

    @cached_property
    def tensor_map(self) -> TensorMap | None:
        """Its lead with no box yet, if the copy engine can take it."""
        found = self._possible_windows.tensor_map if self._possible_windows else self._whole_array
        if found is None:
            return None
        start = self.job.misalignment.get(found.buffer, 0) + found.offset
        fits = (
            alignment(PACK_BYTES, start, *found.strides[1:]) == PACK_BYTES
            and all(0 < stride < _MOST_MAPPED_STRIDE for stride in found.strides)
            and all(length < _MOST_MAPPED_LENGTH for length in found.lengths)
        )
        return found if fits else None

    def straddles(self, depth: int) -> bool:
        """Whether the lines of its tensor map's boxes cross those of the cache."""
        if not (found := self.tensor_map):
            return False
        line = min(depth * self.stored.size, LINE_BYTES) if self.along_depth else LINE_BYTES
        return any(estimate(start) % line for start in (found.offset, *found.strides[1:]))

    @cached_property
    def _whole_array(self) -> TensorMap | None:
        """Its lead as a batch of matrices, if its loops merge into those."""
        lead, nest, size = self.factor.lead, self.job.nest, self.stored.size
        if lead is None or len(self._batch) + len(self._gathered) > _MOST_MAPPED_BATCHES:
            return None
        # Outside the array the copy engine gives zeros, which serves for the guard of a whole matrix.
        if lead.guard and not (
            lead.gather and lead.guard.axes.isdisjoint(self.factor.free + self.product.depth)
        ):
            return None
        at, groups = where_of(lead), [self.factor.free, self.product.depth][:: -1 if self.along_depth else 1]
        groups += [(loop,) for loop in self._batch]
        strides = [at.stride(group[-1]) * size for group in groups]
        lengths = [nest.points(group) for group in groups]
        merges = all(
            at.stride(loop) == step * at.stride(group[-1])
            for group in groups
            for loop, step in zip(group, dense_strides(nest.extents[loop] for loop in group), strict=True)
        )
        if not merges or strides[0] != size:
            return None
        for index, stride in self._gathered:
            low, high = self.job.ranges.where(lead.guard)(index)
            if low < 0:
                return None
            strides.append(stride * size)
            lengths.append(high + 1)
        spare = 2 + _MOST_MAPPED_BATCHES - len(strides)
        return TensorMap(
            lead.buffer.name, at.offset * size, (*strides, *[LINE_BYTES] * spare), (*lengths, *[1] * spare)
        )


def operand_of(
    source: Source, tile: str, shape: tuple[int, int], loaders: int, free: Walk, sharers: int = 1
) -> Operand:
    """Its way into a tile of this side and depth, by so many threads, or for so many blocks."""
    job, side, packing, size = source.job, source.side, source.packing, source.stored.size
    length, lines = shape[:: -1 if source.along_depth else 1]
    packing = replace(packing, vector=min(packing.vector, length))
    turns = source.depth_major != source.along_depth
    # Bytes that are turned go in words, from four lines at once.
    together = max(WORD // size, 1) if turns else 1
    # Neighbouring threads stay within one panel of a tile whose side is no power of two.
    abreast = gcd(length, power_below(length)) // packing.vector
    if turns:
        # A sector of each line keeps the loads whole, and the stores on different banks.
        abreast = min(abreast, max(SECTOR_BYTES // (packing.vector * size), 1))
    steps = ceil_div(length // packing.vector * lines // together, loaders)
    box = None
    if source.loading == "tensor_map":
        box = gcd(length, LINE_BYTES // size), lines // (sharers if source.along_depth else 1)
    return Operand(
        value=source.factor.value,
        copied=source.factor.lead if source.is_copy else None,
        stored=source.stored,
        side=side,
        tile=tile,
        offset=0,
        part=None,
        is_split=source.is_split,
        free=free,
        loading=source.loading,
        along_depth=source.along_depth,
        depth_major=source.depth_major,
        packs=(packing if box is None else replace(packing, accesses=())).lane_walk(steps * together),
        overlaps=packing.overlap,
        abreast=abreast,
        together=together,
        box=box,
        sharers=sharers,
        mapped_batch=source.mapped_batch,
        picks=source.picks,
        sliding=tuple(_sliding(job, s.sliding) for s in source.windows.slides) if source.windows else (),
        ends=tuple(_terms(job, at) for at in (source.windows.channel, source.windows.image))
        if source.windows
        else (),
    )


def _terms(job: Job, at: Position) -> tuple[tuple[str, Int], ...]:
    return tuple((loop, job.number(f"{label_of(loop)}_step", stride)) for loop, stride in at.strides)


def _sliding(job: Job, sliding: Sliding[int]) -> Sliding[Int]:
    loop = sliding.place or sliding.tap
    label = label_of(loop) if loop else "window"
    return Sliding(
        sliding.place,
        sliding.tap,
        job.number(f"{label}_step", sliding.step),
        job.number(f"{label}_dilation", sliding.dilation),
        job.number(f"{label}_start", sliding.start),
        job.number(f"{label}_first_tap", sliding.first_tap),
    )
