"""The outputs of a call that PyTorch is tracing, with lengths that are still symbols."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from kgen.call import bind_call, bound_arguments, resolve
from kgen.dtypes import named
from kgen.errors import CallError
from kgen.ir.nodes import Apply, Node, Param, Size, constant, walk
from kgen.ir.scalars import Scalars
from kgen.ir.shapes import Dim
from kgen.lang.program import BoundSpec
from kgen.lang.spec import Spec
from kgen.runtime.arrays import phantom

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "minimum": torch.sym_min,
    "maximum": torch.sym_max,
}


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    """Converts a symbolic integer, or those in a list."""
    if isinstance(value, list | tuple):
        return tuple(_each(convert, item) for item in value)
    return convert(value) if isinstance(value, torch.SymInt) else value


def _example(symbol: Any) -> int:
    return int(2 if symbol.node.hint is None else symbol.node.hint)


def _sizes_without(program: BoundSpec, unread: Collection[str]) -> dict[str, Node]:
    """A default stands in for each such param, and may not suit these lengths. So no size may rest on it."""
    spec, unknown = program.spec, set(unread)
    while more := {axis for axis, size in spec.sizes.items() if size.names & unknown} - unknown:
        unknown |= more
    inputs = spec.inputs.values()
    # These must have some length, to leave one for the rest of their dimension.
    sharing = {a for t in inputs for a in t.axes} - {a for t in inputs for a in t.plain_axes}
    known = {axis: size for axis, size in program.sizes.items() if axis not in unknown}
    return known | dict.fromkeys(sharing & unknown, constant(1))


def example_arguments(spec: Spec, arguments: Mapping[str, Any], unread: Collection[str]) -> dict[str, Any]:
    """A call of phantoms, with a number for each symbol.

    `unread` names the arguments that are tensors of numbers, which nobody knows until the call runs.
    """
    examples = {name: _each(_example, value) for name, value in arguments.items() if name not in unread}
    for name, tensor in _arrays(arguments, unread).items():
        if not (dtype := named(tensor.dtype)):
            raise CallError(f"{spec.name}: `{name}` has the dtype {tensor.dtype}, which kgen does not take.")
        examples[name] = phantom(dtype.numpy, _each(_example, tensor.shape))
    for name in filter(unread.__contains__, spec.inputs):
        numbers = arguments[name]
        zero = 0.0 if numbers.is_floating_point() else False if numbers.dtype is torch.bool else 0
        examples[name] = np.full(_each(int, numbers.shape), zero).tolist()
    return examples


def _arrays(arguments: Mapping[str, Any], unread: Collection[str]) -> dict[str, Any]:
    return {name: v for name, v in arguments.items() if name not in unread and isinstance(v, torch.Tensor)}


def _gradient(
    spec: Spec, output: str, name: str, tensors: Mapping[str, Any], examples: Mapping[str, Any]
) -> Any:
    """It is like its input, or None if that is no float."""
    if name in tensors:
        return tensors[name].new_empty(tensors[name].shape) if tensors[name].is_floating_point() else None
    if examples.get(name) is None:
        return None
    found = bind_call(spec, bound_arguments(spec, (), examples)).program.outputs.get(output)
    like = next(iter(tensors.values()))
    return found and like.new_empty(np.shape(examples[name]), dtype=getattr(torch, found.dtype.name))


def fake_outputs(spec: Spec, arguments: Mapping[str, Any], unread: Collection[str]) -> list[Any]:
    tensors, examples = _arrays(arguments, unread), example_arguments(spec, arguments, unread)
    if spec.origin and spec.origin.wanted:
        return [_gradient(spec, *names, tensors, examples) for names in spec.origin.wanted.items()]
    binding = bind_call(spec, bound_arguments(spec, (), examples))
    program = binding.program
    if unread:
        shapes = replace(binding, program=replace(program, sizes=_sizes_without(program, unread))).shapes()
    else:
        shapes = resolve(spec, (), examples).shapes
    real = {name: shapes.grouped(name, dims) for name, dims in shapes.dims.items()}
    # A forward pass that keeps values has names of its own for the parts of `...`.
    namings = [shapes, resolve(spec.written, (), examples).shapes] if spec.origin else [shapes]
    given = {
        dims: length
        for naming in namings
        for name, tensor in tensors.items()
        for dims, length in zip(naming.grouped(name, naming.dims[name]), tensor.shape, strict=True)
        if dims[0] and not (spec.inputs[name].optional and dims[0][0] in program.sizes)
    }

    def total(dims: Iterable[Dim | None]) -> Any:
        dims = tuple(dims)
        return given[dims] if dims in given else math.prod(length(dim) for dim in dims if dim)

    @cache
    def length(dim: Dim) -> Any:
        axis, position = dim
        if (dim,) in given:
            return given[dim,]
        if axis in shapes.solved and (name := shapes.solved[axis][0]) in tensors:
            place = shapes.solved[axis][1]
            return tensors[name].shape[place] // total(other for other in real[name][place] if other != dim)
        if axis not in program.sizes or len(shapes.lengths[axis]) > 1:
            return shapes.lengths[axis][position]
        if spec.sizes[axis].names & set(unread):
            return torch.library.get_ctx().new_dynamic_size()
        return symbolic(program.sizes[axis])

    def symbolic(node: Node) -> Any:
        if isinstance(node, Size):
            return math.prod(length((node.axis, i)) for i in range(len(shapes.lengths[node.axis])))
        if isinstance(node, Param) and node.name in arguments and not node.dtype.is_float:
            value = arguments[node.name]
            return value[node.item or 0] if isinstance(value, list | tuple) else value
        if isinstance(node, Apply) and node.function.name in _SYMBOLIC and node.dtype.is_int:
            return _SYMBOLIC[node.function.name](*map(symbolic, node.args))
        # Each `int` makes PyTorch trace again when that number changes.
        parts = walk([node])
        sizes = {part.axis: int(symbolic(part)) for part in parts if isinstance(part, Size)}
        for part in parts:
            if isinstance(part, Param):
                _each(int, arguments.get(part.name))
        return Scalars(sizes, binding.params).value(node)

    like = next(iter(tensors.values()))
    return [
        like.new_empty([*map(total, real[name])], dtype=getattr(torch, output.dtype.name))
        for name, output in program.outputs.items()
    ]
