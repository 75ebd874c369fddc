"""The stock `attention`, beside a loop over queries in float64 and beside PyTorch."""

import numpy as np
import pytest

import kgen
from kgen.dtypes import DTYPES, convert
from kgen.ops import attention

TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2e-2}


def looped(query, key, value, mask=True, bias=0, causal=False, offset=0, window=0, softcap=0, scale=0):
    """For arrays of four dimensions."""
    query, key, value = (x.astype(np.float64) for x in (query, key, value))
    (batch, heads, rows, depth), (_, shared, keys, width) = query.shape, value.shape
    mask, bias = (np.broadcast_to(x, (batch, heads, rows, keys)) for x in (mask, np.float64(bias)))
    y = np.zeros((batch, heads, rows, width))
    for b, h, i in np.ndindex(batch, heads, rows):
        first, last = i + offset - window + 1 if window else 0, i + offset if causal else keys
        seen, own = [j for j in range(keys) if first <= j <= last and mask[b, h, i, j]], h * shared // heads
        if seen:
            scores = key[b, own, seen] @ query[b, h, i] * (scale or depth**-0.5)
            scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias[b, h, i, seen]
            weights = np.exp(scores - scores.max())
            y[b, h, i] = weights @ value[b, own, seen] / weights.sum()
    return y


def normal(*shape, dtype="float32", seed=0):
    return convert(np.random.default_rng([seed, *shape]).standard_normal(shape), DTYPES[dtype])


def inputs(dtype="float32", heads=4, shared=2, rows=19, keys=37, d=16, e=16):
    shapes = (heads, rows, d), (shared, keys, d), (shared, keys, e)
    return [normal(2, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def agrees(run, arrays, **keywords):
    y, dtype = run(attention, *arrays, **keywords), arrays[0].dtype
    assert y.dtype == dtype
    expected, tolerance = looped(*arrays, **keywords), TOLERANCES[dtype.name]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(y.astype(np.float64), expected, tolerance, tolerance, strict=True)
    return y


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_each_dtype(run, dtype):
    agrees(run, inputs(dtype, heads=2, rows=70, keys=150), causal=True, offset=80)


@pytest.mark.parametrize(
    "keywords",
    [
        {"causal": True, "offset": -5},
        {"causal": True, "offset": 18, "window": 7},
        {"window": 3, "offset": 25},
        {"softcap": 1.5, "scale": 0.7, "bias": normal(19, 37)},
        {"scale": -0.3},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_params(run, keywords):
    agrees(run, inputs("float16"), **keywords)


@pytest.mark.parametrize(
    "lengths",
    [{"d": 24, "e": 7}, {"d": 5, "e": 40, "heads": 3, "shared": 1}, {"rows": 1, "keys": 700}],
    ids=str,
)
def test_lengths(run, lengths):
    agrees(run, inputs("bfloat16", **lengths))


@pytest.mark.parametrize(
    "shape", [(), (37,), (19, 1), (4, 1, 37), (1, 19, 37), (2, 1, 1, 37), (2, 4, 19, 37)]
)
def test_a_mask_and_a_bias_broadcast(shape):
    mask, bias = np.asarray(normal(*shape, seed=1) > -1), np.asarray(normal(*shape, dtype="float16"))
    agrees(lambda op, *args, **keywords: op(*args, **keywords), inputs(), mask=mask, bias=bias)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_is_masked_never_counts(run, dtype):
    query, key, value = inputs(dtype)
    mask, bias = normal(19, 37) > 0, normal(19, 37, seed=1)
    mask[:, 3::5], mask[7] = False, False
    key[..., 3::10, :], value[..., 3::5, 1], value[..., 3::5, 2], bias[~mask] = np.nan, np.nan, np.inf, np.nan
    assert not agrees(run, [query, key, value], mask=mask, bias=bias)[:, :, 7].any()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_nan_spoils_only_the_queries_that_see_it(run, dtype):
    query, key, value = inputs(dtype)
    value[..., 11, 2] = key[..., 15, 0] = np.nan
    i, e = np.ogrid[:19, :16]
    assert (
        np.isnan(run(attention, query, key, value, causal=True)) == (i >= 15) | (i >= 11) & (e == 2)
    ).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("level", [1e4, -1e4])
def test_large_scores(run, dtype, level):
    query, key, value = (np.round(x) for x in inputs(dtype))
    query[..., 0], key[..., 0] = 400, level / 100
    y, tolerance = run(attention, query, key, value), max(TOLERANCES[dtype], 2e-3)
    np.testing.assert_allclose(y, looped(query, key, value), tolerance, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("lowest", [-1e30, np.finfo(np.float32).min])
def test_a_row_under_a_huge_bias_is_the_mean(run, dtype, lowest):
    agrees(run, inputs(dtype), bias=np.where(np.tri(19, 37, -1), 0, lowest).astype(np.float32))


@pytest.mark.parametrize("empty", ["heads", "rows", "keys", "e"])
def test_empty_lengths(run, empty):
    agrees(run, inputs(**{empty: 0}), causal=True)


def test_batches_broadcast(run):
    query, key, value = inputs()
    expected = looped(query, *(np.broadcast_to(x[0], x.shape) for x in (key, value)))
    np.testing.assert_allclose(run(attention, query, key[0], value[:1]), expected, atol=2e-5)


def test_it_is_pytorchs():
    torch = pytest.importorskip("torch")
    query, key, value, bias = map(torch.from_numpy, [*inputs(e=24), normal(4, 19, 37)])
    fused = torch.nn.functional.scaled_dot_product_attention
    for ours, theirs in [
        ({"causal": True}, {"is_causal": True}),
        ({"mask": bias > 0, "scale": 0.5}, {"attn_mask": bias > 0, "scale": 0.5}),
        ({"bias": bias}, {"attn_mask": bias}),
    ]:
        expected = fused(query, key, value, enable_gqa=True, **theirs)
        torch.testing.assert_close(attention(query, key, value, **ours), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": normal(2, 3, 19, 16)}, "`query` needs a multiple of 2"),
        ({"query": normal(19, 16)}, "`query` .* at least 3 dimensions"),
        ({"key": normal(2, 2, 37, 8)}, "`key` needs length 16 along `d`"),
        ({"value": normal(2, 2, 36, 16)}, "`value` needs length 37 along `j`"),
        ({"value": normal(2, 2, 37, 16, dtype="float16")}, "`value` takes float32, as `query` is"),
        ({"mask": normal(19, 37)}, "`mask` takes bool"),
        ({"mask": normal(2, 19, 37) > 0}, "`mask` needs length 4"),
        ({"bias": normal(37, 19)}, "`bias` needs length 19 along `i`"),
        ({"window": 1.5}, "`window` takes an integer"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(kgen.CallError, match=message):
        attention(**dict(zip(("query", "key", "value"), inputs(), strict=True)) | change)
