"""Compound dimensions, `stack`, `concatenate`, list params along an axis, and indices that are divided."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kgen
from kgen.call import resolve
from kgen.ir.printer import show
from kgen.ir.validity import violations
from kgen.lower.nest import Read
from kgen.pipeline import compile_call
from kgen.planning import Request, plan_call
from kgen.target import Target
from kgen.verify.devices import find_device
from kgen.verify.toys import TOY
from kgen.verify.trial import Trial
from kgen.verify.views import View
from tests import named_calls
from tests.helpers import array, formula, plan, whole_numbers
from tests.pages import blocks
from tests.replayed import replays
from tests.test_mutations import Bug

SHUFFLE = formula("x", "int32[c, 1, (h, r), (w, s)]", x="int32[(c, r, s), h, w]", sizes={"r": 2, "s": 3})


def shuffled(x):
    h, w = x.shape[1:]
    return x.reshape(-1, 2, 3, h, w).transpose(0, 3, 1, 4, 2).reshape(-1, 1, 2 * h, 3 * w)


def on_both(device, op, toy=TOY, **inputs):
    """The result of the kernels that large arrays get. The CPU must agree."""
    result = find_device(device).run(op.spec, Trial(inputs, toy=toy))[0]
    np.testing.assert_array_equal(op(**inputs), result)
    return result


def planned_for(op, *arrays, **keywords):
    program = Request.of(resolve(op.spec, arrays, keywords), Target()).frame.program
    assert violations(program) == []
    return re.sub(r": \w+\[", "[", show(program)).replace("\n", "; ")


def cuda(op, *arrays):
    """Without the comments, which quote the spec."""
    return re.sub(r"//.*", "", compile_call(resolve(op.spec, arrays, {}), Target()).source).split()


@pytest.mark.parametrize("view", [View(), View(order=(2, 0, 1), reverse=(0,), padded=1, gap=3, offset=1)])
def test_compound_dimensions_of_any_view(device, view):
    x = np.arange(12 * 5 * 8, dtype="i4").reshape(12, 5, 8)
    trial = Trial({"x": x}, views={"x": view}, outs={"y": replace(view, order=(), reverse=(2,))}, toy=TOY)
    np.testing.assert_array_equal(find_device(device).run(SHUFFLE.spec, trial)[0], shuffled(x))
    for run in SHUFFLE, SHUFFLE.reference:
        np.testing.assert_array_equal(run(x[::-1, :, ::2]), shuffled(x[::-1, :, ::2]))
    assert SHUFFLE(x[:0]).shape == (0, 1, 10, 24)
    assert "x: int32[(c, r, s), h, w]" in SHUFFLE.__doc__


def test_lengths_are_solved_in_any_order():
    op = formula(
        "sum(x, over=(a, b)) + sum(z, over=(b, c))",
        "int64[d]",
        x="int64[(a, b)]",
        z="int64[(b, c, d)]",
        w="int64[(c, e)]",
        v="int64[a]",
        sizes={"c": "size(b) - 1"},
    )
    x, z = np.arange(12), np.arange(30)
    np.testing.assert_array_equal(op(x, z, np.arange(4), np.arange(4)), x.sum() + z.reshape(6, 5).sum(0))


def test_compound_dimensions_beside_batches_axis_and_optional_inputs():
    x = np.arange(24.0).reshape(2, 3, 4)
    bias = {"type": "float64[(g, c)]", "default": 0}
    op = kgen.define(
        "groups",
        inputs={"x": "float64[..., (g, c)]", "bias": bias},
        sizes={"g": 2},
        outputs={"y": "float64[(..., g), 1]"},
        compute={"y": "sum(x + bias, over=c)"},
    )
    for given in None, 1.0, np.ones(1), np.arange(4.0):
        expected = (x + (0 if given is None else given)).reshape(12, 2).sum(1, keepdims=True)
        np.testing.assert_array_equal(op(x, given), expected)
    twice = formula(
        "x * (j + 1)", "float64[..., (j, k)]", x="float64[..., k]", sizes={"j": 2}, axis={"name": "k"}
    )
    flat = x.transpose(1, 0, 2).reshape(3, 8)
    np.testing.assert_array_equal(twice(x, axis=(0, 2)), np.hstack([flat, 2 * flat]))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(7, 1), (2,)], r"`x` needs a multiple of 2 along `\(g, c\)`, since size\(g\) = 2, but got 7"),
        ([(6, 1), (0,)], r"`x` needs length 0 along `\(g, c\)`"),
        ([(0, 1), (0,)], "`c` could have any length"),
        ([(6, 2), (2,)], "its dimension 1 needs length 1, but got 2"),
        ([(2, 3, 1), (2,)], r"declared float64\[\(g, c\), 1\], so it takes 2 dimensions"),
        ([(6, 1)], "nothing gives the lengths of `g` and `c`"),
    ],
)
def test_lengths_that_do_not_fit(shapes, message):
    inputs = {"x": "float64[(g, c), 1]", "z": {"type": "float64[g]", "default": 0}}
    op = kgen.define("groups", inputs=inputs, outputs={"y": "float64[g, c]"}, compute={"y": "x + z"})
    with pytest.raises(kgen.CallError, match=message):
        op(*map(np.zeros, shapes))


@pytest.mark.parametrize(
    ("declared", "expression", "message"),
    [
        ("(i, c)", "x", "nothing gives the lengths of `i` and `c`"),
        ("(..., i)", "x", "cannot share a dimension"),
        ("(i, (a, b))", "x", "a dimension of several axes is written"),
        ("(i, 2)", "x", "`2` is a length"),
        ("(i, i)", "x", "may appear once"),
        ("i", "stack(x, x, into=i)", "a new named axis"),
        ("i", "sum(stack([x, x], into=j), over=j)", r"write it as `stack\(a, b, into=j\)`"),
        ("i", "sum(concatenate(x, x, into=j), over=j)", "write it as `concatenate"),
        ("i", "sum(concatenate(x, x, x, over=(i, i), into=j), over=j)", "each of the 3 parts"),
        ("i", "sum(concatenate(x, x, over=(i, z), into=j), over=j)", "`z` is not an axis"),
        ("i", "gain[i + 1]", "by an axis of the same length"),
    ],
)
def test_spec_errors(declared, expression, message):
    with pytest.raises(kgen.SpecError, match=message):
        formula(expression, "float32[i]", x=f"float32[{declared}]", params={"gain": [1, 2]})


def test_a_join_or_a_list_must_fit_its_axis():
    x = np.zeros(3, "f4")
    for expression, message in (
        ("x * gain[i]", r"`i = len\(gain\)`"),
        ("f(gain, i) * x", "`g` needs length 2"),
    ):
        tables = {"params": {"gain": [1, 2]}, "functions": {"f": "lambda g, n: g[n]"}}
        with pytest.raises(kgen.CallError, match=message):
            formula(expression, "float32[i]", x="float32[i]", **tables)(x)
    with pytest.raises(kgen.CallError, match="`stack` needs length 3 along `j`, but got 2"):
        formula("stack(x, x, into=j) + stack(x, x, x, into=j)", "float32[i, j]", x="float32[i]")(x)


def test_a_list_param_is_worked_out_on_the_host_and_compiles_nothing(call):
    op = formula(
        "x * (1 - gain[c])", "T[n, c]", x="T[n, c]", types={"T": "floats"}, params={"gain": [0.0, 0.0]}
    )
    x, gain = np.ones((3, 2), "f4"), [1 - 2**-40, 0.5]
    np.testing.assert_array_equal(call(op, x, gain=gain), [[2**-40, 0.5]] * 3)
    assert op.source(x, gain=gain) == op.source(x)
    assert "double" not in op.source(x).partition("__global__")[2]


def test_a_power_of_a_lists_integers_is_a_fraction_where_it_reaches_a_float(call):
    op = formula("x * 2 ** -bits[c] + 1", "float32[c]", x="uint8[c]", params={"bits": [1, 3]})
    np.testing.assert_array_equal(call(op, np.array([3, 4], "u1")), [2.5, 1.5])


PIECES_ARE_FREE = TOY | {"launch_cycles": 0}


@pytest.mark.parametrize("toy", [TOY, PIECES_ARE_FREE], ids=["whole", "pieces"])
@pytest.mark.parametrize("lengths", [(3, 1), (16, 40), (37, 18), (0, 5), (5, 7), (1, 3)])
def test_concatenate(device, toy, lengths):
    inputs = {"a": "int16[m, i]", "b": "int16[m, j]"}
    op = formula("concatenate(a, -b, 7, a * m, over=(i, j, j, i), into=k) + k", "int32[m, k]", **inputs)
    a, b = (whole_numbers("int16", 9, length) for length in lengths)
    whole = np.hstack([a, -b, np.full_like(b, 7), a * np.arange(9)[:, None]])
    np.testing.assert_array_equal(on_both(device, op, toy, a=a, b=b), whole + np.arange(whole.shape[1]))


@pytest.mark.parametrize(("declared", "place"), [("j, m, n", 0), ("m, j, n", 1), ("m, n, j", 2)])
@pytest.mark.parametrize("count", [3, 11, 16])
def test_stack(device, declared, place, count):
    op = formula(
        f"stack({''.join(f'x + {i}, ' for i in range(count))}into=j)", f"int16[{declared}]", x="int8[m, n]"
    )
    x = whole_numbers("int8", 5, 40)
    np.testing.assert_array_equal(on_both(device, op, x=x), np.stack([x + i for i in range(count)], place))


def test_a_join_that_is_reduced_or_shifted_stays_whole(device):
    joined = "concatenate(a, b, over=(i, j), into=k)"
    text = f"{joined}.at(k=k - 1, outside=0) - max({joined}, over=k)"
    op = formula(text, "int32[m, k]", a="int32[m, i]", b="int32[m, j]")
    a, b = whole_numbers("int32", 6, 24), whole_numbers("int32", 6, 17)
    whole = np.hstack([a, b])
    expected = np.pad(whole, [(0, 0), (1, 0)])[:, :-1] - whole.max(1, keepdims=True)
    np.testing.assert_array_equal(on_both(device, op, PIECES_ARE_FREE, a=a, b=b), expected)


def test_each_part_is_worked_out_only_where_it_is_used():
    op = formula(
        "concatenate(gelu(a), b, over=(i, j), into=k) * 2",
        "float16[m, k]",
        a="float16[m, i]",
        b="float16[m, j]",
    )
    arrays = array("float16", 8192, 1000), array("float16", 8192, 3000)
    assert planned_for(op, *arrays) == "y#piece#0[m, i] = gelu(a) * 2.0; y#piece#1[m, j] = b * 2.0"
    assert [launch.kernel.tiling.packs.vector for launch in plan(op, *arrays).launches] == [8, 8]
    assert len(plan(op, array("float16", 8, 1000), array("float16", 8, 3000)).launches) == 1


def test_light_parts_share_a_launch(device):
    inputs = {f"x{n}": f"float16[m, i{n}]" for n in range(9)}
    over = ", ".join(f"i{n}" for n in range(9))
    op = formula(f"concatenate({', '.join(inputs)}, over=({over}), into=k)", "float16[m, k]", **inputs)
    assert 1 < len(plan(op, *(array("float16", 16384, 128 + 16 * n) for n in range(9))).launches) < 9
    parts = {name: whole_numbers("float16", 3, 128 + 16 * n) for n, name in enumerate(inputs)}
    toy = TOY | {"launch_cycles": 50}
    assert 1 < len(plan_call(Trial(parts).call(op.spec), replace(Target(), **toy)).launches) < 9
    np.testing.assert_array_equal(on_both(device, op, toy, **parts), np.hstack([*parts.values()]))


def test_the_fields_of_a_record_share_their_loads(device):
    op = formula("stack(x.at(c=2), x.at(c=0) - x.at(c=1), into=j)", "int16[n, j]", x="int16[n, c]")
    x = whole_numbers("int16", 203, 3)
    np.testing.assert_array_equal(on_both(device, op, x=x), np.stack([x[:, 2], x[:, 0] - x[:, 1]], 1))
    patches = plan(op, array("int16", 2**20, 3)).kernels[0].tiling.packs.patches
    (loaded,) = (patch for patch in patches if isinstance(patch.access, Read) and not patch.is_shared)
    assert loaded.length >= 12


@pytest.mark.parametrize(
    ("expression", "shape", "pattern", "replacement"),
    [
        ("stack(x.at(c=1), x.at(c=0), into=j)", (200, 2), r"(x_pack\[v \* 2) \+ 1\]", r"\1]"),
        ("concatenate(x, -x, over=c, into=j)", (9, 32), r" \+ y_offset", ""),
    ],
    ids=["the wrong field of a record", "a piece at the wrong place"],
)
def test_the_checker_catches(expression, shape, pattern, replacement):
    op = formula(expression, "float32[n, j]", x="float32[n, c]")
    named = named_calls.call(op, x=f"float32{list(shape)}")
    assert not named.problem(lambda source: source, range(1))
    assert Bug(pattern, replacement, named).is_caught()


INT4 = "sum(x * float16((((packed{} >> {} * 4) & 15) - 8) * scale{}), over={})"


@pytest.mark.parametrize("rows", [1, 2048])
@pytest.mark.parametrize(("byte", "half"), [("k // 2", "k % 2"), ("k >> 1", "(k & 1)")])
def test_four_bit_weights_by_index_are_the_compound_kernel(rows, byte, half):
    by_index = formula(
        INT4.format(f".at(byte={byte})", half, ".at(group=k // 128)", "k"),
        "float16[m, n]",
        x="float16[m, k]",
        packed="uint8[n, byte]",
        scale="float16[n, group]",
    )
    compound = formula(
        INT4.format("", "k_inner", "", "(group, k_middle, k_inner)"),
        "float16[m, n]",
        x="float16[m, (group, k_middle, k_inner)]",
        packed="uint8[n, (group, k_middle)]",
        scale="float16[n, group]",
        sizes={"k_inner": 2},
    )
    arrays = array("float16", rows, 4096), array("uint8", 14336, 2048), array("float16", 14336, 32)
    assert cuda(by_index, *arrays) == cuda(compound, *arrays)
    assert len(plan(by_index, *arrays).launches) == 1


HEADS = formula(
    "sum(query * key.at(kv=qh // (size(qh) // size(kv))), over=d)",
    "float16[qh, i, j]",
    query="float16[qh, i, d]",
    key="float16[kv, j, d]",
)


@pytest.mark.parametrize("shared", [8, 32])
def test_grouped_heads_by_index_are_the_compound_kernel(shared):
    compound = formula(
        "sum(query * key, over=d)",
        "float16[(kv, qh_inner), i, j]",
        query="float16[(kv, qh_inner), i, d]",
        key="float16[kv, j, d]",
    )
    arrays = array("float16", 32, 512, 128), array("float16", shared, 512, 128)
    mine, theirs = ([word.replace("kv", "qh") for word in cuda(op, *arrays)] for op in (HEADS, compound))
    assert mine == theirs


def test_splitting_holds_no_length_and_is_replayed():
    op = formula(
        "x * z.at(b=k // (size(k) // size(b)))", "float32[m, k]", x="float32[m, k]", z="float32[m, b]"
    )

    first, other = (
        (array("float32", 4096, g * n), array("float32", 4096, g)) for g, n in ((36, 80), (44, 112))
    )
    assert replays(op, first, [other]) == [True]


@pytest.mark.parametrize(
    ("expression", "length", "expected"),
    [
        ("x * z.at(b=k // 8)", 64, "y[b, k.inner] = x * z"),
        ("x / max(x.at(k=b * 8 + j), over=j).at(b=k // 8)", 64, "y[b, j] = x / max(x, over=j)"),
        (
            "z.at(b=(k + 1) // 2, outside=0)",
            16,
            "y[k.outer, k.inner] = z.at(b=k.outer + k.inner, outside=0.0)",
        ),
        ("x.at(k=k // 2 * 2 + 1 - k % 2)", 64, "y[k.outer, k.inner] = x.at(k.inner=1 - k.inner)"),
        ("x * z.at(b=k // 3)", 24, "y[k] = x * z.at(b=k // 3)"),
        ("z.at(b=k // 4) + k % 4", 32, "y[b, k.inner] = z + float32(k.inner)"),
        ("x * z.at(b=k // 8)", 61, "y[k] = x * z.at(b=k // 8)"),
        ("x.at(k=k + 1, outside=0) * (k // 8)", 64, "y[k] = x.at(k=k + 1, outside=0.0) * float32(k // 8)"),
        ("cumsum(z.at(b=k // 8), over=k)", 64, "y[k] = scan_sum(z.at(b=k // 8), over=k)"),
        ("where(k < 9, z.at(b=k // 8), x)", 64, "y[k] = where(k < 9, z.at(b=k // 8), x)"),
    ],
)
def test_which_axes_are_split(device, expression, length, expected):
    op = formula(expression, "float32[k]", x="float32[k]", z="float32[b]", sizes={"j": 8})
    x, z = 2 ** whole_numbers("float32", length), whole_numbers("float32", 8)
    assert planned_for(op, x, z) == expected
    np.testing.assert_array_equal(on_both(device, op, x=x, z=z), op.reference(x, z))


def test_an_axis_stays_whole_where_its_parts_would_move_badly():
    x, z, inputs = array("float16", 4096, 68), array("float16", 17), {"x": "float16[m, k]", "z": "float16[b]"}
    assert "k // 4" in planned_for(formula("x * z.at(b=k // 4)", "float16[k, m]", **inputs), x, z)
    assert "k // 4" not in planned_for(formula("x * z.at(b=k // 4)", "float16[m, k]", **inputs), x, z)
    assert "k // 17" in planned_for(formula("sum(x * z.at(b=k // 17), over=k)", "float16[m]", **inputs), x, z)


def test_a_plan_never_comes_to_rest_on_a_float_param(call):
    op = formula(
        "x.at(k=int64(gain * (k // size(k) + 1)), outside=0)",
        "float32[k]",
        x="float32[k]",
        params={"gain": 1.0},
    )
    x = np.arange(1, 5, dtype="f4")
    assert [call(op, x, gain=gain)[0] for gain in (1.0, 3.0, 9.0)] == [2, 4, 0]


@pytest.mark.parametrize(("stride", "taps", "short"), [(2, 4, 0), (2, 3, 1), (2, 2, 0), (3, 7, 0), (3, 4, 1)])
def test_a_transposed_convolution_runs_over_its_residues(device, stride, taps, short):
    window = f"where((p + 1 - r) % {stride} == 0, x.at(h=(p + 1 - r) // {stride}, outside=0), 0)"
    op = formula(
        f"sum({window} * w, over=(c, r))",
        "float32[o, p]",
        x="float32[c, h]",
        w="float32[c, o, r]",
        sizes={"p": f"size(h) * {stride} - {short}"},
    )
    x, w = whole_numbers("float32", 16, 24), whole_numbers("float32", 16, 8, taps)
    expected = np.zeros((8, 24 * stride + taps))
    for r in range(taps):
        expected[:, r : r + 24 * stride : stride] += w[:, :, r].T @ x
    np.testing.assert_array_equal(
        on_both(device, op, PIECES_ARE_FREE, x=x, w=w), expected[:, 1 : 1 + 24 * stride - short]
    )
    assert "==" not in planned_for(op, array("float32", 256, 4096), array("float32", 256, 256, taps))


def test_torch_traces_compound_dimensions_with_dynamic_shapes():
    torch = pytest.importorskip("torch")
    from torch._dynamo.testing import CompileCounterWithBackend

    shuffle, counter = SHUFFLE.as_torch(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x: shuffle(x).flatten() + 1, backend=counter, dynamic=True, fullgraph=True
    )
    for shape in (12, 5, 8), (24, 7, 9), (18, 4, 3):
        x = whole_numbers("int32", *shape)
        np.testing.assert_array_equal(compiled(torch.from_numpy(x)), shuffled(x).ravel() + 1)
    assert counter.frame_count == 1
    assert shuffle(torch.empty(12, 5, 8, dtype=torch.int32, device="meta")).shape == (2, 1, 10, 24)


def recipe(doc):
    (text,) = (text for _, text in blocks("toml", ["cookbook"]) if f'doc = "{doc}' in text)
    return kgen.loads(text)


def test_the_cookbook_agrees_with_torch(call):
    torch = pytest.importorskip("torch")
    functional, random = torch.nn.functional, np.random.default_rng(0)
    x, weight, bias, angle = (random.normal(size=s).astype("f4") for s in [(2, 18, 5, 8), 18, 18, (18, 4)])
    tensor = torch.from_numpy(x)
    np.testing.assert_array_equal(
        call(recipe("Pixel shuffle"), x, factor=3), functional.pixel_shuffle(tensor, 3)
    )
    normed = functional.group_norm(tensor, 6, torch.from_numpy(weight), torch.from_numpy(bias))
    result = call(recipe("Group norm"), x, weight, bias, groups=6)
    np.testing.assert_allclose(result, functional.silu(normed), atol=1e-5)
    turned = (x.view("c8") * np.exp(1j * angle[:, None])).view("f4")
    np.testing.assert_allclose(call(recipe("Rotary"), x, np.cos(angle), np.sin(angle)), turned, atol=1e-5)
