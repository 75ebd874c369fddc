"""Times each workload beside the floor and the peers, after checking its result."""

import os
from functools import partial

import cupy
import torch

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
    columns = [
        "workload",
        "kgen",
        "floor",
        *chosen_peers,
        "kgen / floor",
        "best peer / kgen",
        "target",
        "met",
    ]
    print(f"| {' | '.join(columns)} |")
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
