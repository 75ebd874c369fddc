"""Ops that users write and that no kernel was tuned for: each as a spec, and as PyTorch spells it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import kgen


@dataclass(frozen=True)
class Everyday:
    name: str
    inputs: str
    result: str
    compute: dict
    # For each axis, its length in a small call and in a large one.
    lengths: dict
    eager: Callable
    tables: dict = field(default_factory=dict)
    # For each input of indices, the axis that they index.
    indices: dict = field(default_factory=dict)
    trains: bool = False

    @property
    def declared(self):
        return dict(re.findall(r"(\w+): (\w+\[.*?\])", self.inputs))

    def op(self, size):
        """An axis that no input has gets its length here."""
        unseen = {
            axis: own[size]
            for axis, own in self.lengths.items()
            if not re.search(rf"[\[( ]{axis}[\]),]", self.inputs)
        }
        tables = self.tables | {"sizes": unseen | self.tables.get("sizes", {})}
        return kgen.define(
            "everyday", inputs=self.declared, outputs={"y": self.result}, compute=self.compute, **tables
        )

    def tensors(self, size, device):
        def made(name, text):
            dtype, axes = (
                getattr(torch, text.partition("[")[0]),
                re.findall(r"\([^)]*\)|\w+", text.partition("[")[2]),
            )
            shape = [math.prod(self.lengths[axis][size] for axis in re.findall(r"\w+", own)) for own in axes]
            if dtype.is_floating_point:
                return torch.randn(shape, device=device).to(dtype)
            below = (
                self.lengths[self.indices[name]][size]
                if name in self.indices
                else 128 * (1 + (dtype is torch.uint8))
            )
            return torch.randint(below, shape, device=device, dtype=dtype)

        torch.manual_seed(0)
        return [made(*item) for item in self.declared.items()]


def _attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)


def _focal(x, label):
    chosen = x.float().log_softmax(1).gather(1, label[:, None])[:, 0]
    return -((1 - chosen.exp()) ** 2) * chosen


def _segment_mean(x, owner, like):
    totals = x.new_zeros(len(like), x.shape[1]).index_add(0, owner, x)
    return (
        totals
        / like.new_zeros(len(like)).index_add(0, owner, like.new_ones(len(owner))).clamp(min=1)[:, None]
    )


def _windowed(image, pad, *steps):
    padded = F.pad(image[:, None], [pad] * 4, mode="replicate")
    for step in steps:
        padded = step(padded)
    return padded[:, 0]


def _local_contrast(x):
    mean, squares = (_windowed(own, 4, lambda v: F.avg_pool2d(v, 9, 1)) for own in (x, x * x))
    return (x - mean) * (squares - mean * mean + 0.1).rsqrt()


def _mixed(x, w, bias):
    return F.silu(F.conv1d(F.pad(x.mT, (w.shape[1] - 1, 0)), w[:, None], bias, groups=len(w))).mT.contiguous()


_SCORES = "sum(q * k, over=d) / sqrt(size(d))"
_HEADS = "q: bfloat16[b, (kv, g), i, d], k: bfloat16[b, kv, j, d], v: bfloat16[b, kv, j, e]"
_ATTENDED, _PLAIN = (
    "bfloat16[b, (kv, g), i, e]",
    {"y": f"sum(bfloat16(softmax({_SCORES}, over=j)) * v, over=j)"},
)
_IMAGES = {"n": (1, 9), "h": (121, 1203), "w": (163, 1601)}

EVERYDAY = [
    Everyday(
        "group norm and SiLU", "x: float16[n, (g, c), h, w], gain: float16[(g, c)], bias: float16[(g, c)]", "float16[n, (g, c), h, w]",
        {"y": "silu((x - mean(x, over=(c, h, w))) / sqrt(var(x, over=(c, h, w)) + 1e-5) * gain + bias)"},
        {"n": (2, 24), "g": (32, 32), "c": (2, 10), "h": (12, 88), "w": (20, 72)},
        lambda x, gain, bias: F.silu(F.group_norm(x, 32, gain, bias)), {"sizes": {"g": 32}}, trains=True,
    ),
    Everyday(
        "batch norm, channels last", "x: bfloat16[n, c], gain: float32[c], bias: float32[c]", "bfloat16[n, c]",
        {"y": "relu((x - mean(x, over=n)) * rsqrt(var(x, over=n) + 1e-5) * gain + bias)"}, {"n": (392, 301056), "c": (96, 192)},
        lambda x, gain, bias: F.batch_norm(x, None, None, gain, bias, True).relu(), trains=True,
    ),
    Everyday(
        "cosine of rows", "a: float32[n, k], b: float32[n, k]", "float32[n]",
        {"y": "sum(a * b, over=k) / sqrt(sum(a * a, over=k) * sum(b * b, over=k))"}, {"n": (70, 150001), "k": (300, 300)},
        F.cosine_similarity, trains=True,
    ),
    Everyday(
        "distillation loss", "s: bfloat16[n, v], t: bfloat16[n, v]", "float32[n]",
        {"y": "sum(softmax(t / 2, over=v) * (log_softmax(t / 2, over=v) - log_softmax(s / 2, over=v)), over=v)"}, {"n": (8, 1500), "v": (1000, 50304)},
        lambda s, t: F.kl_div((s.float() / 2).log_softmax(1), (t.float() / 2).log_softmax(1), reduction="none", log_target=True).sum(1), trains=True,
    ),
    Everyday(
        "focal loss", "x: float16[n, c], label: int64[n]", "float32[n]",
        {"chosen": "log_softmax(x, over=c).at(c=label, outside=0)", "y": "-(1 - exp(chosen)) ** 2 * chosen"}, {"n": (500, 900000), "c": (81, 81)},
        _focal, indices={"label": "c"}, trains=True,
    ),
    Everyday(
        "pixel shuffle", "x: float16[n, (c, r, s), h, w]", "float16[n, c, (h, r), (w, s)]", {"y": "x"},
        {"n": (1, 6), "c": (3, 48), "r": (2, 2), "s": (2, 2), "h": (45, 270), "w": (60, 250)}, lambda x: F.pixel_shuffle(x, 2), {"sizes": {"r": 2, "s": 2}},
    ),
    Everyday(
        "linear, bias and residual", "x: bfloat16[m, k], w: bfloat16[n, k], bias: bfloat16[n], skip: bfloat16[m, n]", "bfloat16[m, n]",
        {"y": "sum(x * w, over=k) + bias + skip"}, {"m": (50, 6001), "k": (384, 3072), "n": (384, 1152)},
        lambda x, w, bias, skip: F.linear(x, w, bias) + skip, trains=True,
    ),
    Everyday(
        "low-rank adapter", "x: bfloat16[m, k], w: bfloat16[n, k], down: bfloat16[r, k], up: bfloat16[n, r]", "bfloat16[m, n]",
        {"y": "sum(x * w, over=k) + sum(bfloat16(sum(x * down, over=k)) * up, over=r)"}, {"m": (7, 3000), "k": (512, 2560), "n": (512, 2560), "r": (16, 16)},
        lambda x, w, down, up: torch.addmm(x @ w.T, x @ down.T, up.T), trains=True,
    ),
    Everyday(
        "8-bit weights", "x: float16[m, k], w: int8[n, k], scale: float16[n]", "float16[m, n]", {"y": "sum(x * w, over=k) * scale / 4096"},
        {"m": (1, 6), "k": (768, 5120), "n": (768, 27648)}, lambda x, w, scale: x / 4096 @ w.half().T * scale,
    ),
    Everyday(
        "covariance", "x: float32[n, c]", "float32[c, d]",
        {"z": "x - mean(x, over=n)", "y": "sum(z * z.at(c=d), over=n) / (size(n) - 1)"}, {"n": (400, 500000), "c": (20, 100), "d": (20, 100)}, lambda x: x.T.cov(),
    ),
    Everyday(
        "Gaussian kernel sum", "a: float32[i, d], b: float32[j, d], w: float32[j]", "float32[i]",
        {"y": "sum(exp(-sum(square(a - b), over=d)) * w, over=j)"}, {"i": (300, 12000), "j": (200, 9000), "d": (3, 3)},
        lambda a, b, w: ((-(a[:, None] - b).square().sum(2)).exp() * w).sum(1), trains=True,
    ),
    Everyday(
        "causal attention, heads of 96", _HEADS, _ATTENDED, {"y": f"sum(bfloat16(softmax({_SCORES}, over=j, where=j <= i)) * v, over=j, where=j <= i)"},
        {"b": (1, 3), "kv": (2, 4), "g": (2, 6), "i": (70, 2900), "j": (70, 2900), "d": (96, 96), "e": (96, 96)},
        lambda *x: _attend(*x, is_causal=True), trains=True,
    ),
    Everyday(
        "attention to 77 keys", _HEADS, _ATTENDED, _PLAIN,
        {"b": (2, 12), "kv": (8, 10), "g": (1, 1), "i": (64, 4096), "j": (77, 77), "d": (64, 64), "e": (64, 64)}, _attend, trains=True,
    ),
    Everyday(
        "attention in 197 patches", _HEADS, _ATTENDED, _PLAIN,
        {"b": (1, 192), "kv": (6, 12), "g": (1, 1), "i": (197, 197), "j": (197, 197), "d": (64, 64), "e": (64, 64)}, _attend, trains=True,
    ),
    Everyday(
        "decoding one sequence", _HEADS, _ATTENDED, _PLAIN,
        {"b": (1, 1), "kv": (2, 8), "g": (7, 5), "i": (1, 1), "j": (333, 50000), "d": (64, 128), "e": (64, 128)}, _attend,
    ),
    Everyday(
        "causal filter of each channel", "x: bfloat16[b, t, c], w: bfloat16[c, r], bias: bfloat16[c]", "bfloat16[b, t, c]",
        {"y": "silu(sum(x.at(t=t + r - 3, outside=0) * w, over=r) + bias)"}, {"b": (1, 10), "t": (50, 3000), "c": (384, 2304), "r": (4, 4)}, _mixed, trains=True,
    ),
    Everyday(
        "dilated convolution", "x: float16[n, c, h, w], k: float16[o, c, r, s]", "float16[n, o, h, w]",
        {"y": "relu(sum(x.at(h=h + 2 * r - 2, w=w + 2 * s - 2, outside=0) * k, over=(c, r, s)))"},
        {"n": (1, 10), "c": (48, 160), "o": (48, 192), "h": (25, 97), "w": (25, 129), "r": (3, 3), "s": (3, 3)}, lambda x, k: F.conv2d(x, k, None, 1, 2, 2).relu(), trains=True,
    ),
    Everyday(
        "local contrast", "x: float32[n, h, w]", "float32[n, h, w]",
        {"near": "x.at(h=h + r - 4, w=w + s - 4, outside='edge')", "level": "mean(near, over=(r, s))", "y": "(x - level) * rsqrt(mean(near * near, over=(r, s)) - level * level + 0.1)"},
        _IMAGES | {"r": (9, 9), "s": (9, 9)}, _local_contrast, trains=True,
    ),
    Everyday(
        "peaks", "x: float16[n, h, w]", "bool[n, h, w]", {"y": "x == max(x.at(h=h + r - 3, w=w + s - 3, outside='edge'), over=(r, s))"},
        _IMAGES | {"r": (7, 7), "s": (7, 7)}, lambda x: x == F.max_pool2d(x, 7, 1, 3),
    ),
    Everyday(
        "bag of embeddings", "table: float32[v, d], word: int64[n, k]", "float32[n, d]", {"y": "mean(table.at(v=word, outside=0), over=k)"},
        {"v": (1000, 400000), "d": (48, 96), "n": (30, 50000), "k": (9, 20)}, lambda table, word: F.embedding_bag(word, table), indices={"word": "v"}, trains=True,
    ),
    Everyday(
        "mean of segments", "x: float32[n, d], owner: int64[n], like: float32[s]", "float32[s, d]",
        {"y": "sum(x, over=n, into=s, at=owner) / maximum(sum(owner == s, over=n), 1)"}, {"n": (900, 1200000), "d": (20, 48), "s": (40, 70000)},
        _segment_mean, indices={"owner": "s"},
    ),
    Everyday(
        "confusion matrix", "truth: int64[n], guess: int64[n]", "int64[p, q]", {"y": "sum(1, over=n, into=(p, q), at=(truth, guess))"},
        {"n": (5000, 20000000), "p": (19, 19), "q": (19, 19)}, lambda truth, guess: (truth * 19 + guess).bincount(minlength=361).view(19, 19), indices={"truth": "p", "guess": "q"},
    ),
    Everyday(
        "rendering along rays", "density: float32[r, t], colour: float32[r, t, c]", "float32[r, c]",
        {"depth": "square(density) / 16", "y": "sum(exp(-cumsum(depth, over=t, exclusive=True)) * (1 - exp(-depth)) * colour, over=t)"},
        {"r": (100, 120000), "t": (48, 192), "c": (3, 3)},
        lambda density, colour: ((((depth := density.square() / 16) - depth.cumsum(1)).exp() * (1 - (-depth).exp()))[..., None] * colour).sum(1), trains=True,
    ),
    Everyday(
        "routing to experts", "x: float32[n, e]", "float32[n, j]", {"best": "top(softmax(x, over=e), over=e, into=j)", "y": "best / sum(best, over=j)"},
        {"n": (33, 200000), "e": (60, 160), "j": (4, 6)}, lambda x: F.normalize(x.softmax(1).topk(4 if x.shape[1] == 60 else 6)[0], 1),
    ),
    Everyday(
        "median over frames", "x: uint8[t, h, w]", "uint8[h, w]", {"y": "median(x, over=t)"}, {"t": (9, 25), "h": (120, 1200), "w": (160, 1600)}, lambda x: x.median(0)[0],
    ),
]  # fmt: skip
