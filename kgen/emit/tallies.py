"""What the templates of scatters are told."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgen.dtypes import INT8, UINT32
from kgen.emit.parts import Part, Registers, Unrolled, bare, lane_of, loading_past_end
from kgen.emit.printer import Scope
from kgen.emit.spelling import SUM, Code, c_type, spell_gathered, spell_sum
from kgen.ir.cells import Cell
from kgen.ir.nodes import TRUE
from kgen.lower.nest import Deposit, Total
from kgen.schedule.tallies import Planes, Settle, Tally, TallyLoops
from kgen.tile.walks import Walk


@dataclass(frozen=True)
class Sink:
    """One of a kernel's kinds of cell."""

    name: str
    # The primitive that knows how to add to it, and where its first plane starts.
    kind: str
    offset: Code


@dataclass(frozen=True)
class Entries:
    """Loads, and then statements that deposit the entry at each point of `loops`."""

    part: Part
    loads: list[Registers]
    loops: list[Unrolled]
    body: str

    @property
    def loading_past_end(self) -> str:
        return loading_past_end(self.loads)


def _kind(cell: Cell, is_cpu: bool, atomic: bool) -> str:
    if cell.how == "max":
        return f"{'Host' * is_cpu}Largest<{c_type(cell.dtype)}>"
    if is_cpu:
        number = "double" if cell.dtype.is_float else "uint64"
        return "CompensatedSum" if cell.planes(is_cpu, atomic) > 1 else f"HostSum<{number}>"
    if cell.dtype.is_float:
        return "RoundedSum" if atomic else "ExactSum"
    return f"IntegerSum<{1 if cell.dtype is INT8 else 2}>"


def _sinks(scope: Scope, planes: Planes, is_cpu: bool) -> list[Sink]:
    symbols = scope.symbols
    return [
        Sink(
            symbols.names.of(("cells", number), f"{name}_cells"),
            _kind(cell, is_cpu, planes.atomic),
            spell_sum([(Code(f"uint64({symbols.number(planes.pitch)})"), start)]),
        )
        for number, (cell, name, start) in enumerate(
            zip(planes.kinds, planes.names, planes.starts, strict=False)
        )
    ]


def _deposits(scope: Scope) -> list[Deposit]:
    return [store for store in scope.symbols.kernel.stores if isinstance(store, Deposit)]


def _entries(scope: Scope, part: Part, sinks: Sequence[Sink], owned: Sequence[str], method: str) -> Entries:
    deposits, inner = _deposits(scope), part.entered(scope)
    inner.used = set()
    lead = deposits[0]
    # Siblings name the same cell.
    offset, *codes = inner.values([lead.gather, *(n for d in deposits for n in (d.guard or TRUE, d.value))])
    place = spell_gathered(inner.address(lead.at, owned), offset)
    tiling, sliced = scope.symbols.kernel.tiling, []
    if isinstance(tiling, Tally) and tiling.slices > 1:
        place = inner.define("slot", UINT32, Code(f"uint32({place}) - slice"))
        sliced = [Code(f"{place} < {tiling.slots}", SUM - 1)]
    for deposit, guard, value in zip(deposits, codes[::2], codes[1::2], strict=True):
        tests = [guard] * bool(deposit.guard) + sliced
        statement = f"{sinks[deposit.number].name}.{method}({place}, {value});"
        test = " & ".join(test.inside(SUM * (len(tests) > 1)) for test in tests)
        inner.lines.append(f"if ({test}) {{\n{statement}\n}}" if tests else statement)
    own = [loop for loop in scope.symbols.serial if loop in scope.symbols.kernel.parallel]
    loops = part.lane.unrolled(scope, [*filter(None, [part.lane.loop]), *own])
    return Entries(part, part.loads(inner.used), loops, inner.text())


def _first_cell(scope: Scope, owners: Walk) -> Code:
    at = _deposits(scope)[0].at
    return scope.address(at, at.axes - {*owners.loops})


def _settling(scope: Scope, sinks: Sequence[Sink]) -> str:
    """Takes each total once, whatever the stores then make of it."""
    kernel, inner = scope.symbols.kernel, scope.block()
    for total in (node for node in kernel.nest.nodes if isinstance(node, Total)):
        given = [inner.address(total.at), *(inner.values([total.empty]) if total.empty else ())]
        taken = f"{sinks[total.number].name}.take({', '.join(map(str, given))})"
        inner.known[total] = Code(inner.variable(inner.label(total) or "total"))
        inner.lines.append(f"const {c_type(total.dtype)} {inner.known[total]} = {taken};")
    inner.stores(kernel.stores)
    return inner.text()


def describe_tally(scope: Scope, tiling: Tally) -> dict[str, Any]:
    sinks, owned = _sinks(scope, tiling.planes, is_cpu=False), tiling.owners.loops

    def entries(walk: Walk, noun: str, method: str) -> Entries:
        part = Part(scope, walk, lane_of(walk), walk.patches, walk.unroll > 1, noun)
        return _entries(scope, part, sinks, owned, method)

    return {
        "sinks": sinks,
        "owners": bare(scope, tiling.owners),
        "first_cell": _first_cell(scope, tiling.owners),
        "packs": entries(tiling.packs, "pack", "add_to_run" if tiling.runs else "add"),
        "edges": tiling.edges and entries(tiling.edges, "edge", "add"),
    }


def describe_settle(scope: Scope, tiling: Settle) -> dict[str, Any]:
    sinks = _sinks(scope, tiling.planes, is_cpu=False)
    return {"sinks": sinks, "results": bare(scope, tiling.results), "body": _settling(scope, sinks)}


def describe_tally_loops(scope: Scope, tiling: TallyLoops) -> dict[str, Any]:
    sinks, owners = _sinks(scope, tiling.planes, is_cpu=True), bare(scope, tiling.owners)
    own = [loop for loop in scope.symbols.serial if loop in scope.symbols.kernel.parallel]
    told = {"sinks": sinks, "owners": owners, "loops": owners.lane.unrolled(scope, own)}
    if tiling.table is None:
        return told | {"body": _settling(scope, sinks)}
    body = _entries(scope, owners, sinks, tiling.owners.loops, "add").body
    if tiling.ahead:
        later, lead = scope.block(), _deposits(scope)[0]
        later.indices = {tiling.batches.loops[-1]: Code("ahead")}
        place = spell_gathered(later.address(lead.at, tiling.owners.loops), *later.values([lead.gather]))
        body = "\n".join(["{", later.text(), *(f"{s.name}.expect({place});" for s in sinks), "}", body])
    return told | {"body": body, "first_cell": _first_cell(scope, tiling.owners)}
