"""Tries some results as a sweep: one kernel in which a product feeds a product, a tile of columns at a time.

    s = dot(q, k, over=d)                                   the first product, for rows i and columns j
    y = dot(bfloat16(exp(s - max(s, over=j))), v, over=j)   the second, for rows i and outputs e

Between the two there may be any pointwise maths, and a maximum that the sums can be repaired for. Any other
reduction that the terms wait for takes a round of its own through the columns, in the same kernel.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

from kgen.dtypes import BOOL, FLOAT32, FLOAT64, DType
from kgen.formulas import estimate, surely_at_most
from kgen.ir.exponentials import repairable
from kgen.ir.nodes import Apply, At, Cast, Node, Reduce, RowOp, is_call, is_zero, walk
from kgen.passes.costs import Costs
from kgen.passes.forms import Axes, Form, Result
from kgen.passes.placement import Placement

# The smallest tiles have this many lines of the first products' factors, beside this many other bytes.
_LEAST_LINES, _OTHER_BYTES = 96, 32 * 1024
# Outputs beyond this many take the first products again. Beyond this depth, tiles are small.
_WIDEST, _ROOMY_DEPTH = 256, 256
# A sweep's products take this many times as long as plain ones: usually, in small tiles, and without a GPU's
# fast tensor cores.
_SLOWER, _SLOWER_IF_DEEP, _SLOWER_IF_WIDE = 1.15, 1.6, 50
# A sweep without tensor cores is a last resort, so this many times as much is stored instead.
_MORE_IN_LANES = 16
# A stored score is written and read again, and so is a weight that waits for a reduction of its row.
_PASSES, _PASSES_WITH_STATISTICS = 1, 3
_IS_SMALL = "the call is so small that simpler kernels are as quick"
_HAS_FEW_ROWS = "it has too few rows to fill a tile, and is small beside its factors"
# On the CPU, a column must bring this many multiplications.
_THINNEST = 16


@dataclass(frozen=True)
class Roles:
    """The axes of a second product."""

    rows: Axes
    columns: Axes
    outputs: Axes
    # Those of the rows and of the batch.
    kept: Axes
    # What the first products sum over.
    depth: Axes

    def is_wide(self, costs: Costs) -> bool:
        """Then even a small call is swept: a thread by itself would take long over each first product.

        Few rows of many outputs are a decoder's, whose kernel should serve its first steps too.
        """
        side = costs.target.product_side
        if costs.target.is_cpu or costs.size(self.outputs) <= side:
            return False
        return costs.about(self.rows) <= side or costs.about(self.depth) > side

    def suits(self, costs: Costs, axes: Axes) -> bool:
        """Whether a result with these axes can share its kernel. Outputs of one length share their loop."""
        own, lengths = axes - self.kept, costs.shapes.lengths
        if own == self.outputs or not (axes > self.kept and own.isdisjoint(self.columns)):
            return axes == self.kept | self.outputs
        return len(own) == len(self.outputs) == 1 and lengths[min(own)] == lengths[min(self.outputs)]


def sweep_for(
    costs: Costs, stored: Mapping[Node, DType], results: Sequence[Result], least: float
) -> "Sweeping | None":
    own = {result.value for result in results if result.name is None}
    below = _pointwise_below([result.value for result in results], lambda n: n in stored and n not in own)
    for roles in filter(None, (roles_of(costs, stored, node) for node in below)):
        shapes = {costs.shapes.spanning(result.axes) for result in results}
        shapes = shapes - {roles.kept} or shapes
        if roles.kept | roles.outputs in shapes and all(roles.suits(costs, shape) for shape in shapes):
            sweep = Sweeping(costs, stored, results, least, roles)
            # With one output, a second product is one more statistic of its row.
            has_parts = sweep.firsts and (sweep.seconds or not roles.outputs)
            if sweep.is_possible and has_parts and not sweep.hindrance:
                return sweep
    return None


def roles_of(costs: Costs, stored: Mapping[Node, DType], node: Node) -> Roles | None:
    """If it is a product, one of whose factors is made from a product pointwise."""
    if not (_is_product(node) and costs.target.tuned and costs.size(node.axes)):
        return None
    spanning, least = costs.shapes.spanning, costs.target.product_depth
    columns = spanning(node.over)
    for weight, value in (node.args, node.args[::-1]):
        own = node.axes - weight.axes - (node.where or weight).axes
        outputs = spanning(own)
        below = (n for n in _pointwise_below([weight], stored.__contains__) if _is_product(n))
        firsts = {first: sides for first in below if (sides := _sides(first, columns))}
        rows = [spanning(node.axes - value.axes - moving.axes) for _, moving in firsts.values()]
        has_outputs = bool(own) if costs.target.is_cpu else costs.about(outputs) >= least
        if not (rows and has_outputs and columns):
            continue
        depth = frozenset(axis for first in firsts for axis in first.over)
        roles = Roles(max(rows, key=costs.size), columns, outputs, spanning(node.axes) - outputs, depth)
        if roles.is_wide(costs) or costs.about(columns) >= least:
            return roles
    return None


def may_repeat(node: RowOp, homes: Sequence[Placement]) -> bool:
    """Whether these kernels may each work out a first product, or a statistic of one, for themselves.

    They may round it differently, so none may compare it with what another has made of it.
    """
    sweeps = [home for home in homes if isinstance(home, Sweeping)]
    if any(node in sweep.statistics for sweep in sweeps):
        return sweeps == homes and all(node in sweep.statistics for sweep in sweeps)
    pairs = homes[0].spanning(node.axes)
    return (
        any(node in sweep.firsts for sweep in sweeps)
        and not any(pairs <= home.spanning(result.axes) for home in homes for result in home.results)
        and not any(_compares(home, node) for home in homes)
    )


def _compares(kernel: Placement, first: Node) -> bool:
    made = {node for node in kernel.reads if first in walk([node])}
    tests = (node for node in walk(kernel.values, kernel.reads.__contains__) if node.dtype is BOOL)
    operands = (walk(test.children, kernel.reads.__contains__) for test in tests)
    return any(first in own and not made.isdisjoint(own) for own in operands)


def _is_product(node: Node) -> TypeGuard[Reduce]:
    return isinstance(node, Reduce) and node.how == "dot" and node.dtype in (FLOAT32, FLOAT64)


def _sides(node: Node, columns: Axes) -> tuple[Node, Node] | None:
    """Of a first product: the factor that stays the same along the columns, and the one that does not."""
    if not _is_product(node) or node.where or not columns.isdisjoint(node.over):
        return None
    held, moving = sorted(node.args, key=lambda factor: bool(factor.axes & columns))
    return (held, moving) if moving.axes & columns and not held.axes & columns else None


def _pointwise_below(roots: Sequence[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    below = walk(roots, lambda node: is_leaf(node) or not isinstance(node, Apply | Cast))
    return [node for node in below if not is_leaf(node)]


class Sweeping(Placement):
    def __init__(
        self,
        costs: Costs,
        stored: Mapping[Node, DType],
        results: Sequence[Result],
        least: float,
        roles: Roles,
    ) -> None:
        self.roles = roles
        # Each product's factors: the one along the rows, and then the other.
        self.firsts: dict[Reduce, tuple[Node, Node]] = {}
        self.seconds: dict[Reduce, tuple[Node, Node]] = {}
        self.statistics: list[Reduce] = []
        # The reductions of the row that some term waits for, and that no sum can be repaired for.
        self.awaited: list[RowOp] = []
        parallel = roles.kept.union(roles.outputs, *(costs.shapes.spanning(own.axes) for own in results))
        self.outputs = parallel - roles.kept
        super().__init__(costs, stored, results, Form(parallel, roles.columns), least)

    @property
    def alike(self) -> tuple[str, ...]:
        return tuple(sorted(self.outputs)) if self.outputs != self.roles.outputs else ()

    def _is_leaf(self, node: Node) -> bool:
        return node in self.wanted or super()._is_leaf(node)

    def _place(self) -> None:
        while more := dict.fromkeys(self._misplaced()):
            self.wanted |= more
        self.reads = {
            node for node in walk(self.values, self._is_leaf) if self._is_leaf(node) and not node.uniform
        }
        self.rows = [*self.firsts, *self.seconds, *self.statistics]
        self._work = self._fused_cycles if self.firsts else 0

    def _misplaced(self) -> Iterator[Node]:
        """Sorts the reductions into their parts, and gives the values that have none."""
        roles, spanning = self.roles, self.spanning
        self.firsts, self.seconds, self.statistics, self.awaited = {}, {}, [], []
        folds = self._rows_in(self.values)
        for node in folds:
            is_along = isinstance(node, Reduce) and spanning(node.over) == roles.columns
            if (
                isinstance(node, Reduce)
                and is_along
                and spanning(node.axes) <= roles.kept
                and not node.gives_index
            ):
                self.statistics.append(node)
            elif _is_product(node) and is_along and (sides := self._as_second(node)):
                self.seconds[node] = sides
            else:
                yield node
                continue
            late = self._late_in(node)
            self.awaited += [row for row in late if row not in self._peak_of(node)]
            folds += [row for row in late if row not in folds]
        terms = [child for node in self.statistics for child in node.children]
        terms += [x for node, sides in self.seconds.items() for x in (sides[0], node.where) if x]
        for node in self._rows_in(terms):
            sides = _sides(node, roles.columns)
            if _is_product(node) and sides and self._is_first(node, sides[1]):
                self.firsts[node] = sides
            elif node not in self.statistics:
                yield node
        factors = [
            *(x for sides in self.firsts.values() for x in sides),
            *(s[1] for s in self.seconds.values()),
        ]
        moved = [
            node for node in _pointwise_below([*self.values, *terms], self._is_leaf) if isinstance(node, At)
        ]
        inside = walk([*factors, *moved], lambda node: self._is_leaf(node) or isinstance(node, RowOp))
        yield from (node for node in inside if isinstance(node, RowOp) and not self._is_leaf(node))

    def _rows_in(self, roots: Sequence[Node]) -> list[RowOp]:
        return [node for node in _pointwise_below(roots, self._is_leaf) if isinstance(node, RowOp)]

    def _late_in(self, fold: Node) -> list[RowOp]:
        return [n for n in self._rows_in(fold.children) if self.spanning(n.over) == self.roles.columns]

    def _peak_of(self, total: Reduce) -> list[RowOp]:
        """The maximum that a sum can be repaired for, if there is one."""
        late = self._late_in(total)
        if total.how not in ("sum", "dot") or (total.where and {*late} & {*self._rows_in([total.where])}):
            return []
        weight = repairable(total.args, late, self.costs.is_positive)
        peak = weight and weight.reference
        if not (weight and isinstance(peak, Reduce)):
            return []
        return [peak] * ((peak.how, peak.args, peak.where) == ("max", (weight.score,), None))

    def _as_second(self, node: Reduce) -> tuple[Node, Node] | None:
        roles, axes = self.roles, self.spanning(node.axes)
        weight, value = sorted(node.args, key=lambda factor: bool(factor.axes & self.outputs))
        fits = (
            axes <= self.form.parallel and roles.suits(self.costs, axes) and value.axes.isdisjoint(roles.rows)
        )
        is_shared = self.outputs.isdisjoint(weight.axes | (node.where or weight).axes)
        return (weight, value) if fits and is_shared else None

    def _is_first(self, node: Reduce, moving: Node) -> bool:
        roles = self.roles
        is_inside = self.spanning(node.axes) <= roles.kept | roles.columns
        return is_inside and moving.axes.isdisjoint(roles.rows) and self.costs.size(node.over) > 1

    @property
    def _streamed(self) -> list[Node]:
        """The factors that each tile of rows loads again."""
        return [sides[1] for sides in (*self.firsts.values(), *self.seconds.values())]

    def _is_copy(self, factor: Node) -> bool:
        while not self._is_leaf(factor):
            if isinstance(factor, At) and (not isinstance(factor.outside, Node) or is_zero(factor.outside)):
                factor = factor.value
            elif is_call(factor, "where") and is_zero(factor.children[2]):
                factor = factor.children[1]
            else:
                return False
        return True

    def _is_narrow(self, factor: Node) -> bool:
        return self.costs.widths.holders(factor)[0].size <= 2

    @cached_property
    def _pairs(self) -> int:
        return self.costs.size(self.roles.kept | self.roles.columns)

    @cached_property
    def _depth(self) -> int:
        return sum(self.costs.size(node.over) for node in self.firsts)

    def _multiplying(self, products: Mapping[Reduce, tuple[Node, Node]]) -> float:
        costs = self.costs
        return sum(
            costs.multiplying(
                costs.size(node.axes | {*node.over}), sum(not self._is_narrow(x) for x in sides)
            )
            for node, sides in products.items()
        )

    @property
    def _is_in_lanes(self) -> bool:
        is_double = any(node.dtype is FLOAT64 for node in (*self.firsts, *self.seconds))
        return is_double or {*self.costs.target.engines} == {"lanes"}

    @cached_property
    def _fused_cycles(self) -> float:
        target, is_narrow = self.costs.target, all(map(self._is_narrow, self._streamed))
        widest = _WIDEST if target.is_cpu else _WIDEST // (2 - is_narrow) // max(len(self.seconds), 1)
        repeats = -(-self.costs.size(self.roles.outputs) // max(widest, 1))
        has_cores = not self._is_in_lanes and (is_narrow or target.fast_tensor_cores)
        slower = _SLOWER_IF_DEEP if self._depth > _ROOMY_DEPTH else _SLOWER
        repeats *= 1 + bool(self.awaited)
        work = self._multiplying(self.firsts) * repeats + self._multiplying(self.seconds)
        if self.awaited and not target.is_cpu:
            # Blocks cannot share a row then, so few rows leave much of the device idle.
            work *= max(target.multiprocessors * target.sweep_rows / self.costs.size(self.roles.kept), 1)
        return work * (slower if has_cores or target.is_cpu else _SLOWER_IF_WIDE)

    @cached_property
    def hindrance(self) -> str | None:
        """Why it is better to store the first product."""
        costs, target = self.costs, self.costs.target
        if target.is_cpu:
            return self._hindrance_in_the_cache()
        is_narrow = all(self._is_narrow(x) for sides in self.firsts.values() for x in sides)
        most = (target.block_shared_bytes - _OTHER_BYTES) // (_LEAST_LINES * (2 if is_narrow else 6))
        if self._depth > (most := max(most, _ROOMY_DEPTH)):
            return f"its {self._depth:,} terms are more than the {most:,} that a tile can hold whole"
        size = self._pairs * sum(node.dtype.size for node in self.firsts)
        if not surely_at_most(
            size, target.stored_scores_bytes * (_MORE_IN_LANES if self._is_in_lanes else 1)
        ):
            return None
        if not self.roles.is_wide(costs) and estimate(self._pairs) * self._depth < target.small_points:
            return _IS_SMALL
        is_copied = all(self._is_narrow(x) and self._is_copy(x) for x in self._streamed)
        if costs.size(self.roles.rows) < target.product_side and (self.awaited or not is_copied):
            return _HAS_FEW_ROWS
        passes = _PASSES_WITH_STATISTICS if self.statistics else _PASSES
        # Small tiles are slow to start too, which is about what a launch saves.
        launch = target.launch_cycles * (self._depth <= _ROOMY_DEPTH)
        apart = self._multiplying(self.firsts | self.seconds) + passes * (costs.moving(size) + launch)
        return None if self._fused_cycles <= apart else "one kernel for both is estimated to take longer"

    def _hindrance_in_the_cache(self) -> str | None:
        costs, target = self.costs, self.costs.target
        most = target.cached_sweep_depth // max(node.dtype.size for node in self.firsts)
        if self._depth > most:
            return f"its {self._depth:,} terms are more than the {most:,} that a tile can hold whole"
        rows, terms = costs.size(self.roles.rows), self._depth + costs.size(self.roles.outputs)
        # So few rows cannot pay for a copy of lines that fill no vector, or that overflow the nearest cache.
        if rows * terms < _THINNEST or (rows <= 2 and self._depth > 2 * _ROOMY_DEPTH):
            return _HAS_FEW_ROWS
        return _IS_SMALL if self._pairs * terms < target.small_points else None
