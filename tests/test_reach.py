"""The kernels that a default check runs must between them take every branch of every template."""

from itertools import product

import jinja2
import pytest
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

import kgen
from kgen.emit import render
from kgen.pipeline import compile_call
from kgen.resources import TEMPLATES
from kgen.running import prepared
from kgen.verify.coverage import PATHS
from kgen.verify.devices import find_device
from tests.helpers import ROOT, default_draws, formula, shares_draws

MASKED_ORDER = formula(
    "argmode(x, over=k, where=x != 1) + median(x, over=k, where=x != 1, empty=0)",
    "float64[i]",
    x="T[i, k]",
    types={"T": ["int16", "float32"]},
)
OPS = [
    *(
        getattr(kgen.ops, name)
        for name in ("sum", "min_max", "softmax", "layer_norm", "to_tensor", "transpose")
    ),
    *(getattr(kgen.ops, name) for name in ("mode", "sort", "top_k", "cumsum")),
    MASKED_ORDER,
    formula("x + 1", "float32[]", x="float32[]"),
    kgen.ops.channel_sum,
    kgen.ops.matmul,
    kgen.ops.conv2d,
    kgen.load(ROOT / "examples/quantized_linear.toml"),
    formula("x - max(x, over=k)", "float32[k, c]", x="float32[k, c]", sizes={"c": 2}),
    formula("argtop(x, over=k, into=j, where=x != 1)", "int64[i, j]", x="float16[i, k]", sizes={"j": 3}),
    kgen.load(ROOT / "examples/quantize_rows.toml"),
    formula(
        "sum(x.at(i=i + r - 1, outside=0) * x.at(j=j + 1, outside=1), over=r)",
        "float32[i, j]",
        x="float32[i, j]",
        sizes={"r": 3},
    ),
]
CPU_OPS = [
    getattr(kgen.ops, name)
    for name in ("softmax", "min_max", "mode", "median", "top_k", "cumsum", "to_tensor", "transpose")
] + [MASKED_ORDER]


class Marker(NodeTransformer):
    """Passes each condition through a filter that notes which way it went."""

    def __init__(self, name, branches):
        self.name, self.branches = name, branches

    def visit_If(self, node):
        self.generic_visit(node)
        place = f"{self.name}:{node.lineno} condition"
        label = f"{place} {sum(other.startswith(place) for other in self.branches)}"
        self.branches.append(label)
        node.test = nodes.Filter(node.test, "note", [nodes.Const(label)], [], None, None, lineno=node.lineno)
        return node

    visit_CondExpr = visit_If


@pytest.fixture
def outcomes(monkeypatch):
    branches, seen, plain = [], set(), render.environment()

    class Marking(jinja2.Environment):
        def _parse(self, source, name, filename):
            return Marker(name, branches).visit(super()._parse(source, name, filename)).set_environment(self)

    marking = plain.overlay(cache_size=99, optimized=False, bytecode_cache=None)
    marking.__class__ = Marking
    marking.filters = {
        **plain.filters,
        "note": lambda value, label: (seen.add((label, bool(value))), value)[1],
    }
    for path in TEMPLATES.glob("*.j2"):
        marking.get_template(path.name)
    monkeypatch.setattr(render, "environment", lambda: marking)
    render.render.cache_clear()
    return branches, seen


@shares_draws
def test_every_variant_and_template_branch_is_reached(outcomes):
    covered = set()
    for op, device in [*product(OPS, [find_device("emulator")]), *product(CPU_OPS, [find_device("cpu")])]:
        for trial, features in default_draws(op, device.name):
            compile_call(prepared(trial.call(op.spec)), trial.target(device.target))
            covered |= {name for group, name in features if group == "paths"}
    branches, seen = outcomes
    assert covered == set(PATHS)
    assert [(label, way) for label in branches for way in (True, False) if (label, way) not in seen] == []
