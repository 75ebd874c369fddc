"""Each everyday spec means what its PyTorch spelling does."""

import pytest

pytest.importorskip("torch")

from benchmarks.everyday import EVERYDAY
from benchmarks.formulas import relative_error


@pytest.mark.parametrize("work", EVERYDAY, ids=lambda work: work.name)
def test_its_small_call_matches(work):
    tensors = work.tensors(0, "cpu")
    assert relative_error(work.op(0)(*tensors), work.eager(*tensors).float()) < 0.01
