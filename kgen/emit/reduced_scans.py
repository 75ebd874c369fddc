"""What the template of scans between reductions is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgen.emit.dependence import invariants, schedule
from kgen.emit.parts import Part, Registers, bare, lane_of
from kgen.emit.printer import Scope, State
from kgen.emit.reductions import is_costly
from kgen.emit.spelling import Code, c_type
from kgen.emit.states import StateType, state_type
from kgen.ir.nodes import Node, Sweep, walk
from kgen.lower.nest import Fold, is_fold
from kgen.schedule.reduced_scans import ReducedScan


@dataclass(frozen=True)
class Pass:
    """Once over a thread's elements. Earlier scans start again from what comes before the thread."""

    # The arrays of what later passes need too.
    declarations: Sequence[str]
    restarts: str
    loads: Sequence[Registers]
    element: str
    then: str


@dataclass(frozen=True)
class Stage:
    state: StateType
    hoisted: str
    sweeps: list[Pass]
    # The names of its shared memory, and of what the team's scan of its states gives.
    scanner: str
    scanned: str


def _levels(nodes: Sequence[Node]) -> dict[Node, int]:
    """How many scans and folds must finish, one after another, before each value is known."""
    levels: dict[Node, int] = {}
    for node in nodes:
        levels[node] = max((levels[child] for child in node.children), default=0) + isinstance(node, Fold)
    return levels


def _sweeps(fold: Fold) -> Sequence[Sweep | None]:
    sweeps = fold.reducer.sweeps
    return sweeps if len(sweeps) > 1 and not fold.running else [fold.reducer.single_sweep]


def _needs(folds: Sequence[Fold]) -> tuple[list[Fold], list[Node]]:
    """The scans that these folds' terms use, and the terms of both."""
    terms = [term for fold in folds for term in fold.terms]
    below = walk(terms, lambda node: isinstance(node, Fold) and not node.running)
    scans = [node for node in below if isinstance(node, Fold) and node.running]
    return scans, [*(term for scan in scans for term in scan.terms), *terms]


class _Describer:
    def __init__(self, scope: Scope, tiling: ReducedScan) -> None:
        self.scope, self.nest, self.is_held = scope, scope.symbols.kernel.nest, tiling.batches == 1
        self.part = Part(scope, tiling.packs, lane_of(tiling.packs), tiling.packs.patches, True, "pack")
        self.before: dict[Fold, State] = {}
        self.kept: dict[Node, str] = {}

    def stage(self, folds: Sequence[Fold], later: Sequence[Fold], suffix: str) -> Stage:
        scope = self.scope
        scope.values(invariants(_needs(folds)[1], self.nest.row, is_fold), keep=True)
        hoisted, state = scope.text(), state_type(scope, folds, suffix)
        rounds = max(len(_sweeps(fold)) for fold in folds)
        sweeps = [self._sweep(folds, later, state, number) for number in range(rounds)]
        scanner, team = (
            scope.symbols.names.of((noun, suffix), noun + suffix) for noun in ("scanner", "scanned")
        )
        self.before |= {fold: state.places(fold, f"{team}.before") for fold in folds if fold.running}
        scope.states.update({f: state.places(f, f"{team}.total") for f in folds if not f.running})
        return Stage(state, hoisted, sweeps, scanner, team)

    def _sweep(self, folds: Sequence[Fold], later: Sequence[Fold], state: StateType, number: int) -> Pass:
        now, again = ([fold for fold in folds if len(_sweeps(fold)) > n] for n in (number, number + 1))
        around = self.scope.block()
        around.used, (scans, terms) = set(), _needs(now)
        running = {scan: around.copied(scan.reducer, self.before[scan]) for scan in scans}
        restarts, inner = around.text(), self.part.entered(around)
        inner.known.update({node: Code(place) for node, place in self.kept.items()})
        keeping = self._worth_keeping(inner, terms, _needs([*again, *later])[1]) if self.is_held else []
        inner.values(keeping, keep=True)
        declarations = [self._keep(inner, node) for node in keeping]
        for scan, own in running.items():
            inner.states[scan] = inner.copied(scan.reducer, own) if scan.exclusive else own
            inner.values(scan.terms, keep=True)
            inner.take_in(scan, scan.reducer, scan.reducer.single_sweep, own)
        inner.values(terms, keep=True)
        then = self.scope.block()
        for fold in now:
            own, sweep = state.places(fold, state.state), _sweeps(fold)[number]
            inner.take_in(fold, fold.reducer, sweep, own)
            if sweep and sweep.then:
                then.update(fold.reducer, sweep.then, own, {})
        self.scope.used |= around.used
        return Pass(declarations, restarts, self.part.loads(around.used), inner.text(), then.text())

    def _worth_keeping(self, scope: Scope, now: Sequence[Node], later: Sequence[Node]) -> list[Node]:
        """What is costly to work out, needs no scan, and is needed both now and later."""

        def is_closed(node: Node) -> bool:
            return scope.is_known(node) or isinstance(node, Fold)

        current = {node for node in walk(now, is_closed) if not is_closed(node)}
        current -= {
            n
            for n in current
            if any(isinstance(own, Fold) for own in walk([n], scope.is_known) if not scope.is_known(own))
        }
        shared = (node for node in walk(later, lambda n: is_closed(n) or n in current) if node in current)
        return [node for node in shared if any(map(is_costly, schedule([node], scope.is_known)))]

    def _keep(self, scope: Scope, node: Node) -> str:
        """Gives the declaration of its array."""
        name, packs = (
            scope.symbols.names.of((node, "kept"), f"{scope.label(node) or 'kept'}_pack"),
            self.part.walk,
        )
        self.kept[node] = f"{name}[u]{'[v]' * (packs.vector > 1)}"
        scope.lines.append(f"{self.kept[node]} = {scope.known[node]};")
        return f"{c_type(node.dtype)} {name}[{packs.unroll}]{f'[{packs.vector}]' * (packs.vector > 1)};"


def describe_reduced_scan(scope: Scope, tiling: ReducedScan) -> dict[str, Any]:
    describer = _Describer(scope, tiling)
    nest, part, levels = describer.nest, describer.part, _levels(describer.nest.nodes)
    folds = [node for node in nest.nodes if isinstance(node, Fold)]
    stages = [
        describer.stage(
            [fold for fold in folds if levels[fold] == level],
            [f for f in folds if levels[f] > level],
            str(level),
        )
        for level in range(1, max(levels.values()) + 1)
    ]
    loads = part.loads(scope.used)
    scope.stores(nest.stores)
    return {
        "rows": bare(scope, tiling.results),
        "part": part,
        "loops": part.lane.unrolled(scope, tiling.packs.loops[-1:]),
        "loads": loads,
        "stages": stages,
        "epilogue": scope.text(),
    }
