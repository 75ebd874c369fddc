"""What the templates of a sweep are told about its tiles, its products and its stores."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.emit.library import identifiers
from kgen.emit.maps import Pointwise, pointwise
from kgen.emit.masks import found_value, span_of
from kgen.emit.parts import Part, bare, lane_of
from kgen.emit.printer import Scope, State
from kgen.emit.products import Side, Staged, Terms, declaration, describe_staged, subscripts_of
from kgen.emit.spelling import Code, c_type
from kgen.emit.states import StateType, state_type
from kgen.emit.weighing import Weighed, Weigher, finish_row, hoist
from kgen.ir.nodes import Node
from kgen.lower.nest import Fold, Read, Store
from kgen.lower.parts import SCALE_EXPONENT
from kgen.schedule.marks import ROW_TILE, STEP, Marks
from kgen.schedule.sweeps import Link, StagedFactor, SweepTiles
from kgen.tile.methods import Method
from kgen.tile.sweeps import BETWEEN, FIRST, HELD, SECOND
from kgen.tile.walks import Walk


@dataclass(frozen=True)
class Multiplied:
    """One product's registers, and its tiles in shared memory."""

    sums: str
    type: str
    method: Method | None
    tiles: tuple[str, ...]
    part_pairs: list[list[str]]
    widens: bool
    # For a second product: where a step's own sums go, its weights, and those packed for tensor cores.
    step: str = ""
    weights: str = ""
    words: str = ""
    # If its sums are rescaled: the factors that do it, and their row's peak.
    repair: str = ""
    peak: str = ""


@dataclass(frozen=True)
class Taken:
    """One round."""

    # The name of its weighing, and what it keeps for each row.
    weigh: str
    states: StateType | None
    seconds: list[Multiplied]
    quick: Weighed | None
    plain: Weighed | None


@dataclass(frozen=True)
class Finishing:
    """What a row's stores have in common, the stores made once for it, and those of its outputs."""

    setup: str
    of_rows: str
    work: Pointwise


def describe_sweep(scope: Scope, tiling: SweepTiles) -> dict[str, Any]:
    walks = tiling.rows, tiling.columns, tiling.outputs
    sides = _sides(scope, tiling.tile, walks)
    staged: dict[str, list[Staged]] = {HELD: [], FIRST: [], BETWEEN: [], SECOND: []}
    for factor in tiling.staged:
        staged[factor.group].append(_staged(scope, factor, sides))
    suffixes = [str(n + 1) * (len(tiling.rounds) > 1) for n in range(len(tiling.rounds))]
    states = [
        state_type(scope, own.statistics, suffix) if own.statistics else None
        for own, suffix in zip(tiling.rounds, suffixes, strict=True)
    ]

    hoist(scope, tiling.limits.nodes, [loop for walk in walks for loop in walk.loops])
    tile_setup, limits = scope.text(), span_of(scope, tiling.limits, tiling.columns)
    if limits:
        scope.variables |= identifiers(limits.setup)
    lines = [found_value(scope, line) for line in tiling.lines]
    places, rounds = dict[Fold, State](), list[Taken]()
    for own, kept, suffix in zip(tiling.rounds, states, suffixes, strict=True):
        places |= {fold: kept.places(fold, f"{kept.state}[r]") for fold in own.statistics if kept}
        weigher = Weigher(scope, tiling, own, places)
        firsts = [_multiplied(link, weigher.products[link]) for link in tiling.firsts]
        rounds.append(
            Taken(
                scope.symbols.names.of(("weigh", suffix), f"weigh{suffix}"),
                kept,
                [_second(scope, weigher, link) for link in own.seconds],
                weigher.described(own.quick, is_quick=True) if own.quick else None,
                weigher.described(own.plain, is_quick=False) if own.plain else None,
            )
        )
    seconds = [second for own in rounds for second in own.seconds]
    return {
        "members": [declaration(member) for member in tiling.shared],
        "sides": sides,
        "batch": bare(scope, tiling.batch),
        "staged": staged,
        "lines": lines,
        "together": {factor.operand.tile: factor.together for factor in tiling.staged},
        "rounds": rounds,
        "states": [*filter(None, states)],
        "tile_setup": tile_setup,
        "limits": limits,
        "marks": tiling.marks and _first_mark(scope, tiling.marks),
        "firsts": firsts,
        "seconds": seconds,
        "part_exponent": SCALE_EXPONENT,
        "finishing": _finishing(scope.block(), tiling, places, seconds),
        "wgmma_forms": list(_wgmma_forms(tiling)) if tiling.engine == "warpgroups" else [],
    }


def describe_marks(scope: Scope, tiling: Marks) -> dict[str, Any]:
    (store,), row = scope.symbols.kernel.stores, scope.block()
    assert isinstance(store, Store)
    hoist(row, [tiling.test], tiling.columns.loops)
    return {
        "sides": _sides(scope, tiling.tile, (tiling.rows, tiling.columns)),
        "tiles": bare(scope, tiling.tiles),
        "corner": [
            scope.symbols.loop(loop) if loop in tiling.tiles.loops else 0 for loop in (ROW_TILE, STEP)
        ],
        "row_setup": row.text(),
        "test": found_value(row, tiling.test),
        "mark": f"{scope.symbols.buffer(store.buffer)}[{scope.address(store.at)}]",
    }


def _sides(scope: Scope, lengths: Sequence[int], walks: Sequence[Walk]) -> list[Side]:
    return [
        Side(noun, length, bare(scope, walk), scope.symbols.number(walk.count))
        for noun, length, walk in zip(("row", "column", "output"), lengths, walks, strict=False)
    ]


def _first_mark(scope: Scope, marks: Node) -> dict[str, str]:
    assert isinstance(marks, Read)
    return {
        "row_tile": scope.symbols.loop(ROW_TILE) if ROW_TILE in marks.axes else "",
        "first": scope.element(marks, None),
    }


def _staged(scope: Scope, factor: StagedFactor, sides: list[Side]) -> Staged:
    walk, side = bare(scope, factor.terms), sides[{HELD: 0, FIRST: 1, BETWEEN: 0, SECOND: 2}[factor.group]]
    terms = (
        Terms(factor.depth, walk, "first_column", "end_column")
        if factor.group in (BETWEEN, SECOND)
        else Terms(factor.depth, walk, "", scope.symbols.number(factor.terms.count))
    )
    return describe_staged(scope, factor.operand, side, terms, factor.operand.tile, all_at_once=False)


def _multiplied(link: Link, sums: str) -> Multiplied:
    pairs = subscripts_of(link.method) if link.method else []
    return Multiplied(sums, c_type(link.total.value.dtype), link.method, link.tiles, pairs, link.widens)


def _second(scope: Scope, weigher: Weigher, link: Link) -> Multiplied:
    names, sums = scope.symbols.names, weigher.products[link]
    repair, peak = weigher.rescaling(link)
    return replace(
        _multiplied(link, sums),
        step=names.of((link, "step"), "step_sums") if link.method and link.method.adds_outside else sums,
        weights=weigher.weights[link],
        words=names.of((link, "words"), "words"),
        repair=repair,
        peak=peak,
    )


def _finishing(
    row: Scope, tiling: SweepTiles, places: Mapping[Fold, State], seconds: list[Multiplied]
) -> Finishing:
    row.states.update(places.items())
    setup, of_rows, along = finish_row(row, tiling.outputs.loops)
    for link, own in zip(tiling.seconds, seconds, strict=True):
        row.known[link.total.value] = Code(f"Own::at({own.sums}, r, u{' + v' * (tiling.packs.vector > 1)})")
    part = Part(row, tiling.packs, lane_of(tiling.packs), tiling.packs.patches, False, "pack")
    return Finishing(setup, of_rows, pointwise(row, part, along))


def _wgmma_forms(tiling: SweepTiles) -> Iterator[dict[str, Any]]:
    operands = {factor.operand.tile: factor.operand for factor in tiling.staged}
    for link in (*tiling.firsts, *tiling.seconds):
        *lhs, rhs = (operands[tile] for tile in link.tiles)
        columns = tiling.tile[1 if lhs else 2]
        if tiling.reuses and not lhs:
            rhs = replace(rhs, depth_major=not rhs.depth_major)
        yield {
            "lhs": lhs[0] if lhs and not tiling.holds_rows else None,
            "rhs": rhs,
            "columns": columns,
            "total": link.total.value.dtype,
        }
