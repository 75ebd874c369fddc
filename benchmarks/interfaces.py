"""Times everyday ops through each way to call them, beside PyTorch, after comparing the results."""

from functools import partial
from itertools import product

import torch

from benchmarks.everyday import EVERYDAY
from benchmarks.formulas import relative_error
from benchmarks.timing import as_cupy, microseconds
from benchmarks.training_steps import both_ways
from benchmarks.workers import print_table

WAYS = ("kgen", "kgen on CuPy", "kgen compiled")
PEERS = ("eager", "compiled")
_ROUND_SECONDS, _MOST_ERROR = 0.004, 0.03
CALLS = [
    (work, size, trains)
    for work, trains, size in product(EVERYDAY, (False, True), range(2))
    if not trains or (work.trains and size)
]


def _title(number):
    work, size, trains = CALLS[number]
    return f"{work.name}, {'both ways' if trains else ('small', 'large')[size]}"


def _arguments(number):
    work, size, trains = CALLS[number]
    tensors = work.tensors(size, "cuda")
    if not trains:
        return tensors
    seed = torch.randn_like(work.op(size)(*tensors))
    return [seed, *(tensor.requires_grad_(tensor.is_floating_point()) for tensor in tensors)]


def _checked_runs(number):
    torch.backends.cudnn.allow_tf32 = False
    (work, size, trains), arguments = CALLS[number], _arguments(number)
    op = work.op(size)
    functions = {
        "kgen": op,
        "kgen compiled": torch.compile(lambda *tensors: op(*tensors), dynamic=False, fullgraph=True),
        "eager": work.eager,
        "compiled": torch.compile(work.eager, dynamic=False),
    }
    runs = {name: partial(both_ways, own) if trains else own for name, own in functions.items()}
    results = [run(*arguments) if trains else [run(*arguments)] for run in runs.values()]
    for name, own in zip(runs, results, strict=True):
        error = max(map(relative_error, own, (x.float() for x in results[0])))
        assert error <= _MOST_ERROR, f"{_title(number)}: {name} differs by {error:.1e}"
    return runs


def _row(number, runs):
    arguments, timed = _arguments(number), partial(microseconds, round_seconds=_ROUND_SECONDS)
    times = {name: timed(run, [arguments]) for name, run in runs.items()}
    if not CALLS[number][2]:
        times["kgen on CuPy"] = timed(runs["kgen"], [[*map(as_cupy, arguments)]])
    ratio = times["kgen"] / min(map(times.get, PEERS))
    return [_title(number), *(f"{times[n]:,.1f}" if n in times else "" for n in WAYS + PEERS), f"{ratio:.2f}"]


def run(only):
    numbers = [number for number in range(len(CALLS)) if only in _title(number)]
    print_table(["op", *WAYS, *PEERS, "kgen / best peer"], numbers, _checked_runs, _row)
