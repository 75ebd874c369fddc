"""The CPU target: each kind of nest, checked as `kgen check --device cpu` does."""

import numpy as np
import pytest

import kgen
from kgen import ops
from tests.helpers import assert_equal, formula

OPS = [
    *(
        getattr(ops, name)
        for name in ("to_tensor", "min_max_loc", "softmax", "var", "mode", "top_k", "conv2d")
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


def test_a_long_float_sum_keeps_its_accuracy():
    x = np.full((2**24 + 5, 2), 0.1, np.float32)
    for total in (ops.sum(x) / 2, *ops.sum(x, axis=0), *ops.sum(x.T.copy(), axis=1)):
        assert total == pytest.approx(len(x) * 0.1, rel=1e-5)


def test_its_own_exp_is_within_two_ulps():
    x = np.concatenate([np.linspace(-105, 89, 2_000_001), [-np.inf, np.inf, np.nan, 0]]).astype(np.float32)
    with np.errstate(over="ignore"):
        exact = np.exp(x.astype(float)).astype(np.float32)
    result = formula("exp(x)", "float32[i]", x="float32[i]")(x)
    np.testing.assert_array_equal(result[-4:], exact[-4:])
    assert np.abs(result[:-4].view(np.int32) - exact[:-4].view(np.int32)).max() <= 2


def test_an_output_that_cannot_fit_is_refused():
    outer = formula("a * b", "float64[i, j]", a="float64[i]", b="float64[j]")
    with pytest.raises(
        kgen.CallError, match=r"`y` would be float64\[1000000, 1000000\], which is 8,000.0 GB"
    ):
        outer(np.zeros(10**6), np.zeros(10**6))
