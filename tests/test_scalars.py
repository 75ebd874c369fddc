"""The inexact scalars at their ends: tails, tiny values, infinities and zeros."""

import math

import numpy as np
import pytest
from numpy import inf, nan

import kgen
from kgen.verify.check import judge_of
from tests.helpers import formula

SELU, SELU_BELOW = 1.0507009873554805, 1.7580993408473768
# Each argument is exact in float32, and each result comes from a limit or from 50-digit arithmetic.
KNOWN = {
    "cbrt": {-27: -3, 2.0**-147: 2.0**-49, -inf: -inf, -0.0: -0.0},
    "sinh": {2.0**-140: 2.0**-140, -89.25: -math.exp(89.25) / 2, inf: inf, -0.0: -0.0},
    "cosh": {89.25: math.exp(89.25) / 2, -inf: inf, -0.0: 1},
    "arcsinh": {
        0.75: math.log(2),
        -(2.0**127): -128 * math.log(2),
        2.0**-140: 2.0**-140,
        inf: inf,
        -0.0: -0.0,
    },
    "arccosh": {1: 0, 1.25: math.log(2), 2.0**127: 128 * math.log(2), inf: inf, 0.5: nan, -2: nan, -inf: nan},
    "arctanh": {
        0.5: math.log(3) / 2,
        -1: -inf,
        2.0**-140: 2.0**-140,
        2: nan,
        2.0**126 * 1.5: nan,
        inf: nan,
        -0.0: -0.0,
    },
    "erfc": {9: 4.13703174651381e-37, -inf: 2, inf: 0, 0: 1},
    "mish": {
        1: 0.8650983882673103,
        -80: -80 * math.exp(-80),
        2.0**127: 2.0**127,
        inf: inf,
        -inf: -0.0,
        -0.0: -0.0,
    },
    "gelu_tanh": {
        1: 0.8411919906082767,
        -9.5: -6.678928766783882e-33,
        2.0**127: 2.0**127,
        inf: inf,
        -inf: -0.0,
        -0.0: -0.0,
    },
    "selu": {2: 2 * SELU, -(2.0**-60): -SELU_BELOW * 2.0**-60, -inf: -SELU_BELOW, inf: inf, -0.0: -0.0},
    "hardsigmoid": {-3 + 2.0**-22: 2.0**-22 / 6, -inf: 0, inf: 1, 0: 0.5},
    "hardswish": {-1: -1 / 3, 2.0**127: 2.0**127, inf: inf, -inf: -0.0, -0.0: -0.0},
}


def of_each(dtype):
    outputs = {f"of_{name}": f"{dtype}[i]" for name in KNOWN}
    compute = {f"of_{name}": f"{name}(x)" for name in KNOWN}
    return kgen.define("each", inputs={"x": f"{dtype}[i]"}, outputs=outputs, compute=compute)


def assert_near(actual, expected, dtype):
    expected = np.array(expected, dtype)
    np.testing.assert_allclose(actual, expected, rtol=7 * np.finfo(dtype).eps)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_known_values(run, dtype):
    op = of_each(dtype)
    for i, known in enumerate(KNOWN.values()):
        x, expected = np.array([*known, nan], dtype), [*known.values(), nan]
        assert_near(run(op, x)[i], expected, dtype)
        assert_near(op.reference(x)[i], expected, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logaddexp(run, dtype):
    cases = [
        (inf, inf, inf),
        (-inf, -inf, -inf),
        (inf, -inf, inf),
        (-inf, 3, 3),
        (nan, inf, nan),
        (0, 0, math.log(2)),
        (2.0**127, -(2.0**127), 2.0**127),
        (0, -80, math.exp(-80)),
        (3 * 2.0**-22, -14, 1.5467835159334618e-06),
    ]
    a, b, expected = np.array(cases).T
    op = formula("logaddexp(a, b)", f"{dtype}[i]", a=f"{dtype}[i]", b=f"{dtype}[i]")
    for args in ((a, b), (b, a)):
        assert_near(run(op, *(x.astype(dtype) for x in args)), expected, dtype)
    # Here the two probabilities add up to 1, so the result cancels.
    p = np.linspace(0.001, 0.999, 999)
    a, b = np.log([p, 1 - p]).astype(dtype)
    assert judge_of(op, a, b).fault_in([run(op, a, b)]) is None


def test_the_whole_range_of_float32_is_within_its_ulps(run, request):
    step = 8191 if request.node.get_closest_marker("gpu") else 131071
    op, x = of_each("float32"), np.arange(0, 2**32, step).astype(np.uint32).view(np.float32)
    assert judge_of(op, x).fault_in(run(op, x)) is None


@pytest.mark.parametrize("expression", [*(f"{name}(x)" for name in KNOWN), "logaddexp(x, 0)"])
def test_the_checker_allows_only_a_few_ulps(expression):
    op = formula(expression, "float32[i]", x="float32[i]")
    for x in np.float32([[-9.5], [-0.75], [1e-20], [1.5], [8]]):
        right = op.reference(x)
        if np.isfinite(right) and right:
            assert judge_of(op, x).fault_in([right + 9 * np.spacing(right)])


@pytest.mark.parametrize(
    ("name", "lowest"), [("mish", -1.19), ("gelu_tanh", -0.75), ("hardswish", -1.5), ("cosh", 0)]
)
def test_the_checker_knows_where_each_turns(name, lowest):
    """The sum cancels, so the argument may be anywhere within about 1 of the lowest point."""
    op = formula(f"{name}(sum(x, over=k))", "float32[]", x="float32[k]")
    judge = judge_of(op, np.float32([2**21, lowest, -(2**21)]))
    assert judge.fault_in([op.reference(np.float32([lowest]))]) is None
