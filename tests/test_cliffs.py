"""The random cases of `python -m benchmarks cliffs` say the same thing as a spec and in PyTorch."""

from dataclasses import replace

import pytest

pytest.importorskip("torch")

import kgen
from benchmarks import random_scatters
from benchmarks.cliffs import Row, report
from benchmarks.random_formulas import draw_formula
from benchmarks.random_windows import COUNT, draw_window, list_plans
from kgen.runtime.arrays import numpy_as_tensor
from tests.helpers import only_in_long_runs


def tiny(seed):
    formula = draw_formula(seed)
    formula.lengths = {axis: min(length, 4 + length % 5) for axis, length in formula.lengths.items()}
    return formula, formula.tensors("cpu")


def reference(formula, tensors):
    op = formula.op()
    return list(map(numpy_as_tensor, op.unpack(op.reference(*tensors))))


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_the_spec_and_the_function_agree(first):
    for formula, tensors in map(tiny, range(first, first + 50)):
        results = reference(formula, tensors)
        formula.check(results, tensors)
        peers = formula.function()(*tensors)
        assert [(x.dtype, x.shape) for x in peers] == [(x.dtype, x.shape) for x in results], formula.spec


@pytest.mark.parametrize(
    "seed", [24, 100, 407, 677, *(pytest.param(seed, marks=only_in_long_runs) for seed in range(700, 1100))]
)
def test_the_kernels_of_a_formula_are_right(seed):
    """These chain more stages than the random specs do."""
    try:
        assert kgen.check(draw_formula(seed).op(), examples=24, device="emulator", seed=seed).elements > 0
    except kgen.Mismatch as error:
        if "cannot be shown to be right" not in str(error):
            raise
        pytest.skip("Rounding decides this formula's results.")


def tiny_window(seed):
    window = draw_window(seed)
    groups = min(window.groups, 2)
    channels, filters = (groups * min(n // window.groups, 2) for n in (window.channels, window.filters))
    slides = tuple(replace(slide, length=slide.span + slide.length % 3) for slide in window.slides)
    window = replace(window, batch=1, channels=channels, filters=filters, groups=groups, slides=slides)
    return window, window.tensors("cpu")


def test_the_spec_and_the_function_of_a_window_agree():
    for window, tensors in map(tiny_window, range(COUNT)):
        window.check(reference(window, tensors), tensors)


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_a_scatter_on_the_cpu_agrees_with_its_function():
    for seed in range(0, random_scatters.COUNT, 3):
        scatter = replace(random_scatters.draw_scatter(seed), entries=300, bins=20)
        tensors = scatter.tensors("cpu")
        scatter.check([scatter.op()(*tensors)], tensors)


def test_the_plans_of_windows_are_listed_without_a_gpu(capsys):
    list_plans("mean pool 2x2,")
    assert "\n    " in capsys.readouterr().out


@pytest.mark.parametrize("draw", [tiny, tiny_window])
def test_a_wrong_result_is_caught(draw):
    formula, tensors = draw(0)
    with pytest.raises(AssertionError, match="differs from PyTorch's"):
        formula.check([result * 1.05 for result in reference(formula, tensors)], tensors)


def test_the_report_counts_exact_factors_apart(capsys):
    rows = [
        Row("fast", False, "compile", 50, 100),
        Row("slow", False, "eager", 200, 100),
        Row("exact", True, "compile", 300, 100),
        Row("wrong", failure="it differs"),
    ]
    report(rows)
    text = capsys.readouterr().out
    assert text.index("3.00* | 300 | 100 | compile | exact") < text.index("2.00 | 200 | 100 | eager | slow")
    assert "1 are over 1.5, and 1 more" in text and "Failed: wrong: it differs" in text
