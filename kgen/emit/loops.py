"""What the CPU's template is told. Every state is an array, with an element for each vector lane."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kgen.dtypes import UINT8
from kgen.emit.dependence import invariants
from kgen.emit.orders import describe_order
from kgen.emit.parts import Lane, bare
from kgen.emit.printer import Scope, State
from kgen.emit.reductions import Hoisted, hoist_into_arrays
from kgen.emit.spelling import SUM, Code, c_type, spell_element
from kgen.ir.nodes import Node, Reducer, Slot
from kgen.lower.nest import Fold
from kgen.schedule.loops import Loops, Turn


@dataclass
class States:
    declarations: str
    start: str
    arrays: Mapping[Fold, State]
    # If these are a stack of states that wait for their pair: the variable that says where its top is.
    top: str = ""
    # Into the states of the level above, or for the top level from `half` lanes on.
    merge: str = ""
    # The top of the stack into the state under it.
    pop: str = ""

    def at(self, fold: Fold, lane: str, place: str = "") -> State:
        level = f"[{place or self.top}]" if self.top else ""
        return {name: f"{array}{level}[{lane}]" for name, array in self.arrays[fold].items()}

    def codes(self, fold: Fold, lane: str, place: str = "") -> dict[str, Code]:
        return {name: Code(text) for name, text in self.at(fold, lane, place).items()}


@dataclass(frozen=True)
class Pass:
    """Once over the row: into a stage's states (whole, part and batch), or to the stores."""

    hoisted: Hoisted
    sweeps: list[tuple[str, str]]
    states: list[States] = field(default_factory=list)
    running: States | None = None
    # For a long scan: the totals of earlier batches, and for each of those all that comes before it.
    carried: tuple[States, States] | None = None
    # Sets `row_start` and `row_stop`, if only that part of the last loop counts.
    bounds: str = ""


class _Describer:
    def __init__(self, scope: Scope, tiling: Loops) -> None:
        self.scope, self.tiling, self.nest = scope, tiling, scope.symbols.kernel.nest
        walk = tiling.results if tiling.across else tiling.batches
        self.lane = Lane(walk.loops[-1] if tiling.across or tiling.along else None, tiling.lanes)
        self.result_lane = "v" if tiling.across else "0"

    def per_result(self) -> Scope:
        return self.lane.entered(self.scope) if self.tiling.across else self.scope.block()

    def hoist(self, roots: Sequence[Node]) -> Hoisted:
        scope = self.scope
        nodes = [
            node
            for node in invariants(roots, self.nest.row)
            if not (isinstance(node, Fold) or scope.is_known(node))
        ]
        return hoist_into_arrays(scope, self.per_result(), nodes, "LANES", "[v]", f"[{self.result_lane}]")

    def states(self, reducers: dict[Fold, Reducer], level: str, top: str = "") -> States:
        inner, declarations, arrays = self.scope.block(), [], {}
        top = self.scope.symbols.names.of((*reducers, top), top) if top and self.tiling.levels else ""
        for fold, reducer in reducers.items():
            names = arrays[fold] = {
                slot.name: inner.symbols.names.of((fold, slot.name, level), f"{level}_{slot.name}")
                for slot in reducer.fields
            }
            own = [slot.dtype for slot in reducer.fields]
            types = dict(self.tiling.batch_types)[fold] if level == "batch" else own
            for slot, dtype, code in zip(
                reducer.fields, types, inner.rule(reducer, reducer.empty, {}), strict=True
            ):
                declarations.append(f"{c_type(dtype)} {names[slot.name]}{'[LEVELS]' * bool(top)}[LANES];")
                inner.lines.append(f"{names[slot.name]}{f'[{top}]' * bool(top)}[v] = {code};")
        states, inner = States("\n".join(declarations), inner.text(), arrays, top), self.scope.block()
        for fold in reducers if top else ():
            inner.merge(fold.reducer, states.at(fold, "v", f"{top} - 1"), states.codes(fold, "v"))
        return replace(states, pop=inner.text())

    def stage(self, folds: Sequence[Fold]) -> Pass:
        hoisted = self.hoist([child for fold in folds for child in fold.children])
        wide, narrow = {f: f.reducer for f in folds}, {f: f.batch or f.reducer for f in folds}
        whole, part = self.states(wide, "row", "row_top"), self.states(wide, "part", "part_top")
        batch = self.states(narrow, "batch")
        for own, above, lane in ((batch, part, "v"), (part, whole, "v"), (whole, whole, "v + half")):
            inner = self.scope.block()
            for fold in folds:
                other = own.codes(fold, lane)
                if own is batch:
                    other = self._from_batch(fold, other)
                inner.merge(fold.reducer, above.at(fold, "v"), other)
            own.merge = inner.text()
        sweeps = []
        for i in range(max(len(reducer.sweeps) or 1 for reducer in narrow.values())):
            step, then = self.lane.entered(self.scope), self.scope.block()
            for fold, reducer in narrow.items():
                for sweep in (reducer.sweeps or [None])[i : i + 1]:
                    step.take_in(self._in_steps(step, fold), reducer, sweep, batch.at(fold, "v"))
                    if sweep and sweep.then:
                        then.update(reducer, sweep.then, batch.at(fold, "v"), {})
            sweeps.append((step.text(), then.text()))
        self.scope.states.update({fold: whole.at(fold, self.result_lane, "0") for fold in folds})
        return Pass(hoisted, sweeps, [whole, part, batch], bounds=self._bounds(folds[0]))

    def _bounds(self, fold: Fold) -> str:
        inner = self.scope.block()
        for name, code in zip(("row_start", "row_stop"), inner.values(fold.bounds), strict=False):
            inner.lines.append(f"{name} = {code};")
        return inner.text()

    def _in_steps(self, scope: Scope, fold: Fold) -> Fold:
        if fold not in self.tiling.stepped:
            return fold
        step = Slot(UINT8, "arg", "step")
        scope.known[step] = Code("steps")
        return replace(fold, args=(*fold.args[:-1], step))

    def _from_batch(self, fold: Fold, fields: dict[str, Code]) -> dict[str, Code]:
        """A batch's state in the types of the whole's, and with a position for the number of a step."""
        if fold in self.tiling.stepped:
            name, there = fold.reducer.fields[-1].name, self.scope.block()
            there.indices = {str(self.lane.loop): Code(f"start + int({fields[name]}) * LANES + v", SUM)}
            (fields[name],) = there.values([fold.args[-1]])
        return {slot.name: Code(f"{c_type(slot.dtype)}({fields[slot.name]})") for slot in fold.reducer.fields}

    def scan(self) -> Pass:
        reducers = {fold: fold.reducer for fold in self.nest.scans}
        running, inner = self.states(reducers, "running"), self.lane.entered(self.scope)
        carried = self._carried(reducers, running) if self.tiling.levels else None
        for fold in self.nest.scans:
            reducer, state = fold.reducer, running.at(fold, "v")
            earlier = (
                inner.define(slot.name, slot.dtype, Code(state[slot.name])).text for slot in reducer.fields
            )
            inner.states[fold] = dict(zip(state, earlier, strict=True)) if fold.exclusive else state
            inner.take_in(fold, reducer, reducer.single_sweep, state)
            if carried:
                inner.states[fold] = _combined(inner, reducer, carried[1].at(fold, "v"), inner.states[fold])
        inner.stores(self.nest.stores)
        return Pass(Hoisted("", ""), [(inner.text(), "")], running=running, carried=carried)

    def _carried(self, reducers: dict[Fold, Reducer], running: States) -> tuple[States, States]:
        totals, before = self.states(reducers, "batches", "top"), self.states(reducers, "before", "top")
        taking, carrying, under = self.scope.block(), self.scope.block(), f"{totals.top} - 1"
        for fold, reducer in reducers.items():
            taking.merge(reducer, totals.at(fold, "v"), running.codes(fold, "v"))
            both = _combined(carrying, reducer, before.at(fold, "v", under), totals.at(fold, "v", under))
            carrying.lines += [f"{place} = {both[name]};" for name, place in before.at(fold, "v").items()]
        running.merge, totals.merge = taking.text(), carrying.text()
        return totals, before

    def describe(self) -> dict[str, Any]:
        nest = self.nest
        if nest.scans:
            scan = self.scan()
            if self.tiling.batches.loops:
                return {"passes": [scan], "epilogue": ""}
            return {"passes": [replace(scan, sweeps=[])], "epilogue": scan.sweeps[0][0]}  # A row of one.
        passes = [self.stage(folds) for folds in nest.stages]
        if row_stores := [store for store in nest.stores if nest.along_row(store)]:
            hoisted, inner = (
                self.hoist([store.children[1] for store in row_stores]),
                self.lane.entered(self.scope),
            )
            inner.stores(row_stores)
            passes.append(Pass(hoisted, [(inner.text(), "")]))
        epilogue = self.per_result()
        epilogue.stores(
            [store for store in nest.stores if store not in row_stores], list(self.scope.symbols.serial)
        )
        return {"passes": passes, "epilogue": epilogue.text()}


def _combined(scope: Scope, reducer: Reducer, a: State, b: State) -> State:
    """New variables that hold `combine(a, b)`."""
    state = scope.copied(reducer, a)
    scope.merge(reducer, state, {name: Code(place) for name, place in b.items()})
    return state


def _describe_turn(scope: Scope, tiling: Loops, turn: Turn) -> dict[str, Any]:
    symbols, (*_, cross, lane) = scope.symbols, tiling.results.loops
    inner, tiles = Lane(lane, tiling.lanes).entered(scope), []
    inner.indices = {**inner.indices, cross: Code(f"{symbols.loop(cross)} + u", SUM)}
    for read in turn.staged:
        name, dtype = symbols.names.of((read, "tile"), f"{read.buffer.name}_tile"), read.buffer.dtype
        tiles.append((c_type(dtype), name, f"{symbols.buffer(read.buffer)}[{inner.address(read.at)}]"))
        inner.known[read] = spell_element(f"{name}[v][u]", dtype, read.dtype)
    inner.stores(symbols.kernel.stores, list(symbols.serial))
    return {"tiles": tiles, "epilogue": inner.text()}


def describe_loops(scope: Scope, tiling: Loops) -> dict[str, Any]:
    if tiling.order:
        return describe_order(scope, tiling)
    if tiling.turn:
        return _describe_turn(scope, tiling, tiling.turn)
    rows = bare(scope, tiling.results)
    streams = [f"{scope.symbols.buffer(read.buffer)}[{scope.address(read.at)}]" for read in tiling.prefetched]
    return {"rows": rows, "streams": streams, **_Describer(scope, tiling).describe()}
