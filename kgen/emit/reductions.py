"""What the reduce template is told: for each stage, its state and how a batch of loads enters it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kgen.emit.dependence import invariants, operands, schedule
from kgen.emit.draws import is_draw_word
from kgen.emit.parts import Part, Registers, Unrolled, lane_of, loading_past_end, points, subscript
from kgen.emit.printer import Scope, State
from kgen.emit.skips import Skipping
from kgen.emit.spelling import Code, c_type
from kgen.emit.states import States, StateType, state_type
from kgen.emit.teams import numbering_of
from kgen.ir.nodes import Apply, Const, Node, Reducer, Sweep, is_call, merges_by
from kgen.lower.nest import MAX_BATCH, Field, Fold, Read, Scalar
from kgen.schedule.reductions import Crossing, TeamReduce
from kgen.tile.combining import InWarp
from kgen.tile.packing import WORD
from kgen.tile.walks import Address, Walk

# What the last pass over a row does, by whether it stores the row and whether it has cross folds.
_LAST_PASSES = {
    (True, False): "Write the row",
    (False, True): "Fold the row into the states across rows",
    (True, True): "Write the row, and fold it into the states across rows",
}


@dataclass(frozen=True)
class Hoisted:
    """Values that stay the same along the row, worked out once for each result."""

    declarations: str
    body: str


def hoist_into_arrays(
    scope: Scope, inner: Scope, nodes: Sequence[Node], length: int | str, written: str, read: str
) -> Hoisted:
    """`inner` works out each node for one result. `written` and `read` are that result's subscripts."""
    names = [scope.symbols.names.of((node, "row"), scope.label(node) or "fixed") for node in nodes]
    declarations = []
    for node, name, code in zip(nodes, names, inner.values(nodes), strict=True):
        declarations.append(f"{c_type(node.dtype)} {name}[{length}];")
        inner.lines.append(f"{name}{written} = {code};")
        scope.known[node] = Code(name + read)
    return Hoisted("\n".join(declarations), inner.text())


@dataclass
class Batch:
    """One part's loads entering the states of a stage, or feeding the stores along the row."""

    part: Part
    # The unrolled loops over a thread's results, and those along the row within a pack.
    result_loops: list[Unrolled]
    loops: list[Unrolled]
    # How far apart its steps are, and the macro of the loop around it if the row is not held.
    apart: str
    loop: str | None
    loads: list[Registers] = field(default_factory=list)
    # Loads that wait until their own step, for want of registers.
    late_loads: list[Registers] = field(default_factory=list)
    straddling: list[Registers] = field(default_factory=list)
    # The loops over results, if they run inside each step. They then share its test for the row's end.
    inner_result_loops: list[Unrolled] = field(default_factory=list)
    declarations: list[str] = field(default_factory=list)
    start: str = ""
    # For each sweep, the statements for an element and those that follow the last.
    sweeps: list[tuple[str, str]] = field(default_factory=list)
    merge: str = ""
    # Whether a step is within the mask's bounds, and each sweep's statements for an element that is not.
    inside: str = ""
    outside: list[str] = field(default_factory=list)
    # Where its loop starts, if that is not at 0, as a term to add.
    first: str = ""

    @property
    def past_end(self) -> str | None:
        if self.loop in ("whole_batches", "straddling_batches"):
            return None
        # Each step then follows the first, so the compiler can share each result's own work among them.
        return "stop" if self.inner_result_loops else "skip"

    @property
    def loading_past_end(self) -> str | None:
        return self.past_end and loading_past_end(self.loads)


@dataclass(frozen=True)
class Stage:
    title: str
    states: States
    hoisted: Hoisted
    batches: list[Batch]


@dataclass(frozen=True)
class CrossStates:
    """The array with a state for each point of one part's batch, and the shared memory that combines it."""

    struct: str
    name: str
    shared: str
    unroll: int
    points: int


@dataclass(frozen=True)
class Crossed:
    type: StateType
    states: list[CrossStates]
    # Which copy of the states a thread stores, if it stores any, and the stores.
    part: str
    stores_if: str
    batches: list[Batch]
    reuses_memory: bool


@dataclass
class Progress:
    """What one part has loaded and worked out so far."""

    part: Part
    ordered: bool
    loop: str | None
    loaded: set[Node] = field(default_factory=set)
    kept: dict[Node, Code] = field(default_factory=dict)
    crossed: dict[Fold, State] = field(default_factory=dict)
    inside: str = ""
    first: str = ""


class Describer:
    def __init__(self, scope: Scope, tiling: TeamReduce) -> None:
        self.tiling, self.nest = tiling, scope.symbols.kernel.nest
        nest = self.nest
        self.lane = lane_of(tiling.results if tiling.across else tiling.packs)
        self.result_loops = self._unrolled(scope, nest.parallel)
        self.results = points(self.result_loops)
        self.subscript = subscript(self.result_loops) if self.result_loops else ""
        self.numbering = numbering_of(scope.symbols, tiling)

        fixed = [patch for patch in tiling.packs.patches if not nest.along_row(patch.access)]
        self.row_part = Part(scope, tiling.results, self.lane, fixed, False, "row")
        self.scope = scope
        scope.known.update(self.row_part.known)
        self.skipping = tiling.skip and Skipping(scope, tiling.skip, tiling.packs, tiling.held)
        self.progress = self.parts()
        self.row_stores = nest.row_stores
        # What the last pass over the row works out.
        self.last = [
            *(store.children[1] for store in self.row_stores),
            *(c for fold in nest.cross_folds for c in fold.children),
        ]

    def parts(self) -> list[Progress]:
        """A pass over the row. One that streams ends with a batch that may not be full."""
        tiling, packs = self.tiling, self.tiling.packs
        loops: list[tuple[Walk, str | None]]
        if tiling.held:
            loops = [(packs, None)]
        elif packs.unroll == 1:
            loops = [(packs, "single_steps")]
        else:
            last = (replace(packs, unroll=1), "last_steps") if tiling.across else (packs, "last_batch")
            loops = [(packs, "straddling_batches" if tiling.straddles else "whole_batches"), last]
        if tiling.edges:
            loops.append((tiling.edges, None if tiling.held else "single_steps"))
        return [self.start(walk, loop) for walk, loop in loops]

    def _unrolled(self, scope: Scope, loops: Sequence[str]) -> list[Unrolled]:
        return self.lane.unrolled(scope, sorted(loops, key=lambda loop: loop != self.lane.loop))

    def start(self, walk: Walk, loop: str | None) -> Progress:
        looped, noun = loop not in ("single_steps", "last_steps"), "edge" if walk.skip else "pack"
        lane = self.lane if self.tiling.across else lane_of(walk)
        patches = [patch for patch in walk.patches if self.nest.along_row(patch.access)]
        skipping = self.skipping
        if skipping and skipping.end and not walk.skip:
            part = Part(self.scope, replace(walk, count=skipping.end), lane, patches, looped, noun)
            return Progress(part, True, loop, first=skipping.first)
        part = Part(self.scope, walk, lane, patches, looped, noun)
        return Progress(part, walk.skip is None, loop, inside=skipping.guard(part) if skipping else "")

    def _per_result(self) -> Scope:
        return self.lane.entered(self.scope) if self.tiling.across else self.scope.block()

    def hoist(self, roots: Iterable[Node]) -> Hoisted:
        scope = self.scope
        nodes = [
            node
            for node in invariants(roots, self.nest.row)
            if not (isinstance(node, Const | Scalar | Address) or node in scope.known)
            and not (isinstance(node, Field) and node.fold in scope.states)
        ]
        if not self.result_loops:
            scope.values(nodes, keep=True)
            return Hoisted("", scope.text())
        return hoist_into_arrays(
            scope, self._per_result(), nodes, self.results, self.subscript, self.subscript
        )

    def stage(self, number: int) -> Stage:
        scope, folds = self.scope, self.nest.stages[number]
        suffix = str(number + 1) if len(self.nest.stages) > 1 else ""
        hoisted = self.hoist(term for fold in folds for term in fold.terms)
        state = state_type(scope, folds, suffix)
        places = {fold: state.places(fold, state.state + self.subscript) for fold in folds}
        later = [
            child for stage in self.nest.stages[number + 1 :] for fold in stage for child in fold.children
        ]
        batches = [self._batch(progress, places, [*later, *self.last]) for progress in self.progress]
        scope.states.update(places.items())
        steps, length = self.tiling.combining[number], self.results if self.result_loops else None
        title = f"Stage {suffix}: {state.title}" if suffix else f"The state of {state.title}"
        return Stage(title, States(state, scope.symbols.names, steps, length), hoisted, batches)

    def _begin(self, progress: Progress) -> Batch:
        loops = sorted(self.nest.row, key=lambda loop: loop != progress.part.lane.loop)
        blocks = self.numbering.blocks * self.tiling.held
        within = progress.part.lane.unrolled(self.scope, loops)
        apart = f"({blocks}TEAM)" if blocks else "TEAM"
        batch = Batch(progress.part, self.result_loops, within, apart, progress.loop)
        return replace(batch, inside=progress.inside, first=progress.first)

    def _element(self, progress: Progress, around: Scope) -> Scope:
        inner = progress.part.entered(around)
        inner.known.update(progress.kept)
        return inner

    def _finish(self, batch: Batch, progress: Progress, used: set[Node]) -> Batch:
        batch.loads = progress.part.loads(used - progress.loaded)
        if batch.loop == "straddling_batches":
            batch.straddling = [r for r in batch.loads if r.patch.run and r.patch.alignment < WORD]
            batch.loads = [registers for registers in batch.loads if registers not in batch.straddling]
        progress.loaded |= used
        self.scope.used |= used
        return batch

    def _batch(self, progress: Progress, places: dict[Fold, State], later: Sequence[Node]) -> Batch:
        batch, around = self._begin(progress), self.scope.block()
        around.used = set()
        elements = progress.part.walk.unroll * points(batch.loops)
        fresh = self.tiling.held and progress is self.progress[0]
        ways: list[tuple[Fold, Reducer, Sequence[Sweep | None], State]] = []
        for fold, state in places.items():
            reducer = fold.reducer
            sweeps: Sequence[Sweep | None] = reducer.sweeps
            narrow = fold.batch if fold.batch and elements <= MAX_BATCH else reducer
            if (
                not sweeps
                or (reducer.ordered and not progress.ordered)
                or (len(sweeps) > 1 and elements == 1)
            ):
                ways.append((fold, reducer, [None], state))
            elif len(sweeps) > 1 or (elements > 1 and merges_by(reducer, 0) == "add"):
                # A batch's own sum is narrower than the whole, and rounds less.
                apart = not fresh or narrow.fields != reducer.fields
                ways.append((fold, narrow, narrow.sweeps, around.start(narrow) if apart else state))
            else:
                ways.append((fold, reducer, sweeps, state))
        batch.start = around.text()
        for i in range(max(len(sweeps) for _, _, sweeps, _ in ways)):
            now = [way for way in ways if i < len(way[2])]
            again = [term for fold, _, sweeps, _ in ways if i + 1 < len(sweeps) for term in fold.terms]
            inner = self._element(progress, around)
            self._keep(
                progress, batch, inner, [term for fold, *_ in now for term in fold.terms], [*again, *later]
            )
            for fold, reducer, sweeps, state in now:
                inner.take_in(fold, reducer, sweeps[i], state)
            if self.skipping and progress.inside:
                takers = [(fold, reducer, sweeps[i], state) for fold, reducer, sweeps, state in now]
                batch.outside.append(self.skipping.take_in(progress.part.entered(around), takers))
            for _, reducer, sweeps, state in now:
                if (sweep := sweeps[i]) and sweep.then:
                    around.update(reducer, sweep.then, state, {})
            batch.sweeps.append((inner.text(), around.text()))
        for fold, reducer, _, state in ways:
            if state is not places[fold]:
                widened = {
                    own.name: Code(
                        state[own.name]
                        if own.dtype is slot.dtype
                        else f"{c_type(slot.dtype)}({state[own.name]})"
                    )
                    for own, slot in zip(reducer.fields, fold.reducer.fields, strict=True)
                }
                around.merge(fold.reducer, places[fold], widened)
        batch.merge = around.text()
        if self.tiling.held and self.tiling.across and not (batch.start or batch.merge):
            batch.result_loops, batch.inner_result_loops = [], batch.result_loops
        if self.tiling.held:
            self.scope.variables |= around.variables  # A held row has no loop around its batches.
        return self._finish(batch, progress, around.used)

    def _keep(
        self, progress: Progress, batch: Batch, inner: Scope, now: Sequence[Node], later: Sequence[Node]
    ) -> None:
        """Keeps in registers what is costly to work out, and is needed both now and later."""

        def is_known(node: Node) -> bool:
            return node in inner.known or not self.nest.along_row(node)

        current = set(schedule(now, is_known))
        needed = schedule(later, lambda node: is_known(node) or node in current)
        wanted = [*later, *(operand for node in needed for operand in operands(node))]
        shared = [
            n
            for n in dict.fromkeys(wanted)
            if n in current and not isinstance(n, Fold) and any(map(is_costly, schedule([n], is_known)))
        ]
        inner.values(list(dict.fromkeys([*shared, *_repeated(now)])), keep=True)
        part = progress.part
        levels = [("u", part.walk.unroll)] * part.looped + self.result_loops + batch.loops
        for node in shared:
            name = inner.symbols.names.of((node, part.noun), f"{inner.label(node) or 'kept'}_{part.noun}")
            batch.declarations.append(f"{c_type(node.dtype)} {name}{''.join(f'[{n}]' for _, n in levels)};")
            progress.kept[node] = Code(name + "".join(f"[{variable}]" for variable, _ in levels))
            inner.lines.append(f"{progress.kept[node]} = {inner.known[node]};")

    def storing(self, progress: Progress) -> Batch:
        batch, inner = self._begin(progress), self._element(progress, self.scope)
        inner.used = set()
        self._share_with_cross_folds(inner)
        inner.stores(self.row_stores)
        for fold, state in progress.crossed.items():
            reducer = fold.reducer
            sweep = reducer.single_sweep
            inner.take_in(fold, reducer, sweep, state)
        batch.sweeps.append((inner.text(), ""))
        if self.skipping and progress.inside:
            batch.outside.append(self.skipping.stores(progress.part.entered(self.scope), self.row_stores))
        return self._finish(batch, progress, inner.used)

    def _share_with_cross_folds(self, inner: Scope) -> None:
        """Gives a variable to each value that more than one store or cross fold needs."""
        users = [
            [store.children[1] for store in self.row_stores],
            *(f.children for f in self.nest.cross_folds),
        ]
        needs = Counter(node for roots in users for node in schedule(roots, inner.is_known))
        inner.values(
            [node for node, times in needs.items() if times > 1 and not isinstance(node, Fold)], keep=True
        )

    def crossed(self, crossing: Crossing) -> Crossed:
        """The cross states, which come before any tile and are stored after the last."""
        scope, tiling, folds = self.scope, self.tiling, self.nest.cross_folds
        state, arrays, batches = state_type(scope, folds, "Cross"), [], []
        for progress, walk in zip(self.progress, crossing.walks, strict=True):
            noun, batch = progress.part.noun, self._begin(self.start(walk, None))
            name, shared = (scope.symbols.names.of((n, noun), f"{n}_{noun}") for n in ("cross", "shared"))
            arrays.append(CrossStates(f"State{state.suffix}", name, shared, walk.unroll, points(batch.loops)))
            progress.crossed = {f: state.places(f, f"{name}[u]{subscript(batch.loops)}") for f in folds}
            inner = batch.part.entered(scope)
            inner.states.update(progress.crossed.items())
            inner.stores(self.nest.cross_stores)
            batches.append(replace(batch, result_loops=[], sweeps=[(inner.text(), "")]))
        part = "start" if crossing.by_block or tiling.teams == 1 else "start * TEAMS + team"
        stores_if = "team == 0" if crossing.by_block else "member < TEAM" * self.numbering.has_spare_threads
        in_memory = any(not isinstance(step, InWarp) for steps in tiling.combining for step in steps)
        return Crossed(state, arrays, part, stores_if, batches, in_memory and tiling.needs().cluster == 1)

    def _summary(self) -> str:
        tiling = self.tiling
        members = self.scope.symbols.number(tiling.members)
        shown = members if isinstance(members, int) else f"`{members}`"
        return (
            ("One thread" if members == 1 else f"A team of {shown} threads")
            + " in each of several blocks" * bool(tiling.split)
            + (f" takes {self.results} rows" if self.result_loops else " takes a row")
            + " at a time" * bool(tiling.crossing)
            + ", held in registers" * tiling.held
            + "."
        )

    def describe(self) -> dict[str, Any]:
        nest, tiling = self.nest, self.tiling
        how = tiling.split and tiling.split.how
        crossed = tiling.crossing and self.crossed(tiling.crossing)
        stages = [self.stage(number) for number in range(len(nest.stages))]
        hoisted = self.hoist(self.last)
        storing = [self.storing(progress) for progress in self.progress if self.last]
        passes = [*(stage.batches for stage in stages), *[storing] * bool(storing)]
        self._place_loads(passes)
        plain = [r for r in passes[0][0].loads if self._is_streamed(r) and not (r.guard or r.setup)]
        epilogue = self._per_result()
        epilogue.stores(nest.result_stores)
        return {
            "summary": self._summary(),
            "numbering": self.numbering,
            "bounds": self.skipping.setup if self.skipping else "",
            "result_loops": self.result_loops,
            "row_loads": self.row_part.loads(self.scope.used),
            "row_part": self.row_part,
            "prefetched": plain if tiling.ahead else [],
            "first_batch": passes[0][0],
            "stages": [replace(stage, batches=[]) for stage in stages] if how == "second_pass" else stages,
            "hoisted": hoisted,
            "storing": storing,
            "storing_title": _LAST_PASSES.get((bool(self.row_stores), bool(crossed))),
            "epilogue": "" if how == "first_pass" else epilogue.text(),
            "crossing": crossed,
        }

    def _place_loads(self, passes: Sequence[Sequence[Batch]]) -> None:
        """What comes from memory is asked for in the first pass. What all rows share waits in the cache."""
        for first, *later in zip(*passes, strict=True):
            for batch in later:
                streamed = [r for r in batch.loads if self._is_streamed(r)]
                first.loads += streamed
                batch.loads = [registers for registers in batch.loads if registers not in streamed]
            if self.tiling.crowded and self.last and later:
                later[-1].loads, later[-1].late_loads = [], later[-1].loads

    def _is_streamed(self, registers: Registers) -> bool:
        return registers.patch.access.axes >= set(self.nest.parallel)


def _repeated(roots: Sequence[Node]) -> list[Node]:
    """What several siblings take in, which is worked out once for all of them."""
    return [node for node in roots if roots.count(node) > 1]


def is_costly(node: Node) -> bool:
    slow = isinstance(node, Apply) and (
        node.function.ulps > 0 or is_call(node, "divide", "divide_data", "sqrt")
    )
    return slow or is_draw_word(node) or isinstance(node, Fold | Read)


def describe_reduce(scope: Scope, tiling: TeamReduce) -> dict[str, Any]:
    return Describer(scope, tiling).describe()
