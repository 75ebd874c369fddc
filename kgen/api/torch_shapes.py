"""The outputs of a call that PyTorch is tracing, with lengths that are still symbols."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from kgen.call import bind_call, bound_arguments, resolve
from kgen.dtypes import named
from kgen.errors import CallError
from kgen.ir.nodes import Apply, Node, Param, Size, walk
from kgen.ir.scalars import Scalars
from kgen.ir.shapes import Dim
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


def fake_outputs(spec: Spec, arguments: Mapping[str, Any], unread: Collection[str]) -> list[Any]:
    """`unread` names the arguments that are tensors of numbers, which nobody knows until the call runs."""
    tensors = {n: v for n, v in arguments.items() if n not in unread and isinstance(v, torch.Tensor)}
    examples = {name: _each(_example, value) for name, value in arguments.items() if name not in unread}
    for name, tensor in tensors.items():
        if not (dtype := named(tensor.dtype)):
            raise CallError(f"{spec.name}: `{name}` has the dtype {tensor.dtype}, which kgen does not take.")
        examples[name] = phantom(dtype.numpy, _each(_example, tensor.shape))
    for name in spec.inputs.keys() & unread:
        zero = (
            0.0
            if arguments[name].is_floating_point()
            else False
            if arguments[name].dtype is torch.bool
            else 0
        )
        examples[name] = np.full(_each(int, arguments[name].shape), zero).tolist()
    binding = bind_call(spec, bound_arguments(spec, (), examples))
    program = binding.program
    if unread:
        # A default stands in for each such param, and may not suit these lengths.
        shapes = replace(binding, program=replace(program, sizes={})).shapes()
    else:
        shapes = resolve(spec, (), examples).shapes
    given = {
        dim: length
        for name, tensor in tensors.items()
        for dim, length in zip(shapes.dims[name], tensor.shape, strict=True)
        if dim and not (spec.inputs[name].optional and dim[0] in program.sizes)
    }

    @cache
    def length(dim: Dim) -> Any:
        axis, position = dim
        if dim in given:
            return given[dim]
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
        like.new_empty(
            [length(dim) if dim else 1 for dim in shapes.dims[name]], dtype=getattr(torch, output.dtype.name)
        )
        for name, output in program.outputs.items()
    ]
