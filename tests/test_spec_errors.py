"""A wrong spec gets an error that says where and why."""

import cProfile
import pstats

import numpy as np
import pytest

import kgen
from kgen.errors import did_you_mean
from tests.helpers import array, formula

EXPRESSIONS = {
    "xx + 1": "`xx` is not defined here. Did you mean `x`?",
    "sqr(x)": "Did you mean `square`?",
    "sqtr(x)": "Did you mean `sqrt`?",
    "max(x, n)": "use `maximum(a, b)`",
    "np.exp(x)": "write `exp(...)`",
    "sum(x, axis=1)": "write `sum(x, over=k)`",
    "x[i, j]": "axes match by name",
    "x @ x": "there is no `@`",
    "x > 0 ? x : 0": "write `where(c, a, b)`",
    "x > 0 && x < 1": "Logic is spelled `and`",
    "x * 0.5f": "takes no suffix",
    "exp(x": "a bracket has no partner",
    "ln(x)": "Did you mean `log`?",
    "float(x)": "Did you mean `float32`?",
    "x.sum()": "no method but `.at`",
    "sum(x, over=jj)": "Did you mean `j`?",
    "x +": "this is not an expression",
    "x & 1": "takes integers or bools",
    "sum(n, over=j)": "has no axis `j` to reduce",
    "sum(x, over=q)": "`q` is not an axis",
    "max(x, over=j, where=x > 0)": "needs `empty=`",
    "max(n, over=i, empty=-1)": "which uint8 cannot hold",
    "n.at(i=i + 1, outside=nan)": "which uint8 cannot hold",
    "x.at(i=n)": "depends on data, so it needs `outside=`",
    "x.at(i=i / 2)": "is a float",
    "x.at(i=0, outside='mirror')": "not 'mirror'",
    "uint64(n) + int8(n)": "uint64 and signed data",
    "__import__('os').system('true')": "write `system(...)`",
    "-" * 5000 + "x": "expression",
}

TEXTS = {
    "[inputs]\nx = float32[i]": "go in quotes",
    "[compute]\ny = x + 1": "go in quotes",
    '[inputs]\nx = "float[i]"': "Did you mean `float32`?",
    '[inputs]\nx = "f32[i]"': "Did you mean `float32`?",
    '[inputs]\nx = "bf16[i]"': "Did you mean `bfloat16`?",
    '[schedule]\nthread = 64': "Did you mean `threads`?",
    "#" * 200_001: "200,000",
    "[input]": "Did you mean `inputs`?",
    '[inputs]\nx = "flaot32[i]"': "op:2: in `inputs.x`: unknown dtype or type variable `flaot32`. Did you mean `float32`?",
    '[inputs]\nx = "int8[i, i]"': "may appear once",
    '[inputs]\nx = "int8[i]"\naxis = { name = "i" }': "goes above the first [table]",
    '[inputs]\ni = "int8[i]"\n[outputs]\ny = "int8[i]"\n[compute]\ny = "1"': "`i` is already an axis",
    '[outputs]\ny = "int8[i]"\n[compute]\ny = "1"': "nothing gives the length of `i`",
    '[outputs]\ny = "int8[]"': "does not define `y`",
    '[inputs]\nx = "int8[i]"\n[outputs]\ny = "int8[]"\n[compute]\ny = "x"': "the value has the axis `i`",
    '[inputs]\nx = { type = "uint8[]", default = -1 }\n[outputs]\ny = "int8[]"\n[compute]\ny = "x"': "uint8 cannot hold",
    '[functions]\nf = "lambda v: f(v)"\n[outputs]\ny = "int8[]"\n[compute]\ny = "f(1)"': "cannot recurse",
    '[params]\nf = ["relu", "rleu"]\n[outputs]\ny = "int8[]"\n[compute]\ny = "f(1)"': "no function `rleu`",
    '[schedule]\nthreads = 100': "a multiple of 32",
}  # fmt: skip


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=lambda text: text[:30])
def test_a_wrong_expression(expression):
    with pytest.raises(kgen.SpecError) as error:
        formula(expression, "float32[i, j]", x="float32[i, j]", n="uint8[i]")
    assert EXPRESSIONS[expression] in str(error.value)


@pytest.mark.parametrize("text", TEXTS, ids=lambda text: text[-30:])
def test_a_wrong_file(text):
    with pytest.raises(kgen.SpecError) as error:
        kgen.loads(text)
    assert TEXTS[text] in str(error.value)


def test_an_error_points_into_the_file(tmp_path):
    path = tmp_path / "scale.toml"
    path.write_text('[inputs]\nimage = "int8[i]"\n[outputs]\ny = "int8[i]"\n[compute]\ny = "2 * imgae"\n')
    with pytest.raises(kgen.SpecError) as error:
        kgen.load(path)
    assert str(error.value).splitlines() == [
        f"{path}:6: in `compute.y`: `imgae` is not defined here. Did you mean `image`?",
        '  6 | y = "2 * imgae"',
        "    |          ^^^^^",
    ]


def test_an_error_points_into_a_later_line_of_an_expression():
    with pytest.raises(kgen.SpecError) as error:
        kgen.loads('[outputs]\r\ny = "int8[]"\r\n[compute]\r\ny = """\r\n1 +  # größe\r\n  exq(2)"""\r\n')
    assert str(error.value).splitlines()[1:] == ['  6 |   exq(2)"""', "    |   ^^^^^^"]


def test_a_spec_that_would_explode_is_refused():
    functions = {"f0": "lambda v: v + 1"} | {
        f"f{n}": f"lambda v: f{n - 1}(v) * f{n - 1}(v)" for n in range(1, 40)
    }
    with pytest.raises(kgen.SpecError, match="may expand to"):
        formula("f39(x)", "float32[]", x="float32[]", functions=functions)


def test_a_chain_of_windows_that_would_explode_is_split():
    lines = {
        f"v{n}": f"v{n - 1}.at(i=2 * i, outside=0) + v{n - 1}.at(i=3 * i + 1, outside=1)"
        for n in range(1, 40)
    }
    op = kgen.define("chain", inputs={"v0": "int32[i]"}, outputs={"v39": "int32[i]"}, compute=lines)
    x = np.arange(50, dtype=np.int32)
    assert len(op.source(x)) < 200_000
    np.testing.assert_array_equal(op.emulate(x), op.reference(x))


def test_the_work_of_compiling_grows_in_line_with_the_spec():
    def function_calls(terms):
        lines = {
            f"t{n}": " + ".join(f"sin(x * {terms + 20 * n + m})" for m in range(20)) for n in range(terms)
        }
        keys = {"inputs": {"x": "float32[i]"}, "outputs": {"y": "float32[i]"}}
        with cProfile.Profile() as profile:
            kgen.define("long", **keys, compute=lines | {"y": " + ".join(lines)}).source(
                array("float32", 2**20)
            )
        return pstats.Stats(profile).total_calls

    function_calls(1)
    assert function_calls(16) < 4.4 * function_calls(4)


@pytest.mark.parametrize(
    ("word", "name", "is_offered"),
    [
        *((word, name, False) for word, name in [
            ("log_softmax", "logsumexp"), ("selu", "elu"), ("selu", "silu"), ("celu", "relu"), ("trunc", "round"),
            ("float8", "float64"), ("int4", "int8"), ("uint8", "int8"), ("erfc", "erf"), ("sinc", "sin"), ("exp10", "exp"),
            ("sub", "sum"), ("softmin", "softmax"), ("nanmean", "mean"), ("conv3d", "conv2d"), ("fmax", "maximum"),
        ]),
        *((word, name, True) for word, name in [
            ("sofmax", "softmax"), ("sigmoidd", "sigmoid"), ("maximun", "maximum"), ("erlu", "relu"), ("expf", "exp"),
            ("LayerNorm", "layer_norm"), ("float23", "float32"), ("keepdim", "keepdims"), ("t", "T"),
            ("floats.", "floats"), ("\uff49nt8", "int8"),
        ]),
    ],
)  # fmt: skip
def test_only_a_slip_of_spelling_gets_a_suggestion(word, name, is_offered):
    assert did_you_mean(word, [name]) == f" Did you mean `{name}`?" * is_offered


def test_a_no_break_space_is_named():
    with pytest.raises(kgen.SpecError, match="no-break"):
        kgen.loads('doc =\u00a0"Pasted from a web page."')
