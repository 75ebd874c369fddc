"""Checks several specs at once, each in a process of its own, behind progress bars."""

import multiprocessing
import os
from collections.abc import MutableMapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack

from rich.console import Console
from rich.progress import Progress

from kgen.cli.arguments import find_op
from kgen.errors import Error, Mismatch
from kgen.verify.check import check

MISMATCH, BAD_INPUT = 1, 2
# Each holds a CUDA context, or runs a compiler on every core.
_MOST_PROCESSES = 8


def _check_one(
    spec: str, device: str, examples: int, seed: int, done: MutableMapping[str, int]
) -> tuple[int, str]:
    try:
        report = check(
            find_op(spec),
            device=device,
            examples=examples,
            seed=seed,
            progress=lambda n: done.update({spec: n}),
        )
    except Error as error:
        return MISMATCH if isinstance(error, Mismatch) else BAD_INPUT, str(error)
    return 0, str(report)


def check_all(specs: Sequence[str], device: str, examples: int, seed: int, console: Console) -> int:
    """Prints each result as it comes, and returns the exit status."""
    status = 0
    with ExitStack() as stack:
        done: MutableMapping[str, int] = {}
        pool: Executor = ThreadPoolExecutor(1)
        if len(specs) > 1:
            context = multiprocessing.get_context("spawn")
            done = stack.enter_context(context.Manager()).dict()
            pool = ProcessPoolExecutor(min(len(specs), os.cpu_count() or 1, _MOST_PROCESSES), context)
        stack.callback(pool.shutdown, cancel_futures=True)
        bars = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
        task = bars.add_task("Checking", total=examples * len(specs))
        pending = {pool.submit(_check_one, spec, device, examples, seed, done) for spec in specs}
        while pending:
            finished, pending = wait(pending, timeout=0.1)
            bars.update(task, completed=sum(done.values()))
            for code, text in (future.result() for future in finished):
                console.print(f"{'FAILED' if code else 'ok'} ", style="red" if code else "green", end="")
                console.print(text)
                status = max(status, code)
    return status
