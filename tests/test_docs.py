"""The examples in the README and the docs run, and their tables match the code."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.util import find_spec

import pytest
from typer.testing import CliRunner

import kgen
from kgen.cli.arguments import typical_arguments
from kgen.cli.main import app
from kgen.ir.functions import FUNCTIONS
from kgen.target import Target
from tests.helpers import ROOT, STOCK, array, formula, only_in_long_runs, plan
from tests.pages import PAGES, blocks
from tests.test_export import build, needs_nvcc


def programs():
    for page, text in blocks("python", [page for page in PAGES if page != "tutorial"]):
        if "import cupy" not in text:
            yield pytest.param(text, False, id=page)
        if "cuda" in text:
            yield pytest.param(text, True, id=f"{page} on a GPU", marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    "text",
    [
        # The imaging page's have tests of their own.
        *(
            pytest.param(text, id=page, marks=[only_in_long_runs] * (page == "imaging"))
            for page, text in blocks("toml")
        ),
        *(pytest.param(path.read_text(), id=path.stem) for path in sorted(ROOT.glob("examples/*.toml"))),
    ],
)
def test_a_spec_passes_its_check(text, device):
    assert (
        kgen.check(kgen.loads(text), examples=60 if device == "emulator" else 120, device=device).elements > 0
    )


@pytest.mark.parametrize(("text", "on_gpu"), list(programs()))
def test_python_runs(text, on_gpu, tmp_path, monkeypatch):
    for module in {"torch", "dask"} & set(re.findall(r"import (\w+)", text)):
        pytest.importorskip(module)
    if not on_gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        # It still traces the whole graph, and spares the half minute that building it in C++ takes.
        text = text.replace("fullgraph=True", "fullgraph=True, backend='aot_eager'")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    (program := tmp_path / "program.py").write_text(text, "utf-8")
    done = subprocess.run([sys.executable, program], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_architecture_shows_what_the_stages_print(tmp_path):
    (spec := tmp_path / "best.toml").write_text(blocks("toml", ["architecture"])[0][1])
    printed = CliRunner().invoke(app, ["explain", str(spec), "--passes", "--arch", "sm_90"]).output
    shown = [line.strip() for _, text in blocks("text", ["architecture"]) for line in text.splitlines()]
    assert shown
    assert [line for line in shown if line not in printed] == []


def test_the_page_on_attention_shows_what_explain_prints(tmp_path):
    (_, text), _ = blocks("toml", ["attention"])
    weights = ["T(weight)", "T(weight * weight)", "T(cumsum(weight, over=j))"]
    for weight, (_, shown) in zip(weights, blocks("text", ["attention"]), strict=True):
        (spec := tmp_path / "own.toml").write_text(text.replace("T(weight)", weight))
        printed = CliRunner().invoke(app, ["explain", str(spec), "--arch", "sm_90"]).output
        assert f"`{weight}`" in PAGES["attention"]
        assert [line for line in shown.splitlines() if line not in printed] == []


def test_the_tutorial_can_be_followed(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, spec), (_, mistake), (_, shown) = *blocks("toml", ["tutorial"]), *blocks("text", ["tutorial"])
    briefly = {"check": ["--examples", "12"], "tune": ["--seconds", "3"]}
    for line in "".join(text for _, text in blocks("sh", ["tutorial"])).splitlines():
        command, *words = shlex.split(line)[1:]
        if not find_spec("tomlkit"):
            words = [word for word in words if word != "--write"]
        if command != "tune" or device == "gpu":
            done = CliRunner().invoke(
                app, [command, *words, *briefly.get(command, [])], catch_exceptions=False
            )
            assert done.exit_code == 0, done.output
        if command == "new":
            (tmp_path / "cosine.toml").write_text(spec)
    assert (tmp_path / "build/cosine.h").exists()
    explained = CliRunner().invoke(app, ["explain", "cosine.toml", "--arch", "sm_90"]).output
    if device == "emulator":  # It was not tuned. The registers depend on NVRTC's version.
        assert [
            line for line in shown.splitlines() if line not in explained and "registers" not in line
        ] == []
    (tmp_path / "cosine.toml").write_text(spec.replace("maximum(", "max("))
    assert f"error: {CliRunner().invoke(app, ['gen', 'cosine.toml']).exception}\n" == mistake


@needs_nvcc
def test_the_tutorials_c_links_with_its_export(tmp_path):
    (_, spec), (_, lines) = *blocks("toml", ["tutorial"]), *blocks("c", ["tutorial"])
    op = kgen.loads(spec, name="cosine")
    (tmp_path / "main.cpp").write_text(
        '#include <cuda_runtime.h>\n#include "cosine.h"\n'
        f"int run(void* a, void* b, float* cosine, cudaStream_t stream) {{\n{lines}return error;\n}}\n"
        "int main() {}\n"
    )
    build(tmp_path, op.resolve(**typical_arguments(op, {})), Target(), "main.cpp", "-o", "main")


def test_the_readmes_commands():
    """`make test` is what runs this, so only the demo's own step runs."""
    ((_, text),) = blocks("sh", ["README"])
    install, *makes = (shlex.split(line, comments=True) for line in text.splitlines())
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert install in [["pip", "install", f".[{extra}]"] for extra in extras]
    demo, test = (subprocess.check_output([*own, "-sn"], cwd=ROOT, text=True).splitlines() for own in makes)
    assert test[-1].startswith(".venv/bin/pytest")
    command = [sys.executable, *shlex.split(demo[-1])[1:]]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": ROOT}, text=True)
    assert "equals NumPy bit for bit" in printed


def test_the_page_on_checking_checks_two_specs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((_, command),) = blocks("sh", ["checking"])
    (tmp_path / "my_op.toml").write_text(blocks("toml", ["README"])[0][1])
    words = [*shlex.split(command)[1:], "--examples", "12"]
    assert CliRunner().invoke(app, words, catch_exceptions=False).output.count("agree with NumPy") == 2


def test_the_page_on_serving_drops_weights_in_one_kernel():
    ((_, lines),) = blocks("text", ["serving"])
    op = kgen.define(
        "dropped",
        types={"T": "floats"},
        inputs={"query": "T[..., i, d]", "key": "T[..., j, d]", "value": "T[..., j, e]"},
        params={"seed": 0, "rate": 0.1},
        outputs={"y": "T[..., i, e]"},
        compute=tomllib.loads(lines),
    )
    assert len(plan(op, *[array("bfloat16", 8, 4096, 64)] * 3).launches) == 1
    assert kgen.check(op, examples=12).elements > 0


def test_each_kind_of_block_on_each_page_has_a_test():
    """Those of Python and TOML are run wherever they stand."""
    found = {(page, kind) for page, text in PAGES.items() for kind in re.findall(r"^```(\w+)", text, re.M)}
    tested = {
        "sh": "README checking exporting tutorial",
        "c": "exporting tutorial",
        "cuda": "README",
        "text": "architecture attention imaging serving tutorial",
    }
    others = {(page, kind) for page, kind in found if kind not in ("python", "toml")}
    assert others == {(page, kind) for kind, pages in tested.items() for page in pages.split()}


def test_the_page_on_exporting_shows_the_header_that_its_command_writes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((_, command),), ((_, shown),) = (blocks(language, ["exporting"]) for language in ("sh", "c"))
    assert CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).exit_code == 0
    header = (tmp_path / "build/norm.h").read_text()
    assert [part for part in shown.strip().split("\n\n") if part not in header] == []


@pytest.mark.parametrize(
    ("theirs", "ours", "axes"),
    re.findall(r"^\| `(.*)` \| `(.*)` \| `(\[.*\])` \|$", PAGES["coming-from"], re.M),
)
def test_an_idiom_means_what_pytorchs_does(theirs, ours, axes):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    arrays = {
        "x": torch.randn(4, 7),
        "w": torch.randn(6, 7),
        "b": torch.randn(6),
        "ids": torch.tensor([5, 0, 2, 3]),
    }
    types = {"x": "float32[i, k]", "w": "float32[n, k]", "b": "float32[n]", "ids": "int64[i]"}
    op = formula(ours, f"float32{axes}", sizes={"r": 3}, **types)
    expected = eval(theirs, {"torch": torch, "F": torch.nn.functional, "inf": torch.inf, **arrays})
    torch.testing.assert_close(torch.tensor(op.reference(**arrays)), expected.float())


def test_the_tutorial_trains(tmp_path, monkeypatch):
    pytest.importorskip("torch").manual_seed(0)
    monkeypatch.chdir(tmp_path)
    (_, spec), (_, program) = *blocks("toml", ["tutorial"]), *blocks("python", ["tutorial"])
    (tmp_path / "cosine.toml").write_text(spec)
    exec(program, names := {})
    assert names["weight"].grad.any()


def test_cuda_is_what_kgen_generates():
    ((_, text),) = blocks("cuda")
    assert " ".join(text.split()) in " ".join((ROOT / "generated/to_tensor.cu").read_text().split())


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        folder = ROOT if page == "README" else ROOT / "docs"
        for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([\w./#-]+)\)", text)):
            target = folder / (file or f"{page}.md")
            assert target.exists(), f"{page} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings]


def test_the_table_of_ulps():
    rows = re.findall(r"^\| (\d) \| `([\w ]+)`", PAGES["language"], re.M)
    documented = {name: int(ulps) for ulps, names in rows for name in names.split()}
    assert documented == {f.name: f.ulps for f in FUNCTIONS.values() if f.public and f.ulps} | {"sqrt": 0}


def test_every_stock_op_and_command_is_listed():
    assert set(STOCK) <= set(re.findall(r"`(\w+)`", PAGES["ops"]))
    commands = {command.name or command.callback.__name__ for command in app.registered_commands}
    assert commands == set(re.findall(r"^\| `kgen (\w+)", PAGES["usage"], re.M))
