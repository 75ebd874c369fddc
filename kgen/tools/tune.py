"""Searches for the fastest schedule of one call, and adds it to a spec's text."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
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
from kgen.schedule.contract import Contract
from kgen.schedule.reductions import TeamReduce
from kgen.schedule.sweeps import SweepTiles
from kgen.schedule.transposes import SkewedTile, Tile
from kgen.target import Target
from kgen.tools.bench import Bench

Keys = dict[str, Any]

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
    """Schedules for each skeleton in the plan, those that change the least first. None changes meaning."""
    choices: dict[str, Sequence[Any]] = {"threads": [128, 512, 256, 64, 1024], "vector": [4, 8, 2, 1, 16]}
    for tiling in (kernel.tiling for kernel in plan_call(replace(call, schedule=Schedule()), target).kernels):
        if isinstance(tiling, Contract):
            loops = [*(side.loops[-1] for side in tiling.sides), tiling.depth.loops[-1]]
            sides = [*product([128, 64, 256, 32, 16], repeat=2)]
            tiles = [*sides, *((*side, depth) for depth in (32, 16) for side in sides)]
            choices = {"tile": [_by_axis(call, loops, tile) for tile in tiles], "threads": [32, 64, 128, 256]}
            break
        if isinstance(tiling, SweepTiles):
            walks = [walk for walk in (tiling.rows, tiling.columns, tiling.outputs) if walk.loops]
            shapes = product([128, 64, 32, 16], [128, 64, 32], [256, 128, 64])
            loops = [walk.loops[-1] for walk in walks]
            choices = {"tile": [_by_axis(call, loops, shape[not tiling.rows.loops :]) for shape in shapes]}
            break
        if isinstance(tiling, Tile | SkewedTile):
            choices["tile"] = [
                _by_axis(call, tiling.tiles.loops[-2:], tile) for tile in product([64, 32, 128, 16], repeat=2)
            ]
        if isinstance(tiling, TeamReduce) and tiling.split:
            choices["combine"] = ["two_pass"]
    combinations = (
        {key: value for key, value in zip(choices, values, strict=True) if value}
        for values in product(*([None, *values] for values in choices.values()))
    )
    return iter(sorted(combinations, key=len))


def _by_axis(call: Call, loops: Sequence[str], sides: Sequence[int]) -> dict[str, int]:
    """A schedule can name only the spec's own axes."""
    named = {*call.program.spec.axes} - {BATCH}
    return {
        axis: side for loop, side in zip(loops, sides, strict=False) if (axis := axes_of(loop)[-1]) in named
    }


def tune(bench: Bench, seconds: float, progress: Callable[[float], object] = lambda _: None) -> Tuning:
    """`progress` is told the share of the search that is done."""
    start, call, target = time.monotonic(), bench.call, bench.target
    own = compile_call(call, target)
    expected = bench.run(own)
    # Many schedules come to the same plan.
    distinct: dict[object, tuple[Keys, Executable]] = {}
    for keys in candidates(call, target):
        if time.monotonic() - start < seconds / 3:
            executable = compile_call(
                replace(call, schedule=parse_schedule(keys, call.program.spec.site)), target
            )
            distinct.setdefault(_identity(executable), (keys, executable))
    distinct.pop(_identity(own), None)

    def cost(executable: Executable) -> float:
        return max(bench.microseconds(executable), _HOST_MICROSECONDS * (1 + len(executable.steps)))

    timed, rejected = [], []
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        builds = [pool.submit(bench.build, executable) for _, executable in distinct.values()]
        for i, ((keys, executable), build) in enumerate(zip(distinct.values(), builds, strict=True)):
            if (spent := (time.monotonic() - start) / seconds) >= 1:
                break
            progress(max(spent, i / len(builds)))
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
