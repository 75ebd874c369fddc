"""A call's plan in words: each kernel, why it is tiled so, what it takes, and what holds it back."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from kgen.call import Call
from kgen.emit.render import render, template_of
from kgen.errors import Error
from kgen.explain.sweeps import why_not_swept
from kgen.explain.temporaries import why_stored
from kgen.explain.traffic import NOTHING, Meter, Moved, Traffic
from kgen.explain.windows import why_not_staged
from kgen.ir.printer import one_word
from kgen.lower.nest import Slab, Store
from kgen.planning import plan_call
from kgen.runtime import nvrtc
from kgen.schedule.hindrances import hindrances
from kgen.schedule.stencils import Stencil
from kgen.target import SECTOR_BYTES, Target
from kgen.tile.job import Launch
from kgen.tile.kernel import Kernel

# A note is for this many times the bytes that are needed, and this share of a kernel's traffic.
_NOTED_RATIO, _NOTED_SHARE = 1.5, 1 / 16
# A workspace that is less of it, such as a few counters, is not listed.
_SHOWN_SHARE = 1 / 1000


@dataclass(frozen=True)
class Resources:
    registers: int
    shared_bytes: int
    spilled_bytes: int


def resources(source: str, arch: int) -> dict[str, Resources]:
    """Of each kernel, as the assembler reports them."""
    log = nvrtc.assembler_log(source, arch)
    found = {}
    for part in log.split("Compiling entry function '")[1:]:
        figures = (
            re.search(pattern, part)
            for pattern in (r"Used (\d+) reg", r"(\d+) bytes smem", r"(\d+) bytes spill stores")
        )
        found[part.partition("'")[0]] = Resources(*(int(figure[1]) if figure else 0 for figure in figures))
    return found


def size_text(size: float) -> str:
    size = float(f"{size:.3g}")
    unit = next((unit for unit in range(4, 0, -1) if size >= 1000**unit), 0)
    return f"{size / 1000**unit:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][unit]}"


def explain(call: Call, target: Target) -> str:
    plan, program = plan_call(call, target), call.program
    source = render(program, plan.kernels)
    try:
        used, missing = resources(source.text, target.arch) if plan.kernels else {}, ""
    except Error as error:
        used, missing = {}, str(error)
    entries = dict(zip(plan.kernels, source.entries, strict=True))
    inputs, outputs = (
        ", ".join(f"{name}: {program.dtypes[name]}{list(call.shapes.of(name))}" for name in names)
        for names in (program.inputs, program.outputs)
    )
    meter, scratch = Meter(call, plan), sum(plan.scratch.values())
    kernels = list(meter.kernels())
    total = sum((traffic.total for traffic in kernels), NOTHING)
    is_small = all(launch.job.is_small for launch in plan.launches)
    lines = [
        f"{program.spec.name}({inputs}) -> {outputs}",
        f"Planned for sm_{target.arch} with {target.multiprocessors} multiprocessors: "
        f"{_counted(len(plan.launches), 'launch', 'launches')}, "
        f"{size_text(scratch) if scratch else 'no'} scratch.",
        f"It moves {_amount(total)}, for {_amount(meter.needed())} of arguments and results.",
    ]
    for i, traffic in enumerate(kernels):
        job, kernel = traffic.launches[0].job, traffic.launches[0].kernel
        slab, runs = job.nest.slab, [own for own in kernels if own.launches[0].kernel == kernel]
        if slab and runs[0] is not traffic:
            continue
        notes = [*_rereads(traffic, [] if slab else kernels[:i], call), *_waste(traffic)]
        # A small kernel that finishes a large call is no reason for the call to be slow.
        if (not i or kernels[i - 1].launches[0].job is not job) and (is_small or not job.is_small):
            notes += hindrances(job, kernel)
        if not i and not is_small:
            notes += [*why_not_staged(call, target), *why_not_swept(call, target)]
        facts = [
            *_of_launches(traffic.launches, used.get(entries[kernel])),
            *(_of_slabs(slab, len(runs)) if slab else ()),
            *_of_traffic(traffic),
            *(("stores", why) for why in _temporaries(traffic, _within_reach(kernels[i:]), entries, call)),
            *(("slower", note) for note in dict.fromkeys(notes)),
        ]
        lines += ["", entries[kernel], *_labelled(facts)]
    return "\n".join([*lines, *(["", f"Registers and spills are not shown: {missing}"] if missing else [])])


def _of_launches(launches: Sequence[Launch], used: Resources | None) -> Iterator[tuple[str, str]]:
    launch, kernel = launches[0], launches[0].kernel
    yield "skeleton", template_of(kernel).partition(".")[0].replace("_", " ")
    yield "tiling", launch.reason
    grid = f"{_counted(launch.blocks, 'block', 'blocks')} of {launch.threads} threads"
    yield (
        "grid",
        grid
        + f", in clusters of {kernel.needs.cluster}" * (kernel.needs.cluster > 1)
        + f", {len(launches)} times" * (len(launches) > 1),
    )
    if used:
        shared = used.shared_bytes + kernel.needs.shared_bytes
        spills = f"{size_text(used.spilled_bytes)} spilled" if used.spilled_bytes else "no spills"
        yield (
            "uses",
            f"{used.registers} registers, {size_text(shared) if shared else 'no'} shared memory, {spills}",
        )


def _of_slabs(slab: Slab, runs: int) -> Iterator[tuple[str, str]]:
    yield (
        "slabs",
        f"It runs for {runs} of {slab.count} slabs along `{slab.axis}`, which take turns at the scratch. "
        "These figures are for one.",
    )


def _within_reach(kernels: Sequence[Traffic]) -> Sequence[Traffic]:
    """Those after the first, and before its next slab."""
    first = kernels[0].launches[0]
    return [
        *takewhile(lambda own: not first.job.nest.slab or own.launches[0].kernel != first.kernel, kernels[1:])
    ]


def _of_traffic(traffic: Traffic) -> Iterator[tuple[str, str]]:
    nest = traffic.launches[0].job.nest
    named = {access.buffer.name for access in nest.accesses}
    for label, table in (("reads", traffic.reads), ("writes", traffic.writes)):
        amounts = [
            f"{_amount(moved)} of {_quoted(name) if name in named else name}"
            for name, moved in table.items()
            if name in named or moved.size >= _SHOWN_SHARE * traffic.total.size
        ]
        if amounts:
            yield label, ", ".join(amounts)
    if isinstance(traffic.launches[0].kernel.tiling, Stencil):
        loads = ", ".join(f"{size_text(size)} of {_quoted(name)}" for name, size in traffic.loads.items())
        yield "cached", f"With their halos, tiles load {loads or 'nothing'} in all, through the cache."
        return
    moves = traffic.launches[0].kernel.tiling.moves()
    skips = bool(moves and moves.skips)
    if again := [
        f"{'at most ' * skips}{size_text(size)} of {_quoted(name)}"
        for name, size in traffic.loads.items()
        if size
        >= max(_NOTED_RATIO * traffic.reads.get(name, NOTHING).used, _NOTED_SHARE * traffic.total.size)
    ]:
        yield "cached", f"Tiles share those reads through the cache, and load {', '.join(again)} in all."


def _rereads(traffic: Traffic, earlier: Sequence[Traffic], call: Call) -> Iterator[str]:
    most = max((moved.size for moved in traffic.reads.values()), default=0)
    for name, moved in traffic.reads.items():
        again = name in call.arrays and any(name in other.reads for other in earlier)
        if again and moved.size >= _NOTED_SHARE * most:
            yield f"`{name}` is read again: a row is too long to hold, or its uses could not share a kernel."


def _waste(traffic: Traffic) -> Iterator[str]:
    if traffic.launches[0].job.is_small:
        return
    for name, moved in (*traffic.reads.items(), *traffic.writes.items()):
        if moved.size >= max(_NOTED_RATIO * moved.used, _NOTED_SHARE * traffic.total.size):
            yield (
                f"Only {size_text(moved.used)} of what {'may move' if moved.is_bound else 'moves'} of "
                f"{_quoted(name)} is used, because memory moves in sectors of {SECTOR_BYTES} bytes."
            )


def _temporaries(
    traffic: Traffic, later: Sequence[Traffic], entries: Mapping[Kernel, str], call: Call
) -> Iterator[str]:
    """A sentence for each, or for several that have one reason."""
    nest, reasons = traffic.launches[0].job.nest, defaultdict[str, list[str]](list)
    for store in nest.accesses:
        name = store.buffer.name
        if isinstance(store, Store) and name in traffic.writes and name not in call.program.outputs:
            launches = (other.launches[0] for other in later if name in other.reads)
            readers = {entries[launch.kernel]: launch.job.nest for launch in launches}
            if readers:
                reasons[f"in {store.buffer.dtype}, because {why_stored(nest, store, readers)}"].append(name)
    return (f"{', '.join(map(_quoted, names))} {reason}" for reason, names in reasons.items())


def _amount(moved: Moved) -> str:
    return "at most " * moved.is_bound + size_text(moved.size)


def _quoted(name: str) -> str:
    return f"`{one_word(name)}`"


def _labelled(facts: Iterable[tuple[str, str]]) -> list[str]:
    return [
        textwrap.fill(text, 100, initial_indent=f"  {label:<10}", subsequent_indent=" " * 12)
        for label, text in facts
    ]


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
