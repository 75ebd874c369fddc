"""Finds the matrix product in a nest.

In `sum(x.at(h=p + r) * filter, over=(r, c))`, only the first factor varies along `p`, so those are the
product's rows. Only the second varies along `o`, its columns, and `r` and `c` are its depth.
"""

from dataclasses import dataclass, replace

from kgen.dtypes import BFLOAT16, BOOL, FLOAT16, DType, convert
from kgen.ir.nodes import Apply, Cast, Const, Node, cast, conjuncts, is_call, walk
from kgen.ir.ranges import within
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Buffer, Field, Fold, Nest, Read, Store, dense_strides, position, where_of
from kgen.lower.ranges import Ranges
from kgen.lower.reductions import builtin, finished

# The loop over the parts of a depth that is shared out. No axis can have this name.
PART = "depth-part#0"


@dataclass(frozen=True)
class Factor:
    value: Node
    # The loops that the other factor does not vary along, outermost first.
    free: tuple[str, ...]
    # Its largest read, and the loop along which that is contiguous.
    lead: Read | None
    contiguous: str | None

    @property
    def is_copy(self) -> bool:
        """Whether it is its lead as that lies in memory, with zeros where the read is guarded."""
        value, lead = self.value, self.lead
        if lead is None or lead.gather is not None:
            return False
        if lead.guard is None:
            return value is lead
        if not (isinstance(value, Apply) and is_call(value, "where")):
            return False
        condition, inside, outside = value.args
        is_zero = isinstance(outside, Const) and outside.value == 0
        return inside is lead and is_zero and {*conjuncts(condition)} == {*conjuncts(lead.guard)}


@dataclass(frozen=True)
class Product:
    total: Field
    # The one along the rows, and the one along the columns.
    factors: tuple[Factor, Factor]
    batch: tuple[str, ...]
    depth: tuple[str, ...]

    def transposed(self) -> "Product":
        return replace(self, factors=self.factors[::-1])


def find_product(nest: Nest) -> Product | None:
    """The nest's product, if that is its one outer fold and all else is an epilogue."""
    if [len(stage) for stage in nest.stages] != [1] or any(map(nest.along_row, nest.stores)):
        return None
    return product_of(nest, nest.stages[0][0])


def factors_of(fold: Fold) -> tuple[Node, ...]:
    """The two values whose products a fold sums, or none."""
    # Only built-in reducers have sweeps, so a user's own `sum` is not mistaken for ours.
    if fold.reducer.name != "sum" or not fold.reducer.sweeps or fold.where or fold.running:
        return ()
    whole = fold.args[0]
    if is_call(whole, "multiply") and whole.dtype.is_int and len(fold.args) == 1:
        return whole.children
    return fold.args if len(fold.args) == 2 else ()


def product_of(nest: Nest, fold: Fold) -> Product | None:
    """An outer fold as a product, if each of two factors varies along loops of its own."""
    if not (values := factors_of(fold)):
        return None
    a, b = (_factor(nest, own, other) for own, other in (values, values[::-1]))
    if not (a.free and b.free):
        return None
    deepest = min((a, b), key=lambda factor: factor.contiguous not in nest.row)
    return Product(
        total=next(node for node in nest.nodes if isinstance(node, Field) and node.fold is fold),
        factors=(a, b),
        batch=tuple(loop for loop in nest.parallel if loop not in a.free + b.free),
        depth=_outermost_first(nest.row, deepest.lead),
    )


def _factor(nest: Nest, value: Node, other: Node) -> Factor:
    reads = (node for node in walk([value]) if isinstance(node, Read))
    lead = max(reads, key=nest.footprint, default=None)
    free = tuple(loop for loop in nest.parallel if loop in value.axes - other.axes)
    units = (loop for loop, stride in (where_of(lead).strides if lead else ()) if abs(stride) == 1)
    contiguous = max(
        (loop for loop in units if loop in free + nest.row), key=nest.extents.__getitem__, default=None
    )
    return Factor(value, _outermost_first(free, lead), lead, contiguous)


def _outermost_first(loops: tuple[str, ...], read: Read | None) -> tuple[str, ...]:
    strides = dict(where_of(read).strides) if read else {}
    return tuple(sorted(loops, key=lambda loop: (loop in strides, -abs(strides.get(loop, 0)))))


def exact_halves(value: Node, ranges: Ranges) -> set[DType]:
    """The 16-bit float types that are known to hold a float32 value exactly."""
    halves = {FLOAT16, BFLOAT16}
    match value:
        case Read():
            return halves & {value.buffer.dtype}
        case Const():
            number = ranges.scalars.array(value, {})
            return {half for half in halves if convert(convert(number, half), value.dtype) == number}
        case Cast() if value.to in halves:
            return {value.to}
        case Cast() if not value.value.dtype.is_float:
            return {h for h in halves if within(ranges(value.value), (-(2**h.precision), 2**h.precision))}
        case Apply() if is_call(value, "where", "minimum", "maximum", "abs", "negative"):
            return halves.intersection(
                *(exact_halves(arg, ranges) for arg in value.args if arg.dtype is not BOOL)
            )
    return set()


def split_depth(nest: Nest, product: Product, parts: int, partial: Buffer) -> tuple[Nest, Nest]:
    """A nest that stores the sum over each part of the depth, and one that adds those and finishes."""
    extents, total = {**nest.extents, PART: parts}, product.total
    loops = (PART, *product.batch, *product.factors[0].free, *product.factors[1].free)
    at = position(0, zip(loops, dense_strides(extents[loop] for loop in loops), strict=True))
    store = Store(partial.dtype, partial, at, cast(total, partial.dtype))
    added = finished(Fold(BOOL, builtin("sum", (total.dtype,)), (PART,), (Read(total.dtype, partial, at),)))
    rest = nest.rewritten(lambda old, node: added if old is total else node, lambda node: node is total)
    return (
        replace(nest, extents=extents, parallel=(PART, *nest.parallel), stores=(store,)),
        simplify_loops(replace(rest, extents=extents, row=(PART,))),
    )
