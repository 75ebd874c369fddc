"""Each op as a careful user would write it in PyTorch, and with NumPy's names for CuPy and JAX."""

import math

import torch
import torch.nn.functional as F


def _wide(x):
    return x if x.is_floating_point() else x.double()


def _flat(x, axis):
    return (x.reshape(-1), 0) if axis is None else (x, axis)


def _along(function):
    return lambda x, axis=None: function(*_flat(x, axis))


def _min_max_loc(image, mask):
    low, at_low = torch.where(mask, image, math.inf).flatten(-2).min(-1)
    high, at_high = torch.where(mask, image, -math.inf).flatten(-2).max(-1)
    return low, high, at_low, at_high


def _quantize_rows(x):
    scale = x.abs().amax(-1).float() / torch.tensor(127.0, device=x.device)
    return (x.float() / scale[..., None]).round().to(torch.int8), scale


def _add_rms_norm(x, residual, weight):
    total = x + residual
    return total, F.rms_norm(total, total.shape[-1:], weight, 1e-5)


def _masked_nanmean(x, mask):
    return torch.where(mask, x, math.nan).nanmean(-1)


def _to_tensor(image):
    planes = image.movedim(-1, -3)
    if torch.compiler.is_compiling():
        return (planes / 255).contiguous()
    return torch.div(
        planes, 255, out=torch.empty(planes.shape, device=image.device, dtype=torch.result_type(image, 1.0))
    )


def _conv2d(x, filter, bias, pad, activation):
    y = F.conv2d(x.permute(0, 3, 1, 2), filter.permute(3, 2, 0, 1), bias, padding=pad)
    return getattr(F, activation)(y).permute(0, 2, 3, 1)


TORCH = {
    "to_tensor": _to_tensor,
    "matmul": lambda a, b, bias, activation: getattr(F, activation)(a @ b + bias),
    "conv2d": _conv2d,
    "normalize_image": lambda image, mean, std: (
        (TORCH["to_tensor"](image) - mean[:, None, None]) / std[:, None, None]
    ),
    "transpose": lambda x: x.mT.contiguous(),
    "sum": _along(torch.sum),
    "mean": _along(lambda x, d: _wide(x).mean(d)),
    "var": _along(lambda x, d: _wide(x).var(d, correction=0)),
    "sum_square": _along(lambda x, d: (x if x.is_floating_point() else x.long()).square().sum(d)),
    "min": _along(torch.amin),
    "max": _along(torch.amax),
    "argmin": _along(torch.argmin),
    "argmax": _along(torch.argmax),
    "logsumexp": _along(torch.logsumexp),
    "count_nonzero": _along(torch.count_nonzero),
    "channel_sum": lambda image: image.sum(
        (-3, -2), dtype=torch.float64 if image.is_floating_point() or image.element_size() > 2 else None
    ),
    "mean_std": lambda image: torch.std_mean(image.double(), (-3, -2), correction=0)[::-1],
    "min_max": lambda image: (image.amin((-2, -1)), image.amax((-2, -1))),
    "min_max_loc": _min_max_loc,
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "log_softmax": lambda x, axis=-1: x.log_softmax(axis),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias),
    "rms_norm": lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-5),
    "cross_entropy": lambda logits, label: F.cross_entropy(logits, label, reduction="none"),
    "max_pool2d": lambda x: F.max_pool2d(_wide(x).movedim(-1, -3), 2).movedim(-3, -1).to(x.dtype),
    "nearest": lambda points, centres: torch.cdist(points, centres).argmin(-1),
    "mode": lambda x, axis=-1: x.mode(axis),
    "top_k": lambda x, count: x.topk(count),
    "cumsum": lambda x, axis=-1: x.cumsum(axis),
    "add_rms_norm": _add_rms_norm,
    "quantize_rows": _quantize_rows,
    "masked_nanmean": _masked_nanmean,
}


def numpy_like(xp):
    def softmax(x, axis=-1):
        wide = x.astype(xp.promote_types(x.dtype, "float32"))
        e = xp.exp(wide - wide.max(axis, keepdims=True))
        return (e / e.sum(axis, keepdims=True)).astype(x.dtype)

    def layer_norm(x, weight, bias):
        wide = x.astype(xp.promote_types(x.dtype, "float32"))
        centred = wide - wide.mean(-1, keepdims=True)
        return (centred / xp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * weight + bias).astype(
            x.dtype
        )

    def min_max_loc(image, mask):
        low, high = xp.where(mask, image, xp.inf), xp.where(mask, image, -xp.inf)
        return low.min(), high.max(), low.argmin(), high.argmax()

    def dense(x):
        return xp.ascontiguousarray(x) if hasattr(xp, "ascontiguousarray") else x

    def to_tensor(image):
        planes = xp.moveaxis(image, -1, -3)
        out = {"out": xp.empty(planes.shape, "float32")} if hasattr(xp, "ascontiguousarray") else {}
        return xp.divide(planes, xp.float32(255), **out)

    plain = ("sum", "mean", "var", "min", "max", "argmin", "argmax", "count_nonzero", "cumsum")
    return {name: getattr(xp, name) for name in plain} | {
        "to_tensor": to_tensor,
        "matmul": lambda a, b, bias, activation: xp.maximum(a @ b + bias, 0),
        "transpose": lambda x: dense(xp.swapaxes(x, -1, -2)),
        "channel_sum": lambda image: image.sum((-3, -2)),
        "min_max_loc": min_max_loc,
        "softmax": softmax,
        "layer_norm": layer_norm,
    }


def _mode_by_sorting(x, axis=-1):
    """The smallest of the most frequent values, and its first index. torch.mode promises neither."""
    rows = x.movedim(axis, -1).contiguous()
    ordered = rows.sort().values
    counts = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)
    values = ordered.gather(-1, counts.argmax(-1, keepdim=True))
    return values[..., 0], (rows == values).byte().argmax(-1)


def jax_only(jax):
    def mode(x, axis=-1):
        rows = jax.numpy.moveaxis(x, axis, -1)
        ordered, places = jax.numpy.sort(rows), jax.numpy.arange(rows.shape[-1])
        starts = jax.numpy.where(ordered != jax.numpy.roll(ordered, 1, -1), places, 0)
        longest = (places - jax.lax.cummax(starts, rows.ndim - 1)).argmax(-1, keepdims=True)
        values = jax.numpy.take_along_axis(ordered, longest, -1)
        return values[..., 0], (rows == values).argmax(-1)

    def conv2d(x, filter, bias, pad, activation):
        y = jax.lax.conv_general_dilated(
            x, filter, (1, 1), [(pad, pad)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return getattr(jax.nn, activation)(y + bias)

    return {"conv2d": conv2d, "mode": mode, "top_k": lambda x, count: jax.lax.top_k(x, count)}


def expected(name, tensors, keywords):
    """PyTorch's result, in enough precision to judge kgen's by."""
    if name == "mode":
        return _mode_by_sorting(*tensors, **keywords)
    if name == "top_k":
        return [part[..., : keywords["count"]] for part in tensors[0].sort(descending=True, stable=True)]
    sums = name not in (
        "to_tensor",
        "transpose",
        "quantize_rows",
        "min_max_loc",
        "min",
        "max",
        "argmin",
        "argmax",
    )
    wide = [
        t.to(torch.float64 if t.element_size() > 2 else torch.float32)
        if sums and t.is_floating_point()
        else t
        for t in tensors
    ]
    if name == "min_max_loc" and not wide[0].is_floating_point():
        wide[0] = wide[0].float()
    return TORCH[name](*wide, **keywords)
