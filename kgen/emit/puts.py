"""What the templates of contested writes are told."""

from typing import Any

from kgen.emit.maps import pointwise
from kgen.emit.parts import Part, bare, lane_of
from kgen.emit.printer import Scope
from kgen.ir.nodes import TRUE
from kgen.lower.puts import ContestedStore
from kgen.schedule.puts import Claim, InOrder, LastWins


def _entry(scope: Scope, tiling: LastWins | Claim) -> dict[str, Any]:
    """How to find one entry's place."""
    store, inner = scope.symbols.kernel.stores[0], scope.block()
    assert isinstance(store, ContestedStore)
    guard, place = inner.values([store.guard or TRUE, store.place])
    return {
        "entries": bare(scope, tiling.entries),
        "place_setup": inner.text(),
        "place": f"({guard}) ? uint64({place}) : NOWHERE" if store.guard else f"uint64({place})",
    }


def describe_last_wins(scope: Scope, tiling: LastWins) -> dict[str, Any]:
    packs = tiling.packs
    part = Part(scope, packs, lane_of(packs), packs.patches, True, "pack")
    return {"packs": pointwise(scope, part), **_entry(scope, tiling)}


def describe_claim(scope: Scope, tiling: Claim) -> dict[str, Any]:
    return {"beaten": scope.symbols.buffer(scope.symbols.kernel.writes[0]), **_entry(scope, tiling)}


def describe_in_order(scope: Scope, _: InOrder) -> dict[str, Any]:
    scope.stores(scope.symbols.kernel.stores, list(scope.symbols.serial))
    return {"body": scope.text()}
