"""How autograd takes a call: the spec that runs each way, and what is saved between the two."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from kgen.call import Call, resolve
from kgen.ir.nodes import Input, Node, is_call, walk
from kgen.ir.program import Output
from kgen.ir.shapes import Shapes
from kgen.keeping import split
from kgen.lang.derived import backward_spec
from kgen.lang.program import BoundSpec, Variant, bind_with_stops
from kgen.lang.spec import Spec


@dataclass(frozen=True)
class Saving:
    forward: Spec
    backward: Spec
    # Gives what `backward` does from the same saved values, and can be differentiated in turn.
    again: Spec
    # The inputs whose values are not needed, and the outputs of `forward` whose values are.
    unread: frozenset[str] = frozenset()
    kept: tuple[str, ...] = ()
    # The outputs that no gradient passes through.
    inert: frozenset[str] = frozenset()
    # The inputs whose gradient is the very same as that of another input, or of an output.
    shared: Mapping[str, str] = field(default_factory=dict)


def saving_inputs(spec: Spec, wrt: tuple[str, ...]) -> Saving:
    """Right for any call, since all else is worked out again."""
    backward = backward_spec(spec, wrt)
    return Saving(spec, backward, backward)


def cheapest_saving(call: Call, arguments: Mapping[str, Any], wrt: tuple[str, ...]) -> Saving:
    """`call` is what the arguments resolve to."""
    spec, plain = call.program.spec, backward_spec(call.program.spec, wrt)
    floats = (name for name, output in call.program.outputs.items() if output.dtype.is_float)
    whole = resolve(plain, (), {**arguments, **{seeds_of(plain)[name]: 1.0 for name in floats}}).program
    shared = _shared(call.shapes, bind_with_stops(plain, whole.variant))
    distinct = [name for name in wrt if name not in shared] or [wrt[0]]
    pair = split(call, distinct)
    # A second derivative reaches the inputs through a saved output's history. Extra outputs have none, and
    # `stop_gradient` can give two equal values different ones.
    again, reads = pair.backward, pair.reads
    has_stops = any(
        is_call(node, "stop_gradient") for node in bind_with_stops(spec, call.program.variant).nodes
    )
    if pair.kept and (has_stops or not spec.outputs.keys() >= {*pair.kept}):
        again, reads = backward_spec(spec, distinct), reads | _inputs(whole.nodes)
    inert = frozenset() if spec.origin else _inert(spec, call.program.variant, wrt)
    unread = frozenset(spec.inputs.keys() - reads)
    return Saving(pair.forward, pair.backward, again, unread, pair.kept, inert, shared)


def _shared(shapes: Shapes, gradient: BoundSpec) -> dict[str, str]:
    """As for the two sides of a residual, which then need no copies."""
    gradients = {
        name: Output(node.stored, node.declared, node)
        for name, seed in seeds_of(gradient.spec).items()
        for node in gradient.nodes
        if isinstance(node, Input) and node.name == seed
    }
    wanted = gradients_of(gradient.spec)
    gradients |= {name: gradient.outputs[output] for name, output in wanted.items()}
    first: dict[object, str] = {}
    owners = {
        name: first.setdefault((output, shapes.dims[name], shapes.compounds.get(name)), name)
        for name, output in gradients.items()
    }
    return {name: owners[name] for name in wanted if owners[name] != name}


def seeds_of(backward: Spec) -> Mapping[str, str]:
    """For each output of the forward spec that can have a gradient, the input that takes that."""
    assert backward.origin
    return backward.origin.given


def gradients_of(backward: Spec) -> Mapping[str, str]:
    """For each input of the forward spec that is given a gradient, the output that holds that."""
    assert backward.origin
    return {name: gradient for gradient, name in backward.origin.wanted.items()}


def _inputs(nodes: Iterable[Node]) -> set[str]:
    return {node.name for node in nodes if isinstance(node, Input)}


@lru_cache(maxsize=1024)
def _inert(spec: Spec, variant: Variant, wrt: Collection[str]) -> frozenset[str]:
    def blocks(node: Node) -> bool:
        return not node.dtype.is_float or is_call(node, "stop_gradient")

    return frozenset(
        name
        for name, output in bind_with_stops(spec, variant).outputs.items()
        if not output.dtype.is_float or _inputs(walk([output.value], blocks)).isdisjoint(wrt)
    )
