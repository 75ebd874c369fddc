"""Gathers at coordinates that are floats, running sums in 32 bits, and how their kernels read."""

import re

import numpy as np
import pytest

from kgen.cli.arguments import typical_arguments
from kgen.emit.layout import laid_out
from kgen.emit.statements import statements_of
from kgen.runtime.arrays import phantom
from tests.helpers import formula
from tests.test_imaging import RECIPES

FAR = [2.0**31, 2.0**31 - 128, 1e30, np.inf]
COORDINATES = np.float32([*np.arange(-9, 14), *FAR, *np.negative(FAR), np.nan])


def described(**arrays):
    return {name: phantom(np.dtype(dtype), shape) for name, (dtype, shape) in arrays.items()}


def kernel_of(op, **arrays):
    source = op.source(**described(**arrays))
    return source[source.index('extern "C"') :]


@pytest.mark.parametrize(
    "index", ["int32(at) + r", "r + int32(at) - 2", "int32(at) - 3 - r", "r - int32(at)"]
)
@pytest.mark.parametrize("outside", ["0", "9", "'edge'", "'wrap'"])
def test_a_coordinate_may_be_anywhere(call, index, outside):
    op = formula(
        f"x.at(w={index}, outside={outside})", "uint8[n, r]", x="uint8[w]", at="float32[n]", sizes={"r": 4}
    )
    x = np.uint8([1, 2, 3, 4, 5])
    np.testing.assert_array_equal(call(op, x, COORDINATES), op.reference(x, COORDINATES))


def test_a_fill_of_negative_zero_keeps_its_sign(call):
    op = formula("x.at(i=i + 1, outside=-0.0)", "float32[i]", x="float32[i]")
    assert np.signbit(call(op, np.float32([1, 2]))).tolist() == [False, True]


@pytest.mark.parametrize("how", ["x", "round(x)"])
def test_a_float_saturates_to_a_byte(call, how):
    x = np.float32([*np.arange(-3, 260, 0.25), *COORDINATES])
    op = formula(how, "uint8[i]", x="float32[i]")
    np.testing.assert_array_equal(call(op, x), op.reference(x))


@pytest.mark.parametrize(("more", "state"), [("", "int total"), (" // 3", "int64 total")])
@pytest.mark.parametrize("axis", ["h", "w"])
def test_a_running_sum_is_as_wide_as_its_uses(call, axis, more, state):
    op = formula(f"cumsum(x, over={axis}){more}", "int32[h, w]", x="int32[h, w]")
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (300, 40), np.int32)
    np.testing.assert_array_equal(call(op, x), op.reference(x))
    assert state in op.source(x)


def test_a_thread_alone_takes_columns_if_it_can_ask_for_enough(call):
    op = formula("cumsum(x, over=h)", "int32[h, w]", x="int32[h, w]")
    x = np.random.default_rng(0).integers(-99, 99, (37, 60_000), np.int32)
    np.testing.assert_array_equal(call(op, x), x.cumsum(0))
    assert "first += 16" in op.source(x)


def test_packs_are_short_where_lanes_would_sample_far_apart():
    image = "uint8", (16, 1080, 1920, 3)
    assert "x 1 points" in RECIPES["Warp"].explain(**described(image=image, m=("float32", (16, 2, 3))))
    assert "x 4 points" in RECIPES["Resize"].explain(**described(image=image))


@pytest.mark.parametrize(
    ("dtype", "channels", "points"), [("uint8", 3, 8), ("uint8", 5, 4), ("float16", 3, 4)]
)
def test_a_run_of_pixels_is_stored_within_a_sector(dtype, channels, points):
    op = formula("x", f"{dtype}[n, k, c]", x=f"{dtype}[n, c, k]")
    assert f"x {points} points" in op.explain(**described(x=(dtype, (16, channels, 2**20))))


def test_lanes_do_not_follow_the_batch_of_a_gather():
    value = "max(x.at(h=4 * p + r - 2, w=4 * q + s - 2, outside='symmetric'), over=(r, s))"
    op = formula(value, "uint8[n, p, q]", x="uint8[n, h, w]", sizes={"p": 270, "q": 480, "r": 5, "s": 5})
    assert "along `q`" in op.explain(**described(x=("uint8", (16, 1080, 1920))))


def test_planes_share_their_indices():
    op = formula("x.at(w=int32(at), outside=0)", "float32[c, q]", x="float32[c, w]", at="float32[q]")
    assert "c < 3" in kernel_of(op, x=("float32", (3, 5000)), at=("float32", (2**20,)))


@pytest.mark.parametrize("name", ["Warp", "Resize", "Harris", "Bilateral"])
def test_names_come_from_the_spec(name):
    op = RECIPES[name]
    source = op.source(**typical_arguments(op, {}))
    kernel = source[source.index('extern "C"') :]
    assert re.findall(r"\b(?:t\d*|holds\d*|scalar\d*|index_\w+|partial\w*|r_|int64)\b", kernel) == []


@pytest.mark.parametrize("fill", ["0", "7"])
def test_a_read_is_guarded_once(fill):
    op = formula(
        f"x.at(h=a, w=b, outside={fill})", "float32[n]", x="float32[h, w]", a="int32[n]", b="int32[n]"
    )
    kernel = kernel_of(op, x=("float32", (9, 9)), a=("int32", (5,)), b=("int32", (5,)))
    assert (kernel.count("?"), kernel.count("is_inside")) == (1, 2)


def test_lines_break_where_a_person_would():
    offset = " + ".join(f"{axis} * x_{axis}_stride" for axis in "npqrs")
    long = f"x_pack[r][s] = load<8, 16>(&x[{offset}]);"
    assert laid_out(statements_of(long)).startswith("x_pack[r][s] = load<8, 16>(&x[n")
    guarded = f"if (is_inside(from_h, 40) && is_inside(from_w, 68)) tile[h][w] = x[{offset}];"
    assert laid_out(statements_of(guarded)).splitlines()[0].endswith("68))")
