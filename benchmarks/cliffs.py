"""Times random large formulas beside `torch.compile`, to find the spellings that kgen is slow on.

Workers compile and check their cases side by side, and then take turns to time them.
"""

import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from benchmarks.random_formulas import draw_formula
from kgen.tools.clock import median_microseconds

TARGET = 1.5
COMPILE_SECONDS, ROUND_SECONDS = 65, 0.002
# A call that takes this long is timed once.
SLOW_SECONDS = 0.02
# Eager PyTorch stores every term of a pairwise reduction, so only a few checks fit in memory together.
MOST_WORKERS, CHECKS_AT_ONCE = 16, 3


@dataclass(frozen=True)
class Row:
    title: str
    keeps_exact: bool = False
    peer: str = "eager"
    ours: float = 0
    theirs: float = 0
    failure: str = ""

    @property
    def ratio(self):
        return self.ours / self.theirs

    def __str__(self):
        if self.failure:
            return f"{self.title}: {self.failure}"
        figures = f"{self.ratio:.2f}{'*' * self.keeps_exact} | {self.ours:.0f} | {self.theirs:.0f}"
        return f"| {figures} | {self.peer} | {self.title} |"


def _microseconds(function, tensors):
    function(*tensors)
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*tensors)
    torch.cuda.synchronize()
    if (seconds := time.perf_counter() - start) > SLOW_SECONDS:
        return seconds * 1e6
    return median_microseconds(
        [lambda: function(*tensors)], lambda _: torch.cuda.synchronize(), ROUND_SECONDS
    )


def _prepare(formula, compiles, checking):
    """The op, checked, and its peer. Both have run once."""
    op, peer, tensors = formula.op(), formula.function(), formula.tensors("cuda")
    results = op.unpack(op(*tensors))
    with checking:
        formula.check(results, tensors)
        if not compiles:
            peer(*tensors)
        torch.cuda.empty_cache()
    if compiles:
        peer = torch.compile(peer, dynamic=False)
        peer(*tensors)
    return op, peer


def _work(parent, cases, deadline, checking):
    """Sends rows, with None after each of its two phases, and then waits for its turn."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.set_grad_enabled(False)
    # Every case's peer has the same code, and past this limit it would quietly run eagerly.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6
    ready = []
    for title, seed in iter(cases.get, None):
        formula, compiles = draw_formula(seed), time.time() < deadline
        row = Row(title, formula.keeps_exact, "compile" if compiles else "eager")
        try:
            ready.append((row, formula, _prepare(formula, compiles, checking)))
        except Exception as error:  # noqa: BLE001
            parent.send(replace(row, failure=" ".join(f"{type(error).__name__}: {error}".split())[:300]))
        # After a kernel's fault this raises, and leaves the other cases to the other workers.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    parent.send(None)
    parent.recv()
    for row, formula, functions in ready:
        tensors = formula.tensors("cuda")
        ours, theirs = (_microseconds(function, tensors) for function in functions)
        parent.send(replace(row, ours=ours, theirs=theirs))
    torch.cuda.empty_cache()
    parent.send(None)
    parent.poll(None)  # Leaving the GPU now would disturb the next worker's times.


def _measured(seeds, deadline):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    cases, checking, workers = context.Queue(), context.Semaphore(CHECKS_AT_ONCE), []
    count = min(os.cpu_count(), MOST_WORKERS, len(seeds))
    for case in [*seeds.items(), *[None] * count]:
        cases.put(case)
    for _ in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(theirs, cases, deadline, checking), daemon=True).start()
        theirs.close()
        workers.append(ours)
    for is_timing in (False, True):
        for worker in workers:
            with suppress(EOFError, ConnectionError):  # It died, and its cases are reported as lost.
                if is_timing:
                    worker.send(None)
                yield from iter(worker.recv, None)


def run(count, only, chosen_peers, seconds):
    titles = {f"#{seed} {draw_formula(seed).title}": seed for seed in range(count)}
    seeds = {title: seed for title, seed in titles.items() if only in title}
    deadline = time.time() + (seconds or COMPILE_SECONDS) if "compile" in chosen_peers else 0
    rows = {title: Row(title, failure="lost with its worker") for title in seeds}
    for row in _measured(seeds, deadline):
        rows[row.title] = row
        print(row, file=sys.stderr, flush=True)
    report(list(rows.values()))
    if len(seeds) == 1:
        print(f"\n{draw_formula(*seeds.values()).spec}")
    if any(row.failure for row in rows.values()):
        sys.exit(1)


def report(rows):
    timed = sorted((row for row in rows if not row.failure), key=lambda row: -row.ratio)
    print("| kgen / peer | kgen | peer's time | peer | case |\n| --: | --: | --: | --- | --- |")
    print(*timed[:20], sep="\n")
    if timed:
        slow = Counter(row.keeps_exact for row in timed if row.ratio > TARGET)
        compiled = sum(row.peer == "compile" for row in timed)
        print(
            f"\n{len(timed)} cases, {compiled} of them beside torch.compile. "
            f"The geometric mean is {statistics.geometric_mean(row.ratio for row in timed):.2f}.\n"
            f"{slow[False]} are over {TARGET}, and {slow[True]} more that keep a float32 factor exact "
            "where the peer rounds it (*)."
        )
    for row in rows:
        if row.failure:
            print(f"Failed: {row}")
