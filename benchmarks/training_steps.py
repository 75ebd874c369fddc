"""Ops to differentiate: each as a spec, and as PyTorch spells it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kgen
from benchmarks.attentions import CAP, WINDOW, fused
from kgen import ops


@dataclass(frozen=True)
class Labels:
    count: int
    below: int


@dataclass(frozen=True)
class TrainingStep:
    name: str
    # Of the bfloat16 inputs, which all get a gradient.
    shapes: tuple[tuple[int, ...] | Labels, ...]
    op: Callable
    # None if PyTorch has no fused kernel, and would store every score.
    eager: Callable | None
    # The most time allowed, as a multiple of "floor" or "peer" (the best).
    target: tuple[float, str] | None = None
    # What `torch.compile` is given in place of `eager`.
    flex: "_Flex | None" = None
    # In norm, beside a peer that rounds each step to bfloat16.
    most_error: float = 0.02

    @property
    def title(self):
        return f"{self.name} {list(self.shapes[0])}"

    def tensors(self, device="cuda", longest=math.inf):
        def made(shape):
            if isinstance(shape, Labels):
                return torch.randint(min(shape.below, longest), [min(shape.count, longest)], device=device)
            lengths = [min(length, longest) for length in shape]
            return torch.randn(lengths, device=device, dtype=torch.bfloat16, requires_grad=True)

        torch.manual_seed(0)
        return [*map(made, self.shapes)]


def both_ways(forward, grad_y, *inputs):
    """The result, and the gradient of each float input."""
    y = forward(*inputs)
    return y.detach(), *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], grad_y.to(y.dtype))


def _spec(inputs, result, params=None, sizes=None, **compute):
    tables = {"types": {"T": "floats"}, "params": params or {}, "sizes": sizes or {}}
    return kgen.define("layer", inputs=inputs, outputs={"y": result}, compute=compute, **tables)


def _channels_last(function):
    """For images in NHWC, and filters as `conv2d` takes them."""

    def run(x, *more):
        more = [w.permute(3, 2, 0, 1) if w.dim() == 4 else w for w in more]
        return function(x.permute(0, 3, 1, 2), *more).permute(0, 2, 3, 1)

    return run


def _convolution(name, x, filter, stride=1, groups=1):
    pad = filter[0] // 2
    op = partial(ops.conv2d, stride=stride, pad=pad, groups=groups)
    peer = _channels_last(partial(F.conv2d, stride=stride, padding=pad, groups=groups))
    return TrainingStep(f"conv2d, {name}", (x, filter), op, peer)


def _attention(name, depth, target, score, *, causal=False, keep=None, change=None):
    """With `keep` or `change`, only FlexAttention is a peer."""
    inputs = {"q": "T[b, h, i, d]", "k": "T[b, h, j, d]", "v": "T[b, h, j, e]"}
    s, y = "sum(q * k, over=d) / sqrt(size(d))", f"sum(T(softmax({score}, over=j)) * v, over=j)"
    eager = None if keep or change else partial(fused, SDPBackend.CUDNN_ATTENTION, causal=causal)
    keep = keep or (_is_earlier if causal else None)
    shapes, op = ((2, 16, 4096, depth),) * 3, _spec(inputs, "T[b, h, i, e]", s=s, y=y)
    return TrainingStep(name, shapes, op, eager, (target, "peer"), _Flex(keep, change))


@dataclass(frozen=True)
class _Flex:
    keep: Callable | None
    change: Callable | None

    def compiled(self, query, *_):
        """The block mask is made once, outside the time."""
        blocks = self.keep and create_block_mask(self.keep, None, None, *[query.shape[2]] * 2, query.device)
        return torch.compile(partial(flex_attention, score_mod=self.change, block_mask=blocks), dynamic=False)


def compiled(step, tensors):
    return step.flex.compiled(*tensors) if step.flex else torch.compile(step.eager, dynamic=False)


def _is_earlier(b, h, i, j):
    return j <= i


ROWS, WIDTH = (32768, 4096), (4096,)
LINEAR = ((8192, 4096), (4096, 4096), WIDTH)
IMAGES = (64, 56, 56, 128)

STEPS = [
    TrainingStep("rms_norm", (ROWS, WIDTH), ops.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), (1.4, "floor")),
    TrainingStep("layer_norm", (ROWS, WIDTH, WIDTH), ops.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), (1.4, "floor")),
    TrainingStep("softmax", (ROWS,), ops.softmax, lambda x: x.softmax(-1), (1.35, "floor")),
    TrainingStep("cross_entropy", ((4096, 128256), Labels(4096, 128256)), ops.cross_entropy, partial(F.cross_entropy, reduction="none"), (1.62, "floor")),
    TrainingStep("SwiGLU", ((8192, 14336),) * 2, _spec({"a": "T[n, k]", "b": "T[n, k]"}, "T[n, k]", y="silu(a) * b"), lambda a, b: F.silu(a) * b, (1.42, "floor")),
    TrainingStep(
        "embedding", ((32000, 4096), Labels(32768, 32000)),
        _spec({"table": "T[v, d]", "ids": "int64[n]"}, "T[n, d]", y="table.at(v=ids, outside=0)"),
        lambda table, ids: F.embedding(ids, table), (1.4, "floor"),
    ),
    # PyTorch gives all of a tie's gradient to its first element.
    TrainingStep("max_pool2d", ((256, 112, 112, 64),), ops.max_pool2d, _channels_last(partial(F.max_pool2d, kernel_size=2)), (1.55, "floor"), most_error=0.15),
    TrainingStep("max_pool2d, 3 x 3 by 2", ((256, 113, 113, 64),), partial(ops.max_pool2d, window=3), _channels_last(partial(F.max_pool2d, kernel_size=3, stride=2)), most_error=0.15),
    TrainingStep("linear and GELU", LINEAR, partial(ops.matmul, activation="gelu"), lambda x, w, b: F.gelu(torch.addmm(b, x, w)), (1, "peer")),
    TrainingStep(
        "linear and `where(z > 0, z, 0)`", LINEAR,
        _spec({"x": "T[m, k]", "w": "T[k, n]", "b": "T[n]"}, "T[m, n]", z="sum(x * w, over=k) + b", y="where(z > 0, z, 0)"),
        lambda x, w, b: torch.addmm(b, x, w).relu(), most_error=0.06,
    ),
    TrainingStep(
        "linear and cross entropy", ((8192, 2048), (65536, 2048), Labels(8192, 65536)),
        _spec({"x": "T[n, d]", "w": "T[v, d]", "label": "int64[n]"}, "T[]", z="sum(x * w, over=d)", y="mean(logsumexp(z, over=v) - z.at(v=label, outside=nan), over=n)"),
        lambda x, w, label: F.cross_entropy(x @ w.T, label), (1.4, "peer"), most_error=0.1,
    ),
    TrainingStep(
        "conv2d and ReLU", (IMAGES, (3, 3, 128, 128), (128,)), partial(ops.conv2d, pad=1, activation="relu"),
        _channels_last(lambda x, w, b: F.conv2d(x, w, b, padding=1).relu()), (1, "peer"), most_error=0.06,
    ),
    _convolution("stride 2", IMAGES, (3, 3, 128, 256), stride=2),
    _convolution("7 x 7 stem", (64, 224, 224, 3), (7, 7, 3, 64), stride=2),
    _convolution("32 groups", (64, 56, 56, 256), (3, 3, 8, 256), groups=32),
    _convolution("depthwise 3 x 3", IMAGES, (3, 3, 1, 128), groups=128),
    _convolution("depthwise 7 x 7", IMAGES, (7, 7, 1, 128), groups=128),
    TrainingStep(
        "convolution in NCHW", ((64, 128, 56, 56), (128, 128, 3, 3)),
        _spec({"x": "T[n, c, h, w]", "f": "T[o, c, r, s]"}, "T[n, o, h, w]", y="sum(x.at(h=h + r - 1, w=w + s - 1, outside=0) * f, over=(c, r, s))"),
        partial(F.conv2d, padding=1),
    ),
    *(_attention("attention", depth, 1.15, "s") for depth in (64, 128)),
    *(_attention("attention, causal", depth, 1.15, "where(j <= i, s, -inf)", causal=True) for depth in (64, 128)),
    _attention(f"attention, window of {WINDOW}", 128, 0.8, f"where(0 <= i - j < {WINDOW}, s, -inf)", keep=lambda b, h, i, j: (j <= i) & (i - j < WINDOW)),
    _attention("attention, causal and capped", 128, 0.6, f"where(j <= i, {CAP} * tanh(s / {CAP}), -inf)", causal=True, change=lambda s, *_: CAP * torch.tanh(s / CAP)),
]  # fmt: skip
