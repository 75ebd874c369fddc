"""A custom op under autograd, which is how compilers, tracers and transforms see its gradient."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function

from kgen.api.saving import Saving, cheapest_saving, saving_inputs
from kgen.api.torch_autograd import Derived, Step, applier
from kgen.api.torch_ops import Backward, Operator, Passing, set_autograd_kernel
from kgen.api.torch_shapes import example_arguments
from kgen.api.torch_vmap import mapped
from kgen.call import bound_arguments, resolve
from kgen.dtypes import DTYPES, named
from kgen.errors import CallError, Error
from kgen.lang.parse import listed
from kgen.lang.spec import Spec
from kgen.runtime.arrays import is_description, phantom
from kgen.runtime.tensors import is_old_batch, refuse_tangents

_is_transformed = torch._C._are_functorch_transforms_active


def differentiable(kind: type, spec: Spec, backward: Backward | None, passing: Passing) -> Operator:
    """A new custom op. One that updates an input has no rules, so they use its pure sibling."""
    operator = Operator(kind, spec, backward, passing)
    if not operator.spec.updates:
        make = _given_steps(operator, backward) if backward else _Halves(operator).step
        set_autograd_kernel(operator.custom, partial(_autograd_kernel, operator, make))
        operator.custom.register_vmap(partial(mapped, operator))
    return operator


@cache
def _derived_operator(spec: Spec, passing: Passing) -> Operator:
    return differentiable(torch.library.CustomOpDef, spec, None, passing)


# Makes a step from a call's arguments, and a function that runs the op itself.
_Maker = Callable[[dict[str, Any], Callable[[], Any]], Step]


def _autograd_kernel(operator: Operator, make: _Maker, keys: Any, *args: Any) -> Any:
    refuse_tangents(operator.spec.name, args)
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
        return operator.unrecorded(keys, *args)
    run = partial(operator.unrecorded, keys, *args)
    values = dict(zip(operator.names, args, strict=False))
    apply, tensors = applier(operator.spec.name), _tensors(values).values()
    if _is_transformed():
        # This is one level of `grad`, and those around it record the op for themselves.
        with enable_single_level_autograd_function():
            outputs = apply(make(values, torch.enable_grad()(run)), *tensors)
    else:
        outputs = apply(make(values, run), *tensors)
    return outputs if len(outputs) > 1 else outputs[0]


def _tensors(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


class _Halves:
    """The two ops that stand for one in a graph with gradients.

    What they keep depends on the lengths, and a compiled graph may be loaded by a process that has seen other
    lengths. So each takes a `recipe`: the call for which the choice was made, as text.
    """

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.saving = lru_cache(maxsize=1024)(self._saving)
        own = "str recipe, str names, Tensor[] tensors"
        self.forward, self.backward = (
            operator.companion(
                half, own, *(partial(self._run, half, how) for how in (operator.run, operator.fake))
            )
            for half in ("forward", "backward")
        )

    def _saving(self, recipe: str) -> Saving:
        def array(fields: dict[str, Any]) -> Any:
            return phantom(DTYPES[fields["of"]].numpy, tuple(fields["shape"]))

        wrt, pairs = json.loads(recipe, object_hook=array)
        spec, examples = self.operator.spec, dict(pairs)
        try:
            call = resolve(spec, (), examples)
        except CallError:  # A default stands for a param that is not known yet, or else the call will fail.
            return saving_inputs(spec, tuple(wrt))
        return cheapest_saving(call, examples, tuple(wrt))

    def _run(
        self,
        half: str,
        how: Callable[..., list[Any]],
        recipe: str,
        names: str,
        tensors: list[Any],
        *args: Any,
    ) -> list[Any]:
        values = self.operator.given(args) | dict(zip(names.split(), tensors, strict=True))
        return how(getattr(self.saving(recipe), half), values)

    def step(self, values: dict[str, Any], run: Callable[[], Any]) -> Step:
        operator = self.operator
        wrt = tuple(name for name, tensor in _tensors(values).items() if tensor.requires_grad)
        if _is_transformed():  # A transform differentiates or maps the backward pass too.
            return _Traced(self, saving_inputs(operator.spec, wrt), "", values, run)

        def text(value: Any) -> Any:
            dtype = named(value.dtype if is_description(value) else value)
            assert dtype
            return {"of": dtype.name, "shape": value.shape} if is_description(value) else dtype.name

        given = operator.given([*values.values()])
        examples = example_arguments(operator.spec, given, operator.passing.in_tensors)
        recipe = json.dumps([wrt, [*examples.items()]], default=text)
        return _Traced(self, self.saving(recipe), recipe, values, run)


class _Traced(Derived):
    """One call's step, whose tensors may be fake or wrapped."""

    def __init__(
        self, halves: _Halves, saving: Saving, recipe: str, values: dict[str, Any], run: Callable[[], Any]
    ) -> None:
        tensors = _tensors(values)
        others = {name: value for name, value in values.items() if name not in tensors}
        super().__init__(halves.operator.spec, saving, [*tensors], others)
        self.halves, self.recipe = halves, recipe
        self.unread = {
            name: (t.shape, t.dtype, t.device) for name, t in tensors.items() if name in saving.unread
        }
        is_whole = saving.forward is halves.operator.spec
        self.pending = [run if is_whole else partial(halves.forward, recipe, "", [], **values)]

    def forward(self, ctx: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
        # It holds the tensors, which only autograd may do from now on.
        return self.save(ctx, tensors, listed(self.pending.pop()()))

    def is_followed(self, grads: Sequence[Any]) -> bool:
        is_batched = _is_transformed() or any(map(is_old_batch, grads))
        return not self.recipe or is_batched or super().is_followed(grads)

    def differentiate(self, values: dict[Any, Any], again: bool) -> Any:
        operator = self.halves.operator
        refuse_tangents(operator.spec.name, values.values())
        values |= self.others
        for name, (shape, dtype, device) in self.unread.items():
            values[name] = torch.empty((), dtype=dtype, device=device).expand(shape)
        if again:
            passing = Passing(operator.passing.in_tensors, operator.passing.in_text)
            return _derived_operator(self.saving.again, passing).call(values)
        more = {name: values.pop(name) for name in [*values] if name not in operator.names}
        return self.halves.backward(self.recipe, " ".join(more), [*more.values()], **values)


def _given_steps(operator: Operator, backward: Backward) -> _Maker:
    spec, parameters = operator.spec, backward.signature.parameters
    known = [*operator.names, *spec.outputs, *(f"grad_{name}" for name in spec.outputs)]
    for name, parameter in parameters.items():
        if name not in known and parameter.default is inspect.Parameter.empty:
            raise Error(
                f"{spec.name}: the backward takes `{name}`, but it can be given only {', '.join(known)}."
            )
    return partial(_Given, operator, backward, [name for name in parameters if name in known])


class _Given:
    """One call's step, with the backward that the user gave. That takes the values named `wanted`."""

    def __init__(
        self,
        operator: Operator,
        backward: Backward,
        wanted: list[str],
        values: dict[str, Any],
        run: Callable[[], Any],
    ) -> None:
        self.spec, self.given, self.wanted = operator.spec, backward, wanted
        self.needs = {name: tensor.requires_grad for name, tensor in _tensors(values).items()}
        self.pending = [(run, bound_arguments(self.spec, (), operator.given([*values.values()])))]

    def forward(self, ctx: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
        run, values = self.pending.pop()
        outputs = tuple(listed(run()))
        values |= dict(zip(self.spec.outputs, outputs, strict=True))
        saved = _tensors({name: values.get(name) for name in self.wanted})
        self.saved = [*saved]
        self.others = {name: values[name] for name in self.wanted if name in values and name not in saved}
        ctx.save_for_backward(*saved.values())
        return outputs

    def backward(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        spec = self.spec
        values = self.others | dict(zip(self.saved, ctx.saved_tensors, strict=True))
        values |= {f"grad_{name}": grad for name, grad in zip(spec.outputs, grads, strict=True)}
        result = self.given.function(**{name: values[name] for name in self.wanted})
        fields = getattr(result, "_fields", self.given.spec.outputs if self.given.spec else [])
        labels = [field.removeprefix("grad_") for field in fields]
        order = labels if labels and set(labels) <= set(spec.inputs) else spec.inputs
        by_name = dict(zip(order, listed(result), strict=False))
        for name, needs in self.needs.items():
            if needs and name in spec.inputs and name not in by_name:
                raise Error(f"{spec.name}: `{name}` needs a gradient, and the backward gives none for it.")
        return [by_name.get(name) if needs else None for name, needs in self.needs.items()]
