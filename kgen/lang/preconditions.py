"""What must hold for a call's sizes and params before anything runs."""

import math
from collections.abc import Mapping

import numpy as np

from kgen.errors import CallError
from kgen.ir.nodes import At, Index, Node, Ordering, Put, RowOp, Scan, is_call, walk
from kgen.ir.orders import MAX_ORDERED
from kgen.ir.ranges import Range, hull, range_of, within
from kgen.ir.reductions import BUILTINS
from kgen.ir.scalars import Scalars
from kgen.lang.powers import NEGATIVE_EXPONENT
from kgen.lang.program import BoundSpec
from kgen.lang.shapes import WrongLength, describe

# An index that interval arithmetic cannot clear is tried at every point, up to this many.
MAX_ENUMERATED = 1 << 26

_Region = Mapping[str, Range]


def check_preconditions(program: BoundSpec, scalars: Scalars) -> None:
    """A derived spec has none of its own."""
    if program.source:
        return
    spec = program.spec
    for exponent in program.exponents:
        if (value := scalars.value(exponent)) < 0:
            raise CallError(f"{spec.name}: {NEGATIVE_EXPONENT}, but got {value}, with {describe(scalars)}.")
    for expression, condition in zip(spec.require, program.require, strict=True):
        if not scalars.value(condition):
            raise CallError(f"{spec.name}: requires `{expression.text}`, but got {describe(scalars)}.")
    for length in program.lengths:
        if (needed := scalars.integer(length.value)) != (size := scalars.sizes[length.axis]):
            raise WrongLength(
                f"{spec.name}: {length.cause} needs length {needed} along `{length.axis}`, but got {size}.",
                {length.axis: needed},
            )
    for fill in program.fills:
        if not fill.held.holds(value := scalars.value(fill.value)):
            raise CallError(f"{spec.name}: `{fill.keyword}=` is {value}, which {fill.held} cannot hold.")
    for node in program.nodes:
        if isinstance(node, RowOp):
            _check_row(spec.name, node, scalars)
    _check_index_outputs(program, scalars)
    _check_indices(program, scalars)


def _check_row(name: str, node: RowOp, scalars: Scalars) -> None:
    count, wanted = (math.prod(scalars.sizes[axis] for axis in axes) for axes in (node.over, node.into))
    picks = isinstance(node.how, str) and BUILTINS[node.how].picks and not isinstance(node, Scan)
    along = ", ".join(node.over)
    if picks and node.empty is None and wanted > count:
        needs = f"`top` needs {wanted} elements" if node.into else f"`{node.how}` needs an element"
        raise CallError(f"{name}: {needs}, but `{along}` has length {count}.")
    if isinstance(node, Ordering) and count > MAX_ORDERED:
        raise CallError(
            f"{name}: a row to be ordered may have {MAX_ORDERED:,} elements, but `{along}` has {count:,}."
        )


def _check_index_outputs(program: BoundSpec, scalars: Scalars) -> None:
    for name, output in program.outputs.items():
        dtype = output.dtype
        choices = walk([output.value], lambda node: not is_call(node, "where"))
        branches = (arg for node in choices if is_call(node, "where") for arg in node.children[1:])
        for node in (output.value, *branches):
            needed: list[int] = []
            if isinstance(node, Index):
                needed = [max(scalars.sizes[node.axis] - 1, 0)]
            elif isinstance(node, RowOp) and node.gives_index:
                count = math.prod(scalars.sizes[axis] for axis in node.over)
                needed = [max(count - 1, 0)]
                if node.empty is not None and node.empty.uniform and (node.where or node.into or not count):
                    needed.append(scalars.integer(node.empty))
            for index in needed:
                if not within((index, index), dtype.exact_integers):
                    raise CallError(
                        f"{program.spec.name}: `{name}` is {dtype}, which cannot hold the index {index}."
                    )


def _check_indices(program: BoundSpec, scalars: Scalars) -> None:
    """Follows the region that is read of each value, from the outputs down, through each `.at`."""
    if not any(isinstance(node, At) for node in program.nodes):
        return
    whole = {axis: (0, size - 1) for axis, size in scalars.sizes.items()}
    regions: dict[Node, _Region] = {}

    def read(node: Node, region: _Region) -> None:
        if all(low <= high for low, high in region.values()):
            mine = {axis: region[axis] for axis in node.axes}
            before = regions.get(node, mine)
            regions[node] = {axis: hull(mine[axis], before[axis]) for axis in mine}

    for output in program.outputs.values():
        read(output.value, {axis: whole[axis] for axis in output.axes})
    for node in reversed(program.nodes):
        if node not in regions:
            continue
        region = dict(regions[node])
        if isinstance(node, At):
            moved = {
                axis: _reach(program, node, axis, region, scalars) if axis in node.along else region[axis]
                for axis in {*node.along, *node.value.axes}
            }
            read(node.value, moved)
            for child in node.children[1:]:
                read(child, region)
        elif isinstance(node, Put):
            read(node.value, {axis: whole[axis] for axis in node.axes})
            for child in node.children[1:]:
                read(child, {axis: whole[axis] for axis in (*node.kept, *node.over)})
        elif isinstance(node, RowOp):
            for child in node.children:
                inside = child is not node.empty or child in node.args
                read(child, region | {axis: whole[axis] for axis in node.over if inside})
        else:
            for child in node.children:
                read(child, region)


def _reach(program: BoundSpec, at: At, axis: str, region: _Region, scalars: Scalars) -> Range:
    """The part of an axis that an `.at` reads. Raises if that goes outside and may not."""
    index, size = at.indices[at.along.index(axis)], scalars.sizes[axis]
    valid = (0, size - 1)
    name = program.spec.name
    if isinstance(at.outside, str) and size == 0:
        raise CallError(f"{name}: outside={at.outside!r} needs an element, but `{axis}` has length 0.")
    if at.outside is not None:
        return valid
    ranges: dict[Node, Range] = {}
    for node in walk([index], lambda node: node.uniform):
        if node.uniform and not node.dtype.is_float:
            ranges[node] = (scalars.integer(node),) * 2
        else:
            ranges[node] = (
                region[node.axis] if isinstance(node, Index) else range_of(node, ranges.__getitem__)
            )
    reach = ranges[index]
    spans = {a: (region[a][0], region[a][1] + 1) for a in index.axes}
    if not within(reach, valid) and math.prod(end - low for low, end in spans.values()) <= MAX_ENUMERATED:
        grid = np.ix_(*(np.arange(int(low), int(end)) for low, end in spans.values()))
        values = scalars.array(index, dict(zip(spans, grid, strict=True)))
        reach = int(values.min()), int(values.max())
    if not within(reach, valid):
        raise CallError(
            f"{name}: `.at` reads `{axis}` from {reach[0]} to {reach[1]}, but its length is {size}. "
            "Give the `.at` an `outside=`, or change the sizes."
        )
    return reach
