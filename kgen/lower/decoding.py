"""Finds the products whose weights are decoded from packed bytes, and takes that decoding apart.

    sum(x * T(((packed >> 4 * half) & 15) - 8) * scale), over=(group, byte, half))

`half` numbers the *slots* of a byte. All up to the `- 8` depends on the byte and the slot alone, so a table
of 256 entries holds it. The rest needs only values that stay the same for a whole group of bytes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from kgen.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT16, INT32, DType
from kgen.ir.nodes import (
    Apply,
    Cast,
    Const,
    Node,
    Param,
    Slot,
    apply,
    constant,
    flattened,
    is_call,
    is_zero,
    substitute,
    walk,
)
from kgen.ir.ranges import within
from kgen.lower.nest import Field, Fold, Nest, Position, Read, Scalar, dense_strides, where_of
from kgen.lower.parts import exact_halves
from kgen.lower.products import factors_of, outermost_first
from kgen.lower.ranges import Ranges
from kgen.target import PACK_BYTES

SLOTS = (1, 2, 4, 8)
_PAIRED = ("add", "subtract", "multiply")


@dataclass(frozen=True)
class Paired:
    """A function of pairs of 16-bit floats. An operand that is a node is a table's, or is in both halves."""

    function: str
    operands: tuple["Paired | Node", ...]


@dataclass(frozen=True)
class Decoding:
    """One product: `total` is the sum of `weight * scale * partner`."""

    total: Node
    weight: Node
    # It multiplies sums of terms, and is no part of a weight, which 16 bits must hold.
    scale: Node | None
    partner: Node
    # The packed elements, and the same with the zeros that their guard gives.
    lead: Read
    code: Node
    # What the table holds, and in which type.
    tabulated: Node
    entry: DType
    # The weight from the table's pairs, if that has the same bits.
    paired: Paired | Node | None
    # What is read for each group.
    reads: tuple[Read, ...]

    @property
    def table(self) -> tuple[Node, DType]:
        """The same for two decodings that can share one."""
        byte = Slot(self.code.dtype, "arg", self.lead.buffer.dtype.name)
        return substitute(self.tabulated, {self.code: byte}), self.entry


@dataclass(frozen=True)
class PackedProduct:
    """Products with the same loops. The packed factors run along the columns."""

    decodings: tuple[Decoding, ...]
    # The type that is multiplied.
    half: DType
    batch: tuple[str, ...]
    sides: tuple[tuple[str, ...], tuple[str, ...]]
    # The loops of a line of packed elements, and the one over each element's weights.
    line: tuple[str, ...]
    slot: str | None
    # Whether those elements are words that lie side by side along the columns instead.
    turned: bool
    # The weights in a byte, the bytes in a line, and those of one group.
    slots: int
    line_bytes: int
    group_bytes: int

    @property
    def totals(self) -> tuple[Node, ...]:
        return tuple(decoding.total for decoding in self.decodings)

    @property
    def depth(self) -> tuple[str, ...]:
        return (*self.line, self.slot) if self.slot else self.line

    @property
    def partners(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(decoding.partner for decoding in self.decodings))

    @property
    def is_scaled(self) -> bool:
        return any(decoding.scale for decoding in self.decodings)


@dataclass(frozen=True)
class _Exactness:
    ranges: Ranges
    # The types that hold each of the host's values.
    listed: Mapping[Scalar, frozenset[DType]]

    def holds(self, half: DType, node: Node) -> bool:
        if not node.dtype.is_float:
            return within(self.ranges(node), half.exact_integers)
        exact: dict[Node, Node] = {n: constant(0, FLOAT32) for n, own in self.listed.items() if half in own}
        return node.dtype is FLOAT32 and half in exact_halves(substitute(node, exact), self.ranges)


def find_packed_product(nest: Nest, ranges: Ranges, fixed_lists: bool) -> PackedProduct | None:
    """The products that all else in the nest is an epilogue of, if each decodes a factor in the same way."""
    if nest.scans or nest.sorted or len(nest.stages) != 1 or any(map(nest.along_row, nest.stores)):
        return None
    outer = nest.stages[0]
    listed = {
        node: _halves_of_item(node, ranges) for node in nest.nodes if fixed_lists and isinstance(node, Scalar)
    }
    totals = {node.fold: node for node in nest.nodes if isinstance(node, Field)}
    found = [
        max(
            _readings(nest, _Exactness(ranges, listed), totals[fold], fold),
            key=lambda p: nest.points(p.sides[1]),
            default=None,
        )
        for fold in outer
    ]
    products = [product for product in found if product]
    if len(products) < len(found) or any(_form(own) != _form(products[0]) for own in products):
        return None
    # A fold of the epilogue would run in one thread for each result.
    if any(isinstance(node, Fold) for node in walk(nest.stores, {*map(totals.get, outer)}.__contains__)):
        return None
    return replace(products[0], decodings=tuple(product.decodings[0] for product in products))


def _form(product: PackedProduct) -> PackedProduct:
    return replace(product, decodings=())


def _readings(nest: Nest, exactness: _Exactness, total: Node, fold: Fold) -> Iterator[PackedProduct]:
    """The fold as a product, with either factor as the packed one."""
    factors, scales, depth = factors_of(fold), list[Node](), fold.loops
    if fold.where or total.dtype is not FLOAT32:
        return
    for first, second in (factors, factors[::-1]) if factors else ():
        if isinstance(first, Field) and isinstance(inner := first.fold, Fold) and not inner.where:
            factors, scales, depth = factors_of(inner), [second], fold.loops + inner.loops
    if len({*depth}) < len(depth) or any(isinstance(node, Fold) for node in walk([*factors, *scales])):
        return
    for weight, partner in (factors, factors[::-1]) if factors else ():
        if weight.dtype is FLOAT32 and (
            found := _read(nest, exactness, total, weight, scales, partner, depth)
        ):
            yield found


def _read(
    nest: Nest,
    exactness: _Exactness,
    total: Node,
    weight: Node,
    scales: Sequence[Node],
    partner: Node,
    depth: tuple[str, ...],
) -> PackedProduct | None:
    lead, ranges = _largest_read(nest, weight), exactness.ranges
    if lead is None or not lead.buffer.dtype.may_be_packed:
        return None
    line = outermost_first(tuple(loop for loop in depth if loop in lead.at.axes), lead)
    if not (pitch := pitch_of(nest, lead, line)):
        return None
    others = [loop for loop in depth if loop not in line]
    size, inner, slot = lead.buffer.dtype.size, {line[-1], *others}, others.pop() if others else None
    slots, left_over = divmod(nest.extents[slot] if slot else 1, size)
    if others or left_over or slots not in SLOTS or (scales and line[:-1] != outermost_first(nest.row, lead)):
        return None
    # Only factors that each have an axis of their own may be regrouped.
    if not exact_halves(weight, ranges) and partner.axes - weight.axes:
        parts = flattened(weight, "multiply")
        coded = [part for part in parts if part.axes & inner]
        if len(coded) == 1:
            weight, scales = coded[0], [*scales, *(part for part in parts if part is not coded[0])]
    scale = reduce(lambda a, b: apply("multiply", FLOAT32, a, b), scales) if scales else None
    values = [weight, *filter(None, [scale])]
    own = frozenset().union(*(value.axes for value in values))
    rows = outermost_first(
        tuple(loop for loop in nest.parallel if loop not in own), _largest_read(nest, partner)
    )
    columns = outermost_first(tuple(loop for loop in nest.parallel if loop in own - partner.axes), lead)
    halves = exact_halves(weight, ranges) & exact_halves(partner, ranges)
    picked = [node for node in (lead.gather, lead.guard) if node]
    if not (columns and halves) or any(node.axes & {*columns, *depth} for node in picked):
        return None
    if pitch > 1 and not (size == INT32.size and pitch_of(nest, lead, columns) == 1):
        return None
    half, code = BFLOAT16 if BFLOAT16 in halves else FLOAT16, _code(weight, lead)
    tabulated = _tabulated(values, code, inner, slot, ranges)
    if tabulated is None or (size > 1 and not _has_fields_in_bytes(tabulated, code, slot, slots)):
        return None
    entry = _entry(tabulated, half, exactness)
    paired = _in_pairs(weight, tabulated, half, exactness)
    entry = half if paired else entry
    if slots * entry.size > PACK_BYTES:
        return None
    decoding = Decoding(
        total, weight, scale, partner, lead, code, tabulated, entry, paired, _group_reads(values, tabulated)
    )
    return PackedProduct(
        decodings=(decoding,),
        half=half,
        batch=tuple(loop for loop in nest.parallel if loop not in rows + columns),
        sides=(rows, columns),
        line=line,
        slot=slot,
        turned=pitch > 1,
        slots=int(slots),
        line_bytes=nest.points(line) * size,
        group_bytes=nest.extents[line[-1]] * size,
    )


def _largest_read(nest: Nest, value: Node) -> Read | None:
    reads = (node for node in walk([value]) if isinstance(node, Read))
    return max(reads, key=lambda read: nest.points(read.at.axes), default=None)


def pitch_of(nest: Nest, read: Read, loops: tuple[str, ...]) -> int:
    """How far a read moves at each point of these loops, or 0 unless it is always as far, and forwards."""
    strides = tuple(map(where_of(read).stride, loops))
    dense = dense_strides(nest.extents[loop] for loop in loops)
    is_even = bool(loops) and strides[-1] > 0 and strides == tuple(strides[-1] * step for step in dense)
    return strides[-1] if is_even else 0


def _code(weight: Node, lead: Read) -> Node:
    filled = (node for node in walk([weight]) if is_call(node, "where") and is_zero(node.children[2]))
    return next((node for node in filled if node.children[:2] == (lead.guard, lead)), lead)


def _tabulated(
    values: Sequence[Node], code: Node, inner: set[str], slot: str | None, ranges: Ranges
) -> Node | None:
    """The last function of the code and its slot alone, outside of which nothing varies within a group."""
    nodes, pure = walk(values, lambda node: node is code), set[Node]()
    for node in nodes:
        if node is code or (pure.issuperset(node.children) if node.children else node.axes <= {slot}):
            pure.add(node)
    for node in (node for node in reversed(nodes) if node in pure and code.axes <= node.axes):
        fits = node.dtype is FLOAT32 or (node.dtype is not BOOL and within(ranges(node), INT32.limits))
        rest = (other for other in walk(values, {node}.__contains__) if other is not node)
        if fits and not any(isinstance(other, Position) and other.axes & inner for other in rest):
            return node
    return None


def _has_fields_in_bytes(tabulated: Node, code: Node, slot: str | None, slots: int) -> bool:
    """Whether a wide element is only ever `(code >> width * slot) & mask`, so its bytes are all alike."""
    width = 8 // slots

    def is_field(node: Node) -> bool:
        if not (
            is_call(node, "bitwise_and", "remainder")
            and len(shifts := [*filter(is_shift, node.children)]) == 1
        ):
            return False
        (other,) = (child for child in node.children if child is not shifts[0])
        if not isinstance(other, Const):
            return False
        if is_call(node, "bitwise_and"):
            return 0 <= other.value < 2**width
        return other is node.children[1] and other.value in [2**bits for bits in range(width + 1)]

    def is_shift(node: Node) -> bool:
        if not (is_call(node, "right_shift") and node.children[0] is code):
            return False
        amount = node.children[1]
        return isinstance(amount, Position) and (amount.offset, amount.strides) == (0, ((slot, width),))

    return not any(node.axes and not node.children for node in walk([tabulated], is_field))


def _halves_of_item(node: Scalar, ranges: Ranges) -> frozenset[DType]:
    """If it is an item of a list param, the 16-bit types that hold the whole list."""
    item = node.source.node
    if isinstance(item, Cast) and item.to is FLOAT32 and isinstance(item.value, Param):
        return ranges.scalars.halves_of_list(item.value.name)
    return frozenset()


def _entry(tabulated: Node, half: DType, exactness: _Exactness) -> DType:
    if tabulated.dtype.is_float:
        return half if exactness.holds(half, tabulated) else FLOAT32
    return INT16 if within(exactness.ranges(tabulated), INT16.limits) else INT32


def _in_pairs(weight: Node, tabulated: Node, half: DType, exactness: _Exactness) -> Paired | Node | None:
    """A float32 has over twice the bits of a 16-bit float. So a sum or a product of two of those, rounded
    first to the one and then to the other, is the same as if it were rounded once."""

    def exact(node: Node) -> Paired | Node | None:
        if not exactness.holds(half, node):
            return None
        if node is tabulated or tabulated not in walk([node]):
            return node
        if isinstance(node, Cast) and node.to is half:
            return exact(node.value) or (rounded(node.value) if node.value.dtype is FLOAT32 else None)
        if isinstance(node, Cast):
            return exact(node.value) if node.to is FLOAT32 and node.value.dtype.is_int else None
        return rounded(node) if node.dtype.is_int else None

    def rounded(node: Node) -> Paired | None:
        if not (isinstance(node, Apply) and is_call(node, *_PAIRED)):
            return None
        first, second = map(exact, node.args)
        return Paired(node.function.name, (first, second)) if first and second else None

    return exact(weight)


def _group_reads(values: Sequence[Node], tabulated: Node) -> tuple[Read, ...]:
    def is_early(node: Node) -> bool:
        return isinstance(node, Read) and tabulated not in walk([node])

    nodes = walk(values, lambda node: node is tabulated or is_early(node))
    reads = (node for node in nodes if isinstance(node, Read) and is_early(node))
    return tuple(read for read in reads if read.axes and read.buffer.dtype.size <= INT32.size)
