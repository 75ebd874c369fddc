"""A wrong spec gets an error that says where and why."""

import pytest

import kgen
from tests.helpers import formula

EXPRESSIONS = {
    "xx + 1": "`xx` is not defined here. Did you mean `x`?",
    "sqr(x)": "Did you mean `sqrt`?",
    "max(x, n)": "use `maximum(a, b)`",
    "np.exp(x)": "write `exp(...)`",
    "sum(x, axis=1)": "write `sum(x, over=k)`",
    "x[i, j]": "axes match by name",
    "x @ x": "there is no `@`",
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
    assert (
        str(error.value)
        == f"{path}:6: in `compute.y`: `imgae` is not defined here. Did you mean `image`?\n    2 * imgae\n        ^^^^^"
    )


def test_a_spec_that_would_explode_is_refused():
    functions = {"f0": "lambda v: v + 1"} | {
        f"f{n}": f"lambda v: f{n - 1}(v) * f{n - 1}(v)" for n in range(1, 40)
    }
    with pytest.raises(kgen.SpecError, match="may expand to"):
        formula("f39(x)", "float32[]", x="float32[]", functions=functions)
