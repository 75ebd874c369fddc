"""What plans promise, whatever the GPU: few kernels, one read, little scratch."""

import random

import numpy as np
import pytest

import kgen
from benchmarks.cases import draw_case
from kgen import ops
from tests.helpers import array, formula, plan


@pytest.mark.parametrize(
    ("name", "dtype", "bits", "axes"),
    [
        ("sum", "float32", (14, 14), [0, 1, None]),
        ("sum", "float32", (9, 9, 9), [0, 1, 2, None]),
        ("argmax", "float16", (14, 16), [1]),
        ("softmax", "float32", (14, 15), [1]),
        ("transpose", "float32", (14, 14), []),
        ("to_tensor", "uint8", (6, 11, 11, 2.2), []),
    ],
)
def test_a_thousand_shapes_need_few_kernels(name, dtype, bits, axes):
    draw, kernels = random.Random(0), set()
    for _ in range(1000):
        x = array(dtype, *(int(2 ** draw.uniform(0, most)) for most in bits))
        kernels.add(plan(getattr(ops, name), x, *draw.sample(axes, bool(axes))).kernels)
    assert len(kernels) <= 40


def test_scratch_is_small():
    for case in map(draw_case, range(200)):
        inputs = [array(dtype, *shape) for dtype, shape in case.inputs]
        scratch = plan(getattr(ops, case.op), *inputs, **case.keywords).scratch
        assert sum(scratch.values()) < inputs[0].nbytes / 100, case.title


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("min_max_loc", [("float32", 4096, 4096), ("bool", 4096, 4096)]),
        ("mean_std", [("uint8", 2160, 3840, 3)]),
        ("layer_norm", [("bfloat16", 8192, 4096)]),
        ("softmax", [("bfloat16", 2048, 131072)]),
        ("cross_entropy", [("float32", 16, 10**7), ("int64", 16)]),
    ],
)
def test_one_kernel_reads_the_input_once(name, inputs):
    (kernel,) = plan(getattr(ops, name), *(array(*form) for form in inputs)).kernels
    assert kernel.tiling.held or len(kernel.nest.stages) == 1


def test_nearest_stores_no_distances():
    assert plan(ops.nearest, array("float32", 2**20, 128), array("float32", 256, 128)).scratch == {}


def test_a_new_float_param_compiles_nothing():
    x = array("float32", 64, 64)
    assert ops.rms_norm.source(x, eps=0.0) == ops.rms_norm.source(x, eps=1.0) == ops.rms_norm.source(x)


def test_small_integers_use_32_bit_instructions():
    op = formula("abs(a - b) * 3 // 2", "uint8[i]", a="uint8[i]", b="uint8[i]")
    assert "int64" not in op.source(array("uint8", 99), array("uint8", 99)).partition("extern")[2]


@pytest.mark.parametrize(
    ("combine", "marker", "launches"),
    [("last_block", "arrives_last", 1), ("two_pass", "kernel2", 2), ("atomic", "SumCell", 1)],
)
def test_the_three_ways_to_combine(call, combine, marker, launches):
    op, x = kgen.ops.sum.with_schedule(combine=combine), np.full(2**19, 2.0**-149, np.float32)
    assert marker in op.source(x)
    assert len(plan(op, x).launches) == launches
    assert call(op, x) == 2.0**-130


def test_sibling_reductions_in_one_thread_share_a_loop(call):
    inner = "sum(x * w, over=d) / max(abs(x) + z, over=d)"
    op = formula(
        f"max({inner}, over=j)", "float32[i]", x="float32[i, d]", w="float32[j, d]", z="float32[j, d]"
    )
    x, w, z = (np.random.default_rng(n).integers(1, 5, (n, 7)).astype("f4") for n in (3, 5, 5))
    body = op.source(x, w, z).partition("extern")[2]
    assert body.count("for (int d = 0") == body.count("fmaf(") > 0
    np.testing.assert_array_equal(call(op, x, w, z), ((x @ w.T) / (x[:, None] + z).max(2)).max(1))


def test_a_stored_factor_suits_the_copy_engine_whatever_its_length():
    op = formula(
        "sum(bfloat16(silu(a)) * b, over=k)", "float32[m, n]", a="bfloat16[m, k]", b="bfloat16[k, n]"
    )
    _, product = plan(op, array("bfloat16", 4096, 1069), array("bfloat16", 1069, 4096)).kernels
    assert len(product.needs.mapped) == 2


_DIVERGENCE = "sum(softmax(a, over=k) * (log_softmax(a, over=k) - log_softmax(b, over=k)), over=k)"


@pytest.mark.parametrize(
    ("expression", "dtype", "launches"),
    [
        (_DIVERGENCE, "bfloat16", 2),
        (_DIVERGENCE, "float32", 1),
        ("sum((a - mean(a, over=k)) * (b - mean(b, over=k)), over=k)", "bfloat16", 1),
    ],
)
def test_a_long_row_is_read_again_where_arithmetic_is_the_limit(expression, dtype, launches):
    op = formula(expression, "float32[m]", a=f"{dtype}[m, k]", b=f"{dtype}[m, k]")
    assert len(plan(op, *[array(dtype, 1500, 32000)] * 2).launches) == launches


@pytest.mark.parametrize(("columns", "launches"), [(192, 1), (185, 2)])
def test_a_softmax_leaves_its_product_if_its_results_make_no_packs(columns, launches):
    op = formula(
        "softmax(sum(a * b, over=k), over=n)", "bfloat16[m, n]", a="bfloat16[m, k]", b="bfloat16[n, k]"
    )
    assert len(plan(op, array("bfloat16", 180_000, 64), array("bfloat16", columns, 64)).launches) == launches


def test_a_held_row_leaves_registers_for_what_its_folds_also_read():
    pytest.importorskip("cuda.bindings.nvrtc")
    op = formula("x * g / std(x * g, over=k)", "float32[m, k]", x="float32[m, k]", g="float32[k]")
    assert "no spills" in op.explain(array("float32", 16384, 1536), array("float32", 1536))


def test_a_few_rows_stream_8_bit_weights():
    op = formula("sum(x * w, over=k)", "float16[m, n]", x="float16[m, k]", w="int8[n, k]")
    assert "streamed product" in op.explain(array("float16", 6, 5120), array("int8", 27648, 5120))


def test_sliding_windows_are_not_said_to_miss_tensor_cores():
    explained = ops.conv2d.explain(array("float16", 64, 112, 112, 3), array("float16", 5, 5, 3, 32))
    assert "mma.sync slides" in explained and "misses tensor cores" not in explained
