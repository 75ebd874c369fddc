"""Orders a Program's kernels so that each put, and each output that overwrites an input, comes in its turn.

A put is a kernel that writes into memory where its base already is. Whatever still needs the old values is
worked out first. With `written` updating `cache`:

    written = cache.put(key, slot=place)
    change = sum(written.at(slot=place) - cache.at(slot=place), over=n)

    kernel 1:  stored#put1 = cache.at(slot=place)
    kernel 2:  written.put(key, slot=place)
    kernel 3:  change = sum(written.at(slot=place) - stored#put1, over=n)
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from kgen.dtypes import DType
from kgen.ir.nodes import Input, Node, Put, RowOp, cast, rewrite, walk
from kgen.ir.program import Output, Program
from kgen.passes.costs import Costs
from kgen.passes.partition import Group, partition

# For each input that is the very same view as an output, that output.
Aliases = Mapping[str, str]
# How the name of a copy of an input's old values ends, and how the tag of any other temporary here starts.
OLD, FOR_PUT = " old", "put"


@dataclass(frozen=True, eq=False)
class Writes(Group):
    """Puts at the same indices. Each output holds its put's base already."""


def groups_in_turn(program: Program, costs: Costs, aliases: Aliases, copied: Collection[str]) -> list[Group]:
    """The partition, in running order. The inputs in `copied` are read from copies that are made first."""
    if not (aliases or any(isinstance(node, Put) for node in program.nodes)):
        return partition(program, costs)
    return [*_Sequencer(program, costs, aliases).groups(copied)]


class _Sequencer:
    def __init__(self, program: Program, costs: Costs, aliases: Aliases) -> None:
        self.program, self.costs, self.aliases = program, costs, aliases
        self.pending = dict(program.outputs)
        # The values that can be read from memory by now, and where.
        self.stored: dict[Node, Input] = {}
        self.temporaries = 0
        self.homes = self._homes()

    def groups(self, copied: Collection[str]) -> Iterator[Group]:
        inputs = [node for node in self.program.nodes if isinstance(node, Input) and node.name in copied]
        yield from self._computing({}, {x: self._temporary(x, x.stored, x.name + OLD) for x in inputs})
        while waiting := self._waiting():
            puts = [node for node in self.program.nodes if isinstance(node, Put) and node in waiting]
            ready = [put for put in puts if waiting.isdisjoint(put.children)]
            yield from self._before(ready, waiting)
            yield from self._writing(ready)
        yield from self._computing(self.pending, {})

    def _homes(self) -> dict[Node, Input]:
        """Where each put is made: in an output that it is, and with the put that builds on it."""
        program, homes = self.program, dict[Node, Input]()

        def suits(put: Put, dtype: DType, axes: Iterable[str]) -> bool:
            return put.axes == {*axes} and (dtype is put.held or program.uses[put] == 1)

        for name in sorted(program.outputs, key=lambda name: name not in self.aliases.values()):
            dtype, axes, put = (out := program.outputs[name]).dtype, out.axes, out.value
            if isinstance(put, Put) and suits(put, dtype, axes):
                homes.setdefault(put, Input(dtype.computed, name, dtype, axes))
        for put in (node for node in reversed(program.nodes) if isinstance(node, Put)):
            home = homes[put] = homes.get(put) or self._temporary(put, put.held)
            if isinstance(put.value, Put) and suits(put.value, home.stored, home.declared):
                homes.setdefault(put.value, home)
        return homes

    def _temporary(self, node: Node, dtype: DType, name: str = "") -> Input:
        """Laid out as an argument with the same axes is."""
        program = self.program
        layouts = [x.declared for x in [*walk([node]), *program.nodes] if isinstance(x, Input)]
        layouts += [output.axes for output in program.outputs.values()]
        axes = next((own for own in layouts if {*own} == node.axes), program.axes)
        self.temporaries += 1
        name = name or f"{program.labels.get(node, 'stored')} {FOR_PUT}{self.temporaries}"
        return Input(dtype.computed, name, dtype, tuple(axis for axis in axes if axis in node.axes))

    def _below(self, roots: Iterable[Node]) -> list[Node]:
        return walk(roots, self.stored.__contains__)

    def _depending_on(self, is_cause: Callable[[Node], bool]) -> set[Node]:
        found: set[Node] = set()
        for node in self._below(output.value for output in self.pending.values()):
            if is_cause(node) or (node not in self.stored and not found.isdisjoint(node.children)):
                found.add(node)
        return found

    def _waiting(self) -> set[Node]:
        return self._depending_on(lambda node: isinstance(node, Put) and node not in self.stored)

    def _memory(self, node: Node) -> str | None:
        """The buffer that it is read from. An input goes by the name of the output that shares its memory."""
        source = self.stored.get(node, node)
        return self.aliases.get(source.name, source.name) if isinstance(source, Input) else None

    def _is_home_already(self, put: Put) -> bool:
        base, home = self.stored.get(put.value, put.value), self.homes[put]
        return isinstance(base, Input) and (self._memory(base), base.declared) == (home.name, home.declared)

    def _before(self, ready: Sequence[Put], waiting: set[Node]) -> Iterator[Group]:
        """The puts' bases, what their kernels cannot work out, and all that reads what they overwrite."""
        homes, size = {self.homes[put].name: self.homes[put] for put in ready}, self.costs.size
        doomed = self._depending_on(lambda node: self._memory(node) in homes)
        largest = max(size(home.axes) for home in homes.values())
        # An output that overwrites an input waits for the last of that input's readers, if it can.
        outputs = {
            name: self.pending.pop(name)
            for name, output in [*self.pending.items()]
            if output.value not in waiting and (output.value in doomed or name not in self.aliases.values())
        }
        for put in (put for put in ready if not self._is_home_already(put)):
            home = self.homes[put]
            outputs[home.name] = Output(home.stored, home.declared, put.value)
        kept = [
            operand
            for put in ready
            for operand in put.children[1:]
            if operand in doomed or any(map(self._is_row_to_do, self._below([operand])))
        ]

        def needed_later(is_kept: Callable[[Node], bool]) -> list[Node]:
            def stops(node: Node) -> bool:
                return node in self.stored or node in ready or node in kept or is_kept(node)

            later = walk((output.value for output in self.pending.values()), stops)
            return [node for node in later if node not in kept and is_kept(node)]

        kept += needed_later(lambda n: n in doomed and n not in waiting and size(n.axes) <= largest)
        # Two copies of a reduction could round differently.
        now = {*self._below([*kept, *(output.value for output in outputs.values())])}
        kept += needed_later(lambda node: node in now and self._is_row_to_do(node))
        holders = self.costs.widths.holders
        yield from self._computing(
            outputs, {n: self._temporary(n, holders(n)[0]) for n in dict.fromkeys(kept)}
        )

    def _is_row_to_do(self, node: Node) -> bool:
        return isinstance(node, RowOp) and node not in self.stored

    def _computing(self, outputs: Mapping[str, Output], kept: Mapping[Node, Input]) -> list[Group]:
        outputs = {**outputs, **{x.name: Output(x.stored, x.declared, node) for node, x in kept.items()}}
        groups = partition(self._stage(outputs), self.costs) if outputs else []
        self.stored |= kept
        return _readers_first(groups, self.aliases)

    def _stage(self, outputs: Mapping[str, Output]) -> Program:
        reads = {node: cast(source, node.dtype) for node, source in self.stored.items()}
        new = rewrite((output.value for output in outputs.values()), reads.get, reads.__contains__)
        values = {name: replace(output, value=new[output.value]) for name, output in outputs.items()}
        return replace(
            self.program,
            inputs=self.program.inputs_of(values),
            outputs=values,
            labels={new[n]: label for n, label in self.program.labels.items() if n in new and n not in reads},
        )

    def _writing(self, ready: Sequence[Put]) -> Iterator[Writes]:
        together = defaultdict[object, dict[str, Output]](dict)
        for put in ready:
            home = self.homes[put]
            if self.costs.size(put.axes) and self.costs.size(put.over):
                in_place = replace(put, value=cast(home, put.dtype))
                key = put.along, put.indices, put.where, put.over, put.axes
                together[key][home.name] = Output(home.stored, home.declared, in_place)
        for stage in map(self._stage, together.values()):
            first = next(iter(stage.outputs.values())).value
            assert isinstance(first, Put)
            shared = {name: getattr(stage, name) for name in Program.__match_args__}
            parallel = (*first.over, *(axis for axis in stage.axes if axis in first.kept))
            yield Writes(**shared, parallel=parallel, row=(), backwards=(), aligned=frozenset())
        self.stored |= {put: self.homes[put] for put in ready}
        for put in ready:
            if (name := self.homes[put].name) in self.pending and self.pending[name].value is put:
                del self.pending[name]


def _readers_first(groups: list[Group], aliases: Aliases) -> list[Group]:
    """With the kernels that read an input before the one that overwrites it, as far as that can be."""
    earlier = {
        group: [
            other for other in groups if other is not group and other.outputs.keys() & group.inputs.keys()
        ]
        for group in groups
    }
    for source, name in aliases.items():
        readers = [group for group in groups if source in group.inputs and name not in group.outputs]
        wished = {g: before + readers * (name in g.outputs) for g, before in earlier.items()}
        with suppress(CycleError):
            groups, earlier = [*TopologicalSorter(wished).static_order()], wished
    return groups
