"""Products that skip tiles: bounds on the depth, sections of it, discarded results, picked matrices."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, note, reject, settings
from hypothesis import strategies as st

import kgen
from kgen.call import resolve
from kgen.ir.printer import show
from kgen.lang.spec import Schedule
from kgen.passes.gathered_factors import group_gathered_factors
from kgen.planning import Request
from kgen.schedule.contract import Contract
from kgen.target import Target
from kgen.verify.check import Checker, NoValidCall, Trial, View
from kgen.verify.devices import find_device
from kgen.verify.toys import TOY
from tests.helpers import array, formula, plan, tiling_of, whole_numbers
from tests.pages import blocks
from tests.random_masks import masked_product_specs
from tests.random_specs import as_toml

ENGINES = ["lanes", "warps", "warpgroups"]
OFFSETS = "(start <= m) & (m < end)"
M, N, K = 150, 72, 200


def run(device, op, engine, inputs, views=None, tile=(), **toy):
    case = Trial(
        inputs, views=views or {}, schedule=Schedule(tile=tile), toy=TOY | {"engines": (engine,)} | toy
    )
    tiling = tiling_of(op, case)
    assert tiling.engine == engine
    return find_device(device).run(op.spec, case)[0].astype(float), tiling


def masked_sum(a, b, keep, axis):
    with np.errstate(invalid="ignore"):
        terms, keep = np.broadcast_arrays(a.astype(float) * b.astype(float), keep)
        return np.sum(terms, axis, where=keep)


def spoilt(values, *places):
    """With a NaN and infinities, which must count only where the mask keeps them."""
    for place, value in zip(
        places if values.dtype.kind != "i" else (), (np.nan, np.inf, -np.inf), strict=False
    ):
        values[place] = value
    return values


def bounded_case(mask, dtype):
    op = formula(
        f"sum(a * b, over=k, where={mask})",
        f"{'int32' if dtype == 'int8' else 'float32'}[m, n]",
        a=f"{dtype}[m, k]",
        b=f"{dtype}[n, k]",
        of_row="int64[m]",
        of_column="int32[n]",
        length="int32[]",
    )
    random = np.random.default_rng(0)
    inputs = {
        "a": spoilt(whole_numbers(dtype, M, K), (3, 140), (70, 66)),
        "b": spoilt(whole_numbers(dtype, N, K), (5, 135), (60, 2)),
        "of_row": np.r_[-(2**62), 2**62, random.integers(60, 140, M - 2)],
        "of_column": random.integers(-9, 100, N).astype(np.int32),
        "length": np.array(131, np.int32),
    }
    m, n, k = np.ogrid[:M, :N, :K]
    names = {"of_row": inputs["of_row"][m], "of_column": inputs["of_column"][n], "length": 131}
    keep = eval(mask, {"m": m, "n": n, "k": k, **names})
    return op, inputs, masked_sum(inputs["a"][:, None], inputs["b"], keep, 2)


@pytest.mark.parametrize(
    "mask",
    [
        "k <= m",
        "(abs(k - 2 * n) < 9) & (k < length)",
        "(k < of_row) & (k >= of_column)",
        "(k > m + 100) & (k % 3 > 0)",
    ],
)
@pytest.mark.parametrize("engine", ENGINES)
def test_bounds_on_the_depth(device, engine, mask):
    op, inputs, expected = bounded_case(mask, "float16")
    result, tiling = run(device, op, engine, inputs)
    assert tiling.mask
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("dtype", "engine", "toy"),
    [
        ("int8", "warpgroups", {}),
        ("float32", "warpgroups", {}),
        ("float32", "warps", {"stored_parts_reuse": 1000}),
        ("float64", "warps", {"index_limit": 0}),
        ("float16", "warpgroups", {"multiprocessors": 64}),
    ],
)
@pytest.mark.parametrize("turned", [False, True])
def test_bounds_in_every_type_and_layout(device, dtype, engine, toy, turned):
    op, inputs, expected = bounded_case("(k <= m) & (k >= of_column) & (k < length)", dtype)
    views = dict.fromkeys("ab", View(order=(1, 0))) if turned else {}
    np.testing.assert_array_equal(run(device, op, engine, inputs, views, **toy)[0], expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_padding_is_erased_from_both_factors_so_nothing_is_done_again(device, engine):
    op, inputs, _ = bounded_case("k < length", "float16")
    inputs["a"][:, 131:] = inputs["b"][:, 131:] = np.nan
    result, tiling = run(device, op, engine, inputs)
    assert not tiling.redoes
    np.testing.assert_array_equal(
        result, masked_sum(inputs["a"][:, None], inputs["b"], np.arange(K) < 131, 2)
    )


def grouped(mask, dtype="float16"):
    return formula(
        f"sum(x * w, over=(e, k), where={mask})",
        f"{dtype}[m, n]",
        x=f"{dtype}[m, k]",
        w=f"{dtype}[e, n, k]",
        start="int32[e]",
        end="int32[e]",
        owner="int64[m]",
    )


def offsets(count):
    """Mostly empty, and the others overlapping, backwards and out of range."""
    start, end = np.full((2, count), 40, np.int32)
    start[[0, 1, 2, 4, -1]], end[[0, 1, 2, 4, -1]] = [-5, 20, 90, 130, 140], [30, 64, 10, 131, 2**31 - 1]
    return start, end


@pytest.mark.parametrize("mask", [OFFSETS, "owner == e"])
@pytest.mark.parametrize(("engine", "multiprocessors"), [*((e, 2) for e in ENGINES), ("warpgroups", 64)])
def test_rows_take_only_their_own_sections(device, engine, multiprocessors, mask):
    count = 35
    x, w = (
        whole_numbers("float16", M, 80),
        spoilt(whole_numbers("float16", count, N, 80), (1, 3, 3), (3, 0, 0)),
    )
    (start, end), owner = offsets(count), np.repeat([1, -1, 34, 0, 2**40, 34], M // 6)
    inputs = {"x": x, "w": w, "start": start, "end": end, "owner": owner}
    result, tiling = run(device, grouped(mask), engine, inputs, multiprocessors=multiprocessors)
    assert tiling.mask.sections.loops
    m, e = np.ogrid[:M, :count]
    keep = eval(mask, {"m": m, "e": e, "start": start, "end": end, "owner": owner[m]})
    with np.errstate(invalid="ignore"):
        each = np.einsum("mk,enk->men", x.astype(float), w.astype(float))
    np.testing.assert_array_equal(result, np.sum(each, 1, where=keep[..., None]))


@pytest.mark.parametrize("mask", [OFFSETS, "owner == e"])
@pytest.mark.parametrize(("dtype", "multiprocessors"), [("float16", 2), ("float32", 64)])
def test_tiles_start_where_ordered_sections_do(device, mask, dtype, multiprocessors):
    count, rows = 40, 400
    owner = np.repeat([-1, 0, 2, 3, 33, 39, 40], [5, 1, 150, 64, 129, 40, 11])
    start, end = (
        np.searchsorted(owner, np.arange(count), side).astype(np.int32) for side in ("left", "right")
    )
    x, w = whole_numbers(dtype, rows, 256), spoilt(whole_numbers(dtype, count, N, 256), (2, 3, 3), (1, 0, 0))
    inputs = {"x": x, "w": w, "start": start, "end": end, "owner": owner}
    result, tiling = run(device, grouped(mask, dtype), "warpgroups", inputs, multiprocessors=multiprocessors)
    assert tiling.mask.groups
    keep = (owner == owner.clip(0, count - 1))[:, None, None]
    np.testing.assert_array_equal(result, masked_sum(x[:, None], w[owner.clip(0, count - 1)], keep, 2))


@pytest.mark.parametrize("engine", ENGINES)
def test_each_batch_takes_its_own_part_of_the_depth(device, engine):
    op = formula(
        f"sum(x * g, over=m, where={OFFSETS})",
        "float16[e, n, k]",
        x="float16[m, k]",
        g="float16[m, n]",
        start="int32[e]",
        end="int32[e]",
    )
    x, g = spoilt(whole_numbers("float16", M, 64), (100, 1), (25, 2)), whole_numbers("float16", M, N)
    (start, end), m = offsets(6), np.arange(M)[:, None]
    result, tiling = run(
        device, op, engine, {"x": x, "g": g, "start": start, "end": end}, ragged_product_depth=8
    )
    assert not tiling.redoes
    keep = ((start <= m) & (m < end))[..., None, None]
    np.testing.assert_array_equal(result, masked_sum(x[:, None, None], g[:, None, :, None], keep, 0))


@pytest.mark.parametrize("engine", ["warps", "warpgroups"])
@pytest.mark.parametrize("mask", ["t < length", "s < 30 * length.at(s=0)"])
def test_blocks_share_a_depth_of_several_loops(device, engine, mask):
    op = formula(
        f"sum(x * g, over=(s, t), where={mask})",
        "float32[m, n]",
        x="float16[s, t, m]",
        g="float16[s, t, n]",
        length="int32[s]",
    )
    x, g = spoilt(whole_numbers("float16", 200, 72, 16), (9, 71, 0)), whole_numbers("float16", 200, 72, 24)
    length = np.random.default_rng(0).integers(-9, 70, 200).astype(np.int32)
    length[0] = 5
    toy = {"multiprocessors": 8, "long_section": 256}
    result, tiling = run(device, op, engine, {"x": x, "g": g, "length": length}, **toy)
    assert tiling.mask.part_sections or tiling.mask.parts
    s, t = np.ogrid[:200, :72]
    keep = (t < length[s] if mask == "t < length" else s < 150)[..., None, None]
    np.testing.assert_array_equal(result, masked_sum(x[..., None], g[:, :, None], keep, (0, 1)))


@pytest.mark.parametrize("engine", ["warps", "warpgroups"])
@pytest.mark.parametrize(
    ("expression", "result", "expected"),
    [
        ("where(n <= m - 70, DOT, -1)", "[m, n]", lambda z, m, n: np.where(n <= m - 70, z, -1)),
        ("where(n % 64 < 32, 0, DOT)", "[m, n]", lambda z, m, n: np.where(n % 64 < 32, 0, z)),
        ("sum(DOT // 8, over=n, where=n > m)", "[m]", lambda z, m, n: np.sum(z // 8, 1, where=n > m)),
    ],
)  # fmt: skip
def test_tiles_of_discarded_results_are_skipped(device, engine, expression, result, expected):
    op = formula(
        expression.replace("DOT", "sum(a * b, over=k)"),
        f"float16{result}",
        a="float16[m, k]",
        b="float16[n, k]",
    )
    a, b = whole_numbers("float16", M, 80), whole_numbers("float16", 136, 80)
    actual, tiling = run(device, op, engine, {"a": a, "b": b}, tile=(("m", 64), ("n", 64)))
    assert any(tiling.mask.wanted)
    np.testing.assert_array_equal(actual, expected(a.astype(float) @ b.astype(float).T, *np.ogrid[:M, :136]))


def test_a_sum_that_is_also_used_unmasked_is_worked_out_everywhere():
    op = formula(
        "where(n <= m, sum(a * b, over=k), 0) + sum(a * b, over=k)",
        "float16[m, n]",
        a="float16[m, k]",
        b="float16[n, k]",
    )
    (kernel,) = plan(op, array("float16", 1024, 1024), array("float16", 1024, 1024)).kernels
    assert kernel.tiling.mask is None


@pytest.mark.parametrize(("engine", "loading"), [("warps", "async"), ("warpgroups", "tensor_map")])
@pytest.mark.parametrize("outside", ["0", "'edge'"])
def test_a_matrix_that_data_picks_is_copied_in_place(device, engine, loading, outside):
    op = formula(
        f"sum(x * w.at(e=owner, outside={outside}), over=k)",
        "bfloat16[t, m, n]",
        x="bfloat16[t, m, k]",
        w="bfloat16[e, n, k]",
        owner="int64[t]",
    )
    x, w = whole_numbers(ml_dtypes.bfloat16, 5, 70, 16), whole_numbers(ml_dtypes.bfloat16, 3, N, 16)
    owner = np.array([2, -1, 0, 2**32 + 1, 3])
    result, tiling = run(device, op, engine, {"x": x, "w": w, "owner": owner}, stored_parts_reuse=1000)
    assert {operand.loading for operand in tiling.operands} == {loading}
    picked = w.astype(float)[owner.clip(0, 2)]
    picked[(owner != owner.clip(0, 2)) & (outside == "0")] = 0
    np.testing.assert_array_equal(result, x.astype(float) @ picked.transpose(0, 2, 1))


@pytest.mark.parametrize("outside", ["0", "2", "'edge'"])
def test_rows_that_each_gather_a_matrix_share_tiles(device, outside):
    op = formula(
        f"sum(x * w.at(e=owner, outside={outside}), over=k)",
        "float16[m, n]",
        x="float16[m, k]",
        w="float16[e, n, k]",
        owner="int32[m]",
    )
    x, w = spoilt(whole_numbers("float16", M, 32), (0, 1), (60, 1)), whole_numbers("float16", 3, N, 32)
    owner = np.repeat([-1, 0, 2, 1, 7], M // 5).astype(np.int32)
    result, tiling = run(device, op, "warpgroups", {"x": x, "w": w, "owner": owner})
    assert tiling.mask.sections.loops
    own = w[owner.clip(0, 2)]
    if outside != "'edge'":
        own[owner != owner.clip(0, 2)] = int(outside)
    np.testing.assert_array_equal(result, masked_sum(x[:, None], own, True, 2))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            "x * w.at(e=owner, outside='edge')",
            "sum(x * w, over=(e, k), where=e == minimum(maximum(owner, 0), size(e) - 1))",
        ),
        (
            "x * w.at(e=owner, outside='edge') * 0.1",
            "sum(x * w * 0.1, over=(e, k), where=e == minimum(maximum(owner, 0), size(e) - 1))",
        ),
        ("x + w.at(e=owner, outside='edge')", "sum(x + w.at(e=owner, outside='edge'), over=k)"),
    ],
)
def test_only_a_product_is_grouped(value, expected):
    op = formula(
        f"sum({value}, over=k)", "float32[m, n]", x="float32[m, k]", w="float32[e, n, k]", owner="int64[m]"
    )
    arrays = array("float32", 64, 64), array("float32", 4, 64, 64), array("int64", 64)
    call = Request.of(resolve(op.spec, arrays, {}), Target())
    assert show(group_gathered_factors(call.program, call.costs)).partition(" = ")[2] == expected


@pytest.mark.parametrize("mask", [OFFSETS, "owner == e"])
def test_many_small_groups_still_go_in_tiles(mask):
    factors = array("float16", 8192, 2048), array("float16", 128, 1536, 2048)
    (kernel,) = plan(grouped(mask), *factors, *[array("int32", 128)] * 2, array("int64", 8192)).kernels
    assert kernel.tiling.mask.groups


def test_a_weight_for_each_row_and_section_joins_a_factor():
    op = formula(
        "sum(x * w * gain, over=(e, k), where=owner == e)",
        "bfloat16[m, n]",
        x="bfloat16[m, k]",
        w="bfloat16[e, n, k]",
        gain="bfloat16[m, e]",
        owner="int32[m]",
    )
    shapes = [(8192, 4096), (8, 4096, 4096), (8192, 8)]
    kernels = plan(op, *(array("bfloat16", *shape) for shape in shapes), array("int32", 8192)).kernels
    assert [bool(k.tiling.mask) for k in kernels if isinstance(k.tiling, Contract)] == [True]


@pytest.mark.parametrize(
    "expression",
    [
        "sum(a * b, over=k, where=k <= m)",
        "sum((k <= m) * a * b, over=k)",
        "sum(where(m - k < 512, a, 0) * b, over=k)",
        "sum(where(k < length, a * b, 0), over=k)",
        "sum(a * b * 0.5, over=k, where=k <= n)",
    ],
)
def test_a_bounded_product_is_one_kernel_fed_by_the_copy_engine(expression):
    op = formula(expression, "bfloat16[m, n]", a="bfloat16[m, k]", b="bfloat16[k, n]", length="int64[]")
    (kernel,) = plan(op, *[array("bfloat16", 4096, 4096)] * 2, array("int64")).kernels
    assert isinstance(kernel.tiling, Contract)
    assert kernel.tiling.mask
    assert {operand.loading for operand in kernel.tiling.operands} == {"tensor_map"}


def test_the_cookbooks_mixture_of_experts(call):
    (op,) = (kgen.loads(text) for _, text in blocks("toml", ["cookbook"]) if "own expert" in text)
    x, weight = whole_numbers("float16", 300, 64), whole_numbers("float16", 4, 24, 64)
    end = np.array([70, 70, 299, 300], np.int32)
    expected = [rows @ own.T for rows, own in zip(np.split(x.astype(float), end[:-1]), weight, strict=True)]
    np.testing.assert_array_equal(call(op, x, weight, end), np.concatenate(expected))


@pytest.mark.gpu
def test_drawn_tiles_give_the_same_bits_every_time():
    cupy = pytest.importorskip("cupy")
    op = formula("sum(a * b, over=k, where=k <= m)", "float32[m, n]", a="float16[m, k]", b="float16[k, n]")
    a = cupy.random.default_rng(0).standard_normal((4096, 4096), np.float32).astype(np.float16)
    first = op(a, a)
    cupy.testing.assert_allclose(first, cupy.tril(a).astype(np.float32) @ a.astype(np.float32), atol=0.01)
    assert all(cupy.array_equal(op(a, a), first) for _ in range(100))


def test_a_factor_that_passes_through_registers_is_erased(device):
    op = formula(
        "sum(float16(a * 2) * b, over=k, where=k <= m)", "float32[m, n]", a="float16[m, k]", b="float16[n, k]"
    )
    a, b = spoilt(whole_numbers("float16", M, K), (3, 9), (70, 71)), whole_numbers("float16", N, K)
    ours, tiling = run(device, op, "warpgroups", {"a": a, "b": b}, stored_parts_reuse=10**6)
    assert tiling.arrives_by_threads
    keep = np.arange(K) <= np.arange(M)[:, None, None]
    np.testing.assert_array_equal(ours, masked_sum(2 * a[:, None], b, keep, -1))


@settings(max_examples=settings().max_examples // 8)
@given(masked_product_specs(), st.integers(0, 1000))
def test_random_masks(keys, seed):
    note(as_toml(keys))
    checker = Checker(kgen.loads(as_toml(keys)).spec, find_device(None), most_undecided=1, shrinks=False)
    try:
        assert checker.run(5, seed).examples == 5
    except NoValidCall:
        reject()
