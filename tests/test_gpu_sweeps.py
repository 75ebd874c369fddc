"""A product that feeds a product through a softmax, on a real GPU."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import kgen
from kgen.dtypes import DTYPES
from kgen.ops import attention
from kgen.runtime.libraries import load_cupy
from kgen.verify.devices import find_device
from kgen.verify.trial import Trial
from kgen.verify.views import View
from tests import test_export
from tests.helpers import array
from tests.sweep_specs import SWEEPS

pytest.importorskip("torch")

import torch
from torch.nn.attention import SDPBackend

from benchmarks.attentions import ATTENTIONS, Sizes, fused, written_out
from benchmarks.formulas import relative_error

pytestmark = pytest.mark.gpu
# Both 16-bit results and their weights are rounded.
ALLOWED = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-20, "float64": 2**-48}
TOKENS_FIRST, TURNED = View(order=(0, 2, 1, 3)), View(order=(0, 1, 3, 2))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def drawn(dtype, queries=333, keys=777, d=64, e=None, group=2):
    random = np.random.default_rng(0)
    shapes = {"query": (2, 2 * group, queries, d), "key": (2, 2, keys, d), "value": (2, 2, keys, e or d)}
    return {name: random.standard_normal(shape).astype(DTYPES[dtype].numpy) for name, shape in shapes.items()}


def wide(values):
    return torch.from_numpy(values.astype(np.float64)).to("cuda")


def band(offset, width=2**20):
    return lambda b, h, i, j: (j <= i + offset) & (i + offset - j < width)


def assert_right(trial, exact):
    (result,) = find_device("gpu").run(attention.spec, trial)
    assert relative_error(wide(result), exact) <= ALLOWED[result.dtype.name]


# The engine, the dtype, `d` and `e`, and the layouts that are not dense.
CALLS = [
    ("warpgroups", "bfloat16", 128, 128, {}),
    ("warpgroups", "float16", 64, 64, dict.fromkeys(["query", "key", "value"], TOKENS_FIRST)),
    ("warpgroups", "float16", 16, 32, {"key": TURNED}),
    ("warpgroups", "bfloat16", 32, 16, {"query": TURNED, "value": TURNED}),
    ("warpgroups", "bfloat16", 256, 256, {}),
    ("warpgroups", "float16", 192, 128, {}),
    ("warpgroups", "bfloat16", 80, 72, {"value": View(offset=4)}),
    ("warpgroups", "float16", 67, 33, {}),
    ("warpgroups", "float32", 64, 48, {}),
    ("warps", "bfloat16", 128, 128, {}),
    ("warps", "float16", 40, 96, {"key": TURNED, "value": TURNED}),
    ("warps", "bfloat16", 255, 17, {"query": View(offset=1)}),
    ("warps", "float32", 32, 32, {}),
    ("lanes", "float32", 24, 19, {"key": TOKENS_FIRST}),
    ("lanes", "float64", 16, 16, {}),
]


@pytest.mark.parametrize(("engine", "dtype", "d", "e", "views"), CALLS, ids=str)
def test_results_are_right(engine, dtype, d, e, views):
    """The lengths end inside a tile, but leave a transposed view's lines aligned for the copy engine."""
    inputs = drawn(dtype, 328, 776, d, e)
    trial = Trial(inputs, {"causal": True, "offset": 448}, views, toy={"engines": (engine,)})
    assert_right(trial, written_out(*map(wide, inputs.values()), keep=band(448)))


@pytest.mark.parametrize("engine", ["warpgroups", "warps"])
def test_masked_nans_rows_with_no_key_and_huge_scores(engine):
    inputs, keywords = drawn("bfloat16"), {"causal": True, "offset": -40, "window": 200, "scale": 500.0}
    mask = np.random.default_rng(1).random(777) < 0.9
    exact = written_out(
        *map(wide, inputs.values()),
        score=lambda s, *_: s * 8 * 500,
        keep=lambda *place: band(-40, 200)(*place) & (wide(mask) > 0),
    )
    for name in ("key", "value"):
        inputs[name][:, :, ~mask | (np.arange(777) >= 333 - 40)] = np.nan
    inputs["mask"] = np.broadcast_to(mask, (2, 4, 333, 777))
    assert_right(Trial(inputs, keywords, toy={"engines": (engine,)}), exact)


@pytest.mark.parametrize(
    ("engine", "dtype", "d", "e", "group"),
    [
        ("warpgroups", "bfloat16", 128, 128, 1),
        ("warpgroups", "float16", 64, 64, 2),
        ("warpgroups", "bfloat16", 192, 128, 1),
        ("warpgroups", "float32", 64, 64, 2),
        ("warps", "bfloat16", 128, 128, 2),
        ("warps", "float16", 40, 24, 1),
    ],
)
@pytest.mark.parametrize("stored", [0, 2**30], ids=["swept", "by cost"])
def test_gradients_are_right(engine, dtype, d, e, group, stored):
    inputs = drawn(dtype, 328, 776, d, e, group)
    given = drawn(dtype, 328, d=e, group=group)["query"][..., ::-1, :]
    leaves = [wide(values).requires_grad_() for values in inputs.values()]
    exact = torch.autograd.grad(written_out(*leaves, keep=band(448)), leaves, wide(given))
    toy = {"engines": (engine,), "stored_scores_bytes": stored}
    trial = Trial(inputs | {"grad_y": given}, {"causal": True, "offset": 448}, toy=toy)
    results = find_device("gpu").run(attention.backward(tuple(inputs)).spec, trial)
    for result, own in zip(results, exact, strict=True):
        assert relative_error(wide(result), own) <= 2 * ALLOWED[dtype]


@pytest.mark.parametrize(("dtype", "depth"), [("bfloat16", 128), ("float16", 64)])
def test_gradients_repeat_and_are_as_accurate_as_pytorchs(dtype, depth):
    *tensors, given = (
        torch.randn(2, 4, 2048, depth, device="cuda").to(getattr(torch, dtype)) for _ in "qkvg"
    )

    def gradients(function, kind=given.dtype):
        leaves = [x.to(kind).detach().requires_grad_() for x in tensors]
        return torch.autograd.grad(function(*leaves), leaves, given.to(kind))

    exact = gradients(partial(written_out, keep=band(0)), torch.float64)
    theirs = gradients(partial(fused, SDPBackend.FLASH_ATTENTION, causal=True))
    ours, again = (gradients(partial(attention, causal=True)) for _ in range(2))
    assert all(map(torch.equal, ours, again))
    for own, other, right in zip(ours, theirs, exact, strict=True):
        assert relative_error(own, right) <= 1.5 * relative_error(other, right)


@pytest.mark.parametrize("name", SWEEPS)
def test_other_specs_pass_their_checks(name):
    assert kgen.check(SWEEPS[name], examples=60, device="gpu").elements > 0


@pytest.mark.parametrize(
    "name",
    ["decoding", "paged decoding", "packed sequences", "relative bias", "sink", "prefix", "two softmaxes"],
)
def test_variants_are_right_and_give_the_same_bits_each_time(name):
    kind = next(kind for kind in ATTENTIONS if kind.name == name)
    kind = replace(kind, sizes=replace(kind.sizes, batch=min(kind.sizes.batch, 3)))
    tensors = kind.tensors()
    first, *later = (kind.op(*tensors) for _ in range(10))
    assert relative_error(first, kind.exact(*tensors)) <= ALLOWED["bfloat16"]
    assert all(torch.equal(first, result) for result in later)


@pytest.mark.parametrize(("dtype", "causal"), [("bfloat16", True), ("float16", False), ("float32", True)])
def test_the_error_is_near_that_of_pytorchs_fused_kernel(dtype, causal):
    tensors = [torch.randn(2, 4, 2048, 64, device="cuda").to(getattr(torch, dtype)) for _ in "qkv"]
    backend = SDPBackend.EFFICIENT_ATTENTION if dtype == "float32" else SDPBackend.FLASH_ATTENTION
    exact = written_out(*tensors, keep=band(0) if causal else None)
    ours, theirs = attention(*tensors, causal=causal), fused(backend, *tensors, causal)
    assert relative_error(ours, exact) <= 1.5 * relative_error(theirs, exact)


def test_a_long_sequence_takes_little_memory():
    query, key, value = Sizes(1, 8, 2, 2**17, 2**17).tensors()
    pool = load_cupy().get_default_memory_pool()
    pool.free_all_blocks()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + pool.total_bytes()
    result = attention(query, key, value, causal=True)
    assert torch.cuda.max_memory_allocated() + pool.total_bytes() - before - result.nbytes < 64 * 2**20
    for first in (0, 70_001, 2**17 - 200):
        rows = slice(first, first + 200)
        exact = written_out(query[:, :, rows], key, value, keep=band(first))
        assert relative_error(result[:, :, rows], exact) <= ALLOWED["bfloat16"]


@pytest.mark.parametrize("queries", [1, 2048], ids=["decoding", "prefill"])
def test_a_graph_replays_on_new_values(queries):
    sizes, keywords = Sizes(2, 32, 8, queries, 2048), {"causal": True, "offset": 2048 - queries}
    tensors, graph = sizes.tensors(), torch.cuda.CUDAGraph()
    attention(*tensors, **keywords)
    with torch.cuda.graph(graph):
        result = attention(*tensors, **keywords)
    for _ in range(10):
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        assert torch.equal(result, attention(*tensors, **keywords))


def test_an_export_gets_pythons_bits(monkeypatch, tmp_path):
    inputs = {name: array("float16", 2, 4, 1000, 64) for name in ("query", "key", "value")}
    monkeypatch.setitem(test_export.CALLS, "attention", (attention, inputs | {"causal": True}))
    test_export.test_a_cpp_program_gets_pythons_bits("attention", tmp_path)
