"""The default schedule of each workload, beside the best that `kgen tune` finds."""

from benchmarks.table import input_sets
from benchmarks.timing import as_cupy, free_memory
from benchmarks.workloads import PRODUCTS, WORKLOADS
from kgen.tools.bench import Bench
from kgen.tools.tune import tune


def run(only, seconds):
    print(
        "| workload | default | tuned | ratio | tried | untried | keys |\n| --- |" + " --: |" * 5 + " --- |"
    )
    for workload in (w for w in [*WORKLOADS, *PRODUCTS] if only in w.title):
        op, arrays = workload.load(), map(as_cupy, input_sets(workload)[0])
        found = tune(
            Bench(op, dict(zip(op.spec.inputs, arrays, strict=False), **workload.keywords), True),
            seconds or 30,
        )
        assert not found.rejected, f"{workload.title}: the results of {found.rejected} differ"
        print(
            f"| {workload.title} | {found.before:.1f} | {found.microseconds:.1f} "
            f"| {found.before / found.microseconds:.2f} "
            f"| {found.tried} | {found.untried} | {found.keys or ''} |",
            flush=True,
        )
        free_memory()
