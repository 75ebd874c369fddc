"""Lowers puts to stores at gathered offsets, and finds whether two of them could meet at one place.

cache.put(key, slot=start + n)
for n in 16, d in 128:  cache[128 * start + 128 * n + d] = key[128 * n + d] if 0 <= start + n < size(slot)
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from kgen.dtypes import BOOL, INT64, unsigned_like
from kgen.ir.bits import made_of_bits
from kgen.ir.nodes import FALSE, TRUE, Apply, At, Cast, Input, Node, Put, apply, cast, is_call
from kgen.lower.inline import Binding, Inliner
from kgen.lower.nest import Nest, Position, Read, Store, dense_strides, position, weighted_sum
from kgen.lower.ranges import Ranges
from kgen.passes.updates import Writes

_FIRST = position(0)


@dataclass(frozen=True, eq=False, repr=False)
class ContestedStore(Store):
    """Of the entries that have the same `place`, only the last may be stored."""

    entry: Node = _FIRST
    place: Node = _FIRST


@dataclass(frozen=True)
class Contest(Nest):
    """A nest of contested stores, which share their entries, places and guard."""

    # Entries can meet only within a run of this many, which is one batch.
    rivals: int
    # Every place is below this.
    places: int

    @property
    def store(self) -> ContestedStore:
        assert isinstance(self.stores[0], ContestedStore)
        return self.stores[0]


def nest_of_writes(group: Writes, inliner: Inliner) -> Nest:
    puts = {name: out.value for name, out in group.outputs.items() if isinstance(out.value, Put)}
    put, extents = next(iter(puts.values())), inliner.extents
    bindings = inliner.identity(group.parallel)
    indices = [inliner.lower(index, bindings) for index in put.indices]
    mask = inliner.lower(put.where, bindings) if put.where else TRUE
    varying = mask.axes.union(*(index.axes for index in indices))
    # Along a loop that changes only the value, each write replaces the one before.
    last = {loop: extents[loop] - 1 for loop in inliner.loops(put.over) if loop not in varying}
    bindings |= {axis: _fixed(bindings[axis], last) for axis in put.over}
    stores = []
    for name, own in puts.items():
        output = group.outputs[name]
        home = Input(output.dtype.computed, name, output.dtype, output.axes)
        read = inliner.lower(At(home.dtype, home, put.along, put.indices, None), bindings)
        read = read.value if isinstance(read, Cast) else read
        assert isinstance(read, Read) and isinstance(read.at, Position)
        affine, gather = _affine_part(read.gather) if read.gather else (position(0), None)
        guard = apply("logical_and", BOOL, read.guard or TRUE, mask)
        bits, at = made_of_bits(own.new, output.dtype), weighted_sum([(read.at, 1), (affine, 1)])
        buffer = replace(read.buffer, dtype=unsigned_like(output.dtype) if bits else output.dtype)
        value = cast(inliner.lower(bits or own.new, bindings), buffer.dtype)
        if guard is not FALSE:
            stores.append(Store(buffer.dtype, buffer, at, value, gather, None if guard is TRUE else guard))
    parallel = tuple(loop for loop in inliner.loops(group.parallel) if loop not in last)
    writers = [loop for loop in inliner.loops(put.over) if loop in varying]
    if not stores or _are_distinct(indices, writers, inliner.ranges):
        return Nest(extents, parallel, (), tuple(stores), inliner.labels, hints=inliner.hints)
    batch = [loop for loop in parallel if loop in varying and loop not in writers]
    lengths = [inliner.shapes.sizes[axis] for axis in put.along]
    terms: list[Node] = [_counting(batch, extents, math.prod(lengths))] if batch else []
    terms += [
        index if step == 1 else apply("multiply", INT64, index, position(step))
        for index, step in zip(indices, dense_strides(lengths), strict=True)
    ]
    entry, place = (
        _counting([*batch, *writers], extents),
        reduce(lambda a, b: apply("add", INT64, a, b), terms),
    )
    contested = tuple(
        ContestedStore(s.dtype, s.buffer, s.at, s.value, s.gather, s.guard, entry, place) for s in stores
    )
    rivals, batches = (math.prod(extents[loop] for loop in loops) for loops in (writers, batch))
    return Contest(extents, parallel, (), contested, inliner.labels, rivals, batches * math.prod(lengths))


def _counting(loops: Sequence[str], extents: Mapping[str, int], step: int = 1) -> Position:
    strides = dense_strides(extents[loop] for loop in loops)
    return position(0, ((loop, stride * step) for loop, stride in zip(loops, strides, strict=True)))


def _fixed(binding: Binding, points: Mapping[str, int]) -> Binding:
    indices = (
        next((position(points[loop]) for loop in index.axes if loop in points), index)
        for index in binding.indices
    )
    return replace(binding, indices=tuple(indices))


def _affine_part(node: Node) -> tuple[Position, Node | None]:
    """A sum's terms that are affine in the loops, and the rest."""
    if isinstance(node, Position):
        return node, None
    if is_call(node, "add", "subtract", "multiply") and node.dtype is INT64:
        assert isinstance(node, Apply)
        name, ((a, left), (b, right)) = node.function.name, map(_affine_part, node.args)
        if name != "multiply" and (a.strides or b.strides):
            rest = (
                apply(name, INT64, left or position(0), right) if right and (left or name != "add") else None
            )
            return weighted_sum([(a, 1), (b, 1 if name == "add" else -1)]), rest or left or right
        if a.strides and not (b.strides or right):
            return weighted_sum([(a, b.offset)]), left and apply(name, INT64, left, b)
    return position(0), node


def _are_distinct(indices: Sequence[Node], loops: Collection[str], ranges: Ranges) -> bool:
    """Whether the indices tell every point of these loops from every other, whatever the data."""
    unknown, quotients = set(loops), {index.children for index in indices if is_call(index, "floor_divide")}
    # A quotient and a remainder between them tell what was divided.
    divided = (index.children for index in indices if is_call(index, "remainder"))
    indices = [*indices, *(a for a, b in divided if (a, b) in quotients and ranges(b)[0] > 0 and not b.axes)]
    while told := {loop for index in indices for loop in _told_by(index, unknown, ranges)}:
        unknown -= told
    return not unknown


def _told_by(index: Node, unknown: set[str], ranges: Ranges) -> list[str]:
    """The unknown loops whose points follow from an index, as the digits of a number do."""
    period = 2**64
    if is_call(index, "remainder") and not index.children[1].axes:
        index, (period, most) = index.children[0], ranges(index.children[1])
        # A sum that wraps keeps its residue only modulo a power of two.
        if period != most or period < 1 or (ranges(index) == INT64.limits and period & (period - 1)):
            return []
    affine, rest = _affine_part(index)
    if rest and not unknown.isdisjoint(rest.axes):
        return []
    digits, reach = sorted((abs(stride), loop) for loop, stride in affine.strides if loop in unknown), 0
    for stride, loop in digits:
        if stride <= reach:
            return []
        reach += stride * (ranges.extents[loop] - 1)
    return [loop for _, loop in digits] if reach < period else []
