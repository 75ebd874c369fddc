"""Takes several words at a time in a sum of `bitwise_count`, so that it needs fewer counts.

A GPU counts bits at a quarter of the rate of other logic. So narrow words are packed into whole ones, and
then each carry-save adder turns three words into two:

    count(a) + count(b) + count(c)
    count(a ^ b ^ c) + 2 * count(a & b | (a ^ b) & c)
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from kgen.dtypes import INT32, INT64, UINT8, UINT16, UINT32, UINT64, DType
from kgen.ir.nodes import Apply, Cast, Node, apply, cast, constant, is_call, rewrite, walk
from kgen.ir.ranges import within
from kgen.ir.scalars import Scalars
from kgen.lower.nest import Fold, Nest, Position, Read, position, where_of
from kgen.lower.ranges import Ranges

# The whole words of a step. With more, a tile's operands would not fit in registers.
_MOST_WORDS = 8
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert")


def with_fewer_counts(nest: Nest, scalars: Scalars, misalignment: Mapping[str, int]) -> Nest:
    for loop in dict.fromkeys(
        node.loops[-1] for node in nest.nodes if isinstance(node, Fold) and _counts(node)
    ):
        folds = [node for node in nest.nodes if isinstance(node, Fold) and loop in node.loops]
        is_theirs = not any(loop in node.axes for node in walk(nest.stores, folds.__contains__))
        if is_theirs and loop not in nest.parallel and all(map(_counts, folds)):
            nest = _in_steps(nest, loop, folds, Ranges(nest.extents, scalars), misalignment)
    return nest


def _counts(fold: Fold) -> bool:
    is_plain = bool(fold.loops) and not (fold.where or fold.running)
    return is_plain and fold.is_builtin("sum") and is_call(fold.args[0], "bitwise_count")


def _in_steps(
    nest: Nest, loop: str, folds: Sequence[Fold], ranges: Ranges, misalignment: Mapping[str, int]
) -> Nest:
    def width_of(word: Node) -> DType:
        low, high = ranges(word)
        fitting = (width for width in (UINT8, UINT16, UINT32) if within((0, max(-low, high)), width.limits))
        return next(fitting, UINT64)

    extent = nest.extents[loop]
    width = max((width_of(fold.args[0].children[0]) for fold in folds), key=lambda dtype: dtype.size)
    if width.size < UINT32.size and extent % (UINT32.size // width.size):
        width = UINT32
    lanes = max(UINT32.size // width.size, 1)
    most = _MOST_WORDS // 2 if width is UINT64 else _MOST_WORDS
    # Tiles of pairs need a loop: one that they sweep, or else two steps of this one.
    least_steps = 1 if set(nest.row) - {loop} else 2
    steps = (lanes * words for words in range(most, 0, -1))
    step = next((step for step in steps if extent % step == 0 and extent >= least_steps * step), lanes)
    if (step < 3 and lanes == 1) or not extent:
        return nest

    def without(loops: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(other for other in loops if other != loop or step < extent)

    def moved(root: Node, offset: int) -> Node:
        """The value at one point of a step."""

        def change(_: Node, node: Node) -> Node:
            if not isinstance(node, Position):
                return node
            stride = node.stride(loop)
            more = stride * (step - 1) if step < extent else -stride
            return position(node.offset + offset * stride, [*node.strides, (loop, more)])

        return rewrite([root], change, lambda node: loop not in node.axes)[root]

    def packed(root: Node, first: int) -> Node:
        """Logic acts on each lane alone, so its operands are packed, each once for its side."""

        def is_logic(node: Node) -> bool:
            keeps_lane = isinstance(node, Cast) and node.value.dtype.is_int and node.to.size >= width.size
            return node.dtype.is_int and (keeps_lane or is_call(node, *_BITWISE))

        def change(old: Node, node: Node) -> Node:
            if not is_logic(old):
                parts = [moved(old, first + lane) for lane in range(lanes)]
                return _read_whole(parts, width, misalignment) or _side_by_side(parts, width)
            return replace(node, dtype=width.computed) if isinstance(node, Apply) else node.children[0]

        return rewrite([root], change, lambda node: not is_logic(node))[root]

    def change(old: Node, node: Node) -> Node:
        if not (old in folds and isinstance(node, Fold)):
            return node
        word = node.args[0].children[0]
        if ranges(old.children[0].children[0])[0] < 0:
            word = apply("abs", INT64, word)
        total = _total([packed(word, first) for first in range(0, step, lanes)])
        return replace(node, loops=without(node.loops), args=(total,))

    extents = {name: nest.extents[name] for name in without(tuple(nest.extents))}
    extents |= {loop: extent // step} if step < extent else {}
    return replace(nest.rewritten(change), extents=extents, row=without(nest.row))


def _read_whole(lanes: Sequence[Node], width: DType, misalignment: Mapping[str, int]) -> Node | None:
    """One read, if the lanes lie in memory as an aligned word."""
    first, count = lanes[0], len(lanes)
    if count == 1 or not isinstance(first, Read) or first.gather or first.guard:
        return None
    at, buffer = where_of(first), first.buffer
    follows = isinstance(lanes[1], Read) and where_of(lanes[1]).offset == at.offset + 1
    if not follows or buffer.dtype.size != width.size or misalignment.get(buffer.name, 0) % INT32.size:
        return None
    if at.offset % count or any(stride % count for _, stride in at.strides):
        return None
    words = position(at.offset // count, ((loop, stride // count) for loop, stride in at.strides))
    return Read(INT64, replace(buffer, dtype=INT32), words)


def _side_by_side(lanes: Sequence[Node], width: DType) -> Node:
    """The low bits of each. A 32-bit word is signed, since narrowing knows no unsigned arithmetic."""
    if len(lanes) == 1:
        return cast(lanes[0], UINT64 if width is UINT64 else INT32)
    fields = [cast(lane, width) for lane in lanes]
    shifted = [apply("left_shift", INT64, x, constant(8 * width.size * i)) for i, x in enumerate(fields) if i]
    return cast(reduce(lambda a, b: apply("bitwise_or", INT64, a, b), shifted, fields[0]), INT32)


def _total(words: Sequence[Node]) -> Node:
    """Adding the carries in the same way would make the logic slower than the counts that are left."""
    dtype = words[0].dtype

    def counted(some: Sequence[Node]) -> Node:
        counts = [apply("bitwise_count", INT64, x if dtype is UINT64 else cast(x, UINT32)) for x in some]
        return reduce(lambda a, b: apply("add", INT64, a, b), counts)

    ones, twos = list(words), []
    while len(ones) >= 3:
        a, b, c, *rest = ones
        differ = apply("bitwise_xor", dtype, a, b)
        both, with_third = apply("bitwise_and", dtype, a, b), apply("bitwise_and", dtype, differ, c)
        twos.append(apply("bitwise_or", dtype, both, with_third))
        ones = [*rest, apply("bitwise_xor", dtype, differ, c)]
    if not twos:
        return counted(ones)
    return apply("add", INT64, counted(ones), apply("multiply", INT64, counted(twos), constant(2)))
