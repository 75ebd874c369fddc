"""Integer powers, `and` and `or`, huge indices and wide products, each with its right value."""

import numpy as np
import pytest

import kgen
from tests.helpers import assert_equal, formula

PARAMS = {"params": {"bits": 3}}
# The expression, the dtype and values of x, and the dtype and values of the result.
CASES = [
    ("x * 2 ** -bits", "float32", [3], "float32", [0.375]),
    ("x * (1 - 2 ** -bits)", "float32", [8], "float32", [7]),
    ("x / 2 ** 64", "float32", [3], "float32", [3 / 2**64]),
    ("x * (2**32 * 2**32 + 0)", "float32", [1], "float32", [2.0**64]),
    ("x * -(2**63)", "float64", [1], "float64", [-(2.0**63)]),
    ("x < 2**64 and x > 2**-bits", "float32", [0.1, 1], "bool", [False, True]),
    ("x * 2**-bits", "int16", [4], "float16", [0.5]),
    ("x / 2**64", "uint64", [2**63], "float64", [0.5]),
    ("2**x", "int8", [-2, 70], "float32", [0.25, 2.0**70]),
    ("x**2", "int64", [2**32], "float64", [2.0**64]),
    ("float32(x * 2**-1)", "int8", [3], "float32", [1.5]),
    ("round(x * 2**-bits)", "int16", [15], "int16", [2]),
    ("x * where(x > 1, 2**-bits, 1)", "float32", [1, 2], "float32", [1, 0.25]),
    ("cumsum(x * 2**-i, over=i)", "uint8", [1, 1, 1], "float32", [1, 1.5, 1.75]),
    ("x + mean(x * 2**-bits, over=i)", "uint8", [2, 6], "float32", [2.5, 6.5]),
    ("(x * 2**-bits).at(i=i + 1, outside=0)", "uint8", [2, 4], "float32", [0.5, 0]),
    ("x.at(i=i + 1, outside=2**-bits)", "float32", [2, 4], "float32", [4, 0.125]),
    # What cannot wrap stays exact until it is converted.
    ("x**2 - (x - 1) ** 2", "uint16", [65535], "float32", [131069]),
    ("x == 3**39", "int64", [3**39, 3**39 + 1], "bool", [True, False]),
    ("x % 3**39 + 2**bits", "int64", [3**39 + 1], "int64", [9]),
    ("x * 2**63", "int64", [1, 2], "int64", [-(2**63), 0]),
    ("x or 7", "float32", [0, 2, np.nan], "float32", [7, 2, np.nan]),
    ("x and 7", "int8", [0, 2], "int8", [0, 7]),
    ("x > 1 and x or -1", "int8", [1, 5], "int8", [-1, 5]),
    ("bits or 7", "int8", [0], "int8", [3]),
    ("1 if x and int8(i) else 2", "uint64", [5, 5, 0], "int8", [2, 1, 2]),
]


@pytest.mark.parametrize(("expression", "dtype", "values", "result", "expected"), CASES)
def test_the_right_value(call, expression, dtype, values, result, expected):
    op, x = formula(expression, f"{result}[i]", x=f"{dtype}[i]", **PARAMS), np.array(values, dtype)
    for found in call(op, x), op.reference(x):
        assert_equal(found, expected)


@pytest.mark.parametrize(
    "expression",
    ["x * 2 ** {}", "x < 2 ** {}", "x // 2 ** {}", "x & 2 ** {}", "x.at(i=2 ** {})", "uint64(x) ** {}"],
)
def test_an_integer_cannot_have_a_negative_exponent(expression):
    with pytest.raises(kgen.SpecError, match="negative exponent"):
        formula(expression.format(-3), "int32[i]", x="int32[i]")
    op = formula(expression.format("bits"), "int32[i]", x="int32[i]", **PARAMS)
    with pytest.raises(kgen.CallError, match="negative exponent, but got -3"):
        op(np.ones(9, np.int32), bits=-3)


def test_nor_can_a_length():
    op = formula("r", "int32[r]", x="int32[i]", sizes={"r": "2 ** bits"}, **PARAMS)
    with pytest.raises(kgen.CallError, match="negative exponent"):
        op(np.ones(9, np.int32), bits=-1)


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric", 9])
def test_a_huge_unsigned_index_is_past_the_end(call, mode):
    op = formula(f"x.at(k=j, outside={mode!r})", "int8[i]", x="int8[k]", j="uint64[i]")
    x, places = np.int8([1, 2, 3, 4, 5, 6, 7]), [1, 2**63, 2**63 + 1, 2**64 - 1]
    # 84 is a whole number of periods in every mode.
    padded = np.pad(x, (0, 200), mode) if mode != 9 else np.pad(x, (0, 200), constant_values=9)
    expected = [padded[min(place, 84 + place % 84)] for place in places]
    for found in call(op, x, np.uint64(places)), op(x, np.uint64(places)), op.reference(x, np.uint64(places)):
        assert_equal(found, expected)


@pytest.mark.parametrize(("dtype", "value"), [("int16", -30000), ("uint16", 65535)])
def test_products_of_16_bit_integers_do_not_wrap(call, dtype, value):
    a = np.full((2, 3), value, dtype)
    assert_equal(call(kgen.ops.matmul, a, a.T), np.full((2, 2), 3 * value**2))
    assert_equal(call(kgen.ops.conv2d, a[None], a.T[None, None]), np.full((1, 2, 2), 3 * value**2))
