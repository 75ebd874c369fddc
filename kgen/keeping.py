"""Chooses what a forward pass keeps for its backward pass: what is cheaper to store than to recompute.

    y = gelu(sum(x * w, over=k) + bias)     keeps the sum with its bias, in the type of `x` and `w`
    y = x * rsqrt(mean(x * x, over=k))      keeps one number for each row

Together those values take no more memory than the inputs and the outputs do.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kgen.call import Call
from kgen.dtypes import DType
from kgen.gradients.rows import half_type
from kgen.ir.functions import Rule
from kgen.ir.nodes import Apply, At, Cast, Input, Node, Put, Reduce, RowOp, Scan, is_call, is_zero, walk
from kgen.ir.products import has_matrix_product
from kgen.ir.program import Output
from kgen.ir.reductions import BUILTINS
from kgen.ir.stops import plain_forms, without_stops
from kgen.lang.derived import backward_spec, sharing_specs
from kgen.lang.derived_shapes import derived_call
from kgen.lang.program import BoundSpec, bind, bind_with_stops
from kgen.lang.spec import Kept, Spec
from kgen.passes.costs import Costs, instructions
from kgen.target import Target


@dataclass(frozen=True)
class Split:
    forward: Spec
    backward: Spec
    # The outputs of the first that the second takes, by keyword.
    kept: tuple[str, ...]
    # The inputs of which the second needs more than the shape and the dtype.
    reads: frozenset[str]


def split(call: Call, wrt: Iterable[str], target: Target | None = None) -> Split:
    """The pair is right for any call with these dtypes, switches, omitted inputs and broadcasts."""
    source, plain = call.program, backward_spec(call.program.spec, wrt)
    assert plain.origin
    floats = (name for name, output in source.outputs.items() if output.dtype.is_float)
    given = {plain.origin.given[name]: call.shapes.of(name) for name in floats}
    gradient, shapes = derived_call(plain, source, call.shapes, call.scalars.params, given)
    costs = Costs(shapes, replace(call.scalars, sizes=shapes.sizes), target or Target())
    marked = gradient.variant.geometries[-1].broadcasts.applied(bind_with_stops(source.spec, source.variant))
    forward = without_stops(marked)
    # The results of a gradient may have the names of its own gradient's.
    kept = () if source.spec.origin else tuple(_Keeper(forward, gradient, costs, _twice(marked)).chosen())
    specs = sharing_specs(plain, kept) if kept else (source.spec, plain)
    read = (node.name for node in bind(specs[1], gradient.variant).nodes if isinstance(node, Input))
    return Split(*specs, tuple(own.name for own in kept), frozenset(read) & frozenset(source.inputs))


def _twice(marked: BoundSpec) -> set[Node]:
    """The values that are written with a `stop_gradient` inside and without. One array cannot be both."""
    return {node for node, count in Counter(plain_forms(marked).values()).items() if count > 1}


@dataclass(frozen=True)
class _Keeper:
    forward: BoundSpec
    gradient: BoundSpec
    costs: Costs
    barred: set[Node]

    @cached_property
    def _users(self) -> dict[Node, list[Node]]:
        users = defaultdict[Node, list[Node]](list)
        for node in self.gradient.nodes:
            for child in dict.fromkeys(node.children):
                users[child].append(node)
        return users

    def chosen(self) -> Iterator[Kept]:
        forward, costs = self.forward, self.costs
        room = sum(costs.size(forward.declared[name]) * dtype.size for name, dtype in forward.inputs.items())
        room += sum(costs.size(output.axes) * output.dtype.size for output in forward.outputs.values())
        known, needed = (
            {*forward.nodes} - self.barred,
            {output.value for output in self.gradient.outputs.values()},
        )
        taken = {
            *self.gradient.dtypes,
            *self.gradient.spec.inputs,
            *forward.spec.outputs,
            *forward.spec.params,
        }
        kept: set[Node] = set()
        for node in reversed(self.gradient.nodes):
            if node not in needed or node in kept:
                continue
            if node in known and (row := self._row_behind(node, needed)) and self._may_keep(row):
                own = self._as_kept(node, row, taken)
                is_new = own.name not in forward.outputs
                size = costs.size(own.axes) * own.dtype.size
                saved = self._cycles(row) - costs.moving(size * (1 + is_new))
                if saved > costs.target.kept_cycles and size * is_new <= room:
                    room -= size * is_new
                    taken.add(own.name)
                    yield own
                    continue
            needed.update(node.children)

    def _row_behind(self, node: Node, needed: set[Node]) -> RowOp | None:
        """The reduction that this value is made from pointwise, if nothing else uses the steps between."""
        pending = [node]
        while pending:
            own = pending.pop()
            if isinstance(own, RowOp):
                return own
            if isinstance(own, Apply | Cast):
                pending += [
                    x
                    for x in own.children
                    if x.axes == node.axes and self._users[x] == [own] and x not in needed
                ]
        return None

    def _may_keep(self, row: RowOp) -> bool:
        """An extreme is compared with its row's elements, which must then be worked out to the same bits."""
        if not (isinstance(row.how, str) and BUILTINS[row.how].picks and row.dtype.is_float):
            return True
        below = walk(row.args)
        rounds = any(
            isinstance(node, RowOp) or is_call(node, "add", "subtract")
            for node in below
            if node.dtype.is_float
        )
        return not rounds or not self._is_compared(row, exactly=True)

    def _is_compared(self, value: Node, exactly: bool = False) -> bool:
        """Whether the least change to it could turn a test. Rounding changes no sign, nor an infinity."""
        for node in self._after(value):
            if (
                isinstance(node, Apply)
                and node.function.rule is Rule.COMPARISON
                and node.args[0].dtype.is_float
            ):
                others = [arg for arg in node.args if arg is not value]
                is_safe = len(others) == 1 and (is_zero(others[0]) or (exactly and others[0].uniform))
                if not is_safe and (not exactly or value in node.args or self._moves(value, node)):
                    return True
            elif not exactly and _is_step(node):
                return True
        return False

    def _moves(self, value: Node, test: Node) -> bool:
        return value in walk(test.children, lambda node: not isinstance(node, At))

    def _after(self, value: Node) -> list[Node]:
        """What the gradient makes of it, up to the next sums."""
        found = {value: None}
        for node in self.gradient.nodes:
            if any(child in found for child in node.children) and not _is_sum(node):
                found[node] = None
        return [*found][1:]

    def _as_kept(self, node: Node, row: RowOp, taken: set[str]) -> Kept:
        forward = self.forward
        half = half_type(row) if isinstance(row, Reduce) and has_matrix_product([row]) else None
        is_exact = self.costs.widths.holders(node)
        may_round = (
            half and node.dtype.is_float and not self._is_compared(node) and not self._has_statistics(node)
        )
        for name, output in forward.outputs.items():
            holds = output.dtype in is_exact or (may_round and output.dtype.is_float and output.dtype is half)
            if (
                output.value is node
                and holds
                and {*output.axes} == node.axes
                and name not in forward.spec.updates
            ):
                return Kept(name, node, output.dtype, output.axes)
        name = f"kept_{forward.labels.get(node) or row.name}"
        while name in taken:
            name += "_"
        dtype: DType = half if half and may_round else is_exact[0]
        return Kept(name, node, dtype, self._layout(node))

    def _has_statistics(self, value: Node) -> bool:
        """Whether a reduction other than a product takes it in. A softmax would magnify its rounding."""
        rows = (node for node in self.forward.nodes if isinstance(node, RowOp) and node is not value)
        needed = (row for row in rows if row in self._users and not has_matrix_product([row]))
        return any(value in walk(row.args) for row in needed)

    def _layout(self, node: Node) -> tuple[str, ...]:
        """That of the output or the input which shares most of its axes."""
        outputs: Iterable[Output] = self.forward.outputs.values()
        layouts = [*(output.axes for output in outputs), *self.forward.declared.values()]
        like = max(layouts, key=lambda axes: len(node.axes.intersection(axes)))
        others = [axis for axis in self.forward.axes if axis in node.axes and axis not in like]
        shared = [axis for axis in like if axis in node.axes]
        return (*others, *shared) if like[-1:] == (*shared[-1:],) else (*shared, *others)

    def _cycles(self, row: RowOp) -> float:
        """To work it out again."""
        costs = self.costs
        points = costs.size(row.kept.union(row.over))
        if isinstance(row, Reduce) and has_matrix_product([row]):
            return (
                costs.multiplying(points, wide_factors=2 * (half_type(row) is None))
                + costs.target.launch_cycles
            )
        parts = walk(row.children, lambda node: isinstance(node, RowOp | Put))
        work = costs.computing(points * sum(map(instructions, parts)))
        if any(has_matrix_product([part]) for part in parts):
            return work + sum(self._cycles(part) for part in parts if isinstance(part, RowOp))
        if costs.size(row.over) <= costs.target.serial_points:
            return work
        passes = 1 if isinstance(row, Reduce) else 3 if isinstance(row, Scan) else 10
        return max(work, costs.moving(passes * points * row.args[0].dtype.size))


def _is_sum(node: Node) -> bool:
    return isinstance(node, Reduce) and node.how == "sum"


def _is_step(node: Node) -> bool:
    is_whole = isinstance(node, Cast) and node.value.dtype.is_float and not node.to.is_float
    return is_whole or (
        is_call(node, "floor", "ceil", "round", "trunc", "floor_divide", "remainder") and node.dtype.is_float
    )
