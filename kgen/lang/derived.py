"""Specs that are made from other specs: a gradient's, and the two that share values under autograd."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from kgen.dtypes import DTYPES
from kgen.errors import CallError, did_you_mean
from kgen.lang.spec import Kept, Origin, Spec, Tensor


def backward_spec(spec: Spec, wrt: str | Iterable[str] | None = None) -> Spec:
    floats = [name for name, tensor in spec.inputs.items() if _may_be_float(spec, tensor.type)]
    if isinstance(wrt, str) or not isinstance(wrt, Iterable):
        wrt = floats if wrt is None else [wrt]
    names = list(wrt)
    for name in names:
        if not isinstance(name, str) or name not in spec.inputs:
            hint = did_you_mean(str(name), spec.inputs) or f" The inputs are: {', '.join(spec.inputs)}."
            raise CallError(f"{spec.name}: `wrt` takes the names of inputs, but got {name!r}.{hint}")
        if name not in floats:
            raise CallError(f"{spec.name}: `{name}` is never a float, so it has no gradient.")
    if not names:
        cause = "`wrt` names no input" if floats else "no input is a float"
        raise CallError(f"{spec.name}: {cause}, so there is no gradient.")
    return _backward_spec(spec, tuple(dict.fromkeys(names)))


@lru_cache(maxsize=1024)
def _backward_spec(spec: Spec, wrt: tuple[str, ...]) -> Spec:
    taken = {*spec.inputs, *spec.params, *spec.types, *spec.axes, *spec.written.outputs}

    def named(name: str) -> str:
        while (name := f"grad_{name}") in taken:
            pass
        taken.add(name)
        return name

    given = {name: named(name) for name, tensor in spec.outputs.items() if _may_be_float(spec, tensor.type)}
    wanted = {named(name): name for name in wrt}
    return replace(
        spec,
        name=f"{spec.name}_backward",
        doc=f"The gradient of `{spec.name}` with respect to {', '.join(f'`{name}`' for name in wrt)}.",
        inputs={
            **spec.inputs,
            **{grad: replace(spec.outputs[name], default=0) for name, grad in given.items()},
        },
        outputs={grad: replace(spec.inputs[name], default=None) for grad, name in wanted.items()},
        updates={},
        origin=Origin(spec, given, wanted),
    )


@lru_cache(maxsize=1024)
def sharing_specs(backward: Spec, kept: tuple[Kept, ...]) -> tuple[Spec, Spec]:
    """A forward pass that gives these values too, and a backward pass that takes them."""
    assert backward.origin
    forward = backward.origin.of
    tensors = {own.name: forward.outputs.get(own.name) or _declared(own.dtype.name, own.axes) for own in kept}
    reader = replace(
        backward, inputs={**backward.inputs, **tensors}, origin=replace(backward.origin, kept=kept)
    )
    if tensors.keys() <= forward.outputs.keys():
        return forward, reader
    return replace(forward, outputs={**forward.outputs, **tensors}, origin=Origin(forward, kept=kept)), reader


def _declared(dtype: str, axes: Sequence[str]) -> Tensor:
    return Tensor(dtype, tuple((axis,) for axis in axes))


def _may_be_float(spec: Spec, name: str) -> bool:
    if derived := spec.derived_types.get(name):
        options = spec.types.get(derived.of) or DTYPES.values()
        results = {next((to for dtypes, to in derived.cases if own in dtypes), own.name) for own in options}
        return any(_may_be_float(spec, result) for result in results)
    return any(dtype.is_float for dtype in spec.types.get(name) or [DTYPES[name]])
