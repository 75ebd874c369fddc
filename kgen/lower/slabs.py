"""Cuts a nest into slabs along one loop. A fold along it carries its state from each slab to the next.

for n, along v in 900:  y[n] = sum(g[900 * n + v] * w[v])

for n, along v in 300:  even[n] = sum(g[300 * n + v] * w[v])
for n, along v in 300:  odd[n] = even[n] + sum(g[300 * n + v] * w[v + 300])
for n, along v in 300:  y[n] = odd[n] + sum(g[300 * n + v] * w[v + 600])
"""

from collections.abc import Mapping
from dataclasses import replace

from kgen.ir.nodes import Node, substitute, walk
from kgen.lower.inline import loop_name
from kgen.lower.loops import axes_of
from kgen.lower.nest import Buffer, Fold, Nest, Position, Read, Slab, Store, position, where_of
from kgen.lower.reductions import field
from kgen.lower.splits import dense_position
from kgen.passes.slabs import Slabs


def slab_of(nest: Nest, slabs: Slabs, number: int, held: Mapping[str, int], tag: str) -> Nest:
    """`nest` has no merged loops. `held` has the stride along the cut loop of each buffer of one slab."""
    loop, (start, end) = loop_name(slabs.dim), slabs.edges[number : number + 2]

    def moved(old: Node, node: Node) -> Node:
        if isinstance(old, Read | Store) and old.buffer.name in held:
            assert isinstance(node, Read | Store)
            back = held[old.buffer.name] * start
            return replace(node, at=position(where_of(node).offset - back, where_of(node).strides))
        if isinstance(node, Position):
            return position(node.offset + node.stride(loop) * start, node.strides)
        return node

    slab = Slab(tag, axes_of(loop)[0], number, len(slabs.edges) - 1)
    nest = replace(nest.rewritten(moved), extents={**nest.extents, loop: end - start}, slab=slab)
    return _carrying(nest, loop, slab)


def _carrying(nest: Nest, loop: str, slab: Slab) -> Nest:
    """States go to and fro between two buffers, since a kernel may store a result twice."""
    late = [store for store in nest.stores if isinstance(store, Store) and loop not in store.loops]
    users = {n: where_of(s) for s in late for n in walk([s]) if isinstance(n, Fold) and loop in n.loops}
    merged, carried = dict[Node, Node](), list[Node]()
    for ordinal, (fold, result) in enumerate(users.items()):
        at = dense_position(nest, tuple(sorted(result.axes, key=lambda own: (-abs(result.stride(own)), own))))
        slots, states = fold.reducer.fields, dict[Node, Node]()
        earlier, later = (
            [Buffer(f"{turn}_{slot.name} {slab.tag}.{ordinal}", slot.dtype) for slot in slots]
            for turn in (("odd", "even"), ("even", "odd"))[slab.number % 2]
        )
        for slot, buffer in zip(slots, earlier, strict=True):
            states[replace(slot, owner="a")] = Read(slot.dtype, buffer, at)
            states[replace(slot, owner="b")] = field(fold, slot.name)
        for slot, rule, buffer in zip(slots, fold.reducer.combine, later, strict=True):
            own = field(fold, slot.name)
            merged[own] = substitute(rule, states) if slab.number else own
            carried.append(Store(slot.dtype, buffer, at, merged[own]))
    if slab.number == slab.count - 1:
        return nest.rewritten(merged.get, merged.__contains__)
    return replace(nest, stores=(*(store for store in nest.stores if store not in late), *carried))
