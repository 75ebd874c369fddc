"""Times random large formulas, windows and scatters beside PyTorch, to find what kgen is slow on.

Workers compile and check their cases side by side, and then take turns to time them.
"""

import multiprocessing
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from benchmarks import random_scatters, random_windows
from benchmarks.random_formulas import draw_formula
from kgen.tools.clock import median_microseconds

TARGET = 1.5
COMPILE_SECONDS, ROUND_SECONDS = 65, 0.002
# A call that takes this long is timed once.
SLOW_SECONDS = 0.02
MOST_WORKERS = 16


@dataclass(frozen=True)
class Family:
    draw: Callable
    count: int
    checks_at_once: int
    # Eager PyTorch is one call of a library, which may well beat `torch.compile`.
    has_library: bool = False


FAMILIES = {
    # Eager PyTorch stores every term of a pairwise reduction, so only a few checks fit in memory together.
    "formulas": Family(draw_formula, 200, 3),
    "windows": Family(random_windows.draw_window, random_windows.COUNT, 8, has_library=True),
    "scatters": Family(random_scatters.draw_scatter, random_scatters.COUNT, 8),
}


@dataclass(frozen=True)
class Row:
    title: str
    keeps_exact: bool = False
    peer: str = "eager"
    ours: float = 0
    theirs: float = 0
    failure: str = ""
    compiled: bool = False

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


def _prepare(case, compiles, times_eager, checking):
    """The op, checked, and its peers by name. All have run once."""
    op, eager, tensors = case.op(), case.function(), case.tensors("cuda")
    results, peers = op.unpack(op(*tensors)), {}
    with checking:
        torch.backends.cudnn.benchmark = False
        case.check(results, tensors)
        torch.backends.cudnn.benchmark = True
        if times_eager:
            peers["eager"] = eager
            eager(*tensors)
        torch.cuda.empty_cache()
    if compiles:
        peers["compile"] = torch.compile(eager, dynamic=False)
        peers["compile"](*tensors)
    return op, peers


def _timed(row, op, peers, tensors, family):
    times = [(_microseconds(peer, tensors), name) for name, peer in peers.items()]
    if family.has_library:
        # cuDNN chose its kernel on a busy GPU. Each thread has its own choices, so a new one tunes again.
        with ThreadPoolExecutor(1) as thread:
            times.append((thread.submit(_microseconds, peers["eager"], tensors).result(), "eager"))
    theirs, peer = min(times)
    return replace(row, ours=_microseconds(op, tensors), theirs=theirs, peer=peer)


def _work(parent, family, cases, deadline, checking):
    """Sends rows, with None after each of its two phases, and then waits for its turn."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    # Every case's peer has the same code, and past this limit it would quietly run eagerly.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6
    ready = []
    for title, seed in iter(cases.get, None):
        case = family.draw(seed)
        compiles = case.worth_compiling and time.time() < deadline
        row = Row(title, case.keeps_exact, compiled=compiles)
        try:
            ready.append((row, case, _prepare(case, compiles, family.has_library or not compiles, checking)))
        except Exception as error:  # noqa: BLE001
            parent.send(replace(row, failure=" ".join(f"{type(error).__name__}: {error}".split())[:300]))
        # After a kernel's fault this raises, and leaves the other cases to the other workers.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    parent.send(None)
    parent.recv()
    for row, case, (op, peers) in ready:
        parent.send(_timed(row, op, peers, case.tensors("cuda"), family))
    torch.cuda.empty_cache()
    parent.send(None)
    parent.poll(None)  # Leaving the GPU now would disturb the next worker's times.


def _measured(family, seeds, deadline):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    cases, checking, workers = context.Queue(), context.Semaphore(family.checks_at_once), []
    count = min(os.cpu_count(), MOST_WORKERS, len(seeds))
    # Those that take longest to prepare go first.
    ordered = sorted(seeds.items(), key=lambda case: not family.draw(case[1]).worth_compiling)
    for case in [*ordered, *[None] * count]:
        cases.put(case)
    for _ in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(theirs, family, cases, deadline, checking), daemon=True).start()
        theirs.close()
        workers.append(ours)
    for is_timing in (False, True):
        for worker in workers:
            with suppress(EOFError, ConnectionError):  # It died, and its cases are reported as lost.
                if is_timing:
                    worker.send(None)
                yield from iter(worker.recv, None)


def run(families, count, only, chosen_peers, seconds):
    rows = [row for name in families for row in _sweep(name, count, only, chosen_peers, seconds)]
    if any(row.failure for row in rows):
        sys.exit(1)


def _sweep(name, count, only, chosen_peers, seconds):
    family = FAMILIES[name]
    titles = {f"#{seed} {family.draw(seed).title}": seed for seed in range(count or family.count)}
    seeds = {title: seed for title, seed in titles.items() if only in title}
    if not seeds:
        return []
    deadline = time.time() + (seconds or COMPILE_SECONDS) if "compile" in chosen_peers else 0
    rows = {title: Row(title, failure="lost with its worker") for title in seeds}
    for row in _measured(family, seeds, deadline):
        rows[row.title] = row
        print(row, file=sys.stderr, flush=True)
    print(f"\n## {name.capitalize()}\n")
    report(list(rows.values()))
    if len(seeds) == 1:
        print(f"\n{family.draw(*seeds.values()).spec}")
    return rows.values()


def report(rows):
    timed = sorted((row for row in rows if not row.failure), key=lambda row: -row.ratio)
    print("| kgen / peer | kgen | peer's time | peer | case |\n| --: | --: | --: | --- | --- |")
    print(*timed[:20], sep="\n")
    if timed:
        slow = Counter(row.keeps_exact for row in timed if row.ratio > TARGET)
        compiled = sum(row.compiled for row in timed)
        print(
            f"\n{len(timed)} cases, {compiled} of them beside torch.compile. "
            f"The geometric mean is {statistics.geometric_mean(row.ratio for row in timed):.2f}, "
            f"and the worst {timed[0].ratio:.2f}.\n"
            f"{slow[False]} are over {TARGET}, and {slow[True]} more that keep a float32 factor exact "
            "where the peer rounds it (*)."
        )
    for row in rows:
        if row.failure:
            print(f"Failed: {row}")
