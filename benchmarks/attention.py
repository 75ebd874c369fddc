"""Times each kind of attention beside the fused kernels of its peers, after checking every result."""

import math
import sys

import torch

from benchmarks.attentions import ATTENTIONS
from benchmarks.formulas import relative_error
from benchmarks.timing import (
    as_cupy,
    as_torch,
    floor_microseconds,
    free_memory,
    side_by_side,
    verdict,
    verify,
)

PEERS = ("cuDNN", "FlashAttention-2", "FlexAttention")


def _working_peers(kind, tensors, exact):
    """Each peer's function and error. Which calls a library takes depends on its version and on the GPU."""
    torch.compiler.reset()
    for name, prepare in kind.peers.items():
        try:
            function = prepare(*tensors)
            error = relative_error(function(*tensors), exact)
        except RuntimeError as refusal:
            print(f"{name} cannot run {kind.title}: {refusal}", file=sys.stderr)
            continue
        assert error <= 2 * torch.finfo(tensors[0].dtype).eps, f"{kind.title}: {name} is off by {error:.1e}"
        yield name, function, error


def run(only):
    print("Lengths are the batch, heads, heads of keys, queries, keys and head size.\n")
    columns = ["bfloat16 attention", "kgen", "floor", *PEERS, "target", "met", "error", "peers' least error"]
    print(f"| {' | '.join(columns)} |\n| --- |" + " --: |" * (len(columns) - 1))
    for kind in (kind for kind in ATTENTIONS if only in kind.title):
        tensors = kind.tensors()
        arrays, exact = list(map(as_cupy, tensors)), kind.exact(*tensors)
        result = kind.op(*arrays)
        verify(kind.title, result, exact)
        peers = list(_working_peers(kind, tensors, exact))
        ours, *theirs = side_by_side([(kind.op, [arrays]), *((peer[1], [tensors]) for peer in peers)])
        by_name = {name: time for (name, *_), time in zip(peers, theirs, strict=True)}
        bases = {"floor": floor_microseconds([*arrays, result]), "peer": min(theirs, default=math.nan)}
        times = " | ".join(f"{t:.1f}" if t else "" for t in (ours, bases["floor"], *map(by_name.get, PEERS)))
        errors = relative_error(as_torch(result), exact), min((peer[2] for peer in peers), default=math.nan)
        print(
            f"| {kind.title} | {times} | {verdict(ours, kind.target, bases)} "
            f"| {' | '.join(f'{error:.1e}' for error in errors)} |",
            flush=True,
        )
        del tensors, arrays, exact, result, peers
        free_memory()
