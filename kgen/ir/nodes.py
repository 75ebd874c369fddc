"""The typed expression graph.

Nodes are interned: two that are built alike are one object. So comparing and hashing cost nothing,
and a subexpression that is written twice is one value.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from kgen.dtypes import BOOL, INT64, UINT64, DType, Number, convert
from kgen.ir.functions import FUNCTIONS, Function, Rule
from kgen.ir.reductions import BUILTINS

BATCH = "..."
Owner = Literal["arg", "state", "a", "b"]

_N = TypeVar("_N")
_interned: "WeakValueDictionary[tuple[Any, ...], Any]" = WeakValueDictionary()
_interning = threading.Lock()


class _Interned(type):
    def __call__(cls: type[_N], *args: Any, **keywords: Any) -> _N:
        node = type.__call__(cls, *args, **keywords)
        key = (cls, *node.identity())
        found: _N | None = _interned.get(key)
        if found is None:
            node.derive()
            with _interning:
                found = _interned.setdefault(key, node)
        return found


@dataclass(frozen=True, eq=False, repr=False)
class Node(metaclass=_Interned):
    dtype: DType

    # These follow from the fields, and `derive` sets them.
    children: ClassVar[tuple["Node", ...]]
    # The axes, or after lowering the loops, that the value varies along.
    axes: ClassVar[frozenset[str]]
    depth: ClassVar[int]
    # Made of literals, params and sizes alone, so the host can work it out.
    uniform: ClassVar[bool]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype}{sorted(self.axes)}>"

    def identity(self) -> list[Any]:
        """What tells it from other nodes of its class."""
        # repr tells the two zeros apart, and makes NaN equal to itself.
        return [repr(v) if isinstance(v, float) else v for v in vars(self).values()]

    def derive(self) -> None:
        groups = (v if isinstance(v, tuple) else (v,) for v in vars(self).values())
        children = tuple(item for group in groups for item in group if isinstance(item, Node))
        vars(self).update(
            children=children,
            axes=self.own_axes(frozenset().union(*(child.axes for child in children))),
            depth=1 + max((child.depth for child in children), default=0),
            uniform=isinstance(self, Const | Param | Size | Apply | Cast)
            and all(child.uniform for child in children),
        )

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        return inherited

    def with_children(self, new: Callable[["Node"], "Node"]) -> "Node":
        if tuple(map(new, self.children)) == self.children:
            return self

        def swap(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(swap, value))
            return new(value) if isinstance(value, Node) else value

        return type(self)(*(swap(getattr(self, name)) for name in self.__match_args__))


@dataclass(frozen=True, eq=False, repr=False)
class Const(Node):
    value: Number


@dataclass(frozen=True, eq=False, repr=False)
class Param(Node):
    name: str
    item: int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Seed(Node):
    """The bits of an integer param, as data that only kernels see. So no plan depends on its value."""

    name: str
    item: int | None = None

    @classmethod
    def of(cls, param: Param) -> "Seed":
        return cls(UINT64, param.name, param.item)


@dataclass(frozen=True, eq=False, repr=False)
class Size(Node):
    axis: str


@dataclass(frozen=True, eq=False, repr=False)
class Index(Node):
    axis: str

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        return frozenset([self.axis])


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    name: str
    # What its elements are read as. Under a bitcast, that is an integer as wide as the input's own dtype.
    stored: DType
    declared: tuple[str, ...]

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        return frozenset(self.declared)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Node):
    function: Function
    args: tuple[Node, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Cast(Node):
    """`value` converted to `to`, and held in `dtype`, which is wide enough for all of `to`."""

    value: Node
    to: DType


@dataclass(frozen=True, eq=False, repr=False)
class Slot(Node):
    """In a reducer's rules: an argument, or a field of one of the states."""

    owner: Owner
    name: str


@dataclass(frozen=True)
class Sweep:
    """One pass over a batch of elements: `step` for each of them, and `then` once."""

    step: tuple[Node, ...]
    then: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Reducer:
    """A typed reducer. Each rule has one expression for each field."""

    name: str
    args: tuple[Slot, ...]
    fields: tuple[Slot, ...]
    empty: tuple[Node, ...]
    lift: tuple[Node, ...]
    combine: tuple[Node, ...]
    finish: Node
    # A cheaper way than `lift` and `combine` to take in elements. One sweep can extend any state.
    # Several turn a batch into a state, starting from `empty`.
    sweeps: tuple[Sweep, ...] = ()
    # The sweeps are right only if the elements come in the order of the last argument.
    ordered: bool = False
    labels: tuple[tuple[Node, str], ...] = ()

    @property
    def rules(self) -> tuple[Node, ...]:
        swept = (node for sweep in self.sweeps for node in (*sweep.step, *sweep.then))
        return (*self.empty, *self.lift, *self.combine, self.finish, *swept)

    @property
    def single_sweep(self) -> Sweep | None:
        """The one that can extend any state by an element, in any order."""
        return self.sweeps[0] if len(self.sweeps) == 1 and not self.ordered else None

    def with_rules(self, change: Callable[[Node], Node]) -> "Reducer":
        def each(rule: tuple[Node, ...]) -> tuple[Node, ...]:
            return tuple(map(change, rule))

        return replace(
            self,
            empty=each(self.empty),
            lift=each(self.lift),
            combine=each(self.combine),
            finish=change(self.finish),
            sweeps=tuple(Sweep(each(sweep.step), each(sweep.then)) for sweep in self.sweeps),
        )


@dataclass(frozen=True, eq=False, repr=False)
class RowOp(Node):
    """Takes in whole rows along `over`: a reduction, a scan or an ordering."""

    # A key of `BUILTINS`, or the spec's own reducer.
    how: str | Reducer
    args: tuple[Node, ...]
    over: tuple[str, ...]
    where: Node | None = None
    # The result where no element is selected.
    empty: Node | None = None

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        return inherited - set(self.over) | set(self.into)

    @property
    def into(self) -> tuple[str, ...]:
        """The axes that take the place of `over`."""
        return ()

    @property
    def kept(self) -> frozenset[str]:
        """The axes that tell one row from another."""
        return self.axes - set(self.into)

    @property
    def name(self) -> str:
        return self.how if isinstance(self.how, str) else self.how.name

    @property
    def gives_index(self) -> bool:
        return isinstance(self.how, str) and BUILTINS[self.how].gives_index


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(RowOp):
    """One value for each row, which takes in its elements in any order."""

    ddof: Node | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(RowOp):
    """For each bin, the reduction of the entries whose `indices` name it. Passes make it from a mask.

    The entries lie along `over`. No operand varies along `bins`, and an index out of range names none.
    """

    ddof: Node | None = None
    bins: tuple[str, ...] = ()
    # One int64 for each of `bins`.
    indices: tuple[Node, ...] = ()

    @property
    def into(self) -> tuple[str, ...]:
        return self.bins

    @property
    def batches(self) -> frozenset[str]:
        """The kept axes that the indices vary along."""
        return self.kept & frozenset().union(*(index.axes for index in self.indices))

    @property
    def columns(self) -> frozenset[str]:
        """The kept axes along which an entry is a whole row of values."""
        return self.kept - self.batches

    def as_mask(self) -> Reduce:
        """What it means."""
        where = self.where or TRUE
        for axis, index in zip(self.bins, self.indices, strict=True):
            where = apply("logical_and", BOOL, where, apply("equal", BOOL, index, Index(INT64, axis)))
        return Reduce(self.dtype, self.how, self.args, self.over, where, self.empty, self.ddof)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(RowOp):
    """At each element, the reduction of the row up to it."""

    reverse: bool = False
    exclusive: bool = False

    @property
    def into(self) -> tuple[str, ...]:
        return self.over


@dataclass(frozen=True, eq=False, repr=False)
class Ordering(RowOp):
    """Needs its row in order: its first elements along `ranks`, or with none its mode or median."""

    ranks: tuple[str, ...] = ()
    descending: bool = False

    @property
    def into(self) -> tuple[str, ...]:
        return self.ranks


@dataclass(frozen=True, eq=False, repr=False)
class At(Node):
    """`value` with each axis of `along` replaced by its index. `outside` may name a padding mode."""

    value: Node
    along: tuple[str, ...]
    indices: tuple[Node, ...]
    outside: Node | str | None

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        fill = [self.outside] if isinstance(self.outside, Node) else []
        kept = self.value.axes - set(self.along)
        return kept.union(*(node.axes for node in (*self.indices, *fill)))


@dataclass(frozen=True, eq=False, repr=False)
class Put(Node):
    """`value` with `new` written at `indices`, for each point of `over` in C order where `where` holds."""

    value: Node
    new: Node
    along: tuple[str, ...]
    indices: tuple[Node, ...]
    where: Node | None
    # The axes that tell one write from another. They may include those of `along`.
    over: tuple[str, ...]
    # Every element, old or new, is a value of this type.
    held: DType

    def own_axes(self, inherited: frozenset[str]) -> frozenset[str]:
        return inherited - set(self.over) | set(self.along)

    @property
    def kept(self) -> frozenset[str]:
        """The axes at each point of which the writes are made afresh."""
        return self.axes - set(self.along)


TRUE, FALSE = Const(BOOL, True), Const(BOOL, False)


def constant(value: Number, dtype: DType = INT64) -> Const:
    return Const(dtype, np.array(value, dtype.numpy).item())


def apply(name: str, dtype: DType, *args: Node) -> Node:
    """A function of operands that already have their types, folded where they are constants."""
    function = FUNCTIONS[name]
    constants = [arg for arg in args if isinstance(arg, Const)]
    if len(constants) == len(args):
        with np.errstate(all="ignore"):
            result = function.numpy(*(np.array(c.value, c.dtype.numpy) for c in constants))
        return constant(result.item(), dtype)
    if name == "where" and isinstance(args[0], Const):
        return args[1] if args[0].value else args[2]
    if name in ("logical_and", "logical_or") and constants:
        decides = constants[0].value == (name == "logical_or")
        return constants[0] if decides else args[1 - args.index(constants[0])]
    return Apply(dtype, function, args)


def cast(node: Node, to: DType) -> Node:
    if node.dtype is to or (isinstance(node, Input) and node.stored is to):
        return node
    if isinstance(node, Cast) and node.to is to:
        return node
    if isinstance(node, Const):
        return constant(convert(np.array(node.value, node.dtype.numpy), to).item(), to.computed)
    return Cast(to.computed, node, to)


def is_call(node: Node, *names: str) -> bool:
    return isinstance(node, Apply) and node.function.name in names


def is_draw(node: Node) -> bool:
    return isinstance(node, Apply) and node.function.rule is Rule.DRAW


def is_zero(node: Node) -> bool:
    return isinstance(node, Const) and node.value == 0


def operands_of(root: Node, name: str) -> list[Node]:
    """The different operands of a chain of one function, however it is bracketed."""
    return [node for node in walk([root], lambda node: not is_call(node, name)) if not is_call(node, name)]


def flattened(root: Node, name: str) -> list[Node]:
    """The same in the order written, each as often as it occurs."""
    if not is_call(root, name):
        return [root]
    return [operand for child in root.children for operand in flattened(child, name)]


def conjuncts(condition: Node) -> list[Node]:
    return operands_of(condition, "logical_and")


def merges_by(reducer: Reducer, index: int) -> str | None:
    """The function that alone combines a field, as in `a.total + b.total`, if there is one."""
    slot, rule = reducer.fields[index], reducer.combine[index]
    operands = {Slot(slot.dtype, "a", slot.name), Slot(slot.dtype, "b", slot.name)}
    if not (isinstance(rule, Apply) and set(rule.args) == operands):
        return None
    return "add" if is_call(rule, "wrapping_add") else rule.function.name


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node under the roots, children first, without looking inside those that `stop`."""
    done: dict[Node, None] = {}
    # The nodes that have been entered, each with its siblings that are still to come.
    path: list[tuple[Node, Iterator[Node]]] = []
    pending = iter(list(roots))
    while True:
        for node in pending:
            if node in done:
                continue
            if (stop and stop(node)) or not node.children:
                done[node] = None
                continue
            path.append((node, pending))
            pending = iter(node.children)
            break
        else:
            if not path:
                return list(done)
            node, pending = path.pop()
            done[node] = None


def pointwise_parts(roots: Iterable[Node]) -> list[Node]:
    """The roots, and all that they are made from by functions and casts alone."""
    return walk(roots, lambda node: not isinstance(node, Apply | Cast))


def rewrite(
    roots: Iterable[Node],
    change: Callable[[Node, Node], Node],
    stop: Callable[[Node], bool] | None = None,
) -> dict[Node, Node]:
    """Maps each node to `change(node, node with its children already rewritten)`."""
    new: dict[Node, Node] = {}
    rewritten = new.__getitem__
    for node in walk(roots, stop):
        is_kept = not node.children or (stop and stop(node))
        new[node] = change(node, node if is_kept else node.with_children(rewritten))
    return new


def substitute(root: Node, replacements: dict[Node, Node]) -> Node:
    return rewrite([root], replacements.get, replacements.__contains__)[root]
