"""Masks solved for an index, and the pass that writes them as bounds."""

from itertools import product

import numpy as np
import pytest

from kgen.call import resolve
from kgen.dtypes import INT64
from kgen.ir.bounds import all_of, solve
from kgen.ir.nodes import Index, Input, constant, substitute
from kgen.ir.printer import show
from kgen.passes.bounds import bound_axes
from kgen.planning import Request
from kgen.target import Target
from tests.helpers import array, formula

LENGTH = 70
# Each mask, and whether its bounds say all of it when `a` and `b` are int32.
MASKS = {
    "j <= i": True,
    "i - j < 5": True,
    "abs(i - j) < 4": True,
    "not (j > i)": True,
    "2 * j < i": True,
    "i - 3 * j <= 7": True,
    "j == i + 1": True,
    "3 * j == i": True,
    "j + j - 1 >= i - j": True,
    "j < a": True,
    "j <= a": True,
    "a <= j < b": True,
    "a + j < b": True,
    "a - j > b": True,
    "(j << 2) + a >= b": True,
    "j // 4 == a": True,
    "j >> 3 <= a": True,
    "(j + a) // 3 > b": True,
    "abs(j - a) <= b": True,
    "not (j < a or j > b)": True,
    "int32(j) < a": True,
    "window == 0 or j < a": True,
    "window != 0 or j < a": None,
    "j < a or j <= i": True,
    "i < a or j < b": True,
    "where(a > b, j < a, j < 5)": True,
    "j < 4 or a <= j < b": False,
    "j < a or (j < b and j % 2 == 0)": False,
    "maximum(j, a) < b": False,
    "j < float32(a) / 3": False,
    "j >= float32(a) / float32(b)": False,
    "j % 2 == 0 and j < a": False,
    "j != i": None,
    "abs(j - i) > 3": None,
    "int8(j * 3) < a": None,
    "not j < float32(a) / float32(b)": None,
}


def request(mask, dtype="int32", length=LENGTH):
    inputs = {"x": "float32[i, j]", "a": f"{dtype}[p]", "b": f"{dtype}[q]"}
    op = formula(
        f"sum(x, over=j, where={mask}) + float32(a) + float32(b) + window",
        "float32[i, p, q]",
        **inputs,
        params={"window": 5},
    )
    call = resolve(op.spec, (array("float32", 9, length), array(dtype, 2), array(dtype, 2)), {"window": 5})
    return Request.of(call, Target())


CASES = [
    (mask, dtype)
    for mask, dtype in product(MASKS, ["int32", "int64", "uint64", "uint8"])
    if dtype != "uint64" or not mask.startswith("int")
]


@pytest.mark.parametrize(("mask", "dtype"), CASES)
def test_bounds_and_the_rest_are_the_mask(mask, dtype):
    given = request(mask, dtype)
    where = next(node.where for node in given.program.nodes if getattr(node, "where", None))
    ranges = given.costs.widths.range
    bounds = solve(where, Index(INT64, "j"), ranges)
    limits = np.iinfo(dtype)
    near = [
        end + step for end in (limits.min, 0, 2**31, 2**48, 2**63, limits.max) for step in range(-70, 71, 7)
    ]
    data = np.array([n for n in {*near, 1, 2, 3, -1} if limits.min <= n <= limits.max], dtype)
    indices = {"a": data[:, None, None, None], "b": data[:, None, None], "i": np.arange(9)[:, None]}
    indices["j"] = j = np.arange(LENGTH)
    inputs = {node: Index(node.dtype, node.name) for node in given.program.nodes if isinstance(node, Input)}

    def value(node):
        return given.scalars.array(substitute(node, inputs), indices)

    start, stop = map(value, bounds.clamped(constant(LENGTH), ranges))
    assert all(((end >= 0) & (end <= LENGTH)).all() for end in (start, stop))
    assert (((start <= j) & (j < stop) & value(all_of(bounds.rest))) == value(where)).all()
    if dtype == "int32":
        assert (not bounds.rest if bounds else None) == MASKS[mask]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.parametrize("mask", ["a <= j < b", "a + j < b", "j <= a"])
def test_wide_data_still_gives_bounds(mask, dtype):
    given = request(mask, dtype)
    where = next(node.where for node in given.program.nodes if getattr(node, "where", None))
    assert solve(where, Index(INT64, "j"), given.costs.widths.range)


@pytest.mark.parametrize(
    ("mask", "bounded"),
    [
        ("abs(i - j) < 4", "j >= i - 3 and j < i + 4"),
        ("a + j < b and x > 0", "j < b - a and x > 0.0"),
        ("2 * j < i", "j < (i + 1) // 2"),
        ("j <= i", "j <= i"),
    ],
)
def test_the_pass_leaves_the_axis_alone_on_one_side(mask, bounded):
    given = request(mask)
    assert f"where={bounded})" in show(bound_axes(given.program, given.costs))


def test_a_count_within_bounds_takes_no_loop():
    op = formula("sum(2 <= j < n, over=j)", "int64[i]", n="int32[i]", sizes={"j": 99})
    given = Request.of(resolve(op.spec, (array("int32", 5),), {}), Target())
    assert "sum" not in show(bound_axes(given.program, given.costs))
    assert op(np.array([-4, 2, 3, 50, 200], "i4")).tolist() == [0, 0, 1, 48, 97]


def test_the_pass_leaves_a_short_window_as_it_is():
    given = request("abs(i - j) < 4", length=9)
    assert bound_axes(given.program, given.costs) is given.program
