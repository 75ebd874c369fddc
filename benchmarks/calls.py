"""What a call costs the host: repeated, under autograd, with new numbers, and as a process's first."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import cupy
import torch

import kgen
from benchmarks.exports import EDGES
from benchmarks.timing import as_cupy, side_by_side
from kgen import ops
from kgen.emit.render import render
from kgen.planning import planned

_NUMBERS, _LONGEST = range(300, 1800), 8192
_FIRST_CALL = """
import time
import cupy
start = time.perf_counter()
import kgen
imported = time.perf_counter()
x = cupy.ndarray((8, 1024, 128), "float16")
ready = time.perf_counter()
kgen.ops.{}
print(f"{{imported - start:.2f}} | {{time.perf_counter() - ready:.2f}}")
"""
_FIRST_CALLS = (
    "to_tensor(x)",
    "sum(x)",
    "softmax(x)",
    "matmul(x, x.swapaxes(1, 2))",
    "attention(x, x, x, causal=True)",
)


class _Product(torch.autograd.Function):
    """One eager op each way."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


def compare_both_ways():
    x, w, seed = (torch.ones(shape, device="cuda") for shape in [(8, 64), (64,), (8, 64)])
    x, gain = x.requires_grad_(), w.clone().requires_grad_()
    inputs = {"x": "float32[i, k]", "w": "float32[k]"}
    product = kgen.define("product", inputs=inputs, outputs={"y": "float32[i, k]"}, compute={"y": "x * w"})
    steps = {
        "`x * w` as a `torch.autograd.Function`": lambda: torch.autograd.grad(_Product.apply(x, w), x, seed),
        "`x * w` as a spec": lambda: torch.autograd.grad(product(x, w), x, seed),
        "`rms_norm`, with its weight's gradient": lambda: torch.autograd.grad(
            kgen.ops.rms_norm(x, gain), (x, gain), seed
        ),
    }
    times = side_by_side([(step, [()]) for step in steps.values()], round_seconds=0.01)
    print("\n| forward and backward | time |\n| --- | --: |")
    for name, figure in zip(steps, times, strict=True):
        print(f"| {name} | {figure:.1f} |")


def _new_calls():
    """By what changes, calls that each bring a new number."""
    zeros = partial(torch.zeros, dtype=torch.bfloat16, device="cuda")
    x, matrix = zeros(2048, 1024), zeros(1024, 1024)
    query, keys = zeros(1, 32, 1, 128), zeros(1, 8, _LONGEST, 128)
    put = kgen.define(
        "put",
        inputs={"cache": "bfloat16[slot, d]", "key": "bfloat16[n, d]"},
        params={"start": 0},
        outputs={"y": {"type": "bfloat16[slot, d]", "updates": "cache"}},
        compute={"y": "cache.put(key, slot=start + n)"},
    )
    gain, queries, cache = zeros(1024, requires_grad=True), zeros(1, 32, 64, 128), keys[:, :, :2048]
    makers = {
        "The rows of `rms_norm`": lambda n: partial(ops.rms_norm, x[:n], matrix[0]),
        "The same, forward under autograd": lambda n: partial(ops.rms_norm, x[:n], gain),
        "The rows of a `sum` down columns, on CuPy": lambda n: partial(ops.sum, as_cupy(x[:n]), axis=0),
        "The rows of `matmul`": lambda n: partial(ops.matmul, x[:n], matrix),
        "Where a `put` writes in a cache": lambda n: partial(put, x, matrix[:4], start=n),
        "The `offset` of causal `attention`": lambda n: partial(
            ops.attention, queries, cache, cache, causal=True, offset=n
        ),
    }
    yield from ((title, [*map(make, _NUMBERS)]) for title, make in makers.items())
    edges, pixels, taps = kgen.load(EDGES), zeros(2000**2, dtype=torch.uint8), zeros(5, dtype=torch.float32)
    sides = torch.randint(260, 2000, (len(_NUMBERS), 2), generator=torch.manual_seed(0)).tolist()
    images = (pixels[: height * width].view(1, height, width) for height, width in sides)
    yield "Both sides of an edge detector's image", [partial(edges, image, taps) for image in images]
    caches = (keys[:, :, : n + 1] for n in range(_LONGEST))
    yield "The keys of `attention` with one query", [partial(ops.attention, query, k, k) for k in caches]


def compare_new_numbers():
    def microseconds(call):
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6

    print("\n| what changes | time | plans | sources |\n| --- | --: | --: | --: |")
    for title, calls in _new_calls():
        for own in (planned, render):
            own.cache_clear()
        median = statistics.median(map(microseconds, calls))
        print(f"| {title} | {median:.0f} | {planned.cache_info().misses} | {render.cache_info().misses} |")


def run():
    add = kgen.define("add", inputs={"x": "float32[i]"}, outputs={"y": "float32[i]"}, compute={"y": "x + x"})
    print("| arrays | kgen | `x + x` |\n| --- | --: | --: |")
    for name, x in (("CuPy", cupy.ones(1000, cupy.float32)), ("PyTorch", torch.ones(1000, device="cuda"))):
        ours, theirs = side_by_side([(add, [(x,)]), (x.__add__, [(x,)])], round_seconds=0.002)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} |")
    compare_both_ways()
    compare_new_numbers()
    print("\n| first call | import, s | call, s |\n| --- | --: | --: |")
    for call in _FIRST_CALLS:
        with tempfile.TemporaryDirectory() as empty:
            program = [sys.executable, "-c", _FIRST_CALL.format(call)]
            seconds = subprocess.check_output(program, env=os.environ | {"KGEN_CACHE_DIR": empty}, text=True)
        print(f"| `{call}` | {seconds.strip()} |")
