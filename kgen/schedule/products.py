"""Decides how a nest's matrix products run: which share a kernel, what is stored first, and the tiling."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.formulas import estimate, gcd
from kgen.ir.nodes import Node, walk
from kgen.lower.diagonals import interleaved_batch, with_joined_groups
from kgen.lower.masked_products import with_mask, with_masked_factors
from kgen.lower.nest import Fold, Nest
from kgen.lower.parts import store_parts
from kgen.lower.products import (
    Product,
    factors_of,
    find_product,
    product_of,
)
from kgen.lower.repacking import with_stored_factors
from kgen.lower.scales import with_turned_scales
from kgen.lower.splits import split_depth, split_fold, split_row, storing_fold
from kgen.schedule.contract import plan_contract
from kgen.schedule.repacking import in_batches, repackings
from kgen.schedule.stored_factors import unless_stored
from kgen.schedule.window_products import plan_window_product
from kgen.target import LINE_BYTES
from kgen.tile.costs import cycles, least_cycles, with_passes
from kgen.tile.engines import Option
from kgen.tile.factors import Source
from kgen.tile.job import Job, Step
from kgen.tile.methods import Method, methods, promoting_methods
from kgen.tile.results import waits_for_results
from kgen.tile.tilings import in_turns, options
from kgen.tile.window_costs import best_window_tiles

# Results that are stored along the rows cross shared memory one by one, and cannot be held.
_TURNED_COST = 1.1
# Estimates are fitted to matrices. Windows take this many times as long with wgmma, and without it.
_WARPGROUP_WINDOWS, _WARP_WINDOWS = 0.85, 1.2
# A factor that is stored first has at most this many elements for each of the array that it comes from.
_MOST_GROWTH = 2

# What runs in turn in a nest's place: nests that are yet to be planned, and the launches of a product.
Work = list[Nest | Step]
# Gives some ways to multiply a product, and the product as those take it.
_Ways = Callable[[Job, Product], tuple[Product, list[Method]]]


@dataclass(frozen=True)
class _Choice:
    cycles: float
    option: Option
    # The nests that store its factors' parts.
    before: tuple[Nest, ...] = ()

    @property
    def window_cycles(self) -> float:
        """If a factor is read through windows."""
        return self.cycles * (_WARPGROUP_WINDOWS if self.option.by_warpgroups else _WARP_WINDOWS)

    @cached_property
    def rank(self) -> tuple[bool, float, float, bool]:
        """The target's engines come first, and then the tiles that are nearest to the schedule's."""
        option, job = self.option, self.option.job
        misfit = job.misfit([*zip(option.product.sides, option.tile, strict=True)])
        # Times tie where launches are the cost, and those of mma.sync are the simplest.
        engine = option.method.engine
        return engine not in job.target.engines, misfit, self.cycles, engine != "warps"


def with_masked_products(job: Job, tag: str) -> Job:
    """Moves the tests that tiles cannot obey into the factors of each large product."""
    for fold in job.folds if job.target.tuned and not job.target.is_cpu else ():
        found = _in_own_nest(job, fold, tag) if fold.where else None
        if found and (mask := found[1].mask) and (tests := found[1].unsolved):
            new: dict[Node, Node] = {fold: with_masked_factors(fold, tests, bool(mask.limits))}
            return with_masked_products(job.with_nest(job.nest.rewritten(new.get, new.__contains__)), tag)
    return job


def _masked(job: Job, product: Product) -> Product:
    return product if job.target.is_cpu else with_mask(product, job.nest, job.ranges, job.target)


def skips_tiles(job: Job, tag: str) -> bool:
    """Whether it has a large product whose tiles follow their mask, which beats any loop over the rest."""
    for fold in (fold for fold in job.folds if fold.where):
        product = found[1] if (found := _in_own_nest(job, fold, tag)) else None
        if product and product.mask and product.mask.limits:
            return min(map(job.nest.points, product.sides)) >= job.target.product_side
    return False


def tileable_product(job: Job) -> Product | None:
    """The products that one kernel can make in tiles, with the rest of the nest as its epilogue."""
    product = find_product(job.nest)
    if not (product and _fills_tiles(job, product) and (_is_single(product) or not job.target.is_cpu)):
        return None
    product = _masked(job, product)
    return None if product.unsolved else product


def split_unfused_product(job: Job, tag: str) -> tuple[Nest, Nest] | None:
    fold = _stored_first(job, tileable_product(job), tag)
    return split_fold(job.nest, fold, tag) if fold else None


def plan_products(job: Job, tag: str) -> Work | None:
    """None if the nest has no product that gains from tiles."""
    if not (product := tileable_product(job)):
        return None
    choice = _choose(job, product, tag)
    most = job.target.sliding_loss * choice.window_cycles if choice else math.inf
    if _is_single(product) and (sliding := best_window_tiles(job, product, most)):
        return [plan_window_product(sliding)]
    if choice and _is_single(product) and (joined := _with_joined_groups(job, product, choice, tag)):
        return [*joined]
    apart = None if _is_single(product) else _cycles_apart(job, product, tag)
    shares = product.reduced or any(len(product.factors(side)) < len(product.totals) for side in range(2))
    loss = job.target.fused_product_loss if shares else job.target.unrelated_product_loss
    if apart and (choice is None or choice.cycles > loss * apart):
        return [*split_fold(job.nest, product.folds[0], tag)]
    return _work(choice, tag) if choice else None


def tiled_cycles(job: Job, tag: str, rival: float) -> float:
    """The estimate for its products in tiles. Infinite if they have none, or cannot beat the rival's."""
    product = tileable_product(job)
    if not product or all(least_cycles(job, product, method) > rival for method in methods(job, product)):
        return math.inf
    choice = _choose(job, product, tag)
    return choice.cycles if choice else math.inf


def _with_joined_groups(job: Job, product: Product, choice: _Choice, tag: str) -> tuple[Nest, Nest] | None:
    """If groups that are narrower than a line of the cache are quicker to multiply with their neighbours."""
    if product.folds[0].where or product.mask or "warpgroups" not in job.target.engines:
        return None
    if not (loop := interleaved_batch(job.nest, product)):
        return None
    narrowest = min(job.nest.extents[side[-1]] for side in product.sides)
    count = LINE_BYTES // gcd(narrowest * choice.option.method.stored[0].size, LINE_BYTES)
    if count == 1 or job.nest.extents[loop] % count:
        return None
    wide, rest = with_joined_groups(job.nest, product, loop, count, tag)
    found, size = (
        tileable_product(job.with_nest(wide)),
        wide.points(wide.parallel) * wide.stores[0].dtype.size,
    )
    own = (
        _choose(job.with_nest(wide), found, tag)
        if found and size <= job.target.stored_product_bytes
        else None
    )
    if not own:
        return None
    has_windows = any(source.windows for source in own.option.sources)
    new, old = (found.window_cycles if has_windows else found.cycles for found in (own, choice))
    return (wide, rest) if with_passes(job, new, [size]) < job.target.joined_groups_loss * old else None


def _is_single(product: Product) -> bool:
    return len(product.totals) == 1 and not product.reduced


def _fills_tiles(job: Job, product: Product) -> bool:
    """False if it is so small or so thin that tiles would be mostly empty."""
    nest, target = job.nest, job.target
    depth, *sides = (estimate(nest.points(loops)) for loops in (product.summed, *product.sides))
    # A small product among other work is better unrolled into the threads that do that.
    large = min(depth, *sides) >= target.product_side or depth > target.unrolled_points
    return (
        not job.is_small
        and depth >= target.product_depth
        and math.prod(sides) >= target.product_results
        and (large or not product.reduced)
    )


def _in_own_nest(job: Job, fold: Fold, tag: str) -> tuple[Job, Product] | None:
    """The fold as a product that a nest of its own stores, if it gains from tiles."""
    if not factors_of(fold):
        return None
    alone = job.with_nest(storing_fold(job.nest, fold, tag))
    product = product_of(alone.nest, [fold])
    if not (product and _fills_tiles(alone, replace(product, reduced=True))):
        return None
    return alone, _masked(alone, product)


def _alone(job: Job, fold: Fold, tag: str) -> tuple[Job, Product] | None:
    """The same, unless it is too large to store or tiles cannot obey its mask."""
    found = _in_own_nest(job, fold, tag) if _fits(job, fold) else None
    return None if found and found[1].unsolved else found


def _stored_first(job: Job, own: Product | None, tag: str) -> Fold | None:
    """A product that the rest of the nest keeps from tiles, or a fold that its kernel has no place for."""
    nest = job.nest
    for fold in (fold for fold in job.folds if not (own and fold in own.folds)):
        below = [node for node in walk(fold.children) if isinstance(node, Fold)]
        if _alone(job, fold, tag):
            # An outer fold would be worked out again for each element of a factor, so it goes first.
            return next((f for f in below if nest.is_outer(f)), fold)
        # As a loop in the epilogue, it would load its operands one by one for every result.
        is_late = own and nest.is_inner(fold) and fold.axes <= {*own.loops} - {*own.summed} and not below
        if own and (_shadows(fold, own) or (is_late and _fits(job, fold))):
            alike = (f for f in job.folds if (f.loops, f.axes) == (fold.loops, fold.axes))
            return [f for f in alike if fold in walk([f])][-1]
    return None


def _shadows(fold: Fold, product: Product) -> bool:
    """Whether it runs along the product's depth, of which a tile holds only a step."""
    return not {*fold.loops}.isdisjoint(product.summed)


def _fits(job: Job, fold: Fold) -> bool:
    return job.nest.points(fold.axes) * fold.reducer.fields[0].dtype.size <= job.target.stored_product_bytes


def _cycles_apart(job: Job, product: Product, tag: str) -> float | None:
    """With each product stored by a kernel of its own, and read by the last. None if they cannot be."""
    time, sizes = 0.0, []
    for fold in product.folds:
        alone = _alone(job, fold, tag)
        if not (alone and (choice := _choose(*alone, tag))):
            return None
        time += choice.cycles
        sizes.append(job.nest.points(fold.axes) * product.totals[0].dtype.size)
    # The last kernel also makes the stores along the row.
    sizes[-1] += sum(
        job.nest.footprint(a) for a in job.nest.accesses if a in job.nest.stores and product.reduced
    )
    return with_passes(job, time, sizes[not product.reduced :])


def _choose(job: Job, product: Product, tag: str) -> _Choice | None:
    whole, narrow = (_choose_among(job, product, ways, tag) for ways in (_whole_methods, promoting_methods))
    narrow = narrow and _with_turned_scales(job, product, narrow, tag)
    if not (whole and narrow):
        return whole or narrow
    is_quicker = narrow.cycles < job.target.promoting_loss * whole.cycles
    return narrow if (narrow.rank[:2], not is_quicker) <= (whole.rank[:2], False) else whole


def _with_turned_scales(job: Job, product: Product, choice: _Choice, tag: str) -> _Choice:
    """If tiles load them so often that it pays to put the scales of a step together."""
    if not any(scale.is_scattered for scale in choice.option.scales):
        return choice
    before, nest = with_turned_scales(job.nest, promoting_methods(job, product)[0], tag)
    found = tileable_product(turned := job.with_nest(nest)) if before else None
    if not (found and (own := _choose_among(turned, found, promoting_methods, tag))):
        return choice
    time = with_passes(job, own.cycles, [sum(map(nest.footprint, nest.accesses)) for nest in before])
    is_quicker = time * job.target.stored_parts_gain < choice.cycles
    return _Choice(time, own.option, (*before, *own.before)) if is_quicker else choice


def _whole_methods(job: Job, product: Product) -> tuple[Product, list[Method]]:
    return product, list(methods(job, product))


def _choose_among(job: Job, product: Product, ways: _Ways, tag: str) -> _Choice | None:
    product, every = ways(job, product)
    best = in_parts = _best_option(job, product, every)
    # Lanes may beat tensor cores that split their factors as they go, and still lose to stored parts.
    if best and not best.option.method.swizzled:
        in_parts = _best_option(job, product, [method for method in every if method.swizzled])
    if not (best and in_parts):
        return best
    if best.option.by_warpgroups and not best.option.is_mapped and (batched := in_batches(product)):
        found = _best_option(job, batched, [method for method in every if method.engine == "warpgroups"])
        best = found if found and found.option.is_mapped and found.rank < best.rank else best
    stored = _with_stored_parts(in_parts.option, ways, tag)
    best = stored if stored and stored.cycles * job.target.stored_parts_gain < best.cycles else best
    repacked = min(_repacked(in_parts.option, ways, tag), key=lambda choice: choice.cycles, default=None)
    return repacked if repacked and repacked.cycles * job.target.repacking_gain < best.cycles else best


def _best_option(job: Job, product: Product, allowed: Iterable[Method]) -> _Choice | None:
    best = None
    for method in allowed:
        if best and best.rank < (False, 0, least_cycles(job, product, method)):
            continue
        for option in options(job, product, method):
            choice = _Choice(cycles(option) * (_TURNED_COST if option.outlet.turned else 1), option)
            best = best if best and best.rank <= choice.rank else choice
    return best


def _with_stored_parts(option: Option, ways: _Ways, tag: str) -> _Choice | None:
    """Works out and splits each factor once, in a kernel of its own, and not in every tile that loads it."""
    job, product, nest = option.job, option.product, option.job.nest
    before, parts = list[Nest](), dict[Node, tuple[Node, ...]]()
    for source in filter(_may_store, option.sources):
        factor = source.factor
        outer, line = (factor.free, product.depth)[:: 1 if source.depth_major else -1]
        name = f"{('row', 'column')[source.side]} part{{}} {tag}" + "+" * len(parts)
        storing, parted = store_parts(
            nest,
            factor.value,
            product.batch + product.sections + outer,
            line,
            source.stored,
            source.parts,
            name,
        )
        needed, parts[factor.whole] = unless_stored(job, storing, parted.parts)
        before += needed
    if not parts:
        return None
    sizes = [sum(map(storing.footprint, storing.accesses)) for storing in before]
    job = job.with_nest(with_stored_factors(nest, product, parts, option.method.products > 1))
    found = tileable_product(job)
    best = _best_option(job, *ways(job, found)) if found else None
    return _Choice(with_passes(job, best.cycles, sizes), best.option, tuple(before)) if best else None


def _repacked(option: Option, ways: _Ways, tag: str) -> Iterator[_Choice]:
    """For factors that are no plain matrices, and that the copy engine cannot take as they lie."""
    job, product, method = option.job, option.product, option.method
    is_plain = max(map(len, (*product.sides, product.summed))) == 1
    if option.is_mapped or is_plain or product.scales or not method.swizzled:
        return
    if "warpgroups" in job.target.engines:
        method = replace(method, engine="warpgroups")
    for new in repackings(job, product, method, tag):
        if best := _best_option(new.job, *ways(new.job, new.product)):
            sizes = [sum(map(nest.footprint, nest.accesses)) for nest in new.before]
            yield _Choice(with_passes(job, best.cycles, sizes), best.option, new.before)


def _may_store(source: Source) -> bool:
    """Windows and outer products would grow, and what the copy engine can take stays where it is."""
    nest, target, lead = source.job.nest, source.job.target, source.factor.lead
    if lead is None or (source.is_copy and (source.loading == "tensor_map" or not source.maps)):
        return False
    elements = estimate(nest.points(source.factor.value.axes))
    return (
        estimate(nest.points(source.product.sides[1 - source.side])) >= target.stored_parts_reuse
        and elements <= _MOST_GROWTH * nest.footprint(lead) // lead.buffer.dtype.size
        and elements * source.parts * source.stored.size <= target.stored_product_bytes
    )


def _work(choice: _Choice, tag: str) -> Work:
    option = choice.option
    if (halved := in_turns(option)) and waits_for_results(option):
        option = halved
    job, product = option.job, option.product
    nests: tuple[Nest, ...] = (job.nest,)
    if option.splits > 1:
        # True of any split that is offered. Asking keeps a replay to the depths for which it is.
        _ = option.has_no_empty_part
        nests = split_depth(job.nest, product, option.splits, option.method.sums, tag)
    elif option.leaves_states:
        nests = split_row(job.nest, product.sides[1], option.column_runs, tag)
    return [*choice.before, plan_contract(job.with_nest(nests[0]), option), *nests[1:]]
