"""The specs that `python -m benchmarks attention` times say the same thing as their references."""

import pytest

pytest.importorskip("torch")

from benchmarks.attentions import ATTENTIONS
from benchmarks.formulas import relative_error

KINDS = {kind.name: kind.shrunk() for kind in ATTENTIONS}


@pytest.mark.parametrize("name", KINDS)
def test_the_spec_gives_what_is_written_out(name):
    kind = KINDS[name]
    tensors = kind.tensors()
    assert relative_error(kind.op(*tensors), kind.exact(*tensors)) < 2**-8
