"""The ways to take a product as windows that slide over a tile in shared memory, whatever the tile's size.

That holds *chunks*, the eight channels of one point that tensor cores take as a row. All the chunks with the
same channels are a *layer*. Any loop of the depth can count as channels, so a 7 x 7 window over three planes
may stage its lines as 21 channels, and slide only along the last dimension.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.ir.nodes import Node, walk
from kgen.lower.nest import Nest, Read, Store, where_of
from kgen.lower.products import Factor, Product, found_again, outermost_first
from kgen.lower.residues import with_shared_windows, with_tests_off_windows
from kgen.lower.slides import Slide, find_slides, in_packs, over_halos, with_taps_apart
from kgen.tile.factors import widest_packing, work_of
from kgen.tile.job import Job, ceil_div
from kgen.tile.methods import Method, methods
from kgen.tile.outlet import Outlet
from kgen.tile.packing import Packing
from kgen.tile.typical import Typical

CHUNK = 8
# A lane has two runs of this many neighbouring places, which share what their windows have in common.
RUN = 4
# The taps along a run are unrolled.
_MOST_TAPS = 64


@dataclass(frozen=True)
class Loader:
    """How threads bring one factor into chunks."""

    factor: Factor
    packing: Packing
    # Neighbouring threads take the layers of one point, as its channels are neighbours in memory.
    along_channels: bool
    # The neighbouring points that a thread takes at once. If there are several, packs run along them.
    points: int
    # Its bits need only be copied.
    is_copy: bool

    @cached_property
    def is_async(self) -> bool:
        """Whether its packs go straight to their chunks, and fill no registers."""
        packing = self.packing
        alignments = [patch.alignment for patch in packing.patches if patch.run and not patch.start]
        return self.is_copy and self.points == 1 and alignments == [2 * packing.vector]

    @property
    def packs(self) -> int:
        """For one layer of a thread's points."""
        return CHUNK * self.points // self.packing.vector

    @cached_property
    def registers(self) -> int:
        return max(self.packing.registers(self.packing.patches), 1) * self.packs

    @cached_property
    def work(self) -> int:
        """The instructions of an element, beyond moving it."""
        nodes = [] if self.factor.is_copy else walk([self.factor.value], lambda node: isinstance(node, Read))
        return len(nodes) + work_of(nodes)


@dataclass(frozen=True)
class WindowForm:
    """A product, with the taps that slide over its tile. Its rows are the windows' places."""

    job: Job
    product: Product
    method: Method
    # One for each loop of the rows. Runs lie along the last.
    slides: tuple[Slide, ...]

    @cached_property
    def channels(self) -> tuple[str, ...]:
        taps, factor = {slide.tap for slide in self.slides}, self.product.pairs[0][0]
        return outermost_first(tuple(loop for loop in self.product.depth if loop not in taps), factor.lead)

    @cached_property
    def channel_count(self) -> int:
        return int(self.job.nest.points(self.channels))

    @cached_property
    def layers(self) -> int:
        return ceil_div(self.channel_count, CHUNK)

    @cached_property
    def lines(self) -> int:
        """Those of a window in all layers. Each is a chunk for each tap along the run."""
        return self.layers * math.prod(slide.taps for slide in self.slides[:-1])

    @cached_property
    def places(self) -> list[int]:
        return [self.job.nest.extents[slide.place] for slide in self.slides]

    @cached_property
    def columns(self) -> int:
        return self.job.nest.points(self.product.sides[1])

    @cached_property
    def groups(self) -> int:
        return self.job.nest.points(self.product.batch)

    @cached_property
    def loaders(self) -> tuple[Loader, Loader]:
        windows, weights = self.product.pairs[0]
        return self._loader(over_halos(windows, self.slides), 0), self._loader(weights, 1)

    def _loader(self, factor: Factor, side: int) -> Loader:
        points, lead, method = 1 if side else self.slides[-1].vector, factor.lead, self.method
        reads = tuple(node for node in walk([factor.value]) if isinstance(node, Read))
        lane = (self.channels if self.channels and points == 1 else factor.free)[-1]
        loops = replace(self.product, batch=self.product.batch + factor.free)
        most = CHUNK if lane in self.channels else points
        packing = widest_packing(self.job, loops, lane, reads, lead, most)
        if lead is None:
            return Loader(factor, packing, False, points, False)
        along = any(abs(where_of(lead).stride(loop)) == 1 for loop in self.channels + self.product.batch)
        is_kept = lead.buffer.dtype is method.stored[side] and method.parts[side] == 1
        return Loader(factor, packing, along, points, is_kept and (factor.is_copy or factor.value is lead))

    @cached_property
    def outlet(self) -> Outlet:
        return Outlet(self.job, self.product)

    @cached_property
    def turned(self) -> bool:
        """Whether results are stored along the places, and not along the columns."""
        places, columns = (self.stored_strides.get(loops[-1], 0) for loops in self.product.sides)
        return self.outlet.turned or places < columns

    @property
    def redoes(self) -> bool:
        """Whether a sum that is not finite may be wrong, as an added zero met an infinity."""
        return self.method.products > 1 or self.product.folds[0].where is not None

    @cached_property
    def epilogue(self) -> list[Node]:
        return walk(self.job.nest.stores, self.product.totals.__contains__)

    @cached_property
    def epilogue_work(self) -> int:
        return len(self.epilogue) + work_of(self.epilogue)

    @cached_property
    def results(self) -> Packing:
        turned, store = self.turned, self.outlet.largest_store
        lane = self.slides[-1].place if turned else self.product.sides[1][-1]
        accesses = [node for node in self.epilogue if isinstance(node, Read | Store)]
        return widest_packing(self.job, self.product, lane, accesses, store, RUN if turned else CHUNK)

    @cached_property
    def crosses(self) -> bool:
        """Whether sums cross shared memory, as a lane's own are not the packs that it stores."""
        return not (self.turned and self.results.vector == RUN)

    @cached_property
    def fragment_loads(self) -> int:
        """For one line of the windows of a run. Those that neighbouring places share are loaded once."""
        last = self.slides[-1]
        return len({i * last.step + tap * last.dilation for i in range(RUN) for tap in range(last.taps)})

    @cached_property
    def stored_strides(self) -> dict[str, int]:
        """In bytes, of the largest store."""
        store = self.outlet.largest_store
        return {loop: abs(stride) * store.buffer.dtype.size for loop, stride in where_of(store).strides}

    @cached_property
    def typical(self) -> Typical:
        return Typical.of_product(self.job, self.product)


def window_forms(job: Job, product: Product) -> Iterator[WindowForm]:
    """Most products have none."""
    if "warps" not in job.target.engines:
        return
    for own in (product, product.transposed()):
        if found := _prepared(job, own):
            # A schedule that sets the columns or the depth asks for a matrix's tile.
            yield from () if job.asked_side(own.sides[1] + own.depth) else _forms_of(*found)
            return


def _prepared(job: Job, product: Product) -> tuple[Job, Product, list[Slide]] | None:
    """If windows slide along its rows. Both sides' loops are then in the order of the results."""
    rewrites: list[Callable[[Nest, Product], Nest]] = [
        lambda nest, own: with_tests_off_windows(nest, own, 0) if own.folds[0].where else nest,
        lambda nest, own: with_taps_apart(nest, own.pairs[0][0]),
        lambda nest, own: with_shared_windows(nest, own, 0, job.ranges, job.target.shifted_residues),
    ]
    nest = job.nest
    for rewrite in rewrites:
        if (new := rewrite(nest, product)) is not nest:
            if not (again := found_again(new, product)):
                return None
            nest, product = new, again
    found = {slide.place: slide for slide in find_slides(nest, product.pairs[0][0])}
    if not found:
        return None
    job = job.with_nest(nest)
    at = where_of(Outlet(job, product).largest_store)
    for side, loops in enumerate(product.sides):
        product = product.with_side(side, tuple(sorted(loops, key=lambda loop: -abs(at.stride(loop)))))
    return job, product, [found.get(place, Slide(place)) for place in product.sides[0]]


def _forms_of(job: Job, product: Product, slides: list[Slide]) -> Iterator[WindowForm]:
    """The taps of the first so many dimensions count as channels."""
    for method in (m for m in methods(job, product) if m.engine == "warps" and m.stored[0].size == 2):
        for count in (0, *(i + 1 for i, slide in enumerate(slides) if slide.tap)):
            form = _form(job, product, method, (*(Slide(s.place) for s in slides[:count]), *slides[count:]))
            if form.slides[-1].taps <= _MOST_TAPS and form.channel_count <= job.target.staged_channels:
                yield _in_packs(form)


def _form(job: Job, product: Product, method: Method, slides: tuple[Slide, ...]) -> WindowForm:
    extents = job.nest.extents
    halos = {slide.halo: slide.covered(extents[slide.place]) for slide in slides}
    return WindowForm(job.with_nest(replace(job.nest, extents={**extents, **halos})), product, method, slides)


def _in_packs(form: WindowForm) -> WindowForm:
    """Planes are loaded several points at a time, if all their lines are aligned alike."""
    job, factor, (*others, last) = form.job, form.product.pairs[0][0], form.slides
    if factor.lead is None:
        return form
    size = factor.lead.buffer.dtype.size
    first = job.misalignment.get(factor.lead.buffer.name, 0) // size
    for vector in (RUN, RUN // 2):
        if slide := in_packs(job.nest, factor, last, vector, first):
            packed = _form(job, form.product, form.method, (*others, slide))
            packing = packed.loaders[0].packing
            if packing.vector == vector and [p.alignment for p in packing.patches] == [vector * size]:
                return packed
    return form
