"""`explain`, `bench`, `tune` and the schema."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest

import kgen
from kgen import ops
from kgen.cli.timing import write_schedule
from kgen.lang.parse import parse_schedule
from kgen.pipeline import compile_call
from kgen.planning import plan_call
from kgen.resources import SPECS, TEMPLATES
from kgen.target import Target
from kgen.tools import tune
from kgen.tools.bench import Bench
from kgen.tools.schema import schema
from tests.helpers import ROOT, array, formula
from tests.named_calls import call as named_call
from tests.packed_specs import decoded
from tests.sliding_specs import SLIDING
from tests.test_folded_scans import shapes, state_space
from tests.window_specs import WINDOWS

SQUARE = array("float32", 4096, 4096)
SPEC = """# Above all.
[inputs]
x = "float32[i]"  # Beside a key, with größe.

{}[outputs]
y = "float32[i]"

# Above a table.
[compute]
y = '''x
  + 1'''
"""


@pytest.mark.parametrize(
    ("op", "args", "says"),
    [
        (ops.softmax, [SQUARE], ["skeleton reduce", "67.1 MB of `x`", "67.1 MB of `y`", "1 launch"]),
        (ops.softmax, [array("float32", 4, 2**24)], ["`x` is read again"]),
        (ops.transpose, [SQUARE[:, ::2]], ["contiguous along no axis"]),
        (ops.matmul, [SQUARE, SQUARE], ["which takes 6 products"]),
        (ops.sum, [array("uint8", 2**32)], ["64-bit arithmetic"]),
        (ops.sum, [array("uint8", 9)], ["its launch is the cost"]),
    ],
)
def test_explain_says_what_runs_and_what_holds_it_back(op, args, says):
    text = " ".join(op.explain(*args).split())
    assert [words for words in says if words not in text] == []


def test_explain_reads_the_assemblers_figures():
    pytest.importorskip("cuda.bindings.nvrtc")
    assert "kB shared memory, no spills" in ops.transpose.explain(SQUARE)
    assert "slower" not in ops.transpose.explain(SQUARE)


@pytest.mark.parametrize(
    "expression",
    [
        "x.at(i=i - 1, outside=0)",
        "x.at(i=ids, outside=0)",
        "x.at(i=i + 1, outside='edge')",
        "cumsum(x, over=j, reverse=True)",
    ],
)
def test_whole_rows_move_in_packs_wherever_they_come_from(expression):
    op = formula(expression, "float16[i, j]", x="float16[i, j]", ids="int32[i]")
    arguments = array("float16", 4096, 4096), array("int32", 4096)
    assert "load<8, 16>(&x[" in " ".join(op.source(*arguments).split())
    assert "slower" not in op.explain(*arguments)


def test_source_is_highlighted_in_jupyter_and_stays_text():
    op = kgen.define(
        "op", doc="<script>", inputs={"x": "int8[]"}, outputs={"y": "int8[]"}, compute={"y": "x"}
    )
    html = op.source(np.int8(1))._repr_html_()
    assert "<span" in html and "&lt;script&gt;" in html and "<script>" not in html


def test_the_schema_takes_every_spec_and_refuses_mistakes():
    validator = pytest.importorskip("jsonschema").Draft7Validator(schema())
    validator.check_schema(schema())
    for path in [*SPECS.glob("*.toml"), *ROOT.glob("examples/*.toml"), TEMPLATES / "starter.toml"]:
        validator.validate(tomllib.loads(path.read_text("utf-8")))
    for mistake in ("[input]\n", "[schedule]\nthreads = 100\n", "z = 'float32'\n", "[types]\nT = 'float'\n"):
        assert not validator.is_valid(tomllib.loads(SPEC.format(mistake)))


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=[pytest.mark.gpu, pytest.mark.alone])])
def test_bench_counts_bytes_and_flops(on_gpu):
    found = Bench(ops.sum, {"x": SQUARE, "axis": 0}, on_gpu).measure()
    assert (found.bytes, found.flops, found.limited_by) == (4 * 4096 * 4097, 0, "memory")
    assert 0 < found.share < (1.2 if on_gpu else np.inf)


def test_bench_spreads_indices_over_their_axis():
    labels = Bench(ops.cross_entropy, {"logits": SQUARE, "label": array("int32", 4096)}, False).sets[0][
        "label"
    ]
    assert 0 <= labels.min() < 40 and 4050 < labels.max() < 4096


@pytest.mark.gpu
@pytest.mark.alone
def test_bench_holds_a_product_to_the_tensor_cores_peak():
    halves = array("bfloat16", 4096, 4096)
    found = Bench(ops.matmul, {"a": halves, "b": halves}, on_gpu=True).measure()
    assert (found.flops, found.limited_by) == (2 * 4096**3, "arithmetic")
    assert 0.3 < found.share < 1


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (ops.sum, [SQUARE]),
        (ops.transpose, [SQUARE]),
        (ops.matmul, [SQUARE, SQUARE]),
        (ops.attention, [array("float16", 4, 1024, 128)] * 3),
    ],
)
def test_candidates_are_legal_and_give_other_plans(op, args):
    call = op.resolve(*args)
    candidates = list(tune.candidates(call, Target()))
    schedules = [parse_schedule(keys, op.spec.site) for keys in candidates]
    assert candidates[0] == {} and all(schedule.combine != "atomic" for schedule in schedules)
    assert len({compile_call(replace(call, schedule=s), Target()).source for s in schedules[:12]}) > 2


TILED = {
    "Stencil": named_call(WINDOWS["blur"], x="uint8[70, 150]", taps="float32[5]", real=True, target={"small_points": 0}),
    "WindowProduct": named_call(SLIDING["planes"], x="float16[1, 8, 20, 70]", k="float16[8, 8, 3, 3]", real=True, target={"small_points": 0, "sliding_loss": 99}),
    "StreamedProduct": decoded("four_bits", "warps", 20, 70, 512),
    "FoldedScan": named_call(state_space(), **{name: f"float32{[*shape]}" for name, shape in shapes(2, 37, 45, 5).items()}),
}  # fmt: skip


@pytest.mark.parametrize("kind", TILED)
def test_each_kind_of_tile_is_searched_and_is_right_at_other_sizes(kind):
    named = TILED[kind]
    resolved, target = named.planned()
    tiles = {}
    for keys in [keys for keys in tune.candidates(resolved, target) if [*keys] == ["tile"]][:12]:
        schedule = parse_schedule(keys, named.op.spec.site)
        tiling = plan_call(replace(resolved, schedule=schedule), target).kernels[-1].tiling
        if type(tiling).__name__ == kind:
            tiles[(*tiling.scheduled_sides(),)] = schedule
    assert len(tiles) > 2
    for schedule in [*tiles.values()][1:3]:
        assert replace(named, trial=replace(named.trial, schedule=schedule)).problem() is None


@pytest.mark.gpu
@pytest.mark.alone
def test_tune_repairs_a_bad_schedule():
    op = formula("x + 1", "uint8[i]", x="uint8[i]", schedule={"vector": 1, "threads": 32})
    found = tune.tune(Bench(op, {"x": array("uint8", 2**27)}, on_gpu=True), seconds=8)
    assert found.keys is not None and found.microseconds < found.before / 1.5 and not found.rejected


@pytest.mark.gpu
def test_tune_rejects_a_candidate_whose_result_is_wrong(monkeypatch):
    def planted(call, target):
        executable = compile_call(call, target)
        source = executable.source.replace("12345", "12346") if call.schedule.threads == 128 else None
        return replace(executable, source=source or executable.source)

    monkeypatch.setattr(tune, "compile_call", planted)
    op = formula("x + 12345", "int32[i]", x="int32[i]")
    found = tune.tune(Bench(op, {"x": array("int32", 2**24)}, on_gpu=True), seconds=8)
    assert {"threads": 128} in found.rejected and {keys["threads"] for keys in found.rejected} == {128}


@pytest.mark.parametrize(
    ("old", "others"),
    [
        ("", []),
        ("# Mine.\n[schedule]\nthreads = 64  # Why.\n\n", [{"threads": 64}]),
        (
            "[[schedule]]  # Mine.\nwhen = 'size(i) > 5'\nvector = 2\n\n",
            [{"when": "size(i) > 5", "vector": 2}],
        ),
        ("[[schedule]]  # Mine.\nwhen = 'size(i) == 9'\nvector = 2\n\n", []),
    ],
)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_tuned_schedule_is_added_and_nothing_is_lost(tmp_path, old, others, newline, encoding):
    pytest.importorskip("tomlkit")
    path, text = tmp_path / "my op.toml", SPEC.format(old)
    path.write_text(text, encoding, newline=newline)
    keys = tune.with_condition(
        {"threads": 96, "tile": {"i": 32}}, kgen.load(path).resolve(array("float32", 9))
    )
    write_schedule(path, keys)
    new = path.read_bytes().decode()
    assert kgen.load(path).spec.keys["schedule"] == [keys, *others]
    assert all(line.partition("#")[2] in new for line in text.splitlines())
    assert new.count("\n") == new.count(newline) and new.startswith("\ufeff") == (encoding == "utf-8-sig")
    assert "__launch_bounds__(96)" in kgen.load(path).source(array("float32", 9))


def test_a_schedule_that_cannot_be_added_leaves_the_file_alone(tmp_path):
    pytest.importorskip("tomlkit")
    path, text = tmp_path / "op.toml", "schedule = { threads = 64 }\n" + SPEC.format("")
    path.write_text(text, "utf-8")
    with pytest.raises(kgen.Error, match="add the new one yourself"):
        write_schedule(path, {"when": "True", "threads": 96})
    assert path.read_text("utf-8") == text
