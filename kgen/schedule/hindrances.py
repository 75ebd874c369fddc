"""What kept a kernel off a faster path, in words for its author."""

from collections.abc import Iterable, Iterator

from kgen.dtypes import BFLOAT16, FLOAT16
from kgen.formulas import gcd
from kgen.ir.nodes import Node, walk
from kgen.lower.decoding import find_packed_product
from kgen.lower.loops import label_of
from kgen.lower.nest import Access, Fold, Read, Store, where_of
from kgen.lower.products import find_product
from kgen.schedule.contract import Contract
from kgen.schedule.decoded_products import Decoded
from kgen.schedule.long_sorts import LongSort
from kgen.schedule.maps import Map
from kgen.schedule.pairs import PairTiles
from kgen.schedule.reductions import TeamReduce
from kgen.schedule.scans import ColumnScan, TeamScan
from kgen.schedule.sweeps import SweepTiles
from kgen.schedule.tallies import Tally
from kgen.schedule.transposes import Tile
from kgen.schedule.window_products import WindowProduct
from kgen.target import PACK_BYTES, SECTOR_BYTES, Engine
from kgen.tile.job import Job
from kgen.tile.kernel import Kernel
from kgen.tile.methods import Method, Total, methods
from kgen.tile.operands import Operand
from kgen.tile.packing import WORD
from kgen.tile.sweeps import HELD
from kgen.tile.walks import Patch, parts_of


def hindrances(job: Job, kernel: Kernel) -> Iterator[str]:
    tiling = kernel.tiling
    if job.is_small:
        yield "The call is so small that its launch is the cost, so it gets a kernel that suits any layout."
        return
    if isinstance(tiling, Contract):
        yield from _of_product(job, tiling)
    elif isinstance(tiling, SweepTiles):
        yield from _of_sweep(job, tiling)
    elif isinstance(tiling, Decoded):
        yield from _of_decoding(tiling)
    elif find_product(job.nest) and not isinstance(tiling, WindowProduct):
        yield "The product misses tensor cores: it is too small or shallow for tiles, so it is a reduction."
    if not isinstance(tiling, Decoded):
        yield from _why_not_decoded(job)
    if isinstance(tiling, Map | Tile | Tally | TeamReduce | TeamScan | ColumnScan):
        patches = reversed([part for part in parts_of(tiling) if isinstance(part, Patch) and part.run])
        packed: dict[Node, Patch] = {patch.access: patch for patch in patches}
        for access in (access for access in job.major if access.buffer.name in job.misalignment):
            patch = packed.get(job.generalised[access])
            if (patch is None or patch.alignment < PACK_BYTES) and (cause := _layout_cause(job, access)):
                width = max(patch.alignment, WORD) if patch else access.buffer.dtype.size
                yield f"`{access.buffer.name}` moves in {width}-byte pieces, because {cause}."
    if isinstance(tiling, LongSort):
        yield "A row does not fit in one block, so it may be sorted in several passes through memory."
    serial, tiled = dict(kernel.serial), tiling.deep if isinstance(tiling, PairTiles) else ()
    if isinstance(tiling, Contract | SweepTiles):
        totals = tiling.totals if isinstance(tiling, Contract) else [link.total for link in tiling.firsts]
        tiled = tuple(node for total in totals for node in total.value.children if isinstance(node, Fold))
    shares_folds = job.nest.folded or isinstance(tiling, Decoded)
    for fold in (fold for fold in job.folds if job.generalised[fold] not in tiled and not shares_folds):
        if job.nest.is_inner(fold) and not all(isinstance(serial.get(loop), int) for loop in fold.loops):
            over = ", ".join(map(label_of, fold.loops))
            yield f"The `{fold.reducer.name}` over `{over}` is a serial loop in each thread."
    if kernel.index.size == 8:
        yield "An offset or a count passes 2**31, so indices take 64-bit arithmetic."


def _of_product(job: Job, tiling: Contract) -> Iterator[str]:
    method = tiling.method
    if method.products > 1:
        yield _of_parts(method, tiling.totals[0])
    elif tiling.promotion and tiling.promotion.terms < tiling.tile[2]:
        terms = tiling.promotion.terms
        yield f"A scale changes every {terms} terms, so the sums leave the tensor cores that often."
    elif tiling.engine == "lanes":
        yield f"The product misses tensor cores. {_why_lanes(job, tiling)}"
    if {scale.side for scale in tiling.scales if scale.run == 1} == {0, 1}:
        yield (
            "Each row and each column has its own scales, so a sum is multiplied twice as it is promoted. "
            "Once would do if runs of 8 or more columns shared theirs."
        )
    for store in job.nest.accesses:
        is_matrix = isinstance(store, Store) and store.axes >= {
            *tiling.sides[0].loops,
            *tiling.sides[1].loops,
        }
        if is_matrix and store.buffer.name not in job.misalignment and not tiling.part_depth:
            yield "The product is stored and read again, because what uses it could not run on its tiles."
    whole = [o for o in tiling.operands if method.swizzled and method.parts[o.side] == 1]
    yield from _of_loading(job, whole, tiling.engine)


def _of_decoding(tiling: Decoded) -> Iterator[str]:
    if not all(decoding.paired for decoding in tiling.decodings):
        yield (
            f"Weights are worked out in float32. Two at a time would do if each step were a sum or a product "
            f"of values that {tiling.half} holds, as they are after a cast."
        )


def _why_not_decoded(job: Job) -> Iterator[str]:
    product = (
        find_packed_product(job.nest, job.ranges, job.target.fixed_lists)
        if job.target.engines != ("lanes",)
        else None
    )
    for lead in dict.fromkeys(own.lead for own in product.decodings) if product else ():
        is_ragged = product and product.line_bytes % SECTOR_BYTES
        if (
            cause := f"a column's bytes are no multiple of {SECTOR_BYTES}"
            if is_ragged
            else _layout_cause(job, lead)
        ):
            yield f"`{lead.buffer.name}` is not decoded straight into the tensor cores, because {cause}."


def _of_sweep(job: Job, tiling: SweepTiles) -> Iterator[str]:
    if tiling.engine == "lanes":
        yield "The products miss tensor cores, which take them from sm_80 on, in float32 or 16 bits."
    for link in (*tiling.firsts, *tiling.seconds):
        if link.method and link.method.products > 1:
            yield _of_parts(link.method, link.total)
    streamed = (factor.operand for factor in tiling.staged if factor.group != HELD)
    yield from _of_loading(job, [operand for operand in streamed if not operand.is_split], tiling.engine)
    if tiling.limits.unsolved and not tiling.marks:
        yield "Part of the mask is no bound on the columns, so it skips nothing and is tested for each pair."
    if (repeats := job.value(tiling.tiles[1])) > 1:
        yield f"A row has too many outputs for registers, so its first products are taken {repeats} times."


def _of_loading(job: Job, operands: Iterable[Operand], engine: Engine) -> Iterator[str]:
    for operand in operands:
        read = next(
            (
                access
                for access in job.nest.accesses
                if operand.copied and access.buffer == operand.copied.buffer
            ),
            None,
        )
        if read is None:
            yield "A factor is computed or converted, so it passes through registers on its way to a tile."
        elif operand.depth_major != operand.along_depth:
            yield f"`{read.buffer.name}` is turned in registers, since it is not contiguous along the depth."
        elif engine == "warpgroups" and not operand.box:
            cause = _layout_cause(job, read) or "it is neither a plain matrix nor windows that it can gather"
            yield f"The copy engine cannot load `{read.buffer.name}`, because {cause}."


def _of_parts(method: Method, total: Total) -> str:
    """What the parts cost, and the cast that would do without them."""
    wide = [factor for factor, parts in zip(total.factors, method.parts, strict=True) if parts > 1]
    names = " and ".join(map(_factor_name, wide))
    narrow = {read.buffer.dtype for read in walk(total.factors) if isinstance(read, Read)}
    half = FLOAT16 if FLOAT16 in narrow and method.parts[0] > 1 < method.parts[1] else BFLOAT16
    saved = 1 - 1 / method.products
    return (
        f"To stay exact, {names} {'is' if len(wide) == 1 else 'are'} split into bfloat16 parts, which takes "
        f"{method.products} products on tensor cores. With both factors in {half}, by their dtypes or by a "
        f"cast such as `{half}(...)`, it would take one, and save about {saved:.0%} of the time."
    )


def _factor_name(factor: Node) -> str:
    if isinstance(factor, Read):
        return f"`{factor.buffer.name}`"
    if any(isinstance(node, Fold) for node in walk([factor])):
        return "the factor made from the first product"
    reads = dict.fromkeys(f"`{node.buffer.name}`" for node in walk([factor]) if isinstance(node, Read))
    return f"the factor made from {', '.join(reads) or 'indices'}"


def _why_lanes(job: Job, tiling: Contract) -> str:
    if job.target.engines == ("lanes",):
        return "They are used from sm_80 on."
    product = find_product(job.nest)
    if product is None or any(method.engine != "lanes" for method in methods(job, product)):
        return "Its matrices are so small or so thin that ordinary arithmetic is estimated to be faster."
    if not tiling.method.sums.is_float:
        return "They take integers only if each factor is known to fit int8 or uint8, as it is after a cast."
    return (
        f"This GPU's are too slow for {tiling.method.sums}. They would take factors that are both float16 "
        "or both bfloat16, by their dtypes or by a cast."
    )


def _layout_cause(job: Job, access: Access) -> str | None:
    at, size = where_of(access), access.buffer.dtype.size
    strides = sorted((abs(stride), loop) for loop, stride in at.strides)
    contiguous = {loop for stride, loop in strides if stride == 1}
    if isinstance(access, Read) and access.gather and contiguous <= access.gather.axes:
        return "its contiguous index is not a sum of multiples of the axes"
    if isinstance(access, Read) and access.guard and contiguous & access.guard.axes:
        return "its contiguous index may fall outside it"
    if not strides or strides[0][0] > 1:
        return "it is contiguous along no axis" if strides else None
    # A run that is walked backwards starts just after its first element.
    first = at.offset + any(stride == -1 for _, stride in at.strides)
    if start := (job.misalignment.get(access.buffer.name, 0) + first * size) % PACK_BYTES:
        return f"it starts {start} bytes past a multiple of {PACK_BYTES}"
    for stride, loop in strides[1:]:
        if gcd(stride * size, PACK_BYTES) < PACK_BYTES and stride > job.target.short_loop:
            return f"its step along `{label_of(loop)}`, {stride * size} bytes, is no multiple of {PACK_BYTES}"
    return (
        f"the schedule has `vector = {job.schedule.vector}`"
        if (job.schedule.vector or PACK_BYTES) * size < PACK_BYTES
        else None
    )
