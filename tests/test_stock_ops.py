"""Each stock op passes its check, and agrees with NumPy that was written without looking at the spec."""

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import kgen
from kgen.dtypes import convert, from_numpy
from kgen.verify.check import EXAMPLES
from tests.helpers import STOCK, only_in_long_runs


def wide(x):
    return x.astype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind, np.float64))


def real(x):
    return x.astype(np.float64)


def along(function, convert=np.asarray):
    return lambda x, axis=None, keepdims=False: function(convert(x), axis=axis, keepdims=keepdims)


def flat_along(function):
    """NumPy's functions that take one axis, over several in C order."""

    def reduced(x, axis, keepdims):
        axes = sorted(
            np.lib.array_utils.normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
        )
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        result = function(moved.reshape(*moved.shape[: x.ndim - len(axes)], -1))
        return np.expand_dims(result, axes) if keepdims else result

    return reduced


def selected(image, mask, channels):
    mask = np.asarray(True if mask is None else mask) != 0
    return np.broadcast_arrays(image, mask[..., None] if channels else mask)


def channel_sum(image, mask=None, measure="identity"):
    image, mask = selected(
        image.astype(np.int64 if image.dtype.kind in "iu" and image.itemsize < 4 else float), mask, True
    )
    return {"identity": image, "abs": abs(image), "square": image**2}[measure].sum((-3, -2), where=mask)


def mean_std(image, mask=None):
    image, mask = selected(real(image), mask, True)
    return image.mean((-3, -2), where=mask), image.std((-3, -2), where=mask)


def min_max_loc(image, mask=None):
    image, mask = selected(image, mask, False)
    results = [np.full(image.shape[:-2], *fill) for fill in [(0, image.dtype)] * 2 + [(-1, int)] * 2]
    for at in np.ndindex(image.shape[:-2]):
        places, values = np.flatnonzero(mask[at]), image[at][mask[at]]
        if values.size:
            found = values.min(), values.max(), places[values.argmin()], places[values.argmax()]
            for result, value in zip(results, found, strict=True):
                result[at] = value
    return results


def quantized_reduce(x, op="sum", zero_point=0, axis=None, keepdims=False):
    values = real(x) - zero_point
    result = getattr(np, op)(values, axis=axis, keepdims=keepdims)
    result = np.where((op == "prod") & (values == 0).any(axis, keepdims=keepdims), 0, result)
    return np.clip(
        np.nan_to_num(np.rint(result) + zero_point * ~np.isnan(result)),
        np.iinfo(x.dtype).min,
        np.iinfo(x.dtype).max,
    )


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def rms_norm(x, weight=1, eps=1e-5):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def cross_entropy(logits, label):
    hit = np.arange(logits.shape[-1]) == label[..., None]
    return np.where(hit.any(-1), -np.where(hit, log_softmax(logits), 0).sum(-1), np.nan)


def max_pool2d(x, window=(2, 2), stride=(2, 2)):
    if x.shape[-3] < window[0] or x.shape[-2] < window[1]:
        lengths = [(n - w) // s + 1 for n, w, s in zip(x.shape[-3:-1], window, stride, strict=True)]
        return np.zeros((*x.shape[:-3], *lengths, x.shape[-1]), x.dtype)
    return sliding_window_view(x, window, (-3, -2))[..., :: stride[0], :: stride[1], :, :, :].max((-2, -1))


def nearest(points, centres):
    differences = wide(points[..., None, :]) - wide(centres)
    squares = (differences**2).sum(-1)
    return (squares.astype(np.int64) if points.dtype.kind == "u" and points.itemsize < 8 else squares).argmin(
        -1
    )


def flat_rows(x, axis):
    axes = sorted(np.lib.array_utils.normalize_axis_tuple(axis, x.ndim))
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], -1), axes, moved.shape


def in_place(function):
    def along_axis(x, axis=-1):
        rows, axes, shape = flat_rows(x, axis)
        return np.moveaxis(function(rows).reshape(shape), range(-len(axes), 0), axes)

    return along_axis


def mode(x, axis=-1, keepdims=False):
    def index(row):
        _, firsts, counts = np.unique(row, return_index=True, return_counts=True)
        return firsts[counts.argmax()]

    def indices(rows):
        return np.apply_along_axis(index, -1, rows)

    def values(rows):
        return np.take_along_axis(rows, indices(rows)[..., None], -1)[..., 0]

    return [flat_along(function)(x, axis, keepdims) for function in (values, indices)]


def top_k(x, count=1, axis=-1):
    rows, axes, _ = flat_rows(x, axis)
    ranks = np.unique(rows, return_inverse=True)[1].reshape(rows.shape)
    indices = np.argsort(-ranks, stable=True)[..., :count]
    return [
        np.moveaxis(a, -1, axes[0] if axes else -1) for a in (np.take_along_axis(rows, indices, -1), indices)
    ]


ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.where(x < 0, 0.01 * x, x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "sigmoid": scipy.special.expit,
    "silu": lambda x: x * scipy.special.expit(x),
    "gelu": lambda x: x * scipy.special.ndtr(x),
}


def layer(x, total, bias, activation):
    if x.dtype.kind not in "iu":
        return ACTIVATIONS[activation](total + bias)
    total = total.astype(np.uint64 if x.dtype == np.uint64 else np.int64)
    result, dtype = (
        ACTIVATIONS[activation](total + np.asarray(bias, total.dtype)),
        {1: np.int32, 2: np.int64}.get(x.itemsize, x.dtype),
    )
    return convert(result, from_numpy(np.dtype(dtype)))


def matmul(a, b, bias=0, activation="identity"):
    return layer(a, wide(a) @ wide(b), bias, activation)


def conv2d(
    x, filter, bias=0, stride=(1, 1), pad=(0, 0), dilation=(1, 1), same=False, activation="identity", groups=1
):
    edges, places = [], []
    for length, taps, step, edge, apart in zip(
        x.shape[-3:-1], filter.shape[:2], stride, pad, dilation, strict=True
    ):
        span = (taps - 1) * apart + 1
        places.append(-(-length // step) if same else (length + 2 * edge - span) // step + 1)
        total = max((places[-1] - 1) * step + span - length, 0)
        edges.append((total // 2, total - total // 2) if same else (edge, edge))
    padded = np.pad(wide(x), [(0, 0)] * (x.ndim - 3) + edges + [(0, 0)])
    total = np.zeros((*x.shape[:-3], *places, filter.shape[-1]), padded.dtype)
    for r, s in np.ndindex(filter.shape[:2]):
        taken = padded[..., r * dilation[0] :: stride[0], s * dilation[1] :: stride[1], :]
        shares = np.split(taken[..., : places[0], : places[1], :], groups, -1)
        total += np.concatenate([*map(np.matmul, shares, np.split(wide(filter[r, s]), groups, -1))], -1)
    return layer(x, total, bias, activation)


def attention(query, key, value, mask=True, bias=0, causal=False, offset=0, window=0, softcap=0, scale=0):
    key, value = (np.repeat(real(x), query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = real(query) @ key.swapaxes(-1, -2) * (scale or 1 / np.sqrt(query.shape[-1]))
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + np.float64(bias)
    counts = np.tri(*scores.shape[-2:], offset, bool) | (not causal)
    if window:
        counts &= ~np.tri(*scores.shape[-2:], offset - window, bool)
    scores, counts = np.broadcast_arrays(scores, counts & (np.asarray(mask) != 0))
    weights = np.exp(scores - scores.max(-1, keepdims=True, where=counts, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True, where=counts)
    return np.where(counts[..., None], weights[..., None] * value[..., None, :, :], 0).sum(-2)


NUMPY = {
    "attention": attention,
    "matmul": matmul,
    "conv2d": conv2d,
    "mode": mode,
    "median": lambda x, axis=-1, keepdims=False: np.median(real(x), axis, keepdims=keepdims),
    "sort": in_place(np.sort),
    "top_k": top_k,
    "cumsum": in_place(lambda x: wide(x).cumsum(-1)),
    "to_tensor": lambda image: np.moveaxis(image, -1, -3) / 255,
    "normalize_image": lambda image, mean, std, dtype=None: np.moveaxis((image / 255 - mean) / std, -1, -3),
    "transpose": lambda x: np.swapaxes(x, -1, -2),
    "sum": along(np.sum, wide),
    "prod": along(np.prod, wide),
    "sum_square": along(np.sum, lambda x: wide(x) ** 2),
    "mean": along(np.mean, real),
    "var": along(np.var, real),
    "min": along(np.min),
    "max": along(np.max),
    "argmin": along(flat_along(lambda x: x.argmin(-1))),
    "argmax": along(flat_along(lambda x: x.argmax(-1))),
    "logsumexp": along(flat_along(lambda x: scipy.special.logsumexp(x, -1)), real),
    "count_nonzero": along(np.count_nonzero),
    "quantized_reduce": quantized_reduce,
    "channel_sum": channel_sum,
    "mean_std": mean_std,
    "min_max": lambda image, mask=None: min_max_loc(image, mask)[:2],
    "min_max_loc": min_max_loc,
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "log_softmax": log_softmax,
    "layer_norm": lambda x, weight=1, bias=0, eps=1e-5: (
        rms_norm(x - x.mean(-1, keepdims=True), weight, eps) + bias
    ),
    "rms_norm": rms_norm,
    "cross_entropy": cross_entropy,
    "max_pool2d": max_pool2d,
    "nearest": nearest,
}


@pytest.mark.parametrize("name", STOCK)
def test_agrees_with_independent_numpy(name):
    assert kgen.check(getattr(kgen.ops, name), NUMPY[name], device="emulator", examples=100).elements > 0


@pytest.mark.parametrize("name", STOCK)
def test_passes_its_check(name, device, pytestconfig):
    is_long = pytestconfig.getoption("hypothesis_profile") == "long"
    examples = EXAMPLES if is_long else {"emulator": 60, "gpu": 150}[device]
    assert kgen.check(getattr(kgen.ops, name), device=device, examples=examples, seed=1).elements > 0


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.float16, np.float64])
@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "min", "argmax", "count_nonzero"])
def test_result_dtypes_are_numpys(name, dtype):
    x = np.ones((2, 2), dtype)
    assert getattr(kgen.ops, name).reference(x, 0).dtype == getattr(np, name)(x, 0).dtype


def test_quantized_reduce_dequantizes_first():
    x = np.uint8([[12, 14, 18], [9, 10, 200]])
    for op in ("sum", "mean", "prod", "min", "max"):
        expected = np.clip(np.rint(getattr(np, op)((x - 10.0) * 0.5, axis=1) / 0.5) + 10, 0, 255)
        np.testing.assert_array_equal(kgen.ops.quantized_reduce(x, op, 0.5, 10, axis=1), expected)


@only_in_long_runs
@pytest.mark.parametrize("name", [name for name in STOCK if name != "quantized_reduce"])
def test_its_gradient_passes_its_check(name, device):
    assert kgen.check(getattr(kgen.ops, name).backward(), device=device, seed=1).elements > 0
