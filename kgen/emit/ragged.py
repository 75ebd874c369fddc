"""What the templates for ragged rows are told. A team folds its batches as any other reduction's does."""

from dataclasses import dataclass, replace
from typing import Any

from kgen.emit.maps import Pointwise
from kgen.emit.parts import bare
from kgen.emit.printer import Scope
from kgen.emit.reductions import Describer, Progress
from kgen.emit.spelling import spell_sum
from kgen.schedule.ragged import LongRows, RaggedRows


@dataclass(frozen=True)
class Steps:
    """A row's first step and its end, and the statements that those need."""

    setup: str
    start: str
    stop: str


class _Describer(Describer):
    def parts(self) -> list[Progress]:
        """Few batches are full, so every one is tested."""
        return [self.start(self.tiling.packs, "last_batch")]


def describe_ragged(scope: Scope, tiling: RaggedRows) -> dict[str, Any]:
    nest, symbols = scope.symbols.kernel.nest, scope.symbols
    bounding, inner = scope.block(), symbols.number(tiling.inner)
    start, stop = (spell_sum([(code, inner)]).text for code in bounding.values(nest.stages[0][0].bounds))
    scope.variables |= bounding.variables
    describer = _Describer(scope, tiling.team)
    stage, part = describer.stage(0), describer.row_part
    finishing = part.entered(scope)
    finishing.stores(nest.result_stores)
    combines = isinstance(tiling, LongRows) or tiling.team.members != 1
    return {
        "rows": bare(scope, tiling.rows),
        "steps": Steps(bounding.text(), start, stop),
        "stage": replace(stage, states=replace(stage.states, always_combines=combines)),
        "finish": Pointwise(part, part.loads(scope.used), describer.result_loops, finishing.text()),
    }
