"""The CPU target beside NumPy, for every stock map and reduction. This needs no GPU."""

import os
import timeit
from functools import partial

import numpy as np

import kgen

RANDOM = np.random.default_rng(0)


def _softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    e /= e.sum(axis, keepdims=True)
    return e


def _logsumexp(x, axis, keepdims=False):
    peak = x.max(axis, keepdims=True)
    total = peak + np.log(np.exp(x - peak).sum(axis, keepdims=True))
    return total if keepdims else total.squeeze(axis)


def _to_tensor(image):
    planes = np.moveaxis(image, -1, -3)
    return np.divide(planes, np.float32(255), out=np.empty(planes.shape, np.float32))


def _rms_norm(x):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5)


def _min_max_loc(image):
    low, high = image.argmin(), image.argmax()
    return image.flat[low], image.flat[high], low, high


def _max_pool2d(x):
    rows = np.maximum(x[:, ::2], x[:, 1::2])
    return np.maximum(rows[:, :, ::2], rows[:, :, 1::2])


ALONG_AXIS = {
    **{
        name: getattr(np, name)
        for name in ("sum", "mean", "prod", "var", "min", "max", "argmin", "argmax", "count_nonzero")
    },
    "sum_square": lambda x, axis: np.square(x, dtype=x.dtype if x.dtype.kind == "f" else int).sum(axis),
    "logsumexp": _logsumexp,
    "softmax": _softmax,
    "log_softmax": lambda x, axis: x - _logsumexp(x, axis, keepdims=True),
}


def cases():
    """Each has an op's name, its arguments and keywords, and NumPy's way."""
    floats, images = (
        RANDOM.standard_normal((4096, 4096), np.float32),
        RANDOM.integers(256, size=(16, 512, 512, 3), dtype=np.uint8),
    )
    octets, stats = RANDOM.integers(256, size=(8192, 4096), dtype=np.uint8), np.float32([0.5, 0.4, 0.3])
    for name, function in ALONG_AXIS.items():
        for x in [
            floats,
            floats[:2048].astype(np.float64),
            *[octets] * ("soft" not in name and "log" not in name),
        ]:
            for axis in (0, 1, *[None] * ("soft" not in name)):
                yield name, [x], {"axis": axis}, function
    yield "to_tensor", [images], {}, _to_tensor
    yield (
        "normalize_image",
        [images, stats, stats],
        {},
        lambda x, m, s: (_to_tensor(x) - m[:, None, None]) / s[:, None, None],
    )
    yield "channel_sum", [images], {}, lambda x: x.sum((1, 2))
    yield "mean_std", [images], {}, lambda x: (x.mean((1, 2)), x.std((1, 2)))
    yield "max_pool2d", [floats.reshape(16, 128, 128, 64)], {}, _max_pool2d
    yield "quantized_reduce", [octets], {"axis": 1}, lambda x, axis: np.clip(x.sum(axis), 0, 255)
    yield "layer_norm", [floats], {}, lambda x: _rms_norm(x - x.mean(-1, keepdims=True))
    yield "rms_norm", [floats], {}, _rms_norm
    yield (
        "cross_entropy",
        [floats, np.arange(4096)],
        {},
        lambda x, at: _logsumexp(x, 1) - x[np.arange(4096), at],
    )
    points = floats.reshape(-1, 16)
    yield (
        "nearest",
        [points[:16384], points[-64:]],
        {},
        lambda p, c: np.square(p[:, None] - c).sum(-1).argmin(-1),
    )
    for x in (floats, octets):
        yield "transpose", [x], {}, lambda x: x.T.copy()
        yield "min_max", [x], {}, lambda x: (x.min(), x.max())
        yield "min_max_loc", [x], {}, _min_max_loc


def _milliseconds(call):
    return min(timeit.repeat(call, number=1, repeat=5)) * 1e3


def run(only):
    print(
        f"{os.cpu_count()} cores, in milliseconds\n\n"
        "| workload | kgen | NumPy | kgen / NumPy |\n| --- | --: | --: | --: |"
    )
    for name, arrays, keywords, function in cases():
        title = " ".join(
            [
                name,
                str(arrays[0].dtype),
                str(list(arrays[0].shape)),
                *(f"{k}={v}" for k, v in keywords.items()),
            ]
        )
        if only not in title:
            continue
        calls = [partial(call, *arrays, **keywords) for call in (getattr(kgen.ops, name), function)]
        with np.errstate(all="ignore"):
            if name != "prod":  # Whether it underflows or overflows depends on the order.
                np.testing.assert_allclose(
                    *(np.asarray(call(), float) for call in calls), 1e-3, 1e-2, err_msg=title
                )
            ours, theirs = map(_milliseconds, calls)
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)
