"""The Program and the shapes of a derived spec's call, from those of the spec that it came from."""

from collections.abc import Mapping
from dataclasses import replace

from kgen.errors import CallError
from kgen.gradients.broadcasts import dimension_axis
from kgen.gradients.programs import geometry_of
from kgen.ir.scalars import ParamValue, Scalars
from kgen.ir.shapes import Dim, Shape, Shapes
from kgen.lang.preconditions import check_preconditions
from kgen.lang.program import BoundSpec, bind, bind_with_stops
from kgen.lang.spec import Spec


def derived_call(
    spec: Spec,
    source: BoundSpec,
    shapes: Shapes,
    params: Mapping[str, ParamValue],
    given: Mapping[str, Shape | None],
) -> tuple[BoundSpec, Shapes]:
    """`given` has the shape of each input that the spec adds and the call passes, or None for a number."""
    origin = spec.origin
    assert origin
    scalars = Scalars(shapes.sizes, params)
    check_preconditions(source, scalars)
    declared = {name: source.declared[name] for name in source.inputs}
    geometry, shapes = geometry_of(bind_with_stops(source.spec, source.variant), declared, shapes, scalars)
    omitted = source.variant.omitted | (spec.inputs.keys() - origin.of.inputs.keys() - given.keys())
    program = bind(
        spec, replace(source.variant, omitted=omitted, geometries=(*source.variant.geometries, geometry))
    )
    lengths = dict(shapes.lengths)
    for axis, size in replace(scalars, sizes=shapes.sizes).with_axes(program.added).sizes.items():
        lengths.setdefault(axis, (size,))

    def dimensions(name: str) -> list[tuple[Dim | None, ...]]:
        return shapes.grouped(name, shapes.dims[name])

    real = {name: dimensions(name) for name in (*source.inputs, *source.outputs)}
    real |= {gradient: dimensions(name) for name, gradient in origin.given.items() if name in source.outputs}
    for own in origin.kept:
        real.setdefault(own.name, [((axis, i),) for axis in own.axes for i in range(len(lengths[axis]))])
    for gradient, name in origin.wanted.items():
        parts = {axis for own, axis, _ in geometry.broadcasts.partial if own == name}
        real[gradient] = [
            tuple((dimension_axis(*dim), 0) if dim and dim[0] in parts else dim for dim in group)
            for group in (dimensions(name) if name in source.inputs else ())
        ]
    real |= {name: [] for name, shape in given.items() if shape is None}
    shapes = Shapes.of_dimensions(lengths, {name: real[name] for name in program.dtypes}, shapes.solved)
    outputs = {gradient: name for name, gradient in origin.given.items()}
    for name, shape in given.items():
        if shape is not None and tuple(shape) != shapes.of(name):
            like = f", as `{outputs[name]}` has" if name in outputs else ""
            raise CallError(
                f"{spec.name}: `{name}` needs shape {shapes.of(name)}{like}, but got {tuple(shape)}."
            )
    return program, shapes
