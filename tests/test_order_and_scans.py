"""Orderings and scans as parts of the language, by every method."""

import itertools

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
from numpy import inf, nan
from skimage import data

import kgen
from kgen import ops
from tests.helpers import LINEAR, assert_equal, formula
from tests.test_planning import array, plan

VALUES = {
    "few": lambda random, n: random.integers(-50, 50, n),
    "equal": lambda _, n: np.full(n, 2**31 - 1),
    "distinct": lambda random, n: random.permutation(n),
    "falling": lambda _, n: np.arange(n, 0, -1),
    "colliding": lambda random, n: random.integers(0, 99, n) << 16,
}


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("length", [1, 7, 200, 5000, 40_001])
def test_every_method_agrees_with_scipy_and_numpy(call, values, length):
    x = VALUES[values](np.random.default_rng(0), length).astype(np.int32)
    mode = call(ops.mode, x)
    assert mode.values == scipy.stats.mode(x).mode
    assert mode.indices == np.argmax(x == mode.values)
    assert_equal(call(ops.sort, x), np.sort(x))
    assert call(ops.median, x) == np.median(x)
    assert_equal(call(ops.top_k, x, min(length, 8)).indices, np.argsort(-x, stable=True)[:8])


@pytest.mark.parametrize("length", range(2, 10))
def test_each_network_sorts_every_row_of_bits(call, length):
    """By the zero-one principle, it then sorts every row."""
    rows = np.resize(np.int8(list(itertools.product([0, 1], repeat=length))), (2**18 // length + 1, length))
    assert_equal(call(ops.sort, rows), np.sort(rows))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
def test_top_of_a_long_row_of_negatives(call, dtype):
    x = np.full(1000, -9, dtype)
    x[777] = -2
    assert_equal(call(ops.top_k, x, 2).indices, [777, 0])
    assert_equal(call(ops.top_k, x, 2).values, [-2, -9])


def test_more_rows_than_a_grid_dimension(call):
    values, indices = call(ops.mode, np.tile(np.int32([5, 1, 1]), (66_000, 1)))
    assert (values == 1).all() and (indices == 1).all()


def test_nans_and_zeros(call):
    x = np.float32([0.0, nan, -0.0, inf, -nan, 0.0])
    assert call(ops.mode, x) == (0, 0)
    assert call(ops.mode, x[1:5]).indices == 0
    assert_equal(call(ops.sort, x), [0, 0, 0, inf, nan, nan])
    top = call(ops.top_k, x, 6)
    assert_equal(top.indices, [1, 4, 3, 0, 2, 5])
    assert np.signbit(top.values[3:]).tolist() == [False, True, False]
    assert np.isnan(call(ops.median, x))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("sort(x, over=k, where=x > 1, empty=0)", [2, 3, 3, 0]),
        ("argsort(x, over=k, descending=True, where=x > 1)", [0, 2, 3, -1]),
        ("x - mode(round(x / 2), over=k)", [1, -1, 1, 0]),
        ("median(x, over=k, where=x > 9, empty=7) + argmode(x, over=k, where=x < 3)", [8] * 4),
        ("cumsum(x, over=k, reverse=True, exclusive=True)", [6, 5, 2, 0]),
        ("cumprod(x, over=k, where=x > 1) - cumsum(cumsum(x, over=k), over=k)", [0, -4, -5, -5]),
        ("scan(min, x, over=k, exclusive=True)", [127, 3, 1, 1]),
    ],
)
def test_keywords(call, expression, expected):
    op, x = formula(expression, "float32[k]", x="int8[k]"), np.int8([3, 1, 3, 2])
    assert_equal(call(op, x), expected)
    assert_equal(op.reference(x), expected)


def test_top_stands_where_the_axis_was(call):
    x = np.arange(24, dtype=np.int8).reshape(2, 4, 3)
    assert_equal(call(ops.top_k, x, 2, axis=1).values, x[:, :1:-1])
    with pytest.raises(kgen.CallError, match="`top` needs 5 elements, but `k` has length 4"):
        ops.top_k(x, 5, axis=1)


def test_a_median_filter_is_one_kernel(call):
    window = "x.at(h=h + r - 1, w=w + s - 1, outside='symmetric')"
    op = formula(f"median({window}, over=(r, s))", "uint8[h, w]", x="uint8[h, w]", sizes={"r": 3, "s": 3})
    image = data.astronaut()[:200, :, 0]
    assert len(plan(op, image).launches) == 1
    assert_equal(call(op, image), scipy.ndimage.median_filter(image, 3))


@pytest.mark.parametrize("length", [10, 300, 3000, 300_000])
def test_a_scan_that_does_not_commute(call, length):
    op = formula(
        "scan(linear, d, x, over=t)", "int64[t]", d="int8[t]", x="int8[t]", reducers={"linear": LINEAR}
    )
    d, x = np.random.default_rng(0).choice(np.int8([-1, 1]), (2, length))
    expected = itertools.accumulate(
        zip(d.tolist(), x.tolist(), strict=True), lambda h, step: h * step[0] + step[1], initial=0
    )
    assert_equal(call(op, d, x), list(expected)[1:])


@pytest.mark.parametrize("dtype", ["int8", "float16", "int32", "float64"])
@pytest.mark.parametrize("name", ["mode", "median", "sort"])
def test_a_long_row_needs_little_scratch(name, dtype):
    x = array(dtype, 10**6)
    assert sum(plan(getattr(ops, name), x).scratch.values()) <= 3 * x.nbytes
