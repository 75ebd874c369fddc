"""What `explain` says of traffic and temporaries, what it takes, and how it shows."""

from dataclasses import replace

import pytest
from typer.testing import CliRunner

import kgen
from kgen import ops
from kgen.cli.main import app
from kgen.explain import report as explain
from kgen.passes import sequence
from tests.helpers import array, formula
from tests.test_traffic import MARGINS

SQUARE = array("float32", 4096, 4096)
HALF = array("bfloat16", 4096, 4096)
MATRIX = {"x": "float32[i, j]"}
FACTORS = {"a": "bfloat16[m, k]", "b": "bfloat16[n, k]"}


@pytest.fixture(autouse=True)
def without_the_assembler(monkeypatch):
    monkeypatch.setattr(explain, "resources", lambda source, arch: {})


@pytest.mark.parametrize(
    ("op", "args", "says"),
    [
        (ops.softmax, [SQUARE], ["It moves 134 MB, for 134 MB of arguments"]),
        (
            ops.softmax,
            [array("float32", 4, 2**24)],
            [
                "It moves 805 MB, for 537 MB",
                "because softmax_kernel2 needs the `logsumexp` over `k` finished",
            ],
        ),
        (ops.sum, [SQUARE[:, ::4]], ["reads 67.1 MB of `x`", "Only 16.8 MB of what moves of `x` is used"]),
        (ops.sort, [array("float32", 2**20)], ["at most", "MB of sorted keys"]),
        (ops.matmul, [HALF, HALF], ["reads 33.6 MB of `a`, 33.6 MB of `b`", "through the cache, and load"]),
        (
            ops.matmul,
            [array("bfloat16", 64, 2**16), array("bfloat16", 2**16, 64)],
            ["because the `sum` over `k` is worked out in", "parts, which matmul_kernel2 combines"],
        ),
        (MARGINS, [SQUARE], ["because the `sum` over `i` is worked out in"]),
        (
            formula("x.at(i=ids, outside=0)", "float32[p, j]", **MATRIX, ids="int32[p]"),
            [SQUARE, array("int32", 100)],
            ["reads 416 B of `ids`, at most 1.64 MB of `x`"],
        ),
        (
            formula("sum(bfloat16(gelu(a)) * b, over=k)", "bfloat16[m, n]", **FACTORS),
            [HALF, HALF],
            ["in bfloat16, because formula_kernel2 uses each element several times"],
        ),
        (
            formula("cumsum(x, over=j).at(j=j - 1, outside=0)", "float32[i, j]", **MATRIX),
            [SQUARE],
            ["reads the running `sum` over `j` at other indices"],
        ),
    ],
)
def test_it_says_what_moves_and_why(op, args, says):
    text = " ".join(op.explain(*args).split())
    assert [words for words in says if words not in text] == [], text
    assert "so small" not in text


def test_a_size_that_rounds_up_takes_the_next_unit():
    assert [*map(explain.size_text, (0, 999, 999_600, 67_108_864))] == ["0 B", "999 B", "1 MB", "67.1 MB"]


def test_it_is_text_that_a_notebook_shows_as_it_is():
    op = formula("x < 1", "bool[i, j]", **MATRIX)
    for text in (op.explain(SQUARE), op.explain_passes(SQUARE)):
        assert isinstance(text, str) and text._repr_html_().startswith("<pre>") and "\n" in text._repr_html_()
    assert "x &lt; 1" in text._repr_html_()


def test_meta_tensors_are_planned_for_as_real_ones_are():
    torch = pytest.importorskip("torch")

    def arguments(device):
        x = torch.empty(1024, 1040, dtype=torch.bfloat16, device=device)
        return {"x": x[:, 1:1025], "out": torch.empty_like(x)[:, :1024]}

    for describe in (ops.softmax.explain, ops.softmax.source, ops.softmax.explain_passes):
        assert describe(**arguments("meta")) == describe(**arguments("cpu"))
    huge = torch.nn.Parameter(torch.empty(2**20, 2**20, device="meta"))
    assert "4.4 TB of `x`" in ops.softmax.explain(huge, out=huge)
    with pytest.raises(kgen.CallError, match="is on the device `meta`"):
        ops.softmax(huge.detach()[:2], out=torch.empty(2, 2**20))
    with pytest.raises(kgen.CallError, match=r"has the dtype torch\.complex64"):
        ops.softmax.explain(torch.empty(4, dtype=torch.complex64, device="meta"))


def test_the_passes_are_shown_in_order_with_the_groups_and_nests():
    op = formula("mean(x, over=j) * passes", "float32[i]", **MATRIX, params={"passes": 1.0})
    text = op.explain_passes(SQUARE, passes=2.0)
    parts = [
        "As the spec means it:\n    y: float32[i] = mean(x, over=j) * float32(passes)",
        "After means_to_sums:",
        "gather_masks changed nothing.",
        "Group 1, for i, along j:",
        "Nest 1:\n    for i in 4096, along j in 4096:",
    ]
    assert sorted(parts, key=text.index) == parts and "Invalid" not in text
    assert "Nest 1:" in CliRunner().invoke(app, ["explain", "softmax", "--passes", "--arch", "sm_90"]).output


def test_a_pass_that_breaks_the_program_is_shown_up(monkeypatch):
    def forget_inputs(program, costs):
        return replace(program, inputs={})

    monkeypatch.setattr(sequence, "PASSES", (forget_inputs,))
    text = ops.softmax.explain_passes(SQUARE).partition("After forget_inputs:")
    assert "Invalid" not in text[0] and "Invalid, which is a fault in kgen: an input is unknown" in text[2]
