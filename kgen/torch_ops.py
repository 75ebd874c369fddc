"""An op as a PyTorch custom op: a schema, shapes for tracing, and a backward."""

import hashlib
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from functools import cache
from itertools import count
from typing import Any

import torch

from kgen.call import Call, bound_arguments, resolve
from kgen.dtypes import named
from kgen.emit.names import identifier
from kgen.errors import CallError, Error
from kgen.ir.nodes import Apply, Node, Size, walk
from kgen.lang.parse import listed
from kgen.op import Op
from kgen.runtime.arrays import phantom

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "minimum": torch.sym_min,
    "maximum": torch.sym_max,
}
_registered: set[str] = set()


@cache
def custom_op(op: Op, backward: Callable[..., Any] | None) -> Any:
    names = [name for name in op.__signature__.parameters if name != "out"]

    def forward(*args: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            return _returned(op.unpack(op(**_given(names, args, keywords))))

    custom = torch.library.custom_op(_unique_name(op, backward), forward, mutates_args=(), schema=_schema(op))
    custom.register_fake(
        lambda *args, **keywords: _returned(_fake_outputs(op, _given(names, args, keywords)))
    )
    if backward:
        _register_backward(custom, op, names, backward)
    return custom


def _given(names: list[str], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """By name. PyTorch passes None for what was left out, but for `axis` that means all dimensions."""
    values = dict(zip(names, args, strict=False), **keywords)
    return {name: value for name, value in values.items() if value is not None or name == "axis"}


def _returned(outputs: list[Any]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _unique_name(op: Op, backward: object) -> str:
    """PyTorch's compile caches know an op by its name, so that changes with what it computes."""
    code = getattr(backward, "__code__", None)
    behind = (
        backward.spec.keys
        if isinstance(backward, Op)
        else code and (code.co_code, code.co_names, code.co_consts)
    )
    stem = (
        f"kgen::{identifier(op.name)}_{hashlib.sha256(repr((op.spec.keys, behind)).encode()).hexdigest()[:8]}"
    )
    name = next(name for n in count() if (name := stem + f"_{n}" * (n > 0)) not in _registered)
    _registered.add(name)
    return name


def _schema(op: Op) -> str:
    spec, parameters = op.spec, []
    if not spec.inputs or not all(name.isascii() for name in op.__signature__.parameters):
        raise Error(f"{op.name}: a PyTorch op needs an input, and ASCII names for its arguments.")
    optional = False
    for name, tensor in spec.inputs.items():
        optional |= tensor.optional
        parameters.append(f"Tensor? {name}=None" if optional else f"Tensor {name}")
    for name, param in spec.params.items():
        default = param.default
        kind = (
            f"{type(default[0]).__name__}[{len(default)}]"
            if isinstance(default, tuple)
            else type(default).__name__
        )
        parameters.append(f"{kind}? {name}=None")
    parameters += [f"ScalarType? {name}=None" for name in spec.free_types]
    if spec.axis:
        # `int[1]` also takes a bare integer, but an optional one cannot have a list as its default.
        axes = spec.axis.default
        single = axes is None or len(axes) == 1
        parameters.append(f"int[1]? axis={axes and axes[0]}" if single else f"int[1] axis={list(axes or ())}")
    parameters += ["bool? keepdims=None"] * spec.takes_keepdims
    results = ", ".join(["Tensor"] * len(spec.outputs))
    return f"({', '.join(parameters)}) -> {f'({results})' if len(spec.outputs) > 1 else results}"


def _fake_outputs(op: Op, arguments: Mapping[str, Any]) -> list[Any]:
    """Checks the call on example lengths, and gives outputs whose lengths are still symbols."""

    def example(length: Any) -> int:
        return length if isinstance(length, int) else int(length.node.hint or 2)

    def described(name: str, tensor: Any) -> Any:
        if not (dtype := named(tensor.dtype)):
            raise CallError(f"{op.name}: `{name}` has the dtype {tensor.dtype}, which kgen does not take.")
        return phantom(dtype.numpy, tuple(map(example, tensor.shape)))

    tensors = {name: arguments[name] for name in op.spec.inputs if name in arguments}
    call = resolve(op.spec, (), {**arguments, **{name: described(name, t) for name, t in tensors.items()}})
    lengths = {(axis, i): n for axis, own in call.shapes.lengths.items() for i, n in enumerate(own)}
    given = {
        dim: n
        for name, t in tensors.items()
        for dim, n in zip(call.shapes.dims[name], t.shape, strict=True)
        if dim
    }
    lengths |= given
    # A length may be made of others in any order, and none of itself.
    for _ in call.program.sizes:
        for axis, node in call.program.sizes.items():
            if (axis, 0) not in given and len(call.shapes.lengths[axis]) == 1:
                lengths[axis, 0] = _symbolic(node, call, lengths)
    like = next(iter(tensors.values()))
    return [
        like.new_empty(
            [lengths[dim] if dim else 1 for dim in call.shapes.dims[name]],
            dtype=getattr(torch, output.dtype.name),
        )
        for name, output in call.program.outputs.items()
    ]


def _symbolic(node: Node, call: Call, lengths: Mapping[tuple[str, int], Any]) -> Any:
    if isinstance(node, Size):
        return math.prod(n for (axis, _), n in lengths.items() if axis == node.axis)
    sizes = [part for part in walk([node]) if isinstance(part, Size)]
    if sizes and isinstance(node, Apply) and node.function.name in _SYMBOLIC:
        return _SYMBOLIC[node.function.name](*(_symbolic(arg, call, lengths) for arg in node.args))
    for size in sizes:
        int(_symbolic(size, call, lengths))  # This makes PyTorch trace again when the length changes.
    return call.scalars.value(node)


def _register_backward(custom: Any, op: Op, names: list[str], backward: Callable[..., Any]) -> None:
    spec, parameters = op.spec, inspect.signature(backward).parameters
    known = [*names, *spec.outputs, *(f"grad_{name}" for name in spec.outputs)]
    wanted = [name for name in parameters if name in known]
    for name, parameter in parameters.items():
        if name not in known and parameter.default is parameter.empty:
            raise Error(
                f"{op.name}: the backward takes `{name}`, but it can be given only {', '.join(known)}."
            )
    fields = list(backward.spec.outputs) if isinstance(backward, Op) else []
    function = backward.as_torch() if isinstance(backward, Op) else backward

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given = _given(names, inputs, {})
        values = bound_arguments(spec, (), given) | dict(zip(spec.outputs, listed(output), strict=True))
        ctx.saved = [name for name in wanted if isinstance(values.get(name), torch.Tensor)]
        ctx.others = {name: values[name] for name in wanted if name in values and name not in ctx.saved}
        ctx.save_for_backward(*(values[name] for name in ctx.saved))

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        values = ctx.others | dict(zip(ctx.saved, ctx.saved_tensors, strict=True))
        values |= {f"grad_{name}": grad for name, grad in zip(spec.outputs, grads, strict=True)}
        if fields:
            values |= {
                n: getattr(torch, values[n]) for n in spec.free_types if isinstance(values.get(n), str)
            }
        result = function(**{name: values[name] for name in wanted})
        labels = [field.removeprefix("grad_") for field in getattr(result, "_fields", fields)]
        by_name = dict(
            zip(
                labels if labels and set(labels) <= set(spec.inputs) else spec.inputs,
                listed(result),
                strict=False,
            )
        )
        needed = dict(zip(names, ctx.needs_input_grad, strict=False))
        for name in spec.inputs:
            if needed.get(name) and name not in by_name:
                raise Error(f"{op.name}: `{name}` needs a gradient, and the backward gives none for it.")
        return tuple(
            by_name[name] if name in spec.inputs and needs else None for name, needs in needed.items()
        )

    custom.register_autograd(differentiate, setup_context=save)
