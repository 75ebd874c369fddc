"""What the scan templates are told."""

from typing import Any

from kgen.emit.parts import Lane, Part, bare, lane_of, loading_past_end, points, subscript
from kgen.emit.printer import Scope
from kgen.emit.states import state_type
from kgen.emit.teams import Numbering, team_and_member
from kgen.schedule.scans import ColumnScan, TeamScan
from kgen.tile.walks import Walk


def _described(
    scope: Scope, tiling: TeamScan | ColumnScan, packed: Walk, own: str, each: str = ""
) -> dict[str, Any]:
    """`packed` is the walk that packs run along, and `own` the state that takes in an element.

    If a state holds those of several rows, `each` is the member for the current one.
    """
    nest, packs = scope.symbols.kernel.nest, tiling.packs
    state = state_type(scope, nest.scans, "OfRow" if each else "")
    part = Part(scope, packs, lane_of(packed), packs.patches, True, "pack")
    taking, storing = part.entered(scope), part.entered(scope)
    for fold in nest.scans:
        taking.take_in(fold, fold.reducer, fold.reducer.single_sweep, state.places(fold, own + each))
        storing.states[fold] = state.places(fold, ("earlier" if fold.exclusive else "through") + each)
    storing.stores(nest.stores)
    loads = part.loads(scope.used)
    plain = [r for r in loads if nest.along_row(r.patch.access) and not (r.guard or r.setup or r.repeats)]
    return {
        "stage": state,
        "rows": bare(scope, tiling.results),
        "part": part,
        "own": own,
        "loads": loads,
        "loading_past_end": loading_past_end(loads),
        "prefetched": plain if tiling.chain else [],
        "loops": [("v", packed.vector)] if packed.vector > 1 else [],
        "take_in": taking.text(),
        "body": storing.text(),
    }


def describe_scan(scope: Scope, tiling: TeamScan) -> dict[str, Any]:
    side_by_side = Lane(None, 1).unrolled(scope, scope.symbols.kernel.parallel)
    each = f".rows{subscript(side_by_side)}" if side_by_side else ""
    described, packed = _described(scope, tiling, tiling.packs, "own", each), tiling.packs.vector > 1
    combine, nothing = (scope.symbols.names.of((name, ""), name) for name in ("combine", "nothing"))
    point = "v" if packed else "0"
    whole = f"{combine}(prefix, {{}})" if tiling.has_prefix else "{}"
    return described | {
        "point": point,
        "combine": combine,
        "nothing": nothing,
        "side_by_side": side_by_side,
        "row_count": points(side_by_side),
        "earlier": whole.format("v > 0 ? running[u][max(v - 1, 0)] : before[u]" if packed else "before[u]"),
        "through": whole.format(f"running[u][{point}]"),
        "has_spare_teams": tiling.members < scope.symbols.kernel.threads,
        "prefetched": [registers for registers in described["prefetched"] if registers.patch.run],
    }


def describe_column_scan(scope: Scope, tiling: ColumnScan) -> dict[str, Any]:
    number, vector = scope.symbols.number, tiling.results.vector
    members, teams = number(tiling.members), number(tiling.teams)
    who = "One thread scans" if members == 1 else f"A team of `{members}` threads scans"
    what = "each tile of " * bool(tiling.chain) + (f"{vector} neighbouring rows" if vector > 1 else "a row")
    return _described(scope, tiling, tiling.results, "own[v]" if vector > 1 else "own[0]") | {
        "summary": f"{who} {what}.",
        "numbering": Numbering(*team_and_member(members, teams, interleaved=True), True, True),
    }
