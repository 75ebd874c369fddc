"""The default schedule of each workload, beside the best that `kgen tune` finds."""

from functools import partial
from itertools import islice

import torch

from benchmarks import imaging, inference
from benchmarks.attentions import ATTENTIONS
from benchmarks.everyday import EVERYDAY
from benchmarks.random_scatters import draw_scatter
from benchmarks.random_windows import draw_window
from benchmarks.table import input_sets
from benchmarks.timing import as_cupy
from benchmarks.workers import print_table
from benchmarks.workloads import PRODUCTS, WORKLOADS
from kgen.api.op import Op
from kgen.tools.bench import Bench
from kgen.tools.tune import fastest, rivals

_DRAWN, _RIVALS, _SECONDS = 6, 10, 4


def _call(op, tensors, keywords=()):
    if isinstance(op, partial):
        op, keywords = op.func, op.keywords
    return op, dict(zip(op.spec.inputs, map(as_cupy, tensors), strict=False), **dict(keywords))


def _served(workload):
    with torch.device("cuda"):
        return _call(workload.op, workload.tensors(*workload.lengths))


def _calls():
    """By title, what gives an op and its arguments."""
    for own in (*WORKLOADS, *PRODUCTS):
        yield f"stock: {own.title}", lambda own=own: _call(own.load(), input_sets(own)[0], own.keywords)
    for title in imaging.RECIPES:
        yield f"imaging: {title}", partial(imaging.example_of, title)
    for own in (draw(seed) for draw in (draw_window, draw_scatter) for seed in range(_DRAWN)):
        yield f"drawn: {own.title}", lambda own=own: _call(own.op(), own.tensors("cuda"))
    for own in EVERYDAY:
        yield f"everyday: {own.name}", lambda own=own: _call(own.op(1), own.tensors(1, "cuda"))
    for own in ATTENTIONS:
        yield f"attention: {own.title}", lambda own=own: _call(own.op, own.tensors())
    for own in (own for own in inference.WORKLOADS if isinstance(own.op, Op)):
        yield f"serving: {own.title}", partial(_served, own)


CALLS = [*_calls()]


def _compile(seconds, number):
    bench = Bench(*CALLS[number][1](), on_gpu=True)
    nearest = [*islice(rivals(bench.call, bench.target, seconds), _RIVALS)]
    for _, executable in nearest:
        bench.build(executable)
    return nearest


def _row(seconds, number, nearest):
    title, make = CALLS[number]
    found = fastest(Bench(*make(), on_gpu=True), nearest, seconds)
    assert not found.rejected, f"{title}: the results of {found.rejected} differ"
    figures = f"{found.before:.1f}", f"{found.microseconds:.1f}", f"{found.before / found.microseconds:.2f}"
    return [title, *figures, str(found.tried), str(found.untried), str(found.keys or "")]


def run(only, seconds):
    numbers = [number for number, (title, _) in enumerate(CALLS) if only in title]
    columns = ["workload", "default", "tuned", "ratio", "tried", "untried", "keys"]
    print_table(columns, numbers, *(partial(step, seconds or _SECONDS) for step in (_compile, _row)))
