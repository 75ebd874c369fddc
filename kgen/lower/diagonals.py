"""Multiplies several narrow groups as one wide product, and keeps the blocks along its diagonal.

for g in 32, c in 8, o in 8:     y[g, c, o] = sum(x[8 * g + c, k] * w[8 * g + o, k])

for g in 4, c in 64, o in 64:    all[g, c, o] = sum(x[64 * g + c, k] * w[64 * g + o, k])
for g in 4, i in 8, c in 8, o in 8:    y[8 * g + i, c, o] = all[g, 8 * i + c, 8 * i + o]

Most of those sums are discarded. But the groups lie side by side in memory, as in the gradient of a grouped
convolution's filter, so each load now takes whole lines.
"""

from dataclasses import replace

from kgen.ir.nodes import Node, rewrite, walk
from kgen.lower.loops import simplify_loops, split_loop
from kgen.lower.nest import Buffer, Nest, Position, Read, Store, position
from kgen.lower.products import Product
from kgen.lower.splits import dense_position


def interleaved_batch(nest: Nest, product: Product) -> str | None:
    """The loop of the batch that carries on from the contiguous end of each side."""

    def carries_on(loop: str) -> bool:
        return all(
            factor.contiguous == factor.free[-1]
            and all(
                node.stride(loop) == node.stride(factor.free[-1]) * nest.extents[factor.free[-1]]
                for node in walk([factor.value])
                if isinstance(node, Position)
            )
            for factor in product.pairs[0]
        )

    return next(filter(carries_on, product.batch), None)


def with_joined_groups(nest: Nest, product: Product, loop: str, count: int, tag: str) -> tuple[Nest, Nest]:
    """A nest that stores all the sums of each `count` points of the batch's loop, and one that finishes."""
    (total,), lanes, runs = product.totals, [side[-1] for side in product.sides], nest.extents[loop] // count

    def joined(_: Node, node: Node) -> Node:
        if not isinstance(node, Position):
            return node
        step = node.stride(loop) * count * (runs > 1)
        return position(node.offset, [*(term for term in node.strides if term[0] != loop), (loop, step)])

    loops = tuple(
        own for own in (*product.batch, *product.sides[0], *product.sides[1]) if own != loop or runs > 1
    )
    extents = {**nest.extents, loop: runs, **{lane: nest.extents[lane] * count for lane in lanes}}
    wide, buffer = replace(nest, extents=extents, parallel=loops), Buffer(f"all sums {tag}", total.dtype)
    at = dense_position(wide, loops)
    wide = replace(wide, stores=(Store(total.dtype, buffer, at, rewrite([total], joined)[total]),))

    diagonal = sum(at.stride(lane) * nest.extents[lane] for lane in lanes)
    own = [term for term in at.strides if term[0] != loop]
    mark: dict[Node, Node] = {total: Read(total.dtype, buffer, position(0))}
    rest = replace(nest.rewritten(mark.get, mark.__contains__), row=())
    rest = split_loop(rest, loop, count) if runs > 1 else rest
    inner = next(iter({*rest.parallel} - {*nest.parallel}), loop)
    place = position(0, [*own, (loop, at.stride(loop)), (inner, diagonal)])
    read: dict[Node, Node] = {mark[total]: Read(total.dtype, buffer, place)}
    return simplify_loops(wide), simplify_loops(rest.rewritten(read.get, read.__contains__))
