"""Sums of `bitwise_count` between every row and column, which take several words at a time."""

import numpy as np
import pytest

import kgen
from kgen.ir.nodes import is_call
from tests.helpers import array, formula, plan


def matching(word, dtype):
    return kgen.define(
        "matching",
        inputs={"a": f"{dtype}[m, k]", "b": f"{dtype}[n, k]"},
        outputs={"distance": "int32[m]", "index": "int64[m]"},
        compute={
            "d": f"sum(bitwise_count({word}), over=k)",
            "distance": "min(d, over=n)",
            "index": "argmin(d, over=n)",
        },
    )


def counts_in(op, *args):
    return sum(is_call(node, "bitwise_count") for node in plan(op, *args).kernels[0].nest.nodes)


def random_bits(dtype, rows, words):
    size = np.dtype(dtype).itemsize
    return np.random.default_rng(rows).integers(0, 256, (rows, words * size), np.uint8).view(dtype)


@pytest.mark.parametrize(
    ("word", "dtype", "words", "counts"),
    [
        ("uint32(a ^ b)", "int32", 8, 5), ("a ^ b", "uint8", 32, 5), ("a & ~b", "uint16", 6, 2),
        ("a ^ b", "uint64", 4, 3), ("a | b", "uint32", 70, 4), ("a ^ b", "uint32", 11, 1),
    ],
)  # fmt: skip
def test_a_step_needs_fewer_counts_than_it_has_words(word, dtype, words, counts):
    assert counts_in(matching(word, dtype), *[array(dtype, 4096, words)] * 2) == counts


def test_rows_that_are_read_once_are_left_alone():
    op = formula("sum(bitwise_count(a), over=k)", "int32[m]", a="uint32[m, k]")
    assert counts_in(op, array("uint32", 2**20, 8)) == 1


@pytest.mark.parametrize(
    ("word", "dtype", "words", "view"),
    [
        ("uint32(a ^ b)", "int32", 8, np.s_[:]),
        ("a ^ b", "int32", 70, np.s_[:]),
        ("a ^ b", "int64", 4, np.s_[:]),
        ("a & ~b", "uint64", 6, np.s_[:]),
        ("a ^ b", "uint8", 32, np.s_[:]),
        ("a ^ b", "uint8", 16, np.s_[1:13]),
        ("uint8(a | b)", "int8", 16, np.s_[::-1]),
        ("a ^ b", "uint8", 6, np.s_[:]),
        ("a & ~b", "uint16", 12, np.s_[:]),
        ("(a ^ b) & 0xf0", "uint32", 8, np.s_[:]),
        ("a - b + k", "uint8", 10, np.s_[:]),
    ],
)
def test_matching(call, word, dtype, words, view):
    op, (a, b) = matching(word, dtype), (random_bits(dtype, rows, words)[:, view] for rows in (330, 341))
    assert counts_in(op, a, b) > 1
    for actual, expected in zip(call(op, a, b), op.reference(a, b), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "other", ["sum(bitwise_count(a | b), over=k)", "sum(bitwise_count(a), over=k)", "max(a & b, over=k)"]
)
def test_a_matrix_of_sums_that_share_their_loop(call, other):
    op = formula(
        f"1000 * sum(bitwise_count(a & b), over=k) + {other}", "int32[m, n]", a="uint8[m, k]", b="uint8[n, k]"
    )
    a, b = (random_bits("uint8", rows, 64) for rows in (130, 90))
    np.testing.assert_array_equal(call(op, a, b), op.reference(a, b))
