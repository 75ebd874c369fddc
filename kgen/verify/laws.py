"""Whether users' reducers keep their laws, on single elements and on the states of long rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from kgen.dtypes import Array
from kgen.ir.nodes import Apply, Node, Reducer, RowOp, Scan, is_call, merges_by
from kgen.verify.reducers import PLAIN
from kgen.verify.reference import Arguments, Evaluator, Jittered, State

_SAMPLES = 256
_TOLERANCE = 1e-7
# No machine holds a row of more than 2 to this power.
_MOST_DOUBLINGS = 40
_TRIALS = 4
# Two long states differ if they are this many times further apart than rounding moves either.
_SAFETY = 64

# A state's name, or `combine` of two of these.
_Grouping = str | tuple["_Grouping", "_Grouping"]


@dataclass(frozen=True)
class _Law:
    name: str
    sides: tuple[_Grouping, _Grouping]
    states: str


_LAWS = (
    _Law("identity", (("empty", "a"), "a"), "a"),
    _Law("identity", (("a", "empty"), "a"), "a"),
    _Law("identity", ((("empty", "empty"), "a"), "a"), "a"),
    _Law("commutativity", (("a", "b"), ("b", "a")), "ab"),
    _Law("associativity", ((("a", "b"), "c"), ("a", ("b", "c"))), "abc"),
)


def broken_law(arguments: Arguments, any_values: bool = False) -> str | None:
    """Tries each reducer on its own operands: those of moderate size, unless `any_values`."""
    uses = [node for node in arguments.nodes if isinstance(node, RowOp) and isinstance(node.how, Reducer)]
    if not uses:
        return None
    evaluator = Evaluator(arguments)
    evaluator.outputs()
    with np.errstate(all="ignore"):
        return next((problem for node in uses for problem in _violations(evaluator, node, any_values)), None)


def _violations(evaluator: Evaluator, node: RowOp, any_values: bool) -> Iterator[str]:
    reducer, arguments = node.how, evaluator.arguments
    assert isinstance(reducer, Reducer)
    laws = [law for law in _LAWS if law.name != "commutativity" or not isinstance(node, Scan)]
    args, selected = evaluator.operands(node)

    def usable(tested: Sequence[Array]) -> Array:
        moderate = ((arg == 0) | ((np.abs(arg) > 1e-3) & (np.abs(arg) < 1e3)) for arg in tested)
        return reduce(np.logical_and, moderate, selected)

    if states := _sample(evaluator, reducer, args, usable([] if any_values else args)):
        trial = _Trial(evaluator, reducer, states)
        yield from (trial.describe(law, i) for law in laws for i in np.flatnonzero(trial.breaks(law))[:1])
    if all(merges_by(reducer, i) in PLAIN for i in range(len(reducer.fields))):
        return
    # A limit may be out of three elements' reach, as in a sum that saturates.
    watched = _InRange(arguments)
    if states := _sample(evaluator, reducer, args, usable([arg for arg in args if arg.dtype.kind == "f"])):
        doublings = np.random.default_rng(0).integers(_doublings(arguments, node) + 1, size=(3, _SAMPLES))
        trial = _Trial(watched, reducer, _doubled(watched, reducer, states, doublings))
        for law in laws:
            watched.fits = np.array(True)
            broken = trial.breaks(law)
            if (broken := broken & watched.fits).any():
                yield from (trial.describe(law, i) for i in np.flatnonzero(broken & trial.is_stable(law))[:1])


def _sample(evaluator: Evaluator, reducer: Reducer, args: Sequence[Array], usable: Array) -> list[State]:
    """The states of three elements of one row. Where another is unusable, the first stands in for it."""
    if not usable.any():
        return []
    random = np.random.default_rng(0)
    first = np.argwhere(usable)[random.integers(np.count_nonzero(usable), size=_SAMPLES)]
    picks = [tuple(first.T)]
    for _ in range(2):
        other = (*picks[0][:-1], random.integers(usable.shape[-1], size=_SAMPLES))
        picks.append((*other[:-1], np.where(usable[other], other[-1], picks[0][-1])))
    return [evaluator.lift(reducer, [arg[pick] for arg in args]) for pick in picks]


def _doublings(arguments: Arguments, node: RowOp) -> int:
    """How often an element may be doubled, so that three such runs fit in a row that the spec allows."""
    program, sizes = arguments.program, arguments.scalars.sizes
    length = math.prod(sizes[axis] for axis in node.over)

    def allows(axis: str, factor: int) -> bool:
        longer = replace(arguments.scalars, sizes={**sizes, axis: sizes[axis] * factor})
        return axis not in program.spec.sizes and all(map(longer.value, program.require))

    factors = (2**power for power in range(_MOST_DOUBLINGS - length.bit_length(), 0, -1))
    factor = next((factor for factor in factors if any(allows(axis, factor) for axis in node.over)), 1)
    return max((length * factor // 3).bit_length() - 1, 0)


def _doubled(watched: "_InRange", reducer: Reducer, states: Sequence[State], doublings: Array) -> list[State]:
    """The states of runs of equal elements. A run stops growing before it would leave a type's range."""
    state = [np.stack(fields) for fields in zip(*states, strict=True)]
    for done in range(doublings.max()):
        watched.fits = done < doublings
        twice = watched.combine(reducer, state, state)
        state = [np.where(watched.fits, new, old) for new, old in zip(twice, state, strict=True)]
    return [list(fields) for fields in zip(*state, strict=True)]


class _InRange(Evaluator):
    """Notes where an integer wraps, or a float overflows or underflows. No law need survive that."""

    fits: Array = np.array(True)

    def scalar(self, node: Node, values: Mapping[Node, Array]) -> Array:
        result = super().scalar(node, values)
        if node.dtype.is_float:
            size = np.abs(result)
            inside = (size == 0) | ((size > node.dtype.tiniest**0.5) & (size < node.dtype.limits[1] ** 0.5))
            infinite = reduce(np.logical_or, (np.isinf(values[child]) for child in node.children))
            self.fits = self.fits & (inside | infinite | is_call(node, "where", "minimum", "maximum"))
        elif isinstance(node, Apply) and is_call(node, "add", "subtract", "multiply", "power"):
            true = node.function.numpy(*(values[arg].astype(np.float64) for arg in node.args))
            self.fits = self.fits & (np.abs(true - result) < 2.0**62)
        return result


class _Trial:
    def __init__(self, evaluator: Evaluator, reducer: Reducer, states: Sequence[State]) -> None:
        self.evaluator, self.reducer = evaluator, reducer
        empty = [np.broadcast_to(field, _SAMPLES) for field in evaluator.rule(reducer.empty, {})]
        self.states = {"empty": empty, **dict(zip("abc", states, strict=True))}

    def state(self, grouping: _Grouping) -> State:
        if isinstance(grouping, str):
            return self.states[grouping]
        return self.evaluator.combine(self.reducer, self.state(grouping[0]), self.state(grouping[1]))

    def breaks(self, law: _Law) -> Array:
        sizes = (np.abs(field.astype(np.float64)) for name in "abc" for field in self.states[name])
        scale = reduce(np.fmax, sizes)

        def differ(left: State, right: State) -> Array:
            return np.asarray(
                np.any([_differ(x, y, scale) for x, y in zip(left, right, strict=True)], axis=0)
            )

        def results(side: _Grouping) -> State:
            return [self.evaluator.finish(self.reducer, self.state(g)) for g in (side, (side, "c"))]

        differs = differ(*map(self.state, law.sides))
        # Two states may spell one result differently, so they must differ in what they finish as too.
        return differs & differ(*map(results, law.sides)) if differs.any() else differs

    def is_stable(self, law: _Law) -> Array:
        """Where the two sides are further apart than rounding can explain."""
        jittered, slots = Jittered(self.evaluator.arguments, np.random.default_rng(0)), self.reducer.fields
        native = [
            [jittered.typed(field, slot.dtype) for field, slot in zip(self.states[name], slots, strict=True)]
            for name in "abc"
        ]
        exact, rough = [self.state(side) for side in law.sides], _Trial(jittered, self.reducer, native)
        runs = [
            (rough.state(side), own)
            for side, own in zip(law.sides, exact, strict=True)
            for _ in range(_TRIALS)
        ]
        noise = np.max([_gaps(*pair) for pair in runs], axis=0)
        return np.asarray((_gaps(*exact) > _SAFETY * noise).any(0))

    def describe(self, law: _Law, i: int) -> str:
        def shown(grouping: _Grouping) -> str:
            fields = zip(self.reducer.fields, self.state(grouping), strict=True)
            return "{" + ", ".join(f"{slot.name}: {field[i].item()!r}" for slot, field in fields) + "}"

        left, right = (f"{_text(side)} is {shown(side)}" for side in law.sides)
        given = ", ".join(f"{name} = {shown(name)}" for name in law.states)
        return (
            f"the reducer `{self.reducer.name}` breaks the law of {law.name}. With {given},\n"
            f"  {left}, but\n  {right}."
        )


def _text(grouping: _Grouping) -> str:
    return grouping if isinstance(grouping, str) else f"combine({_text(grouping[0])}, {_text(grouping[1])})"


def _gaps(left: State, right: State) -> Array:
    """For each field, how far apart two states are. Integers are exact, so any gap counts as 1."""
    pairs = zip(left, right, strict=True)
    return np.array(
        [np.where(x == y, 0, np.abs(x - y) if x.dtype.kind == "f" else 1) for x, y in pairs], float
    )


def _differ(x: Array, y: Array, scale: Array) -> Array:
    if x.dtype.kind != "f":
        return np.asarray(x != y)
    return ~np.isclose(x, y, _TOLERANCE, _TOLERANCE * np.where(np.isfinite(scale), scale, 0), equal_nan=True)
