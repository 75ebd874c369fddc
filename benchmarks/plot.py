"""Plots kgen's time over the fastest peer's for each workload, from the performance page's own tables."""

import re
import statistics
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_SECTION = re.compile(r"^## (.*)\n((?:(?!## ).*\n)*)", re.M)
_TABLE = re.compile(r"(?:^\|.*\n)+", re.M)
_NO_PEER = re.compile("floor|memory|error|kgen|faster|CPU")
_TICKS = (0.03, 0.1, 0.25, 0.5, 1, 2)


def _ratios(table):
    """It has some only if a column `kgen` is followed by peers' columns."""
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    if "kgen" not in header:
        return
    ours = header.index("kgen")
    peers = [i for i in range(ours, len(header)) if not _NO_PEER.search(header[i])]
    for row in rows:
        if theirs := [float(row[i].replace(",", "")) for i in peers if row[i]]:
            yield float(row[ours].replace(",", "")) / min(theirs)


def ratios_by_section(page):
    """Those of each section's first table."""
    tables = {title: _TABLE.search(text) for title, text in _SECTION.findall(page)}
    return {title: ratios for title, table in tables.items() if table and (ratios := [*_ratios(table[0])])}


def run():
    sections = ratios_by_section(PAGE.read_text("utf-8"))
    figure = Figure(figsize=(8, 0.4 * len(sections) + 0.9), layout="constrained")
    axes = figure.subplots()
    for place, ratios in enumerate(sections.values()):
        # Neighbours take turns at five heights, so that none hides another.
        heights = [place + (i % 5 - 2) * 0.11 for i in range(len(ratios))]
        axes.scatter(sorted(ratios), heights, s=14, c=["C3" if r > 1 else "C0" for r in sorted(ratios)])
        axes.vlines(statistics.median(ratios), place - 0.38, place + 0.38, color="black")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="kgen's time / the fastest peer's (a bar is the median)")
    axes.set_xticks(_TICKS, map(str, _TICKS))
    axes.set_yticks(range(len(sections)), [f"{title} ({len(own)})" for title, own in sections.items()])
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(PAGE.with_name("speed.png"), dpi=120)
