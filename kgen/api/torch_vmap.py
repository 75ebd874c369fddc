"""A custom op under `vmap`: one call, with the examples along `...`, or else a call for each."""

import ast
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

import torch

from kgen.api.saving import gradients_of, seeds_of
from kgen.api.torch_ops import Operator
from kgen.ir.nodes import BATCH
from kgen.lang.parse import listed
from kgen.lang.spec import Spec


def mapped(operator: Operator, info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Any, Any]:
    """The outputs, and where each has its examples."""
    spec, values = operator.spec, dict(zip(operator.names, args, strict=False))
    varying = {
        name: values[name].movedim(dim, 0)
        for name, dim in zip(operator.names, dims, strict=False)
        if isinstance(dim, int)
    }
    passed = operator.passing.in_text | operator.passing.in_tensors
    if _is_one_call(spec, varying, passed):
        outputs = _together(operator.call, spec, values, varying, info.batch_size)
    else:
        examples = ({name: tensor[i] for name, tensor in varying.items()} for i in range(info.batch_size))
        results = [operator.call(values | example) for example in examples]
        outputs = [None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True)]
    places = [None if output is None else 0 for output in outputs]
    return (tuple(outputs), tuple(places)) if len(outputs) > 1 else (outputs[0], places[0])


@lru_cache(maxsize=1024)
def _shaped_like(spec: Spec) -> Mapping[str, str]:
    """For each array of a spec, the written spec's that has its shape. Extra kept ones have none."""
    if spec.origin is None:
        return {name: name for name in (*spec.inputs, *spec.outputs)}
    below = _shaped_like(spec.origin.of)
    gradients = {**seeds_of(spec), **gradients_of(spec)}
    return {**below, **{gradient: below[name] for name, gradient in gradients.items() if name in below}}


@lru_cache(maxsize=1024)
def _batched(spec: Spec) -> frozenset[str]:
    """A written spec's arrays that start with `...`, unless it is elsewhere or an expression names it."""
    arrays = {**spec.inputs, **spec.outputs}
    batched = frozenset(name for name, array in arrays.items() if BATCH in array.axes)
    lines = [*spec.compute.values(), *spec.functions.values(), *spec.sizes.values(), *spec.require]
    nodes = (node for line in lines for node in ast.walk(line.tree))
    is_named = any(isinstance(node, ast.Constant) and node.value is ... for node in nodes)
    leads = all(arrays[name].dimensions[0] == (BATCH,) for name in batched)
    return batched if leads and not is_named else frozenset()


def _is_one_call(spec: Spec, varying: Collection[str], passed: Collection[str]) -> bool:
    """`passed` names the arguments that are numbers or lists, which cannot be reshaped."""
    like, batched = _shaped_like(spec), _batched(spec.written)
    return (
        like.keys() >= spec.inputs.keys()
        and all(like.get(name) in batched for name in (*varying, *spec.outputs, *spec.written.outputs))
        and not any(like.get(name) in batched for name in passed)
    )


def _together(
    call: Callable[[Mapping[str, Any]], list[Any]],
    spec: Spec,
    values: Mapping[str, Any],
    varying: Mapping[str, Any],
    count: int,
) -> list[Any]:
    """Batches line up at their ends, so a short one is padded with ones, behind the examples."""
    written, like = spec.written, _shaped_like(spec)
    tensors = {
        n: values[n] for n in spec.inputs if like[n] in _batched(written) and values.get(n) is not None
    }
    ranks = {name: tensors[name].ndim - (name in varying) for name in written.inputs if name in tensors}
    changed: dict[str, Any] = {}
    picked = 1
    if written.axis:
        rank = max((n for name, n in ranks.items() if written.is_placed(written.inputs[name])), default=0)
        axes = values.get("axis", written.axis.default)
        # One that is out of range must stay so.
        changed["axis"] = [
            axis % rank - rank if -rank <= axis < rank else 2**31
            for axis in (range(rank) if axes is None else listed(axes))
        ]
        picked = len(changed["axis"])
    own = {
        name: sum(picked if written.axis and axes == (written.axis.name,) else 1 for axes in dimensions[1:])
        for name in ranks
        for dimensions in [written.inputs[name].dimensions]
    }
    batch = max(0, *(ranks[name] - own[name] for name in ranks))
    padding = {name: batch + own[name] - ranks[name] for name in ranks}
    for name, tensor in tensors.items():
        # A gradient would be summed over the examples that share its input.
        if name in varying or spec.origin:
            tensor = varying[name] if name in varying else tensor.expand(count, *tensor.shape)
            changed[name] = tensor[(slice(None), *[None] * padding.get(like[name], 0))]
    return [
        output if output is None else output.flatten(0, padding.get(like[name], 0))
        for name, output in zip(spec.outputs, call({**values, **changed}), strict=True)
    ]
