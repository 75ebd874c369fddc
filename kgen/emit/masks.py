"""What the templates are told about a mask: the spans that it leaves, and its tests of single terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kgen.emit.dependence import invariants
from kgen.emit.parts import bare
from kgen.emit.printer import Scope
from kgen.emit.spelling import c_type
from kgen.ir.bounds import all_of
from kgen.ir.nodes import Node
from kgen.lower.limits import Limits
from kgen.schedule.contract import Contract
from kgen.target import PACK_BYTES
from kgen.tile.masks import Masking
from kgen.tile.operands import Operand
from kgen.tile.walks import Walk


@dataclass(frozen=True)
class Found:
    """An expression, and the statements before it."""

    setup: str
    value: str


@dataclass(frozen=True)
class Erasure:
    """One factor's place in shared memory, and the test of which of its elements stay."""

    operand: Operand
    parts: list[str]
    vector: int
    test: Found


def span_of(scope: Scope, limits: Limits, along: Walk) -> Found | None:
    if not limits:
        return None
    inner = scope.block()
    gate = [all_of(limits.gates)] if limits.gates else []
    roots = [*limits.bounds, *gate]
    codes = dict(zip(roots, inner.values(roots), strict=True))
    start = codes[limits.start] if limits.start else 0
    stop = codes[limits.stop] if limits.stop else scope.symbols.number(along.count)
    arguments = ", ".join(map(str, (start, stop, *map(codes.get, gate))))
    return Found(inner.text(), f"Span<{c_type(scope.symbols.kernel.index)}>({arguments})")


def found_value(scope: Scope, node: Node) -> Found:
    inner = scope.block()
    (code,) = inner.values([node])
    return Found(inner.text(), code.text)


def _test(scope: Scope, tests: Sequence[Node]) -> Found | None:
    return found_value(scope, all_of(tests)) if tests else None


def describe_mask(scope: Scope, tiling: Contract, mask: Masking) -> dict[str, Any]:
    sides, depth = tiling.sides, tiling.depth
    # What a whole tile has in common is worked out once for each section.
    shared = scope.block()
    roots = [*mask.common.nodes, *mask.own[0].nodes, *mask.own[1].nodes, *mask.erased[0], *mask.erased[1]]
    shared.values(invariants(roots, (*sides[0].loops, *sides[1].loops, *depth.loops)), keep=True)
    scope.variables |= shared.variables
    common = span_of(shared, mask.common, depth)
    erasures = []
    for operand in {(operand.tile, operand.offset): operand for operand in tiling.operands}.values():
        count = tiling.method.parts[operand.side]
        if test := _test(shared, mask.erased[operand.side]):
            parts = [f"[{part}]" * (count > 1) for part in range(count)]
            erasures.append(Erasure(operand, parts, PACK_BYTES // operand.stored.size, test))
    return {
        "setup": shared.text(),
        "common": common,
        "own": [span_of(shared, limits, depth) for limits in mask.own],
        "erasures": erasures,
        "wanted": [span_of(scope, *pair) for pair in zip(mask.wanted, sides[::-1], strict=True)],
        "group_bounds": [found_value(scope, b) for b in (mask.groups.start, mask.groups.stop)]
        if mask.groups
        else (),
        "sections": bare(scope, mask.sections),
        "gate": _test(scope, mask.common.gates),
        "keepers": [span_of(scope, *pair) for pair in zip(mask.keepers, sides, strict=True)],
        "kept_by": [_test(scope, limits.unsolved) for limits in mask.keepers],
        # For one row and one column.
        "gates": _test(scope, [gate for limits in (mask.common, *mask.own) for gate in limits.gates]),
    }
