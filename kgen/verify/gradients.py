"""Draws small calls of a gradient, and holds each to differences of the op that it came from."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import numpy as np

from kgen.call import Call
from kgen.dtypes import Array, convert, from_numpy
from kgen.errors import CallError, Mismatch, SpecError
from kgen.ir.nodes import Apply, Node, Reducer, RowOp, is_call, walk
from kgen.lang.program import BoundSpec, bind_with_stops
from kgen.lang.spec import Spec
from kgen.verify.choices import Choices
from kgen.verify.differences import Differences, Verdict, Wrong
from kgen.verify.drawing import Drawer
from kgen.verify.laws import broken_law
from kgen.verify.offsets import with_offsets
from kgen.verify.reference import Arguments
from kgen.verify.report import describe_failure, write_script
from kgen.verify.shrink import shrink
from kgen.verify.trial import Trial
from kgen.verify.values import draw_values

_FEW_POINTS, _MOST_POINTS = 2**9, 2**15
# Some functions have their bends far from 0, and others are defined only there or only close to it.
_SCALES = (1, 1, 1, 0.3, 4, 4, 30)


def check_gradient(spec: Spec, count: int, seed: int, shrinks: bool = True) -> Verdict:
    """Of all the calls together. Raises Mismatch if the gradient is wrong in one."""
    choose, elements, judged = Choices(Random(seed).randrange), 0, 0
    for _ in range(count):
        if not (trial := _drawn(spec, choose)):
            continue
        found = verdict(spec, trial)
        if found.wrong:
            if shrinks:
                trial = shrink(spec, trial, lambda smaller: bool(verdict(spec, smaller).wrong), rounds=False)
            problem = wrong_gradient(spec, trial) or ""
            script = write_script(spec, [trial], None, has_reference=False)
            raise Mismatch(describe_failure(spec, trial, problem, None, seed, script))
        elements, judged = elements + found.elements, judged + found.judged
    return Verdict(elements, judged)


def _drawn(spec: Spec, choose: Choices) -> Trial | None:
    """A small call, if the spec takes one, that passes the gradient of some output."""
    assert spec.origin
    for most, short in ((_FEW_POINTS, choose.chance(0.8)), (_MOST_POINTS, False)):
        with suppress(CallError, SpecError):
            trial = Drawer(spec, choose, most, short=short).call(out=False)
            is_idle = trial.inputs.keys().isdisjoint(spec.origin.given.values())
            return None if is_idle else _filled(spec, trial, choose)
    return None


def _filled(spec: Spec, trial: Trial, choose: Choices) -> Trial:
    """With dense arrays of values that have no ties."""
    trial = replace(trial, views={}, spellings={}, seed=choose.seed()).fitted(spec)
    call, random = trial.call(spec), np.random.default_rng(trial.seed)
    assert call.program.source
    # A rule that divides by an operand fails only at 0, where many a function has its kink.
    zeros = 0.3 * (choose.chance(0.4) and not any(map(_may_have_kinks, call.program.source.nodes)))

    def values(name: str, like: Array) -> Array:
        dtype = from_numpy(like.dtype)
        kinds = (
            ["normal", "normal", "positive"] if dtype.is_float else ["small", "small", "positive", "normal"]
        )
        drawn = draw_values(choose.pick(kinds), dtype, like.shape, random, extreme=False)
        if not dtype.is_float or name not in spec.written.inputs:
            return drawn
        scaled = drawn.astype(np.float64) * choose.pick(_SCALES)
        return convert(np.where(random.random(like.shape) < zeros, 0, scaled), dtype)

    return with_offsets(replace(trial, inputs={n: values(n, x) for n, x in trial.inputs.items()}), call)


def _may_have_kinks(node: Node) -> bool:
    if not node.dtype.is_float or node.uniform:
        return False
    if isinstance(node, RowOp) and isinstance(node.how, Reducer):
        return any(map(_may_have_kinks, walk(node.how.rules)))
    if isinstance(node, RowOp):
        return node.how not in ("sum", "mean", "prod")
    return isinstance(node, Apply) and not is_call(
        node, "add", "subtract", "multiply", "negative", "power", "where"
    )


def _arguments(call: Call, program: BoundSpec) -> Arguments:
    return Arguments(program, call.shapes, call.scalars, call.arrays)


def verdict(spec: Spec, trial: Trial) -> Verdict:
    origin = spec.origin
    assert origin
    call, source = trial.call(spec), trial.narrowed(origin.of).call(origin.of)
    return Differences(
        _arguments(source, bind_with_stops(origin.of, source.program.variant)).by_bins(),
        _arguments(call, call.program).by_bins(),
        {output: name for output, name in origin.given.items() if name in call.arrays},
        {name: output for output, name in origin.wanted.items() if output in call.program.outputs},
        np.random.default_rng(trial.seed),
    ).verdict()


def wrong_gradient(spec: Spec, trial: Trial) -> str | None:
    if not (wrong := verdict(spec, trial).wrong):
        return None
    # A reducer that breaks a law has no one value to differentiate.
    written = trial.narrowed(spec.written).call(spec.written)
    return broken_law(_arguments(written, written.program)) or _describe(spec, wrong)


def _describe(spec: Spec, wrong: Wrong) -> str:
    assert spec.origin
    output = next(output for output, name in spec.origin.wanted.items() if name == wrong.input)
    return (
        f"the gradient with respect to `{wrong.input}` is wrong. At {list(wrong.at)} the derived "
        f"`{output}` is {wrong.derived:.9g}, but differences of `{spec.origin.of.name}` in float64 "
        f"give {wrong.measured:.9g}, to within {wrong.doubt:.0e}. No kernel was run."
    )
