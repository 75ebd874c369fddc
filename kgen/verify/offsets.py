"""Values for the inputs that bound an axis. Ordinary integers would select nothing, or everything."""

from dataclasses import replace

import numpy as np

from kgen.call import Call
from kgen.ir.nodes import Index, Input, is_call, walk
from kgen.verify.trial import Trial

_SHARE = 0.5


def with_offsets(trial: Trial, call: Call) -> Trial:
    """Often cuts each such axis at random: in order or not, and a little past its ends."""
    random, inputs = np.random.default_rng(trial.seed), dict(trial.inputs)
    for name, axis in _compared(call).items():
        if name in inputs and random.random() < _SHARE:
            values = inputs[name]
            limits, length = np.iinfo(values.dtype), call.shapes.sizes[axis]
            # Cuts that crowd together leave a few long rows among the short ones.
            cuts = random.random(values.size) ** random.choice([1, 8]) * (length + 4) - 2
            cuts = np.sort(cuts) if random.random() < 0.7 else cuts
            inputs[name] = cuts.clip(limits.min, limits.max).astype(values.dtype).reshape(values.shape)
    return replace(trial, inputs=inputs)


def _compared(call: Call) -> dict[str, str]:
    """The integer inputs that are compared with the index of an axis that they lack, and that axis."""
    found: dict[str, str] = {}
    for test in call.program.nodes:
        if is_call(test, "less", "less_equal", "greater", "greater_equal"):
            below = walk([test])
            inputs = [node for node in below if isinstance(node, Input) and node.stored.is_int]
            indices = (node.axis for node in below if isinstance(node, Index) and node.axis in test.axes)
            for axis in sorted(indices, key=call.shapes.sizes.__getitem__):
                found |= {node.name: axis for node in inputs if axis not in node.axes}
    return found
