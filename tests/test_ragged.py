"""Rows whose masks bound them: right for any offsets, and at a cost that follows the selected terms."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import Phase, given, note, reject, settings
from hypothesis import strategies as st

import kgen
from kgen.pipeline import compile_call
from kgen.schedule.ragged import LongRows, ShortRows
from kgen.target import Target
from kgen.verify.check import Checker, NoValidCall
from kgen.verify.devices import find_device
from kgen.verify.toys import TOY
from kgen.verify.trial import Trial
from tests.helpers import SPAN, array, formula, plan
from tests.pages import blocks
from tests.ragged_specs import ragged_specs
from tests.random_specs import as_toml
from tests.replayed import planned_among
from tests.test_traffic import sector_bytes, traced

ROW = "start.at(edge=i) <= e < start.at(edge=i + 1)"
ROWS = {"sizes": {"i": "size(edge) - 1"}, "start": "int64[edge]"}
ENTRIES = 1500
OFFSETS = {
    "even": np.arange(0, ENTRIES + 1, 12),
    "one row holds everything": np.repeat([0, ENTRIES], [9, 30]),
    "a few long rows": np.cumsum([0, *[3, 0, 9, 1, 290, 2] * 4, 130, 70]),
    "overlapping": np.tile([0, ENTRIES, 700], 6),
    "out of range": np.array([-(2**63), -5, 4, 2**63 - 1, 9, 2**32 + 3, 1400, 9999, 0, -1, 1]),
}
# Each spelling, and what it is of a row's gathered entries.
REDUCTIONS = {
    "sum": ("sum(x.at(n=order), over=e, where={})", lambda rows: rows.sum(0)),
    "argmax": ("argmax(x.at(n=order), over=e, where={}, empty=-1)", lambda rows: rows.argmax(0)),
    "span": ("span(x.at(n=order), over=e, where={})", lambda rows: np.ptp(rows, axis=0)),
}


def gathering(name):
    text = REDUCTIONS[name][0].format(ROW).replace("order)", "order, outside=0)")
    return formula(
        text, "float32[i, d]", x="float32[n, d]", order="int32[e]", reducers={"span": SPAN}, **ROWS
    )


@pytest.mark.parametrize("where", ["emulator", "cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "columns"), [("sum", 1), ("sum", 136), ("argmax", 3), ("span", 8)])
def test_any_offsets_mean_what_the_mask_says(name, columns, where):
    random, op = np.random.default_rng(columns), gathering(name)
    x, order = (
        random.integers(-9, 9, (50, columns)).astype("f4"),
        random.integers(50, size=ENTRIES, dtype="i4"),
    )
    for label, start in OFFSETS.items():
        trial = Trial({"x": x, "order": order, "start": start}, toy=TOY)
        (y,) = find_device(where).run(op.spec, trial)
        ends = start.clip(0, ENTRIES)
        for i, (low, high) in enumerate(pairwise(ends)):
            nothing = {"sum": 0, "argmax": -1, "span": -np.inf}[name]
            want = (
                REDUCTIONS[name][1](x[order[low:high]]) + low * (name == "argmax") if low < high else nothing
            )
            assert (y[i] == want).all(), (label, i)


def test_the_order_of_blocks_does_not_change_the_bits(device):
    random, op = np.random.default_rng(0), gathering("sum")
    inputs = {
        "x": random.normal(size=(50, 4)).astype("f4"),
        "order": random.integers(50, size=ENTRIES, dtype="i4"),
    }
    trial = Trial({**inputs, "start": np.tile([0, 90, 100, 1200, 1500, 3], 40)}, toy=TOY)
    assert (
        len({find_device(device).run(op.spec, replace(trial, seed=seed))[0].tobytes() for seed in range(4)})
        == 1
    )


@pytest.mark.parametrize(
    "text",
    [
        f"sum(value * x.at(j=column, outside=0), over=e, where={ROW})",
        f"sum(where({ROW}, value * x.at(j=column, outside=0), 0), over=e)",
        f"sum(({ROW}) * value * x.at(j=column, outside=0), over=e)",
        f"max(where({ROW}, value * x.at(j=column, outside=0), -inf), over=e)",
        "sum((value * x.at(j=column, outside=0)).at(e=start.at(edge=i) + slot, outside=0), over=slot,"
        " where=start.at(edge=i) + slot < start.at(edge=i + 1))",
    ],
)
def test_a_sparse_product_is_one_pass_in_any_spelling(text):
    sizes = {"i": "size(edge) - 1"} | ({"slot": 2048} if "slot" in text else {})
    op = formula(
        text,
        "float32[i]",
        start="int32[edge]",
        column="int32[e]",
        value="float32[e]",
        x="float32[j]",
        sizes=sizes,
    )
    made = plan(
        op,
        array("int32", 2**20 + 1),
        array("int32", 20 * 2**20),
        array("float32", 20 * 2**20),
        array("float32", 2**20),
    )
    assert [type(kernel.tiling) for kernel in made.kernels] == [ShortRows, LongRows]
    assert made.kernels[0].tiling.team.members == 4
    assert sum(made.scratch.values()) < 9 * 2**20


@pytest.mark.parametrize("columns", [(), (5,)])
def test_the_cookbooks_sparse_product_agrees_with_a_dense_one(columns, call):
    (op,) = (kgen.loads(text) for _, text in blocks("toml", ["cookbook"]) if "CSR" in text)
    random = np.random.default_rng(0)
    matrix = random.normal(size=(60, 700)) * (random.random((60, 700)) < random.random((60, 1)) ** 9)
    (rows, column), x = matrix.nonzero(), random.normal(size=(700, *columns))
    arrays = np.searchsorted(rows, np.arange(61)), column.copy(), matrix[rows, column], x
    for y in call(op, *arrays), op(*arrays):
        np.testing.assert_allclose(y, matrix @ x, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("softmax(x, over=k, where=k < length)", "[i, k]"),
        ("softmax(where(k >= length, -inf, x), over=k)", "[i, k]"),
        ("where(k < length, x * rsqrt(mean(x * x, over=k, where=k < length)), 0)", "[i, k]"),
        ("var(x, over=k, where=k < length)", "[i]"),
        ("argmax(where(k < length, x, -inf), over=k)", "[i]"),
        ("sum(x, over=k, where=abs(k - 90 * i) < 5)", "[i]"),
        ("sum(top(x, over=k, into=r, where=k < length, empty=0), over=r)", "[i]"),
    ],
)
def test_what_a_mask_leaves_out_is_not_loaded(text, result):
    sizes = {"r": 3} if "top" in text else {}
    op = formula(text, f"float32{result}", x="float32[i, k]", length="int64[i]", sizes=sizes)
    inputs = {"x": np.ones((8, 768), "f4"), "length": np.arange(-20, 140, 20)}
    trial = Trial(inputs, toy=TOY)
    accesses = traced(compile_call(trial.call(op.spec), trial.target(Target())), [*inputs.values()])
    assert 0 < sector_bytes(accesses["x"]) < inputs["x"].nbytes / 6


def test_a_sum_of_segments_may_be_added_in_place(device):
    text = f"base + sum(x, over=e, where={ROW})"
    op = formula(text, "float32[i, d]", x="float32[e, d]", base="float32[i, d]", **ROWS)
    start = OFFSETS["a few long rows"]
    inputs = {"x": np.ones((ENTRIES, 12), "f4"), "base": np.ones((len(start) - 1, 12), "f4"), "start": start}
    (y,) = find_device(device).run(op.spec, Trial(inputs, outs={"y": "base"}, toy=TOY, in_place=True))
    assert (1 + np.diff(start) == y.T).all()


def test_ragged_rows_with_no_columns_can_be_reduced_again():
    text = f"sum(max(x, over=(e, d), where={ROW}, empty=1), over=i)"
    op = formula(text, "float32[]", x="float32[e, d]", **ROWS)
    assert op.emulate(np.zeros((99, 0), "f4"), np.arange(0, 99, 9)) == 10


def test_most_new_sparse_shapes_are_not_planned():
    lengths = range(100_000, 104_000, 100)
    calls = [(array("float32", n, 64), array("int32", 11 * n + 3), array("int64", n + 1)) for n in lengths]
    assert planned_among(gathering("sum"), calls) < 15


@settings(max_examples=settings().max_examples // 6, phases=[Phase.generate])
@given(ragged_specs(), st.integers(0, 1000), st.sampled_from([None, None, "cpu"]))
def test_every_spec_with_bounds_is_right(keys, seed, where):
    note(as_toml(keys))
    checker = Checker(kgen.loads(as_toml(keys)).spec, find_device(where), most_undecided=1, shrinks=False)
    try:
        checker.run(6, seed)
    except NoValidCall:
        reject()
