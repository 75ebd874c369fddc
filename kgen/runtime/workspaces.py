"""Memory that the kernels of one stream share. They run one after another, so one copy is enough."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from kgen.runtime.libraries import Library, Reserved, load_cupy

# Only streams that give no sign of their end can pile up: those that PyTorch takes from other libraries.
_MOST_STREAMS = 256
_PER_THREAD_STREAM = 2


@dataclass(frozen=True, slots=True)
class Workspace:
    scratch_bytes: int
    zeroed_bytes: int
    scratch: Reserved
    # Every kernel leaves it as zeros again.
    zeroed: Reserved
    # The one that this outgrew, if freeing it would wait for the GPU.
    outgrown: "Workspace | None" = None


_Table = dict[tuple[Library, int, int], Workspace]


class _OfThread(threading.local):
    """One handle stands for a different stream in each thread."""

    def __init__(self) -> None:
        self.table: _Table = {}


_of_streams: _Table = {}
_of_thread = _OfThread()


def new_workspace(
    reserve: Callable[[int], Reserved],
    stream: int,
    scratch_bytes: int,
    zeroed_bytes: int,
    outgrown: Workspace | None = None,
) -> Workspace:
    scratch, zeroed = reserve(scratch_bytes), reserve(zeroed_bytes)
    if zeroed_bytes:
        load_cupy().cuda.runtime.memsetAsync(zeroed[1], 0, zeroed_bytes, stream)
    return Workspace(scratch_bytes, zeroed_bytes, scratch, zeroed, outgrown)


def workspace_of(
    library: Library, device: int, stream: int, scratch_bytes: int, zeroed_bytes: int
) -> Workspace:
    """The current stream's, with at least this much room. It lasts until the stream is dropped."""
    table = _of_thread.table if stream == _PER_THREAD_STREAM else _of_streams
    old = table.get(key := (library, device, stream))
    if old and old.scratch_bytes >= scratch_bytes and old.zeroed_bytes >= zeroed_bytes:
        return old
    if len(table) >= _MOST_STREAMS:
        table.clear()
    # A pool would hand an ended thread's memory to a new thread, while the old one's kernels still run.
    pooled = library.pools_workspaces and stream != _PER_THREAD_STREAM
    if pooled and not old:
        library.when_stream_is_dropped(device, lambda: table.pop(key, None))
    sizes = (
        _power_of_two(max(scratch_bytes, old.scratch_bytes if old else 0)),
        _power_of_two(max(zeroed_bytes, old.zeroed_bytes if old else 0)),
    )
    reserve = library.reserve if pooled else library.reserve_outside_pool
    table[key] = workspace = new_workspace(reserve, stream, *sizes, None if pooled else old)
    return workspace


def _power_of_two(size: int) -> int:
    return size and 1 << (size - 1).bit_length()
