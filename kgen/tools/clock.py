"""Times calls that run back to back."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

ROUNDS = 5
Calls = Sequence[Callable[[], object]]
# Returns once the call that gave this result is done.
Wait = Callable[[object], object]


def rounds(calls: Calls, wait: Wait, round_seconds: float) -> Iterator[float]:
    """The microseconds of a call in one round after another, each of which takes the calls in turn."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for i in range(count):
            result = calls[i % len(calls)]()
        wait(result)
        return (time.perf_counter() - start) / count

    seconds(1)
    count = max(round(round_seconds / seconds(len(calls))), len(calls))
    while True:
        yield seconds(count) * 1e6


def median_microseconds(calls: Calls, wait: Wait, round_seconds: float) -> float:
    return statistics.median(islice(rounds(calls, wait, round_seconds), ROUNDS))
