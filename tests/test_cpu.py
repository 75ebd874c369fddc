"""The CPU target: each kind of nest, checked as `kgen check --device cpu` does."""

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.planning import plan_call
from kgen.target import CPU
from tests.helpers import LINEAR, array, assert_equal, formula, whole_numbers

OPS = [
    *(
        getattr(ops, name)
        for name in ("to_tensor", "min_max_loc", "softmax", "var", "mode", "top_k", "conv2d", "transpose")
    ),
    formula(
        "cumsum(x, over=k, reverse=True, exclusive=True)", "T[i, k]", x="T[i, k]", types={"T": "numbers"}
    ),
]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_it_passes_its_check(op):
    assert kgen.check(op, device="cpu", examples=96).elements > 0


def test_an_exclusive_scan_of_one_element_is_the_identity():
    assert_equal(OPS[-1](np.float32([[3], [4]])), [[0], [0]])


# On equal terms every rounding goes the same way. A chain of 4,096 tenths is off by 300 epsilons.
LONG = {
    "sum": ("sum(x, over=k)", lambda count, x: count * x),
    "product": ("sum(x * x.at(c=0), over=k)", lambda count, x: count * x * x),
    "own reducer": ("linear(1.0, x, over=k)", lambda count, x: count * x),
    "cumsum": ("cumsum(x, over=k)", lambda count, x: count * x),
    "exclusive": ("cumsum(x, over=k, exclusive=True, where=x > 0) + x", lambda count, x: count * x),
    "own scan": ("scan(linear, 1.0, x, over=k)", lambda count, x: count * x),
    "logsumexp": ("scan(logsumexp, x, over=k)", lambda count, x: np.log(count) + x),
}


@pytest.mark.parametrize("case", LONG)
@pytest.mark.parametrize(("dtype", "order", "columns"), [("float32", "F", 2), ("float64", "C", 16)])
def test_a_long_fold_keeps_its_accuracy(case, dtype, order, columns):
    expression, expected = LONG[case]
    x, scans = (
        np.full((2**22 // columns + 5, columns), 0.1, dtype, order),
        "cumsum" in expression or "scan" in expression,
    )
    result = f"{dtype}[k, c]" if scans else f"{dtype}[c]"
    found = formula(expression, result, x=f"{dtype}[k, c]", reducers={"linear": LINEAR})(x)
    counts = np.arange(1.0, len(x) + 1)[:, None] if scans else len(x)
    assert np.abs(found / expected(counts, float(x[0, 0])) - 1).max() < 16 * np.finfo(dtype).eps


def test_a_cumsum_of_ones_does_not_stall():
    assert ops.cumsum(np.broadcast_to(np.float32(1), 2**24 + 2**20))[-1] == 2**24 + 2**20


def test_a_long_scan_keeps_its_order():
    x = whole_numbers("float32", 3000, 20)
    decay = np.where(x < 0, np.float32(-1), 1)
    op = formula(
        "scan(linear, d, x, over=k)",
        "float32[k, c]",
        d="float32[k, c]",
        x="float32[k, c]",
        reducers={"linear": LINEAR},
    )
    assert_equal(op(decay, x), op.reference(decay, x))


@pytest.mark.parametrize(
    ("expression", "tiled"),
    [
        ("x", True),
        ("x * 2 + w", True),
        ("x.at(k=k + 1, outside=0) + i", True),
        ("cumsum(x, over=k)", False),
        ("x - max(x, over=i)", False),
    ],
)
def test_reads_and_stores_along_different_loops(expression, tiled):
    op = formula(
        expression,
        "int32[b, k, i]",
        x="int16[b, i, k]",
        **{"w": "int16[b, k, i]"} if "w" in expression else {},
    )
    arrays = [whole_numbers("int16", 2, 131, 70), whole_numbers("int16", 2, 70, 131)][: len(op.spec.inputs)]
    tiling = plan_call(op.resolve(*arrays), CPU).kernels[-1].tiling
    assert bool(tiling.turn) if tiled else tiling.lanes == CPU.lanes_crossing
    assert_equal(op(*arrays), op.reference(*arrays))


@pytest.mark.parametrize(
    "name, low, high, ulps",
    [("exp", -105, 89, 2), ("exp2", -151, 129, 2), ("tanh", -10, 10, 2), ("gelu", -1, 6, 4)],
)
def test_its_own_functions_are_within_their_ulps(name, low, high, ulps):
    x = np.concatenate(
        [np.linspace(low, high, 400_001), [np.inf, np.nan, 0, -np.inf if name != "gelu" else -200]]
    ).astype(np.float32)
    op = formula(f"{name}(x)", "float32[i]", x="float32[i]")
    result, exact = op(x), op.reference(x)
    np.testing.assert_array_equal(result[-4:], exact[-4:])
    assert np.abs(result[:-4].view(np.int32) - exact[:-4].view(np.int32)).max() <= ulps


def test_an_output_that_cannot_fit_is_refused():
    outer = formula("a * b", "float64[i, j]", a="float64[i]", b="float64[j]")
    with pytest.raises(
        kgen.CallError, match=r"`y` would be float64\[1000000, 1000000\], which is 8,000.0 GB"
    ):
        outer(np.zeros(10**6), np.zeros(10**6))


def test_lanes_follow_the_rows_that_are_gathered():
    op = formula(
        "mean(table.at(v=word, outside=0), over=k)",
        "float32[n, d]",
        table="float32[v, d]",
        word="int64[n, k]",
    )
    (kernel,) = plan_call(op.resolve(array("float32", 20000, 96), array("int64", 1200, 20)), CPU).kernels
    assert kernel.tiling.across and kernel.tiling.results.loops[-1] == "d#0"
