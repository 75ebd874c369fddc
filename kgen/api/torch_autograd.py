"""A call as a step in autograd's graph, and the quick way to take one in eager code."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, Protocol

import torch

from kgen.api.caller import Caller
from kgen.api.saving import Saving, gradients_of, seeds_of
from kgen.lang.spec import Spec
from kgen.runtime.exchange import refuse_update


class Step(Protocol):
    def forward(self, ctx: Any, tensors: Sequence[Any]) -> tuple[Any, ...]: ...

    def backward(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        """A gradient or None for each of the tensors."""


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, step: Step, *tensors: Any) -> tuple[Any, ...]:
        ctx.step = step
        return step.forward(ctx, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *ctx.step.backward(ctx, grads)


@cache
def applier(op: str) -> Callable[..., tuple[Any, ...]]:
    """Takes a step on some tensors, as a node that is named after the op.

    This skips the Python half of `Function.apply`, which is slow, and only sends transforms elsewhere.
    """
    node = type(op.title().replace("_", ""), (_Node,), {})
    return super(torch.autograd.Function, node).apply  # type: ignore[no-any-return]


class Derived:
    """A step whose backward is derived. `names` are its tensors', and `others` has the other arguments."""

    def __init__(self, spec: Spec, saving: Saving, names: Sequence[str], others: Mapping[str, Any]) -> None:
        self.saving, self.others, self.count = saving, others, len(spec.outputs)
        self.read = [place for place, name in enumerate(names) if name not in saving.unread]
        self.kept = [[*saving.forward.outputs].index(name) for name in saving.kept]
        self.saved = [*(names[place] for place in self.read), *saving.kept]
        self.inert = [place for place, name in enumerate(spec.outputs) if name in saving.inert]
        self.seeds = [seeds_of(saving.backward).get(name) for name in spec.outputs]
        self.extras = [] if saving.again is saving.backward else saving.kept
        # Each tensor's gradient is one of the outputs' own, or one of the backward's results, which follow.
        owners = [*spec.outputs, *gradients_of(saving.backward)]
        sources = [saving.shared.get(name, name) for name in names]
        self.gradients = [owners.index(name) if name in owners else None for name in sources]

    def save(self, ctx: Any, tensors: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the op's own outputs."""
        ctx.save_for_backward(*[tensors[i] for i in self.read], *[outputs[i] for i in self.kept])
        ctx.set_materialize_grads(False)
        if self.inert:
            ctx.mark_non_differentiable(*[outputs[i] for i in self.inert])
        return tuple(outputs[: self.count])

    def backward(self, ctx: Any, grads: Sequence[Any]) -> Sequence[Any]:
        values = {name: grad for name, grad in zip(self.seeds, grads, strict=True) if grad is not None}
        if not values:
            return [None] * len(self.gradients)
        values.update(zip(self.saved, ctx.saved_tensors, strict=True))
        if again := self.is_followed(grads):
            for name in self.extras:
                del values[name]
        result = self.differentiate(values, again)
        known = (*grads, *result) if isinstance(result, tuple | list) else (*grads, result)
        return [None if place is None else known[place] for place in self.gradients]

    def is_followed(self, grads: Sequence[Any]) -> bool:
        """Whether the backward pass is being differentiated or transformed itself."""
        return torch.is_grad_enabled()  # type: ignore[no-any-return]

    def differentiate(self, values: dict[Any, Any], again: bool) -> Any:
        """`values` has the outputs' gradients, and what was saved."""
        raise NotImplementedError


class Recorder(Derived):
    """Runs calls of one form under autograd. `op_of` gives a derived spec's op."""

    def __init__(
        self, spec: Spec, saving: Saving, arguments: Mapping[str, Any], op_of: Callable[[Spec], Caller]
    ) -> None:
        tensors = {n: v for n, v in arguments.items() if isinstance(v, torch.Tensor)}
        others = {n: _frozen(v) for n, v in arguments.items() if n not in tensors}
        self.names = [name for name in spec.inputs if name in tensors]
        stand_ins = {
            name: _unread(tensor.dtype, tensor.device).expand(tensor.shape)
            for name, tensor in tensors.items()
            if name in saving.unread
        }
        super().__init__(spec, saving, self.names, others | stand_ins)
        self.launch = _caller(saving.forward).launcher(tensors | others)
        self.apply, self.op_of, self.op = applier(spec.name), op_of, op_of(saving.backward)

    def run(self, tensors: Sequence[Any]) -> Sequence[Any]:
        return self.apply(self, *tensors)

    def forward(self, ctx: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
        return self.save(ctx, tensors, self.launch(tensors))

    def differentiate(self, values: dict[Any, Any], again: bool) -> Any:
        return (self.op_of(self.saving.again) if again else self.op)(**self.others, **values)


class UpdatingRecorder(Recorder):
    """For a spec that writes into its inputs."""

    def run(self, tensors: Sequence[Any]) -> Sequence[Any]:
        spec = self.saving.forward
        sources = {[*spec.outputs].index(new): self.names.index(old) for new, old in spec.updates.items()}
        for place in sources.values():
            refuse_update(spec.name, self.names[place], tensors[place])
        written = {tensors[place].untyped_storage().data_ptr() for place in sources.values()}
        old = [
            tensor.clone()
            if place in self.read and tensor.untyped_storage().data_ptr() in written
            else tensor
            for place, tensor in enumerate(tensors)
        ]
        # Autograd can follow the update of a view only in a step that does nothing else.
        targets = [
            tensor.clone() if place in sources.values() and tensor._base is not None else tensor
            for place, tensor in enumerate(tensors)
        ]
        outputs = list(self.apply(_Update(self, old, [*sources]), *targets))
        for output, place in sources.items():
            if targets[place] is not tensors[place]:
                outputs[output] = tensors[place].copy_(outputs[output])
        return outputs


class _Update:
    """One call's step. `old` is its tensors, with copies of those whose old values will be needed."""

    def __init__(self, recorder: Recorder, old: Sequence[Any], updated: Sequence[int]) -> None:
        self.recorder, self.old, self.updated = recorder, old, updated
        self.backward = recorder.backward

    def forward(self, ctx: Any, tensors: Sequence[Any]) -> tuple[Any, ...]:
        # Only autograd may hold them, so that hooks and checkpoints can let them go.
        old, self.old = self.old, ()
        outputs = self.recorder.launch(tensors)
        ctx.mark_dirty(*[outputs[place] for place in self.updated])
        return self.recorder.save(ctx, old, outputs)


def _frozen(value: Any) -> Any:
    """The caller may change its lists before the backward pass."""
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


@cache
def _unread(dtype: Any, device: Any) -> Any:
    return torch.empty((), dtype=dtype, device=device)


@lru_cache(maxsize=1024)
def _caller(spec: Spec) -> Caller:
    return Caller(spec)
