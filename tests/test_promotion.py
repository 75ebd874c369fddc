"""Products whose sums are promoted: those of float8, and of narrow factors with block scales."""

from dataclasses import replace

import numpy as np
import pytest

import kgen
from kgen.dtypes import DTYPES, convert
from kgen.emit.render import render
from kgen.lang.spec import Schedule
from kgen.pipeline import compile_call
from kgen.planning import plan_call
from kgen.runtime.nvrtc import compile_cubin, sass
from kgen.schedule.contract import Contract
from kgen.target import Target, target_for
from kgen.tools.tune import candidates
from kgen.verify.check import Trial
from kgen.verify.devices import find_device
from kgen.verify.judge import Judge
from kgen.verify.toys import TOY
from tests.helpers import array, formula, plan, tiling_of, whole_numbers
from tests.named_calls import call

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
TYPES = {"A": "any", "B": "any"}
PLAIN = formula("sum(a * b, over=k)", "float32[m, n]", a="A[m, k]", b="B[n, k]", types=TYPES)
BLOCKS = {
    "a": "A[m, (block, k)]",
    "b": "B[n, (block, k)]",
    "s": "float32[m, block]",
    "t": "float32[n, block]",
}
FLAT = BLOCKS | {"a": "A[m, k]", "b": "B[n, k]"}


def scaled(expression, result="bfloat16[m, n]", inputs=BLOCKS, **more):
    return formula(expression, result, **inputs | more, types=TYPES)


NESTED = scaled("sum(sum(a * b, over=k) * s * t, over=block)")
TILED = scaled(
    "sum(a * s.at(block=k // 128) * b * t.at(tile=n // 128, block=k // 128), over=k)",
    inputs=FLAT,
    t="float32[tile, block]",
)
EXPERTS = scaled(
    "sum(sum(a * b.at(e=owner, outside='edge'), over=k) * s * t.at(e=owner, outside='edge'), over=block)",
    b="B[e, n, (block, k)]",
    t="float32[e, n, block]",
    owner="int8[m]",
)
SPELLINGS = {
    "nested": NESTED,
    "flat": scaled("sum(a * s * b * t, over=(block, k))"),
    "bracketed": scaled("sum((t * b) * (0.5 * s * a), over=(k, block))"),
    "indexed": scaled("sum(a * s.at(block=k // 128) * b * t.at(block=k // 128), over=k)", inputs=FLAT),
}


def large(a=E4M3, b=E4M3, run=128, depth=8192, columns=4096, tile=1):
    blocks = -(-depth // run)
    factors = array(a, 4096, depth), array(b, columns, depth)
    return *factors, array("float32", 4096, blocks), array("float32", -(-columns // tile), blocks)


def contract(op, *arrays, target=None):
    """The one product of a plan."""
    kernels = plan_call(op.resolve(*arrays), target or Target()).kernels
    (found,) = (kernel.tiling for kernel in kernels if isinstance(kernel.tiling, Contract))
    return found


def stored(tiling):
    return tuple(dtype.name for dtype in tiling.method.stored)


def on(engine, tile=(), **inputs):
    return Trial(
        inputs, schedule=Schedule(tile=tuple(zip("mn", tile, strict=False))), toy=TOY | {"engines": (engine,)}
    )


def eights(values, dtype=E4M3):
    return convert(np.asarray(values, np.float32), DTYPES[dtype])


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("dtype", [E4M3, "int8", "bfloat16"])
def test_every_spelling_of_block_scales_is_one_narrow_product(name, dtype):
    tiling = contract(SPELLINGS[name], *large(dtype, dtype))
    assert (stored(tiling), tiling.method.products, len(tiling.scales)) == ((dtype, dtype), 1, 2)
    assert all(operand.box for operand in tiling.operands)


@pytest.mark.parametrize("scales", ["/ s / t", "* (1 / s) * t"])
def test_only_float8_is_divided_through_a_reciprocal(scales):
    op = scaled(f"sum(sum(a * b, over=k) {scales}, over=block)")
    assert len(contract(op, *large()).scales) == 2
    assert not contract(op, *large("bfloat16", "bfloat16")).promotion


@pytest.mark.parametrize(("run", "terms"), [(32, 32), (64, 64), (96, 32), (256, 128)])
def test_sums_are_promoted_at_each_change_of_scale_and_at_least_every_128_terms(run, terms):
    assert contract(NESTED, *large(run=run, depth=run * 32)).promotion.terms == terms


@pytest.mark.parametrize("lengths", [{}, {"depth": 8192 + 64, "columns": 2112}])
def test_a_scale_that_a_tile_of_weights_shares_is_loaded_once(lengths):
    tiling = contract(TILED, *large(tile=128, **lengths))
    assert [scale.run for scale in tiling.scales] == [1, 128]


def test_experts_with_block_scales_are_one_grouped_product():
    a, _, s, _ = large()
    tiling = contract(
        EXPERTS, a, array(E4M3, 8, 4096, 8192), s, array("float32", 8, 4096, 64), array("int8", 4096)
    )
    assert tiling.mask.groups and stored(tiling) == (E4M3, E4M3) and len(tiling.scales) == 2


def test_a_factor_that_the_spec_quantises_stays_float8():
    op = kgen.define(
        "linear",
        inputs={"x": "bfloat16[m, (block, k)]", "b": f"{E4M3}[n, (block, k)]", "t": BLOCKS["t"]},
        outputs={"y": "bfloat16[m, n]"},
        compute={
            "s": "max(abs(x), over=k) / 448",
            "y": f"sum(sum({E4M3}(x / s) * b, over=k) * s * t, over=block)",
        },
    )
    x, b, _, t = large("bfloat16")
    tiling = contract(op, x, b, t)
    assert stored(tiling) == (E4M3, E4M3) and all(operand.box for operand in tiling.operands)


@pytest.mark.parametrize("depth", [8192, 8191])
@pytest.mark.parametrize("is_turned", [False, True])
def test_factors_that_the_copy_engine_cannot_take_are_stored_as_float8(depth, is_turned):
    b = array(E5M2, depth, 4096).T if is_turned else array(E5M2, 4096, depth)
    tiling = contract(PLAIN, array(E4M3, 4096, depth), b)
    assert {*stored(tiling)} == {E4M3, E5M2} and all(operand.box for operand in tiling.operands)


def test_only_two_float8_factors_on_a_gpu_that_takes_them_lose_bits():
    a, b, *_ = large()
    widening = formula("sum(bfloat16(a) * b, over=k)", "float32[m, n]", a="A[m, k]", b="B[n, k]", types=TYPES)
    assert stored(contract(widening, a, b)) == ("bfloat16",) * 2
    assert stored(contract(PLAIN, array("float16", 4096, 8192), b)) == ("float16",) * 2
    assert stored(contract(PLAIN, a, b, target=target_for(80, 108, 2048))) == ("float16",) * 2
    assert stored(contract(NESTED, *large(), target=target_for(80, 108, 2048))) == ("float16",) * 2


@pytest.mark.parametrize(("arch", "instruction"), [(89, "QMMA"), (90, "QGMMA")])
def test_it_compiles_to_float8_instructions(arch, instruction):
    arrays = array(E4M3, 64, 256), array(E5M2, 64, 256)
    target = replace(
        target_for(arch, 132, 2048), promoting_loss=1e9, engines=("warps", "warpgroups")[arch - 89 :][:1]
    )
    assert instruction in sass(compile_call(PLAIN.resolve(*arrays), target).source, arch)


def test_an_export_also_builds_without_wgmma():
    resolved = NESTED.resolve(*large(run=64))
    source = render(resolved.program, plan_call(resolved, Target()).kernels[-1:], portable=True).text
    assert "multiply_without_wgmma" in source
    assert compile_cubin(source.replace("__CUDA_ARCH_FEAT_SM90_ALL", "NO_SUCH_FEATURE"), 90)[0]


def test_explain_and_tune_know_of_promotion():
    arrays = large(run=32)
    (tiling,) = (
        launch for launch in plan(NESTED, *arrays).launches if isinstance(launch.kernel.tiling, Contract)
    )
    assert "Each sum of 32 terms is scaled and added in float32." in tiling.reason
    resolved = NESTED.resolve(*large())
    keys = next(
        keys for keys in candidates(resolved, Target()) if keys == {"tile": {"m": 128, "n": 64, "k": 128}}
    )
    tuned = replace(resolved, schedule=Schedule(tile=tuple(keys["tile"].items())))
    tilings = (kernel.tiling for kernel in plan_call(tuned, Target()).kernels)
    assert [(own.tile, len(own.scales)) for own in tilings if isinstance(own, Contract)] == [
        ((128, 64, 128), 2)
    ]


def lossy():
    """Each sum is 2**14 and then ones, of which those among the same 128 terms fall below its last place."""
    row = eights([128] + [1] * 255)
    return on("warpgroups", a=np.tile(row, (64, 1)), b=np.tile(row, (64, 1)))


def test_small_terms_are_lost_only_beside_a_large_one_of_the_same_run(device):
    if find_device(device).target.arch != 90:
        pytest.skip("this is how Hopper adds")
    (result,) = find_device(device).run(PLAIN.spec, lossy())
    np.testing.assert_array_equal(result, 2**14 + 128)


def test_the_bounds_allow_that_loss_and_little_more():
    def allows(total, dtype=E4M3):
        case = lossy()
        case = replace(case, inputs=case.inputs | {"a": eights(case.inputs["a"], dtype)})
        return Judge.of(case.call(PLAIN.spec)).fault_in([np.full((64, 64), total, np.float32)]) is None

    assert allows(2**14 + 255) and allows(2**14 + 128) and not allows(2**14 - 32)
    assert allows(2**14 + 255, "bfloat16") and not allows(2**14 + 254, "bfloat16")


def test_a_sum_may_lose_its_sign():
    a, b = (
        np.tile(eights(row + [0] * 26), (64, 1)) for row in ([128, 128, 1, 1, 1, 2], [128, -128, 1, 1, 1, -1])
    )
    case = on("warpgroups", a=a, b=b)
    assert Judge.of(case.call(PLAIN.spec)).fault_in([np.full((64, 64), -2, np.float32)]) is None


def test_the_bounds_allow_nothing_where_no_bit_can_be_lost():
    case = on("warps", a=eights(whole_numbers(int, 8, 300)), b=eights(whole_numbers(int, 9, 300)))
    (allowed,) = Judge.of(case.call(PLAIN.spec)).allowed
    np.testing.assert_array_equal(allowed.range.low, allowed.range.high)


def test_the_checker_catches_sums_that_stay_on_the_tensor_cores():
    def planted(source):
        source = source.replace("group_row, false);", "group_row, step > 0);")
        return source.replace("scaling.add(", "if (step + 1 == steps) scaling.add(")

    target = {"engines": ("warpgroups",), "multiprocessors": 1}
    assert call(PLAIN, a=f"{E4M3}[8, 4096]", b=f"{E4M3}[9, 4096]", target=target).problem(planted)


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E5M2)])
def test_wgmma_and_its_twin_lose_the_same_bits(dtypes):
    if find_device("gpu").target.arch != 90:
        pytest.skip("the twins round as Hopper does")
    random, shape = np.random.default_rng(0), (64, 256)

    def draw(dtype):
        scales = 2.0 ** (random.integers(-9, 2, (64, 1)) + random.integers(-3, 3, shape))
        return eights(
            random.standard_normal(shape) * scales * (random.random(shape) < random.random((64, 1))), dtype
        )

    case = on("warpgroups", a=draw(dtypes[0]), b=draw(dtypes[1]))
    np.testing.assert_array_equal(*(find_device(name).run(PLAIN.spec, case) for name in ("gpu", "emulator")))


def block_product(device, engine, dtypes, run, tile):
    """Scales are powers of two and factors are small, so every sum is exact."""
    a, b = whole_numbers(int, 136, 3 * run), whole_numbers(int, 264, 3 * run)
    s, t = (2 ** (whole_numbers(np.float32, len(x), 3) // 2) for x in (a, b))
    factors = (convert(x, DTYPES[dtype]) for x, dtype in zip((a, b), dtypes, strict=True))
    case = on(engine, tile, **dict(zip("abst", (*factors, s, t), strict=True)))
    assert tiling_of(NESTED, case).scales
    exact = (a * s.repeat(run, 1)) @ (b * t.repeat(run, 1)).T
    np.testing.assert_array_equal(
        find_device(device).run(NESTED.spec, case)[0], convert(exact, DTYPES["bfloat16"])
    )


@pytest.mark.parametrize(
    ("engine", "dtypes", "run", "tile"),
    [("warpgroups", (E4M3, E5M2), 64, (128, 256)), ("warps", ("int8", "int8"), 32, ())],
)
def test_block_scales_give_the_exact_product(engine, dtypes, run, tile):
    block_product("emulator", engine, dtypes, run, tile)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("engine", "dtypes", "run", "tile"),
    [
        ("warpgroups", (E4M3, E4M3), 128, (128, 256)),
        ("warpgroups", (E5M2, E4M3), 32, (256, 128)),
        ("warpgroups", ("int8", "int8"), 64, (64, 64)),
        ("warpgroups", ("bfloat16", E4M3), 16, (128, 128)),
        ("warps", (E4M3, E5M2), 96, ()),
        ("warps", (E5M2, E5M2), 256, ()),
        ("warps", ("float16", "float16"), 48, ()),
    ],
)
def test_block_scales_give_the_exact_product_on_the_gpu(engine, dtypes, run, tile):
    block_product("gpu", engine, dtypes, run, tile)


def test_a_scale_that_a_mask_leaves_out_never_counts(device):
    op = scaled("sum(a * s * b * t, over=(block, k), where=block <= m % 2)", "float32[m, n]")
    s = np.where(np.arange(2) <= np.arange(16)[:, None] % 2, 2, np.nan).astype(np.float32)
    ones = eights(np.ones((16, 64)))
    case = on("warps", a=ones, b=ones, s=s, t=np.ones_like(s))
    assert tiling_of(op, case).scales
    np.testing.assert_array_equal(find_device(device).run(op.spec, case)[0][:, 0], [64, 128] * 8)


def test_scales_may_move_in_a_product_of_broadcast_batches():
    inputs = {"a": "bfloat16[..., block, k]", "b": "bfloat16[..., block, k]", "s": "float32[..., block]"}
    op = formula("sum(a * s * b, over=(block, k))", "float32[...]", **inputs)
    a, b = (convert(np.ones(shape), DTYPES["bfloat16"]) for shape in ((2, 1, 1, 16), (3, 1, 16)))
    b[..., 0] = -1
    # Term by term, the infinities cancel.
    case = Trial({"a": a, "b": b, "s": np.full((2, 1, 1), np.inf, np.float32)})
    assert Judge.of(case.call(op.spec)).fault_in([np.full((2, 3), np.inf, np.float32)]) is None


def test_the_cpu_and_the_gradient_are_right():
    arrays = {"a": f"{E4M3}[20, 64]", "b": f"{E5M2}[24, 64]", "s": "float32[20, 2]", "t": "float32[24, 2]"}
    assert call(NESTED, **arrays, cpu=True).problem() is None
    assert (
        call(
            NESTED.backward("s"), **arrays, grad_y="bfloat16[20, 24]", target={"engines": ("warps",)}
        ).problem()
        is None
    )


def test_few_queries_read_a_float8_cache_as_it_is():
    cache = array(E4M3, 256, 8192, 128)
    op = formula(
        "sum(bfloat16(softmax(sum(q * key, over=d), over=j)) * value, over=j)",
        "bfloat16[h, i, e]",
        q="bfloat16[h, i, d]",
        key=f"{E4M3}[h, j, d]",
        value=f"{E4M3}[h, j, e]",
    )
    tiling = plan(op, array("bfloat16", 256, 4, 128), cache, cache).kernels[0].tiling
    assert {own.operand.loading for own in tiling.staged} == {"async"}
