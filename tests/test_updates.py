"""`put`, outputs that update an input, and `out=x`."""

import pickle

import numpy as np
import pytest
from hypothesis import given, note, reject, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import kgen
from kgen.cli.main import app
from kgen.runtime.arrays import phantom
from kgen.runtime.libraries import load_cupy
from kgen.schedule.puts import Claim, LastWins
from kgen.target import Target
from kgen.tools.bench import Bench
from kgen.tools.export import export
from kgen.verify.check import Checker, NoValidCall, check_sequences
from kgen.verify.devices import find_device
from kgen.verify.views import View
from tests.helpers import array, formula, plan
from tests.named_calls import call as named
from tests.pages import blocks
from tests.random_specs import as_toml
from tests.replayed import replays
from tests.update_specs import update_specs


def updating(expression, x="float32[i]", **others):
    tables = {key: others.pop(key) for key in list(others) if not isinstance(others[key], str)}
    outputs = {"y": {"type": x, "updates": "x"}}
    return kgen.define("op", inputs={"x": x, **others}, outputs=outputs, compute={"y": expression}, **tables)


def recipe(words):
    (text,) = (text for _, text in blocks("toml", ["cookbook"]) if words in text)
    return kgen.loads(text)


ROWS = updating("x.put(v, i=place)", "float32[i, j]", place="int64[n]", v="float32[n, j]")
NORM = updating("(x - mean(x, over=j)) * rsqrt(var(x, over=j) + 1)", "float32[i, j]")
SWAP = kgen.define(
    "swap",
    inputs={"a": "int32[i]", "b": "int32[i]"},
    outputs={"c": {"type": "int32[i]", "updates": "a"}, "d": {"type": "int32[i]", "updates": "b"}},
    compute={"c": "b", "d": "a"},
)


@pytest.fixture(params=["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    """Where arrays go, how an op is called there, and how they come back."""
    if request.param == "gpu":
        return load_cupy().asarray, lambda op: op, lambda x: x.get()
    return np.array, lambda op: op.emulate if request.param == "emulator" else op, np.asarray


def numbers(*shape):
    return np.random.default_rng(shape).integers(-99, 99, shape).astype(np.float32)


def in_order(x, places, values):
    x = x.copy()
    for at, value in zip(places, values, strict=True):
        if 0 <= at < len(x):
            x[at] = value
    return x


@pytest.mark.parametrize(
    ("slots", "count", "width"), [(9, 40, 3), (700, 300, 8), (30_000, 8200, 1), (70_000, 8200, 1)]
)
def test_the_last_write_wins(place, slots, count, width):
    there, run, back = place
    x, v, random = numbers(slots, width), numbers(count, width), np.random.default_rng(0)
    for at in random.integers(-2, slots + 2, count), np.full(count, 5), random.zipf(1.5, count):
        own = there(x)
        assert run(ROWS)(own, there(at), there(v)) is own
        np.testing.assert_array_equal(back(own), in_order(x, at, v))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x.put(v, j=at)", [[0, 70, 80], [3, 4, 90]]),
        ("x.put(v, j=at, where=v != 70)", [[0, 60, 80], [3, 4, 90]]),
        ("x.put(10 * i + n, j=n - 1)", [[1, 2, 2], [11, 12, 5]]),
        ("x.put(9, j=i)", [[9, 1, 2], [3, 9, 5]]),
        ("x.put(v, i=1, j=0)", [[0, 1, 2], [50, 4, 5]]),
        ("x.put(v, i=n % 2, j=at)", [[0, 70, 90], [3, 4, 80]]),
        ("x.put(x, j=2 - j)", [[2, 1, 0], [5, 4, 3]]),
        ("x.put(7, j=0).put(8, i=1)", [[7, 1, 2], [8, 8, 8]]),
        ("x + sum(x.put(100, j=1), over=j)", [[102, 103, 104], [111, 112, 113]]),
        ("x.put(200 + v, j=at)", [[0, 14, 24], [3, 4, 34]]),
    ],
)
def test_what_a_put_means(place, expression, expected):
    there, run, back = place
    tables = {"x": "uint8[i, j]", "at": "int8[i, n]", "v": "int32[i, n]"}
    x = np.arange(6, dtype="u1").reshape(2, 3)
    rest = np.array([[1, 2, 1], [2, -1, 3]], "i1"), np.array([[60, 80, 70], [90, 40, 50]], "i4")
    pure, in_place = formula(expression, "uint8[i, j]", **tables), updating(expression, **tables)
    assert in_place.reference(x, *rest).tolist() == expected
    own = there(x)
    assert back(run(pure)(own, *map(there, rest))).tolist() == expected
    assert back(own).tolist() == x.tolist() == [[0, 1, 2], [3, 4, 5]]
    run(in_place)(own, *map(there, rest))
    assert back(own).tolist() == expected


def test_writes_are_in_the_order_that_the_inputs_declare_their_axes(place):
    there, run, back = place
    op = formula("x.put(v, i=0, where=m + n == 1)", "int8[i]", x="int8[i]", u="int8[n]", v="int8[m, n]")
    arrays = np.zeros(1, "i1"), np.zeros(2, "i1"), np.array([[1, 2], [3, 4]], "i1")
    assert back(run(op)(*map(there, arrays))).tolist() == op.reference(*arrays).tolist() == [2]


def test_every_read_sees_the_old_values(place):
    there, run, back = place
    a, b = there(np.array([1, 2], "i4")), there(np.array([3, 4], "i4"))
    for _ in range(3):
        result = run(SWAP)(a, b)
    assert result.c is a
    assert (back(a).tolist(), back(b).tolist()) == ([3, 4], [1, 2])
    add, x = updating("x + w", w="float32[i]"), numbers(3001)
    # These calls have one form, and differ in which memory they share.
    for start, other in (0, 1500), (4, 4), (4, 0), (0, 4), (4, 4), (0, 1500), (4, 0):
        own, expected = there(x), x.copy()
        expected[start : start + 1500] += x[other : other + 1500]
        run(add)(own[start : start + 1500], own[other : other + 1500])
        np.testing.assert_array_equal(back(own), expected)


def test_out_may_be_an_input_one_time_and_not_the_next(place):
    there, run, back = place
    shifted, x = formula("x + x.at(i=i - 1, outside=0)", "float32[i]", x="float32[i]"), numbers(900)
    for is_same in True, False, True, False:
        own = there(x)
        out = own if is_same else there(x * 0)
        assert run(shifted)(own, out=out) is out
        np.testing.assert_array_equal(back(out), x + np.r_[0, x[:-1]])


BIG, MATRIX = array("float32", 2**20, 128), "float32[i, j]"
ENTRIES = {"place": "int64[n]", "v": "float32[n, j]", "start": "int32[]"}


@pytest.mark.parametrize(
    ("expression", "launches", "searches"),
    [
        ("x * 2 + 1", 1, False),
        ("x * rsqrt(mean(square(x), over=j))", 1, False),
        ("x - mean(x, over=i)", 2, False),
        ("x / sqrt(sum(square(x), over=(i, j)))", 2, False),
        ("x.put(v, i=start + n)", 1, False),
        ("x.put(v, i=(start + n) % size(i))", 1, False),
        ("x.put(v, i=100_000 - 3 * n, where=place > 0)", 1, False),
        ("x.put(1, i=(start + n) // 128, j=(start + n) % 128)", 1, False),
        ("x.put(v, i=place)", 1, True),
        ("x.put(v, i=n // 2)", 1, True),
        ("x.put(v, i=(start + n) % 4095)", 1, True),
        ("x.put(v, i=place).put(0, i=start)", 2, True),
        ("x.put(x.at(i=place, outside=0) - v, i=place)", 2, True),
        ("x.put(v - max(v, over=j), i=place)", 2, True),
    ],
)
def test_the_array_is_not_copied(expression, launches, searches):
    arrays = BIG, array("int64", 4096), array("float32", 4096, 128), array("int32")
    found = plan(updating(expression, MATRIX, **ENTRIES), *arrays)
    assert len(found.launches) == launches
    assert sum(found.scratch.values()) <= 4096 * 128 * 4
    assert any(isinstance(kernel.tiling, LastWins | Claim) for kernel in found.kernels) == searches


def test_scratch_grows_with_the_writes_and_not_with_the_array():
    found = plan(ROWS, array("float32", 2**33, 1), array("int64", 10**6), array("float32", 10**6, 1))
    assert 0 < sum(found.scratch.values()) <= 33 * 10**6


def test_readers_of_the_old_values_run_first_and_readers_of_the_new_ones_after():
    op = kgen.define(
        "decode",
        inputs={"cache": "float32[i, j]", "length": "int32[]", "v": "float32[j]"},
        outputs={
            "longer": {"type": "int32[]", "updates": "length"},
            "written": {"type": "float32[i, j]", "updates": "cache"},
            "evicted": "float32[j]",
            "scores": "float32[i]",
        },
        compute={
            "longer": "length + 1",
            "written": "cache.put(v, i=length)",
            "evicted": "cache.at(i=length, outside=0)",
            "scores": "sum(written * v, over=j)",
        },
    )
    assert plan(op, BIG, array("int32"), array("float32", 128)).scratch == {}
    cache, length, v = numbers(5, 3), np.array(2, "i4"), numbers(3)
    old, result = cache.copy(), op(cache, length, v)
    assert (length, result.evicted.tolist(), cache[2].tolist()) == (3, old[2].tolist(), v.tolist())
    np.testing.assert_array_equal(result.scores, cache @ v)


@pytest.mark.parametrize(("name", "copies"), [("softmax", False), ("rms_norm", False), ("transpose", True)])
def test_out_copies_its_input_only_if_other_results_need_it(name, copies):
    op, x = getattr(kgen.ops, name), phantom(np.dtype("f4"), (4096, 4096), address=2**50, writable=True)
    assert bool(plan(op, x, out=x).scratch) == copies
    assert ("`x` is overwritten" in op.explain(x, out=x)) == copies


def test_a_product_is_added_in_place():
    op = updating("x + sum(a * b, over=k)", MATRIX, a="float16[i, k]", b="float16[j, k]")
    assert plan(op, array("float32", 4096, 4096), *[array("float16", 4096, 512)] * 2).scratch == {}
    for engine in "lanes", "warps", "warpgroups":
        shapes = {"x": "float32[40, 24]", "a": "float16[40, 16]", "b": "float16[24, 16]"}
        assert named(op, **shapes, target={"engines": (engine,)}).problem() is None


@pytest.mark.parametrize("op", [ROWS, NORM], ids=["put", "norm"])
def test_a_new_shape_replays_the_plan(op):
    def arrays(rows):
        others = [array("int64", rows // 8), array("float32", rows // 8, 256)] * (op is ROWS)
        return array("float32", rows, 256), *others

    assert replays(op, arrays(24_000), [arrays(24_800)]) == [True]


@pytest.mark.parametrize(
    ("outputs", "expression", "message"),
    [
        ({"y": {"type": "float32[i]", "updates": "xx"}}, "x", "no input `xx`. Did you mean `x`"),
        ({"y": {"type": "float32[i]", "updates": "o"}}, "x", "`o` is optional"),
        ({"y": {"type": "float64[i]", "updates": "x"}}, "x", "`y` is float64, so it cannot update `x`"),
        ({"y": {"type": "float32[i]", "update": "x"}}, "x", "Did you mean `updates`"),
        ({n: {"type": "float32[i]", "updates": "x"} for n in "yz"}, "x", "`y` already updates `x`"),
        ({"y": "float32[i]"}, "x.put(1, i=x)", "index for `i` is a float"),
        ({"y": "float32[i]"}, "x.put(1, j=0)", "no axis `j`"),
        ({"y": "float32[i]"}, "x.put(i=0)", "takes a value, and its indices"),
        ({"y": "float32[i]"}, "x.put(1, i=0, outside=0)", "out of range writes nothing"),
        ({"y": "float32[i]"}, "uint8(x).put(300, i=0)", "300, which uint8 cannot hold"),
    ],
)
def test_a_bad_spec_is_refused(outputs, expression, message):
    inputs = {"x": "float32[i]", "o": {"type": "float32[i]", "default": 0}}
    with pytest.raises(kgen.SpecError, match=message):
        kgen.define("bad", inputs=inputs, outputs=outputs, compute={"y": expression, "z": "x"})


def test_a_bad_call_is_refused_before_anything_is_written():
    a, frozen = np.arange(4, dtype="i4"), np.arange(4, dtype="i4")
    SWAP(a, a.copy())
    frozen.flags.writeable = False
    repeating = np.lib.stride_tricks.as_strided(a.copy(), strides=(0,))
    for b, message in (
        (frozen, "read-only"),
        (repeating, "overlaps itself"),
        ([1] * 4, "a list"),
        (a, "overlaps `a`"),
    ):
        for run in SWAP, SWAP.emulate:
            with pytest.raises(kgen.CallError, match=f"`d` is written into `b`.*{message}"):
                run(a, b)
    with pytest.raises(kgen.CallError, match="`out` for it takes None"):
        SWAP(a, a.copy(), out=(a.copy(), None))
    with pytest.raises(kgen.CallError, match=r"`y` is int32 of shape \(2, 4\), so it cannot update `x`"):
        updating("x + w", "int32[...]", w="int32[...]")(a, np.ones((2, 4), "i4"))
    assert a.tolist() == [0, 1, 2, 3]
    assert SWAP.reference(frozen, [5] * 4).c.tolist() == [5] * 4


def test_arrays_that_a_kernel_cannot_take_are_updated_too():
    records = np.zeros(3, [("flag", "u1"), ("x", "f4")])
    for x in records["x"], np.zeros(3, ">f4"):
        for count in 1, 2:
            assert updating("x + 1")(x) is x
            assert x.tolist() == [count] * 3


def test_an_array_of_another_library_is_updated(place):
    class Foreign:
        def __init__(self, own):
            self.__dlpack__, self.__dlpack_device__ = own.__dlpack__, own.__dlpack_device__

    there, _, back = place
    op, own = pickle.loads(pickle.dumps(updating("x + 1"))), there(np.zeros(3, "f4"))
    foreign = Foreign(own)
    assert op(foreign) is foreign
    assert back(own).tolist() == [1] * 3


def test_an_immutable_array_is_refused():
    x = pytest.importorskip("jax.numpy").zeros(3)
    with pytest.raises(kgen.CallError, match="read-only"):
        updating("x + 1")(x)
    assert updating("x + 1").reference(x).tolist() == [1] * 3
    assert not x.any()


def test_the_tools_leave_the_arguments_alone(tmp_path):
    op, x = updating("x + 1"), np.zeros(8, "f4")
    op.reference(x), op.explain(x), op.source(x)
    Bench(op, {"x": x}, on_gpu=False).measure()
    assert not x.any()
    (tmp_path / "op.toml").write_text(as_toml(op.spec.keys))
    np.save(given := tmp_path / "x.npy", x)
    for words in ["run", f"x={given}", "-o", tmp_path / "y.npy"], ["gen"], ["explain", "--passes"]:
        done = CliRunner().invoke(app, [*map(str, [words[0], tmp_path / "op.toml", *words[1:]])])
        assert done.exit_code == 0, done.exception
    assert (np.load(given).tolist(), np.load(tmp_path / "y.npy").tolist()) == ([0] * 8, [1] * 8)


def test_an_export_has_one_pointer_for_an_update():
    files = export(ROWS.resolve(BIG, array("int64", 64), array("float32", 64, 128)), Target())
    assert "op_launch( float* x, const int64_t* place, const float* v_, void* scratch," in " ".join(
        files["op.h"].split()
    )


@pytest.mark.gpu
@pytest.mark.alone
def test_tuning_an_update_compares_like_with_like():
    from kgen.tools.tune import tune

    x = load_cupy().asarray(numbers(512, 1024))
    found = tune(Bench(NORM, {"x": x}, on_gpu=True), seconds=2)
    assert found.tried
    assert not found.rejected
    np.testing.assert_array_equal(x.get(), numbers(512, 1024))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("slots", "count", "width"), [(3000, 4096, 256), (2**20, 2**22, 1), (2**26, 2**20, 1)]
)
def test_many_writes_give_the_same_bits_on_every_run(slots, count, width):
    cupy, random = load_cupy(), np.random.default_rng(0)
    at, v = random.integers(slots, size=count), numbers(count, width)
    at[::3] = at[0]
    written, from_end = np.unique(at[::-1], return_index=True)
    expected, at, v = cupy.zeros((slots, width), "f4"), cupy.asarray(at), cupy.asarray(v)
    expected[written] = v[count - 1 - from_end]
    for _ in range(20):
        assert (ROWS(cupy.zeros_like(expected), at, v) == expected).all()


def test_the_cookbook_writes_a_cache(place):
    there, run, back = place
    keys, values, key, value = numbers(9, 2, 4), -numbers(9, 2, 4), numbers(5, 2, 4), -numbers(5, 2, 4)
    at = np.array([7, -1, 2, 7, 0])
    result = run(recipe("KV cache"))(*map(there, (keys, values, at, key, value)))
    np.testing.assert_array_equal(back(result[0]), in_order(keys, at, key))
    np.testing.assert_array_equal(back(result[1]), in_order(values, at, value))


@pytest.mark.parametrize(
    "call",
    [
        named(NORM, x="float32[47, 133]", views={"x": View(padded=1, gap=3, offset=2)}),
        named(NORM, x="float32[47, 33]", views={"x": View(order=(1, 0))}),
        named(NORM, x="float32[2, 3000]", target={"held_threads": 32, "max_cluster": 1}),
        named(NORM, x="float32[9, 300]", cpu=True),
        named(SWAP, a="int32[300]", b="int32[300]", views={"a": View(offset=1)}),
        named(updating("x ^ w", "bool[i]", w="bool[i]"), x="bool[300]", w="bool[300]"),
    ],
    ids=lambda call: call.arguments_text(),
)
def test_kernels_that_work_in_place_are_right(call):
    assert "in place" in call.paths()
    assert call.problem() is None


@settings(max_examples=settings().max_examples // 4)
@given(update_specs(), st.integers(0, 1000))
def test_random_updates_are_right(keys, seed):
    note(keys)
    op, device = kgen.define("random", **keys), find_device(None if seed % 3 else "cpu")
    try:
        assert Checker(op.spec, device, most_undecided=1, shrinks=False).run(8, seed).examples == 8
    except NoValidCall:
        reject()


def test_calls_in_a_row_are_right():
    assert check_sequences(ROWS, find_device(None), 2, seed=0)
