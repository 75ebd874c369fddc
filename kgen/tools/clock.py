"""Times calls that run back to back."""

import statistics
import time
from collections.abc import Callable, Sequence

_ROUNDS = 5
Calls = Sequence[Callable[[], object]]


def median_microseconds(calls: Calls, wait: Callable[[object], object], round_seconds: float) -> float:
    """Of one call, over some rounds that each take the calls in turn and then `wait` for the last result."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for i in range(count):
            result = calls[i % len(calls)]()
        wait(result)
        return (time.perf_counter() - start) / count

    seconds(1)
    count = max(round(round_seconds / seconds(len(calls))), len(calls))
    return statistics.median(seconds(count) for _ in range(_ROUNDS)) * 1e6
