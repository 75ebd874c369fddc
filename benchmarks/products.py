"""Matrix products and a convolution, each with bias and relu, beside the libraries and the peers."""

import math
import statistics
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import kgen
from benchmarks import peers
from benchmarks.formulas import relative_error
from benchmarks.table import input_sets, time_peer
from benchmarks.timing import (
    as_cupy,
    as_torch,
    floor_microseconds,
    free_memory,
    microseconds,
    random_tensor,
    side_by_side,
    verdict,
    verify,
)
from benchmarks.workloads import PRODUCTS


def _library(workload, a, b, bias):
    """cuDNN or cuBLASLt with the epilogue fused where they can, and else cuBLAS's bare product."""
    if workload.op == "conv2d":
        filter = b.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        return lambda x, *_: torch.cudnn_convolution_relu(
            x.permute(0, 3, 1, 2), filter, bias, (1, 1), (1, 1), (1, 1), 1
        )
    if a.dtype is torch.bfloat16:
        return lambda a, b, bias: torch._addmm_activation(bias, a[0], b[0])
    return lambda a, b, _: a @ b


def run(only, chosen_peers):
    torch.backends.cudnn.benchmark = True
    columns = ["workload", "kgen", "library", *chosen_peers, "target", "met", "error", "PyTorch's error"]
    print(f"| {' | '.join(columns)} |\n| --- |" + " --: |" * (len(columns) - 1))
    for workload in (w for w in PRODUCTS if only in w.title):
        op, tensors = partial(workload.load(), **workload.keywords), input_sets(workload)
        arrays = [list(map(as_cupy, inputs)) for inputs in tensors]
        result, exact = op(*arrays[0]), peers.expected(workload.op, tensors[0], workload.keywords)
        verify(workload.title, result, exact)
        exact = peers.TORCH[workload.op](*(tensor.double() for tensor in tensors[0]), **workload.keywords)
        errors = (
            relative_error(r, exact)
            for r in (as_torch(result), peers.TORCH[workload.op](*tensors[0], **workload.keywords))
        )
        ours, library = side_by_side([(op, arrays), (_library(workload, *tensors[0]), tensors)])
        theirs = [time_peer(peer, workload, tensors, arrays) for peer in chosen_peers]
        bases = {
            "library": library,
            "peer": min(filter(None, theirs), default=math.nan),
            "floor": floor_microseconds([*arrays[0], result]),
        }
        times = " | ".join(f"{t:.1f}" if t else "" for t in (ours, library, *theirs))
        print(
            f"| {workload.title} | {times} | {verdict(ours, workload.target, bases)} "
            f"| {' | '.join(f'{error:.1e}' for error in errors)} |",
            flush=True,
        )
        free_memory()


@dataclass(frozen=True)
class Shape:
    dtype: str
    # Batch, m, k and n.
    lengths: tuple
    # For each operand, "T" if it is a transposed view and else "N".
    layout: str

    @property
    def title(self):
        return f"{self.dtype} {list(self.lengths)} {self.layout}"

    def tensors(self):
        batch, m, k, n = self.lengths
        a, b = (
            random_tensor(self.dtype, (batch, *sides[:: -1 if turned == "T" else 1]))
            for sides, turned in zip([(m, k), (k, n)], self.layout, strict=True)
        )
        a, b = (x.mT if turned == "T" else x for x, turned in zip((a, b), self.layout, strict=True))
        return (
            [a[0], b[0], random_tensor(self.dtype, (n,))]
            if batch == 1
            else [a, b, random_tensor(self.dtype, (n,))]
        )


_LENGTHS = [
    # Square and oblong.
    (1, 256, 256, 256), (1, 1024, 1024, 1024), (1, 2048, 2048, 2048), (1, 3000, 1000, 5000),
    (1, 8192, 768, 3072), (1, 512, 8192, 512), (1, 4096, 64, 4096),
    # Odd.
    (1, 127, 509, 251), (1, 1009, 1013, 1021), (1, 2047, 2049, 2053), (1, 1002, 3070, 1506),
    (1, 2048, 768, 50257),
    # Skinny.
    (1, 1, 4096, 4096), (1, 8192, 8192, 1), (1, 8, 4096, 11008), (1, 48, 8192, 8192), (1, 262144, 64, 16),
    (1, 100000, 256, 3), (1, 64, 262144, 64),
    # Batched.
    (65536, 4, 4, 4), (32768, 16, 16, 16), (4096, 49, 32, 49), (512, 128, 64, 128), (96, 512, 512, 64),
    (16, 333, 777, 555),
]  # fmt: skip
_DTYPES = ("float32", "float16", "bfloat16", "float32", "float16", "bfloat16", "float64")
SHAPES = [
    Shape(_DTYPES[(3 * i + j) % len(_DTYPES)], lengths, ("NN", "NT", "TN", "TT")[(i + j) % 4])
    for i, lengths in enumerate(_LENGTHS)
    for j in range(3)
]


def _fused_linear(a, b, bias):
    """As PyTorch does it fastest: `linear` adds the bias inside cuBLASLt."""
    return (F.linear(a, b.mT, bias) if b.ndim == 2 else torch.baddbmm(bias, a, b)).relu_()


def sweep():
    op, ratios = partial(kgen.ops.matmul, activation="relu"), {}
    print("| case | kgen | PyTorch |\n| --- | --: | --: |")
    for shape in SHAPES:
        tensors = shape.tensors()
        arrays = list(map(as_cupy, tensors))
        verify(shape.title, op(*arrays), peers.expected("matmul", tensors, {"activation": "relu"}))
        ours = microseconds(op, [arrays], round_seconds=0.005)
        theirs = min(
            microseconds(call, [tensors], round_seconds=0.005)
            for call in (_fused_linear, partial(peers.TORCH["matmul"], activation="relu"))
        )
        ratios[shape.title] = ours / theirs
        print(f"| {shape.title} | {ours:.1f} | {theirs:.1f} |", flush=True)
        free_memory()
    mean = statistics.geometric_mean(ratios.values())
    print(f"\nkgen / PyTorch over {len(ratios)} cases: geometric mean {mean:.2f}")
    for title in sorted(ratios, key=ratios.get)[-6:]:
        print(f"{ratios[title]:.2f}  {title}")
