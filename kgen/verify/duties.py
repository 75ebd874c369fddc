"""Says which of a sweep's duties a call puts to the test: rescaling, skipping steps and merging parts.

Each shows a fault only over several steps, and depends on the dtype and the engine. Few drawn calls have all
that together, so a check picks those first.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from kgen.call import Call
from kgen.ir.nodes import Input, walk
from kgen.lower.splits import PART
from kgen.schedule.planner import Plan
from kgen.schedule.sweep_loops import SweepLoops
from kgen.schedule.sweeps import SweepTiles
from kgen.verify.reference import Arguments, Evaluator
from kgen.verify.trial import Trial

Duties = frozenset[Hashable]
# Under a mask, a tile needs this many rows to have steps that only some of them keep.
_LEAST_ROWS = 16
# Where exponents differ by less, a missed rescale can hide in rounding.
_FLAT = 0.5


def duties(trial: Trial, call: Call, plan: Plan) -> Duties:
    found: set[Hashable] = set()
    for launch in plan.launches:
        nest, tiling = launch.job.nest, launch.kernel.tiling
        if not isinstance(tiling, SweepTiles | SweepLoops) or any(v.broadcast for v in trial.views.values()):
            continue
        kept, rows, is_flat = _rows_of(trial, call)
        steps = kept * nest.points(tiling.columns.loops) / tiling.tile[1]
        engine = tiling.engine if isinstance(tiling, SweepTiles) else "cpu"
        marks = tiling.marks if isinstance(tiling, SweepTiles) else tiling.limits.unsolved
        parts, is_cut = nest.extents.get(PART, 1), rows >= _LEAST_ROWS and not marks
        tested = {
            "rescales": steps >= 2 * parts and not is_flat,
            "merges": parts > 1 and not is_flat,
            "starts late": is_cut and tiling.limits.start,
            "stops early": is_cut and tiling.limits.stop,
        }
        dtype = next(iter(call.program.inputs.values()))
        if steps >= 2:
            found |= {(engine, dtype, duty) for duty, is_tested in tested.items() if is_tested}
            found |= {(engine, "marks")} if marks and rows >= _LEAST_ROWS else set()
    return frozenset(found)


def _rows_of(trial: Trial, call: Call) -> tuple[float, int, bool]:
    """For a sum of exponentials of random values: the most of a row that its masks of indices leave, how many
    different rows they make, and whether the weights are nearly equal.
    """
    inputs = replace(trial, inputs=call.arrays).filled(lambda _: "normal", 0).inputs
    arguments = Arguments(call.program, call.shapes, call.scalars, inputs)
    products = (term.product for terms in arguments.exponentials.sums.values() for term in terms)
    if not (weighted := [product for product in products if product.weights]):
        return 1, _LEAST_ROWS, False
    weight = weighted[-1].weights[0]
    masks = [mask for mask in weighted[-1].masks if not any(isinstance(node, Input) for node in walk([mask]))]
    scores, *tests = Evaluator(arguments).of([weight.scores.node, *masks])
    keep = reduce(np.logical_and, tests, np.ones(arguments.grid.shape(weight.peak.over), bool))
    along = tuple(map(arguments.grid.axes.index, weight.peak.over))
    lines = np.moveaxis(keep, along, range(len(along))).reshape(math.prod(keep.shape[i] for i in along), -1)
    finite = scores[np.isfinite(scores)]
    is_flat = not finite.size or finite.std() * weight.rate < _FLAT
    return lines.mean(0).max(), np.unique(lines, axis=1).shape[1], is_flat


def covering(candidates: Sequence[Duties], most: int) -> list[int]:
    """A few of the candidates that have all the duties between them."""
    left, chosen = frozenset[Hashable]().union(*candidates), list[int]()
    while left and len(chosen) < most:
        gains = [len(own & left) for own in candidates]
        chosen.append(gains.index(max(gains)))
        left -= candidates[chosen[-1]]
    return chosen
