"""A call's plan in words: each kernel, why it is tiled so, what it takes, and what holds it back."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from kgen.call import Call
from kgen.emit.render import render, template_of
from kgen.errors import Error
from kgen.lower.nest import Read, Store
from kgen.planning import plan_call
from kgen.runtime import nvrtc
from kgen.schedule.hindrances import hindrances
from kgen.target import Target
from kgen.tile.job import Job, Launch


@dataclass(frozen=True)
class Resources:
    registers: int
    shared_bytes: int
    spilled_bytes: int


def resources(source: str, arch: int) -> dict[str, Resources]:
    """Of each kernel, as the assembler reports them."""
    log = nvrtc.compile_cubin(source, arch, "--ptxas-options=-v")[1]
    found = {}
    for part in log.split("Compiling entry function '")[1:]:
        figures = (
            re.search(pattern, part)
            for pattern in (r"Used (\d+) reg", r"(\d+) bytes smem", r"(\d+) bytes spill stores")
        )
        found[part.partition("'")[0]] = Resources(*(int(figure[1]) if figure else 0 for figure in figures))
    return found


def size_text(size: float) -> str:
    unit = next((unit for unit in range(4, 0, -1) if size >= 1000**unit), 0)
    return f"{size / 1000**unit:.3g} {['B', 'kB', 'MB', 'GB', 'TB'][unit]}"


def traffic(job: Job, kind: type[Read | Store]) -> Counter[str]:
    """About how many different bytes of each buffer are read, or are stored."""
    sizes = Counter[str]()
    for access in job.nest.accesses:
        if isinstance(access, kind):
            name = access.buffer.name
            sizes[name] = max(sizes[name], job.nest.footprint(access))
    return sizes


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
    lines = [f"{program.spec.name}({inputs}) -> {outputs}"]
    scratch = sum(plan.scratch.values())
    lines.append(
        f"Planned for sm_{target.arch} with {target.multiprocessors} multiprocessors: "
        f"{_counted(len(plan.launches), 'launch', 'launches')}, "
        f"{size_text(scratch) if scratch else 'no'} scratch."
    )
    read_before: set[str] = set()
    for _, group in groupby(plan.launches, lambda launch: id(launch.job)):
        launches = list(group)
        reads = traffic(launches[0].job, Read)
        again = [
            name
            for name in reads
            if name in read_before and name in program.inputs and 16 * reads[name] >= max(reads.values())
        ]
        for i, (kernel, own) in enumerate(groupby(launches, lambda launch: launch.kernel)):
            entry = entries[kernel]
            lines += ["", entry, *_labelled(_facts(list(own), used.get(entry), again, is_first=i == 0))]
        read_before |= reads.keys()
    return "\n".join([*lines, *(["", f"Registers and spills are not shown: {missing}"] if missing else [])])


def _facts(
    launches: Sequence[Launch], used: Resources | None, again: Sequence[str], is_first: bool
) -> Iterator[tuple[str, str]]:
    launch = launches[0]
    job, kernel = launch.job, launch.kernel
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
    if is_first:
        for label, kind in (("reads", Read), ("writes", Store)):
            if sizes := traffic(job, kind):
                yield label, ", ".join(f"{size_text(size)} of `{name}`" for name, size in sizes.items())
        notes = [
            f"`{name}` is read again: a row is too long to hold, or its uses could not share a kernel."
            for name in again
        ]
        for note in dict.fromkeys([*notes, *hindrances(job, kernel)]):
            yield "slower", note


def _labelled(facts: Iterable[tuple[str, str]]) -> list[str]:
    return [
        textwrap.fill(text, 100, initial_indent=f"  {label:<10}", subsequent_indent=" " * 12)
        for label, text in facts
    ]


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"
