"""Times a forward and a backward pass under autograd beside PyTorch's, after comparing the results."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from benchmarks.formulas import relative_error
from benchmarks.timing import floor_microseconds, free_memory, side_by_side, verdict
from benchmarks.training_steps import STEPS, both_ways, compiled

PEERS = ("eager", "compile")
_MOST_WORKERS = 12
_ROUND_SECONDS = 0.012


def _prepared(step, peers):
    """The arguments of `both_ways` after the first, and the forward pass of kgen and of each peer."""
    torch.compiler.reset()
    tensors = step.tensors()
    with torch.no_grad():
        grad_y = torch.randn_like(step.op(*tensors))
    forwards = {"kgen": step.op, "eager": step.eager, "compile": compiled(step, tensors)}
    return [grad_y, *tensors], {name: f for name, f in forwards.items() if f and name in ("kgen", *peers)}


def _fill_caches(number, peers):
    """Both compilers keep what they build on disk, so other processes can build it side by side."""
    arguments, forwards = _prepared(STEPS[number], peers)
    for forward in forwards.values():
        both_ways(forward, *arguments)
    del arguments, forwards
    free_memory()


def _extra_bytes(run, arguments):
    """The most memory in use at once, beyond the inputs, the result and the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = run(*arguments)
    return torch.cuda.max_memory_allocated() - before - sum(result.nbytes for result in results)


def _row(step, peers):
    arguments, forwards = _prepared(step, peers)
    runs = {name: partial(both_ways, forward) for name, forward in forwards.items()}
    results = runs["kgen"](*arguments)
    for name in runs.keys() - {"kgen"}:
        error = max(map(relative_error, results, (x.float() for x in runs[name](*arguments))))
        assert error <= step.most_error, f"{step.title}: kgen and {name} differ by {error:.1e}"
    times = dict(
        zip(runs, side_by_side([(f, [arguments]) for f in runs.values()], _ROUND_SECONDS), strict=True)
    )
    best = min(runs.keys() - {"kgen"}, key=times.get, default=None)
    bases = {"floor": floor_microseconds([*arguments, *results]), "peer": times.get(best)}
    figures = (times["kgen"], bases["floor"], *map(times.get, PEERS))
    return [
        step.title,
        *(f"{time:,.0f}" if time else "" for time in figures),
        verdict(times["kgen"], step.target, bases) if step.target and bases[step.target[1]] else " | ",
        *(f"{_extra_bytes(runs[name], arguments) / 1e6:,.0f}" if name else "" for name in ("kgen", best)),
    ]


def run(only, peers):
    numbers = [number for number, step in enumerate(STEPS) if only in step.title]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(
        min(os.cpu_count(), _MOST_WORKERS), multiprocessing.get_context("spawn")
    ) as pool:
        list(pool.map(partial(_fill_caches, peers=peers), numbers[::-1]))
    columns = ["bfloat16, both ways", "kgen", "floor", *PEERS, "target", "met", "extra MB", "best peer's"]
    print(f"| {' | '.join(columns)} |\n| --- |" + " --: |" * (len(columns) - 1))
    for number in numbers:
        print(f"| {' | '.join(_row(STEPS[number], peers))} |", flush=True)
        free_memory()
