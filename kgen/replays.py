"""Launches as formulas of a call's lengths, so that a new shape can skip lowering and planning.

Once several shapes have been given the same kernels, the planner is run once more on Formulas. A later shape
that passes the guards of that trace gets the very plan that the planner would have made for it.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from kgen.dtypes import Number
from kgen.formulas import Fixed, Replay, Trace
from kgen.ir.nodes import Const, Node, Size
from kgen.ir.scalars import ParamValue, Scalars
from kgen.planning import Request, planned
from kgen.schedule.planner import Plan
from kgen.tile.kernel import Kernel
from kgen.tile.operands import TensorMap

_MOST_REPLAYS = 32

# Each launch's kernel, blocks, threads, integers and tensor maps, and then the bytes of each scratch buffer.
Launches = tuple[
    tuple[tuple[Kernel, int, int, tuple[int, ...], tuple[TensorMap, ...]], ...], Mapping[str, int]
]


@dataclass
class _Family:
    # The one that was last of use comes first. Threads replace the tuple, and never change it.
    replays: tuple[Replay, ...] = ()
    plans: Counter[tuple[Kernel, ...]] = field(default_factory=Counter)

    def prefer(self, replay: Replay) -> None:
        self.replays = (replay, *(other for other in self.replays if other is not replay))[:_MOST_REPLAYS]


@lru_cache(maxsize=256)
def _family(key: object) -> _Family:
    return _Family()


def launches_of(request: Request) -> Launches:
    family, inputs = _family(request.family), inputs_of(request)
    for replay in family.replays:
        if found := replay(*inputs):
            family.prefer(replay)
            launches: Launches = found
            return launches
    known = planned.cache_info().misses
    plan = planned(request)
    if planned.cache_info().misses > known:
        count = family.plans[plan.kernels] = family.plans[plan.kernels] + 1
        # A trace costs several plans, so it is made ever more rarely: at the 4th plan, the 9th, the 16th.
        if count > 1 and math.isqrt(count) ** 2 == count and (new := traced(request)):
            family.prefer(new)
    return listed(plan)


def listed(plan: Plan) -> Launches:
    return tuple((x.kernel, x.blocks, x.threads, x.integers, x.maps) for x in plan.launches), plan.scratch


def inputs_of(request: Request) -> list[Any]:
    """What a replay takes."""
    inputs: list[Any] = [request.scalars.integer]
    _with_numbers(request, inputs.append)
    return inputs


def traced(request: Request) -> Replay | None:
    """None if the Formulas were planned otherwise, as when two of them are equal only by chance."""
    plan, trace = planned(request), Trace()
    work_out = trace.input(0)

    def given(number: int) -> int:
        # These shape the loops themselves.
        return int(trace.input(number)) if abs(number) <= 1 else trace.input(number)

    def host_value(node: Node) -> Any:
        value = request.scalars.integer(node)
        formula = trace.formula(value, f"{{}}({trace.constant(node)})", work_out)
        return formula.fixed() if abs(value) <= 1 else formula

    lengths, strides, params = _with_numbers(request, given)
    shapes = replace(request.shapes, lengths=lengths)
    scalars = _TracedScalars(shapes.sizes, params, host_value)
    try:
        again = replace(request, shapes=shapes, scalars=scalars, given_strides=strides).plan()
    except TypeError:  # A planner did something with a length that Formulas cannot do.
        return None
    # Comparing the kernels fixes every number that is written into them.
    if again.kernels != plan.kernels:
        return None
    launches, scratch = listed(again)
    fixed = [Fixed(launch.kernel) for launch in plan.launches]
    replay = trace.closed(
        (tuple((kernel, *rest) for kernel, (_, *rest) in zip(fixed, launches, strict=False)), scratch)
    )
    return replay if replay(*inputs_of(request)) == listed(plan) else None


def _with_numbers(request: Request, change: Callable[[int], Any]) -> tuple[Any, Any, dict[str, ParamValue]]:
    """Its lengths, strides and params, with each integer changed, always in one order."""

    def each(value: Any) -> Any:
        return (
            tuple(map(each, value))
            if type(value) is tuple
            else change(value)
            if type(value) is int
            else value
        )

    tables = request.shapes.lengths, request.given_strides, request.scalars.params
    lengths, strides, params = ({name: each(value) for name, value in table.items()} for table in tables)
    return lengths, strides, params


@dataclass(frozen=True)
class _TracedScalars(Scalars):
    host_value: Callable[[Node], int]

    def integer(self, node: Node) -> int:
        if isinstance(node, Const | Size):
            return int(node.value) if isinstance(node, Const) else self.sizes[node.axis]
        return self.host_value(self.spelt(node))

    def value(self, node: Node) -> Number:
        return super().value(node) if node.dtype.is_float else self.integer(node)
