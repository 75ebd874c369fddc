"""Long runs of calls, after which memory must be where it was. Each needs a process to itself."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from itertools import count
from pathlib import Path

import numpy as np

from kgen import ops
from tests.helpers import formula

THREADS, WARM_UP, CALLS = 8, 12_000, 100_000


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def soak(library):
    """Changing shapes from many streams. Prints how many bytes the host's and the device's memory grew by."""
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
        reserved = xp.cuda.memory_reserved() if on_gpu else xp.get_default_memory_pool().total_bytes()
        return np.array([resident_bytes(), reserved])

    with ThreadPoolExecutor(THREADS) as pool:
        before = memory_after(WARM_UP)
        print(*(memory_after(CALLS) - before))


class Mixture:
    """New shapes, lists, params, streams, threads and captures, with CuPy and PyTorch in turn."""

    def __init__(self):
        self.cupy, self.torch = import_module("cupy"), import_module("torch")
        self.shift = formula(
            "sum(x + by, over=i) * gain", "int64[]", x="int32[i]", by="int32[i]", params={"gain": 1}
        )
        ones = self.torch.ones(2**21, dtype=self.torch.int32, device="cuda")
        self.ones = {self.torch: ones, self.cupy: self.cupy.from_dlpack(ones)}
        self.torch.cuda.synchronize()
        self.serials = count(1)

    def ten_calls(self, xp):
        n, ones = next(self.serials), self.ones[xp]
        borrowed = self.ones[self.cupy if xp is self.torch else self.torch]
        length = 2000 if n % 20 == 0 else 8
        lengths = [2**20 + 16 * (3 * n + i) for i in range(3)]
        results = [
            *(ops.sum(ones[:length]) for length in lengths),
            self.shift(ones[:length], [n] * length),
            self.shift(ones[:8], 1, gain=ops.sum(ones[:4])),
            self.shift(ones[:8], borrowed[:8]),
            ops.sort(ones[: 2**16])[-1],
            ops.cumsum(ones)[-1],
            ops.max(ones),
        ]
        assert [r.item() for r in results] == [*lengths, length * (n + 1), 64, 16, 1, len(ones), 1]

    def on_new_stream(self, xp, per_thread):
        if xp is self.torch:
            stream = xp.cuda.stream(xp.cuda.Stream())
        else:
            stream = xp.cuda.Stream.ptds if per_thread else xp.cuda.Stream(non_blocking=True)
        with stream:
            self.ten_calls(xp)

    def capture(self, xp):
        n, ones = next(self.serials), self.ones[xp]

        def five_calls():
            results = [ops.sort(ones), ops.cumsum(ones), ops.sum(ones), ops.max(ones)]
            return [*results, self.shift(ones[:8], [n] * 8)]

        if xp is self.torch:
            with xp.cuda.stream(xp.cuda.Stream()):
                (graph := xp.cuda.CUDAGraph()).capture_begin()
                results = five_calls()
                graph.capture_end()
            graph.replay()
        else:
            with xp.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                results = five_calls()
                stream.end_capture().launch()
                stream.synchronize()
        assert [r.reshape(-1)[-1].item() for r in results] == [1, len(ones), len(ones), 1, 8 * (n + 1)]

    def run(self, calls):
        for _ in range(calls // 50):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(self.on_new_stream, [self.cupy, self.torch] * 2, [False, False, True, False]))
            self.capture(self.cupy)
            self.capture(self.torch)

    def memory(self):
        """The bytes in use on the host and on the whole GPU."""
        self.torch.cuda.synchronize()
        gc.collect()
        time.sleep(0.6)  # What a graph kept is let go a moment after it.
        self.cupy.get_default_memory_pool().free_all_blocks()
        self.torch.cuda.empty_cache()
        free, total = self.torch.cuda.mem_get_info()
        return np.array([resident_bytes(), total - free])


def mixed_soak():
    """Prints how many bytes the host's and the device's memory grew by, once every cache is full."""
    mixture = Mixture()
    mixture.run(18_000)  # The largest caches take 4,096 shapes to fill.
    before = mixture.memory()
    mixture.run(10_000)
    print(*(mixture.memory() - before))
