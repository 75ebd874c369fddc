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
from kgen.dtypes import BFLOAT16, DType
from kgen.gradients.rows import half_type
from kgen.gradients.tape import STEPS, compares_floats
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

    @cached_property
    def _roots(self) -> list[Node]:
        return [output.value for output in self.gradient.outputs.values()]

    def chosen(self) -> Iterator[Kept]:
        """From the results down, so that nothing is kept that only a kept value needed."""
        forward, costs = self.forward, self.costs
        room = sum(costs.size(forward.declared[name]) * dtype.size for name, dtype in forward.inputs.items())
        room += sum(costs.size(output.axes) * output.dtype.size for output in forward.outputs.values())
        known, needed = {*forward.nodes} - self.barred, {*self._roots}
        taken = {
            *self.gradient.dtypes,
            *self.gradient.spec.inputs,
            *forward.spec.outputs,
            *forward.spec.params,
        }
        for node in reversed(self.gradient.nodes):
            if node not in needed:
                continue
            if node in known and (offer := self._offer(node, needed, taken)):
                own, cycles = offer
                size, is_new = costs.size(own.axes) * own.dtype.size, own.name not in forward.outputs
                if (
                    cycles - costs.moving(size * (1 + is_new)) > costs.target.kept_cycles
                    and size * is_new <= room
                ):
                    room -= size * is_new
                    taken.add(own.name)
                    yield own
                    continue
            needed.update(node.children)

    def _offer(self, node: Node, needed: set[Node], taken: set[str]) -> tuple[Kept, float] | None:
        """How a value could be kept, and the time that it takes to get otherwise."""
        steps = walk(
            [node], lambda own: not isinstance(own, Apply | Cast) or self._is_shared(own, node, needed)
        )
        rows = (own for own in steps if isinstance(own, RowOp) and not self._is_shared(own, node, needed))
        if (row := next(rows, None)) is None:
            own = self._as_output(node, None)
            return (own, self._reading(node)) if own else None
        if self._must_match(row):
            return None
        half = half_type(row) if isinstance(row, Reduce) and has_matrix_product([row]) else None
        half = (
            half
            if node.dtype.is_float and not (self._has_steps(node) or self._has_statistics(node))
            else None
        )
        name = f"kept_{self.forward.labels.get(node) or row.name}"
        while name in taken:
            name += "_"
        # Float16 has too little range for just any function of a product.
        fits = half is BFLOAT16 or all(
            is_call(own, "add", "subtract") for own in steps if row in walk(own.children)
        )
        dtype = half if half and fits else self.costs.widths.holders(node)[0]
        return self._as_output(node, half) or Kept(name, node, dtype, self._layout(node)), self._cycles(row)

    def _is_shared(self, part: Node, whole: Node, needed: set[Node]) -> bool:
        """Whether it would be needed even if the whole were kept."""
        return part is not whole and (part.axes != whole.axes or part in needed or len(self._users[part]) > 1)

    def _as_output(self, node: Node, rounded: DType | None) -> Kept | None:
        holders = [*self.costs.widths.holders(node), rounded]
        for name, output in self.forward.outputs.items():
            is_it = output.value is node and output.dtype in holders and {*output.axes} == node.axes
            if is_it and name not in self.forward.spec.updates and not isinstance(node, Input):
                return Kept(name, node, output.dtype, output.axes)
        return None

    def _reading(self, node: Node) -> float:
        """The time to read the inputs that only this value needs."""
        own = {*walk([node])} - {*walk(self._roots, lambda other: other is node)}
        return self.costs.moving(
            sum(self.costs.size(x.axes) * x.stored.size for x in own if isinstance(x, Input))
        )

    def _must_match(self, row: RowOp) -> bool:
        """Whether it is an extreme that is looked for among values that might now round otherwise."""
        if not (isinstance(row.how, str) and BUILTINS[row.how].picks):
            return False
        floats = (node for node in walk(row.args) if node.dtype.is_float)
        if not any(isinstance(node, RowOp) or is_call(node, "add", "subtract") for node in floats):
            return False
        tests = (node for node in self.gradient.nodes if compares_floats(node))
        sides = (
            side for test in tests if not any(x.uniform for x in test.children) for side in test.children
        )
        return row in walk(sides, lambda node: not isinstance(node, At))

    def _has_steps(self, value: Node) -> bool:
        """Whether the gradient jumps as the value changes, other than at 0, which no rounding crosses."""
        after = {value}
        for node in self.gradient.nodes:
            if after.isdisjoint(node.children) or (isinstance(node, Reduce) and node.how == "sum"):
                continue
            after.add(node)
            is_at_zero = value in node.children and (
                is_call(node, "sign") or any(map(is_zero, node.children))
            )
            is_whole = isinstance(node, Cast) and node.value.dtype.is_float and not node.to.is_float
            if is_whole or (not is_at_zero and (compares_floats(node) or is_call(node, *STEPS))):
                return True
        return False

    def _has_statistics(self, value: Node) -> bool:
        """Whether the gradient needs a reduction of it that is no product. A softmax magnifies rounding."""
        rows = (node for node in self.forward.nodes if isinstance(node, RowOp) and node in self._users)
        return any(value in walk(row.args) for row in rows if not has_matrix_product([row]))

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
            # After another product it is a sweep, whose results reach their users through memory.
            is_swept = has_matrix_product(own for own in walk(row.args) if own.axes & {*row.over})
            passed = 2 * costs.size(row.kept) * row.dtype.size * is_swept
            multiplying = costs.multiplying(points, wide_factors=2 * (half_type(row) is None))
            return multiplying + costs.moving(passed) + costs.target.launch_cycles
        parts = walk(row.children, lambda node: isinstance(node, RowOp | Put))
        work = costs.computing(points * sum(map(instructions, parts)))
        if any(has_matrix_product([part]) for part in parts):
            return work + sum(self._cycles(part) for part in parts if isinstance(part, RowOp))
        if costs.size(row.over) <= costs.target.serial_points:
            return work
        passes = 1 if isinstance(row, Reduce) else 3 if isinstance(row, Scan) else 10
        return max(work, costs.moving(passes * points * row.args[0].dtype.size))
