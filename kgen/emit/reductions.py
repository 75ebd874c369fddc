"""What the reduce template is told: for each stage, its state and how a batch of loads enters it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kgen.emit.parts import Part, Registers, Unrolled, lane_of
from kgen.emit.printer import Scope, State, invariants, operands, schedule
from kgen.emit.spelling import Code, c_type, spell_sum
from kgen.emit.states import StateType, state_type
from kgen.ir.nodes import Apply, Const, Node, Reducer, Sweep, is_call, merges_by
from kgen.lower.nest import MAX_BATCH, Field, Fold, Read, Scalar
from kgen.schedule.reductions import TeamReduce
from kgen.tile.walks import Address, Walk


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
    # The unrolled loops within a pack.
    loops: list[Unrolled]
    is_last: bool
    loads: list[Registers] = field(default_factory=list)
    declarations: list[str] = field(default_factory=list)
    start: str = ""
    # For each sweep, the statements for an element and those that follow the last.
    sweeps: list[tuple[str, str]] = field(default_factory=list)
    merge: str = ""


@dataclass(frozen=True)
class Stage:
    type: StateType
    hoisted: Hoisted
    batches: list[Batch]


@dataclass
class _Progress:
    """What one part has loaded and worked out so far."""

    part: Part
    ordered: bool
    is_last: bool = False
    loaded: set[Node] = field(default_factory=set)
    kept: dict[Node, Code] = field(default_factory=dict)


class _Describer:
    def __init__(self, scope: Scope, tiling: TeamReduce) -> None:
        self.tiling, self.nest = tiling, scope.symbols.kernel.nest
        nest = self.nest
        self.lane = lane_of(tiling.results if tiling.across else tiling.packs)
        self.result_loops = self._unrolled(scope, nest.parallel)
        extents = [extent for _, extent in self.result_loops]
        self.results = math.prod(extents)
        terms = ((Code(name), math.prod(extents[i + 1 :])) for i, (name, _) in enumerate(self.result_loops))
        self.subscript = f"[{spell_sum(terms)}]" if self.result_loops else ""

        fixed = [patch for patch in tiling.packs.patches if not nest.along_row(patch.access)]
        self.row_part = Part(scope, tiling.results, self.lane, fixed, False, "row")
        self.scope = scope
        scope.known.update(self.row_part.known)
        self.progress = self._parts()
        self.row_stores = [store for store in nest.stores if nest.along_row(store)]

    def _parts(self) -> list[_Progress]:
        """A pass over the row. One that streams ends with a batch that may not be full."""
        tiling, packs = self.tiling, self.tiling.packs
        parts = [self._progress(packs, tiling.held or packs.unroll > 1, "pack")]
        if not tiling.held and packs.unroll > 1:
            last = self._progress(
                replace(packs, unroll=1) if tiling.across else packs, not tiling.across, "pack"
            )
            parts.append(replace(last, is_last=True))
        if tiling.edges:
            parts.append(self._progress(tiling.edges, tiling.held, "edge"))
        return parts

    def _unrolled(self, scope: Scope, loops: Sequence[str]) -> list[Unrolled]:
        return self.lane.unrolled(scope, sorted(loops, key=lambda loop: loop != self.lane.loop))

    def _progress(self, walk: Walk, looped: bool, noun: str) -> _Progress:
        lane = self.lane if self.tiling.across else lane_of(walk)
        patches = [patch for patch in walk.patches if self.nest.along_row(patch.access)]
        return _Progress(Part(self.scope, walk, lane, patches, looped, noun), ordered=walk.skip is None)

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
        hoisted = self.hoist(child for fold in folds for child in fold.children)
        state = state_type(scope, folds, suffix)
        places = {fold: state.places(fold, state.state + self.subscript) for fold in folds}
        later = [
            child for stage in self.nest.stages[number + 1 :] for fold in stage for child in fold.children
        ]
        batches = [self._batch(progress, places, [*later, *self.row_stores]) for progress in self.progress]
        scope.states.update(places.items())
        return Stage(state, hoisted, batches)

    def _begin(self, progress: _Progress) -> Batch:
        loops = sorted(self.nest.row, key=lambda loop: loop != progress.part.lane.loop)
        return Batch(progress.part, progress.part.lane.unrolled(self.scope, loops), progress.is_last)

    def _element(self, progress: _Progress, around: Scope) -> Scope:
        inner = progress.part.entered(around)
        inner.known.update(progress.kept)
        return inner

    def _finish(self, batch: Batch, progress: _Progress, used: set[Node]) -> Batch:
        batch.loads = progress.part.loads(used - progress.loaded)
        progress.loaded |= used
        self.scope.used |= used
        return batch

    def _batch(self, progress: _Progress, places: dict[Fold, State], later: Sequence[Node]) -> Batch:
        batch, around = self._begin(progress), self.scope.block()
        around.used = set()
        points = progress.part.walk.unroll * math.prod(extent for _, extent in batch.loops)
        fresh = self.tiling.held and progress is self.progress[0]
        ways: list[tuple[Fold, Reducer, Sequence[Sweep | None], State]] = []
        for fold, state in places.items():
            reducer = fold.reducer
            sweeps: Sequence[Sweep | None] = reducer.sweeps
            narrow = fold.batch if fold.batch and points <= MAX_BATCH else reducer
            if not sweeps or (reducer.ordered and not progress.ordered) or (len(sweeps) > 1 and points == 1):
                ways.append((fold, reducer, [None], state))
            elif len(sweeps) > 1 or (points > 1 and merges_by(reducer, 0) == "add"):
                # A batch's own sum is narrower than the whole, and rounds less.
                apart = not fresh or narrow.fields != reducer.fields
                ways.append((fold, narrow, narrow.sweeps, around.start(narrow) if apart else state))
            else:
                ways.append((fold, reducer, sweeps, state))
        batch.start = around.text()
        for i in range(max(len(sweeps) for _, _, sweeps, _ in ways)):
            now = [way for way in ways if i < len(way[2])]
            again = [child for fold, _, sweeps, _ in ways if i + 1 < len(sweeps) for child in fold.children]
            inner = self._element(progress, around)
            self._keep(
                progress, batch, inner, [c for fold, *_ in now for c in fold.children], [*again, *later]
            )
            for fold, reducer, sweeps, state in now:
                inner.take_in(fold, reducer, sweeps[i], state)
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
        if self.tiling.held:
            self.scope.variables |= around.variables  # A held row has no loop around its batches.
        return self._finish(batch, progress, around.used)

    def _keep(
        self, progress: _Progress, batch: Batch, inner: Scope, now: Sequence[Node], later: Sequence[Node]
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
            if n in current and not isinstance(n, Fold) and any(map(_is_costly, schedule([n], is_known)))
        ]
        inner.values(list(dict.fromkeys([*shared, *_repeated(now)])), keep=True)
        part = progress.part
        levels = [("u", part.walk.unroll)] * part.looped + self.result_loops + batch.loops
        for node in shared:
            name = inner.symbols.names.of((node, part.noun), f"{inner.label(node) or 'kept'}_{part.noun}")
            batch.declarations.append(f"{c_type(node.dtype)} {name}{''.join(f'[{n}]' for _, n in levels)};")
            progress.kept[node] = Code(name + "".join(f"[{variable}]" for variable, _ in levels))
            inner.lines.append(f"{progress.kept[node]} = {inner.known[node]};")

    def storing(self, progress: _Progress) -> Batch:
        batch, inner = self._begin(progress), self._element(progress, self.scope)
        inner.used = set()
        inner.stores(self.row_stores)
        batch.sweeps.append((inner.text(), ""))
        return self._finish(batch, progress, inner.used)

    def describe(self) -> dict[str, Any]:
        stages = [self.stage(number) for number in range(len(self.nest.stages))]
        hoisted = self.hoist(store.children[1] for store in self.row_stores)
        storing = [self.storing(progress) for progress in self.progress if self.row_stores]
        # What comes from memory is asked for at once. What all rows share waits in the cache.
        for i, first in enumerate(stages[0].batches):
            for batch in [*(stage.batches[i] for stage in stages[1:]), *storing[i : i + 1]]:
                streamed = [r for r in batch.loads if r.patch.access.axes >= set(self.nest.parallel)]
                first.loads += streamed
                batch.loads = [registers for registers in batch.loads if registers not in streamed]
        epilogue = self._per_result()
        epilogue.stores([store for store in self.nest.stores if store not in self.row_stores])
        return {
            "results": self.results,
            "result_loops": self.result_loops,
            "row_loads": self.row_part.loads(self.scope.used),
            "row_part": self.row_part,
            "stages": stages,
            "hoisted": hoisted,
            "storing": storing,
            "epilogue": epilogue.text(),
        }


def _repeated(roots: Sequence[Node]) -> list[Node]:
    """What several siblings take in, which is worked out once for all of them."""
    return [node for node in roots if roots.count(node) > 1]


def _is_costly(node: Node) -> bool:
    slow = isinstance(node, Apply) and (
        node.function.ulps > 0 or is_call(node, "divide", "divide_data", "sqrt")
    )
    return slow or isinstance(node, Fold | Read)


def describe_reduce(scope: Scope, tiling: TeamReduce) -> dict[str, Any]:
    return _Describer(scope, tiling).describe()
