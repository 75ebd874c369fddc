"""Rewrites for a nest whose row is too long to keep between its stages."""

from kgen.dtypes import BOOL
from kgen.ir.nodes import Apply, Node, apply, constant, is_call
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Field, Fold, Nest
from kgen.lower.reductions import builtin, field
from kgen.lower.splits import split_late_stores


def merge_exponential_sums(nest: Nest) -> Nest:
    """`m = max(x)` and then `sum(exp(x - m))` become one pass, which rescales as `m` grows."""
    merged: dict[Node, Node] = {}
    for total in nest.nodes:
        match total:
            case Field(fold=Fold(args=(Apply(args=(Apply(args=(x, peak)) as shifted,)) as term,)) as fold):
                if not (is_call(term, "exp") and is_call(shifted, "subtract") and nest.is_outer(fold)):
                    continue
                if _is(fold, "sum", term) and _is_maximum(peak, x, fold):
                    online = Fold(
                        BOOL, builtin("logsumexp", (x.dtype,), x.dtype), fold.loops, (x,), fold.where
                    )
                    merged[peak] = field(online, "peak")
                    # An infinite maximum minus itself is NaN, and the online form never takes that.
                    finite = apply("isfinite", BOOL, merged[peak])
                    nan = constant(float("nan"), x.dtype)
                    merged[total] = apply("where", x.dtype, finite, field(online, "total"), nan)
                    break
    if not merged:
        return nest
    return merge_exponential_sums(nest.rewritten(merged.get, merged.__contains__))


def _is(fold: Fold, name: str, arg: Node) -> bool:
    return fold.is_builtin(name) and fold.args == (arg,)


def _is_maximum(peak: Node, x: Node, beside: Fold) -> bool:
    if not (isinstance(peak, Field) and isinstance(fold := peak.fold, Fold)):
        return False
    return _is(fold, "max", x) and fold.loops == beside.loops and fold.where is beside.where is None


def split_first_stage(nest: Nest, tag: str) -> tuple[Nest, Nest]:
    """A nest that stores what the first stage finds, and one that reads it and does the rest."""
    levels, parallel = nest.levels, set(nest.parallel)

    def is_found(node: Node) -> bool:
        inner = isinstance(node, Fold) and not nest.is_outer(node)
        return levels[node] == 1 and node.axes <= parallel and not inner

    def is_early(store: Node) -> bool:
        return levels[store] <= 1 and not nest.along_row(store)

    late = tuple(store for store in nest.stores if not is_early(store))
    first, rest = split_late_stores(nest, late, is_found, tag)
    return first, simplify_loops(rest)
