"""Functions that name axes, softmax, and the scalars that work on bits."""

import numpy as np
import pytest
import scipy.special
from numpy import inf, nan

import kgen
from kgen.call import resolve
from kgen.dtypes import DTYPES, unsigned_like
from kgen.ir.printer import show
from kgen.lang.arrays import ArrayReader
from kgen.lang.expressions import Context
from kgen.lang.program import bind_with_stops, typical_program
from kgen.pipeline import compile_call
from kgen.target import Target
from kgen.verify.check import judge_of
from tests.helpers import SPAN, array, assert_equal, formula, plan

F = np.float32


def program_of(op):
    return show(typical_program(op.spec))


def test_functions_that_name_axes(run):
    functions = {
        "step": "lambda v: v - v.at(k=k - 1, outside=0)",
        "centred": "lambda v: v - mean(v, over=k)",
        "ramp": "lambda v, slope=k: cumsum(centred(v), over=k) + slope * span(v, over=n)",
    }
    op = formula(
        "ramp(step(x))", "float32[n, k]", x="float32[n, k]", functions=functions, reducers={"span": SPAN}
    )
    x = F([[1, 4, 9, 16], [2, 2, 8, 0]])
    step = np.diff(x, prepend=0)
    assert_equal(run(op, x), (step - step.mean(1, keepdims=True)).cumsum(1) + np.arange(4) * np.ptp(step, 0))


def test_a_top_in_a_function_stands_where_its_axis_was():
    op = formula(
        "best(x)", "float32[..., j]", x="float32[..., k]", axis={"name": "k"}, sizes={"j": 1},
        functions={"best": "lambda v: top(v, over=k, into=j)"},
    )  # fmt: skip
    assert_equal(op.reference(F([[1, 5], [3, 2]]), axis=0), [[3, 5]])


SPEC = """[inputs]
x = "float32[n, k]"
w = "float32[n]"
[functions]
f = "lambda v: %s"
[outputs]
y = "float32[n, k]"
[compute]
y = "x + %s"
"""


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ("v - sum(v, over=k)", "f(x) + f(w)", r"(?s):5: .*no axis `k`.*:9: .*called here.*\n +\| {17}\^{4}$"),
        ("v * w", "f(x)", r"(?s):5: .*`w` is not defined here. A function sees only"),
        ("v.at(k=k / 2)", "f(x)", r":5: .*is a float"),
        ("v", "clip(uint64(w), -1, 3)", r":9: .*uint64 cannot hold -1"),
        ("v", "clip(None, 0, 1)", r":9: .*`None` can only be a bound"),
        ("v", "maximum(x, None)", r":9: .*`None` can only be a bound"),
        ("v", "softmax(x)", r"write it as `softmax\(x, over=k\)`"),
        ("v", "softmax(w, over=k)", "no axis `k`"),
        ("v", "log_softmax(x, over=k, empty=0)", "and no `empty`"),
        ("v", "bitwise_count(x)", "takes integers or bools"),
        ("v", "bitcast(x, uint16)", "float32, with 32 bits to uint16's 16"),
        ("v", "bitcast(int32(x) + 1, float32)", "cast its result first"),
        ("v", "bitcast(2 ** 32, float32)", "does not fit"),
        ("v", "bitcast(x, u32)", "Did you mean `uint32`"),
    ],
)
def test_mistakes_are_pointed_at(body, line, message):
    with pytest.raises(kgen.SpecError, match=message):
        kgen.loads(SPEC % (body, line))


@pytest.mark.parametrize("body", ["v + k", "sum(v, over=k)", "v.at(k=0)"])
def test_a_reducers_rules_stay_scalar_through_a_function(body):
    reducers, functions = {"span": SPAN | {"finish": "f(high)"}}, {"f": f"lambda v: {body}"}
    with pytest.raises(kgen.SpecError, match=r"cannot be used here|can only stand in \[compute\]"):
        formula("span(x, over=k)", "float32[]", x="float32[k]", reducers=reducers, functions=functions)


BUILT_IN = sorted(set(ArrayReader(Context(), None, {}).callables()) - set(DTYPES))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_specs_own_names_win_over_any_built_in(name):
    x = F([1, 2, 4])

    def gives(expected, line, **tables):
        compute = {**tables.pop("compute", {}), "y": line}
        tables = {"inputs": {"x": "float32[k]"}, "outputs": {"y": "float32[k]"}} | tables
        assert_equal(kgen.define("own", compute=compute, **tables).reference(x), expected)

    own = {name: "lambda v: v + 10", "outer": f"lambda v: {name}(v)"}
    gives(2 * x + 20, f"{name}(x) + outer(x)", functions=own)
    outer = {"outer": f"lambda v: {name}(v, over=k)"}
    gives(x + 6, f"x + {name}(x, over=k) + outer(x)", reducers={name: SPAN}, functions=outer)
    gives(x // 2, f"{name}(x / 2)", types={name: "int32"})
    gives(x + 1, f"{name} + 1", inputs={name: "float32[k]"})
    gives(x + 3, f"x + {name}", params={name: 3})
    gives(x + 1, name, compute={name: "x + 1"})
    gives(
        x + np.arange(3), f"x + {name}", inputs={"x": f"float32[{name}]"}, outputs={"y": f"float32[{name}]"}
    )


def test_a_function_keeps_constants_and_scalars_beside_names_like_them():
    functions = {"f": "lambda v: abs(v) * pi"}
    op = formula("f(x)", "float32[pi]", x="float32[pi]", functions=functions, reducers={"abs": SPAN})
    assert_equal(op.reference(F([-1, 1])), F([np.pi, np.pi]))


def test_c_names_of_functions_are_ordinary_names(run):
    inputs = dict.fromkeys(["bitwise_count", "truncf"], "int32[k]")
    op = formula("bitwise_count(bitwise_count) + trunc(float32(truncf) / 2)", "float32[k]", **inputs)
    assert_equal(run(op, np.int32([7]), np.int32([-3])), [2])


@pytest.mark.parametrize(("name", "left_out"), [("softmax", 0), ("log_softmax", -inf)])
def test_softmax_with_a_mask(run, name, left_out):
    op = formula(f"{name}(x, over=k, where=keep)", "float32[n, k]", x="float32[n, k]", keep="bool[n, k]")
    x = F([[1, nan, 1], [nan, inf, 3], [-inf, 0, 5], [-inf, -inf, 0], [nan, 0, 0], [1e30, 3e38, 1e30]])
    keep = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 1], [1, 1, 0], [1, 1, 0], [1, 0, 1]], bool)
    half, whole, out = (0.5, 1, left_out) if name == "softmax" else (np.log(0.5), 0, left_out)
    expected = [[half, out, half], [out] * 3, [out, out, whole], *[[nan, nan, out]] * 2, [half, out, half]]
    np.testing.assert_allclose(run(op, x, keep), expected, rtol=1e-6)
    np.testing.assert_allclose(op.reference(x, keep), expected, rtol=1e-6)


@pytest.mark.parametrize(("name", "dtype"), [("softmax", "uint64"), ("log_softmax", "float16")])
def test_softmax_over_several_axes(run, name, dtype):
    op = formula(f"{name}(x, over=(h, w))", "float32[h, c, w]", x=f"{dtype}[h, c, w]")
    x = np.random.default_rng(0).integers(0, 9, (5, 3, 70)).astype(dtype)
    np.testing.assert_allclose(run(op, x), getattr(scipy.special, name)(x.astype(float), (0, 2)), rtol=1e-5)
    assert op.reference(x[:0]).shape == (0, 3, 70)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("shape", [(8192, 4096), (4, 2**22)])
def test_softmax_has_the_kernels_of_its_formula(name, shape):
    op = formula(f"{name}(x, over=k)", "T[..., k]", x="T[..., k]", types={"T": "floats"})
    ours, stock = (plan(each, array("bfloat16", *shape)).launches for each in (op, getattr(kgen.ops, name)))
    assert [(each.kernel.nest.stores, each.blocks) for each in ours] == [
        (each.kernel.nest.stores, each.blocks) for each in stock
    ]


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "uint32", "int64", "uint64"])
def test_bitwise_count(run, dtype):
    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 800, np.uint8).view(dtype)
    x[:2] = DTYPES[dtype].limits
    op = formula("bitwise_count(x) - 9", "int8[k]", x=f"{dtype}[k]")
    assert_equal(run(op, x), np.bitwise_count(x).astype(int) - 9)


@pytest.mark.parametrize(
    ("source", "to"),
    [
        *(("float16", to) for to in ("int16", "bfloat16")),
        *(("bfloat16", "uint16"), ("int16", "float16"), ("uint16", "bfloat16"), ("int8", "uint8")),
        *(("float32", "int32"), ("int32", "float32"), ("float64", "uint64"), ("int64", "float64")),
    ],
)
def test_bitcast_keeps_every_bit(run, source, to):
    bits = unsigned_like(DTYPES[source]).numpy
    words = np.arange(2**16, dtype=np.uint16)
    x = np.repeat(words, max(bits.itemsize // 2, 1)).view(DTYPES[source].numpy).reshape(256, -1)
    op = formula(f"bitcast(x.at(n=n + 1, outside=0), {to})", f"{to}[k, n]", x=f"{source}[n, k]")
    expected = np.pad(x.view(bits)[1:], [(0, 1), (0, 0)]).T
    for y in (run(op, x), op.reference(x)):
        assert y.dtype == DTYPES[to].numpy
        np.testing.assert_array_equal(y.view(bits), expected)


@pytest.mark.parametrize(
    ("expression", "dtype", "x", "expected"),
    [
        ("x + (bitcast(x, uint32) >> 23)", "float32", [1, -2], [128, 382]),
        ("bitcast(x * 2, int32)", "float32", [0.5, -0.0], [0x3F800000, -(2**31)]),
        ("bitcast(bfloat16(x), uint16) + bitcast(float16(x), int16)", "float32", [1], [0x3F80 + 0x3C00]),
        ("2 * bitcast(x, float16) + bitcast(x, bfloat16)", "uint16", [0x4000], [6]),
        ("bitcast(bitcast(x, uint32) & 0x7fffffff, float32) + 1", "float32", [-3], [4]),
        ("x * bitcast(0xbf800000, float32) + bitcast(1.0, uint32) % 3", "float32", [3], [-1]),
        ("clip(x, None, 1) + clip(x, 0, None) + clip(x, max=0)", "float32", [-2, 3, nan], [-4, 4, nan]),
        ("trunc(x)", "float32", [-1.7, 2.9, inf], [-1, 2, inf]),
        ("1 / copysign(0, x)", "float32", [-0.0, 0.0, -3], [-inf, inf, -inf]),
    ],
)
def test_exact_scalars(run, expression, dtype, x, expected):
    op, x = formula(expression, "float32[k]", x=f"{dtype}[k]"), np.array(x, dtype)
    assert_equal(run(op, x), expected)
    assert judge_of(op, x).fault_in([F(expected)]) is None


def test_the_checker_pins_the_bits_of_an_inexact_value():
    op, x = formula("bitcast(exp(x), int32)", "int32[k]", x="float32[k]"), F([1, 2])
    judge, bits = judge_of(op, x), op.reference(x)
    assert judge.fault_in([bits + 1]) is None
    assert judge.fault_in([bits + 4]) is not None


def test_stop_gradient_is_kept_for_differentiation_and_changes_no_kernel():
    def op(stop):
        reducers = {"span": SPAN | {"lift": {"low": f"{stop}(x)", "high": "x"}}}
        line = f"span(sum({stop}(bfloat16({stop}(a)) * b), over=k), over=n) + {stop}(c * c)"
        return formula(
            line, "float32[m]", a="bfloat16[m, k]", b="bfloat16[k, n]", c="float32[m]", reducers=reducers
        )

    stopped, plain = op("stop_gradient"), op("")
    assert (
        show(bind_with_stops(stopped.spec, typical_program(stopped.spec).variant)).count("stop_gradient") == 3
    )
    assert program_of(stopped) == program_of(plain)
    args = array("bfloat16", 512, 512), array("bfloat16", 512, 512), array("float32", 512)
    sources = [compile_call(resolve(each.spec, args, {}), Target()).source for each in (stopped, plain)]
    assert len({source.partition("__global__")[2] for source in sources}) == 1
