"""Large temporaries are taken in slabs: the plans need little memory and few kernels, and are right."""

from dataclasses import replace

import numpy as np
import pytest

import kgen
from kgen.planning import plan_call
from kgen.target import CPU, Target
from kgen.verify.views import View
from tests.helpers import SPAN, array, formula, plan
from tests.named_calls import call

MATRICES = {"x": "T[n, d]", "w": "T[v, d]", "label": "int32[n]"}
# Nothing is swept, so each matrix is stored.
STORED = {"folded_states": 0, "stored_scores_bytes": 2**30, "launch_cycles": 0}


def over_scores(outputs, **compute):
    compute = {"z": "sum(x * w, over=d)", **compute}
    tables = {"types": {"T": "floats"}, "reducers": {"span": SPAN}}
    return kgen.define("scores", inputs=MATRICES, outputs=outputs, compute=compute, **tables)


GRADIENTS = over_scores(
    {"a": "T[n, d]", "b": "T[v, d]"},
    g="T(tanh(z) - (v == label))",
    a="sum(g * w, over=v)",
    b="sum(g * x, over=n)",
)
# The same around a scan, which no sweep takes, however shallow the products are.
SCANNED = over_scores(
    {"a": "T[n, d]", "b": "T[v, d]"},
    g="T(tanh(cumsum(z, over=n)) - (v == label))",
    a="sum(g * w, over=v)",
    b="sum(g * x, over=n)",
)
LOSS = over_scores({"y": "T[n]"}, y="logsumexp(z, over=v) - z.at(v=label, outside=nan)")


def matrices(rows, columns, depth):
    return array("bfloat16", rows, depth), array("bfloat16", columns, depth), array("int32", rows)


def slabs_of(found):
    return max(launch.job.nest.slab.count if launch.job.nest.slab else 1 for launch in found.launches)


def slabs_in(named):
    return slabs_of(plan_call(*named.planned()))


@pytest.mark.parametrize("target", [Target(), CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize("op", [GRADIENTS, LOSS], ids=["gradients", "loss"])
def test_a_matrix_far_larger_than_the_arguments_is_never_whole(op, target):
    found = plan_call(op.resolve(*matrices(8192, 65536, 2048)), target)
    assert sum(found.scratch.values()) < 512e6


def test_more_slabs_take_no_more_kernels():
    few, many = (plan(GRADIENTS, *matrices(rows, 65536, 2048)) for rows in (8192, 65536))
    assert slabs_of(many) == 8 * slabs_of(few)
    assert len(many.kernels) <= len(few.kernels) == 6


def test_a_temporary_like_the_arguments_stays_whole():
    assert slabs_of(plan(GRADIENTS, *matrices(16384, 16384, 16384))) == 1


def test_attention_in_float64_keeps_some_rows_of_its_scores():
    arrays = [array("float64", 2, 16, 4096, 64)] * 3
    assert sum(plan(kgen.ops.attention, *arrays).scratch.values()) < 512e6


def test_explain_lists_each_kernel_once():
    text = GRADIENTS.explain(*matrices(8192, 65536, 2048))
    assert text.count("skeleton") == 6
    assert "4 of 4 slabs along `v`" in text and "carried on to the next slab" in text


@pytest.mark.parametrize("cpu", [False, True], ids=["emulator", "cpu"])
@pytest.mark.parametrize(("rows", "columns"), [(40, 100), (97, 33)])
def test_sums_are_carried_from_slab_to_slab(rows, columns, cpu):
    arrays = {"x": f"float16[{rows}, 8]", "w": f"float16[{columns}, 8]", "label": f"int32[{rows}]"}
    named = call(SCANNED, **arrays, outs={"b": View(reverse=(0,))}, target=STORED, cpu=cpu)
    assert slabs_in(named) > 2
    assert named.problem() is None


@pytest.mark.parametrize("cpu", [False, True], ids=["emulator", "cpu"])
@pytest.mark.parametrize(
    "reduction",
    ["argmax(s, over=v)", "argmin(s, over=v, where=v > label)", "var(s, over=v)", "span(s, over=v)"],
)
def test_any_reducer_is_carried(reduction, cpu):
    op = over_scores({"y": "float32[n]"}, s="cumsum(z, over=n)", y=reduction)
    named = call(op, x="float16[24, 8]", w="float16[70, 8]", label="int32[24]", target=STORED, cpu=cpu)
    assert slabs_in(named) > 2
    assert named.problem() is None


@pytest.mark.parametrize(
    "expression",
    ["sum(cumsum(cumsum(z, over=n), over=v), over=v)", "sum(s.at(v=v + 1, outside=0) * s, over=v)"],
)
def test_what_needs_other_slabs_is_not_cut(expression):
    op = over_scores({"y": "float32[n]"}, s="cumsum(z, over=n)", y=expression)
    named = call(op, x="float16[24, 8]", w="float16[70, 8]", label="int32[24]", target=STORED)
    assert slabs_in(named) == 1


def test_a_gradient_may_overwrite_its_input():
    x, w = (np.random.default_rng(n).standard_normal((n, 4), np.float32) for n in (40, 100))
    named = call(SCANNED, x="float32[40, 4]", w="float32[100, 4]", label="int32[40]", target=STORED)
    inputs = {"x": x, "w": w, "label": np.arange(40, dtype=np.int32)}
    apart = replace(named.trial, inputs=inputs)
    in_place = replace(apart, outs={"a": "x", "b": "w"}, in_place=True)
    expected, found = (named.device().run(SCANNED.spec, trial) for trial in (apart, in_place))
    assert slabs_in(replace(named, trial=in_place)) > 1
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("outside", ["nan", "2"])
def test_a_gather_from_a_reduced_product_is_picked_in_the_same_pass(outside):
    op = formula(
        f"logsumexp(sum(x * w, over=d), over=v) - sum(x * w, over=d).at(v=label % 50 - 5, outside={outside})",
        "float32[n]",
        **MATRICES,
        types={"T": "floats"},
    )
    assert sum(plan(op, *matrices(4096, 4096, 512)).scratch.values()) < 4096**2
    assert call(op, x="float16[33, 16]", w="float16[40, 16]", label="int32[33]").problem() is None
