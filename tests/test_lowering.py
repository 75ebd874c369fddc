"""Lowering, by the nests that it prints."""

import textwrap

import pytest

from kgen import ops
from kgen.lower.groups import lower
from kgen.lower.nest import Fold
from kgen.lower.printer import show_nest
from kgen.lower.splits import split_fold
from kgen.passes.partition import partition
from kgen.passes.sequence import optimised
from kgen.planning import Request
from kgen.target import Target
from tests.helpers import array, formula

X = array("float32", 512, 256)
MATRIX = {"x": "float32[i, j]"}


def nests(op, *args, **keywords):
    call = op.resolve(*args, **keywords)
    frame = Request.of(call, Target()).frame
    costs = frame.costs
    return lower(
        partition(optimised(frame.program, costs), costs),
        frame.shapes,
        frame.scalars,
        frame.strides,
        frame.pieces,
    )


def assert_shown(found, expected):
    assert "\n".join(map(show_nest, found)) == textwrap.dedent(expected).strip()


def test_loops_merge_where_every_access_allows_it():
    double = formula("x + x", "float32[i, j]", **MATRIX)
    assert_shown(nests(double, X), "for ij in 131072:\n    y[ij] = x[ij] + x[ij]")
    assert_shown(
        nests(double, X[:, :200:2]),
        "for i in 512, j in 100:\n    y[100 * i + j] = x[256 * i + 2 * j] + x[256 * i + 2 * j]",
    )
    assert_shown(
        nests(ops.to_tensor, array("uint8", 512, 512, 3)),
        "for c in 3, hw in 262144:\n    tensor[262144 * c + hw] = float32(image[3 * hw + c]) / 255.0",
    )


def test_an_axis_of_several_dimensions_is_one_flat_row():
    assert_shown(nests(ops.argmax, X), "along k in 131072:\n    index[0] = argmax(x[k], k, over=k).index")


@pytest.mark.parametrize(
    ("expression", "lines"),
    [
        ("x.at(j=size(j) - 1 - j)", ["y[256 * i + j] = x[256 * i - j + 255]"]),
        ("x.at(j=j - 1, outside='edge')", ["y[256 * i + j] = x[minimum(maximum(j - 1, 0), 255) + 256 * i]"]),
        (
            "x.at(i=ids, outside=0)",
            [
                "%1 = ids[i] >= 0 and ids[i] < size(i)",
                "y[256 * i + j] = where(%1, x[ids[i] * 256 + j] if %1 else 0, 0.0)",
            ],
        ),
    ],
)
def test_an_index_becomes_a_position_or_else_a_gather(expression, lines):
    op = formula(expression, "float32[i, j]", **MATRIX, ids="int32[i]")
    assert_shown(nests(op, X, array("int32", 512)), "\n    ".join(["for i in 512, j in 256:", *lines]))


def test_a_reversed_scan_walks_its_row_backwards():
    assert_shown(
        nests(formula("cumsum(x, over=j, reverse=True)", "float32[i, j]", **MATRIX), X),
        """
        for i in 512, along j in 256:
            y[256 * i - j + 255] = scan_sum(x[256 * i - j + 255], over=j, order=j)
        """,
    )


def test_values_and_their_indices_share_one_order():
    assert_shown(
        nests(ops.top_k, X, count=4),
        """
        for batch in 512, along k in 256, with j in 4:
            %1 = sorted(x[256 * batch + k], index=k, rank=j, descending=True)
            values[4 * batch + j] = %1.value
            indices[4 * batch + j] = %1.index
        """,
    )


def test_a_temporary_is_a_dense_buffer_between_two_nests():
    assert_shown(
        nests(formula("x - max(x, over=j) - sum(x, over=i)", "float32[i, j]", **MATRIX), X),
        """
        for j in 256, along i in 512:
            sum#1[j] = sum(x[256 * i + j], over=i)
        for i in 512, along j in 256:
            y[256 * i + j] = x[256 * i + j] - max(x[256 * i + j], over=j) - sum#1[j]
        """,
    )


def test_a_fold_that_is_split_off_is_stored_and_read_back():
    op = formula("max(sum(a * b, over=k), over=n)", "float32[m]", a="float32[m, k]", b="float32[n, k]")
    (nest,) = nests(op, array("float32", 1000, 4), array("float32", 300, 4))
    innermost = next(node for node in nest.nodes if isinstance(node, Fold))
    assert_shown(
        [nest, *split_fold(nest, innermost, "0")],
        """
        for m in 1000, along n in 300, with k in 4:
            y[m] = max(dot(a[4 * m + k], b[4 * n + k], over=k), over=n)
        for m in 1000, n in 300, along k in 4:
            total#0.total[300 * m + n] = dot(a[4 * m + k], b[4 * n + k], over=k)
        for m in 1000, along n in 300:
            y[m] = max(total#0.total[300 * m + n], over=n)
        """,
    )
