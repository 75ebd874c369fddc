"""Picks the cheapest instructions that provably give the language's 64-bit results.

`abs(a - b)` on uint8 stays within [0, 255], so it is worked out in int32. A sum that may pass
int64 is made to wrap, which C++ does not promise.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

from kgen.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64, DType
from kgen.formulas import least
from kgen.ir.functions import FUNCTIONS, Rule
from kgen.ir.nodes import (
    Apply,
    Cast,
    Const,
    Node,
    Reducer,
    Slot,
    Sweep,
    cast,
    constant,
    is_call,
    is_draw,
    merges_by,
    rewrite,
)
from kgen.ir.ranges import Range, exact_range, within
from kgen.ir.scalars import Scalars
from kgen.ir.stencils import Staged, Tap
from kgen.lower.divisions import Divisions, Gpu
from kgen.lower.draws import blocks_and_rest, with_words_compared
from kgen.lower.guards import guarded_once, with_range_test
from kgen.lower.nest import (
    MAX_BATCH,
    Field,
    Fold,
    Nest,
    Pick,
    Position,
    Read,
    Scalar,
    Store,
    position,
)
from kgen.lower.ranges import Ranges, updates


def narrow(
    nest: Nest, scalars: Scalars, place: Callable[[Position], Node], gpu: Gpu | None = None
) -> dict[Node, Node]:
    """Maps each node to its narrow form. `place` gives that of a position, in int32 or int64."""
    return rewrite(nest.stores, _Narrower(Ranges(nest.extents, scalars), place, gpu).change)


def with_wrapping_sums(nest: Nest, ranges: Ranges) -> Nest:
    """A running sum of which only the low 32 bits are used needs no more than those."""
    whole = {
        child.fold
        for node in nest.nodes
        if not (isinstance(node, Cast) and node.to.is_int and node.to.size <= INT32.size)
        for child in node.children
        if isinstance(child, Field)
    }
    wide = {
        node.fold
        for node in nest.nodes
        if isinstance(node, Field) and node.dtype is INT64 and _fitting(ranges(node)) is INT64
    }

    def change(old: Node, node: Node) -> Node:
        if isinstance(node, Fold) and node.running and node.is_builtin("sum") and old in wide - whole:
            return replace(node, reducer=node.reducer.with_rules(lambda rule: cast(rule, INT32)))
        return node

    return nest.rewritten(change) if wide - whole else nest


def _fitting(*spans: Range) -> DType:
    return INT32 if all(within(span, INT32.limits) for span in spans) else INT64


def _as(node: Node, dtype: DType) -> Node:
    if isinstance(node, Const):
        return constant(node.value, dtype)
    if isinstance(node, Cast) and node.value.dtype is dtype and node.to is INT64 and dtype is INT32:
        return node.value
    return node if node.dtype is dtype else Cast(dtype, node, dtype)


def _call(name: str, dtype: DType, args: Iterable[Node]) -> Node:
    return Apply(dtype, FUNCTIONS[name], tuple(args))


class _Narrower:
    def __init__(self, ranges: Ranges, place: Callable[[Position], Node], gpu: Gpu | None = None) -> None:
        self.ranges, self.place, self.on_gpu = ranges, place, gpu is not None
        self.divisions = Divisions(ranges, gpu)
        self.narrowed: dict[Node, Node] = {}
        # Sums that are known to stay in range, though their operands' ranges would not show it.
        self.bounded: set[Node] = set()

    def change(self, old: Node, node: Node) -> Node:
        if isinstance(old, Read | Store) and isinstance(node, Read | Store) and old.gather:
            node = replace(node, gather=self._gather(old, old.gather))
        self.narrowed[old] = self._narrow(old, node)
        return self.narrowed[old]

    def _gather(self, read: Read | Store, gather: Node) -> Node:
        """An offset is 32-bit if it fits wherever its guard lets it be read."""
        narrow, span, at = self.narrowed[gather], self.ranges.where(read.guard)(gather), self.ranges(read.at)
        if self.narrowed[read.at].dtype is not INT32:
            return narrow
        if _fitting(span, (span[0] + at[0], span[1] + at[1])) is INT64:
            return _as(narrow, INT64)
        return _as(
            self._wrapping(gather)
            if is_call(gather, "add", "multiply") and narrow.dtype is INT64
            else narrow,
            INT32,
        )

    def _wrapping(self, node: Node) -> Node:
        """The low 32 bits of a sum of products. Unsigned, since outside its guard it may overflow."""
        if (
            isinstance(node, Apply)
            and is_call(node, "add", "multiply")
            and self.narrowed[node].dtype is INT64
        ):
            return _call(node.function.name, UINT32, map(self._wrapping, node.args))
        narrow = self.narrowed[node]
        if isinstance(narrow, Const):
            return constant(int(narrow.value) % 2**32, UINT32)
        widened = isinstance(narrow, Cast) and narrow.to is INT64 and narrow.value.dtype is INT32
        return _as(narrow.children[0] if widened else narrow, UINT32)

    def _narrow(self, old: Node, node: Node) -> Node:
        match node:
            case Position():
                return self.place(node)
            case Const() | Scalar() | Read() | Field() | Pick() | Slot() | Staged() | Tap() if (
                node.dtype is INT64
            ):
                return replace(node, dtype=_fitting(self.ranges(old)))
            case Cast():
                return self._cast(old, node)
            case Apply():
                assert isinstance(old, Apply)
                return self._simplified(old, self._apply(old, node))
            case Fold():
                assert isinstance(old, Fold)
                count = math.prod(self.ranges.extents[loop] for loop in old.loops)
                reducer, batch = (
                    _narrow_reducer(old.reducer, self.ranges.inside(old, n), self.on_gpu)
                    for n in (count, least(count, MAX_BATCH))
                )
                args = tuple(_as(arg, slot.dtype) for arg, slot in zip(node.args, reducer.args, strict=True))
                bounds = tuple(_as(bound, self.place(position(0)).dtype) for bound in node.bounds)
                return replace(node, reducer=reducer, batch=batch, args=args, bounds=bounds)
            case Store(value=Cast(to=to) as value) if to is node.buffer.dtype and to.is_narrow_float:
                # Storing a narrow float rounds it.
                return replace(node, value=self.divisions.stored(value.value, to))
            case Store() if node.buffer.dtype is FLOAT32:
                return replace(node, value=self.divisions.stored(node.value, FLOAT32))
        return node

    def _simplified(self, old: Apply, node: Node) -> Node:
        if not (self.on_gpu and isinstance(node, Apply)):
            return node
        if is_call(node, "where"):
            return guarded_once(node)
        last = old.args[-1]
        is_bound = is_call(old, "logical_and") and is_call(last, "less") and last.children[1].dtype is INT64
        return with_range_test(node) if is_bound and self.ranges(last.children[1])[0] >= 0 else node

    def _cast(self, old: Node, node: Cast) -> Node:
        value, to, span = node.value, node.to, self.ranges(old.children[0])
        if to.is_narrow_float and value.dtype is not FLOAT32:
            exact = not value.dtype.is_float and within(span, (-(2**24), 2**24))
            source = _as(value, INT64) if value.dtype is INT32 else value
            return replace(
                node, value=_as(value, FLOAT32) if exact else _call("round_to_odd", FLOAT32, [source])
            )
        if node.dtype is not INT64:
            return node
        if not value.dtype.is_float and within(span, to.limits):
            return _as(value, _fitting(span))
        return replace(node, dtype=_fitting(to.limits))

    def _on_bits(self, old: Apply, node: Apply) -> Node:
        (operand,) = node.args
        if operand.dtype is INT64 and within(self.ranges(old.args[0]), UINT32.limits):
            is_widened = isinstance(operand, Cast) and operand.to is UINT32
            operand = replace(operand, dtype=UINT32) if is_widened else _as(operand, UINT32)
        return _call(
            node.function.name, _fitting(self.ranges(old)) if old.dtype is INT64 else old.dtype, [operand]
        )

    def _draw(self, old: Apply, node: Apply) -> Node:
        key, parts = node.args[0], blocks_and_rest(old.args[1], self.ranges)
        is_done = self.narrowed.__contains__
        new = rewrite(parts, lambda old, node: self.narrowed.get(old) or self.change(old, node), is_done)
        key = key.value if isinstance(key, Cast) and key.value.dtype is UINT64 and key.to is INT64 else key
        word = _call(f"{node.function.name}_word", UINT32, [key, *map(new.__getitem__, parts)])
        return _call(f"to_{node.function.name}", FLOAT32, [word])

    def _apply(self, old: Apply, node: Apply) -> Node:
        name = node.function.name
        if name == "divide":
            return self.divisions.cheapest(old, node)
        if is_draw(node):
            return self._draw(old, node)
        if node.function.rule is Rule.BITS:
            return self._on_bits(old, node)
        operands = [arg for arg in old.args if arg.dtype is INT64]
        if not operands:
            return with_words_compared(node)
        spans = [self.ranges(arg) for arg in old.args]
        exact = self.ranges(old) if old.dtype is BOOL or old in self.bounded else exact_range(old, spans)
        dtype = _fitting(exact or INT64.limits, *map(self.ranges, operands))
        overflows = exact is None or not within(exact, INT64.limits)
        args = list(node.args)
        if name in ("add", "subtract", "multiply") and overflows:
            name = f"wrapping_{name}"
        elif name == "negative" and overflows:
            name, args = "wrapping_subtract", [constant(0), *args]
        elif name in ("floor_divide", "remainder") and spans[0][0] >= 0 and spans[1][0] > 0:
            name = "quotient" if name == "floor_divide" else "residue"
        elif name.endswith("shift"):
            dtype = dtype if within(spans[1], (0, 31)) else INT64
            defined = name == "right_shift" or (spans[0][0] >= 0 and not overflows)
            name = f"small_{name}" if defined and within(spans[1], (0, 63)) else name
        typed = (arg if arg.dtype is BOOL else _as(arg, dtype) for arg in args)
        return _call(name, BOOL if old.dtype is BOOL else dtype, typed)


def _in_base_two(step: Node) -> Node:
    """`total + exp(x - peak)`, at half the cost. Only terms that are far below the peak lose bits."""
    term = step.children[1] if is_call(step, "add") and step.dtype is FLOAT32 else step
    if term is step or not (is_call(term, "exp") and is_call(term.children[0], "subtract")):
        return step
    exponent = _call("multiply", FLOAT32, [term.children[0], constant(math.log2(math.e), FLOAT32)])
    return _call("add", FLOAT32, [step.children[0], _call("exp2", FLOAT32, [exponent])])


@lru_cache(maxsize=4096)
def _narrow_reducer(reducer: Reducer, ranges: Ranges, on_gpu: bool) -> Reducer:
    inside = _Narrower(ranges, lambda position: position)
    for i, slot in enumerate(reducer.fields):
        summed = merges_by(reducer, i) == "add" and inside.ranges(slot) != slot.dtype.limits
        inside.bounded.update(rule[i] for rule in updates(reducer) if summed)
    new = rewrite([*reducer.args, *reducer.fields, *reducer.rules], inside.change)

    def slots(old: tuple[Slot, ...]) -> tuple[Slot, ...]:
        return tuple(replace(slot, dtype=new[slot].dtype) for slot in old)

    def rule(old: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(_as(new[node], new[slot].dtype) for node, slot in zip(old, reducer.fields, strict=False))

    def step(sweep: Sweep) -> tuple[Node, ...]:
        return tuple(map(_in_base_two, rule(sweep.step))) if on_gpu else rule(sweep.step)

    return replace(
        reducer,
        args=slots(reducer.args),
        fields=slots(reducer.fields),
        empty=rule(reducer.empty),
        lift=rule(reducer.lift),
        combine=rule(reducer.combine),
        finish=new[reducer.finish],
        sweeps=tuple(Sweep(step(sweep), rule(sweep.then)) for sweep in reducer.sweeps),
        labels=tuple((new[node], label) for node, label in reducer.labels if node in new),
    )
