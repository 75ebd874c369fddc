"""What the plain and map templates are told."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgen.emit.parts import Part, Registers, Unrolled, bare, lane_of, loading_past_end
from kgen.emit.printer import Scope
from kgen.ir.nodes import Node
from kgen.schedule.maps import Map, Plain


@dataclass(frozen=True)
class Pointwise:
    """Loads, a body for each of `loops`, and then the part's stores."""

    part: Part
    loads: list[Registers]
    loops: list[Unrolled]
    body: str

    @property
    def loading_past_end(self) -> str:
        return loading_past_end(self.loads)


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
