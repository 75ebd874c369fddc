"""One call to try: its arguments, how they lie in memory, and what it is planned for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from kgen.call import Call, resolve
from kgen.dtypes import Array, from_numpy
from kgen.lang.spec import Schedule, Spec
from kgen.target import Target
from kgen.verify.values import draw_values
from kgen.verify.views import View

Spelling = Literal["numbers", "NumPy scalars", "0-d arrays"]


@dataclass(frozen=True)
class Trial:
    inputs: Mapping[str, Array]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    views: Mapping[str, View] = field(default_factory=dict)
    # For each output that is passed as `out=`: its view, or the input whose memory it takes over.
    outs: Mapping[str, View | str] = field(default_factory=dict)
    # None leaves the choice to the spec.
    schedule: Schedule | None = None
    # The changes that make the device's Target a toy one.
    toy: Mapping[str, Any] = field(default_factory=dict)
    # The order in which the emulator runs blocks and threads.
    seed: int = 0
    # The params that are not given as Python's numbers, and the inputs that are given as lists.
    spellings: Mapping[str, Spelling] = field(default_factory=dict)
    # The inputs in `outs` are taken over as they are, and not backwards.
    in_place: bool = False
    # A gradient is taken in two passes, as under PyTorch's autograd.
    autograd: bool = False

    def arguments(self, spec: Spec) -> dict[str, Any]:
        """Fresh NumPy arrays and keywords for a call."""
        arrays = {name: self.views.get(name, View()).holding(values) for name, values in self.inputs.items()}
        given = {**arrays, **self.keywords}
        given |= {name: _spelt(given[name], spelling) for name, spelling in self.spellings.items()}
        if not self.outs:
            return given
        call = resolve(spec, (), _meant(given))

        def out(name: str) -> Array | None:
            place = self.outs.get(name)
            if name not in call.program.outputs:
                return None
            if isinstance(place, View):
                return place.empty(call.shapes.of(name), call.program.outputs[name].dtype.numpy)
            if place is None:
                return None
            return arrays[place] if self.in_place or not arrays[place].ndim else arrays[place][::-1]

        return {**given, "out": tuple(map(out, spec.outputs))}

    def call(self, spec: Spec, arguments: Mapping[str, Any] | None = None) -> Call:
        call = resolve(spec, (), _meant(self.arguments(spec) if arguments is None else arguments))
        return replace(call, schedule=self.schedule or call.schedule)

    def narrowed(self, source: Spec) -> "Trial":
        """From a call of a gradient, that of a spec which it came from."""
        inputs = {name: values for name, values in self.inputs.items() if name in source.inputs}
        spellings = {name: way for name, way in self.spellings.items() if name in {*inputs, *self.keywords}}
        return replace(self, inputs=inputs, spellings=spellings, outs={})

    def fitted(self, spec: Spec) -> "Trial":
        """With each `grad_` array cut or repeated to its output's shape, and without those that have none."""
        if not (origin := spec.origin):
            return self
        before = self.narrowed(origin.of).fitted(origin.of)
        call, inputs = before.call(origin.of), dict(before.inputs)
        for output, name in origin.given.items():
            if name in self.inputs and output in call.program.outputs:
                values, shape = self.inputs[name], () if name in self.spellings else call.shapes.of(output)
                inputs[name] = _resized(values, shape)
        views = {
            n: view for n, view in self.views.items() if n in inputs and inputs[n].ndim == self.inputs[n].ndim
        }
        return replace(
            self,
            inputs=inputs,
            views=views,
            spellings={**before.spellings, **{n: way for n, way in self.spellings.items() if n in inputs}},
        )

    def target(self, real: Target) -> Target:
        toy = replace(real, **self.toy)
        engines = tuple(engine for engine in toy.engines if engine in real.engines)
        return replace(toy, max_cluster=min(toy.max_cluster, real.max_cluster), engines=engines)

    def filled(self, kind_of: Callable[[str], str], seed: int, extreme: bool = True) -> "Trial":
        """The same call on other values."""
        random = np.random.default_rng(seed)
        inputs = {
            name: draw_values(kind_of(name), from_numpy(values.dtype), values.shape, random, extreme)
            for name, values in self.inputs.items()
        }
        return replace(self, inputs=inputs, seed=seed)


def _resized(values: Array, shape: tuple[int, ...]) -> Array:
    if values.ndim != len(shape) or not values.size:
        return np.resize(values, shape)
    return np.asarray(
        values[np.ix_(*(np.arange(new) % old for new, old in zip(shape, values.shape, strict=True)))]
    )


def _meant(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An array in a list stands for its number."""

    def read(item: Any) -> Any:
        return (
            [*map(read, item)]
            if isinstance(item, list)
            else item.item()
            if isinstance(item, np.ndarray)
            else item
        )

    return {name: read(value) if isinstance(value, list) else value for name, value in arguments.items()}


def _spelt(value: Any, spelling: Spelling) -> Any:
    if np.ndim(value):
        return [_spelt(item, spelling) for item in value]
    array = np.array(value)
    return {"numbers": array.item(), "NumPy scalars": array[()], "0-d arrays": array}[spelling]
