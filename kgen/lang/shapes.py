"""Matches the shapes of a call's arrays to the spec's axes."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from kgen.errors import CallError
from kgen.ir.nodes import BATCH, Apply, Size, is_call, walk
from kgen.ir.scalars import ParamValue, Scalars
from kgen.ir.shapes import Dim, Shape, Shapes
from kgen.lang.program import BoundSpec
from kgen.lang.spec import Spec


class WrongLength(CallError):
    """An input's axis does not have the length that [sizes] gives it."""

    def __init__(self, message: str, axis: str = "", length: int = 0) -> None:
        super().__init__(message)
        self.axis, self.length = axis, length


def match_shapes(
    program: BoundSpec,
    given: Mapping[str, Shape | None],
    params: Mapping[str, ParamValue],
    axis: tuple[int, ...] | None,
    keepdims: bool,
) -> Shapes:
    """`given` has None for a Python number, which stands for any shape."""
    spec = program.spec
    arrays = {name: shape for name, shape in given.items() if shape is not None}
    placed = _placement(spec, arrays, axis)
    own = {name: _own_dims(spec, name, shape, placed) for name, shape in arrays.items()}
    batch = _broadcast_batches(spec, arrays, own)
    found, owners = _named_lengths(spec, arrays, own)
    counts = dict.fromkeys(spec.axes, 1) | ({spec.axis.name: sum(placed)} if spec.axis else {})
    lengths = {
        axis: tuple(found.get((axis, i), 1) for i in range(count)) for axis, count in counts.items()
    } | {BATCH: batch}
    _apply_sizes(program, params, lengths, owners)

    def resolve(dim: Dim, length: int) -> Dim | None:
        axis, position = dim[0], dim[1] % len(lengths[dim[0]])
        return (axis, position) if lengths[axis][position] == length else None

    dims: dict[str, tuple[Dim | None, ...]] = dict.fromkeys(given, ())
    dims |= {name: tuple(map(resolve, own[name], shape)) for name, shape in arrays.items()}
    for name, output in spec.outputs.items():
        dims[name] = _output_dims(spec, output.axes, lengths, placed, keepdims)
    return Shapes(lengths, dims)


def _is_placed(spec: Spec, axes: tuple[str, ...]) -> bool:
    return spec.axis is not None and axes == (BATCH, spec.axis.name)


def _placement(spec: Spec, arrays: Mapping[str, Shape], axis: tuple[int, ...] | None) -> list[bool]:
    """For each dimension of the inputs that `axis=` applies to, whether it was picked."""
    if spec.axis is None:
        return []
    ranks = {n: len(shape) for n, shape in arrays.items() if _is_placed(spec, spec.inputs[n].axes)}
    rank = max(ranks.values(), default=0)
    if axis is None:
        return [True] * rank
    for position in axis:
        if not -rank <= position < rank:
            name = max(ranks, key=ranks.__getitem__, default="the input")
            raise CallError(f"{spec.name}: `axis` is {position}, but `{name}` has {rank} dimensions.")
    picked = {position % rank for position in axis}
    if len(picked) < len(axis):
        raise CallError(f"{spec.name}: `axis` is {axis}, which names a dimension twice.")
    return [position in picked for position in range(rank)]


def _own_dims(spec: Spec, name: str, shape: Shape, placed: list[bool]) -> list[Dim]:
    """An input's dimensions. Those of `...` count from the end, since batches align there."""
    tensor = spec.inputs[name]
    movable = spec.axis.name if spec.axis else None
    dims: list[Dim] = []
    if _is_placed(spec, tensor.axes):
        for i, picked in enumerate(placed):
            dims.append((tensor.axes[1], sum(placed[:i])) if picked else (BATCH, -placed[i:].count(False)))
        needed = len(placed) - placed.index(True) if any(placed) else 0
    else:
        counts = {axis: sum(placed) if axis == movable else 1 for axis in tensor.axes if axis != BATCH}
        needed = sum(counts.values())
        for axis in tensor.axes:
            positions = range(needed - len(shape), 0) if axis == BATCH else range(counts[axis])
            dims += [(axis, position) for position in positions]
    if len(shape) > len(dims) or (len(shape) < needed and not tensor.optional):
        bound = "at least " if BATCH in tensor.axes else "at most " if tensor.optional else ""
        raise CallError(
            f"{spec.name}: `{name}` is declared {tensor}, so it takes {bound}{needed} "
            f"dimension{'s' * (needed != 1)}, but got {len(shape)}: shape {shape}."
        )
    return dims[len(dims) - len(shape) :]


def _broadcast_batches(spec: Spec, arrays: Mapping[str, Shape], own: Mapping[str, list[Dim]]) -> Shape:
    batch: Shape = ()
    for name, shape in arrays.items():
        part = tuple(length for dim, length in zip(own[name], shape, strict=True) if dim[0] == BATCH)
        try:
            batch = np.broadcast_shapes(batch, part)
        except ValueError:
            raise CallError(
                f"{spec.name}: `{name}` needs batch dimensions that broadcast with {batch}, "
                f"but got {part}: shape {shape}."
            ) from None
    return batch


def _named_lengths(
    spec: Spec, arrays: Mapping[str, Shape], own: Mapping[str, list[Dim]]
) -> tuple[dict[Dim, int], dict[str, str]]:
    found: dict[Dim, int] = {}
    owners: dict[str, str] = {}
    for name in sorted(arrays, key=lambda name: spec.inputs[name].optional):
        for dim, length in zip(own[name], arrays[name], strict=True):
            if dim[0] == BATCH or (length == 1 and spec.inputs[name].optional):
                continue
            owner = owners.setdefault(dim[0], name)
            if found.setdefault(dim, length) != length:
                raise CallError(
                    f"{spec.name}: `{name}` needs length {found[dim]} along `{dim[0]}`, as `{owner}` "
                    f"has, but got {length}: shape {arrays[name]}."
                )
    return found, owners


def _apply_sizes(
    program: BoundSpec,
    params: Mapping[str, ParamValue],
    lengths: dict[str, Shape],
    owners: Mapping[str, str],
) -> None:
    spec = program.spec
    pending = dict(program.sizes)
    while pending:
        unknown = pending.keys() - owners.keys()
        for axis, node in pending.items():  # noqa: B007
            if not any(isinstance(n, Size) and n.axis in unknown for n in walk([node])):
                break
        else:
            raise (spec.site / "sizes").error(f"the lengths of {sorted(unknown)} depend on each other.")
        del pending[axis]
        scalars = Scalars({name: math.prod(shape) for name, shape in lengths.items()}, params)
        rule = f"`{axis} = {spec.sizes[axis].text}`"
        for part in walk([node]):
            divides = is_call(part, "floor_divide", "remainder", "divide")
            if isinstance(part, Apply) and divides and scalars.value(part.args[1]) == 0:
                raise CallError(f"{spec.name}: {rule} divides by zero, with {describe(scalars, unknown)}.")
        length = int(scalars.value(node))
        if length < 0:
            raise CallError(f"{spec.name}: {rule} gives {length}, with {describe(scalars, unknown)}.")
        if axis in owners and length != scalars.sizes[axis]:
            raise WrongLength(
                f"{spec.name}: `{owners[axis]}` needs length {length} along `{axis}`, by {rule}, "
                f"but got {scalars.sizes[axis]}.",
                axis,
                length,
            )
        if axis not in owners and length != scalars.sizes[axis]:
            lengths[axis] = (*lengths[axis][1:], length)


def describe(scalars: Scalars, unknown: Collection[str] = ()) -> str:
    sizes = [f"size({axis}) = {n}" for axis, n in scalars.sizes.items() if axis not in (BATCH, *unknown)]
    return ", ".join([*sizes, *(f"{name} = {value}" for name, value in scalars.params.items())])


def _output_dims(
    spec: Spec, axes: tuple[str, ...], lengths: Mapping[str, Shape], placed: list[bool], keepdims: bool
) -> tuple[Dim | None, ...]:
    def dims_of(axis: str) -> list[Dim | None]:
        return [(axis, position) for position in range(len(lengths[axis]))]

    def interleaved(picked: list[Dim | None]) -> list[Dim | None]:
        batch = dims_of(BATCH)
        layout = [False] * (len(batch) - placed.count(False)) + placed
        return [(picked if is_picked else batch).pop(0) for is_picked in layout]

    if spec.axis and _is_placed(spec, axes):
        return tuple(interleaved(dims_of(spec.axis.name)))
    if len(axes) == 2 and axes[0] == BATCH and axes[1] in spec.stand_ins:
        dims = interleaved([(axes[1], 0), *[None] * sum(placed)])
        return tuple(dict.fromkeys([*filter(None, dims), (axes[1], 0)]))
    kept = keepdims and spec.axis is not None and spec.axis.name not in axes
    return tuple(
        dim
        for axis in axes
        for dim in (interleaved([None] * sum(placed)) if kept and axis == BATCH else dims_of(axis))
    )
