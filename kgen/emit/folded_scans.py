"""What the templates of folded scans are told."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.dtypes import FLOAT32
from kgen.emit.dependence import invariants, schedule
from kgen.emit.parts import Part, Registers, Unrolled, bare, lane_of
from kgen.emit.printer import Scope, State
from kgen.emit.spelling import Code, c_type
from kgen.emit.states import StateType, state_type
from kgen.ir.nodes import Apply, Node, Slot, is_call
from kgen.lower.folded_scans import ROW_TILE, FoldedNest
from kgen.lower.nest import Fold, Store
from kgen.lower.splits import PART
from kgen.schedule.folded_scans import FoldedLoops, FoldedScan, FoldedTiles, Pass
from kgen.tile.folded_scans import RUN

Places = Callable[[Fold], State]


@dataclass(frozen=True)
class Array:
    type: str
    name: str
    # The tile's loops that it has, outermost first.
    loops: tuple[str, ...] = ()
    # On a GPU: a thread's copy of a few steps, and its copy of a pack.
    run: str = ""
    pack: str = ""


@dataclass(frozen=True)
class Described:
    """A pass over a tile, and the arrays that it fills or empties."""

    tile: Pass
    body: str
    arrays: Sequence[Array] = ()
    part: Part | None = None
    loads: Sequence[Registers] = ()
    loops: Sequence[Unrolled] = ()


class _Describer:
    def __init__(self, scope: Scope, tiling: FoldedTiles, only_scans: bool = False) -> None:
        self.scope, self.tiling, self.names = scope, tiling, scope.symbols.names
        self.nest = nest = FoldedNest(scope.symbols.kernel.nest, tiling.states)
        self.scans, self.only_scans = nest.nest.scans, only_scans
        self.every = (nest.states, *filter(None, [tiling.side]))
        self.staged = {
            value: self.array(
                value, c_type(value.dtype), [loop for loop in self.every if loop in dict(stage.sides)]
            )
            for stage in tiling.stages
            for value in stage.values
        }
        # A store of every state takes its values from a tile, where these stand for them.
        self.cells = {
            store: Slot(
                FLOAT32 if store.buffer.dtype.is_narrow_float else store.buffer.dtype, "arg", str(number)
            )
            for number, store in enumerate(() if only_scans else nest.state_stores)
        }
        self.stored = {
            store: self.array(store, c_type(cell.dtype), self.every) for store, cell in self.cells.items()
        }
        nodes = invariants(
            nest.terms(only_scans), [nest.steps], lambda n: n in self.staged or isinstance(n, Fold)
        )
        self.fixed = {
            node: Array(c_type(node.dtype), self.names.of((node, "row"), f"{self._label(node)}_row"))
            for node in nodes
            if not scope.is_known(node)
        }

    def _label(self, value: Node) -> str:
        buffer = getattr(value, "buffer", None)
        return self.scope.label(value) or (buffer.name if buffer else "term")

    def array(self, key: Node | str, kind: str, loops: Sequence[str]) -> Array:
        label = key if isinstance(key, str) else self._label(key)
        tile, run, pack = (
            self.names.of((key, noun), f"{label}_{noun}") for noun in ("tile", "run", "values")
        )
        return Array(kind, tile, tuple(loops), run, pack)

    def assigning(self, scope: Scope, places: Mapping[Node, str]) -> str:
        codes = scope.values(list(places))
        scope.lines += [f"{place} = {code};" for place, code in zip(places.values(), codes, strict=True)]
        return scope.text()

    def step(self, known: Mapping[Node, str], places: Places, cells: Mapping[Node, str]) -> dict[str, str]:
        """What one state does at one step, in the parts that have conditions of their own."""
        scope, nest = replace(self.scope.block(), targets=cells), self.nest
        scope.known.update({node: Code(place) for node, place in known.items()})
        parts: dict[str, list[Fold]] = {"scan": self.scans} | {
            kind: [] if self.only_scans else getattr(nest, kind)
            for kind in ("along_states", "across_rows", "along_steps")
        }
        for scan in self.scans:
            scope.states[scan] = scope.copied(scan.reducer, places(scan)) if scan.exclusive else places(scan)
        texts = {}
        for kind, folds in parts.items():
            terms = [term for fold in folds for term in fold.terms]
            choices = [
                x for node in schedule(terms, scope.is_known) if is_call(node, "where") for x in node.children
            ]
            # Worked out before any condition, these overlap with other states', and need no branches.
            scope.values([node for node in (*choices, *terms) if isinstance(node, Apply)], keep=True)
            texts[f"before_{kind}"], inner = scope.text(), scope.block()
            for fold in folds:
                inner.take_in(fold, fold.reducer, fold.reducer.single_sweep, places(fold))
            texts[kind], scope.variables = inner.text(), inner.variables
        scope.stores(list(self.cells))
        return texts | {"cells": scope.text()}

    def storing(self, scope: Scope, stores: Sequence[Node], folds: Sequence[Fold], places: Places) -> str:
        scope.states.update({fold: places(fold) for fold in folds})
        scope.stores(stores)
        return scope.text()

    def from_cells(self, scope: Scope, place: Callable[[Array], str]) -> str:
        scope.known.update({cell: Code(place(self.stored[store])) for store, cell in self.cells.items()})
        scope.stores([replace(store, value=cell) for store, cell in self.cells.items()])
        return scope.text()

    def common(self, places: Places) -> dict[str, Any]:
        nest, tiling, symbols = self.nest, self.tiling, self.scope.symbols
        last, summed = ((), ()) if self.only_scans else (nest.last_stores, nest.stores_of(nest.along_steps))
        return {
            "rows": bare(self.scope, tiling.results),
            "side": tiling.side,
            "states": nest.states,
            "steps": nest.steps,
            "row_tile": symbols.loop(ROW_TILE),
            "part": symbols.loop(PART),
            "points": {loop: points for loop, points, _ in tiling.sides},
            "lengths": {loop: symbols.number(length) for loop, _, length in tiling.sides},
            "last_stores": self.storing(self.scope.block(), last, self.scans, places),
            "summed_stores": self.storing(
                self.scope.block(), summed, nest.along_steps * bool(summed), places
            ),
        }


def describe_folded_scan(scope: Scope, tiling: FoldedScan) -> dict[str, Any]:
    only_totals = bool(tiling.parts and tiling.parts.only_totals)
    describer = _Describer(scope, tiling, only_totals)
    nest, staged, fixed = describer.nest, describer.staged, describer.fixed
    # Each kind of fold has one struct. A share is a thread's part of a row's fold, and a cell one state's.
    kinds = {"": describer.scans} | (
        {} if only_totals else {"Share": nest.along_states, "Cell": nest.across_rows, "Sum": nest.along_steps}
    )
    types = {kind: state_type(scope, folds, kind) for kind, folds in kinds.items() if folds}
    shares, cells = (
        describer.array("share", "StateShare", ()),
        describer.array("cell", "StateCell", describer.every),
    )
    structs = {
        "": "own[r]",
        "Share": f"{shares.run}[w][u]",
        "Cell": f"{cells.run}[w][r][u]",
        "Sum": "sums[r]",
    }

    def places(fold: Fold) -> State:
        return next(own.places(fold, structs[kind]) for kind, own in types.items() if fold in own.members)

    def over(tile: Pass, noun: str, arrays: Sequence[Array], body: Callable[[Scope], str]) -> Described:
        lane, cell_of = lane_of(tile.packs), describer.cells
        patches = [
            replace(p, access=replace(p.access, value=cell_of[p.access]))
            if isinstance(p.access, Store) and p.access in cell_of
            else p
            for p in tile.packs.patches
        ]
        part = Part(scope, tile.packs, lane, patches, True, noun)
        inner = part.entered(scope)
        inner.used = set()
        text = body(inner)
        return Described(tile, text, arrays, part, part.loads(inner.used), [("v", tile.packs.vector)])

    def staging(tile: Pass, noun: str) -> Described:
        packs = {value: f"{staged[value].pack}[v]" for value in tile.values}
        return over(
            tile, noun, [staged[value] for value in tile.values], lambda s: describer.assigning(s, packs)
        )

    def finishing(
        tile: Pass, noun: str, array: Array, own: StateType | None, stores: Sequence[Node]
    ) -> Described:
        states = {fold: own.places(fold, f"{array.pack}[v]") for fold in own.members} if own else {}
        return over(
            tile,
            noun,
            [array] * bool(own),
            lambda s: describer.storing(s, stores, [*states], states.__getitem__),
        )

    stages = [
        staging(tile, "pack" + str(number + 1) * bool(number)) for number, tile in enumerate(tiling.stages)
    ]
    of_shares, of_cells, of_states = tiling.outlets
    stored = list(describer.stored.values())
    outlets = [
        of_shares and finishing(of_shares, "late", shares, types.get("Share"), nest.step_stores),
        of_cells and finishing(of_cells, "across", cells, types["Cell"], nest.stores_of(nest.across_rows)),
        of_states
        and over(of_states, "out", stored, lambda s: describer.from_cells(s, lambda a: f"{a.pack}[v]")),
    ]
    own = {node: f"{array.name}[r]" for node, array in fixed.items()}
    runs = {node: f"{array.run}{'[r]' * (nest.states in array.loops)}[u]" for node, array in staged.items()}
    return describer.common(places) | {
        "run": RUN,
        "only_totals": only_totals,
        "types": types,
        "staged": list(staged.values()),
        "shares": "Share" in types and shares,
        "crossed": "Cell" in types and cells,
        "stored": stored,
        "stages": stages,
        "outlets": [outlet for outlet in outlets if outlet],
        "fixed": list(fixed.values()),
        "fixing": describer.assigning(scope.block(), own),
        "step": describer.step(
            own | runs, places, {s: f"{a.run}[w][r][u]" for s, a in describer.stored.items()}
        ),
    }


def describe_folded_loops(scope: Scope, tiling: FoldedLoops) -> dict[str, Any]:
    describer = _Describer(scope, tiling)
    nest, name, side = describer.nest, scope.symbols.loop, tiling.side
    assert side
    at = {nest.steps: f"[{name(nest.steps)} - first]", nest.states: f"[{name(nest.states)}]"}
    at[side], every = f"[{name(side)} - first_row]", (nest.steps, nest.states, side)
    declared: dict[str, Array] = {}

    def element(array: Array, loops: tuple[str, ...]) -> str:
        declared[array.name] = replace(array, loops=loops)
        return array.name + "".join(at[loop] for loop in loops)

    def places(fold: Fold) -> State:
        loops = (
            every
            if fold in nest.across_rows
            else (nest.steps if fold in nest.along_states else nest.states, side)
        )
        noun = "running" if fold.running else "folded"
        return {
            slot.name: element(
                Array(c_type(slot.dtype), describer.names.of((fold, slot), f"{noun}_{slot.name}")), loops
            )
            for slot in fold.reducer.fields
        }

    def emptying(folds: Sequence[Fold]) -> str:
        inner = scope.block()
        for fold in folds:
            codes = inner.rule(fold.reducer, fold.reducer.empty, {})
            inner.lines += [
                f"{place} = {code};" for place, code in zip(places(fold).values(), codes, strict=True)
            ]
        return inner.text()

    def across_rows() -> str:
        inner = scope.block()
        totals, merging = {fold: inner.start(fold.reducer) for fold in nest.across_rows}, inner.block()
        for fold, total in totals.items():
            merging.merge(fold.reducer, total, {field: Code(place) for field, place in places(fold).items()})
        row, index = name(side), c_type(scope.symbols.kernel.index)
        inner.lines += [f"for ({index} {row} = first_row; {row} < end_row; ++{row}) {{", merging.text(), "}"]
        return describer.storing(inner, nest.stores_of(totals), [*totals], totals.__getitem__)

    staged = {node: element(array, (nest.steps, *array.loops)) for node, array in describer.staged.items()}
    fixed = {node: element(array, (nest.states, side)) for node, array in describer.fixed.items()}
    cells: dict[Node, str] = {store: element(array, every) for store, array in describer.stored.items()}
    bodies = (
        describer.storing(scope.block(), nest.step_stores, nest.along_states, places),
        across_rows(),
        describer.from_cells(scope.block(), lambda array: element(array, every)),
    )
    return describer.common(places) | {
        "stages": [
            Described(
                tile, describer.assigning(scope.block(), {value: staged[value] for value in tile.values})
            )
            for tile in tiling.stages
        ],
        "fixing": emptying([*describer.scans, *nest.along_steps])
        + "\n"
        + describer.assigning(scope.block(), fixed),
        "emptying": (emptying(nest.along_states), emptying(nest.across_rows)),
        "step": describer.step(staged | fixed, places, cells),
        "outlets": [Described(tile, body) for tile, body in zip(tiling.outlets, bodies, strict=True) if tile],
        "arrays": list(declared.values()),
    }
