"""Indents statements and wraps long ones, so that templates and the printer need not count spaces."""

import re
from itertools import accumulate

from kgen.emit.statements import Statement, with_depths

_WIDTH = 100
_TEMPLATE_ARGUMENTS = re.compile(r"\w<[^<>()]*>")
# Loosest first. The first is also the end of an `if`'s condition.
_BREAKS = re.compile(r"([,;] |\) (?=\w))|( [?:] )|( [&|]{1,2} )|( [+-] )|( [*/] )|( [+*|^]?= )")


def laid_out(block: tuple[Statement, ...]) -> str:
    lines, before = list[str](), "{"
    for depth, text in with_depths(block):
        if text.startswith("//") and not before.endswith("{") and not before.startswith("//"):
            lines.append("")  # A comment opens a paragraph, and nothing else does.
        lines += _wrapped(text, "    ", "") if before.endswith("(") else _wrapped(text, "  " * depth)
        before = text
    return "\n".join(lines)


def _wrapped(line: str, indent: str, continued: str = "    ") -> list[str]:
    pieces, start = [], 0
    while len(line) - start > (room := _WIDTH - len(indent)) and not line.startswith(("//", "#")):
        ahead = line[start : start + 2 * _WIDTH]
        if not (end := _best_break(ahead, room, room - len(continued))):
            break
        pieces.append(indent + ahead[:end].rstrip())
        start, indent, continued = start + end, indent + continued, ""
    return [*pieces, indent + line[start:]]


def _best_break(text: str, room: int, next_room: int) -> int:
    """Where the least is nested, after the loosest operator there, and as late as can be."""
    text = _TEMPLATE_ARGUMENTS.sub(lambda found: "_" * len(found[0]), text)
    depths = list(accumulate((c in "([{") - (c in ")]}") for c in text))

    def cost(found: re.Match[str]) -> tuple[int, int, int]:
        end, looseness = found.end(), found.lastindex or 0
        # Breaking an assignment is only worth it if the value then fits.
        in_vain = looseness == _BREAKS.groups and len(text) - end > next_room
        return depths[end - 1] + _WIDTH * in_vain, looseness, -end

    fitting = [found for found in _BREAKS.finditer(text) if room // 4 < found.end() <= room + 1]
    return min(fitting, key=cost).end() if fitting else 0
