"""Searches for the fastest schedule of one call, and adds it to a spec's text."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import product, takewhile
from typing import Any, cast

from kgen.api.op import Op, define
from kgen.call import Call
from kgen.dtypes import from_numpy
from kgen.errors import Error
from kgen.ir.nodes import BATCH
from kgen.lang.parse import parse_schedule
from kgen.lang.spec import Schedule
from kgen.lower.loops import axes_of
from kgen.pipeline import compile_call
from kgen.planning import plan_call
from kgen.runtime.executable import Executable
from kgen.schedule.reductions import TeamReduce
from kgen.target import Target
from kgen.tile.kernel import Sides
from kgen.tools.bench import Bench

Keys = dict[str, Any]
# Is told the share of the search that is done.
Progress = Callable[[float], object]

# A gain smaller than this is noise.
WORTHWHILE = 1.02
_FINALISTS = 3
# A call takes the host about this long, and as long again for each launch.
_HOST_MICROSECONDS = 5


@dataclass(frozen=True)
class Tuning:
    # The winner's keys, or None if the spec's own schedule is as fast.
    keys: Keys | None
    microseconds: float
    before: float
    tried: int
    untried: int
    # Those whose results differed from the spec's own.
    rejected: tuple[Keys, ...]


def candidates(call: Call, target: Target) -> Iterator[Keys]:
    """Schedules around those of the plan's kernels, the nearest first. None changes meaning."""
    tilings = [kernel.tiling for kernel in plan_call(replace(call, schedule=Schedule()), target).kernels]
    # Products have the most sides, and most often take the most time.
    every = dict.fromkeys((*_by_axis(call, tiling.scheduled_sides()).items(),) for tiling in tilings)
    tiles = sorted(every, key=len, reverse=True)
    # Each choice is some keys, and how far it goes from the default.
    choices: list[list[tuple[Keys, float]]] = [
        [({"tile": tile}, far) for sides in tiles if sides for tile, far in _tiles_near(dict(sides))],
        [({"threads": n}, 1 + (n in (32, 1024))) for n in (128, 512, 256, 64, 1024, 32)],
        [({"vector": n}, 1) for n in (4, 8, 2, 1, 16) if () in tiles],
        [({"combine": "two_pass"}, 1)] * any(isinstance(own, TeamReduce) and own.split for own in tilings),
    ]
    unchanged: tuple[Keys, float] = {}, 0
    combinations = product(*([unchanged, *own] for own in choices))
    for parts in sorted(combinations, key=lambda parts: sum(far for _, far in parts)):
        yield {key: value for keys, _ in parts for key, value in keys.items()}


def _tiles_near(sides: Mapping[str, int]) -> Iterator[tuple[dict[str, int], float]]:
    """Only the last three sides change. A step that keeps the tile's area counts as a short one."""
    for steps in product(*([0] * (len(sides) - i > 3) or (0, 1, -1, 2, -2) for i in range(len(sides)))):
        tile = {axis: int(side * 2.0**step) for (axis, side), step in zip(sides.items(), steps, strict=True)}
        if all(tile.values()):
            yield tile, max((sum(map(abs, steps)) + abs(sum(steps))) / 2, 1)


def _by_axis(call: Call, sides: Sides) -> dict[str, int]:
    """A schedule can name only the spec's own axes."""
    named = {*call.program.spec.axes} - {BATCH}
    return {axis: side for loops, side in sides if loops and (axis := axes_of(loops[-1])[-1]) in named}


def rivals(call: Call, target: Target, seconds: float) -> Iterator[tuple[Keys, Executable]]:
    """The candidates that give plans of their own, which most do not, until the time is up."""
    end, seen = time.monotonic() + seconds, {_identity(compile_call(call, target))}
    for keys in takewhile(lambda _: time.monotonic() < end, candidates(call, target)):
        executable = compile_call(
            replace(call, schedule=parse_schedule(keys, call.program.spec.site)), target
        )
        if (identity := _identity(executable)) not in seen:
            seen.add(identity)
            yield keys, executable


def tune(bench: Bench, seconds: float, progress: Progress = lambda _: None) -> Tuning:
    end = time.monotonic() + seconds
    distinct = list(rivals(bench.call, bench.target, seconds / 3))
    return fastest(bench, distinct, end - time.monotonic(), progress)


def fastest(
    bench: Bench,
    distinct: Sequence[tuple[Keys, Executable]],
    seconds: float,
    progress: Progress = lambda _: None,
) -> Tuning:
    """Checks and times as many rivals as there is time for."""
    start, own = time.monotonic(), compile_call(bench.call, bench.target)
    expected = bench.run(own)

    def cost(executable: Executable) -> float:
        return max(bench.microseconds(executable), _HOST_MICROSECONDS * (1 + len(executable.steps)))

    timed, rejected = [], []
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        builds = [pool.submit(bench.build, executable) for _, executable in distinct]
        for i, ((keys, executable), build) in enumerate(zip(distinct, builds, strict=True)):
            if (spent := time.monotonic() - start) >= seconds:
                break
            progress(max(spent / seconds, i / len(builds)))
            build.result()
            if all(map(_agree, bench.run(executable), expected)):
                timed.append((cost(executable), keys, executable))
            else:
                rejected.append(keys)
    finally:
        pool.shutdown(cancel_futures=True)
    # The best few are timed again in turns, since the clock drifts as the GPU warms up.
    finalists: list[tuple[Keys | None, Executable]] = [(None, own)]
    finalists += [
        (keys, executable) for _, keys, executable in sorted(timed, key=lambda entry: entry[0])[:_FINALISTS]
    ]
    turns = [[cost(executable) for _, executable in finalists] for _ in range(3)]
    times = [sorted(each)[1] for each in zip(*turns, strict=True)]
    best = times.index(min(times)) if min(times) * WORTHWHILE < times[0] else 0
    tried = len(timed) + len(rejected)
    return Tuning(finalists[best][0], times[best], times[0], tried, len(distinct) - tried, tuple(rejected))


def _identity(executable: Executable) -> object:
    return executable.source, *((step.blocks, step.threads, *step.slots) for step in executable.steps)


@cache
def _comparison() -> Op:
    return define(
        "comparison",
        types={"T": "any"},
        inputs={"x": "T[...]", "y": "T[...]"},
        outputs={"different": "int64[]", "error": "float64[]", "size": "float64[]"},
        compute={
            "same": "x == y or (isnan(x) and isnan(y))",
            "different": "sum(not same, over=...)",
            "error": "sum(square(float64(x) - float64(y)), over=..., where=not same)",
            "size": "sum(square(float64(y)), over=..., where=isfinite(y))",
        },
    )


def _agree(result: Any, expected: Any) -> bool:
    """Equal, but for another order of float additions, which may even tip an index or a rounding."""
    different, error, size = (value.item() for value in _comparison()(result, expected))
    dtype = from_numpy(expected.dtype)
    if not dtype.is_float:
        return bool(different <= expected.size // 10_000)
    return bool(error <= size * 4.0 ** max(1 - dtype.precision, 10 - dtype.computed.precision))


def with_condition(keys: Keys, call: Call) -> Keys:
    """The keys, for calls of these sizes alone, and only of the gradient if that is what was tuned."""
    spec = call.program.spec
    inputs = spec.written.inputs.values()
    sizes = [
        f"size({axis}) == {size}"
        for axis, size in call.shapes.sizes.items()
        if any(axis in t.axes for t in inputs)
    ]
    return {"when": " and ".join(sizes) or "True", **({"backward": True} if spec.is_backward else {}), **keys}


def _toml_value(value: Any) -> str:
    """A schedule's strings, integers and bools are written in TOML as they are in JSON."""
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    pairs = (f"{key if key.isascii() else _toml_value(key)} = {item}" for key, item in value.items())
    return f"{{ {', '.join(pairs)} }}"


def as_toml(keys: Keys) -> str:
    return "[[schedule]]\n" + "".join(f"{key} = {_toml_value(value)}\n" for key, value in keys.items())


def add_schedule(text: str, keys: Keys) -> str:
    """The spec with this schedule first, in place of any for the same calls, and with all its comments."""
    import tomlkit
    from tomlkit.items import AoT, Table

    document = tomlkit.parse(text)
    old = document.item("schedule") if "schedule" in document else None
    if old is None:
        return f"{text.rstrip()}\n\n{as_toml(keys)}"
    tables = list(old.body) if isinstance(old, AoT) else [old] if isinstance(old, Table) else []
    if not tables or any(
        table.is_super_table() or any(key and key.is_dotted() for key, _ in table.value.body)
        for table in tables
    ):
        raise Error("the spec's `schedule` is not written as [schedule] tables, so add the new one yourself.")
    (new,) = cast(AoT, tomlkit.parse(as_toml(keys))["schedule"]).body
    alike = (table for table in tables if table.get("backward", False) == keys.get("backward", False))
    if same := next((table for table in alike if table.get("when") == keys["when"]), None):
        for key in same.keys() - keys.keys():
            del same[key]
        same.update(new)
    else:
        document["schedule"] = AoT([new.add(tomlkit.nl()), *tables], parsed=True)
    return tomlkit.dumps(document)
