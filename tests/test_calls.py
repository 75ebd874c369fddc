"""Arguments: what is accepted, and what is refused before anything runs."""

import inspect

import numpy as np
import pytest

import kgen
from kgen import ops
from tests.helpers import assert_equal, formula

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
WINDOW = formula("x.at(i=i + shift)", "float32[i]", x="float32[i]", params={"shift": 0})
NARROW = formula("argmax(x, over=i)", "int8[]", x="float32[i]")
CHOSEN = formula("where(x > 0, where(x > 1, i, -1), -2)", "int8[i]", x="float32[i]")

REFUSED = [
    (lambda: ops.softmax(X.astype(np.int8)), "`x` takes float32, float64, float16, bfloat16, but got int8"),
    (lambda: ops.sum(X.astype(np.complex64)), "but got complex64"),
    (lambda: WINDOW(np.zeros(3)), "`x` takes float32, but got float64"),
    (lambda: ops.nearest(X, np.zeros((2, 4))), "`centres` takes float32, as `points` is, but got float64"),
    (lambda: ops.to_tensor(X[0]), "`image` is declared T[..., h, w, c], so it takes at least 3 dimensions"),
    (lambda: ops.rms_norm(X, X[0, 0, :3]), "`weight` needs length 4 along `k`, as `x` has, but got 3"),
    (lambda: ops.cross_entropy(X, np.zeros(2, int)), "`label` needs batch dimensions that broadcast"),
    (lambda: ops.sum(X, axis=3), "`axis` is 3, but `x` has 3 dimensions"),
    (lambda: ops.sum(X, axis=(0, -3)), "names a dimension twice"),
    (lambda: ops.sum(X, axes=0), "Did you mean `axis`?"),
    (lambda: ops.sum(), "missing a required argument: 'x'"),
    (lambda: ops.sum("text"), "but got str"),
    (lambda: ops.sum(np.ma.masked_less(X, 3)), "masked array"),
    (lambda: ops.max(X[:0]), "`max` needs an element"),
    (lambda: ops.channel_sum(X, measure="cube"), "takes one of"),
    (lambda: ops.channel_sum(X, mask=7), "`mask` takes bool, but got 7"),
    (lambda: ops.max_pool2d(X, window=1.5), "`window` takes an integer"),
    (lambda: ops.max_pool2d(X, stride=0), "divides by zero"),
    (lambda: ops.max_pool2d(X, window=9), "gives -"),
    (lambda: ops.top_k(X, count=-1), "gives -1, with size(k) = 4, count = -1."),
    (lambda: ops.quantized_reduce(np.uint8([1]), scale=0), "requires `scale > 0`"),
    (lambda: WINDOW(X[0, 0], shift=1), "reads `i` from 1 to 4, but its length is 4"),
    (lambda: NARROW(np.zeros(129, np.float32)), "cannot hold the index 128"),
    (lambda: CHOSEN(np.zeros(200, np.float32)), "cannot hold the index 199"),
    (lambda: ops.softmax(X, out=X[0].copy()), "takes float32 of shape (2, 3, 4), but got float32 of shape"),
    (lambda: ops.softmax(X, out=np.broadcast_to(X, X.shape)), "read-only"),
    (lambda: ops.min_max(X, out=(np.zeros(2, np.float32),) * 2), "overlaps itself or another output"),
]


@pytest.mark.parametrize(("attempt", "message"), REFUSED, ids=[message[:40] for _, message in REFUSED])
def test_refused_before_anything_runs(attempt, message, monkeypatch):
    monkeypatch.setattr("kgen.op.compile_call", None)
    with pytest.raises(kgen.CallError) as error:
        attempt()
    assert message in str(error.value)
    assert isinstance(error.value, ValueError)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_axis_and_keepdims_are_numpys(call, axis, keepdims):
    np.testing.assert_array_equal(
        call(ops.sum, X, axis, keepdims), X.sum(axis, keepdims=keepdims), strict=True
    )


def test_an_output_that_keeps_the_axis_has_it_in_place(call):
    e = np.exp(X / 8)
    np.testing.assert_allclose(call(ops.softmax, X / 8, axis=(0, 2)), e / e.sum((0, 2), keepdims=True), 1e-6)


def test_the_order_of_arguments():
    assert list(inspect.signature(ops.quantized_reduce).parameters) == [
        "x", "op", "scale", "zero_point", "axis", "keepdims", "out",
    ]  # fmt: skip
    assert ops.normalize_image(X, [0] * 4, 1, np.float16).dtype == np.float16
    assert ops.min_max(X)._fields == ("min", "max")


def test_out_that_overlaps_an_input():
    x = np.arange(10_000, dtype=np.float32).reshape(100, 100)
    expected = x.T.copy()
    assert ops.transpose(x, out=x) is x
    assert_equal(x, expected)


def test_arrays_that_a_kernel_cannot_address():
    records = np.zeros(5, [("tag", "u1"), ("value", "f4")])
    records["value"] = range(5)
    assert ops.sum(records["value"]) == ops.sum(np.arange(5, dtype=">i4")) == 10
    WINDOW(np.ones(5, np.float32), out=records["value"])
    assert records.tolist() == [(0, 1)] * 5


def test_a_misaligned_view_and_a_zero_stride(call):
    assert call(ops.sum, np.arange(1001, dtype=np.float32)[3:]) == 500_497
    assert_equal(call(ops.sum, np.broadcast_to(np.float32([1, 2]), (999, 2)), axis=0), [999, 1998])


def test_a_row_that_starts_with_minus_infinity(call):
    x = np.full(100_000, -np.inf, np.float32)
    x[-4:] = 2
    assert_equal(call(ops.softmax, x)[-5:], [0, 0.25, 0.25, 0.25, 0.25])


def test_a_zero_factor_makes_a_product_zero(call):
    x = np.uint8([255] * 500 + [3])
    assert call(ops.quantized_reduce, x, "prod", 1.0, 3) == 3


def test_schedules_apply_by_their_when():
    op = formula(
        "x + 1", "int8[i]", x="int8[i]", schedule=[{"when": "size(i) > 9", "threads": 64}, {"threads": 96}]
    )
    assert "__launch_bounds__(64)" in op.source(np.zeros(10, np.int8))
    assert "__launch_bounds__(96)" in op.source(np.zeros(9, np.int8))
    assert "__launch_bounds__(32)" in op.with_schedule(threads=32).source(np.zeros(10, np.int8))
