"""The float8 types: every value, every rounding, and each library's arrays."""

import numpy as np
import pytest

import kgen
from kgen.dtypes import DTYPES, GROUPS, convert
from kgen.errors import Error
from kgen.verify.devices import find_device
from kgen.verify.judge import Judge
from tests.helpers import assert_equal, formula, python

E4M3, E5M2 = FLOAT8S = GROUPS["float8s"]
each_type = pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
NARROWED = kgen.define(
    "narrowed",
    types={"T": "any"},
    inputs={"x": "T[i]"},
    outputs={f"as_{dtype}": f"{dtype}[i]" for dtype in FLOAT8S},
    compute={f"as_{dtype}": "x" for dtype in FLOAT8S},
)


def decoded(dtype):
    """The value of each of the 256 codes, from the format's definition."""
    fraction_bits, bias = {E4M3: (3, 7), E5M2: (2, 15)}[dtype]
    exponent, fraction = np.divmod(np.arange(128), 2**fraction_bits)
    sizes = (fraction / 2**fraction_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype is E4M3:
        sizes[0x7F] = np.nan
    else:
        sizes[0x7C:] = np.inf, np.nan, np.nan, np.nan
    return np.concatenate([sizes, -sizes])


def nearest_codes(values, dtype):
    """By searching the finite values, with a tie going to the even code."""
    table = decoded(dtype)[:128]
    table, sizes = table[np.isfinite(table)], np.abs(values)
    middles = (table[:-1] + table[1:]) / 2
    below, above = (np.searchsorted(middles, sizes, side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above) + (np.isinf(sizes) & (dtype is E5M2))
    return codes + 128 * np.signbit(values)


def assert_nearest(results, x):
    with np.errstate(invalid="ignore"):
        exact = x.astype(np.float64)
    for dtype, result in zip(FLOAT8S, results, strict=True):
        assert result.dtype == dtype.numpy
        codes = result.view(np.uint8)
        assert_equal(codes[exact == exact], nearest_codes(exact[exact == exact], dtype))
        assert np.isnan(decoded(dtype)[codes[exact != exact]]).all()


def every_value(dtype):
    return np.arange(256**dtype.size).astype(f"u{dtype.size}").view(dtype.numpy)


@each_type
def test_every_value_widens_exactly(run, dtype):
    names = ("float16", "bfloat16", "float32")
    op = kgen.define(
        "widened",
        inputs={"x": f"{dtype}[i]"},
        outputs={f"as_{name}": f"{name}[i]" for name in names},
        compute={f"as_{name}": "x" for name in names},
    )
    expected = decoded(dtype)
    for result in (*run(op, every_value(dtype)), *op.reference(every_value(dtype))):
        assert_equal(result, expected)
        assert_equal(np.signbit(result[expected == 0].astype("f4")), [False, True])


@pytest.mark.parametrize("source", ["float16", "bfloat16", *map(str, FLOAT8S)])
def test_every_narrow_value_rounds_to_the_nearest(run, source):
    x = every_value(DTYPES[source])
    assert_nearest(run(NARROWED, x), x)
    assert_nearest(NARROWED.reference(x), x)


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_wide_value_beside_a_tie_rounds_once(run, source):
    tables = [np.unique(table[np.isfinite(table)]) for table in map(decoded, FLOAT8S)]
    ties = np.concatenate([*((table[:-1] + table[1:]) / 2 for table in tables), [464, 61440]]).astype(source)
    far = [np.finfo(source).max, -np.finfo(source).max, np.finfo(source).smallest_subnormal, np.inf, -np.inf]
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.array(far, source)])
    assert_nearest(run(NARROWED, x), x)
    assert_nearest(NARROWED.reference(x), x)


@pytest.mark.gpu
def test_the_gpus_instruction_gives_the_cpus_bits():
    x = np.random.default_rng(0).integers(0, 2**32, 2**22, np.uint32).view(np.float32)
    for on_gpu, on_cpu in zip(find_device("gpu").call(NARROWED, {"x": x}), NARROWED(x), strict=True):
        np.testing.assert_array_equal(on_gpu.view(np.uint8), on_cpu.view(np.uint8))


@each_type
def test_a_quotient_is_rounded_as_its_float32_is(run, dtype):
    """Quotients of 16-bit floats are often ties, which an approximate reciprocal would miss."""
    x = convert(np.random.default_rng(0).standard_normal((64, 128)), DTYPES["bfloat16"])
    y = run(formula("x / (max(abs(x), over=k) / 448)", f"{dtype}[m, k]", x="bfloat16[m, k]"), x)
    wide = x.astype("f4")
    quotients = wide / (np.abs(wide).max(1, keepdims=True) / np.float32(448))
    assert_equal(y.view(np.uint8), nearest_codes(quotients.astype("f8"), dtype))


@each_type
def test_they_sort_with_nan_last(run, dtype):
    x = np.random.default_rng(0).permutation(every_value(dtype))
    assert_equal(run(kgen.ops.sort, x), np.sort(decoded(dtype)))


def test_a_stock_sum_does_not_saturate():
    assert kgen.ops.sum(np.full(100, 448, E4M3.numpy)) == 44800


@pytest.mark.parametrize("fill", ["-inf", "500"])
def test_a_fill_that_would_saturate_is_refused(fill):
    with pytest.raises(Error, match="which float8_e4m3fn cannot hold"):
        formula(f"x.at(i=i + 1, outside={fill})", "float32[i]", x="float8_e4m3fn[i]")(np.zeros(3, E4M3.numpy))


def test_an_infinity_chosen_beside_float8_stays_one(run):
    op = formula("sort(where(x > 0, x, -inf), over=i)", "float32[i]", x="float8_e4m3fn[i]")
    assert_equal(run(op, np.array([2, -1, 448], E4M3.numpy)), [-np.inf, 2, 448])


def test_groups_other_than_their_own_leave_them_out():
    assert [name for name, group in GROUPS.items() if E4M3 in group] == ["float8s", "any"]
    with pytest.raises(kgen.CallError, match="float8_e5m2"):
        kgen.ops.softmax(np.zeros(3, E5M2.numpy))


@each_type
def test_tensors_go_in_and_come_out(normal, dtype):
    torch = pytest.importorskip("torch")
    x, kind = normal(5, 33), getattr(torch, dtype.name)
    op = formula("x * 2", "T[k, m]", x="T[m, k]", types={"T": "float8s"})
    expected = (x.to(kind).float() * 2).T
    for function in (op, torch.compile(op.as_torch(), backend="aot_eager", fullgraph=True)):
        y = function(x.to(kind))
        assert y.dtype == kind
        assert torch.equal(y.float(), expected)


def test_a_cast_passes_the_gradient(normal):
    torch = pytest.importorskip("torch")
    x = normal(40, requires_grad=True)
    formula("square(float8_e4m3fn(x))", "float32[i]", x="float32[i]")(x).sum().backward()
    assert torch.equal(x.grad, 2 * x.detach().to(torch.float8_e4m3fn).float())


@pytest.mark.gpu
@each_type
def test_cupy_arrays_go_in_and_come_out_beside_tensors_too(dtype):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    op = formula("a + b", "T[i]", a="T[i]", b="T[i]", types={"T": "float8s"})
    array = cupy.asarray(np.array([1, 2, -3], dtype.numpy).view("u1")).view(dtype.numpy)
    tensor = torch.tensor([1, 2, -3]).cuda().to(getattr(torch, dtype.name))
    assert_equal(op(array, array).get(), [2, 4, -6])
    assert op(array[:0], array[:0]).dtype == dtype.numpy
    assert_equal(op(array, tensor).get(), [2, 4, -6])
    assert_equal(op(tensor, array).float(), [2, 4, -6])
    assert_equal(op(array[::-1], [1, 1, 1]).get(), [-2, 3, 2])
    backwards, out = array[::-1], cupy.empty(3, "u1").view(dtype.numpy)
    assert_equal(op(array, backwards, out=array).get(), [-2, 4, -2])
    assert_equal(op.reference(backwards, backwards), [-4, 8, -4])
    assert_equal(op(tensor, backwards, out=out).get(), [-1, 6, -5])


@pytest.mark.gpu
def test_jax_arrays_go_in_and_come_out():
    numpy = pytest.importorskip("jax.numpy")
    y = kgen.ops.transpose(numpy.asarray([[1, 2, 448]], numpy.float8_e4m3fn))
    assert (y.dtype, y.tolist()) == (E4M3.numpy, [[1], [2], [448]])


@pytest.mark.gpu
def test_the_commands_take_them():
    def output(command):
        words = [*command.split(), "transpose", "x=float8_e5m2[300,200]"]
        return python(
            f"import sys, kgen.cli.main as cli; sys.argv[1:] = {words}; sys.stderr = sys.stdout; cli.main()"
        )

    assert "GB/s" in output("bench")
    assert "Tried" in output("tune --seconds 1")


WINDOW = "x.at(i=i + r - 2, k=k + s - 2, outside='edge')"


@each_type
@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("sum({0}(x) * float32(w), over=k)", "float32[i, j]"),
        ("sum({0}(x) * {0}(w), over=k)", "float32[i, j]"),
        (f"{{0}}(max({WINDOW}, over=(r, s)))", "uint8[i, k]"),
        (f"max(uint8({{0}}({WINDOW})), over=(r, s))", "uint8[i, k]"),
    ],
)
def test_a_cast_rounds_bytes(run, dtype, expression, result):
    random = np.random.default_rng(0)
    x, w = random.integers(0, 200, (600, 600), np.uint8), random.integers(-128, 128, (8, 600), np.int8)
    op = formula(expression.format(dtype), result, x="uint8[i, k]", w="int8[j, k]", sizes={"r": 5, "s": 5})
    assert Judge.of(op.resolve(x, w)).fault_in([run(op, x, w)]) is None
