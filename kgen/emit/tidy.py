"""Lays out rendered code, so that templates and the printer need not count spaces."""

import re
from itertools import accumulate

from kgen.emit.library import identifiers

_WIDTH = 100
_CONSTANT = re.compile(r"(?:const|constexpr) \w+ (\w+) = .*;")


def tidy(code: str) -> str:
    lines = _without_unused([line.strip() for line in code.split("\n")])
    laid_out: list[str] = []
    depth = 0
    for line in lines:
        after_opening = not laid_out or not laid_out[-1] or laid_out[-1].endswith("{")
        if line.startswith("}"):
            depth -= 1
        if line.startswith("//") and not after_opening and not laid_out[-1].lstrip().startswith("//"):
            laid_out.append("")  # A comment opens a paragraph, and nothing else does.
        if line:
            continues = bool(laid_out) and laid_out[-1].endswith("(")
            laid_out += _wrapped(line, "    ", "") if continues else _wrapped(line, "  " * depth)
        depth += line.endswith("{")
    return "\n".join(laid_out)


def _without_unused(lines: list[str]) -> list[str]:
    """Skeletons name every index in reach, and only some are used."""
    kept: list[str] = []
    used: list[set[str]] = [set()]
    for line in reversed(lines):
        constant = _CONSTANT.fullmatch(line)
        if constant and constant[1] not in used[-1]:
            continue
        if line.endswith("{") and len(used) > 1:
            inside = used.pop()
            used[-1] |= inside
        if line.startswith("}"):
            used.append(set())
        used[-1] |= identifiers(line)
        if constant:
            used[-1].discard(constant[1])
        kept.append(line)
    return kept[::-1]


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
