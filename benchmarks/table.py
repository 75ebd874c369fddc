"""Times each workload beside the floor and the peers, after checking its result."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import cupy
import torch

import kgen
from benchmarks import peers
from benchmarks.timing import (
    MOST_SETS,
    ROTATED_BYTES,
    as_cupy,
    copy_bytes_per_microsecond,
    floor_microseconds,
    free_memory,
    listed,
    microseconds,
    random_tensor,
    side_by_side,
    verdict,
    verify,
)
from benchmarks.workloads import WORKLOADS, Workload


def input_sets(workload):
    def one():
        return [random_tensor(dtype, shape, workload.below) for dtype, shape in workload.inputs]

    first = one()
    count = min(-(-ROTATED_BYTES // sum(tensor.nbytes for tensor in first)), MOST_SETS)
    return [first, *(one() for _ in range(count - 1))]


def time_peer(peer, workload, tensors, arrays):
    name, keywords = workload.op, workload.keywords
    if peer == "compile" and name in ("mode", "top_k"):
        return None  # It calls the eager kernel.
    if peer in ("eager", "compile"):
        function = peers.TORCH[name]
        torch.compiler.reset()
        return microseconds(
            partial(torch.compile(function) if peer == "compile" else function, **keywords), tensors
        )
    if peer == "cupy":
        function = peers.numpy_like(cupy).get(name) if workload.inputs[0][0] != "bfloat16" else None
        return function and microseconds(partial(function, **keywords), arrays)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")  # Its default for float32 is TF32.
    function = (peers.numpy_like(jax.numpy) | peers.jax_only(jax)).get(name)
    shared = [[jax.numpy.from_dlpack(tensor) for tensor in inputs] for inputs in tensors]
    return function and microseconds(jax.jit(partial(function, **keywords)), shared, jax.block_until_ready)


def run(only, chosen_peers):
    small = cupy.ones(1000, cupy.float32)
    print(
        f"{torch.cuda.get_device_name()}, copy {copy_bytes_per_microsecond() / 1e6:.2f} TB/s, "
        "in microseconds\n"
    )
    print(
        "| workload | kgen | floor | "
        + " | ".join(chosen_peers)
        + " | kgen / floor | best peer / kgen | target | met |"
    )
    print("| --- |" + " --: |" * (len(chosen_peers) + 5) + " --- |")
    for workload in (w for w in WORKLOADS if only in w.title):
        op, tensors = workload.load(), input_sets(workload)
        arrays = [list(map(as_cupy, inputs)) for inputs in tensors]
        results = op(*arrays[0], **workload.keywords)
        verify(workload.title, results, peers.expected(workload.op, tensors[0], workload.keywords))
        floor = floor_microseconds([*arrays[0], *listed(results)])
        ours = microseconds(partial(op, **workload.keywords), arrays)
        call = microseconds(lambda x: x + x, [(small,)])
        theirs = [time_peer(peer, workload, tensors, arrays) for peer in chosen_peers]
        best = min(filter(None, theirs), default=float("nan"))
        times = " | ".join(f"{t:.1f}" if t else "" for t in (ours, floor, *theirs))
        met = verdict(ours, workload.target, {"floor": floor, "peer": best, "call": call})
        print(
            f"| {workload.title} | {times} | {ours / floor:.2f} | {best / ours:.2f} | {met} |",
            flush=True,
        )
        del tensors, arrays, results
        free_memory()


def compare_combines():
    """The three ways for blocks to combine, on a small and a large reduction."""
    ways = ("last_block", "two_pass", "atomic")
    print("| workload | " + " | ".join(ways) + " |\n| --- |" + " --: |" * len(ways))
    for name, dtype, shape, keywords in (
        ("sum", "float32", (2**21,), {}),
        ("sum", "float32", (2**28,), {}),
        ("max", "int32", (2**28,), {}),
        ("sum", "float64", (2**27,), {}),
        ("sum", "float32", (2**20, 256), {"axis": 0}),
    ):
        workload = Workload(name, [(dtype, shape)], (), keywords)
        tensors = input_sets(workload)
        arrays, times = [list(map(as_cupy, inputs)) for inputs in tensors], []
        for way in ways:
            op = partial(workload.load().with_schedule(combine=way), **keywords)
            verify(workload.title, op(*arrays[0]), peers.expected(name, tensors[0], keywords))
            times.append(f"{microseconds(op, arrays):.1f}")
        print(f"| {workload.title} | {' | '.join(times)} |", flush=True)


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
    for name, time in zip(steps, times, strict=True):
        print(f"| {name} | {time:.1f} |")


def compare_calls():
    """What a call costs the host: repeated, and as the first of a process with an empty cache."""
    add = kgen.define("add", inputs={"x": "float32[i]"}, outputs={"y": "float32[i]"}, compute={"y": "x + x"})
    print("| arrays | kgen | `x + x` |\n| --- | --: | --: |")
    for name, x in (("CuPy", cupy.ones(1000, cupy.float32)), ("PyTorch", torch.ones(1000, device="cuda"))):
        ours, theirs = side_by_side([(add, [(x,)]), (x.__add__, [(x,)])], round_seconds=0.002)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} |")
    compare_both_ways()
    print("\n| first call | import, s | call, s |\n| --- | --: | --: |")
    for call in _FIRST_CALLS:
        with tempfile.TemporaryDirectory() as empty:
            program = [sys.executable, "-c", _FIRST_CALL.format(call)]
            seconds = subprocess.check_output(program, env=os.environ | {"KGEN_CACHE_DIR": empty}, text=True)
        print(f"| `{call}` | {seconds.strip()} |")
