"""A Program: the typed graph of every output. Passes turn one into another."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kgen.dtypes import DType
from kgen.ir.nodes import Node, Reduce, is_call, walk


@dataclass(frozen=True)
class Output:
    dtype: DType
    axes: tuple[str, ...]
    # Not yet rounded to `dtype`.
    value: Node


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    # In the order that the spec declares them.
    axes: tuple[str, ...]
    inputs: Mapping[str, DType]
    outputs: Mapping[str, Output]
    # The spec's names for values.
    labels: Mapping[Node, str]

    @property
    def dtypes(self) -> dict[str, DType]:
        """Of the inputs, and then of the outputs."""
        return {**self.inputs, **{name: output.dtype for name, output in self.outputs.items()}}

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(output.value for output in self.outputs.values())

    @cached_property
    def reductions(self) -> frozenset[tuple[object, ...]]:
        """What each reduction is, of what, over what and where."""
        return frozenset((n.how, n.args, n.over, n.where) for n in self.nodes if isinstance(n, Reduce))

    @cached_property
    def fusable(self) -> frozenset[Node]:
        """The products whose one use is an addition. No other use could see them skip their rounding."""
        uses = Counter(child for node in self.nodes for child in node.children)
        uses.update(output.value for output in self.outputs.values())
        added = [arg for node in self.nodes if is_call(node, "add", "subtract") for arg in node.children]
        added += [
            node.args[0] for node in self.nodes if isinstance(node, Reduce) and node.how in ("sum", "mean")
        ]
        return frozenset(
            n for n in added if is_call(n, "multiply") and n.dtype.is_float and not n.uniform and uses[n] == 1
        )
