"""int32 `mode` beside PyTorch on the GPU and the CPU, and on values that are hard for other methods."""

from functools import partial

import torch

import kgen
from benchmarks import peers
from benchmarks.timing import as_cupy, microseconds, random_tensor, verify

SHAPES = [(n,) for n in (8, 64, 512, 2048)] + [(1, 32), (32, 32), (256, 256), (1024, 1024)]
SHAPES += [(1, 1, 128), (16, 32, 128), (128, 256, 256), (5000,), (10**5,), (10**7,)]

VALUES = {
    "below 100": lambda n: random_tensor("int32", (n,), 100),
    "all equal": lambda n: torch.full((n,), 7, dtype=torch.int32, device="cuda"),
    "all distinct": lambda n: torch.randperm(n, dtype=torch.int32, device="cuda"),
    "sorted": lambda n: torch.arange(n, dtype=torch.int32, device="cuda"),
    "multiples of 65536": lambda n: random_tensor("int32", (n,), 1000) << 16,
}


def _timed(x, axis):
    op, array = partial(kgen.ops.mode, axis=axis), as_cupy(x)
    verify(f"mode {list(x.shape)}", op(array), peers.expected("mode", [x], {"axis": axis}))
    return microseconds(op, [(array,)], round_seconds=0.005)


def run():
    print("| shape | axis | kgen | PyTorch | PyTorch on the CPU |\n| --- |" + " --: |" * 4)
    for shape in SHAPES:
        x = random_tensor("int32", shape, 100)
        for axis in range(len(shape)):
            theirs = [
                microseconds(partial(torch.mode, dim=axis), [(t,)], round_seconds=0.005) for t in (x, x.cpu())
            ]
            print(
                f"| {list(shape)} | {axis} | {_timed(x, axis):.1f} | {theirs[0]:.1f} | {theirs[1]:.1f} |",
                flush=True,
            )
    print("\n| values | 2048 | 10^6 | 10^7 |\n| --- |" + " --: |" * 3)
    for name, make in VALUES.items():
        print(
            f"| {name} | {' | '.join(f'{_timed(make(n), 0):.1f}' for n in (2048, 10**6, 10**7))} |",
            flush=True,
        )
