"""What the template of a product that slides its windows over a tile is told."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.dtypes import FLOAT32
from kgen.emit.maps import pointwise
from kgen.emit.parts import Part, Registers, bare, lane_of
from kgen.emit.printer import Scope
from kgen.emit.products import declaration, one_term
from kgen.emit.spelling import Code, c_type, spell_element, spell_sum
from kgen.lower.parts import SCALE_EXPONENT
from kgen.schedule.window_products import Side, Staging, WindowProduct
from kgen.tile.window_forms import RUN

# A variable, and the values that it takes.
Digit = tuple[str, int]


@dataclass(frozen=True)
class Named:
    """A side's variables."""

    side: Side
    # Where the tile starts, a place or a covered point within it, and a tap counted along memory.
    first: str
    within: str
    tap: str


@dataclass(frozen=True)
class Staged:
    staging: Staging
    member: str
    loads: list[Registers]
    # The statements that take an item apart.
    locating: str
    # The statements for one element, the element, and its type on the way to its chunk.
    setup: str
    value: str
    type: str
    channels: tuple[str, ...]

    @property
    def shares_guard(self) -> bool:
        reads = [registers.patch.access for registers in self.loads if not registers.repeats]
        guard = reads[0].guard if len(reads) == len(self.loads) == 1 and not reads[0].gather else None
        return guard is not None and guard.axes.isdisjoint(self.channels)


def _digits(number: str, digits: Sequence[Digit]) -> str:
    """Statements that take a number apart, whose last digit counts fastest."""
    lines = []
    for i, (name, radix) in enumerate(digits):
        before, after = (math.prod(n for _, n in own) for own in (digits[:i], digits[i + 1 :]))
        value = number + f" / {after}" * (after > 1) + f" % {radix}" * (before > 1)
        lines.append(f"let int {name} = {value if radix > 1 else 0};")
    return "\n".join(lines)


def _staged(scope: Scope, staging: Staging, member: str, locating: str, channels: tuple[str, ...]) -> Staged:
    packs = staging.packs
    part = Part(scope, packs, lane_of(packs), packs.patches, True, "loaded")
    if copied := next((r for r in part.registers if r.patch.access is staging.copied), None):
        return Staged(
            staging, member, [copied], locating, "", copied.element, c_type(staging.stored), channels
        )
    inner = replace(part.entered(scope), used=set())
    (code,) = inner.values([staging.value])
    value = code.text if staging.value.dtype is FLOAT32 else f"float({code})"
    return Staged(staging, member, part.loads(inner.used), locating, inner.text(), value, "float", channels)


def _sum(terms: Sequence[tuple[str, int, int]]) -> str:
    """Of variables, each with its stride and the values that it takes."""
    return str(spell_sum((Code(name), stride) for name, stride, count in terms if count > 1))


def describe_window_product(scope: Scope, tiling: WindowProduct) -> dict[str, Any]:
    symbols, sides = scope.symbols, []
    for side in tiling.sides:
        place, tap = (symbols.loop(loop or side.slide.place) for loop in (side.slide.place, side.slide.tap))
        labels = (f"first_{place}", f"{place}_in_tile", f"{tap}_in_window")
        sides.append(Named(side, *(symbols.names.of((side, label), label) for label in labels)))
    *outer, last = sides
    pitched = list(zip(outer, tiling.pitches[1:], strict=True))
    group = [("own_group", tiling.kept.groups)]
    points = tiling.windows.points
    covered = [(s.within, s.side.covered) for s in outer]
    covered.append(("pack" if points > 1 else last.within, last.side.covered // points))
    taps = [(s.tap, s.side.slide.taps) for s in sides]
    columns = [("own_column", tiling.kept.count)]
    layer = [
        [("layer", s.share.layers)] * (s.share.together < s.share.layers)
        for s in (tiling.windows, tiling.weights)
    ]
    of_windows = covered + group + layer[0] if tiling.windows.along_channels else group + layer[0] + covered
    of_weights = group + columns + (taps + layer[1] if tiling.weights.along_channels else layer[1] + taps)

    results, finishing = tiling.results, scope.block()
    total = f"totals[{'v' if results.vector > 1 else 0}]"
    finishing.known[tiling.total.value] = spell_element(total, FLOAT32, tiling.total.value.dtype)
    return {
        "members": [declaration(member) for member in tiling.shared],
        "sides": sides,
        "run": RUN,
        "digits": _digits,
        "windows": _staged(
            scope,
            tiling.windows,
            "windows",
            _digits("item", of_windows) + f"\nlet int {last.within} = pack * {points};" * (points > 1),
            tiling.channels.loops,
        ),
        "weights": _staged(
            scope, tiling.weights, "weights", _digits("item", of_weights), tiling.channels.loops
        ),
        "places": [(s.within, s.side.length) for s in sides],
        "place_count": math.prod(side.length for side in tiling.sides),
        "line_digits": [("layer", tiling.windows.share.layers), *taps[:-1]],
        "layer_chunks": math.prod(n for _, n in taps),
        "line_count": tiling.windows.share.layers * math.prod(n for _, n in taps[:-1]),
        "line_of_weights": _sum(
            [
                (name, math.prod(n for _, n in taps[i:]), count)
                for i, (name, count) in enumerate([("layer", tiling.weights.share.layers), *taps])
            ]
        ),
        "point_chunk": _sum(
            [(s.within, pitch, s.side.covered) for s, pitch in pitched]
            + [(f"Line::at({last.within}{' + v' * (points > 1)})", 1, 2)]
        ),
        "place_chunk": _sum(
            [(s.within, pitch * s.side.slide.step, s.side.length) for s, pitch in pitched]
            + [(f"{last.within} / RUN", 1, last.side.length // RUN)]
        ),
        "line_chunk": _sum(
            [("layer", tiling.pitches[0], tiling.windows.share.layers)]
            + [(s.tap, pitch * s.side.slide.dilation, s.side.slide.taps) for s, pitch in pitched]
        ),
        "channels": bare(scope, tiling.channels),
        "batch": bare(scope, tiling.batch),
        "columns": bare(scope, tiling.columns),
        "terms": tiling.depth and bare(scope, tiling.depth),
        "term": tiling.depth and one_term(scope, tiling.total),
        "part_exponent": SCALE_EXPONENT,
        "work": pointwise(finishing, Part(scope, results, lane_of(results), results.patches, True, "pack")),
    }
