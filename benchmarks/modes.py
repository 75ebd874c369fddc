"""int32 `mode` beside PyTorch on the GPU and the CPU, and on values that are hard for other methods."""

from functools import partial

import torch

import kgen
from benchmarks import peers
from benchmarks.timing import as_cupy, microseconds, random_tensor, side_by_side, verify

SHAPES = [(n,) for n in (8, 64, 512, 2048)] + [(1, 32), (32, 32), (256, 256), (1024, 1024)]
SHAPES += [(1, 1, 128), (16, 32, 128), (128, 256, 256), (5000,), (10**5,), (10**7,)]

VALUES = {
    "below 100": lambda n: random_tensor("int32", (n,), 100),
    "all equal": lambda n: torch.full((n,), 7, dtype=torch.int32, device="cuda"),
    "all distinct": lambda n: torch.randperm(n, dtype=torch.int32, device="cuda"),
    "sorted": lambda n: torch.arange(n, dtype=torch.int32, device="cuda"),
    "multiples of 65536": lambda n: random_tensor("int32", (n,), 1000) << 16,
}


def _checked(x, axis):
    op, array = partial(kgen.ops.mode, axis=axis), as_cupy(x)
    verify(f"mode {list(x.shape)}", op(array), peers.expected("mode", [x], {"axis": axis}))
    return partial(op, array)


def run():
    print("| shape | axis | kgen | PyTorch | PyTorch on the CPU |\n| --- |" + " --: |" * 4)
    for shape in SHAPES:
        x = random_tensor("int32", shape, 100)
        for axis in range(len(shape)):
            ours, theirs = side_by_side([(_checked(x, axis), [()]), (partial(torch.mode, dim=axis), [(x,)])])
            on_cpu = microseconds(partial(torch.mode, dim=axis), [(x.cpu(),)], round_seconds=0.005)
            print(f"| {list(shape)} | {axis} | {ours:.1f} | {theirs:.1f} | {on_cpu:.1f} |", flush=True)
    print("\n| values | 2048 | 10^6 | 10^7 |\n| --- |" + " --: |" * 3)
    for name, make in VALUES.items():
        times = (microseconds(_checked(make(n), 0), [()], round_seconds=0.005) for n in (2048, 10**6, 10**7))
        print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times)} |", flush=True)
