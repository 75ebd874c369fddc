"""For a plan whose outputs share memory with inputs: whether every read sees the old value."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby

from kgen.ir.nodes import Node, walk
from kgen.ir.stencils import Staged, reaches
from kgen.lower.nest import Fold, Nest, Read, Sorted, Store
from kgen.passes.updates import Aliases
from kgen.schedule.loops import Loops
from kgen.schedule.maps import Map, Plain
from kgen.schedule.planner import Plan
from kgen.schedule.reductions import TeamReduce
from kgen.schedule.stencil_loops import StencilLoops
from kgen.schedule.stencils import Stencil
from kgen.tile.job import Launch
from kgen.tile.kernel import Kernel, Tiling


def overwritten_too_soon(plan: Plan, aliases: Aliases) -> set[str]:
    """The inputs of which a kernel might read a new value."""
    written, found = set[str](), set[str]()
    for _, own in groupby(plan.launches, lambda launch: id(launch.job)):
        launches = list(own)
        writes = {buffer.name for launch in launches for buffer in launch.kernel.writes}
        for source in {buffer.name for launch in launches for buffer in launch.kernel.reads} & aliases.keys():
            name = aliases[source]
            if name in written or (name in writes and not _reads_first(launches, source, name)):
                found.add(source)
        written |= writes
    return found


def _reads_first(launches: Sequence[Launch], source: str, name: str) -> bool:
    nest = launches[0].job.nest
    stores = [a for a in nest.accesses if isinstance(a, Store) and a.buffer.name == name]
    reads = {a for a in nest.accesses if isinstance(a, Read) and a.buffer.name == source}
    if len(stores) != 1 or stores[0].is_scattered or not reads:
        return False
    if any(read.gather or read.at is not stores[0].at for read in reads):
        return False
    loops = stores[0].loops
    users = _users(nest.nodes, reads)
    if any(_reaches_other_tiles(launches[0], stage) for stage in users if isinstance(stage, Staged)):
        return False
    mixing = {node for node in users if not loops.isdisjoint(_loops_of(node))}
    # A result cannot be stored before what it is made of has been read, and each is stored once.
    if not mixing and users & {*nest.stores} == {*stores}:
        return True
    # Otherwise whoever stores an element must be the one who uses it for everything else too.
    direct = _users(walk(nest.stores, mixing.__contains__), reads, mixing)
    return (
        all(_loads_before_storing(launch.kernel.tiling) for launch in launches)
        and all(_takes_each_once(nest, row, loops) for row in mixing)
        and all(store.loops == loops for store in direct if isinstance(store, Store))
    )


def _reaches_other_tiles(launch: Launch, stage: Staged) -> bool:
    nest = launch.job.nest
    own = zip(stage.sides, reaches(nest.stores, nest.extents)[stage], strict=True)
    tiled = (
        dict(launch.kernel.tiling.tile) if isinstance(launch.kernel.tiling, Stencil | StencilLoops) else {}
    )
    return any(
        (side.along, side.scale, reach) != (side.axis, 1, (0, 0))
        for side, reach in own
        if side.along or side.axis in tiled
    )


def _users(nodes: Sequence[Node], reads: Collection[Node], closed: Collection[Node] = ()) -> set[Node]:
    found = set(reads)
    for node in nodes:
        if node not in closed and not found.isdisjoint(node.children):
            found.add(node)
    return found


def _loops_of(node: Node) -> Collection[str]:
    return node.loops if isinstance(node, Fold) else node.position.axes if isinstance(node, Sorted) else ()


def _takes_each_once(nest: Nest, row: Node, loops: frozenset[str]) -> bool:
    if not isinstance(row, Fold) or row.running:
        return False
    return row.axes | {*row.loops} == loops and {*row.loops}.isdisjoint(nest.parallel)


def _loads_before_storing(tiling: Tiling) -> bool:
    """Whether a thread finishes a row's folds, and reads all that a point needs, before it stores there."""
    if isinstance(tiling, TeamReduce):
        return not tiling.crossing
    return isinstance(tiling, Plain | Map) or (isinstance(tiling, Loops) and not tiling.order)


def with_shared_pointers(plan: Plan, aliases: Aliases) -> Plan:
    """A kernel that overwrites an input gets one pointer for both, or one for each type that it uses."""
    kernels = {kernel: _sharing(kernel, aliases) for kernel in plan.kernels}
    return replace(plan, launches=tuple(replace(x, kernel=kernels[x.kernel]) for x in plan.launches))


def _sharing(kernel: Kernel, aliases: Aliases) -> Kernel:
    written = {buffer.name for buffer in kernel.writes}
    owners = {name: source for source, name in reversed([*aliases.items()]) if name in written}
    shared = {
        buffer: replace(buffer, name=owners[name])
        for buffer in (*kernel.reads, *kernel.writes)
        if (name := aliases.get(buffer.name, buffer.name)) in owners
    }
    writes = dict.fromkeys(shared.get(buffer, buffer) for buffer in kernel.writes)
    reads = dict.fromkeys(shared.get(buffer, buffer) for buffer in kernel.reads)
    reads = {buffer: None for buffer in reads if buffer not in writes}
    return replace(kernel, reads=tuple(reads), writes=tuple(writes), shared=tuple(shared.items()))
