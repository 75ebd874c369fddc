"""A rough time for any plan at any lengths, so that an export avoids one that would starve the GPU.

It is in bytes that the GPU could move meanwhile. `templates/export/launcher.cu.j2` works it out too.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from kgen.formulas import estimate, least
from kgen.schedule.maps import Plain
from kgen.target import SECTOR_BYTES
from kgen.tile.job import Launch

# What each point costs a kernel for small calls, which neither packs its loads nor shares them.
_POINT_BYTES = 8

# A kernel's bytes, its blocks, and the threads of each.
Load = tuple[int, int, int]


def load_of(launch: Launch) -> Load:
    job, nest = launch.job, launch.job.nest
    if isinstance(launch.kernel.tiling, Plain):
        # Each thread walks along its own result's terms, a sector at a time.
        return job.points * SECTOR_BYTES, launch.blocks, least(launch.threads, nest.points(nest.parallel))
    if job.is_small:
        return job.points * _POINT_BYTES, launch.blocks, launch.threads
    sizes = {access: nest.points(access.axes) * access.buffer.dtype.size for access in nest.accesses}
    # Windows read each element many times, but from memory only once.
    once = (size // max(estimate(size) // max(nest.footprint(x), 1), 1) for x, size in sizes.items())
    return sum(once), launch.blocks, launch.threads


@dataclass(frozen=True)
class Rates:
    multiprocessors: int
    # So many threads keep one busy.
    busy_threads: int = 256
    thread_bytes: int = 16
    launch_bytes: int = 2**23

    def effort(self, loads: Iterable[Load]) -> float:
        return sum(self._of_kernel(*load) for load in loads)

    def least_effort(self, size: int) -> float:
        return self._of_kernel(size, self.multiprocessors, self.busy_threads)

    def _of_kernel(self, size: int, blocks: int, threads: int) -> float:
        busy = max(blocks, 1) * min(max(threads, 1) / self.busy_threads, 1)
        work = size + self.thread_bytes * blocks * threads
        return self.launch_bytes + work * max(self.multiprocessors / busy, 1)
