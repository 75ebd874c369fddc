"""A spec as it was written: checked for form, with no dtypes chosen yet."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from kgen.dtypes import DType, Number
from kgen.ir.nodes import BATCH, Node
from kgen.ir.printer import tupled
from kgen.ir.scalars import ParamValue
from kgen.lang.syntax import Expression, Site

Combine = Literal["last_block", "two_pass", "atomic"]


@dataclass(frozen=True)
class Tensor:
    """An input or output. `type` names a dtype or a type variable."""

    type: str
    # The axes of each dimension, in C order. A dimension of length 1 has none.
    dimensions: tuple[tuple[str, ...], ...]
    default: Number | None = None

    @property
    def optional(self) -> bool:
        return self.default is not None

    @cached_property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for axes in self.dimensions for axis in axes)

    @cached_property
    def plain_axes(self) -> tuple[str, ...]:
        """Those that share their dimension with no other."""
        return tuple(axes[0] for axes in self.dimensions if len(axes) == 1)

    @property
    def spelt(self) -> tuple[str, ...]:
        """Each dimension, as it is declared."""
        return tuple(tupled(axes) or "1" for axes in self.dimensions)

    def __str__(self) -> str:
        return f"{self.type}[{', '.join(self.spelt)}]"


@dataclass(frozen=True)
class DerivedType:
    of: str
    # The dtypes that each key matches, and the dtype or type variable that it gives.
    cases: tuple[tuple[tuple[DType, ...], str], ...]


@dataclass(frozen=True)
class Parameter:
    default: ParamValue
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReducerSpec:
    name: str
    args: tuple[str, ...]
    empty: Mapping[str, Expression]
    lift: Mapping[str, Expression]
    combine: Mapping[str, Expression]
    finish: Expression
    # Only built-in reducers have these: names for parts of `combine` or `finish`, and the
    # `step` and `then` rules of each Sweep.
    parts: Mapping[str, Expression] = field(default_factory=dict)
    sweeps: tuple[tuple[Mapping[str, Expression], Mapping[str, Expression]], ...] = ()


@dataclass(frozen=True)
class Schedule:
    threads: int | None = None
    vector: int | None = None
    tile: tuple[tuple[str, int], ...] = ()
    combine: Combine | None = None
    when: Expression | None = None
    # It is for the spec's gradient.
    backward: bool = False


@dataclass(frozen=True)
class AxisOption:
    """The axis that the call's `axis=` places. A default of None is all dimensions."""

    name: str
    default: tuple[int, ...] | None


@dataclass(frozen=True)
class Kept:
    """A value that a forward pass gives to its backward pass."""

    name: str
    value: Node
    dtype: DType
    axes: tuple[str, ...]


@dataclass(frozen=True)
class Origin:
    """How a spec was derived. One that wants no gradient is a forward pass with more outputs."""

    of: "Spec"
    # For each output of that spec, the input that is its gradient.
    given: Mapping[str, str] = field(default_factory=dict)
    # For each output of this spec, the input whose gradient it is.
    wanted: Mapping[str, str] = field(default_factory=dict)
    kept: tuple[Kept, ...] = ()


@dataclass(frozen=True, eq=False)
class Spec:
    name: str
    site: Site
    # The keys as they were given, from which `define` makes the same spec.
    keys: Mapping[str, Any]
    doc: str
    # A typical call, in the words of the command line.
    example: tuple[str, ...]
    axis: AxisOption | None
    require: tuple[Expression, ...]
    types: Mapping[str, tuple[DType, ...]]
    derived_types: Mapping[str, DerivedType]
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    # The outputs that are written into an input's memory, and that input.
    updates: Mapping[str, str]
    params: Mapping[str, Parameter]
    sizes: Mapping[str, Expression]
    compute: Mapping[str, Expression]
    functions: Mapping[str, Expression]
    reducers: Mapping[str, ReducerSpec]
    schedules: tuple[Schedule, ...]
    # A derived spec has a name, inputs and outputs of its own. The rest is the written one's.
    origin: Origin | None = None

    @property
    def written(self) -> "Spec":
        return self.origin.of.written if self.origin else self

    @property
    def derivations(self) -> list[tuple[str, ...]]:
        """The `wrt` of each `backward` that led to it."""
        return [*self.origin.of.derivations, (*self.origin.wanted.values(),)] if self.origin else []

    @property
    def is_backward(self) -> bool:
        return self.origin is not None and (bool(self.origin.wanted) or self.origin.of.is_backward)

    @property
    def axes(self) -> tuple[str, ...]:
        tensors = (*self.written.inputs.values(), *self.written.outputs.values())
        return tuple(dict.fromkeys([*(a for t in tensors for a in t.axes), *self.sizes]))

    def is_placed(self, tensor: Tensor) -> bool:
        """Whether the call's `axis=` picks among its dimensions."""
        return self.axis is not None and tensor.dimensions == ((BATCH,), (self.axis.name,))

    @property
    def free_types(self) -> tuple[str, ...]:
        """The type variables that are call keywords."""
        bound = {tensor.type for tensor in self.written.inputs.values()}
        return tuple(name for name in self.types if name not in bound)

    @property
    def takes_keepdims(self) -> bool:
        axis = self.axis
        return axis is not None and any(
            {axis.name, *self.stand_ins}.isdisjoint(t.axes) for t in self.written.outputs.values()
        )

    @cached_property
    def stand_ins(self) -> frozenset[str]:
        """The `into=` axes that take the place of the one that `axis=` picks."""
        calls = (
            node
            for line in (*self.compute.values(), *self.functions.values())
            for node in ast.walk(line.tree)
            if isinstance(node, ast.Call)
        )
        keywords = [{keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords} for call in calls]
        return frozenset(
            k["into"] for k in keywords if self.axis and "into" in k and k.get("over") == self.axis.name
        )


def undecided(unknown: Sequence[str], dimension: Sequence[str]) -> str:
    names = " and ".join(f"`{axis}`" for axis in unknown)
    return f"nothing gives the lengths of {names}, and the dimension {tupled(dimension)} can give only one."
