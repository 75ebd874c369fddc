"""Times a forward and a backward pass under autograd beside PyTorch's, after comparing the results.

Compiling takes far longer than timing. So several processes compile side by side, and then take turns.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice

import torch

from benchmarks.formulas import relative_error
from benchmarks.timing import floor_microseconds, free_memory, microseconds, verdict
from benchmarks.training_steps import STEPS, both_ways, compiled

PEERS = ("eager", "compile")
_MOST_WORKERS = 16


def _arguments(step):
    """The gradient of the result, and then the inputs."""
    tensors = step.tensors()
    with torch.no_grad():
        return [torch.randn_like(step.op(*tensors)), *tensors]


def _checked_runs(step, peers):
    """Both passes, as kgen and as each peer runs them."""
    arguments = _arguments(step)
    forwards = {"eager": step.eager, "compile": "compile" in peers and compiled(step, arguments[1:])}
    runs = {
        name: partial(both_ways, forward) for name, forward in forwards.items() if forward and name in peers
    }
    results = both_ways(step.op, *arguments)
    for name, run in runs.items():
        error = max(map(relative_error, results, (x.float() for x in run(*arguments))))
        assert error <= step.most_error, f"{step.title}: kgen and {name} differ by {error:.1e}"
    return {"kgen": partial(both_ways, step.op), **runs}


def _extra_bytes(run, arguments):
    """The most memory in use at once, beyond the inputs, the result and the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = run(*arguments)
    return max(torch.cuda.max_memory_allocated() - before - sum(result.nbytes for result in results), 0)


def _row(step, runs):
    arguments = _arguments(step)
    times = {name: microseconds(run, [arguments]) for name, run in runs.items()}
    best = min(runs.keys() - {"kgen"}, key=times.get, default=None)
    bases = {"floor": floor_microseconds([*arguments, *runs["kgen"](*arguments)]), "peer": times.get(best)}
    figures = (times["kgen"], bases["floor"], *map(times.get, PEERS))
    cells = [
        step.title,
        *(f"{time:,.0f}" if time else "" for time in figures),
        verdict(times["kgen"], step.target, bases) if step.target and bases[step.target[1]] else " | ",
        *(f"{_extra_bytes(runs[name], arguments) / 1e6:,.0f}" if name else "" for name in ("kgen", best)),
    ]
    return f"| {' | '.join(cells)} |"


# In each worker: the steps that it has compiled, by their numbers.
_ready = {}


def _compile(number, peers):
    # Several peers have the same code, and past this limit it would quietly run eagerly.
    torch._dynamo.config.recompile_limit = len(STEPS)
    _ready[number] = _checked_runs(STEPS[number], peers)
    free_memory()


def _time(number):
    row = _row(STEPS[number], _ready[number])
    free_memory()
    return row


def run(only, peers):
    numbers = [number for number, step in enumerate(STEPS) if only in step.title]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    spawn, count = multiprocessing.get_context("spawn"), min(os.cpu_count(), _MOST_WORKERS, len(numbers))
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]
        # The last steps take longest to compile, so they get the workers that have no other.
        workers = dict(zip(numbers, [*islice(cycle(pools), len(numbers) - count), *pools], strict=True))
        compiling = {number: pool.submit(_compile, number, peers) for number, pool in workers.items()}
        wait(compiling.values())
        columns = ["bfloat16, both ways", "kgen", "floor", *PEERS, "target", "met", "extra MB", "best peer's"]
        print(f"| {' | '.join(columns)} |\n| --- |" + " --: |" * (len(columns) - 1))
        for number, pool in workers.items():
            if not compiling[number].exception():
                print(pool.submit(_time, number).result(), flush=True)
        for pool in pools:
            pool.shutdown(wait=False)  # Each takes a second to end.
    for future in compiling.values():
        future.result()
