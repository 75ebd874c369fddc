"""The struct in which several folds' states travel together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.dtypes import BOOL, INT32
from kgen.emit.names import Names
from kgen.emit.printer import Scope, State
from kgen.emit.spelling import Code, c_type
from kgen.ir.nodes import Node, Owner, merges_by
from kgen.lower.nest import Fold
from kgen.tile.combining import ATOMIC_CELLS, Combine

_SIDES: tuple[tuple[Owner, str], ...] = (("a", "lhs"), ("b", "rhs"))


@dataclass(frozen=True)
class StateField:
    name: str
    type: str
    size: int
    empty: str
    combined: str
    # The primitive that merges it atomically, if there is one.
    cell: str | None


@dataclass(frozen=True)
class StateType:
    suffix: str
    title: str
    # The names of the state, of its empty value, and of the function that combines two.
    state: str
    empty: str
    combine: str
    # Widest first, so that the struct has no holes.
    fields: list[StateField]
    empty_setup: str
    combine_setup: str
    members: Mapping[Fold, State]

    @property
    def padded(self) -> bool:
        return sum(field.size for field in self.fields) % self.fields[0].size > 0

    def places(self, fold: Fold, struct: str) -> State:
        return {field: f"{struct}.{member}" for field, member in self.members[fold].items()}


@dataclass(frozen=True)
class States:
    """A thread's states for one stage, and the steps that combine them with other threads'."""

    type: StateType
    names: Names
    steps: Sequence[Combine]
    # How many results the thread has, if it keeps them in an array.
    length: int | None = None
    # Its kernel combines them by other means than those steps.
    always_combines: bool = False

    @property
    def struct(self) -> str:
        return f"State{self.type.suffix}"

    @property
    def count(self) -> int:
        return self.length or 1

    @property
    def loops(self) -> list[tuple[str, int]]:
        return [("r", self.length)] if self.length else []

    @property
    def dimensions(self) -> str:
        return f"[{self.length}]" if self.length else ""

    @property
    def at(self) -> str:
        return "[r]" if self.length else ""

    @property
    def own(self) -> str:
        return self.type.state + self.at

    @property
    def pointer(self) -> str:
        return self.type.state if self.length else f"&{self.type.state}"

    @property
    def combines(self) -> bool:
        return self.always_combines or any(step.combines for step in self.steps)

    @property
    def memories(self) -> list[str]:
        return list(dict.fromkeys(step.memory for step in self.steps if step.memory))

    def name(self, noun: str) -> str:
        return self.names.of((noun, self.type.suffix), noun + self.type.suffix)


def state_type(scope: Scope, folds: Sequence[Fold], suffix: str = "") -> StateType:
    state, empty, combine = (
        scope.symbols.names.of((n, suffix), n + "_" * suffix.isalpha() + suffix)
        for n in ("state", "nothing", "combine")
    )
    taken, combining = Names(), scope.block()
    fields, members = [], {}
    for fold in folds:
        reducer = fold.reducer
        prefix = f"{reducer.name}_" * (len(folds) > 1 and len(reducer.fields) > 1)
        names = members[fold] = {
            slot.name: taken.of((fold, slot), prefix + slot.name) for slot in reducer.fields
        }
        sides: dict[Node, Code] = {
            replace(slot, owner=owner): Code(f"{side}.{names[slot.name]}")
            for slot in reducer.fields
            for owner, side in _SIDES
        }
        nothing, combined = (
            scope.rule(reducer, reducer.empty, {}),
            combining.rule(reducer, reducer.combine, sides),
        )
        for i, slot in enumerate(reducer.fields):
            dtype = INT32 if slot.dtype is BOOL else slot.dtype  # States move as whole words.
            texts = nothing[i].text, combined[i].text
            fields.append(
                StateField(
                    names[slot.name],
                    c_type(dtype),
                    dtype.size,
                    *texts,
                    ATOMIC_CELLS.get(merges_by(reducer, i) or ""),
                )
            )
    fields.sort(key=lambda field: -field.size)
    title = ", ".join(dict.fromkeys(fold.reducer.name for fold in folds))
    return StateType(suffix, title, state, empty, combine, fields, scope.text(), combining.text(), members)
