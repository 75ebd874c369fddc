"""Keeps objects alive for as long as the GPU may use their memory, and no longer.

That is until a launch has finished, or for a captured one, until its graph is destroyed. A thread watches
for both. CUDA's own callbacks would not do: they may not free memory, and can deadlock on the GIL.
"""

import atexit
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from kgen.runtime import driver
from kgen.runtime.libraries import load_cupy

# Seconds between looks: while a launch is under way, while calls come so fast that taking the GIL would
# slow them, and while only graphs are left.
_LAUNCH_PAUSE, _BUSY_PAUSE, _GRAPH_PAUSE = 0.001, 0.008, 0.25
_BUSY_LAUNCHES = 3


@dataclass
class _Hold:
    device: int
    end: driver.Event | driver.GraphEnd
    objects: list[object] = field(default_factory=list)


class _Keeper:
    def __init__(self) -> None:
        self.lock, self.news = threading.Lock(), threading.Event()
        # By device and stream, in the order that they finish.
        self.launches: dict[tuple[int, int], list[_Hold]] = {}
        # By the number of their capture.
        self.graphs: dict[int, _Hold] = {}
        self.thread: threading.Thread | None = None
        self.stopped = False
        # The thread's current one.
        self.device: int | None = None

    def keep(self, objects: object, device: int, stream: int) -> None:
        capture = driver.capture_of(stream)
        with self.lock:
            if capture is None:
                hold = _Hold(device, driver.Event(stream), [objects])
                self.launches.setdefault((device, stream), []).append(hold)
            else:
                number, graph = capture
                if number not in self.graphs:
                    self.graphs[number] = _Hold(device, driver.GraphEnd(graph))
                self.graphs[number].objects.append(objects)
            if self.thread is None:
                self.thread = threading.Thread(target=self._watch, args=[device], name="kgen", daemon=True)
                self.thread.start()
                atexit.register(self._stop, self.thread)
        if not self.news.is_set():
            self.news.set()

    def _watch(self, device: int) -> None:
        self._move_to(device)
        with driver.beside_captures():
            released = 0
            while not self.stopped:
                if not self.launches:
                    self.news.wait(_GRAPH_PAUSE if self.graphs else None)
                time.sleep(_BUSY_PAUSE if released >= _BUSY_LAUNCHES else _LAUNCH_PAUSE)
                self.news.clear()
                released = self._release()

    def _move_to(self, device: int) -> None:
        """Freeing would otherwise start a context on GPU 0, which the program may not be using."""
        if device != self.device:
            load_cupy().cuda.runtime.setDevice(device)
            self.device = device

    def _release(self) -> int:
        with self.lock:
            ended = [*self._take_ended()]
        for hold in ended:
            self._move_to(hold.device)
            hold.objects.clear()
            hold.end.close()
        return len(ended)

    def _take_ended(self) -> Iterator[_Hold]:
        for key, holds in [*self.launches.items()]:
            while holds and holds[0].end.has_passed():
                yield holds.pop(0)
            if not holds:
                del self.launches[key]
        for number, hold in [*self.graphs.items()]:
            if hold.end.has_passed():
                yield self.graphs.pop(number)

    def _stop(self, thread: threading.Thread) -> None:
        """Python's exit would cut the thread off inside some library's destructor."""
        self.stopped = True
        while thread.is_alive():
            self.news.set()
            thread.join(_LAUNCH_PAUSE)


# Takes some objects, the current device, and the stream that has just been given the work that uses them.
keep_while_used = _Keeper().keep
