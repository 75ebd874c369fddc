"""The stock attention on the CPU, beside PyTorch's. This needs no GPU."""

import time
from dataclasses import astuple
from functools import partial

import ml_dtypes
import torch
import torch.nn.functional as F

import kgen
from benchmarks.attentions import Sizes

CASES = [
    ("plain", Sizes(1, 8, 8, 1024, 1024, 64)),
    ("causal", Sizes(1, 8, 8, 2048, 2048, 128)),
    ("odd lengths", Sizes(2, 3, 3, 333, 777, 72)),
    ("short sequences", Sizes(256, 4, 4, 49, 49, 32)),
    ("decoding", Sizes(4, 16, 16, 1, 4096, 128)),
    ("grouped decoding", Sizes(4, 32, 8, 1, 4096, 128)),
    ("small decoding", Sizes(1, 8, 8, 1, 512, 64)),
    ("tiny", Sizes(1, 4, 4, 32, 32, 32)),
]
ROUNDS, SECONDS = 5, 0.1


def _as_numpy(tensor):
    is_narrow = tensor.dtype is torch.bfloat16
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_narrow else tensor.numpy()


def _times(call):
    end = time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        call()
        yield time.perf_counter() - start


def _microseconds(calls):
    """The least time of each. They take turns, so that a busy spell does not fall on one alone."""
    rounds = [[min(_times(call)) for call in calls] for _ in range(ROUNDS)]
    return [min(own) * 1e6 for own in zip(*rounds, strict=True)]


def run(only):
    print(
        f"{torch.get_num_threads()} threads, in microseconds\n\n"
        "| workload | dtype | kgen on arrays | kgen on tensors | PyTorch |\n| --- | --- | --: | --: | --: |"
    )
    for name, sizes in CASES:
        batch, heads, kv_heads, queries, keys, depth = lengths = astuple(sizes)[:-1]
        title, causal = f"{name} {list(lengths)}", name == "causal"
        for dtype in ("float32", "bfloat16") * (only in title):
            shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys)
            tensors = [torch.randn(batch, *shape, depth).to(getattr(torch, dtype)) for shape in shapes]
            options = {"is_causal": causal, "enable_gqa": heads != kv_heads}
            calls = [
                partial(kgen.ops.attention, *map(_as_numpy, tensors), causal=causal),
                partial(kgen.ops.attention, *tensors, causal=causal),
                partial(F.scaled_dot_product_attention, *tensors, **options),
            ]
            tolerance = 1e-4 if dtype == "float32" else 3e-2
            torch.testing.assert_close(calls[1](), calls[2](), rtol=tolerance, atol=tolerance)
            figures = " | ".join(f"{figure:,.0f}" for figure in _microseconds(calls))
            print(f"| {title} | {dtype} | {figures} |", flush=True)
