"""A spec as a PyTorch custom op: a name, a schema, a kernel and a backward."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from typing import Any

import torch

from kgen.api.caller import Caller
from kgen.api.torch_shapes import fake_outputs
from kgen.call import bound_arguments, signature
from kgen.emit.names import identifier
from kgen.errors import Error
from kgen.lang.parse import listed
from kgen.lang.spec import Spec
from kgen.runtime.exchange import python_value

_registered: set[str] = set()


@dataclass(frozen=True)
class Passing:
    """The arguments that an op takes in another form than usual, since a schema gives each only one type."""

    # Numbers and lists that come in a tensor, which is read when the call runs.
    in_tensors: frozenset[str] = frozenset()
    # Inputs that are numbers or lists, and come as JSON.
    in_text: frozenset[str] = frozenset()
    # It updates no input, and gives new tensors instead. Only such an op can have a backward.
    is_pure: bool = False


@dataclass(frozen=True)
class Backward:
    function: Callable[..., Any]
    signature: inspect.Signature
    # If it is an op.
    spec: Spec | None = None

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> "Backward":
        return cls(function, inspect.signature(function))


@lru_cache(maxsize=1024)
def names_of(spec: Spec) -> tuple[str, ...]:
    return tuple(name for name in signature(spec).parameters if name != "out")


def register(kind: type, spec: Spec, backward: Backward | None, passing: Passing) -> Any:
    """A new custom op, of a subclass of PyTorch's `CustomOpDef`."""
    spec = replace(spec, updates={}) if passing.is_pure else spec
    names, caller = names_of(spec), Caller(spec)
    read_inputs = passing.in_tensors & spec.inputs.keys()

    def given(args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """By name. PyTorch passes None for what was left out, but for `axis` that means all dimensions."""
        values = dict(zip(names, args, strict=False), **keywords)
        for name in passing.in_text:
            values[name] = json.loads(values[name])
        return {name: value for name, value in values.items() if value is not None or name == "axis"}

    def forward(*args: Any, **keywords: Any) -> Any:
        values, tracking = given(args, keywords), torch.is_grad_enabled()
        for name in read_inputs:
            values[name] = python_value(spec.name, name, values[name])
        torch._C._set_grad_enabled(False)  # `no_grad` takes a tenth of a small call.
        try:
            return _returned(spec, caller.unpack(caller(**values)))
        finally:
            torch._C._set_grad_enabled(tracking)

    def fake(*args: Any, **keywords: Any) -> Any:
        return _returned(spec, fake_outputs(spec, given(args, keywords), passing.in_tensors))

    # A CUDA graph would replay the numbers that were read while it was captured.
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    options = {"tags": [unsafe]} if passing.in_tensors and unsafe is not None else {}
    custom = kind("kgen", _unique_name(spec, backward, passing), _schema(spec, passing), forward, **options)
    custom.register_kernel(None)(forward)
    custom.register_fake(fake)
    if backward and not spec.updates:
        _register_backward(custom, spec, given, backward)
    return custom


def _returned(spec: Spec, outputs: list[Any]) -> Any:
    """A custom op may not return an input, so it leaves out those that it updates."""
    if spec.updates:
        outputs = [new for name, new in zip(spec.outputs, outputs, strict=True) if name not in spec.updates]
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def _unique_name(spec: Spec, backward: Backward | None, passing: Passing) -> str:
    """PyTorch's compile caches know an op by its name, so that changes with what it computes."""
    code = getattr(backward and backward.function, "__code__", None)
    behind = (
        backward.spec.keys
        if backward and backward.spec
        else code and (code.co_code, code.co_names, code.co_consts)
    )
    whole = repr((spec.keys, [*spec.updates], behind, sorted(passing.in_tensors), sorted(passing.in_text)))
    stem = f"{identifier(spec.name)}_{hashlib.sha256(whole.encode()).hexdigest()[:8]}"
    name = next(name for n in count() if (name := stem + f"_{n}" * (n > 0)) not in _registered)
    _registered.add(name)
    return name


def _schema(spec: Spec, passing: Passing) -> str:
    if not spec.inputs or not all(name.isascii() for name in names_of(spec)):
        raise Error(f"{spec.name}: a PyTorch op needs an input, and ASCII names for its arguments.")
    optional, parameters = False, []
    for place, (name, tensor) in enumerate(spec.inputs.items()):
        optional |= tensor.optional
        kind = "str" if name in passing.in_text else "Tensor"
        kind += f"(a{place}!)" * (name in spec.updates.values())
        parameters.append(f"{kind}? {name}=None" if optional else f"{kind} {name}")
    for name, param in spec.params.items():
        items = listed(param.default)
        kind = "SymInt" if type(items[0]) is int else type(items[0]).__name__
        kind += f"[{len(items)}]" * isinstance(param.default, tuple)
        parameters.append(f"{'Tensor' if name in passing.in_tensors else kind}? {name}=None")
    parameters += [f"ScalarType? {name}=None" for name in spec.free_types]
    if spec.axis:
        # `int[1]` also takes a bare integer, but an optional one cannot have a list as its default.
        axes = spec.axis.default
        single = axes is None or len(axes) == 1
        parameters.append(f"int[1]? axis={axes and axes[0]}" if single else f"int[1] axis={list(axes or ())}")
    parameters += ["bool? keepdims=None"] * spec.takes_keepdims
    results = ", ".join(["Tensor"] * (count := len(spec.outputs) - len(spec.updates)))
    return f"({', '.join(parameters)}) -> {results if count == 1 else f'({results})'}"


def _register_backward(
    custom: Any, spec: Spec, given: Callable[..., dict[str, Any]], backward: Backward
) -> None:
    names, parameters = names_of(spec), backward.signature.parameters
    known = [*names, *spec.outputs, *(f"grad_{name}" for name in spec.outputs)]
    wanted = [name for name in parameters if name in known]
    for name, parameter in parameters.items():
        if name not in known and parameter.default is parameter.empty:
            raise Error(
                f"{spec.name}: the backward takes `{name}`, but it can be given only {', '.join(known)}."
            )
    fields = list(backward.spec.outputs) if backward.spec else []

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = bound_arguments(spec, (), given(inputs, {}))
        values |= dict(zip(spec.outputs, listed(output), strict=True))
        ctx.saved = [name for name in wanted if isinstance(values.get(name), torch.Tensor)]
        ctx.others = {name: values[name] for name in wanted if name in values and name not in ctx.saved}
        ctx.save_for_backward(*(values[name] for name in ctx.saved))

    def differentiate(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        values = ctx.others | dict(zip(ctx.saved, ctx.saved_tensors, strict=True))
        values |= {f"grad_{name}": grad for name, grad in zip(spec.outputs, grads, strict=True)}
        result = backward.function(**{name: values[name] for name in wanted})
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
                raise Error(f"{spec.name}: `{name}` needs a gradient, and the backward gives none for it.")
        return tuple(
            by_name[name] if name in spec.inputs and needs else None for name, needs in needed.items()
        )

    custom.register_autograd(differentiate, setup_context=save)
