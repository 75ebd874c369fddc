"""Many calls of changing shapes from many streams. It has a process to itself, since it weighs that."""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np

from kgen import ops

THREADS, WARM_UP, CALLS = 8, 12_000, 100_000


def soak(library):
    """Prints how many bytes the host's and the device's memory grew by."""
    xp = import_module(library)
    on_gpu = {"device": "cuda"} if library == "torch" else {}
    ones = xp.ones((1024, 1024), dtype=xp.int32, **on_gpu)
    streams = [xp.cuda.Stream() for _ in range(THREADS)]
    ones.sum().item()

    def work(stream, calls):
        random = np.random.default_rng()
        shapes = random.integers(1, 33, (calls, 2))[random.permutation(calls)] * [32, 1] + [0, 990]
        with xp.cuda.stream(stream) if on_gpu else stream:
            for some in shapes.reshape(-1, 100, 2):
                totals = [ops.sum(ones[:rows, :columns]) for rows, columns in some.tolist()]
                assert xp.stack(totals).tolist() == some.prod(1).tolist()

    def memory_after(calls):
        list(pool.map(work, streams, [calls // THREADS] * THREADS))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        reserved = xp.cuda.memory_reserved() if on_gpu else xp.get_default_memory_pool().total_bytes()
        return np.array([resident, reserved])

    with ThreadPoolExecutor(THREADS) as pool:
        before = memory_after(WARM_UP)
        print(*(memory_after(CALLS) - before))
