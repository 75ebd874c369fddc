"""Checks several specs at once, each in a process of its own, behind progress bars."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import cast

from rich.console import Console
from rich.progress import Progress

from kgen.api.op import Op
from kgen.cli.endings import interrupts_held, tidy_endings
from kgen.errors import Error, Mismatch
from kgen.verify.check import check

MISMATCH, BAD_INPUT = 1, 2
# Each holds a CUDA context, or runs a compiler on every core.
_MOST_PROCESSES = 8
# Ctrl-C reaches the workers too, and each gets this long to remove its temporary files.
_TIDYING_SECONDS = 0.1


Outcome = tuple[int, str]


def _check_one(
    spec: str,
    progress: Callable[[int], object],
    *,
    find: Callable[[str], Op],
    device: str,
    examples: int,
    seed: int,
) -> Outcome:
    try:
        report = check(find(spec), device=device, examples=examples, seed=seed, progress=progress)
    except Error as error:
        return MISMATCH if isinstance(error, Mismatch) else BAD_INPUT, str(error)
    return 0, str(report)


def _work(check_one: Callable[..., Outcome], parent: Connection) -> None:
    """Answers each spec with counts of the calls that are done, and then with its outcome."""
    with tidy_endings(), suppress(EOFError, ConnectionError):
        while True:
            parent.send(check_one(parent.recv(), parent.send))


def _in_processes(
    check_one: Callable[..., Outcome], specs: Sequence[str], progress: Callable[[int], object]
) -> Iterator[Outcome]:
    """An executor could not stop a check that has started."""
    context, waiting, done = multiprocessing.get_context("spawn"), list(reversed(specs)), {}
    workers, busy = [], {}

    def hand_out(pipe: Connection) -> None:
        if waiting:
            busy[pipe] = waiting.pop()
            pipe.send(busy[pipe])
        else:
            pipe.close()

    try:
        for _ in range(min(len(specs), os.cpu_count() or 1, _MOST_PROCESSES)):
            ours, theirs = context.Pipe()
            with theirs, interrupts_held():
                (worker := context.Process(target=_work, args=(check_one, theirs), daemon=True)).start()
            workers.append(worker)
            hand_out(ours)
        while busy:
            for pipe in cast(list[Connection], wait(list(busy))):
                try:
                    message = pipe.recv()
                except (EOFError, ConnectionError):
                    raise Error(f"the process that was checking {busy[pipe]} ended early.") from None
                if isinstance(message, int):
                    done[busy[pipe]] = message
                    progress(sum(done.values()))
                else:
                    del busy[pipe]
                    hand_out(pipe)
                    yield message
    finally:
        for worker in workers:
            worker.join(_TIDYING_SECONDS)
            worker.kill()


def check_all(
    specs: Sequence[str], find: Callable[[str], Op], device: str, examples: int, seed: int, console: Console
) -> int:
    """Prints each result as it comes, and returns the exit status."""
    status, check_one = 0, partial(_check_one, find=find, device=device, examples=examples, seed=seed)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        task = bars.add_task("Checking", total=examples * len(specs))

        def progress(done: int) -> None:
            bars.update(task, completed=done)

        for code, text in (
            _in_processes(check_one, specs, progress) if len(specs) > 1 else [check_one(specs[0], progress)]
        ):
            console.print(f"{'FAILED' if code else 'ok'} ", style="red" if code else "green", end="")
            console.print(text)
            status = max(status, code)
    return status
