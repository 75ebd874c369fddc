"""Cuts a Program into kernels: what is stored between them, and which results share one.

    y = dot(a, b, over=k) * rsqrt(dot(a, a, over=k))

    kernel 1, for m, along k:     scale#1 = rsqrt(dot(a, a, over=k))
    kernel 2, for m n, along k:   y = dot(a, b, over=k) * scale#1

Each result joins the kernel that it saves most time in, and each kernel then asks for the values that it
wants stored. Those become results in their turn, until no kernel asks for more.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from graphlib import TopologicalSorter

from kgen.dtypes import DType
from kgen.ir.nodes import Apply, At, Cast, Input, Node, RowOp, Scan, cast, rewrite, walk
from kgen.ir.program import Output, Program
from kgen.passes.costs import Costs
from kgen.passes.folded_scans import Folding, folded_for, folding_of
from kgen.passes.forms import Result, forms_for
from kgen.passes.placement import Placement, is_plain_product
from kgen.passes.reduced_scans import reduced_scan_for
from kgen.passes.stencils import stencil_for, stencils_below
from kgen.passes.sweeps import Sweeping, may_repeat, roles_of, sweep_for


@dataclass(frozen=True, eq=False)
class Group(Program):
    """What one kernel computes. Its inputs and outputs include temporaries, whose names have a space."""

    parallel: tuple[str, ...]
    row: tuple[str, ...]
    # The axes of its scans, if they run from the end.
    backwards: tuple[str, ...]
    # The temporaries that are factors of products. The copy engine needs each of their lines aligned.
    aligned: frozenset[str]
    # The axis along which its scans are reduced at each step, if there is one.
    folded: tuple[str, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True, eq=False)
class Swept(Group):
    """A group in which products along the row are made of other products, which are never stored."""

    # Output axes of one length, which no result has two of. They share their loops.
    alike: tuple[str, ...]


def partition(program: Program, costs: Costs) -> list[Group]:
    """In running order."""
    cutter = _Cutter(program, costs)
    while wanted := cutter.wanted(kernels := cutter.kernels()):
        cutter.stored |= wanted
    return cutter.groups(kernels)


class _Cutter:
    def __init__(self, program: Program, costs: Costs) -> None:
        self.program, self.costs = program, costs
        self.stored: dict[Node, DType] = {}
        outputs = (Result(name, out.dtype, out.axes, out.value) for name, out in program.outputs.items())
        self.outputs = sorted(
            (result for result in outputs if costs.size(result.axes)),
            key=lambda result: -len(costs.shapes.spanning(result.axes)),
        )
        size = sum(
            costs.size(node.axes) * node.stored.size for node in program.nodes if isinstance(node, Input)
        )
        self.has_scans = any(isinstance(node, Scan) for node in program.nodes)
        # The scans that are reduced at once, and those of them whose reductions have been stored for that.
        self.foldings, self.offered = self._foldings(), set[Node]()
        self.least = costs.moving(size + sum(costs.size(r.axes) * r.dtype.size for r in self.outputs))

    def _foldings(self) -> dict[Node, Folding]:
        scans, outputs = (
            (n for n in self.program.nodes if isinstance(n, Scan)),
            {r.value for r in self.outputs},
        )
        return {scan: own for scan in scans if (own := folding_of(self.costs, scan, self._users, outputs))}

    def kernels(self) -> list[Placement]:
        """With what is stored so far."""
        eager = self._gathered(stores_and_folds=True)
        if not any(map(_stores_and_folds, eager)):
            return eager
        # A stored matrix is read again, and that pass may be able to take its statistics for nothing.
        late = self._gathered(stores_and_folds=False)
        saved = sum(kernel.cycles for kernel in late) - sum(kernel.cycles for kernel in eager)
        return eager if saved > self.costs.target.launch_cycles else late

    def _gathered(self, stores_and_folds: bool) -> list[Placement]:
        """Each result in turn joins a kernel or starts one. It comes after all that it reads."""
        temporaries = [
            Result(None, self.stored[node], self._layout(node), node)
            for node in self.program.nodes
            if node in self.stored and self.costs.size(node.axes)
        ]
        kernels: list[Placement] = []
        for result in [*temporaries, *self.outputs]:
            alone = self._best([result])
            assert alone is not None
            before = _earlier(kernels, alone)
            joined = {
                i: both
                for i, kernel in enumerate(kernels)
                if not any(kernel in _earlier(kernels, other) for other in before)
                and (both := self._joined(kernel, alone))
                and (stores_and_folds or not _stores_and_folds(both))
                # Together they may work out what one alone wants stored, and so read more.
                and not any(
                    both.own & other.reads for other in _earlier(kernels, both) if other is not kernel
                )
            }
            gains = {i: kernels[i].cycles + alone.cycles - both.cycles for i, both in joined.items()}
            if gains and gains[best := max(gains, key=gains.__getitem__)] >= 0:
                kernels[best] = joined[best]
            else:
                kernels.append(alone)
        return kernels

    def _joined(self, kernel: Placement, alone: Placement) -> Placement | None:
        shares = (kernel.own | {*kernel.rows}) & (alone.reads | {*alone.rows})
        # Beside tiles, other work has few threads and no spare registers.
        if (kernel.tiled or alone.tiled) and not shares:
            return None
        both = self._best([*kernel.results, *alone.results])
        # Any other kernel would store the first products, which its estimate leaves out.
        has_sweep = any(isinstance(own, Sweeping) for own in (kernel, alone))
        return None if has_sweep and not isinstance(both, Sweeping) else both

    def _best(self, results: Sequence[Result]) -> Placement | None:
        costs = self.costs
        stencil = stencil_for(costs, self.stored, results, self.least)
        # The CPU's stencils take wide products too, and would store the one that feeds theirs.
        if stencil and not (costs.target.is_cpu and stencil.wanted):
            return stencil
        if found := sweep_for(costs, self.stored, results, self.least) or stencil:
            return found
        if self.foldings and (folded := folded_for(costs, self.stored, results, self.least, self.foldings)):
            return folded
        forms = forms_for(costs, results, self._outermost(results))
        reduced = (reduced_scan_for(costs, self.stored, results, form, self.least) for form in forms)
        if self.has_scans and (in_stages := next(filter(None, reduced), None)):
            return in_stages
        tried = (Placement(costs, self.stored, results, form, self.least) for form in forms)
        possible = [placement for placement in tried if placement.is_possible]
        if len(possible) < 2:
            return next(iter(possible), None)

        def rank(placement: Placement) -> tuple[float, bool, bool, int]:
            form = placement.form
            along = any(
                costs.contiguous.get(n.name) in form.row for n in placement.reads if isinstance(n, Input)
            )
            return round(placement.cycles), not form.lead, not along, -costs.size(form.row)

        return min(possible, key=rank)

    def _outermost(self, results: Sequence[Result]) -> list[RowOp]:
        """The rows that these results take in directly, and in place."""
        own = {result.value for result in results if result.name is None}

        def is_closed(node: Node) -> bool:
            return isinstance(node, RowOp) or (node in self.stored and node not in own)

        found: dict[Node, list[RowOp]] = {}
        for node in walk([result.value for result in results], is_closed):
            if is_closed(node):
                found[node] = (
                    [node] if isinstance(node, RowOp) and (node in own or node not in self.stored) else []
                )
            else:
                below = dict.fromkeys(row for child in node.children for row in found[child])
                found[node] = [r for r in below if not (isinstance(node, At) and r.axes & {*node.along})]
        return list(dict.fromkeys(row for result in results for row in found[result.value]))

    def wanted(self, kernels: Sequence[Placement]) -> dict[Node, DType]:
        wanted: dict[Node, DType] = {}
        for kernel in kernels:
            below = self._sweeps_below(kernel) or self._folds_below(kernel)
            for node in (below := below or stencils_below(kernel, self._layout)):
                wanted[node] = self.costs.widths.holders(node)[0]
            for node, dtype in () if below else kernel.wanted.items():
                node = node if dtype else self._with_epilogue(node, kernel)
                wanted[node] = dtype or self.costs.widths.holders(node)[0]
        # Two copies of a reduction could round differently, and a value must be the same everywhere.
        homes = Counter(row for kernel in kernels for row in kernel.rows)
        repeated = [node for node in self.program.nodes if isinstance(node, RowOp) and homes[node] > 1]
        repeated = [row for row in repeated if not may_repeat(row, [k for k in kernels if row in k.rows])]
        return wanted or {
            node: self.costs.widths.holders(node)[0] for node in map(self._with_epilogue, repeated[-1:])
        }

    def _sweeps_below(self, kernel: Placement) -> list[Node]:
        """What sweeps of their own can make. Stored piecemeal, their first products would be too."""
        own = kernel.seconds if isinstance(kernel, Sweeping) else {}
        values = [result.value for result in kernel.results]
        below = walk(values, lambda node: node in self.stored and node not in kernel.own)
        seconds = (node for node in below if node not in own and roles_of(self.costs, self.stored, node))
        ends = {self._with_epilogue(node, kernel) for node in seconds if node not in self.stored}
        ends -= self.stored.keys()
        alone = (Result(None, node.dtype, self._layout(node), node) for node in below if node in ends)
        return [result.value for result in alone if sweep_for(self.costs, self.stored, [result], self.least)]

    def _folds_below(self, kernel: Placement) -> list[Node]:
        """What is made of a scan that it wants, if a kernel can make that and store no scan."""
        scans = {node for node in kernel.wanted if node in self.foldings and self.foldings[node].is_all}
        scans = set() if kernel.form.folded else scans - self.offered
        self.offered.update(scans)
        ends = {end for scan in scans for end in self.foldings[scan].ends}
        made = (self._with_epilogue(node) for node in self.program.nodes if node in ends)
        return [node for node in made if node not in self.stored]

    @cached_property
    def _users(self) -> dict[Node, set[Node]]:
        users = defaultdict[Node, set[Node]](set)
        for node in self.program.nodes:
            for child in node.children:
                users[child].add(node)
        return users

    def _with_epilogue(self, row: Node, reader: Placement | None = None) -> Node:
        """The last pointwise value that every use of a reduction goes through, unless it is wider."""
        order = {node: i for i, node in enumerate(self.program.nodes)}
        written = {result.value for result in self.outputs} | self.stored.keys()
        # If it needed a statistic of the sweep that reads it, that sweep's first products would be stored.
        later = {*reader.statistics} if isinstance(reader, Sweeping) else set()
        best, frontier = row, {row}
        while not frontier & written:
            frontier.remove(first := min(frontier, key=order.__getitem__))
            frontier |= self._users[first]
            if not all(isinstance(node, Apply | Cast) and node.axes == row.axes for node in frontier):
                break
            if later and not later.isdisjoint(walk(frontier)):
                break
            if len(frontier) == 1 and not frontier & self.stored.keys():
                best = min([*frontier, best], key=lambda node: self.costs.widths.holders(node)[0].size)
        return best

    def _layout(self, node: Node) -> tuple[str, ...]:
        """A temporary is contiguous along the axis that its largest input is, or else an array like it."""
        program, costs = self.program, self.costs
        below = walk([node], lambda n: isinstance(n, RowOp) and is_plain_product(n))
        alike = (n for n in program.nodes if n.axes == node.axes)
        inputs = [*sorted(below, key=lambda n: -costs.about(n.axes)), *alike]
        wishes = [costs.contiguous.get(n.name) for n in inputs if isinstance(n, Input)]
        wishes += [r.axes[-1] for r in self.outputs if r.axes and {*r.axes} == node.axes]
        # A tile of a product has one element of each of its batches, and a short axis fills no sector.
        products = [n for n in below if isinstance(n, RowOp) and is_plain_product(n)]
        unfit = {axis for n in products for axis in n.args[0].axes & n.args[1].axes}
        short = {axis for axis in node.axes if costs.about([axis]) < costs.target.product_side}
        if products and len(node.axes - unfit - short) > 1:
            unfit |= short
        axes = [axis for axis in program.axes if axis in node.axes]
        last = next((a for a in (*wishes, *axes[::-1]) if a in node.axes - unfit), None)
        inner = [last, *self._spread_inside(node, last, inputs)]
        return tuple(sorted(axes, key=lambda axis: inner.index(axis) if axis in inner else -1))

    def _spread_inside(self, node: Node, axis: str | None, inputs: Sequence[Node]) -> tuple[str, ...]:
        """The short axes that a value is unpacked along, if another array has them inside this one."""
        costs = self.costs
        packed = next((n for n in inputs if isinstance(n, Input) and axis in n.axes), None)
        for other in (n for n in self.program.nodes if isinstance(n, Input) and axis in n.declared[:-1]):
            inside = other.declared[other.declared.index(axis or "") + 1 :]
            is_short = (
                costs.size(inside) <= costs.target.short_loop and costs.contiguous.get(other.name) in inside
            )
            if packed and is_short and {*inside} <= node.axes - packed.axes:
                return inside
        return ()

    def groups(self, kernels: Sequence[Placement]) -> list[Group]:
        read = {node for kernel in kernels for node in kernel.reads}
        temporaries: dict[Node, Input] = {}
        for node in (node for node in self.program.nodes if node in self.stored and node in read):
            label = self.program.labels.get(node) or (node.name if isinstance(node, RowOp) else "stored")
            name, dtype, axes = f"{label} {len(temporaries) + 1}", self.stored[node], self._layout(node)
            # An output that holds the same values serves as well.
            for result in (r for kernel in kernels if node in kernel.own for r in kernel.results):
                if result.name and (result.value, result.dtype, frozenset(result.axes)) == (
                    node,
                    dtype,
                    node.axes,
                ):
                    name, axes = result.name, result.axes
            temporaries[node] = Input(dtype.computed, name, dtype, axes)
        order = TopologicalSorter({kernel: _earlier(kernels, kernel) for kernel in kernels})
        products = (row for kernel in kernels for row in kernel.tiled if is_plain_product(row))
        aligned = frozenset(temporaries[x].name for row in products for x in row.args if x in temporaries)
        return [self._group(kernel, temporaries, aligned) for kernel in order.static_order()]

    def _group(self, kernel: Placement, temporaries: dict[Node, Input], aligned: frozenset[str]) -> Group:
        program, form = self.program, kernel.form
        reads = {node: cast(temporaries[node], node.dtype) for node in kernel.reads if node in temporaries}
        new = rewrite(kernel.values, reads.get, reads.__contains__)
        values = dict(zip(kernel.results, kernel.values, strict=True))
        labels = {node: program.labels.get(origin) for node, origin in kernel.origins.items()}
        outputs = {
            result.name or temporaries[result.value].name: Output(
                result.dtype, result.axes, new[values[result]]
            )
            # An output comes last, so that it replaces a temporary that it serves as.
            for result in sorted(kernel.results, key=lambda result: result.name is not None)
            if result.name or result.value in temporaries
        }
        return (partial(Swept, alike=kernel.alike) if isinstance(kernel, Sweeping) else Group)(
            name=program.name,
            axes=program.axes,
            inputs=program.inputs_of(outputs),
            outputs=outputs,
            labels={
                new[node]: label
                for node, label in (labels | {**program.labels}).items()
                if label and node in new and node not in reads
            },
            rounded=frozenset(),
            aligned=aligned,
            parallel=tuple(axis for axis in program.axes if axis in form.parallel),
            row=tuple(axis for axis in program.axes if axis in form.row),
            backwards=form.lead.over if isinstance(form.lead, Scan) and form.lead.reverse else (),
            folded=tuple(form.folded),
        )


def _stores_and_folds(kernel: Placement) -> bool:
    """Whether it stores a tiled matrix as a temporary, and also statistics of that matrix's rows."""
    return bool(kernel.tiled) and len({node.axes.isdisjoint(kernel.form.row) for node in kernel.own}) > 1


def _earlier(kernels: Iterable[Placement], last: Placement) -> list[Placement]:
    """The kernels that must run before one."""
    found, needed = [], set(last.reads)
    others = [kernel for kernel in kernels if kernel is not last]
    while more := [kernel for kernel in others if kernel.own & needed and kernel not in found]:
        found += more
        needed.update(*(kernel.reads for kernel in more))
    return found
