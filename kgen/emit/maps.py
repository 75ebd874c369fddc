"""What the plain, map and tile templates are told."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.emit.parts import Lane, Part, Registers, Unrolled, bare, lane_of
from kgen.emit.printer import Scope
from kgen.emit.spelling import spell_element
from kgen.ir.nodes import Node
from kgen.schedule.maps import Map, Plain, Tile
from kgen.tile.job import ceil_div
from kgen.tile.packing import WORD


@dataclass(frozen=True)
class Pointwise:
    """Loads, a body for each of `loops`, and then the part's stores."""

    part: Part
    loads: list[Registers]
    loops: list[Unrolled]
    body: str


def pointwise(scope: Scope, part: Part, stores: Sequence[Node] = ()) -> Pointwise:
    """Makes all of the kernel's stores, unless some are given."""
    inner = part.entered(scope)
    inner.used = set()
    inner.stores(stores or scope.symbols.kernel.stores, list(scope.symbols.serial))
    loops = part.lane.unrolled(scope, [part.lane.loop] if part.lane.loop else [])
    return Pointwise(part, part.loads(inner.used), loops, inner.text())


def describe_plain(scope: Scope, tiling: Plain) -> dict[str, Any]:
    return {"work": pointwise(scope, bare(scope, tiling.results))}


def describe_map(scope: Scope, tiling: Map) -> dict[str, Any]:
    packs, edges = tiling.packs, tiling.edges
    return {
        "packs": pointwise(
            scope, Part(scope, packs, lane_of(packs), packs.patches, packs.unroll > 1, "pack")
        ),
        "edges": edges and pointwise(scope, Part(scope, edges, lane_of(edges), edges.patches, False, "edge")),
    }


def describe_tile(scope: Scope, tiling: Tile) -> dict[str, Any]:
    *_, cross, lane = tiling.tiles.loops
    area, threads = tiling.shape[0] * tiling.shape[1], scope.symbols.kernel.threads
    walks = [replace(tiling.tiles, vector=v, unroll=ceil_div(area // v, threads)) for v in tiling.vectors]
    staging = Part(scope, walks[1], Lane(cross, walks[1].vector), tiling.staged, True, "pack")
    inner, tiles = scope.block(), []
    for registers in staging.registers:
        read = registers.patch.access
        name = scope.symbols.names.of((read, "tile"), f"{read.buffer.name}_tile")
        element = f"{name}[down][across{' + v' * (walks[0].vector > 1)}]"
        inner.known[read] = spell_element(element, read.buffer.dtype, read.dtype)
        tiles.append(
            {"name": name, "registers": registers, "padding": max(WORD // read.buffer.dtype.size, 1)}
        )
    part = Part(scope, walks[0], Lane(lane, walks[0].vector), tiling.patches, False, "pack")
    return {"lane": lane, "cross": cross, "staging": staging, "tiles": tiles, "work": pointwise(inner, part)}
