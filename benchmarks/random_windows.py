"""Random convolutions and pools of the sizes that networks have, each as a spec and as a call of PyTorch.

`python -m benchmarks.random_windows [TEXT]` lists their plans, with no GPU.
"""

import math
import sys
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch
import torch.nn.functional as F

import kgen
from benchmarks.formulas import check_close, over
from kgen.emit.render import template_of
from kgen.planning import plan_call
from kgen.runtime.arrays import phantom
from kgen.target import Target

COUNT = 100
KINDS = {"convolution": 11, "transposed": 4, "max pool": 3, "mean pool": 2}
DTYPES = {"float16": 7, "bfloat16": 6, "float32": 6, "float64": 1}
RANKS = {1: 4, 2: 11, 3: 5}
CHANNELS = [8, 16, 24, 32, 48, 64, 64, 96, 128, 128, 192, 256, 256, 384, 512, 1024]
# By rank: the sides of filters, and the least and most length of an image's axis.
SIDES = {1: [3, 3, 5, 7, 9, 15, 31], 2: [1, 3, 3, 3, 3, 5, 5, 7], 3: [1, 3, 3, 3, 3, 3, 5]}
LENGTHS = {1: (200, 50_000), 2: (7, 512), 3: (8, 128)}
# The input's axes, the output's and the filter's.
AXES = ("dhw", "zpq", "trs")


@dataclass(frozen=True)
class Slide:
    """A window along one axis."""

    length: int
    side: int
    stride: int
    dilation: int
    pad: int

    @property
    def span(self):
        return (self.side - 1) * self.dilation + 1


@dataclass(frozen=True)
class Window:
    kind: str
    dtype: str
    channels_last: bool
    batch: int
    channels: int
    filters: int
    groups: int
    slides: tuple
    # Groups are written with compound dimensions, or else by dividing the filter's index.
    compound: bool = False
    keeps_exact = False

    @property
    def is_pool(self):
        return self.kind.endswith("pool")

    @property
    def worth_compiling(self):
        """`torch.compile` writes its own pools, and leaves convolutions to the same library."""
        return self.is_pool

    def each(self, name):
        return tuple(getattr(slide, name) for slide in self.slides)

    @property
    def places(self):
        if self.kind == "transposed":
            return tuple((s.length - 1) * s.stride + s.span - 2 * s.pad for s in self.slides)
        return tuple((s.length + 2 * s.pad - s.span) // s.stride + 1 for s in self.slides)

    @property
    def title(self):
        def figures(name):
            return "x".join(map(str, self.each(name)))

        words = [f"{self.kind} {figures('side')}"]
        words += [f"{name} {figures(name)}" for name in ("stride", "dilation") if max(self.each(name)) > 1]
        words += [f"pad {figures('pad')}"] * any(self.each("pad"))
        words += ["depthwise" if self.groups == self.channels else f"{self.groups} groups"] * (
            self.groups > 1
        )
        layout = "".join(self._ordered("n", "c", AXES[0][-len(self.slides) :])).upper()
        channels = f"{self.channels}" + f" to {self.filters}" * (not self.is_pool)
        return f"{', '.join(words)}: {self.dtype} {layout} n={self.batch} c={channels} {figures('length')}"

    def _ordered(self, first, channels, rest):
        return (first, *rest, channels) if self.channels_last else (first, channels, *rest)

    @property
    def spec(self):
        here, there, taps = (axes[-len(self.slides) :] for axes in AXES)
        sizes, at, hits = {}, [], []
        for h, p, r, s in zip(here, there, taps, self.slides, strict=True):
            tap = _times(r, s.dilation)
            if self.kind == "transposed":
                sizes[p] = _plus(_times(f"(size({h}) - 1)", s.stride), s.span - 2 * s.pad)
                index = f"{_plus(p, s.pad)} - {tap}"
                at.append(f"{h}=({index}) // {s.stride}" if s.stride > 1 else f"{h}={index}")
                hits += [f"(({index}) % {s.stride} == 0)"] * (s.stride > 1)
            else:
                room = _plus(f"size({h})", 2 * s.pad - s.span)
                sizes[p] = f"({room}) // {s.stride} + 1" if s.stride > 1 else f"{room} + 1"
                at.append(f"{h}={_plus(f'{_times(p, s.stride)} + {tap}', -s.pad)}")
        if self.kind == "transposed" or any(self.each("pad")):
            at.append(f"outside={'-inf' if self.kind == 'max pool' else 0}")

        channels, weight, filters, summed = "c", ("o", "c"), "o", ["c"]
        if self.is_pool or self.groups == self.channels == self.filters > 1:
            weight, filters, summed = ("c", "1"), "c", []
        elif self.groups > 1 and (self.compound or self.kind == "transposed"):
            sizes["g"], channels, filters = self.groups, "(g, c)", "(g, o)"
            weight = ("(g, c)", "o") if self.kind == "transposed" else ("(g, o)", "c")
        elif self.groups > 1:
            weight, summed = ("o", "j"), ["j"]
            at.insert(0, f"c=o // {self.filters // self.groups} * size(j) + j")
        elif self.kind == "transposed":
            weight = ("c", "o")

        def declared(*axes):
            return f"{self.dtype}[{', '.join(self._ordered(*axes))}]"

        inputs, term = {"x": declared("n", channels, here)}, f"x.at({', '.join(at)})"
        term = f"where({' & '.join(hits)}, {term}, 0)" if hits else term
        if self.is_pool:
            sizes |= zip(taps, self.each("side"), strict=True)
        else:
            inputs["weight"], term = declared(*weight, taps), f"{term} * weight"
        how = self.kind.split()[0] if self.is_pool else "sum"
        tables = {
            "inputs": inputs,
            "sizes": sizes,
            "outputs": {"y": declared("n", filters, there)},
            "compute": {"y": f"{how}({term}, {over([*summed, *taps])})"},
        }
        return "\n".join(
            f"[{title}]\n" + "".join(f'{key} = "{value}"\n' for key, value in table.items())
            for title, table in tables.items()
        )

    def op(self):
        return kgen.loads(self.spec, "window")

    def function(self):
        options = {"stride": self.each("stride"), "padding": self.each("pad")}
        if self.kind != "mean pool":
            options["dilation"] = self.each("dilation")
        if self.is_pool:
            options["kernel_size"] = self.each("side")
        # PyTorch's channels-last kernels take two axes or three. It would copy a row to the other layout.
        as_image = self.channels_last and len(self.slides) == 1
        if as_image:
            options = {key: (int(key != "padding"), *values) for key, values in options.items()}
        if not self.is_pool:
            options["groups"] = self.groups
        names = dict(zip(KINDS, ["conv", "conv_transpose", "max_pool", "avg_pool"], strict=True))
        library = getattr(F, f"{names[self.kind]}{len(self.slides) + as_image}d")

        def window(*tensors):
            if not self.channels_last:
                return [library(*tensors, **options)]
            y = library(*((x.unsqueeze(1) if as_image else x).movedim(-1, 1) for x in tensors), **options)
            return [(y.squeeze(2) if as_image else y).movedim(1, -1)]

        return window

    def tensors(self, device):
        generator = None if device == "meta" else torch.Generator(device).manual_seed(0)

        def normal(*axes):
            dtype = getattr(torch, self.dtype)
            return torch.randn(self._ordered(*axes), device=device, dtype=dtype, generator=generator)

        x = normal(self.batch, self.channels, self.each("length"))
        if self.is_pool:
            return [x]
        outer, inner = self.filters, self.channels
        if self.kind == "transposed":
            outer, inner = inner, outer
        return [x, normal(outer, inner // self.groups, self.each("side")) * self.depth**-0.5]

    @property
    def depth(self):
        return math.prod(self.each("side")) * (1 if self.is_pool else self.channels // self.groups)

    def check(self, results, tensors):
        """Raises unless the result is PyTorch's, worked out in float32 or wider."""
        working = torch.promote_types(tensors[0].dtype, torch.float32)
        check_close(["y"], results, self.function()(*(x.to(working) for x in tensors)), working)


def _times(text, factor):
    return text if factor == 1 else f"{text} * {factor}"


def _plus(text, term):
    return f"{text} {'+' if term > 0 else '-'} {abs(term)}" if term else text


def _pick(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


def _between(random, low, high):
    return 2 ** random.uniform(math.log2(low), math.log2(high))


def _channels(random, kind):
    """The input's channels, the output's, and their groups."""
    is_odd = random.random() < 0.15
    channels = round(_between(random, 5, 300)) if is_odd else random.choice(CHANNELS)
    if kind.endswith("pool"):
        return channels, channels, 1
    depthwise = 4 if kind == "convolution" else 1
    form = _pick(random, {"dense": 9, "first": 2, "last": 1, "groups": 3, "depthwise": depthwise})
    if form == "depthwise":
        return channels, channels * _pick(random, {1: 5, 2: 1}), channels
    if form == "groups":
        groups = random.choice([2, 3, 4, 8, 16, 32])
        each = random.choice([size for size in (4, 8, 12, 16, 32, 64, 128) if size * groups <= 1024])
        return groups * each, groups * each * random.choice([1, 1, 2]), groups
    if form == "dense":
        return channels, min(round(channels * random.choice([0.5, 1, 1, 2, 4])), 1024), 1
    few, many = random.choice([1, 3, 3, 4]), random.choice([16, 32, 64, 96, 128])
    return (few, many, 1) if form == "first" else (many, few, 1)


def _slides(random, kind, rank):
    stride = _pick(random, {1: 12 if kind == "convolution" else 3, 2: 6, 3: 1, 4: 1})
    side = random.choice(SIDES[rank] if kind == "convolution" else [s for s in SIDES[rank] if s > 1])
    if stride > 1 and (side < stride > 2 or random.random() < (0.15 if kind == "convolution" else 0.4)):
        side = stride * (random.choice([1, 2]) if kind == "transposed" and stride * rank < 9 else 1)
    dilates = kind != "mean pool" and stride == 1 < side and random.random() < 0.25
    dilation, pads = random.choice([2, 2, 3, 4, 8][: 6 - rank]) if dilates else 1, random.random() < 0.8
    pad = (side - stride + 1) // 2 * (1 if kind.endswith("pool") else dilation) * pads
    length, is_square = _between(random, *LENGTHS[rank]), random.random() < 0.5
    lengths = [round(length * (1 if is_square else _between(random, 0.6, 1.6))) for _ in range(rank)]
    if length > 24 and random.random() < 0.65:
        lengths = [round(each / 8) * 8 for each in lengths]
    slides = [Slide(max(each, 2 * side * dilation), side, stride, dilation, pad) for each in lengths]
    # Factored filters, such as 1 x 7 and a video's 3 x 1 x 1, leave some axes alone.
    if rank > 1 < side and random.random() < 0.15:
        for axis in random.sample(range(rank), random.randint(1, rank - 1)):
            slides[axis] = Slide(slides[axis].length, 1, 1, 1, 0)
    return tuple(slides)


def draw_window(seed):
    random = Random(seed)
    kind, dtype, rank = (_pick(random, weights) for weights in (KINDS, DTYPES, RANKS))
    channels_last, compound = random.random() < 0.45, random.random() < 0.5
    channels, slides = _channels(random, kind), _slides(random, kind, rank)
    one = Window(kind, dtype, channels_last, 1, *channels, slides, compound)
    # The batch fills one of these, which take the GPU about 50 microseconds to a millisecond.
    most_bytes = _between(random, 2**27, 2**29)
    most_terms = _between(random, 2**35, 2**37) / (1 if "16" in dtype else 8)
    while True:
        read, written = one.channels * math.prod(one.each("length")), one.filters * math.prod(one.places)
        terms = written * one.depth / (math.prod(one.each("stride")) if kind == "transposed" else 1)
        batch = min(most_bytes / (read + written) / getattr(torch, dtype).itemsize, most_terms / terms)
        scale = 2 if batch > 512 else 0.5 if batch < 1 else 1
        resized = tuple(replace(s, length=max(int(s.length * scale), s.span)) for s in one.slides)
        if scale == 1 or resized == one.slides:
            return replace(one, batch=2 ** max(round(math.log2(batch)), 0))
        one = replace(one, slides=resized)


def list_plans(only=""):
    windows = {f"#{seed} {draw_window(seed).title}": draw_window(seed) for seed in range(COUNT)}
    chosen = {title: window for title, window in windows.items() if only in title}
    for title, window in chosen.items():
        op, tensors = window.op(), window.tensors("meta")
        print(title, flush=True)
        if len(chosen) == 1:
            print(window.spec, op.explain(*tensors), sep="\n")
            continue
        call = op.resolve(*(phantom(np.dtype(window.dtype), tuple(x.shape)) for x in tensors))
        for launch in plan_call(call, Target()).launches:
            print(f"    {template_of(launch.kernel)}: {launch.reason}")


if __name__ == "__main__":
    list_plans(*sys.argv[1:])
