"""A Program: the typed graph of every output. Passes turn one into another."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from kgen.dtypes import DType
from kgen.ir.nodes import Input, Node, Reduce, Scatter, is_call, is_zero, rewrite, walk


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
    # The products that the spec rounds. A pass that takes away their other uses must not fuse them.
    rounded: frozenset[Node]

    @property
    def dtypes(self) -> dict[str, DType]:
        """Of the inputs, and then of the outputs."""
        return {**self.inputs, **{name: output.dtype for name, output in self.outputs.items()}}

    def inputs_of(self, outputs: Mapping[str, Output]) -> dict[str, DType]:
        """What a part of it reads, with temporaries. An input keeps its own dtype under a bitcast."""
        read = (node for node in walk(out.value for out in outputs.values()) if isinstance(node, Input))
        return {node.name: self.inputs.get(node.name, node.stored) for node in read}

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(output.value for output in self.outputs.values())

    @cached_property
    def reductions(self) -> frozenset[tuple[object, ...]]:
        """What each reduction is, of what, over what and where."""
        return frozenset((n.how, n.args, n.over, n.where) for n in self.nodes if isinstance(n, Reduce))

    @cached_property
    def uses(self) -> Counter[Node]:
        values = (output.value for output in self.outputs.values())
        return Counter([*values, *(child for node in self.nodes for child in node.children)])

    @cached_property
    def fusable(self) -> frozenset[Node]:
        """The products whose one use is an addition. No other use could see them skip their rounding."""
        added = [arg for node in self.nodes if is_call(node, "add", "subtract") for arg in node.children]
        summed = [
            n.args[0] for n in self.nodes if isinstance(n, Reduce | Scatter) and n.how in ("sum", "mean")
        ]
        # A term that a mask selects is still added.
        for term in summed:
            if is_call(term, "where") and self.uses[term] == 1 and any(map(is_zero, term.children[1:])):
                summed += term.children[1:]
        products = (n for n in (*added, *summed) if is_call(n, "multiply") and n.dtype.is_float)
        return frozenset(n for n in products if not n.uniform and self.uses[n] == 1) - self.rounded

    @cached_property
    def unfused(self) -> list[Node]:
        """The other products, which are rounded."""
        return [node for node in self.nodes if is_call(node, "multiply") and node not in self.fusable]

    def rewritten(self, change: Callable[[Node, Node], Node]) -> Self:
        """With each node replaced by `change(node, node with its operands already replaced)`."""
        new = rewrite((output.value for output in self.outputs.values()), change)
        if all(node is old for old, node in new.items()):
            return self
        return replace(
            self,
            outputs={name: replace(out, value=new[out.value]) for name, out in self.outputs.items()},
            labels={new[node]: label for node, label in reversed([*self.labels.items()]) if node in new},
            rounded=frozenset(new[node] for node in self.unfused),
        )

    def with_copies(self, copies: Mapping[Node, Node], original: "Program") -> Self:
        """With the names and the roundings of another Program's values, for their copies in this one."""
        products = original.unfused
        named = (item for item in original.labels.items() if item[1] not in original.outputs)
        labels = {copies[node]: label for node, label in named if node in copies}
        rounded = self.rounded.union(products, (copies.get(node, node) for node in products))
        return replace(self, rounded=rounded).labelled(labels)

    def labelled(self, labels: Mapping[Node, str]) -> Self:
        """With names for those of these values that have none."""
        return replace(self, labels={**labels, **self.labels}) if labels else self
