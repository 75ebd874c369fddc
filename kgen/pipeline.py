"""A checked call, through lowering, planning and rendering, to what a device runs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kgen.call import Call
from kgen.emit.render import render
from kgen.ir.nodes import Reducer, RowOp, walk
from kgen.ir.shapes import Dim
from kgen.lang.program import BoundSpec
from kgen.lower.groups import lower
from kgen.lower.nest import dense_strides
from kgen.passes.costs import Costs
from kgen.passes.partition import partition
from kgen.passes.sequence import optimised
from kgen.runtime.arrays import layout_of
from kgen.runtime.executable import Executable, Step
from kgen.schedule.planner import Plan, plan
from kgen.target import Target
from kgen.tile.job import ceil_div
from kgen.tile.kernel import CELLS, COUNTERS
from kgen.tile.packing import PACK_BYTES


def plan_call(call: Call, target: Target) -> Plan:
    return _plan(_request(call, target))


def costs_and_steps(call: Call, target: Target) -> tuple[Costs, dict[str, dict[Dim, int]]]:
    """What the passes and lowering go by, for `explain` to show their work."""
    request = _request(call, target)
    return request.costs, request.steps


def _request(call: Call, target: Target) -> "_Request":
    program, shapes = call.program, call.shapes
    arrays: Mapping[str, Any] = {**call.arrays, **dict(zip(program.outputs, call.outs, strict=True))}
    # What has no layout yet will be allocated: dense and aligned.
    layouts = {name: None if name in call.constants else layout_of(array) for name, array in arrays.items()}
    strides = {n: layout.steps if layout else dense_strides(shapes.of(n)) for n, layout in layouts.items()}
    misalignment = {name: layout.address % PACK_BYTES if layout else 0 for name, layout in layouts.items()}
    return _Request(call, strides, misalignment, target)


def compile_call(call: Call, target: Target, portable: bool = False) -> Executable:
    program, shapes, scalars = call.program, call.shapes, call.scalars
    planned = plan_call(call, target)
    source = render(program, planned.kernels, portable)
    entries = dict(zip(planned.kernels, source.entries, strict=True))
    steps = []
    for launch in planned.launches:
        kernel = launch.kernel
        numbers = [
            _divisor(n) if arg in kernel.divisors else kernel.index.numpy.type(n)
            for arg, n in zip(kernel.integers, launch.integers, strict=True)
        ]
        numbers += [np.array(scalars.value(s.source.node), s.dtype.numpy)[()] for s in kernel.scalars]
        buffers = tuple(buffer.name for buffer in (*kernel.reads, *kernel.writes))
        grid = (
            launch.blocks,
            launch.threads,
            kernel.needs.cluster,
            kernel.needs.shared_bytes,
            kernel.needs.starts_early,
        )
        steps.append(Step(entries[kernel], *grid, buffers, launch.maps, tuple(numbers)))
    zeroed = {name: size for name, size in planned.scratch.items() if name in (COUNTERS, CELLS)}
    return Executable(
        source=source.text,
        steps=tuple(steps),
        inputs=tuple(call.arrays),
        outputs={name: (shapes.of(name), output.dtype.numpy) for name, output in program.outputs.items()},
        scratch={name: size for name, size in planned.scratch.items() if name not in zeroed},
        zeroed=zeroed,
    )


def _divisor(value: int) -> np.generic:
    """The bits of a `Divisor` in `templates/primitives/numbers.cuh`."""
    multiplier = ceil_div(2 ** (31 + (value - 1).bit_length()), value)
    return np.uint64(multiplier << 32 | value)


class _Request:
    """Equal to any other that gets the same plan. Float params alone make no difference."""

    def __init__(
        self,
        call: Call,
        strides: Mapping[str, tuple[int, ...]],
        misalignment: Mapping[str, int],
        target: Target,
    ) -> None:
        # It must not keep the call's arrays alive.
        self.program, self.shapes, self.scalars, self.schedule = (
            call.program,
            call.shapes,
            call.scalars,
            call.schedule,
        )
        self.strides, self.misalignment, self.target = strides, misalignment, target
        integers = tuple(call.scalars.value(node) for node in _host_integers(call.program))
        tables = (call.shapes.lengths, call.shapes.dims, strides, misalignment)
        self.key = (
            call.program,
            self.schedule,
            target,
            integers,
            *(tuple(table.items()) for table in tables),
        )

    @property
    def steps(self) -> dict[str, dict[Dim, int]]:
        """Each argument's stride along each dimension of its axes."""
        return {
            name: {dim: step for dim, step in zip(self.shapes.dims[name], strides, strict=True) if dim}
            for name, strides in self.strides.items()
        }

    @property
    def costs(self) -> Costs:
        lengths, contiguous = self.shapes.lengths, {}
        for name, steps in self.steps.items():
            moving = {dim: abs(step) for dim, step in steps.items() if step and lengths[dim[0]][dim[1]] > 1}
            if moving:
                contiguous[name] = min(moving, key=moving.__getitem__)[0]
        return Costs(self.shapes, self.scalars, self.target, contiguous)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Request) and self.key == other.key


@lru_cache(maxsize=1024)
def _plan(request: _Request) -> Plan:
    costs = request.costs
    groups = partition(optimised(request.program, costs), costs)
    nests = lower(groups, request.shapes, request.scalars, request.steps)
    return plan(nests, request.scalars, request.misalignment, request.schedule, request.target)


@lru_cache(maxsize=1024)
def _host_integers(program: BoundSpec) -> list[Any]:
    """The integers that the host works out, whose values lowering relies on."""
    reducers = (node.how for node in program.nodes if isinstance(node, RowOp))
    rules = [rule for reducer in reducers if isinstance(reducer, Reducer) for rule in reducer.rules]
    nodes = walk([*(output.value for output in program.outputs.values()), *rules], lambda node: node.uniform)
    return [node for node in nodes if node.uniform and not node.dtype.is_float]
