"""Lets products share a factor that one of them has stored first, as a layer's two gradients do."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from kgen.ir.nodes import Node, rewrite
from kgen.lower.loops import with_numbered_loops
from kgen.lower.nest import Buffer, Nest, Read, Store
from kgen.tile.job import Job


def unless_stored(job: Job, storing: Nest, parts: Sequence[Node]) -> tuple[list[Nest], tuple[Node, ...]]:
    """The nest that stores a factor's parts and what reads them, or else what reads an earlier nest's."""
    earlier = next((nest for nest in job.stored if _content(nest) == _content(storing)), None)
    if earlier is None:
        return [storing], tuple(parts)
    buffers = dict(zip(_written(storing), _written(earlier), strict=True))

    def change(_: Node, node: Node) -> Node:
        return replace(node, buffer=buffers.get(node.buffer, node.buffer)) if isinstance(node, Read) else node

    new = rewrite(parts, change)
    return [], tuple(new[part] for part in parts)


def still_stored(nests: Sequence[Nest], written: Collection[str]) -> list[Nest]:
    """Those that would store the same again, after these buffers have been written."""
    return [nest for nest in nests if not any(access.buffer.name in written for access in nest.accesses)]


def _written(nest: Nest) -> list[Buffer]:
    return [store.buffer for store in nest.stores if isinstance(store, Store)]


def _content(nest: Nest) -> object:
    """What a map stores and how that lies, whatever its loops and buffers are called."""
    nest = with_numbered_loops(nest)
    return nest.extents, [(store.dtype, store.children) for store in nest.stores]
