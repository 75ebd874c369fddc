"""What a forward pass keeps for its backward pass."""

from dataclasses import replace

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.api.op import op_of as op_for
from kgen.keeping import split
from kgen.target import Target
from tests.gradient_specs import FORMULAS, inputs_of, op_of
from tests.helpers import array, formula

EAGER = replace(Target(), kept_cycles=-1e9)
ROWS, MATRIX, BIAS = array("bfloat16", 8192, 4096), array("bfloat16", 4096, 4096), array("bfloat16", 4096)


def split_of(op, *arrays, target=None, **keywords):
    call = op.resolve(*arrays, **keywords)
    return split(call, [name for name, dtype in call.program.inputs.items() if dtype.is_float], target)


def kept(op, *arrays, **keywords):
    pair = split_of(op, *arrays, **keywords)
    return sorted(str(pair.forward.outputs[name]) for name in pair.kept)


def after_product(expression, result="bfloat16[m, n]"):
    inputs = {"a": "bfloat16[m, k]", "b": "bfloat16[k, n]"}
    return formula(expression.replace("z", "sum(a * b, over=k)"), result, **inputs)


def test_a_norm_keeps_its_statistics_unless_the_call_is_small():
    assert kept(ops.layer_norm, ROWS, BIAS, BIAS) == ["float32[...]"] * 2
    assert kept(ops.layer_norm, array("bfloat16", 8, 64)) == []


def test_a_product_is_kept_before_its_activation():
    assert kept(ops.matmul, ROWS, MATRIX, BIAS, activation="gelu") == ["bfloat16[..., m, n]"]
    assert split_of(ops.matmul, ROWS, MATRIX, BIAS, activation="relu").kept == ("c",)
    assert kept(ops.matmul, ROWS, MATRIX, BIAS) == []


@pytest.mark.parametrize("expression", ["clip(z, -1, 1)", "floor(z) * z * z", "softmax(z, over=n)"])
def test_a_product_is_not_rounded_where_that_would_be_magnified(expression):
    assert "bfloat16[m, n]" not in kept(after_product(expression), ROWS, MATRIX)


def test_an_extreme_is_found_again_among_values_that_may_round_otherwise():
    narrow = array("bfloat16", 8192, 64), array("bfloat16", 64, 8192)
    assert kept(after_product("max(z, over=n)", "float32[m]"), *narrow) == []
    assert split_of(ops.max, ROWS, axis=1).kept == ("highest",)


def test_no_more_is_kept_than_the_inputs_and_outputs_take():
    wide = array("bfloat16", 8192, 2048), array("bfloat16", 2048, 65536)
    assert kept(after_product("logsumexp(z, over=n)", "float32[m]"), *wide) == ["float32[m]"]
    heads = [array("bfloat16", 2, 16, 4096, 128)] * 3
    assert not any("j" in declared for declared in kept(ops.attention, *heads, causal=True))


def test_only_what_the_wanted_gradients_read_is_saved():
    call = ops.matmul.resolve(ROWS, MATRIX, BIAS)
    assert [split(call, [name]).reads for name in ("a", "b", "bias")] == [{"b"}, {"a"}, set()]


@pytest.mark.parametrize("text", FORMULAS)
def test_the_pair_gives_the_same_gradient(text):
    op = op_of(text)
    inputs = inputs_of(op)
    pair = split_of(op, **inputs, target=EAGER)
    forward, backward = op_for(pair.forward), op_for(pair.backward)
    outputs = dict(zip(pair.forward.outputs, forward.unpack(forward.reference(**inputs)), strict=True))
    np.testing.assert_array_equal(outputs["y"], op.reference(**inputs))
    seed = np.asarray(np.random.default_rng(0).standard_normal(outputs["y"].shape))
    stand_ins = {name: np.zeros_like(x) for name, x in inputs.items() if name not in pair.reads}
    found = backward.reference(
        **inputs | stand_ins, **{name: outputs[name] for name in pair.kept}, grad_y=seed
    )
    wanted = op.backward().reference(**inputs, grad_y=seed)
    for ours, exact in zip(backward.unpack(found), backward.unpack(wanted), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=1e-12)


def test_an_output_serves_in_place_of_larger_inputs():
    both = {"total": "T[n, k]", "y": "T[n, k]"}
    lines = {"total": "T(x + branch)", "y": "total * rsqrt(mean(total * total, over=k))"}
    op = kgen.define(
        "op", types={"T": "floats"}, inputs={"x": "T[n, k]", "branch": "T[n, k]"}, outputs=both, compute=lines
    )
    pair = split_of(op, ROWS, ROWS)
    assert ("total" in pair.kept, pair.reads) == (True, set())


def test_float16_keeps_only_the_product_itself():
    inputs = {"a": "float16[m, k]", "b": "float16[k, n]"}
    arrays = array("float16", 8192, 4096), array("float16", 4096, 4096)
    for value, dtype in (("sum(a * b, over=k) + 1", "float16"), ("sum(a * b, over=k) * 1e-6", "float32")):
        assert kept(formula(f"sin({value})", "float16[m, n]", **inputs), *arrays) == [f"{dtype}[m, n]"]
