"""Indents statements and wraps long ones, so that templates and the printer need not count spaces."""

import re
from itertools import accumulate

from kgen.emit.statements import Statement, with_depths

_WIDTH = 100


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
        depths = list(accumulate((c in "([{") - (c in ")]}") for c in ahead))
        breaks = [m.end() for m in re.finditer(r"[=,?:+&|] ", ahead) if room // 4 < m.end() <= room + 1]
        if not breaks:
            break
        end = min(breaks, key=lambda at: (depths[at - 1], -at))
        pieces.append(indent + ahead[:end].rstrip())
        start, indent, continued = start + end, indent + continued, ""
    return [*pieces, indent + line[start:]]
