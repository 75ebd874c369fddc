"""The Program of a gradient, from a forward Program and what a call says of its shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from kgen.gradients.adjoints import Adjoint
from kgen.gradients.broadcasts import Broadcasts, broadcasts_of, dimension_axis
from kgen.gradients.inverses import inverse_of
from kgen.gradients.readers import Inverse
from kgen.gradients.reverse import Reverse, with_plain_reducers
from kgen.gradients.softmaxes import with_reciprocals
from kgen.gradients.tape import Axes, adjoint_at, flat_index
from kgen.ir.nodes import Apply, At, Cast, Input, Node, cast, constant, walk
from kgen.ir.program import Output, Program
from kgen.ir.scalars import Scalars
from kgen.ir.shapes import Shapes
from kgen.ir.stops import without_stops

_P = TypeVar("_P", bound=Program)


@dataclass(frozen=True)
class Geometry:
    """What a gradient depends on beside dtypes and switches. The default suits any call with no broadcast."""

    broadcasts: Broadcasts = field(default_factory=Broadcasts)
    inverses: tuple[tuple[At, Inverse], ...] = ()
    # The lengths of the axes that those add.
    added: tuple[tuple[str, Node], ...] = ()


def geometry_of(
    forward: Program, declared: Mapping[str, tuple[str, ...]], shapes: Shapes, scalars: Scalars
) -> tuple[Geometry, Shapes]:
    """With the shapes in terms of its axes."""
    broadcasts, shapes = broadcasts_of(forward, declared, shapes)
    moves = [node for node in forward.nodes if isinstance(node, At) and node.dtype.is_float]
    if not moves:
        return Geometry(broadcasts), shapes
    forward = _prepared(forward, broadcasts)
    axes, scalars = Axes(forward.axes), replace(scalars, sizes=shapes.sizes)
    moves = [node for node in forward.nodes if isinstance(node, At) and node.dtype.is_float]
    inverses = tuple((at, inverse_of(at, axes, scalars)) for at in moves)
    return Geometry(broadcasts, inverses, tuple(axes.added.items())), shapes


def _prepared(forward: _P, broadcasts: Broadcasts) -> _P:
    forward = broadcasts.applied(forward)
    new = with_plain_reducers([output.value for output in forward.outputs.values()])
    return forward.rewritten(lambda old, _: new[old])


def gradient_of(
    written: _P,
    geometry: Geometry,
    given: Mapping[str, str],
    wanted: Mapping[str, tuple[str, tuple[str, ...]]],
) -> tuple[_P, dict[str, Node]]:
    """`given` names the input that holds each output's gradient, and `wanted` each result's input and axes.

    Returns the lengths of the axes that it adds, too.
    """
    broadcasts = geometry.broadcasts
    forward = _prepared(written, broadcasts)
    reverse = Reverse(Axes(forward.axes, dict(geometry.added)), dict(geometry.inverses))
    seeds, inputs = [], dict(forward.inputs)
    for name, gradient in given.items():
        output = forward.outputs[name]
        inputs[gradient] = output.dtype
        seed = Input(output.dtype.computed, gradient, output.dtype, output.axes)
        if output.value.dtype.is_float:
            seeds.append((output.value, Adjoint.of(cast(seed, output.value.dtype)), frozenset(output.axes)))
    leaves = {}
    for name, (source, declared) in wanted.items():
        dtype = forward.inputs[source]
        leaves[name] = Input(dtype.computed, source, dtype, broadcasts.axes_of(source, declared))
    found = reverse.run(seeds, [*leaves.values()])
    outputs = {name: _output(leaf, found.get(leaf), broadcasts) for name, leaf in leaves.items()}
    new = with_reciprocals([output.value for output in outputs.values()], {*forward.nodes}, reverse.steadying)
    outputs = {name: replace(output, value=new[output.value]) for name, output in outputs.items()}
    parts = [dimension_axis(axis, i) for _, axis, held in broadcasts.partial for i in range(len(held))]
    gradient_program = replace(
        forward,
        axes=tuple(dict.fromkeys([*forward.axes, *parts, *reverse.axes.added])),
        inputs=inputs,
        outputs=outputs,
        labels=_labels(forward, reverse, new, {*inputs, *outputs}),
        # Ties are judged on the values that the forward pass compared, so no other product may be fused.
        rounded=frozenset(without_stops(forward).unfused),
    )
    return gradient_program, reverse.axes.added


def _output(leaf: Input, adjoint: Adjoint | None, broadcasts: Broadcasts) -> Output:
    axes, adjoint = leaf.declared, adjoint or Adjoint.of(constant(0, leaf.dtype))
    for _, axis, held in (own for own in broadcasts.partial if own[0] == leaf.name):
        parts = [dimension_axis(axis, i) for i in range(len(held))]
        absent = [part for part, is_held in zip(parts, held, strict=True) if not is_held]
        adjoint = adjoint_at(adjoint, {axis: flat_index(parts)}).summed(absent)
        axes = tuple(new for old in axes for new in (parts if old == axis else [old]) if new not in absent)
    return Output(leaf.stored, axes, adjoint.value())


def _labels(forward: Program, reverse: Reverse, new: Mapping[Node, Node], taken: set[str]) -> dict[Node, str]:
    """An adjoint is named after its value, as `grad_score`."""
    labels = {new.get(node, node): label for node, label in forward.labels.items()}
    for node, label in forward.labels.items():
        if (adjoint := reverse.adjoints.get(node)) and (name := f"grad_{label}") not in taken:
            value = new.get(adjoint.product())
            if value and isinstance(value, Apply | Cast) and len(walk([value])) > 3:
                labels.setdefault(value, name)
    return labels
