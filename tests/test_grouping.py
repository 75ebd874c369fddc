"""Scatters by sorting, and the radix sort under them."""

import numpy as np
import pytest
import scipy.stats

import kgen
from kgen import ops
from kgen.call import resolve
from kgen.ir.printer import show
from kgen.passes.sequence import optimised
from kgen.planning import Request
from kgen.schedule.long_sorts import LongSort
from kgen.schedule.starts import Starts
from kgen.target import Target
from tests.helpers import SPAN, array, assert_equal, formula, plan
from tests.named_calls import call as named_call
from tests.pages import blocks
from tests.replayed import replays

SORTS = {"grouping_loss": 1e9}
INDICES = {
    "uniform": lambda random, n, bins: random.integers(-3, bins + 3, n),
    "last bin": lambda _, n, bins: np.full(n, bins - 1),
    "sorted": lambda random, n, bins: np.sort(random.integers(0, bins, n)),
    "zipf": lambda random, n, _: random.zipf(1.3, n) - 1,
    "none": lambda _, n, __: np.full(n, -1),
}


def scatter(expression, result="float32[v]", bins=9, x="float32[n]", index="int8[n]", **more):
    return formula(expression, result, x=x, index=index, sizes={"v": bins, **more.pop("sizes", {})}, **more)


def passes_of(op, *arrays):
    tilings = (launch.kernel.tiling for launch in plan(op, *arrays).launches)
    return sum(isinstance(tiling, LongSort) and tiling.phase == "move" for tiling in tilings)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize("length", [9001, 40_003])
def test_a_long_argsort_is_stable(call, dtype, length):
    x = np.random.default_rng(0).normal(0, 50, (2, length)).astype(np.int64).astype(dtype)
    op = formula("argsort(x, over=k)", "int32[i, k]", x=f"{dtype}[i, k]")
    assert_equal(call(op, x), np.argsort(x, stable=True))


@pytest.mark.parametrize(
    ("key", "dtype", "passes"),
    [
        ("x", "uint8", 1),
        ("x", "bfloat16", 2),
        ("x", "float32", 4),
        ("x & 511", "int64", 1),
        ("x % 2 ** 18", "int64", 2),
        ("x, where=x >= 0 and x < 2 ** 27", "int64", 3),
    ],
)
def test_a_sort_takes_only_the_passes_that_its_keys_need(key, dtype, passes):
    op = formula(f"argsort({key}, over=k)", "int32[i, k]", x=f"{dtype}[i, k]")
    assert passes_of(op, array(dtype, 64, 2**17)) == passes


def test_a_short_long_row_takes_a_launch_for_each_pass():
    assert len(plan(ops.sort, array("float16", 16_000)).launches) == 2


def test_wide_keys_are_merged_until_that_takes_more_passes():
    assert [passes_of(ops.sort, array("float64", length)) for length in (10**5, 10**7)] == [0, 8]


def test_entries_too_many_to_index_are_not_sorted():
    op = scatter("prod(x, over=n, into=v, at=index)", bins=1000)
    passes = [passes_of(op, array("float32", entries), array("int8", entries)) for entries in (2**30, 2**31)]
    assert passes == [1, 0]


def test_the_rewrite():
    op = scatter("argmax(x, over=n, into=v, at=index)", "int64[v]", 10**5, index="uint16[n]")
    request = Request.of(
        resolve(op.spec, (array("float32", 10**6), array("uint16", 10**6)), {}), Target(**SORTS)
    )
    assert show(optimised(request.program, request.costs)).split("\n") == [
        "order = argsort(index, over=n, into=sorted:n)",
        "sorted_bins = sort(index, over=n, into=sorted:n)",
        "starts = starts(sorted_bins, over=sorted:n, into=edges:v)",
        "y: int64[v] = order.at(sorted:n=argmax(x.at(n=order, outside='edge'), over=sorted:n, "
        "where=starts.at(edges:v=v) <= sorted:n and starts.at(edges:v=v + 1) > sorted:n, "
        "empty=-1), outside=-1)",
    ]


CASES = [
    (scatter("sum(x, over=n, into=v, at=index)"), {}),
    (scatter("mean(x, over=n, into=v, at=index, where=x > 0)"), {}),
    (scatter("min(x, over=n, into=v, at=index, empty=7)"), {}),
    (scatter("argmax(round(x), over=n, into=v, at=index)", "int64[v]"), {}),
    (scatter("var(x, over=n, into=v, at=index, ddof=1) + logsumexp(x, over=n, into=v, at=index)"), {}),
    (scatter("span(x, over=n, into=v, at=index)", reducers={"span": SPAN}), {}),
    (scatter("median(x, over=n, into=v, at=index, empty=-1)"), {}),
    (scatter("mode(round(x), over=n, into=v, at=index, empty=-1)"), {}),
    (scatter("argmode(round(x), over=n, into=v, at=index, where=x != 1)", "int64[v]"), {}),
    (scatter("argtop(x, over=n, into=j, where=index == v)", "int64[v, j]", sizes={"j": 3}), {}),
    (
        scatter("max(x, over=n, into=v, at=index, where=x < 1, empty=0)", "float32[b, v, d]",
                x="float32[b, n, d]", index="int64[b, n]"),
        {"x": "float32[2, 300, 5]", "index": "int64[2, 300]"},
    ),
    (
        scatter("argmin(x, over=(h, w), into=(v, u), at=(index, w // 4), empty=-2)", "int64[v, u]",
                x="int8[h, w]", index="int8[h]", sizes={"u": 3}),
        {"x": "int8[40, 15]", "index": "int8[40]"},
    ),
    (
        scatter("median(x, over=n, into=v, at=index, empty=0)", "float64[v, d]", x="int16[n, d]"),
        {"x": "int16[90, 3]", "index": "int8[90]"},
    ),
    (scatter("sum(x, over=n, into=v, at=index)", bins=1), {"x": "float32[1]", "index": "int8[1]"}),
]  # fmt: skip


@pytest.mark.parametrize("cpu", [False, True], ids=["emulator", "cpu"])
@pytest.mark.parametrize(("op", "arrays"), CASES, ids=range(len(CASES)))
def test_every_reduction_by_sorting(op, arrays, cpu):
    named = named_call(op, **(arrays or {"x": "float32[600]", "index": "int8[600]"}), target=SORTS, cpu=cpu)
    assert named.problem() is None


@pytest.mark.parametrize("indices", INDICES)
def test_rows_of_values_agree_with_numpy(call, indices):
    random, bins = np.random.default_rng(0), 9000
    x, index = random.integers(-9, 9, (9001, 3)).astype(np.float64), INDICES[indices](random, 9001, bins)
    op = scatter(
        "prod(sign(x + 0.5), over=n, into=v, at=index)", "float64[v, d]", bins, "float64[n, d]", "int64[n]"
    )
    expected, inside = np.ones((bins, 3)), (index >= 0) & (index < bins)
    np.multiply.at(expected, index[inside], np.sign(x[inside] + 0.5))
    assert passes_of(op, x, index) == 2
    assert_equal(call(op, x, index), expected)


def test_the_median_and_mode_of_each_bin_agree_with_scipy(call):
    random, bins = np.random.default_rng(0), 300
    x, index = random.integers(0, 9, 5000).astype(np.int8), random.integers(0, bins, 5000).astype(np.int16)
    for how, statistic in (("median", np.median), ("mode", lambda row: scipy.stats.mode(row).mode)):
        op = scatter(f"{how}(x, over=n, into=v, at=index, empty=0)", bins=bins, x="int8[n]", index="int16[n]")
        assert_equal(call(op, x, index), [statistic(x[index == v]) for v in range(bins)])


@pytest.mark.parametrize("how", ["median", "mode"])
def test_an_ordering_of_each_bin_needs_memory_only_for_the_entries_and_bins(how):
    op = scatter(f"{how}(x, over=n, into=v, at=index, empty=0)", bins=10**6, index="int32[n]")
    assert sum(plan(op, array("float32", 10**6), array("int32", 10**6)).scratch.values()) < 64 * 10**6


def test_the_cookbooks_embedding_gradient_agrees_with_torch(call):
    torch = pytest.importorskip("torch")
    (op,) = (kgen.loads(text) for _, text in blocks("toml", ["cookbook"]) if "grad_table" in text)
    random, rows = np.random.default_rng(0), 20_000
    grad, ids = random.normal(size=(4, 1000, 6)), random.zipf(1.2, (4, 1000)) % rows
    expected = torch.ops.aten.embedding_dense_backward(torch.tensor(grad), torch.tensor(ids), rows, 2, False)
    assert any(isinstance(k.tiling, Starts) for k in plan(op, grad, ids, rows=rows, padding=2).kernels)
    np.testing.assert_allclose(call(op, grad, ids, rows=rows, padding=2).tolist(), expected, atol=1e-11)


@pytest.mark.gpu
@pytest.mark.parametrize("indices", INDICES)
def test_large_scatters_of_rows_are_right_and_repeat_their_bits(indices):
    import cupy

    random, bins, entries = np.random.default_rng(0), 70_001, 1_000_003
    x, index = random.normal(size=(entries, 5)), INDICES[indices](random, entries, bins)
    op = scatter("sum(x, over=n, into=v, at=index)", "float64[v, d]", bins, "float64[n, d]", "int64[n]")
    inside, given = (index >= 0) & (index < bins), (cupy.asarray(x), cupy.asarray(index))
    expected = np.stack([np.bincount(index[inside], column, bins) for column in x[inside].T], 1)
    first = op(*given)
    np.testing.assert_allclose(first.get(), expected, atol=1e-8)
    assert all((op(*given) == first).all() for _ in range(20))


@pytest.mark.parametrize("how", ["argmax", "median"])
def test_new_lengths_replay_a_sorted_scatter(how):
    op = formula(
        f"{how}(x, over=n, into=v, at=index, empty=0) + w",
        "float32[v]",
        x="float32[n]",
        index="int32[n]",
        w="float32[v]",
    )

    def arrays(entries, bins):
        return array("float32", entries), array("int32", entries), array("float32", bins)

    assert replays(op, arrays(1_000_001, 70_001), [arrays(1_003_001, 70_101)], Target(**SORTS)) == [True]
