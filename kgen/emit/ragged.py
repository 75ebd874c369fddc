"""What the templates for ragged rows are told. A team folds its batches as any other reduction's does."""

from dataclasses import replace
from typing import Any

from kgen.emit.maps import Pointwise
from kgen.emit.parts import bare, registers_for
from kgen.emit.printer import Scope
from kgen.emit.reductions import Batch, Describer, Progress
from kgen.emit.skips import ends_of
from kgen.emit.spelling import spell_sum
from kgen.ir.nodes import Node, walk
from kgen.schedule.ragged import LongRows, RaggedRows


class _Describer(Describer):
    def parts(self) -> list[Progress]:
        """Few batches are full, so every one is tested."""
        progress = self.start(self.tiling.packs, "last_batch")
        part, patches = progress.part, [registers.patch for registers in progress.part.registers]
        # A gather takes its index from the registers of an earlier load.
        part.registers = []
        for patch in patches:
            part.registers.append(
                registers_for(self.scope, patch, part.lane, part.walk.unroll, part.noun, part.known)
            )
        return [progress]


def _rounds(batch: Batch) -> list[Batch]:
    """A batch's loads in turns, so that each waits only once for those that give its indices."""
    needed = {*walk(registers.patch.access for registers in batch.loads)}
    loads, turns = batch.part.loads(needed), dict[Node, int]()
    for read in (registers.patch.access for registers in loads):
        turns[read] = max((turns[node] + 1 for node in walk(read.children) if node in turns), default=0)
    own = ([r for r in loads if turns[r.patch.access] == turn] for turn in sorted({*turns.values()}))
    return [replace(batch, loads=loads) for loads in own]


def describe_ragged(scope: Scope, tiling: RaggedRows) -> dict[str, Any]:
    nest = scope.symbols.kernel.nest
    ends, inner = ends_of(scope, nest.stages[0][0].bounds), scope.symbols.number(tiling.inner)
    assert ends is not None
    describer = _Describer(scope, tiling.team)
    stage, part = describer.stage(0), describer.row_part
    folded = part.loads(scope.used)
    finishing = part.entered(scope)
    finishing.stores(nest.result_stores)
    combines = isinstance(tiling, LongRows) or tiling.team.members != 1
    return {
        "rows": bare(scope, tiling.rows),
        "ends": replace(ends, start=spell_sum([(ends.start, inner)]), stop=spell_sum([(ends.stop, inner)])),
        "row_loads": folded,
        "stage": replace(stage, states=replace(stage.states, always_combines=combines)),
        "rounds": _rounds(stage.batches[0]),
        "finish": Pointwise(
            part,
            [r for r in part.loads(scope.used) if r not in folded],
            describer.result_loops,
            finishing.text(),
        ),
    }
