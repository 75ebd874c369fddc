"""Sweeps on the CPU, in calls that are large enough for its real tiles."""

from dataclasses import replace

import numpy as np
import pytest

import kgen
from kgen.ops import attention
from kgen.planning import plan_call
from kgen.running import prepared
from kgen.schedule.sweep_loops import SweepLoops
from kgen.target import CPU
from tests.sweep_specs import SWEEPS, swept
from tests.test_stock_attention import TOLERANCES, inputs, looped, normal

SOFTMAX = "sum(T(softmax(s, over=j)) * v, over=j)"


def planned(op, *arrays, **keywords):
    return plan_call(prepared(op.resolve(*arrays, **keywords)), CPU)


def sweeps_in(plan):
    return [kernel.tiling for kernel in plan.kernels if isinstance(kernel.tiling, SweepLoops)]


def agrees(arrays, **keywords):
    assert sweeps_in(planned(attention, *arrays, **keywords))
    y, tolerance = attention(*arrays, **keywords), TOLERANCES[arrays[0].dtype.name]
    expected = looped(*arrays, **keywords)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(y.astype(np.float64), expected, tolerance, tolerance, strict=True)
    return y


def is_right_without_scores(op, *arrays):
    """Of `q`, `k` and `v`, and any more."""
    plan, scores = planned(op, *arrays), arrays[0].shape[1] * arrays[1].shape[1]
    assert sweeps_in(plan) and sum(plan.scratch.values()) < scores
    np.testing.assert_allclose(op(*arrays), op.reference(*arrays), 1e-4, 1e-4)


def factors(rows=500, keys=600, d=20, e=24):
    return normal(1, rows, d), normal(1, keys, d), normal(1, keys, e)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_odd_lengths_under_a_window(dtype):
    agrees(inputs(dtype, rows=211, keys=403, d=23, e=41), causal=True, offset=170, window=260)


@pytest.mark.parametrize("lengths", [{"rows": 1, "heads": 2}, {"e": 1}, {"d": 300, "e": 1100, "keys": 150}])
def test_thin_and_wide_calls(lengths):
    agrees(inputs(**{"keys": 900, **lengths}))


@pytest.mark.parametrize("d", [3, 1024])
def test_one_row_of_very_short_or_long_lines_stays_in_plain_loops(d):
    assert not sweeps_in(planned(attention, *inputs(heads=2, rows=1, keys=5000, d=d, e=3)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_is_masked_never_counts(dtype):
    query, key, value = inputs(dtype, rows=60, keys=300)
    mask, bias = normal(60, 300) > 0, normal(60, 300, seed=1)
    mask[:, 3::50], mask[7], mask[9, :280] = False, False, False
    key[..., 3::100, :], value[..., 3::50, 1], value[..., 3::50, 2] = np.nan, np.nan, np.inf
    bias[~mask] = np.nan
    assert not agrees([query, key, value], mask=mask, bias=bias)[:, :, 7].any()


def test_a_nan_spoils_only_the_queries_that_see_it():
    query, key, value = inputs(rows=300, keys=300)
    value[..., 141, 2] = key[..., 270, 0] = np.nan
    i, e = np.ogrid[:300, :16]
    assert (np.isnan(attention(query, key, value, causal=True)) == (i >= 270) | (i >= 141) & (e == 2)).all()


@pytest.mark.parametrize("keys", [500, 9000], ids=["whole", "in parts"])
@pytest.mark.parametrize("first, last", [(-1e4, 1e4), (1e4, -1e4), (-1e4, -1e4), (-30, 30)])
def test_a_peak_that_moves_far(keys, first, last):
    query, key, value = (np.round(x) for x in inputs(rows=3, keys=keys))
    query[..., 0], key[..., 0] = 4, np.linspace(first, last, keys).round()
    assert bool(sweeps_in(planned(attention, query, key, value))[0].parts) == (keys > 500)
    agrees([query, key, value])


def test_parts_with_no_key_count_for_nothing():
    arrays = inputs(rows=3, keys=9000)
    assert sweeps_in(planned(attention, *arrays, causal=True))[0].parts
    assert not agrees(arrays, causal=True, offset=-1)[:, :, 0].any()


def test_the_bits_do_not_depend_on_the_threads():
    torch = pytest.importorskip("torch")
    arrays, threads = inputs(rows=5, keys=9000), torch.get_num_threads()
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(attention(*arrays).tobytes())
    assert len(set(results)) == 1


def test_pages_are_gathered():
    op = kgen.define(
        "paged",
        inputs={
            "q": "float32[b, g, d]",
            "k": "float32[page, slot, d]",
            "v": "float32[page, slot, e]",
            "table": "int32[b, p]",
            "length": "int32[b]",
        },
        outputs={"y": "float32[b, g, e]"},
        compute={
            "keep": "p * size(slot) + slot < length",
            "weight": "softmax(sum(q * k.at(page=table, outside=0), over=d), over=(p, slot), where=keep)",
            "y": "sum(weight * v.at(page=table, outside=0), over=(p, slot), where=keep)",
        },
    )
    table = np.random.default_rng(0).permutation(160).reshape(4, 40).astype(np.int32)
    k, v = normal(160, 12, 20), normal(160, 12, 24)
    k[table[0]] = v[table[1, 1:]] = v[table[2, 20], 5:] = np.nan
    arrays = normal(4, 3, 20), k, v, table, np.int32([0, 1, 245, 480])
    assert sweeps_in(planned(op, *arrays))
    np.testing.assert_allclose(op(*arrays), op.reference(*arrays), 1e-4, 1e-4, equal_nan=False)


def test_a_relative_bias_is_no_stencil():
    y = "sum(softmax(s + bias.at(n=i - j, outside='edge'), over=j) * v, over=j)"
    is_right_without_scores(swept("relative", y, {"bias": "T[n]"}), *factors(), normal(32))


def test_a_norm_of_the_result_is_left_to_another_kernel():
    is_right_without_scores(swept("normed", "o * rsqrt(mean(o * o, over=e))", o=SOFTMAX), *factors())


def test_a_small_network():
    q, k, v = factors(d=200, e=150)
    is_right_without_scores(SWEEPS["rectified"], q / 16, k, v)


@pytest.mark.parametrize("scale", [1, 1e4])
def test_weights_that_wait_for_their_row_meet_the_same_scores(scale):
    """A second kernel that rounded a score of 1e8 differently would be far above the first one's peak."""
    op, (q, k, v) = swept("squared", "sum(square(softmax(s, over=j)) * v, over=j)"), factors()
    is_right_without_scores(op, q * np.float32(scale), k * np.float32(scale), v)


def test_a_mask_that_holds_all_along_a_short_row():
    op = swept(
        "blocks", "sum(softmax(s, over=j, where=j // 16 < i // 16) * v, over=j, where=j // 16 < i // 16)"
    )
    arrays = factors(rows=33, keys=7)
    np.testing.assert_allclose(op(*arrays), op.reference(*arrays), 1e-4, 1e-4)


def test_a_mask_along_the_outputs_bounds_no_columns(run):
    op = swept("picked", "sum(relu(s) * v.at(e=pick, outside=0), over=j)", {"pick": "int32[e]"})
    arrays = *factors(rows=256, keys=256, d=16), np.arange(24, dtype=np.int32) * 2 - 9
    np.testing.assert_allclose(run(op, *arrays), op.reference(*arrays), 1e-4, 1e-3)


def test_no_benchmark_stores_its_scores():
    pytest.importorskip("torch")
    from benchmarks.attentions import ATTENTIONS

    for kind in ATTENTIONS:
        sizes, tokens = kind.shrunk().sizes, 2**13
        sizes = replace(sizes, queries=tokens if sizes.queries > 1 else 1, keys=tokens)
        op, keywords = getattr(kind.op, "func", kind.op), getattr(kind.op, "keywords", {})
        plan = planned(op, *kind.make(sizes), **keywords)
        assert sweeps_in(plan), kind.name
        assert sum(plan.scratch.values()) <= 16 * sizes.batch * sizes.heads * tokens, kind.name
