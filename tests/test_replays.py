"""A replayed plan is the one that planning gives, and most new shapes get one."""

import math
import operator
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
import pytest
from hypothesis import Phase, given, note, reject, settings
from hypothesis import strategies as st

import kgen
from kgen.formulas import gcd, greatest, least
from kgen.formulas.numbers import given as given_to
from kgen.formulas.replaying import replay_of
from kgen.formulas.traces import Trace
from kgen.planning import planned
from kgen.replays import Family, traced
from kgen.running import check_fit_on_host
from kgen.runtime.arrays import phantom
from kgen.runtime.emulator import emulate
from kgen.target import Target
from kgen.verify.choices import Choices
from kgen.verify.drawing import Drawer
from kgen.verify.judge import Judge
from kgen.verify.views import View
from tests.helpers import ROOT, array, assert_equal, formula, whole_numbers
from tests.ragged_specs import ragged_specs
from tests.random_axes import axes_specs
from tests.random_masks import masked_product_specs
from tests.random_scales import scaled_product_specs
from tests.random_scans import folded_scan_specs, sampling_specs
from tests.random_scatters import scatter_specs
from tests.random_specs import product_specs, specs
from tests.random_sweeps import sweep_specs
from tests.replayed import by_name, family_and_numbers, planned_among, replays
from tests.spellings import contraction_specs

ANY_SPECS = (
    specs(varied=True)
    | product_specs()
    | contraction_specs()
    | masked_product_specs()
    | scaled_product_specs()
    | axes_specs()
    | ragged_specs()
    | scatter_specs()
    | sweep_specs()
    | folded_scan_specs()
    | sampling_specs()
)
STEPS = [
    lambda a, b, c: a + c * b,
    lambda a, b, c: a * b - c,
    lambda a, b, c: (a * 6 + b * 4 + c) // c,
    lambda a, b, c: (b - a * 8) % c,
    lambda a, b, c: -(-a // abs(c)),
    lambda a, b, c: a // b + a * b % b + a % b if b else c,
    lambda a, b, c: a if a // abs(c) <= b else b,
    lambda a, b, c: a if a // 4 > c / 2 else c,
    lambda a, b, c: a if 3 * a != 2 * b + c else 0,
    lambda a, b, c: least(a, a + 1, b, c) + greatest(a, b),
    lambda a, b, c: gcd(16, 2 * a, b) + gcd(a, c),
    lambda a, b, c: a.bit_length() + (b >> 2) + math.floor(a / c),
]
# Of a length, for another call.
CHANGES = [
    *[lambda n: n] * 6,
    *(partial(operator.add, n) for n in (1, -1, -2, 4, -8, 16)),
    lambda n: n // 2,
    lambda n: 2 * n,
    lambda _: 2,
]


@pytest.mark.parametrize(
    ("function", "same_path", "other_path"),
    [
        (lambda n: -(-n // 32) * 3 + 1, [0, 7, 10**12], []),
        (lambda n: n if n < 200 else 200, [3, 199], [200]),
        (lambda n: n // gcd(n, 16), [4, 1004], [8, 101]),
        (lambda n: n + (1 << n.bit_length()), [64, 127], [63, 128]),
        (lambda n: math.ceil(n / 7.0) if n else 0, [1, 15], [0]),
        (lambda n: len(range(n)), [100], [101]),
        (lambda n: n in {64, 128}, [100], [64]),
        (lambda n: math.log2(n), [100], [128]),
    ],
)
def test_a_replay_follows_the_formulas_where_the_guards_hold(function, same_path, other_path):
    trace = Trace()
    replay = replay_of(trace, (function(given_to(trace, 100)),))
    assert [replay(n) for n in same_path] == [(function(n),) for n in same_path]
    assert [replay(n) for n in other_path] == [None] * len(other_path)


@given(st.integers(0, 10**6))
def test_any_arithmetic_is_replayed_exactly_or_declined(seed):
    random = Random(seed)
    steps = [
        (random.choice(STEPS), random.random(), random.random(), random.randint(-9, 40)) for _ in range(8)
    ]

    def function(*values):
        values = list(values)
        for step, first, second, constant in steps:
            a, b = (values[int(place * len(values))] for place in (first, second))
            values.append(step(a, b, constant or 7))
        return tuple(values)

    trace, first = Trace(), [random.randint(-20, 200) for _ in range(3)]
    replay = replay_of(trace, function(*(given_to(trace, n) for n in first)))
    assert replay(*first) == function(*first)
    for _ in range(40):
        other = [n + random.choice([0, 0, 1, -1, 16, 100, -50]) for n in first]
        assert replay(*other) in (None, function(*other))


def resized(op, trial, grow):
    """The shapes of the trial's inputs, with each dimension `grow(dim, length)` long."""
    shapes = trial.call(op.spec).shapes
    lengths = {name: zip(shapes.dims[name], shapes.unmerged(name), strict=True) for name in trial.inputs}
    return {
        name: shapes.merged(name, [grow(d, n) if d else n for d, n in own]) for name, own in lengths.items()
    }


def drawn_call(op, random, points):
    drawer = Drawer(op.spec, Choices(random.randrange), points)
    trial = replace(drawer.call(out=False), toy={k: v for k, v in drawer.toy().items() if k != "max_blocks"})
    dims = sorted({dim for own in trial.call(op.spec).shapes.dims.values() for dim in own if dim})
    return replace(trial, spellings={}), dims


@given(ANY_SPECS, st.integers(0, 1000))
def test_a_replay_gives_the_plan_that_planning_would(keys, seed):
    op, random = kgen.define("drawn", **keys), Random(seed)
    try:
        (trial, dims), scale, calls = drawn_call(op, random, 2**12), random.choice([1, 16, 40]), []
        for steps in ([0], *[[0, 0, 1, 16, 48]] * 4):
            more = {dim: random.choice(steps) for dim in dims}
            shapes = resized(op, trial, lambda d, n, more=more: n * scale + more[d])
            calls.append(
                {**trial.keywords, **{n: phantom(x.dtype, shapes[n]) for n, x in trial.inputs.items()}}
            )
            check_fit_on_host(op.resolve(**calls[-1]))
    except kgen.Error:
        reject()
    assert False not in replays(op, calls[0], calls[1:], trial.target(Target()))


def hold_loose_replay(op, seed, tries=12):
    """Runs it wherever it agrees to, at other lengths and pitches. Returns how often that was."""
    random = Random(seed)
    trial, dims = drawn_call(op, random, 2**11)

    def varied(grow):
        shapes, gap = resized(op, trial, grow), random.choice([0, 0, 1, 3, 16])
        inputs = {name: np.zeros(shapes[name], x.dtype) for name, x in trial.inputs.items()}
        views = {name: View(padded=1, gap=gap and gap + 16 * i) for i, name in enumerate(inputs)}
        own = replace(trial, inputs=inputs, views=views, schedule=None)
        return own.filled(lambda _: random.choice(["normal", "small"]), seed).arguments(op.spec)

    more = {dim: random.choice([0, 0, 1, 2, 5]) for dim in dims}
    first, served = varied(lambda d, n: n + more[d] * (n > 1)), 0
    replay, (family, _) = (
        traced(op.spec, first, trial.target(Target()), loose=True),
        family_and_numbers(first),
    )
    for _ in range(tries if replay else 0):
        changes = {dim: random.choice(CHANGES) for dim in dims}
        other = varied(lambda d, n, changes=changes: max(changes[d](n + more[d]), 1) if n > 1 else n)
        own, numbers = family_and_numbers(other)
        # NumPy's flags say whether an array is dense, which no plan depends on.
        if len(own) == len(family) and (executable := replay(*numbers)):
            call = op.resolve(**other)
            judge = Judge.of(replace(call, arrays={name: x.copy() for name, x in call.arrays.items()}))
            results = emulate(executable, [*call.arrays.values()], call.destinations, seed)
            assert (fault := judge.fault_in(results)) is None, fault
            served += 1
    return served


@settings(max_examples=settings().max_examples // 4, phases=[Phase.generate])
@given(ANY_SPECS, st.integers(0, 1000))
def test_a_loose_replay_is_right_wherever_it_agrees_to_run(keys, seed):
    note(keys)
    try:
        hold_loose_replay(kgen.define("drawn", **keys), seed)
    except (kgen.CallError, kgen.SpecError):
        reject()


@pytest.mark.parametrize("name", ["softmax", "matmul", "attention"])
def test_a_loose_replay_of_a_stock_op_serves_other_lengths(name):
    assert sum(hold_loose_replay(getattr(kgen.ops, name), seed) for seed in range(2)) > 0


@pytest.mark.parametrize(
    ("name", "shapes", "keywords"),
    [
        ("sum", lambda n: [(n, 4096)], {"axis": 0}),
        ("argmax", lambda n: [(64, 8 * n)], {"axis": 1}),
        ("layer_norm", lambda n: [(n, 4096)], {}),
        ("cumsum", lambda n: [(100, n)], {}),
        ("transpose", lambda n: [(8 * n, 1000)], {}),
        ("top_k", lambda n: [(n, 5000)], {"count": 8}),
        ("matmul", lambda n: [(n, 4096), (4096, 4096)], {}),
        ("matmul", lambda n: [(4096, 4096), (4096, 8 * n)], {}),
    ],
)
def test_most_new_shapes_are_not_planned(name, shapes, keywords):
    op = getattr(kgen.ops, name)
    calls = (
        by_name(op, [array("float16", *shape) for shape in shapes(n)]) | keywords for n in range(2000, 2080)
    )
    assert planned_among(op, calls) < 30


@pytest.mark.parametrize(
    ("op", "arrays"),
    [
        (
            kgen.load(ROOT / "examples/edges.toml"),
            lambda h, w: [array("uint8", 1, h, w | 1), array("float32", 5)],
        ),
        (kgen.ops.conv2d, lambda h, w: [array("float16", 1, h, w, 3), array("float16", 3, 3, 3, 32)]),
        (kgen.ops.conv2d, lambda h, w: [array("float16", 1, h, w, 128), array("float16", 3, 3, 128, 128)]),
        (
            kgen.ops.conv2d,
            lambda h, w: {
                "x": array("float16", 1, h, w, 64),
                "filter": array("float16", 3, 3, 1, 64),
                "groups": 64,
            },
        ),
    ],
    ids=["stencil", "sliding product", "product of windows", "depthwise"],
)
def test_most_photographs_of_new_sizes_are_not_planned(op, arrays):
    random = Random(0)
    calls = (arrays(random.randrange(600, 2000), random.randrange(600, 2000)) for _ in range(100))
    assert planned_among(op, calls) < 25


@pytest.mark.parametrize(("channels", "groups", "columns"), [(3, 1, 8), (8, 8, 8)])
def test_an_image_that_is_planned_by_its_rough_size_is_right(call, channels, groups, columns):
    x, taps = (
        whole_numbers("float16", 1, 259, 301, channels),
        whole_numbers("float16", 3, 3, channels // groups, columns),
    )
    assert_equal(
        call(kgen.ops.conv2d, x, taps, groups=groups), kgen.ops.conv2d.reference(x, taps, groups=groups)
    )


SHIFTED = formula(
    "x.at(i=i + shift, outside=0) * gain",
    "float32[i, k]",
    x="float32[i, k]",
    params={"shift": 0, "gain": 1.0},
)
X = np.arange(8000, dtype="f4").reshape(2000, 4)


def test_new_lengths_and_params_are_right_without_being_planned(normal):
    op, x, before = SHIFTED.with_schedule(), normal().new_tensor(X), planned.cache_info().misses
    for n in range(40, 80):
        expected = np.pad(X[n + 600 : 9 * n + 600], [(0, n + 600), (0, 0)]) * np.float32(n / 8)
        assert_equal(op(x[: 9 * n + 600], shift=n + 600, gain=n / 8), expected)
    assert planned.cache_info().misses - before < 10


def test_a_new_shape_is_still_checked():
    op = formula("a + b", "float32[i]", a="float32[i]", b="float32[i]", require=["size(i) < 100"])
    x = np.ones(200, "f4")
    for n in range(50, 60):
        op(x[:n], x[:n])
    with pytest.raises(kgen.CallError, match="needs length 61"):
        op(x[:61], x[:62])
    with pytest.raises(kgen.CallError, match="requires"):
        op(x[:100], x[:100])


def test_new_shapes_allow_for_outputs_that_overlap_their_inputs():
    op = formula("x.at(i=size(i) - 1 - i)", "float32[i]", x="float32[i]")
    for n, start in [
        *((n, 500) for n in range(50, 60)),
        *((n, 0) for n in range(60, 70)),
        (70, 1),
        (71, 500),
    ]:
        memory = np.arange(1000, dtype="f4")
        op(memory[:n], out=memory[start : start + n])
        assert_equal(memory[start : start + n], np.arange(n)[::-1])


def test_a_new_position_of_an_update_is_not_planned(normal):
    op = kgen.define(
        "append",
        inputs={"cache": "float32[s, d]", "key": "float32[n, d]"},
        params={"start": 0},
        outputs={"longer": {"type": "float32[s, d]", "updates": "cache"}},
        compute={"longer": "cache.put(key, s=start + n)"},
    )
    cache, keys, before = normal(100, 8), normal(100, 8), planned.cache_info().misses
    for start in range(100):
        assert op(cache, keys[start : start + 1], start=start) is cache
    assert cache.equal(keys) and planned.cache_info().misses - before < 10


def test_new_shapes_under_autograd_have_their_own_gradients(normal):
    op = formula("square(x) * w", "float32[i, k]", x="float32[i, k]", w="float32[k]")
    for rows in range(10, 20):
        x, w = normal(rows, 8, requires_grad=True), normal(8)
        op(x, w).sum().backward()
        assert x.grad.allclose(2 * x * w)


def test_new_shapes_under_autograd_save_what_a_first_call_would(monkeypatch):
    torch = pytest.importorskip("torch")
    from kgen.api import saving

    expression = "sum(exp(x) / sum(exp(x), over=k) * w, over=k)"
    op = formula(expression, "float32[i, n]", x="float32[i, k]", w="float32[k, n]")
    choose, chosen, seen = saving.cheapest_saving, [], set()
    monkeypatch.setattr(saving, "cheapest_saving", lambda *given: chosen.append(1) or choose(*given))
    w = torch.ones(256, 24, requires_grad=True)
    lengths = [*range(20, 60), *range(30000, 30020)]
    for length in lengths:
        x = torch.ones(length, 256, requires_grad=True)
        views = {"x": x.detach().numpy(), "w": w.detach().numpy()}
        expected = choose(op.resolve(**views), views, ("x", "w"))
        assert op(x, w).grad_fn.step.saving == expected
        seen.add(expected.kept)
    assert len(chosen) < len(lengths) / 3 and len(seen) > 1


def test_traces_that_no_call_uses_become_rare():
    family = Family()
    assert 3 < sum(family.is_due([n]) for n in range(1000)) < 30
