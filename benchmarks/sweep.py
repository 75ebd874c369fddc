"""Times random large cases against the floor, beside PyTorch and CuPy."""

import statistics
import sys
from functools import partial

import cupy

import kgen
from benchmarks import peers
from benchmarks.cases import draw_case
from benchmarks.timing import (
    as_cupy,
    floor_microseconds,
    free_memory,
    listed,
    microseconds,
    random_tensor,
    verify,
)


def tensors_of(case):
    (dtype, shape), *others = case.inputs
    memory = random_tensor(dtype, (case.offset + shape[0] * case.strides[0],))
    # Labels are in range, and a divisor is far from zero.
    rest = [random_tensor(d, s, below=shape[-1]) for d, s in others]
    rest = [t.abs() + 0.5 if case.op == "normalize_image" else t for t in rest]
    return [memory.as_strided(shape, case.strides, case.offset), *rest]


def measure(case, chosen_peers):
    """Each library's time as a multiple of the floor."""
    tensors = tensors_of(case)
    arrays, op = list(map(as_cupy, tensors)), getattr(kgen.ops, case.op)
    results = op(*arrays, **case.keywords)
    verify(case.title, results, peers.expected(case.op, tensors, case.keywords))
    floor = floor_microseconds([*arrays, *listed(results)])
    calls = {"kgen": (op, arrays)}
    if "eager" in chosen_peers:
        calls["PyTorch"] = peers.TORCH[case.op], tensors
    if (
        "cupy" in chosen_peers
        and case.op in peers.numpy_like(cupy)
        and case.op != "min_max_loc"
        and case.inputs[0][0] != "bfloat16"
    ):
        calls["CuPy"] = peers.numpy_like(cupy)[case.op], arrays
    return {
        name: microseconds(partial(call, **case.keywords), [inputs], round_seconds=0.003) / floor
        for name, (call, inputs) in calls.items()
    }


def run(count, chosen_peers):
    ratios = {}
    for case in map(draw_case, range(count or 200)):
        ratios[case.title] = measure(case, chosen_peers)
        free_memory()
        print(
            case.title, {name: round(ratio, 2) for name, ratio in ratios[case.title].items()}, file=sys.stderr
        )
    print("| library | cases | median | 90th percentile | worst |\n| --- | --: | --: | --: | --: |")
    curves = {
        name: sorted(r[name] for r in ratios.values() if name in r) for name in ("kgen", "PyTorch", "CuPy")
    }
    curves = {name: curve for name, curve in curves.items() if curve}
    for name, curve in curves.items():
        figures = (statistics.median(curve), curve[len(curve) * 9 // 10], curve[-1])
        print(f"| {name} | {len(curve)} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")
    for title in sorted(ratios, key=lambda title: -ratios[title]["kgen"])[:10]:
        print(f"{ratios[title]['kgen']:.2f}  {title}")
