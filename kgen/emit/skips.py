"""What a team does at the steps of its row that a mask's bounds leave out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kgen.emit.parts import Part
from kgen.emit.printer import Scope, State
from kgen.emit.spelling import Code, c_type
from kgen.ir.nodes import Node, Reducer, Sweep, is_zero
from kgen.lower.bounds import ignores
from kgen.lower.loops import label_of
from kgen.lower.nest import Fold
from kgen.tile.skips import Skip
from kgen.tile.walks import Arg, Walk

# A loop starts at a multiple of this many steps, so that a warp's loads stay within as few lines.
_ALIGNED_STEPS = 8


@dataclass(frozen=True)
class Ends:
    """Where a row starts and stops, and the statements that those need."""

    setup: str
    start: Code
    stop: Code


def ends_of(scope: Scope, bounds: Sequence[Node]) -> Ends | None:
    if not bounds:
        return None
    inner = scope.block()
    start, stop = inner.values(bounds)
    scope.variables |= inner.variables
    return Ends(inner.text(), start, stop)


class Skipping:
    def __init__(self, scope: Scope, skip: Skip, packs: Walk, held: bool) -> None:
        self.skip, self.symbols = skip, scope.symbols
        index, label = scope.symbols.kernel.index, label_of(skip.loop)
        start, stop = scope.values([skip.start, skip.stop])
        self.stop = scope.define(f"{label}_stop", index, stop)
        self.start = None if is_zero(skip.start) else scope.define(f"{label}_start", index, start)
        # If the loop over the packs can itself be cut short: where it starts, as a term to add, and its end.
        self.first = ""
        self.end: Arg | None = None
        if skip.is_idle and not held and packs.loops == (skip.loop,):
            self._cut_short(scope, packs)
        self.setup = scope.text()

    def _cut_short(self, scope: Scope, packs: Walk) -> None:
        number, index, vector = self.symbols.number, self.symbols.kernel.index, packs.vector
        self.end = Arg("end_step", 0)
        end = f"({self.stop} + {vector - 1}) / {vector}" if vector > 1 else self.stop
        count = f"{c_type(index)}({number(packs.count)})"
        scope.lines.append(f"let {c_type(index)} {number(self.end)} = min({end}, {count});")
        if self.start:
            # A peeled head moves each pack on by less than its length.
            start = f"max({self.start} - {vector}, {c_type(index)}(0))" if packs.peel else self.start
            first = Code(f"{start} / {vector * _ALIGNED_STEPS} * {_ALIGNED_STEPS}")
            self.first = f"{scope.define('first_step', index, first)} + "

    def guard(self, part: Part) -> str:
        """Lets the part load only the steps within the bounds, and gives the test for a branch."""
        name = self.symbols.loop(self.skip.loop)
        points = part.lane.vector if part.lane.loop == self.skip.loop else 1
        after = f"{name} + {points} > {self.start}" if points > 1 else f"{name} >= {self.start}"
        inside = f"{after} && " * bool(self.start) + f"{name} < {self.stop}"
        part.registers = [
            replace(r, guard=f"{inside} && ({r.guard})" if r.guard else inside) if r.is_read else r
            for r in part.registers
        ]
        return inside if self.skip.branches else ""

    def take_in(self, scope: Scope, takers: Iterable[tuple[Fold, Reducer, Sweep | None, State]]) -> str:
        for fold, reducer, sweep, state in takers:
            if not ignores(fold, there := self.skip.outside(fold.terms)):
                args, where = tuple(there[arg] for arg in fold.args), fold.where and there[fold.where]
                scope.take_in(replace(fold, args=args, where=where), reducer, sweep, state)
        return scope.text()

    def stores(self, scope: Scope, stores: Sequence[Node]) -> str:
        there = self.skip.outside(stores)
        scope = replace(
            scope, targets={there.get(store, store): place for store, place in scope.targets.items()}
        )
        scope.stores([there[store] for store in stores])
        return scope.text()
