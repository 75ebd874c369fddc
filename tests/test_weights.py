"""The checker allows a sum of exponentials its freedoms, and no more."""

import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import kgen
from kgen.dtypes import DTYPES, convert
from kgen.verify.check import judge_of
from kgen.verify.choices import Choices
from kgen.verify.drawing import Drawer
from kgen.verify.judge import Judge
from kgen.verify.sweeps import with_hard_rows
from kgen.verify.values import KINDS, draw_values
from tests.helpers import formula
from tests.named_calls import call
from tests.online_model import FAULTS, Online

FLOATS = ["float32", "float64", "float16", "bfloat16"]
SCALE = 0.375
MASKED = "where(keep, s, -inf)"


def quotient(state, sink):
    return state.sums / state.total


def against_sink(state, sink):
    """The sums are taken against the maximum, and then moved."""
    peak = state.peak * sink.dtype.type(SCALE)
    shift = np.maximum(peak, sink)
    factor = np.exp(peak - shift)
    sums = np.where(peak == -np.inf, 0, state.sums * factor)
    return sums / (state.total * factor + np.exp(sink - shift))


def logarithm(state, sink):
    peak = state.peak * sink.dtype.type(SCALE)
    return np.where(np.isinf(peak), peak, peak + np.log(state.total))


# Each has its lines, how a kernel would finish, and whether it may round its weights.
SPELLINGS = {
    "softmax": ({"y": "sum(T(softmax(s, over=j, where=keep)) * v, over=j, where=keep)"}, quotient, True),
    "no cast": ({"y": f"sum(softmax({MASKED}, over=j) * v, over=j)"}, quotient, False),
    "divided afterwards": (
        {"x": MASKED, "p": "exp(x - max(x, over=j))", "y": "sum(T(p) * v, over=j) / sum(p, over=j)"},
        quotient,
        True,
    ),
    "divided after the cast": (
        {"x": MASKED, "p": "exp(x - max(x, over=j))", "y": "sum(v * T(p) / sum(p, over=j), over=j)"},
        quotient,
        True,
    ),
    "logsumexp": (
        {"y": f"sum(T(exp({MASKED} - logsumexp(s, over=j, where=keep))) * v, over=j)"},
        quotient,
        True,
    ),
    "additive mask": (
        {"y": "sum(T(softmax(s + where(keep, 0, -inf), over=j)) * v, over=j)"},
        quotient,
        True,
    ),
    "base 2": (
        {
            "x": "where(not keep, -inf, dot)",
            "p": f"exp2(x * {SCALE / math.log(2)} - max(x, over=j) * {SCALE / math.log(2)})",
            "y": "sum(T(p * (1 / sum(p, over=j))) * v, over=j)",
        },
        quotient,
        True,
    ),
    "scaled afterwards": (
        {
            "p": f"where(keep, exp((dot - max(dot, over=j, where=keep, empty=-inf)) / {1 / SCALE}), 0)",
            "y": "sum(T(p / sum(p, over=j)) * v, over=j)",
        },
        quotient,
        True,
    ),
    "sink": (
        {
            "x": MASKED,
            "m": "maximum(max(x, over=j), sink)",
            "y": "sum(T(exp(x - m) / (sum(exp(x - m), over=j) + exp(sink - m))) * v, over=j)",
        },
        against_sink,
        True,
    ),
    "logarithm": ({"y": f"logsumexp({MASKED}, over=j)"}, logarithm, False),
}


def spelt(name, result="T"):
    return kgen.define(
        "weighted",
        types={"T": "floats"},
        inputs={"q": "T[i, d]", "k": "T[j, d]", "v": "T[j, e]", "keep": "bool[i, j]", "sink": "T[]"},
        outputs={"y": f"{result}[i, e]"},
        compute={"dot": "sum(q * k, over=d)", "s": f"dot * {SCALE}", **SPELLINGS[name][0]},
    )


def drawn(dtype, kinds, seed, length=37):
    random = np.random.default_rng(seed)
    shapes = {"q": (9, 5), "k": (length, 5), "v": (length, 6), "sink": ()}
    arrays = {
        n: draw_values(kind, DTYPES[dtype], shapes[n], random) for n, kind in zip(shapes, kinds, strict=True)
    }
    return arrays | {"keep": np.arange(length) < 4 * np.arange(9)[:, None] + random.choice([0, 3])}


def modelled(name, arrays, result=None, **options):
    dtype = DTYPES[arrays["q"].dtype.name]
    q, k, sink = (arrays[own].astype(dtype.computed.numpy) for own in ("q", "k", "sink"))
    _, finish, rounds = SPELLINGS[name]
    with np.errstate(all="ignore"):
        online = Online(SCALE, **{"rounds_to": dtype if rounds else None} | options)
        y = finish(online((q[:, None] * k).sum(-1), arrays["keep"], arrays["v"]), sink)
    if finish is quotient and name != "divided afterwards":
        y = np.where(arrays["keep"].any(1, keepdims=True), y, 0)
    return [convert(np.broadcast_to(y, (len(q), arrays["v"].shape[1])), DTYPES[result] if result else dtype)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_running_maximum_is_allowed(name, dtype):
    op = spelt(name)
    ways = [{"tile": 1}, {"tile": 16, "parts": 3}, {"folds": False, "rounds_to": None}]
    for seed, kind in enumerate(KINDS):
        kinds = [kind, kind, KINDS[(seed * 5 + 3) % len(KINDS)], "normal"]
        for arrays in (drawn(dtype, kinds, seed), drawn(dtype, ["normal", *kinds[:3]], seed)):
            judge = judge_of(op, **arrays)
            for options in ways:
                assert not (fault := judge.fault_in(modelled(name, arrays, **options))), (
                    kinds,
                    options,
                    fault,
                )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "logarithm"])
def test_a_wrong_running_maximum_is_caught(name, dtype):
    arrays = drawn(dtype, ["normal"] * 4, 0)
    judge = judge_of(spelt(name), **arrays)
    assert not judge.allowed[0].undecided[1:].any()
    for fault in FAULTS:
        assert judge.fault_in(modelled(name, arrays, tile=4, parts=2, fault=fault)), fault


@pytest.mark.parametrize("name", SPELLINGS)
def test_weights_rounded_early_or_never_are_accurate_enough(name):
    op, arrays = spelt(name, "float32"), drawn("bfloat16", ["normal"] * 4, 1)
    judge = judge_of(op, **arrays)
    for options in ({}, {"rounds_to": None}):
        results = modelled(name, arrays, "float32", **options)
        assert not judge.fault_in(results) and not judge.inaccuracy_in(results)


def test_weights_with_no_cast_are_not_rounded():
    arrays = drawn("bfloat16", ["normal"] * 4, 1)
    judge = judge_of(spelt("no cast", "float32"), **arrays)
    assert judge.fault_in(modelled("no cast", arrays, "float32", rounds_to=DTYPES["float16"]))


@pytest.mark.parametrize(
    ("weights", "is_free"),
    [
        ("T(p)", True),
        ("T(where(j > 0, p, 0) * (j < 9) * -2)", True),
        ("T(p * v)", False),
        ("T(p - softmax(-x, over=j))", False),
        ("T(p * p)", False),
        ("T(exp(x - max(v, over=j)))", False),
        ("T(exp(x - mean(x, over=j)))", False),
        ("T(exp((x - max(x, over=j)) * -1))", False),
    ],
)
def test_any_other_cast_rounds_exactly_its_argument(weights, is_free):
    def op(dtype):
        return kgen.define(
            "cast",
            types={"T": dtype},
            inputs={"x": "float32[i, j]", "v": "float32[j]"},
            outputs={"y": "float32[i]"},
            compute={"p": "softmax(x, over=j)", "y": f"sum({weights} * v, over=j)"},
        )

    random = np.random.default_rng(0)
    x, v = random.standard_normal((40, 12), np.float32), random.standard_normal(12, np.float32)
    assert (judge_of(op("bfloat16"), x, v).fault_in([op("float32").reference(x, v)]) is None) == is_free


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_a_score_that_dwarfs_the_rest_decides_its_row(dtype):
    """Rounding moves such scores by thousands, but it moves a weight and its normaliser together."""
    arrays = drawn(dtype, ["normal"] * 4, 2)
    arrays["q"] *= 1e17
    judge = judge_of(spelt("softmax"), **arrays)
    assert not judge.allowed[0].undecided.any() and not judge.fault_in(modelled("softmax", arrays))
    assert judge.fault_in([np.full((9, 6), np.nan, dtype)])


def answers(expression, x, v, keep):
    """Which of some results pass."""
    op = formula(expression, "float32[]", x="float32[j]", v="float32[j]", keep="bool[j]")
    judge = judge_of(op, np.float32(x), np.float32(v), np.array(keep, bool))
    return [repr(y) for y in (0, 2, np.inf, np.nan) if not judge.fault_in([np.array(y, np.float32)])]


@pytest.mark.parametrize(
    ("scores", "more", "x", "v", "keep", "allowed"),
    [
        ("where(keep, x, -inf)", "", [1, 1], [2, np.nan], [1, 0], ["2", "nan"]),
        ("where(keep, x, -inf)", ", where=keep", [1, 1], [2, np.nan], [1, 0], ["2"]),
        ("where(keep, x, -inf)", "", [1, np.nan], [2, 3], [1, 0], ["2"]),
        ("where(keep, x, -inf)", "", [1, 1], [2, np.nan], [1, 1], ["nan"]),
        ("where(keep, x, -inf)", "", [1, 1], [2, 3], [0, 0], ["0", "nan"]),
        ("where(keep, x, -inf)", "", [-np.inf, 1], [2, 3], [1, 0], ["nan"]),
        ("(where(not keep, -inf, x) - v) / 2", "", [1, 1], [2, np.nan], [1, 0], ["2", "nan"]),
        ("x + where(keep, 0, -inf)", "", [1, np.inf], [2, 3], [1, 0], ["2", "nan"]),
        ("x", "", [1, -np.inf], [2, np.nan], [1, 1], ["nan"]),
        ("x", "", [1, np.inf], [2, 3], [1, 1], ["nan"]),
        ("x", "", [1, 0], [2, np.inf], [1, 1], ["inf"]),
        ("x", "", [1, -95], [2, np.inf], [1, 1], ["inf", "nan"]),
    ],
)
def test_only_what_a_mask_covers_may_be_left_out(scores, more, x, v, keep, allowed):
    assert answers(f"sum(softmax({scores}, over=j) * v, over=j{more})", x, v, keep) == allowed


@pytest.mark.parametrize(
    ("weights", "is_masked"),
    [
        ("square({p})", True),
        ("abs(3 * {p} - 2 * {q})", True),
        ("{p} * 2 - where(keep, x, 0)", True),
        ("{p} * 2 - x", False),
        ("exp({p}) * {p} / exp(1)", True),
        ("cos({p} - 1)", False),
    ],
)
def test_what_is_made_of_masked_weights_may_be_left_out(weights, is_masked):
    p, q = (f"softmax(where(keep, {scores}, -inf), over=j)" for scores in ("x", "-x"))
    expression = f"sum(bfloat16({weights.format(p=p, q=q)}) * v, over=j)"
    assert answers(expression, [1, 1], [2, np.nan], [1, 0]) == ["2"] * is_masked + ["nan"]
    assert answers(expression, [1, 1], [2, np.nan], [1, 1]) == ["nan"]


def test_a_factor_may_move_out_of_a_sum_whose_masked_terms_are_left_out():
    inputs = {
        "x": "float32[j]",
        "keep": "bool[i, j]",
        "m": "float32[i]",
        "q": "float32[i, d]",
        "t": "float32[d]",
    }
    op = formula("sum(exp(where(keep, x, -inf) - m) * t * q, over=i)", "float32[j, d]", **inputs)
    tiniest, keep, q = 2.0**-149, np.array([[True], [False]]), np.float32([[2.0**-149], [1]])
    judge = judge_of(op, np.float32([-0.5]), keep, np.float32([0, -np.inf]), q, np.float32([2]))
    assert not judge.fault_in([np.float32([[2 * tiniest]])]) and judge.fault_in(
        [np.float32([[64 * tiniest]])]
    )


def test_a_subnormal_weight_is_decided():
    op = formula("sum(softmax(x, over=j) * v, over=j)", "float64[]", x="float64[j]", v="float64[j]")
    judge = judge_of(op, np.float64([0, -720]), np.float64([0, 1]))
    assert not judge.fault_in([np.exp(np.array(-720.0))]) and judge.fault_in([np.array(0.0)])


def test_a_masked_maximum_excuses_no_lost_weight():
    weights = "(keep * exp(x - max(x, over=j)))"
    expression = f"sum(float16({weights} / sum({weights}, over=j)) * v, over=j)"
    assert answers(expression, [0, 30], [2, 5], [1, 0]) == ["2"]


def test_a_masked_row_may_divide_zero_by_zero():
    weights = "(keep * exp(x - max(x, over=j)))"
    assert answers(f"sum({weights} / sum({weights}, over=j) * v, over=j)", [1], [2], [0]) == ["0", "nan"]


def test_a_row_of_nothing_but_a_sink_may_be_zero():
    expression = "sum(exp(x - maximum(max(x, over=j), 1)) * v, over=j)"
    assert answers(expression, [-np.inf] * 2, [2, np.nan], [1, 1]) == ["0", "nan"]
    assert answers(expression, [-np.inf, 0], [2, np.nan], [1, 1]) == ["nan"]
    scores = "sum(x.at(j=n, outside=0) * 0.25 * (j + 1), over=n)"
    op = formula(
        expression.replace("(x", f"({scores}"), "float32[]", x="float32[j]", v="float32[j]", sizes={"n": 2}
    )
    assert not judge_of(op, np.float32([-np.inf] * 2), np.float32([2, np.nan])).fault_in(
        [np.zeros((), np.float32)]
    )


@pytest.mark.parametrize("centre", [0, 1e4])
@pytest.mark.parametrize("order", [1, -1])
def test_the_normaliser_of_an_input_may_be_rescaled_but_not_folded(centre, order):
    x = np.sort(np.random.default_rng(0).standard_normal((50, 100), np.float32))[:, ::order] + np.float32(
        centre
    )
    judge = judge_of(formula("sum(exp(x - max(x, over=j)), over=j)", "float32[i]", x="float32[i, j]"), x)
    rescaled, folded = (Online(1, 1, folds=folds)(x, True, x.T).total[:, 0] for folds in (False, True))
    assert not judge.fault_in([rescaled])
    assert bool(judge.fault_in([folded])) == bool(centre)


def test_a_check_draws_rows_that_try_a_running_maximum():
    base = call(
        "attention",
        query="float32[1, 3, 4]",
        key="float32[1, 200, 4]",
        value="float32[1, 200, 2]",
        mask="bool[200]",
    )
    grows = has_gap = hides_nan = 0
    for seed in range(60):
        trial = base.trial.filled(lambda _: "positive", seed)
        _, key, value, mask = with_hard_rows(trial, trial.call(base.op.spec)).inputs.values()
        assert np.isfinite(key[0, mask]).all() and np.isfinite(value[0, mask]).all()
        grows += np.median(key[0, 150:]) > 2 * np.median(key[0, :50])
        has_gap += not mask.reshape(-1, 20).any(1).all()
        hides_nan += np.isnan(value).any()
    assert min(grows, has_gap, hides_nan) > 2


def test_a_check_draws_several_tiles_and_odd_widths():
    drawer = Drawer(kgen.ops.attention.spec, Choices(Random(0).randrange))
    assert (drawer.swept.rows, drawer.swept.columns, drawer.swept.widths) == (("g", "i"), ("j",), ("d", "e"))
    drawn = [drawer.trial().call(drawer.spec).shapes.sizes for _ in range(150)]
    assert any(sizes["i"] > 64 and sizes["j"] > 64 for sizes in drawn)
    assert any(sizes["i"] == 1 < sizes["g"] and sizes["j"] > 256 for sizes in drawn)
    assert {5, 16, 64} <= {sizes["d"] for sizes in drawn} & {sizes["e"] for sizes in drawn}


def judge_for(op, **arrays):
    shapes = {name: f"{values.dtype}{list(values.shape)}" for name, values in arrays.items()}
    return Judge.of(replace(call(op, **shapes).trial, inputs=arrays).call(op.spec))


@pytest.mark.parametrize("keep", [False, True])
def test_a_mask_in_an_inner_sum_may_hide_a_nan_of_the_outer_one(keep):
    inputs = {"p": "float32[j]", "keep": "bool[j]", "v": "float32[j, e]", "w": "float32[e, f]"}
    op = formula("sum(sum(float16(where(keep, p, 0)) * v, over=j) * w, over=e)", "float32[f]", **inputs)
    ones = np.ones((3, 2), np.float32)
    judge = judge_for(op, p=ones[:, 0], keep=np.full(3, keep), v=ones, w=ones[:2] * np.nan)
    assert not judge.fault_in([ones[0] * np.nan])
    assert bool(judge.fault_in([ones[0] * 0])) == keep
    assert judge.fault_in([ones[0]])


@pytest.mark.parametrize("weight", [1e38, 1e36])
def test_the_count_of_a_mean_may_move_out_and_overflow(weight):
    inputs = {"x": "float32[i, j, e]", "w": "float32[e, f]"}
    op = formula("sum(mean(x, over=j, where=x > 0) * w, over=e)", "float32[i, f]", **inputs)
    judge = judge_for(op, x=np.ones((1, 6, 1), np.float32), w=np.float32([[weight]]))
    assert not judge.fault_in([np.float32([[weight]])])
    assert bool(judge.fault_in([np.float32([[np.inf]])])) == (weight < 1e37)
