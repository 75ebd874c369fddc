"""Scatters: their spellings, the choice of a method, and the methods that need no order."""

import math
from dataclasses import replace
from random import Random

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import kgen
from kgen.call import resolve
from kgen.ir.nodes import Scatter
from kgen.ir.printer import show
from kgen.ir.validity import violations
from kgen.lang.spec import Schedule
from kgen.passes.masks import gather_masks
from kgen.passes.scatters import find_scatters
from kgen.planning import Request, plan_call
from kgen.schedule.contract import Contract
from kgen.schedule.starts import Starts
from kgen.schedule.tallies import Tally, TallyLoops
from kgen.target import CPU, Target
from kgen.verify import bins as by_bins
from kgen.verify.choices import Choices
from kgen.verify.devices import find_device
from kgen.verify.judge import Judge
from kgen.verify.toys import TOY
from kgen.verify.trial import Trial
from kgen.verify.views import View
from tests.helpers import SPAN, array, assert_equal, formula, plan, python
from tests.named_calls import call as named_call
from tests.pages import blocks
from tests.random_scatters import spelling

PRIVATE = TOY | {"tally_loss": 1e12, "tally_bytes": 2**16}
HOT = PRIVATE | {"tally_bytes": 32, "tally_slices": 1}
INDICES = {
    "uniform": lambda random, n, bins: random.integers(-3, bins + 3, n),
    "equal": lambda _, n, bins: np.full(n, bins - 1),
    "sorted": lambda random, n, bins: np.sort(random.integers(0, bins, n)),
    "zipf": lambda random, n, _: np.minimum(random.zipf(1.3, n) - 1, 10**6),
}


def scatter(expression, result="float32[b]", bins=37, x="float32[n]", index="int32[n]", **more):
    return formula(expression, result, x=x, index=index, sizes={"b": bins, **more.pop("sizes", {})}, **more)


@pytest.fixture(
    params=[
        "private",
        "hot",
        "cpu",
        *(pytest.param(f"gpu {t}", marks=pytest.mark.gpu) for t in ("private", "hot")),
    ]
)
def tallied(request):
    """Runs an op's scatters through one kind of cells."""
    place, _, kind = request.param.rpartition(" ")
    device = find_device(place or ("cpu" if kind == "cpu" else "emulator"))

    def run(op, seed=0, views=(), schedule=None, **inputs):
        trial = Trial(inputs, {}, dict(views), {}, schedule, HOT if kind == "hot" else PRIVATE, seed)
        tilings = [k.tiling for k in plan_call(trial.call(op.spec), trial.target(device.target)).kernels]
        tallies = [tiling for tiling in tilings if isinstance(tiling, Tally | TallyLoops)]
        assert tallies and all(getattr(tiling, "hot", False) == (kind == "hot") for tiling in tallies)
        return op.pack(device.run(op.spec, trial))

    return run


def by_bin(reduction, x, index, bins=37):
    return np.array([reduction(x[index == b]) for b in range(bins)])


@pytest.mark.parametrize(
    ("written", "found"),
    [
        ("sum(x, over=n, into=b, at=index)", "sum(x, over=n, into=b, at=index)"),
        ("sum(-where(b + 1 == index, x, 0) / 3, over=n)", "sum(-x / 3.0, over=n, into=b, at=index - 1)"),
        ("sum(9 - b == index, over=n)", "sum(1, over=n, into=b, at=9 - index)"),
        ("sum(x, over=n, where=uint64(index) == b)", "sum(x, over=n, into=b, at=int64(uint64(index)))"),
        ("any((index == b) & (x > 0), over=n)", "any(True, over=n, where=x > 0.0, into=b, at=index)"),
        ("max(where(index != b, -inf, x), over=n)", "max(x, over=n, empty=-inf, into=b, at=index)"),
        ("sum(x * b, over=n, where=index == b)", "sum(x * float32(index), over=n, into=b, at=index)"),
        ("sum(x, over=n, where=index == 2 * b)", "where=index % 2 == 0, into=b, at=index // 2)"),
        ("sum(x, over=n, where=index == b * 4 + c).at(c=1)", "into=(b, c), at=(index // 4, index % 4))"),
        ("sum(1, over=n, where=x == b)", "where=x == float32(int64(x)), into=b, at=int64(x))"),
        ("max(where(index == b, uint8(x), 0), over=n)", "max(uint8(x), over=n, empty=0, into=b, at=index)"),
        ("sum(x * c, over=(n, c), into=b, at=index)", "sum(sum(x * float32(c), over=c), over=n, into=b"),
        # None of these puts an entry in just one bin.
        ("sum(x, over=n, where=index == b // 2)", None),
        ("sum(x, over=n, where=index == int8(b * 9))", None),
        ("sum(x, over=n, where=(index == b) | (x > 0))", None),
        ("max(where(index == b, x, 0), over=n)", None),
    ],
)  # fmt: skip
def test_the_pass(written, found):
    op = scatter(written, sizes={"c": 4})
    request = Request.of(resolve(op.spec, (array("float32", 99), array("int32", 99)), {}), Target())
    program = find_scatters(gather_masks(request.program, request.costs), request.costs)
    assert violations(program) == []
    assert found in show(program) if found else not any(isinstance(n, Scatter) for n in program.nodes)


@given(st.integers(0, 10**6))
def test_spellings_plan_alike(seed):
    choose = Choices(Random(seed).randrange)
    how = choose.pick(["sum", "sum", "sum", "mean", "max", "logsumexp", "argmax"])
    value, mask = choose.pick(["x", "x", *["1"] * (how == "sum")]), choose.pick([None, "(other > 5)"])
    places = [("b", "index", choose.pick([0, 0, 1])), ("c", "other", choose.pick([0, 2]))][
        : choose.pick([1, 2])
    ]
    entries, bins = choose.pick([(50, 7), (2**20, 300), (2**20, 10**6)])
    arrays = array("float32", entries), array("int32", entries), array("uint8", entries)
    kernels = []
    for _ in range(2):
        note(text := spelling(choose, how, value, "n", places, mask))
        result = "float32[b, c]" if len(places) > 1 else "float32[b]"
        kernels.append(plan(scatter(text, result, bins, other="uint8[n]", sizes={"c": 3}), *arrays).kernels)
    assert kernels[0] == kernels[1]


def method_of(op, *arrays, target=None, schedule=None):
    call = resolve(op.spec, arrays, {})
    kernels = plan_call(replace(call, schedule=schedule or call.schedule), target or Target()).kernels
    for tiling in (kernel.tiling for kernel in kernels):
        if isinstance(tiling, Tally):
            return "hot" if tiling.hot else "private"
        if isinstance(tiling, TallyLoops | Starts | Contract):
            return {TallyLoops: "cells", Starts: "sort", Contract: "product"}[type(tiling)]
    return "mask"


@pytest.mark.parametrize(
    ("how", "dtype", "shape", "bins", "method"),
    [
        ("sum", "float32", (1000, 1), 16, "mask"),
        ("sum", "float32", (2**24, 1), 1000, "private"),
        ("sum", "int8", (2**24, 1), 2**16, "private"),
        ("sum", "float32", (2**24, 1), 2**20, "hot"),
        ("sum", "float32", (2**20, 1), 2**26, "sort"),
        ("sum", "float32", (2**20, 128), 2**17, "sort"),
        ("sum", "float32", (2**22, 3), 10**5, "hot"),
        ("sum", "float64", (2**24, 1), 1000, "sort"),
        ("argmax", "float32", (2**24, 1), 1000, "sort"),
    ],
)
def test_the_method_suits_the_lengths(how, dtype, shape, bins, method):
    op = scatter(
        f"{how}(x, over=n, into=b, at=index)",
        "float32[b, d]" if how == "sum" else "int64[b, d]",
        bins,
        f"{dtype}[n, d]",
    )
    assert method_of(op, array(dtype, *shape), array("int32", shape[0])) == method


@pytest.mark.parametrize("result", ["float32[b, d]", "float32[d, b]"])
@pytest.mark.parametrize("width", [3, 4, 8])
def test_neighbouring_lanes_add_to_neighbouring_cells_in_memory(result, width):
    op = scatter("max(x, over=n, into=b, at=index, empty=0)", result, 60_000, "float32[n, d]")
    tally = plan(op, array("float32", 2**22, width), array("int32", 2**22)).kernels[0].tiling
    assert tally.hot and (tally.packs.loops[-1], tally.packs.vector) == ("d#0", 1)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("width", [3, 8, 21])
def test_rows_of_each_width(tallied, width, order):
    random = np.random.default_rng(width)
    x, index = np.float32(random.integers(-99, 99, (901, width))), np.int32(random.integers(-1, 11, 901))
    op = scatter("sum(x, over=n, into=b, at=index)", "float32[b, d]", 10, "float32[n, d]")
    result = tallied(op, views={"x": View(order=order)}, x=x, index=index)
    assert_equal(result, (index == np.arange(10)[:, None]) @ x)


def test_a_one_hot_product_stays_one_only_for_few_bins():
    arrays = array("bfloat16", 2**16, 4096), array("int32", 2**16)
    ops = (
        scatter("sum((index == b) * x, over=n)", "float32[b, d]", bins, "bfloat16[n, d]")
        for bins in (16, 2**14)
    )
    assert [method_of(op, *arrays) for op in ops] == ["product", "sort"]


def test_an_index_that_bounds_its_entries_needs_no_cells():
    op = formula("sum(x, over=n, into=b, at=n + 3)", "float32[b]", x="float32[n]", sizes={"b": "size(n)"})
    assert method_of(op, array("float32", 2**24)) == "mask"


def test_a_mean_takes_its_sum_and_its_count_in_one_pass():
    op = scatter("mean(x, over=n, into=b, at=index)", bins=1000)
    tally, _ = plan(op, array("float32", 2**24), array("int32", 2**24)).kernels
    assert len(tally.tiling.planes.kinds) == 2


@pytest.mark.parametrize("how", ["sum", "argmax", "var", "span"])
@pytest.mark.parametrize("target", [Target(), CPU], ids=["gpu", "cpu"])
def test_memory_grows_with_entries_plus_bins(how, target):
    op = scatter(f"{how}(x, over=n, into=b, at=index)", "float64[b]", 10**6, reducers={"span": SPAN})
    call = resolve(op.spec, (array("float32", 10**7), array("int32", 10**7)), {})
    assert 0 < sum(plan_call(call, target).scratch.values()) < 64 * 10**7


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("sum(x, over=n, into=b)", "go together"),
        ("sum(x, over=n, at=index)", "go together"),
        ("sum(x, over=n, into=b, at=x)", "the index for `b` is a float"),
        ("sum(x, over=n, into=b, at=(index, index))", "an index for each axis"),
        ("sum(x, over=n, into=n, at=index)", "none of which is reduced"),
        ("sum(x, over=n, into=(b, b), at=(index, index))", "different named axes"),
        ("max(x, over=n, into=b, at=index)", "beside `at=`, `max` needs `empty=`"),
        ("cumsum(x, over=n, into=b, at=index)", "and no `into`"),
    ],
)
def test_mistakes_are_named(expression, message):
    with pytest.raises(kgen.SpecError, match=message):
        scatter(expression)


@pytest.mark.parametrize("pattern", INDICES)
def test_siblings_share_a_pass_whatever_the_indices(tallied, pattern):
    random = np.random.default_rng(0)
    index = INDICES[pattern](random, 3001, 37).astype(np.int32)
    x, whole = random.normal(size=3001).astype(np.float32), random.integers(-(2**63), 2**63, 3001)
    lines = {
        "total": ("float32", "sum(x", lambda v: np.float32(math.fsum(v)), x),
        "count": ("int64", "sum(1", len, x),
        "wrapped": ("int64", "sum(whole", np.sum, whole),
        "least": ("float32", "min(x, empty=9", lambda v: v.min() if len(v) else 9, x),
        "most": ("int64", "max(whole, empty=-1", lambda v: v.max() if len(v) else -1, whole),
        "every": ("bool", "all(x > -2", lambda v: (v > -2).all(), x),
    }
    op = kgen.define(
        "statistics",
        inputs={"x": "float32[n]", "whole": "int64[n]", "index": "int32[n]"},
        sizes={"b": 37},
        outputs={name: f"{line[0]}[b]" for name, line in lines.items()},
        compute={name: f"{line[1]}, over=n, into=b, at=index)" for name, line in lines.items()},
    )
    results = tallied(op, x=x, whole=whole, index=index)
    for result, (_, _, reduction, values) in zip(results, lines.values(), strict=True):
        assert_equal(result, by_bin(reduction, values, index))


@pytest.mark.parametrize("combine", [None, "atomic"])
def test_each_bin_is_accurate_by_itself(tallied, combine):
    huge, tiny, inf = float(np.finfo(np.float32).max), 2.0**-149, math.inf
    rows = [
        ([2.0**24, *[2.0**-8] * 1024], 2.0**24 + 4),
        ([tiny] * 3, 3 * tiny),
        ([huge, -huge / 2], huge / 2),
        ([huge] * 2, inf),
        ([1, inf, inf], inf),
        ([-inf, huge], -inf),
        ([inf, -inf], math.nan),
        ([math.nan, 1], math.nan),
        ([], 0),
        # These fill their words, which then carry, upwards and downwards.
        ([2.0**17 - 2.0**-7] * 1024, 2.0**27 - 8),
        ([2.0**-7 - 2.0**17] * 1024, 8 - 2.0**27),
        ([-1, 2.0**-20], 2.0**-20 - 1),
    ]
    x = np.array([value for values, _ in rows for value in values], np.float32)
    index = np.repeat(np.arange(len(rows), dtype=np.int32), [len(values) for values, _ in rows])
    order = np.random.default_rng(0).permutation(len(x))
    op = scatter("sum(x, over=n, into=b, at=index)", bins=len(rows))
    for taken in (slice(None), order):
        result = tallied(op, schedule=Schedule(combine=combine), x=x[taken], index=index[taken])
        assert_equal(result, [total for _, total in rows])


@pytest.mark.parametrize("layout", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_batches_columns_and_several_indices(tallied, layout):
    random = np.random.default_rng(1)
    x = random.integers(-9, 9, (3, 301, 5)).astype(ml_dtypes.bfloat16)
    index, other = (
        random.integers(-1, 5, (3, 301)).astype(np.int8),
        random.integers(0, 4, 301).astype(np.uint64),
    )
    other[::7] += np.uint64(2**63)
    op = scatter(
        "sum(x * (b + 1), over=n, into=(b, c), at=(index, other), where=x != 3) - d",
        "float32[c, m, d, b]", 4, "bfloat16[m, n, d]", "int8[m, n]", other="uint64[n]", sizes={"c": 3},
    )  # fmt: skip
    hits = [(at[..., None] == np.arange(bins)) * 1.0 for at, bins in ((index, 4), (other, 3))]
    expected = np.einsum("mnd,mnb,nc->cmdb", np.where(x != 3, x.astype(float), 0), *hits)
    result = tallied(op, views={"x": View(order=layout, offset=1)}, x=x, index=index, other=other)
    assert_equal(result, expected * np.arange(1, 5) - np.arange(5)[:, None])


def test_entries_along_a_split_axis_can_be_sorted():
    op = scatter("argmax(x, over=n, into=(b, c), at=(index, n % 4))", "int64[c, b]", sizes={"c": 3})
    assert named_call(op, x="float32[64]", index="int32[64]", target={"grouping_loss": 1e9}).problem() is None


def test_the_cpu_compensates_a_sum_of_float64():
    x, index = np.full(10**6, 0.1), np.zeros(10**6, np.int32)
    x[-1], index[-1] = np.inf, 1
    op = scatter("sum(x, over=n, into=b, at=index)", "float64[b]", 300, "float64[n]")
    assert method_of(op, x, index, target=CPU) == "cells"
    assert_equal(op(x, index)[:3], [math.fsum(x[:-1]), np.inf, 0])


def test_the_cpu_gives_the_same_bits_with_any_number_of_threads():
    program = """if True:
        import numpy as np, zlib
        from tests.test_scatter import scatter
        random = np.random.default_rng(0)
        op = scatter("sum(x, over=n, into=b, at=index)", "float64[b]", 99, "float64[n]", "int64[n]")
        x = random.normal(size=2**20) * 1e9 ** random.normal(size=2**20)
        print(zlib.crc32(op(x, random.integers(0, 99, 2**20))))
    """
    assert python(program, OMP_NUM_THREADS="1") == python(program, OMP_NUM_THREADS="3")


@pytest.mark.parametrize(
    "expression",
    [
        "sum((index == b) * x, over=n)",
        "mean(x, over=n, into=b, at=index, where=x > 0)",
        "argmax(round(x), over=n, into=b, at=index, where=x < 1, empty=-7)",
        "min(x, over=n, into=b, at=index, empty=3) + var(x, over=n, into=b, at=index, ddof=1)",
        "span(x, over=n, into=b, at=index)",
    ],
)
def test_the_checker_takes_large_scatters_bin_by_bin(monkeypatch, expression):
    random = np.random.default_rng(0)
    x, index = (
        random.normal(size=(2, 300, 3)).astype(np.float32),
        random.zipf(1.5, (2, 300)).astype(np.int32) - 2,
    )
    op = scatter(
        expression, "float32[m, b, d]", x="float32[m, n, d]", index="int32[m, n]", reducers={"span": SPAN}
    )
    whole = Judge.of(resolve(op.spec, (x, index), {}))
    monkeypatch.setattr(by_bins, "_MOST_MASKED", 0)
    binned = Judge.of(resolve(op.spec, (x, index), {}))
    assert any(isinstance(node, Scatter) for node in binned.arguments.program.nodes)
    np.testing.assert_allclose(binned.exact, whole.exact, atol=1e-12)
    for end in ("low", "high"):
        np.testing.assert_allclose(
            *(getattr(judge.allowed[0].range, end) for judge in (binned, whole)), atol=1e-4
        )


@pytest.mark.parametrize("pattern", INDICES)
def test_the_reference_needs_no_mask_of_entries_by_bins(pattern):
    index = np.clip(INDICES[pattern](np.random.default_rng(0), 2**19, 2**19), 0, 2**19 - 1)
    op = formula("sum(index == b, over=n)", "int64[b]", index="int64[n]", sizes={"b": "size(n)"})
    np.testing.assert_array_equal(op.reference(index), np.bincount(index, minlength=2**19))


def test_the_cookbooks_histogram_agrees_with_numpy(call):
    (op,) = (kgen.loads(text) for _, text in blocks("toml", ["cookbook"]) if "equal bins" in text)
    x = (np.random.default_rng(0).integers(-300, 300, (2, 20_000)) / 64).astype(np.float32)
    x[0, :3] = np.nan, np.inf, 4
    expected = [np.histogram(row[row == row], 512, (-4, 4))[0] for row in x]
    assert method_of(op, array("float32", 2, 2**20)) == "private"
    for run in (op, lambda *args, **keywords: call(op, *args, **keywords)):
        assert_equal(run(x, bins=512, low=-4.0, high=4.0), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("bins", [1000, 10_000, 300_000])
@pytest.mark.parametrize("pattern", INDICES)
def test_a_float_scatter_is_exact_and_repeats_its_bits(pattern, bins):
    import cupy

    random, entries = np.random.default_rng(0), 2_000_003
    x = (random.normal(size=entries) * 2.0 ** random.integers(-8, 20, entries)).astype(np.float32)
    index = INDICES[pattern](random, entries, bins).astype(np.int32)
    op, inside = scatter("sum(x, over=n, into=b, at=index)", bins=bins), (index >= 0) & (index < bins)
    given = cupy.asarray(x), cupy.asarray(index)
    first = op(*given)
    np.testing.assert_allclose(first.get(), np.bincount(index[inside], x[inside], bins), rtol=1e-7, atol=1e-6)
    assert cupy.stack([op(*given).view("u4") == first.view("u4") for _ in range(100)]).all()
