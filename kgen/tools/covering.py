"""The few plans that serve a call whose lengths have names.

A plan is traced loosely at one set of lengths, which gives the conditions under which it is right at others.
Calls are drawn to decide which plans to keep: first those that the most calls would be given, or would do as
well with, then as many more as it takes to serve every call that is drawn, and last those that rescue calls
from a plan that would be far too slow for them.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from kgen.call import Call
from kgen.emit.render import template_of
from kgen.formulas.numbers import given
from kgen.formulas.replaying import replay_of
from kgen.formulas.traces import Trace
from kgen.pipeline import executable_of
from kgen.planning import plan_call
from kgen.replays import traced_plan
from kgen.runtime.executable import Executable
from kgen.runtime.libraries import packed
from kgen.schedule.planner import Plan
from kgen.target import Target
from kgen.tile.job import ceil_div
from kgen.tools.effort import Load, Rates, load_of
from kgen.tools.signatures import LONGEST, Draw, Signature

# The calls that are planned for speed, the most plans kept for it, and the share of calls that one must gain.
_TUNED_CALLS, _MOST_TUNED, _LEAST_GAIN = 160, 12, 0.015
_CHECKED_CALLS, _MOST_PLANS = 2000, 64
# A call's speed depends on its plan from the first of these sizes. It is tuned for up to the second.
_LARGE_BYTES, _MOST_TUNED_BYTES, _MOST_BYTES = 2**18, 2**29, 2**33
_SMALL_POINTS = 4 * Target.small_points
# Beyond this length, plans differ little in what they serve.
_LONG = 1000
# The draws that are traced for each further plan, and beforehand as a sample of the large ones.
_TRIED, _SAMPLED = 2, 32
# A plan does as well as another of its skeletons for lengths within these factors of its own: each, and all.
_NEAR, _NEAR_IN_ALL = 4, 2
# A plan rescues a call that took so many times its effort. It must save these doublings in all.
_FAR_SLOWER, _LEAST_SAVED = 3, 6
# The most such plans. For each, so many slow draws are planned, and so many of those traced.
_MOST_RESCUING, _PLANNED_SLOW, _TRACED_SLOW = 14, 10, 3


@dataclass
class Covering:
    """A plan whose numbers are Formulas of a signature's."""

    call: Call
    plan: Plan
    trace: Trace
    # Where each of its scratch buffers starts, the end of those that begin as zeros, and the end of all.
    offsets: dict[str, int]
    zeroed_bytes: int
    scratch_bytes: int
    executable: Executable
    loads: tuple[Load, ...]
    # The least and the most of each measure, among the calls that it was kept for.
    tuned: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def of(cls, call: Call, plan: Plan, target: Target, trace: Trace) -> "Covering":
        """Its executable numbers its kernels, for whoever renders them to name."""
        executable = executable_of(call, target, plan, "", [*map(str, range(len(plan.kernels)))])
        buffers = {**executable.zeroed, **executable.scratch}
        offsets, total = packed(buffers.values())
        zeroed = packed(executable.zeroed.values())[1]
        starts, loads = dict(zip(buffers, offsets, strict=True)), tuple(map(load_of, plan.launches))
        return cls(call, plan, trace, starts, zeroed, total, executable, loads)

    @cached_property
    def serves(self) -> Callable[..., Any]:
        return replay_of(self.trace, True)

    @cached_property
    def _loads_at(self) -> Callable[..., Any]:
        return replay_of(self.trace, self.loads)

    def effort(self, draw: Draw, rates: Rates) -> float:
        """Infinite for a call that it does not serve."""
        loads = self._loads_at(*draw.numbers)
        return math.inf if loads is None else rates.effort(loads)

    def tuned_for(self, draws: Collection[Draw]) -> "Covering":
        """A plan for small calls may serve large ones, but is not tuned for them."""
        jobs, measures = [launch.job for launch in self.plan.launches], [draw.measures for draw in draws]
        if _is_small(self.plan):
            points = replay_of(self.trace, (0, *(job.points for job in jobs)))
            small = [draw.measures for draw in draws if max(points(*draw.numbers)) < _SMALL_POINTS]
            measures = small or [(1,) * len(measures[0])]
        self.tuned = [(min(own), max(own)) for own in zip(*measures, strict=True)]
        return self


# Traces a plan at a draw's numbers.
_Way = Callable[[Draw], Covering | None]


def cover(signature: Signature, target: Target) -> tuple[list[Covering], float]:
    """The plans, and the share of drawn calls that they serve."""
    target = replace(target, fixed_lists=False)
    # Small calls' kernels suit any layout, and with wide indices any size too. Plain ones ask for even less.
    scalar = replace(target, small_points=2**62, index_limit=0, unrolled_points=target.short_loop)
    # Only warps select the best of a row of any length.
    scalar = replace(scalar, select_length=0, block_select_points=0)
    tuned, general, plain = (
        _Search(signature, own) for own in (target, scalar, replace(scalar, tuned=False))
    )
    # Large calls' kernels suit any alignment if they move single elements.
    unpacked = replace(tuned, vector=1)
    found = [*tuned.quickest(signature.draws(_TUNED_CALLS, _MOST_TUNED_BYTES, varied=False))]
    draws = signature.draws(_CHECKED_CALLS, _MOST_BYTES, varied=True)
    draws.sort(key=_widest_first)
    often = _LEAST_GAIN * len(draws)

    def left() -> list[Draw]:
        return [draw for draw in draws if not any(covering.serves(*draw.numbers) for covering in found)]

    for traced, least in ((tuned.traced, often / 2), (unpacked.traced_generally, often / 4)):
        way = partial(_unless_small, traced)
        large = [draw for draw in left() if _LARGE_BYTES <= draw.size <= _MOST_TUNED_BYTES]
        sample = filter(None, map(way, large[:: len(large) // _SAMPLED + 1]))
        found += _widest([way], large, least, _MOST_TUNED, [*sample])
    found += _widest([general.traced_generally, tuned.traced_generally], left(), often, _MOST_TUNED)
    draws = sorted(dict.fromkeys([*draws, *signature.ladders(_MOST_BYTES)]), key=_widest_first)
    ways = [own.traced_generally for own in (tuned, general, plain)]
    # Short calls first, as they are the commoner, and the long ones may use up all the plans.
    for longest in (_LONG, LONGEST):
        own = [draw for draw in left() if max(draw.measures[: len(signature.lengths)], default=0) <= longest]
        found += _widest([*ways, tuned.traced, plain.traced], own, 1, _MOST_PLANS - len(found))
    # A plan for half the GPU splits a product's depth in fewer parts, which suit more depths.
    halved = replace(unpacked, target=replace(target, multiprocessors=ceil_div(target.multiprocessors, 2)))
    ways = [*ways, unpacked.traced_generally, halved.traced_generally]
    usual = [draw for draw in draws if draw.size <= _MOST_TUNED_BYTES]
    found += _rescuing(ways, usual, found, tuned)
    return found, 1 - len(left()) / max(len(draws), 1)


def _widest_first(draw: Draw) -> tuple[int, ...]:
    """A plan for odd lengths often serves even ones too, and one for long lengths the shorter."""
    return -min(*draw.measures, _LONG, _LONG), -sum(n % 2 for n in draw.measures), -draw.size


def _rescuing(
    ways: Sequence[_Way], draws: Sequence[Draw], found: Sequence[Covering], tuned: "_Search"
) -> Iterator[Covering]:
    """Greedily, the plans that do the most for calls that their own plans would serve far quicker."""
    rates = Rates(tuned.target.multiprocessors)
    efforts = {draw: min((own.effort(draw, rates) for own in found), default=math.inf) for draw in draws}

    def slowness(draw: Draw) -> float:
        return efforts[draw] / rates.least_effort(draw.size)

    def can_gain(draw: Draw) -> bool:
        own = plan_call(tuned.call(draw.numbers), tuned.target)
        return _FAR_SLOWER * rates.effort(map(load_of, own.launches)) < efforts[draw]

    def savings(offer: tuple[Covering, Mapping[Draw, float]]) -> dict[Draw, float]:
        """In doublings."""
        ratios = {draw: efforts[draw] / own for draw, own in offer[1].items()}
        return {draw: math.log2(ratio) for draw, ratio in ratios.items() if ratio > _FAR_SLOWER}

    slow = untried = [draw for draw in draws if _FAR_SLOWER < slowness(draw) < math.inf]
    offers: list[tuple[Covering, Mapping[Draw, float]]] = []
    for _ in range(_MOST_RESCUING):
        untried = sorted((x for x in untried if slowness(x) > _FAR_SLOWER), key=slowness, reverse=True)
        sample = untried[:: len(untried) // _PLANNED_SLOW + 1]
        untried = [draw for draw in untried if draw not in sample]
        gaining = islice(filter(can_gain, sample), _TRACED_SLOW)
        traced = [offer for draw in gaining for way in ways if (offer := way(draw))]
        offers += ((offer, {draw: offer.effort(draw, rates) for draw in slow}) for offer in traced)
        # One call that is a thousand times too slow matters more than several that are a little.
        best = max(offers, key=lambda offer: math.hypot(*savings(offer).values()), default=None)
        if best and sum((saved := savings(best)).values()) >= _LEAST_SAVED:
            efforts |= {draw: best[1][draw] for draw in saved}
            yield best[0].tuned_for(saved)


def _unless_small(way: _Way, draw: Draw) -> Covering | None:
    """A plan for small calls would serve all the large ones too, but slowly."""
    covering = way(draw)
    return covering if covering and not _is_small(covering.plan) else None


def _is_small(plan: Plan) -> bool:
    return all(launch.job.is_small for launch in plan.launches)


def _widest(
    ways: Sequence[_Way],
    left: Sequence[Draw],
    least: float,
    most: int,
    offers: Sequence[Covering] = (),
) -> Iterator[Covering]:
    """Greedily, the plans that serve the most of what is left: these offers, or the next draws' own."""
    untried = left
    while most > 0 and left:
        offers = [*offers, *(offer for draw in untried[:_TRIED] for way in ways if (offer := way(draw)))]
        served = [{draw for draw in left if offer.serves(*draw.numbers)} for offer in offers]
        gained = max(served, key=len, default=set())
        if len(gained) < least:
            return
        yield offers[served.index(gained)].tuned_for(gained)
        offers = [offer for offer, own in zip(offers, served, strict=True) if own - gained]
        left = [draw for draw in left if draw not in gained]
        untried, most = [draw for draw in untried[_TRIED:] if draw not in gained] or left, most - 1


@dataclass(frozen=True)
class _Search:
    signature: Signature
    target: Target
    vector: int | None = None

    def call(self, numbers: Sequence[Any]) -> Call:
        call = self.signature.call(numbers)
        return replace(call, schedule=replace(call.schedule, vector=self.vector or call.schedule.vector))

    def traced(self, draw: Draw) -> Covering | None:
        signature, trace = self.signature, Trace(loose=True)
        numbers = [given(trace, number) for number in draw.numbers]
        lengths, pitches = (
            numbers[: len(signature.lengths)],
            numbers[len(signature.names) :][: len(signature.pitched)],
        )
        _ = all(1 <= size <= LONGEST for size in (*lengths, *pitches))
        call = self.call(numbers)
        if not (plan := traced_plan(call, self.call(draw.numbers), self.target)):
            return None
        covering = Covering.of(call, plan, self.target, trace)
        # The query for scratch is told only the names.
        needs = trace.needed([getattr(covering.scratch_bytes, "terms", {})])
        is_known = all(trace.atoms[number].operation or number < len(signature.names) for number in needs)
        # A plan for a single long length would serve the call that was drawn, and no user's.
        is_fixed = any(_LONG < low == high for low, high in trace.close()[1][: len(signature.lengths)])
        return covering if is_known and not is_fixed and covering.serves(*draw.numbers) else None

    def traced_generally(self, draw: Draw) -> Covering | None:
        return self.traced(replace(draw, numbers=draw.general))

    def quickest(self, draws: Sequence[Draw]) -> Iterator[Covering]:
        """Greedily, those that suit the most draws."""
        plans = {draw: plan_call(self.call(draw.numbers), self.target) for draw in draws}
        skeletons = {draw: (draw.layout, *map(template_of, plan.kernels)) for draw, plan in plans.items()}

        def suits(own: Draw, covering: Covering, other: Draw) -> bool:
            ratios = [max(a / b, b / a) for a, b in zip(own.measures, other.measures, strict=True)]
            # With several lengths, the last measure is their product, which says how full the GPU is.
            is_as_full = len(ratios) < 2 or ratios[-1] <= _NEAR_IN_ALL
            is_near = skeletons[own] == skeletons[other] and max(ratios, default=1) <= _NEAR and is_as_full
            is_as_quick = is_near or plans[own].kernels == plans[other].kernels
            return is_as_quick and bool(covering.serves(*other.numbers))

        # Any plan will do for a call whose launches are its cost.
        large = [draw for draw, plan in plans.items() if not _is_small(plan)]
        traced = [(draw, covering) for draw in large if (covering := self.traced(draw))]
        offers = [(covering, {x for x in large if suits(draw, covering, x)}) for draw, covering in traced]
        left = {*large}
        for _ in range(_MOST_TUNED if offers else 0):
            covering, suited = max(offers, key=lambda offer: len(offer[1] & left))
            if len(suited & left) < _LEAST_GAIN * len(large):
                return
            left -= suited
            yield covering.tuned_for(suited)
