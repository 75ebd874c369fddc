"""The bytes that `explain` counts are those that kernels touch in the emulator."""

import ctypes
from itertools import product
from random import Random

import numpy as np
import pytest

import kgen
from kgen.explain.footprints import Pattern, covered
from kgen.explain.traffic import NOTHING, Meter
from kgen.pipeline import compile_call
from kgen.planning import plan_call
from kgen.runtime import emulator
from kgen.target import SECTOR_BYTES
from kgen.tile.kernel import COUNTERS, TALLIES
from kgen.verify.views import View
from tests.helpers import formula
from tests.named_calls import call
from tests.test_reach import OWN

RECORD = np.dtype([(name, np.int64) for name in ("launch", "region", "address", "size", "write")])
MATRIX = {"x": "float32[i, j]"}
HALVES = formula("x.at(j=h) * x.at(j=h + size(h))", "float32[i, h]", **MATRIX, sizes={"h": "size(j) // 2"})
STENCIL = formula("x.at(i=i - 1, outside=0) + x + x.at(j=j + 1, outside=0)", "float32[i, j]", **MATRIX)
SPARSE = formula("x.at(i=3 * p, j=16 * q)", "float32[p, q]", **MATRIX, sizes={"p": 30, "q": 12})
CORNER = formula(
    "max(x.at(i=p + r, j=q + r), over=r)", "float32[p, q]", **MATRIX, sizes={"p": 32, "q": 64, "r": 9}
)
BOTH_WAYS = formula("x - max(x, over=j) - sum(x, over=i)", "float32[i, j]", **MATRIX)
ROWS = formula("x.at(i=ids, outside=0)", "float32[p, j]", **MATRIX, ids="int32[p]")
ELEMENTS = formula("x.at(j=ids, outside=0)", "float32[i, p]", **MATRIX, ids="int32[p]")
MIN_PLUS = formula("min(a + b, over=k)", "float32[m, n]", a="float32[m, k]", b="float32[k, n]")
MARGINS = kgen.define(
    "margins",
    inputs=MATRIX,
    outputs={"rows": "float32[i]", "columns": "float32[j]"},
    compute={"rows": "max(x, over=j)", "columns": "sum(x, over=i)"},
)
TILES = {"tile": {"m": 64, "n": 64}}
WARPS, WARPGROUPS = {"engines": ("warps",)}, {"engines": ("warpgroups",)}

CALLS = {
    "two halves of one buffer": call(HALVES, x="float32[64, 128]"),
    "overlapping reads": call(STENCIL, x="float32[64, 128]"),
    "tiles with halos": call(OWN["harris"], x="float32[64, 128]"),
    "tiles with halos of zeros": call(OWN["filter"], x="float32[64, 128]", k="float32[5, 5]"),
    "windows in a corner": call(CORNER, x="float32[90, 192]"),
    "a few elements of each sector": call(SPARSE, x="float32[90, 192]"),
    "padded and misaligned rows": call("sum", x="float16[300, 21]", axis=1, views={"x": View(padded=1, gap=30, offset=3)}),
    "a broadcast": call("softmax", x="float32[40, 256]", views={"x": View(broadcast=(0,))}),
    "a temporary and a second read": call(BOTH_WAYS, x="float32[64, 512]"),
    "a row that is too long to hold": call("softmax", x="float32[2, 8192]", target={"held_threads": 32, "max_cluster": 1}),
    "partial states": call("sum", x="float32[4096, 64]", axis=0, target={"multiprocessors": 16}),
    "partial states in two passes": call("sum", x="float32[4096, 64]", axis=0, target={"multiprocessors": 16}, schedule={"combine": "two_pass"}),
    "reductions in two directions": call(MARGINS, x="float32[700, 64]"),
    "a scan down columns": call("cumsum", x="float32[1100, 32]", axis=0),
    "a grid in several launches": call("softmax", x="float32[64, 128]", target={"max_blocks": 8, "max_cluster": 2}),
    "a folded scan": call(OWN["folded"], x="float32[18, 16]", w="float32[4, 16]", a="float32[18, 4]"),
    "the passes of a sort": call("sort", x="float32[2, 4096]"),
    "gathered rows": call(ROWS, x="float32[400, 40]", ids="int32[50]"),
    "gathered elements": call(ELEMENTS, x="float32[20, 800]", ids="int32[50]"),
    "tiles": call("matmul", a="float16[128, 64]", b="float16[64, 256]", schedule=TILES, target=WARPS),
    "tiles in clusters": call("matmul", a="float16[256, 128]", b="float16[128, 256]", target=WARPGROUPS),
    "tiles of a batch that shares a factor": call("matmul", a="float16[64, 64]", b="float16[3, 64, 256]", target=WARPGROUPS),
    "a split depth": call("matmul", a="float16[64, 8192]", b="float16[8192, 64]", schedule=TILES, target=WARPS | {"multiprocessors": 16}),
    "a sweep's tiles": call("attention", query="float16[2, 256, 32]", key="float16[2, 128, 32]", value="float16[2, 128, 32]", target=WARPGROUPS),
    "a sweep's shared rows": call("attention", query="float16[32, 1, 32]", key="float16[2, 512, 32]", value="float16[2, 512, 32]", target=WARPS | {"multiprocessors": 16}),
    "register tiles": call(MIN_PLUS, a="float32[128, 32]", b="float32[32, 192]", schedule=TILES),
}  # fmt: skip


class Trace(ctypes.Structure):
    _fields_ = (("records", ctypes.c_void_p), ("capacity", ctypes.c_int64), ("count", ctypes.c_int64))


def traced(executable, inputs):
    """Every access to each buffer."""
    records, trace = np.empty(2**21, RECORD), Trace.in_dll(emulator._runtime(), "kgen_trace")
    trace.records, trace.capacity, trace.count = records.ctypes.data, len(records), 0
    try:
        emulator.emulate(executable, inputs, [None] * len(executable.outputs))
    finally:
        trace.records = None
    assert trace.count <= len(records)
    records = records[: trace.count]
    names = [*executable.inputs, *executable.outputs, *executable.scratch, *executable.zeroed]
    return {name: records[records["region"] == region] for region, name in enumerate(names)}


def sector_bytes(records):
    """No access is longer than a sector, so its two ends are in all that it touches."""
    ends = np.concatenate([records["address"], records["address"] + records["size"] - 1])
    return len(np.unique(ends // SECTOR_BYTES)) * SECTOR_BYTES


def comparisons(named):
    """For each kernel and buffer: what is counted, and what is measured."""
    given, target = named.planned()
    if "ids" in given.arrays:  # As far apart as they can be, which is what `at most` is for.
        given.arrays["ids"][...] = np.arange(50) * 8
    accesses, first = traced(compile_call(given, target), [*given.arrays.values()]), 0
    for traffic in Meter(given, plan_call(given, target)).kernels():
        numbers = range(first, first := first + len(traffic.launches))
        passes = [numbers] if traffic.launches[0].kernel.first_block else [[number] for number in numbers]
        for name, write in product(accesses.keys() - {COUNTERS, TALLIES}, (False, True)):
            own = accesses[name][accesses[name]["write"] == write]
            measured = sum(sector_bytes(own[np.isin(own["launch"], launches)]) for launches in passes)
            counted = (traffic.writes if write else traffic.reads).get(name, NOTHING).size
            yield f"launch {numbers[0]} {'writes' if write else 'reads'} {name}", counted, measured
            if not write and name in traffic.loads:
                loaded = own["size"][np.isin(own["launch"], numbers)].sum()
                yield f"launch {numbers[0]} loads {name}", traffic.loads[name], loaded


@pytest.mark.parametrize("name", CALLS)
def test_the_counts_are_what_the_emulator_touches(name):
    found = list(comparisons(CALLS[name]))
    # Where the emulator's own buffers start within a sector is not known beforehand.
    assert [line for line in found if line[1] != pytest.approx(line[2], rel=0.02, abs=2 * SECTOR_BYTES)] == []
    kinds = " ".join(what for what, counted, _ in found if counted)
    expected = {
        "partial states": "block partials",
        "sort": "sorted keys",
        "tiles": "loads",
        "split": "partial sums",
    }
    assert [kind for words, kind in expected.items() if words in name and kind not in kinds] == []


def test_a_scatter_touches_no_more_cells_than_are_counted():
    named = call(OWN["binned_mean"], x="float32[2, 4096]", index="int16[2, 4096]", bins=100)
    for what, counted, measured in comparisons(named):
        assert measured <= counted + 2 * SECTOR_BYTES
        assert what.endswith("cells") or counted == pytest.approx(measured, abs=2 * SECTOR_BYTES)


def test_overlapping_patterns_are_counted_once():
    random, whole = Random(0), Pattern.of(SECTOR_BYTES, 0, 2**20, [])
    for _ in range(100):
        row, sectors, patterns = 4 * random.randint(200, 300), set(), []
        for _ in range(random.randint(1, 3)):
            start = 200 * row + 4 * random.randrange(50)
            steps = [(4 * random.choice([1, 2, 9, -1]), 16), (row * random.choice([1, 2, -1]), 64)]
            steps += [(row, 3)] * random.randint(0, 1)
            offsets = product(*([stride * i for i in range(count)] for stride, count in steps))
            sectors |= {(start + sum(offset)) // SECTOR_BYTES for offset in offsets}
            patterns.append(Pattern.of(SECTOR_BYTES, start, 4, steps))
        assert covered(patterns, whole) == pytest.approx(len(sectors) * SECTOR_BYTES, rel=0.05)


def test_a_folded_scans_totals_read_no_more_than_is_counted():
    """They leave out the last part."""
    named = call(
        OWN["folded"],
        x="float32[3, 208]",
        w="float32[5, 208]",
        a="float32[3, 5]",
        target={"launch_cycles": 0},
    )
    found = [line for line in comparisons(named) if line[0].startswith("launch 0")]
    assert "launch 0 writes block partials" in {what for what, counted, _ in found if counted}
    assert all(
        0.8 * counted <= measured <= counted + 2 * SECTOR_BYTES
        for _, counted, measured in found
        if counted > 256
    )
