"""Fuzzes the passes and the partition against the evaluator, and spellings against each other."""

from dataclasses import replace
from random import Random

import numpy as np
from hypothesis import assume, given, note, reject, settings
from hypothesis import strategies as st

import kgen
from kgen.dtypes import convert
from kgen.ir.printer import show
from kgen.ir.validity import violations
from kgen.passes.costs import Costs
from kgen.passes.partition import partition
from kgen.passes.sequence import PASSES, optimised
from kgen.planning import plan_call
from kgen.target import Target
from kgen.verify.choices import Choices
from kgen.verify.drawing import Drawer
from kgen.verify.judge import Judge
from kgen.verify.reference import Arguments, Evaluator
from kgen.verify.values import KINDS
from tests.helpers import formula
from tests.ragged_specs import ragged_specs
from tests.random_masks import masked_product_specs
from tests.random_scatters import scatter_specs
from tests.random_specs import product_specs, specs
from tests.random_sweeps import sweep_specs
from tests.spellings import contraction_specs, respelt

ANY_SPEC = (
    ragged_specs()
    | specs(varied=True)
    | scatter_specs()
    | product_specs()
    | contraction_specs()
    | masked_product_specs()
    | sweep_specs()
)
SEEDS = st.integers(0, 1000)
# On the second, storing is free and the smallest matrices are tiled.
TARGETS = (
    Target(),
    Target(multiprocessors=2, launch_cycles=0, product_side=2, crossed_rows=2, inlined_instructions=16),
)
many = settings(max_examples=3 * settings().max_examples)


def drawn(keys, seed):
    """A call of the spec, on some kind of values."""
    note(keys["compute"])
    op, choose = kgen.define("drawn", **keys), Choices(Random(seed).randrange)
    try:
        trial = Drawer(op.spec, choose, 2**10).call(out=False)
    except kgen.Error:
        reject()
    return op, trial.filled(lambda _: choose.pick(KINDS), seed), choose.pick(TARGETS)


def arguments_of(call):
    return Arguments(call.program, call.shapes, call.scalars, call.arrays)


def native(arguments, program):
    """In each value's own precision, as a kernel would work it out."""
    assert violations(program) == []
    values = Evaluator(replace(arguments, program=program), native=True).outputs()
    return [convert(value, out.dtype) for value, out in zip(values, program.outputs.values(), strict=True)]


@many
@given(ANY_SPEC, SEEDS)
def test_each_pass_keeps_the_meaning(keys, seed):
    op, trial, target = drawn(keys, seed)
    arguments = arguments_of(call := trial.call(op.spec))
    costs, judge = Costs(call.shapes, call.scalars, target), Judge(arguments)
    if judge.fault_in(native(arguments, call.program)):
        reject()  # NumPy's float32 functions are not held to CUDA's accuracy.
    for run in (*dict.fromkeys(PASSES), optimised):
        program = run(call.program, costs)
        fault = judge.fault_in(native(arguments, program))
        assert not fault, f"after {run.__name__}:\n{show(program)}\n{fault}"


@many
@given(ANY_SPEC, SEEDS)
def test_a_partition_changes_no_bit(keys, seed):
    op, trial, target = drawn(keys, seed)
    arguments = arguments_of(call := trial.call(op.spec))
    costs = Costs(call.shapes, call.scalars, target)
    program = optimised(call.program, costs)
    arrays, dims, lengths = dict(call.arrays), dict(call.shapes.dims), call.shapes.lengths
    for group in partition(program, costs):
        note(show(group))
        for name, output in group.outputs.items():
            dims.setdefault(name, tuple((axis, i) for axis in output.axes for i in range(len(lengths[axis]))))
        known = replace(arguments, shapes=replace(call.shapes, dims=dims), arrays=arrays)
        if all(name in arrays for name in group.inputs):
            arrays |= zip(group.outputs, native(known, group), strict=True)
        else:
            assert 0 in call.shapes.sizes.values()  # No kernel writes a temporary that is empty.
            reject()
    for name, whole in zip(program.outputs, native(arguments, program), strict=True):
        if whole.size:
            np.testing.assert_array_equal(*(np.array(x.tolist()) for x in (arrays[name], whole)))


def planned(op, trial, target):
    """The program after the passes, and its kernels, without the spec's own names for their variables."""
    call = trial.call(op.spec)
    call = replace(call, program=replace(call.program, labels={}))
    text = show(optimised(call.program, Costs(call.shapes, call.scalars, target)))
    return text, plan_call(call, target).kernels


@many
@given(st.tuples(specs(varied=True), st.just(False)) | st.tuples(contraction_specs(), st.just(True)), SEEDS)
def test_spellings_plan_to_the_same_kernels(spec, seed):
    keys, brackets = spec
    op, trial, target = drawn(keys, seed)
    assume(0 not in trial.call(op.spec).shapes.sizes.values())  # An empty sum is left as it is written.
    other = respelt(Choices(Random(seed).randrange), keys, brackets)
    note(other["compute"])
    target = replace(target, small_points=0, product_results=4, product_depth=2)
    mine, theirs = (planned(spelt, trial, target) for spelt in (op, kgen.define("drawn", **other)))
    assert mine[1] == theirs[1], f"{mine[0]}\n{theirs[0]}"


def test_a_group_keeps_a_bitcast_inputs_own_dtype():
    op = formula("bitcast(x, int32) + 1", "int64[k]", x="float32[k]")
    call = op.resolve(np.float32([1, -np.inf]))
    (group,) = partition(call.program, Costs(call.shapes, call.scalars, Target()))
    assert "bitcast(x, int32)" in show(group)
    assert native(arguments_of(call), group)[0].tolist() == [0x3F800001, -0x7FFFFF]
