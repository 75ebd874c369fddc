"""Hypothesis strategies for your own tests, derived from any op's spec.

@given(kgen.strategies.calls(op))
def test_op(arguments):
    result = op(**arguments)
"""

from typing import Any

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

from kgen.api.op import Op
from kgen.dtypes import Array, from_numpy
from kgen.errors import CallError
from kgen.verify.choices import Choices
from kgen.verify.drawing import Drawer, draw_view
from kgen.verify.values import KINDS, draw_values

__all__ = ["arrays", "calls", "schedules"]


def calls(op: Op, *, max_points: int = 2**12, out: bool = False) -> st.SearchStrategy[dict[str, Any]]:
    """Keyword arguments for a valid call, with NumPy arrays of every dtype, layout and kind of value.

    `max_points` is about the most points that the spec's axes span together. With `out`, some calls
    have an `out=`, which may overlap an input.
    """

    @st.composite
    def build(draw: st.DrawFn) -> dict[str, Any]:
        choose = Choices.shrinking(draw)
        try:
            trial = Drawer(op.spec, choose, max_points).call(out)
        except CallError:
            reject()
        return trial.filled(lambda _: choose.pick(KINDS), choose.seed()).arguments(op.spec)

    return build()


def schedules(op: Op) -> st.SearchStrategy[dict[str, Any]]:
    """Keyword arguments for `op.with_schedule`."""

    @st.composite
    def build(draw: st.DrawFn) -> dict[str, Any]:
        schedule = Drawer(op.spec, Choices.shrinking(draw)).schedule()
        return {
            key: dict(value) if key == "tile" else value for key, value in vars(schedule).items() if value
        }

    return build()


def arrays(dtype: Any, shape: tuple[int, ...]) -> st.SearchStrategy[Array]:
    """Arrays of one dtype and shape, in every layout and with every kind of value."""

    @st.composite
    def build(draw: st.DrawFn) -> Array:
        choose = Choices.shrinking(draw)
        generator = np.random.default_rng(choose.seed())
        values = draw_values(choose.pick(KINDS), from_numpy(np.dtype(dtype)), shape, generator)
        return draw_view(choose, len(shape), is_input=True).holding(values)

    return build()
