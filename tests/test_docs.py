"""The examples in the README and the docs run, and their tables match the code."""

import re
from pathlib import Path

import pytest

import kgen
from kgen.functions import FUNCTIONS
from tests.helpers import STOCK

ROOT = Path(__file__).parent.parent


def blocks(language):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    found = [
        (page.stem, text)
        for page in pages
        for text in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    return [pytest.param(text, id=name) for name, text in found]


@pytest.mark.parametrize(
    "text", [*blocks("toml"), *(pytest.param(p.read_text(), id=p.stem) for p in ROOT.glob("examples/*.toml"))]
)
def test_a_spec_passes_its_check(text):
    assert kgen.check(kgen.loads(text), examples=60).elements > 0


@pytest.mark.parametrize("text", blocks("python"))
def test_python_runs(text, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(text, names)
    assert names["kgen"] is kgen


@pytest.mark.parametrize("text", blocks("cuda"))
def test_cuda_is_what_kgen_generates(text):
    assert " ".join(text.split()) in " ".join((ROOT / "generated/to_tensor.cu").read_text().split())


def test_the_table_of_ulps():
    rows = re.findall(r"^\| (\d) \| `([\w ]+)`", (ROOT / "docs/language.md").read_text("utf-8"), re.M)
    documented = {name: int(ulps) for ulps, names in rows for name in names.split()}
    assert documented == {f.name: f.ulps for f in FUNCTIONS.values() if f.public and f.ulps} | {"sqrt": 0}


def test_every_stock_op_is_listed():
    assert set(STOCK) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/ops.md").read_text("utf-8")))
