"""Executables as formulas of a call's lengths and params, so that a new shape skips checks and planning.

A call is checked and planned once more, on Formulas. A later one that passes that trace's guards gets the
very executable that planning would have made for it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from kgen.call import Call, resolve
from kgen.formulas.numbers import given, plain
from kgen.formulas.replaying import Replay, replay_of
from kgen.formulas.traces import Trace
from kgen.lang.spec import Spec
from kgen.pipeline import compile_call, executable_of
from kgen.planning import Request, plan_call
from kgen.running import check_fit_on_device, prepared
from kgen.runtime.arrays import Layout, StandIn, is_tensor, layout_of
from kgen.runtime.forms import is_open_number
from kgen.schedule.planner import Plan
from kgen.target import PACK_BYTES, Target

_T = TypeVar("_T")
_MOST_REPLAYS = 256
# A family is first traced at this many planned calls.
_FIRST_TRACE = 3
# In plans: what a trace costs, the most that a family has to spend, and what it gains for a planned call.
_TRACE_COST, _MOST_CREDIT, _ALLOWANCE = 3, 24, 1 / 16
# Arrays stand this far apart, so that no guard depends on where the real ones were.
APART = 2**50


def traced_plan(call: Call, example: Call, target: Target) -> Plan | None:
    """That of a call on Formulas, which `example` is on their values.

    None if the two were planned otherwise, as when two Formulas are equal only by chance.
    """
    known = plan_call(example, target)
    try:
        plan = Request.of(call, target).plan()
    except TypeError:  # A planner did something with a length that Formulas cannot do.
        return None
    # Comparing the kernels fixes every number that is written into them.
    if [launch.kernel for launch in plan.launches] != [launch.kernel for launch in known.launches]:
        return None
    pairs = zip(plan.launches, known.launches, strict=True)
    return replace(plan, launches=tuple(replace(own, kernel=other.kernel) for own, other in pairs))


def traced(
    spec: Spec,
    arguments: Mapping[str, Any],
    target: Target,
    varying: Collection[int] | None = None,
    loose: bool = False,
) -> Replay | None:
    """It takes the numbers that `family_of` finds in the arguments. Only those at `varying` may change."""
    example, trace = resolve(spec, (), arguments), Trace(loose)
    stand_ins = _StandIns(trace, varying)
    call = resolve(spec, (), stand_ins.arguments(spec, arguments))
    check_fit_on_device(prepared(call))
    if not (plan := traced_plan(call, example, target)):
        return None
    known = compile_call(example, target)
    replay = replay_of(trace, executable_of(call, target, plan, known.source, known.entries))
    return replay if replay(*stand_ins.numbers) == known else None


def traced_choice(
    spec: Spec,
    arguments: Mapping[str, Any],
    choose: Callable[[Mapping[str, Any]], object],
    varying: Collection[int],
) -> Replay | None:
    """It says whether `choose` would give what it does for these arguments."""
    trace = Trace()
    try:
        is_alike = choose(_StandIns(trace, varying).arguments(spec, arguments)) == choose(arguments)
    except TypeError:  # As in `traced_plan`.
        return None
    return replay_of(trace, True) if is_alike else None


class _StandIns:
    """Arguments whose numbers are a trace's inputs, in the order that `family_of` lists them."""

    def __init__(self, trace: Trace, varying: Collection[int] | None) -> None:
        self.trace, self.varying = trace, varying
        self.numbers: list[Any] = []
        self._lengths: dict[int, int] = {}
        self._addresses: dict[object, int] = {}

    def arguments(self, spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.of(value, name in spec.params) for name, value in given.items()}

    def of(self, value: Any, is_param: bool) -> Any:
        if is_open_number(value):
            return self._input(value, is_param)
        if isinstance(value, list | tuple):
            return type(value)(self.of(item, is_param) for item in value)
        layout = layout_of(value)
        return self._array(layout, layout.dtype.itemsize if is_tensor(value) else 1) if layout else value

    def _input(self, number: Any, may_vary: bool = True) -> Any:
        varies = may_vary and (self.varying is None or len(self.numbers) in self.varying)
        self.numbers.append(number)
        formula: Any = given(self.trace, number)
        # The smallest integers shape the loops themselves.
        return formula if varies and (type(number) is float or abs(number) > 1) else formula.fixed()

    def _array(self, layout: Layout, unit: int) -> StandIn:
        """Equal lengths are one Formula, and dense strides are made of them, so that few guards are left."""
        shape = []
        for length in map(self._input, layout.shape):
            first = self._lengths.setdefault(plain(length), length) if type(length) is not int else length
            shape.append(first if first == length else length)
        strides = [self._input(stride // unit) * unit for stride in layout.strides]
        dense = layout.dtype.itemsize
        for place in reversed(range(len(shape))):
            if plain(strides[place]) == plain(dense) and strides[place] == dense:
                strides[place] = dense
            dense = strides[place] * shape[place]
        owner = layout.address if layout.has_memory else len(self.numbers)
        start = self._addresses.setdefault(owner, APART * (len(self._addresses) + 1))
        return StandIn(
            layout.dtype, (*shape,), (*strides,), start + layout.address % PACK_BYTES, layout.device
        )


class Family(Generic[_T]):
    """The replays of calls that differ only in their numbers, each with what its caller needs beside it."""

    def __init__(self) -> None:
        # The one that was last of use comes first. Threads replace the tuple, and never change it.
        self.replays: tuple[tuple[Replay, _T], ...] = ()
        self.varying: frozenset[int] = frozenset()
        self._last: Sequence[Any] = ()
        self._planned, self._credit = 0, _MOST_CREDIT / 2

    def replayed(self, numbers: Sequence[Any]) -> tuple[Any, _T] | None:
        replays = self.replays
        for entry in replays:
            if result := entry[0](*numbers):
                if entry is not replays[0]:
                    self._prefer(entry)
                self._credit += 1
                return result, entry[1]
        return None

    def is_due(self, numbers: Sequence[Any]) -> bool:
        """Notes a call that had to be planned, and says whether to trace it.

        Traces are paid for by the plans that replays have saved, so useless ones soon become rare.
        """
        changed = (i for i, (new, old) in enumerate(zip(numbers, self._last, strict=False)) if new != old)
        self.varying, self._last = self.varying.union(changed), numbers
        self._planned, self._credit = self._planned + 1, min(self._credit + _ALLOWANCE, _MOST_CREDIT)
        if self._planned < _FIRST_TRACE or self._credit < _TRACE_COST or not self.varying:
            return False
        self._credit -= _TRACE_COST
        return True

    def add(self, replay: Replay, beside: _T) -> None:
        self._prefer((replay, beside))

    def _prefer(self, entry: tuple[Replay, _T]) -> None:
        self.replays = (entry, *(other for other in self.replays if other is not entry))[:_MOST_REPLAYS]
