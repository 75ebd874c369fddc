"""The specs that `python -m benchmarks gradients` writes say the same thing as their peers."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks.formulas import relative_error  # noqa: E402
from benchmarks.training_steps import STEPS, both_ways  # noqa: E402

WRITTEN = {step.name: step for step in STEPS if getattr(step.op, "name", "") == "layer" and not step.flex}


@pytest.mark.parametrize("name", WRITTEN)
def test_both_passes_agree(name):
    step = WRITTEN[name]
    tensors = step.tensors("cpu", longest=12)
    grad_y = torch.randn_like(step.op(*tensors))
    ours, theirs = (both_ways(forward, grad_y, *tensors) for forward in (step.op, step.eager))
    assert max(map(relative_error, ours, (x.float() for x in theirs))) < 0.02
