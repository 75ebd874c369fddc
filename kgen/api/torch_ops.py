"""A spec as a PyTorch custom op: a name, a schema and a kernel."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from inspect import Parameter, Signature
from itertools import count
from pathlib import Path
from typing import Any

import torch

from kgen.api.caller import Caller
from kgen.api.torch_shapes import fake_outputs
from kgen.call import signature
from kgen.emit.names import identifier
from kgen.errors import Error
from kgen.lang.parse import listed
from kgen.lang.spec import Spec
from kgen.runtime.exchange import python_value

_registered: set[str] = set()
_DEVICE_KEYS = torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA
_set_tracer = torch._C._dynamo.eval_frame.set_eval_frame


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
    signature: Signature
    # If it is an op.
    spec: Spec | None = None

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> "Backward":
        return cls(function, Signature.from_callable(function))


@lru_cache(maxsize=1024)
def names_of(spec: Spec) -> tuple[str, ...]:
    return tuple(name for name in signature(spec).parameters if name != "out")


class Operator:
    """Registers a new custom op, of a subclass of PyTorch's `CustomOpDef`."""

    def __init__(self, kind: type, spec: Spec, backward: Backward | None, passing: Passing) -> None:
        self.spec = spec = replace(spec, updates={}) if passing.is_pure else spec
        self.passing, self.names = passing, names_of(spec)
        self.parameters, self.name = _parameters(spec, passing), _unique_name(spec, backward, passing)
        self._callers: dict[Spec, Caller] = {}

        def kernel(how: Callable[[Spec, dict[str, Any]], list[Any]], *args: Any) -> Any:
            return _returned(spec, how(spec, self.given(args)))

        results = ", ".join(["Tensor"] * (count := len(spec.outputs) - len(spec.updates)))
        schema = f"({self.parameters}) -> {results if count == 1 else f'({results})'}"
        run = partial(kernel, self.run)
        self.custom = self._register(kind, self.name, schema, run, partial(kernel, self.fake))
        self.unrecorded = partial(_unrecorded, self.custom, run)

    def companion(self, suffix: str, own: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        """An op that takes its `own` parameters and then this one's, and gives a list. It has no gradient."""
        schema = f"({own}, {self.parameters}) -> Tensor[]"
        custom = self._register(torch.library.CustomOpDef, f"{self.name}_{suffix}", schema, run, fake)
        set_autograd_kernel(custom, partial(_unrecorded, custom, run))
        return custom

    def _register(
        self, kind: type, name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]
    ) -> Any:
        # A CUDA graph would replay the numbers that were read while it was captured.
        unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
        options = {"tags": [unsafe]} if self.passing.in_tensors and unsafe is not None else {}
        custom = kind("kgen", name, schema, run, **options)
        custom.register_kernel(None)(run)
        custom.register_fake(fake)
        return custom

    def call(self, values: Mapping[str, Any]) -> list[Any]:
        """Through PyTorch's dispatcher."""
        return [*listed(self.custom._opoverload(**values))]

    def given(self, args: Sequence[Any]) -> dict[str, Any]:
        """By name. PyTorch passes None for what was left out, but for `axis` that means all dimensions."""
        values = dict(zip(self.names, args, strict=False))
        for name in self.passing.in_text:
            values[name] = json.loads(values[name])
        return {name: value for name, value in values.items() if value is not None or name == "axis"}

    def run(self, spec: Spec, values: dict[str, Any]) -> list[Any]:
        """Its own spec, or one that is derived from that."""
        caller = self._callers.get(spec) or self._callers.setdefault(spec, Caller(spec))
        for name in self.passing.in_tensors & spec.inputs.keys():
            values[name] = python_value(spec.name, name, values[name])
        tracking = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # `no_grad` takes a tenth of a small call.
        try:
            return caller.unpack(caller(**values))
        finally:
            torch._C._set_grad_enabled(tracking)

    def fake(self, spec: Spec, values: dict[str, Any]) -> list[Any]:
        return fake_outputs(spec, values, self.passing.in_tensors)


def set_autograd_kernel(custom: Any, kernel: Callable[..., Any]) -> None:
    """It comes before the one that PyTorch gave it for all devices, which transforms cannot follow."""
    for device in "CPU", "CUDA", "Meta":
        custom._lib.impl(custom._name, kernel, f"Autograd{device}", with_keyset=True)


def _unrecorded(custom: Any, run: Callable[..., Any], keys: Any, *args: Any) -> Any:
    """What follows autograd. If that is only the kernel, a second dispatch would take longer than it."""
    keys &= torch._C._after_autograd_keyset
    if keys.highestPriorityTypeId() not in _DEVICE_KEYS:
        with torch._C._AutoDispatchBelowAutograd():
            return custom._opoverload.redispatch(keys, *args)
    tracer = _set_tracer(None)
    try:
        return run(*args)
    finally:
        _set_tracer(tracer)


def _returned(spec: Spec, outputs: list[Any]) -> Any:
    """A custom op may not return an input, so it leaves out those that it updates."""
    if spec.updates:
        outputs = [new for name, new in zip(spec.outputs, outputs, strict=True) if name not in spec.updates]
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


@cache
def _compiler_digest() -> str:
    """A compiled graph rests on what kgen chose to keep for the backward pass."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _unique_name(spec: Spec, backward: Backward | None, passing: Passing) -> str:
    """PyTorch's compile caches know an op by its name, so that changes with what it computes."""
    code = getattr(backward and backward.function, "__code__", None)
    behind = (
        (backward.spec.keys, [*backward.spec.outputs])
        if backward and backward.spec
        else code and (code.co_code, code.co_names, code.co_consts)
    )
    ways = [sorted(passing.in_tensors), sorted(passing.in_text)]
    whole = repr((_compiler_digest(), spec.keys, [*spec.inputs, *spec.outputs, *spec.updates], behind, ways))
    stem = f"{identifier(spec.name)}_{hashlib.sha256(whole.encode()).hexdigest()[:8]}"
    name = next(name for n in count() if (name := stem + f"_{n}" * (n > 0)) not in _registered)
    _registered.add(name)
    return name


def _parameters(spec: Spec, passing: Passing) -> str:
    if not spec.inputs or not all(name.isascii() for name in names_of(spec)):
        raise Error(f"{spec.name}: a PyTorch op needs an input, and ASCII names for its arguments.")
    declared, parameters = signature(spec).parameters, {}
    for place, name in enumerate(spec.inputs):
        kind = "str" if name in passing.in_text else "Tensor"
        kind += f"(a{place}!)" * (name in spec.updates.values())
        is_plain = declared[name].default is Parameter.empty and declared[name].kind != Parameter.KEYWORD_ONLY
        parameters[name] = f"{kind} {name}" if is_plain else f"{kind}? {name}=None"
    for name, param in spec.params.items():
        items = listed(param.default)
        kind = "SymInt" if type(items[0]) is int else type(items[0]).__name__
        kind += f"[{len(items)}]" * isinstance(param.default, tuple)
        parameters[name] = f"{'Tensor' if name in passing.in_tensors else kind}? {name}=None"
    parameters |= {name: f"ScalarType? {name}=None" for name in spec.free_types}
    if spec.axis:
        # `int[1]` also takes a bare integer, but an optional one cannot have a list as its default.
        axes = spec.axis.default
        single = axes is None or len(axes) == 1
        parameters["axis"] = (
            f"int[1]? axis={axes and axes[0]}" if single else f"int[1] axis={list(axes or ())}"
        )
    parameters.setdefault("keepdims", "bool? keepdims=None")
    return ", ".join(parameters[name] for name in names_of(spec))
