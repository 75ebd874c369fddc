"""Products that share a nest with other work."""

import pytest

from kgen.schedule.products import Contract
from kgen.verify.check import Trial, replay
from kgen.verify.drawing import TOY
from tests.helpers import array, formula, plan, whole_numbers

AB = {"a": "float16[m, k]", "b": "float16[n, k]"}


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("sort(sum(a * b, over=k), over=n)", "float32[m, n]"),
        ("cumsum(sum(a * b, over=k), over=n)", "float32[m, n]"),
        ("max(sum(a * b, over=k), over=n)", "float32[m]"),
        ("sum(a * b, over=k) - max(sum(a * b, over=k), over=n)", "float32[m, n]"),
        ("sum(a * b, over=k) * sum(abs(a) * abs(b), over=k)", "float32[m, n]"),
    ],
)
def test_a_product_is_tiled_whatever_uses_it(device, expression, result):
    op = formula(expression, result, **AB)
    kernels = plan(op, *[array("float16", 2048, 2048)] * 2).kernels
    assert isinstance(kernels[0].tiling, Contract)
    assert not any(kernel.serial for kernel in kernels)
    inputs = {"a": whole_numbers("f2", 20, 48), "b": whole_numbers("f2", 24, 48)}
    replay(op, Trial(inputs, toy=TOY), device)
