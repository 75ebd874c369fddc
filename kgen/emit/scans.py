"""What the scan template is told."""

from typing import Any

from kgen.emit.parts import Part, bare, lane_of
from kgen.emit.printer import Scope
from kgen.emit.states import state_type
from kgen.schedule.scans import TeamScan


def describe_scan(scope: Scope, tiling: TeamScan) -> dict[str, Any]:
    nest, packs = scope.symbols.kernel.nest, tiling.packs
    state = state_type(scope, nest.scans)
    part = Part(scope, packs, lane_of(packs), packs.patches, True, "pack")
    taking, storing = part.entered(scope), part.entered(scope)
    for fold in nest.scans:
        sweeps = fold.reducer.sweeps
        taking.take_in(fold, fold.reducer, sweeps[0] if len(sweeps) == 1 else None, state.places(fold, "own"))
        storing.states[fold] = state.places(fold, "earlier" if fold.exclusive else "through")
    storing.stores(nest.stores)
    return {
        "stage": state,
        "rows": bare(scope, tiling.results),
        "part": part,
        "loads": part.loads(scope.used),
        "loops": [("v", packs.vector)] if packs.vector > 1 else [],
        "take_in": taking.text(),
        "body": storing.text(),
    }
