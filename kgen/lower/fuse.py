"""Decides which outputs and reductions share a nest.

A nest has parallel axes P and row axes R. It stores outputs over P and outputs over P and R, and
folds each reduction over R once for each point of P. Another reduction runs as a serial loop
inside, unless that would repeat it or it deserves a nest of its own: then it is stored first.
A scan, an ordering or a matrix product gives a nest its form, or else is stored first.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from kgen.ir.nodes import At, Input, Node, Ordering, Reduce, RowOp, Scan, cast, walk
from kgen.ir.scalars import Scalars
from kgen.ir.shapes import Shapes
from kgen.lang.program import BoundSpec
from kgen.lower.inline import Inliner, Scopes, View
from kgen.lower.loops import simplify_loops
from kgen.lower.nest import Buffer, Nest, Store, dense_strides

# A reduction that shrinks its input by more than this gets a nest of its own. Storing it then
# costs little, and it may need more than one thread for each result.
SHRINKS_MUCH = 32
_PRODUCT_SIDE = 16
_MOST_PRODUCT_BYTES = 2**32

_Axes = frozenset[str]


@dataclass(frozen=True, eq=False)
class _Result:
    view: View
    axes: tuple[str, ...]
    value: Node


def lower(
    program: BoundSpec, shapes: Shapes, scalars: Scalars, strides: Mapping[str, tuple[int, ...]]
) -> list[Nest]:
    """The nests in running order. Buffers that are no input or output are scratch."""
    views = {
        name: View(
            Buffer(name, dtype),
            {dim: step for dim, step in zip(shapes.dims[name], strides[name], strict=True) if dim},
        )
        for name, dtype in program.dtypes.items()
    }
    shared: set[RowOp] = set()
    while True:
        fusion = _Fusion(program, shapes, scalars, views, shared)
        fusion.run([_Result(views[name], out.axes, out.value) for name, out in program.outputs.items()])
        # Two copies of a reduction could round differently, and a value must be the same everywhere.
        repeated = [node for node in reversed(program.nodes) if len(fusion.homes.get(node, ())) > 1]
        if not repeated:
            return [simplify_loops(nest) for nest in fusion.nests]
        assert isinstance(repeated[0], RowOp)
        shared.add(repeated[0])


def _needs_own_kernel(node: RowOp) -> bool:
    return isinstance(node, Scan | Ordering)


class _Fusion:
    def __init__(
        self,
        program: BoundSpec,
        shapes: Shapes,
        scalars: Scalars,
        views: Mapping[str, View],
        shared: set[RowOp],
    ) -> None:
        self.program, self.shapes, self.scalars, self.views = program, shapes, scalars, views
        self.shared, self.spanning = shared, shapes.spanning
        self.nests: list[Nest] = []
        self.scratch: dict[RowOp, View] = {}
        self.homes: dict[Node, set[object]] = defaultdict(set)

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self.shapes.sizes[axis] for axis in axes)

    def run(self, results: Sequence[_Result]) -> None:
        pending = sorted((r for r in results if self.size(r.axes)), key=lambda r: -len(self.spanning(r.axes)))
        while pending:
            axes = self.spanning(pending[0].axes)
            alike = [result for result in pending if self.spanning(result.axes) == axes]
            if family := self._family(alike, axes):
                group, form = alike, (self.spanning(family[0].kept), self.spanning(family[0].over))
            else:
                form = parallel, row = self._form(axes, pending)
                group = [r for r in pending if self.spanning(r.axes) in (parallel, parallel | row)]
            done = set(group)
            pending = [result for result in pending if result not in done]
            self._build(group, *form, family)

    def _family(self, results: Sequence[_Result], axes: _Axes) -> list[RowOp]:
        """Scans that run the same way, or orderings of the same values: what one kernel can do together."""
        outermost = dict.fromkeys(node for result in results for node in self._outermost(result.value))
        nodes = [n for n in outermost if _needs_own_kernel(n) and self.spanning(n.axes) == axes]
        below = set(walk(child for node in nodes for child in node.children))

        def kin(node: RowOp) -> object:
            if isinstance(node, Ordering):
                return node.over, node.into, node.descending, node.args, node.where
            return node.over, isinstance(node, Scan) and node.reverse

        nodes = [node for node in nodes if node not in below]
        return [node for node in nodes if kin(node) == kin(nodes[0])]

    def _form(self, axes: _Axes, pending: Sequence[_Result]) -> tuple[_Axes, _Axes]:
        """The P and R for a nest that stores an output over `axes`."""
        forms = []
        for result in pending:
            for node in self._outermost(result.value):
                parallel, row = self.spanning(node.axes), self.spanning(node.over)
                fits = {axes, self.spanning(result.axes)} <= {parallel, parallel | row}
                if fits and row and self.size(row) and not _needs_own_kernel(node):
                    forms.append((parallel, row))
        return max(forms, key=lambda form: (form[0] != axes, self.size(form[1])), default=(axes, frozenset()))

    def _outermost(self, root: Node) -> list[RowOp]:
        """The reductions that a value uses directly and in place."""
        found: dict[Node, list[RowOp]] = {}
        for node in walk([root], lambda node: isinstance(node, RowOp)):
            if isinstance(node, RowOp):
                found[node] = [] if node in self.shared else [node]
            else:
                below = dict.fromkeys(r for child in node.children for r in found[child])
                found[node] = [r for r in below if not (isinstance(node, At) and r.axes & set(node.along))]
        return found[root]

    def _build(
        self,
        group: Sequence[_Result],
        parallel: _Axes,
        row: _Axes,
        family: Sequence[RowOp],
        root: RowOp | None = None,
    ) -> None:
        # A product is tiled only as the one outer fold of a nest that stores nothing along its row.
        outer: list[RowOp] = [root] if root else []
        stores_rows = any(self.spanning(result.axes) & row for result in group)

        def spoils_product(node: RowOp) -> bool:
            if (self.spanning(node.axes), self.spanning(node.over)) != (parallel, row):
                return self._is_large_product(node)
            first = outer[0] if outer else node
            if first is node and not (stores_rows and self._is_large_product(node)):
                outer.append(node)
                return False
            return self._is_large_product(first) or self._is_large_product(node)

        def stored(node: RowOp, scopes: Scopes | None) -> View | None:
            fuses = scopes is not None and (
                node in family
                or (self._fuses(node, scopes, parallel, row, family) and not spoils_product(node))
            )
            if node is root or fuses:
                self.homes[node].add(inliner if node is not root else "scratch")
                return None
            return self._store(node)

        backwards = family[0].over if family and isinstance(family[0], Scan) and family[0].reverse else ()
        inliner = Inliner(self.program, self.shapes, self.scalars, self.views, stored, backwards)
        stores = []
        for result in group:
            bindings = inliner.identity(result.axes)
            scopes = tuple(dict.fromkeys([parallel, self.spanning(result.axes)]))
            value, buffer = inliner.lower(result.value, bindings, scopes), result.view.buffer
            at = inliner.offset(result.view, bindings)[0]
            stores.append(Store(buffer.dtype, buffer, at, cast(value, buffer.dtype)))
        order = self.program.spec.axes
        nest = Nest(inliner.extents, (), (), tuple(stores), inliner.labels)
        if family and not (nest.scans or nest.sorted):
            parallel, row = self.spanning(group[0].axes), frozenset()  # An empty row has a constant result.
        loops = [inliner.loops(axis for axis in order if axis in axes) for axes in (parallel, row)]
        self.nests.append(replace(nest, parallel=loops[0], row=loops[1]))

    def _fuses(
        self, node: RowOp, scopes: Scopes, parallel: _Axes, row: _Axes, family: Sequence[RowOp]
    ) -> bool:
        kept, over = self.spanning(node.axes), self.spanning(node.over)
        if node in self.shared or kept not in scopes or _needs_own_kernel(node):
            return False
        # Those skeletons have no stages, and work nothing out once for a row.
        if family and (kept != scopes[-1] or over & {*row, *family[0].into}):
            return False
        if ((kept, over) == (parallel, row) and not family) or self.size(over) <= SHRINKS_MUCH:
            return True
        inputs = [self.size(n.declared) for n in walk([node]) if isinstance(n, Input)]
        return self.size(kept) * SHRINKS_MUCH > max(inputs, default=self.size(kept | over))

    def _is_large_product(self, node: RowOp) -> bool:
        """Whether it is a matrix product that gains more from tiles than storing it costs."""
        shortest = min(map(self.size, node.product_axes), default=0) if isinstance(node, Reduce) else 0
        return shortest >= _PRODUCT_SIDE and self.size(node.axes) * node.dtype.size <= _MOST_PRODUCT_BYTES

    def _store(self, node: RowOp) -> View:
        if node not in self.scratch:
            axes = tuple(axis for axis in self.program.spec.axes if axis in node.axes)
            dims = [(axis, i) for axis in axes for i in range(len(self.shapes.lengths[axis]))]
            strides = dense_strides(self.shapes.lengths[axis][i] for axis, i in dims)
            # The space keeps the name apart from the spec's own.
            name = f"{self.program.labels.get(node, 'reduced')} {len(self.scratch) + 1}"
            view = View(Buffer(name, node.dtype), dict(zip(dims, strides, strict=True)))
            self.scratch[node] = view
            self.homes[node].add("scratch")
            if self.size(axes):
                row = self.spanning(node.over) if self.size(node.over) else frozenset()
                self._build(
                    [_Result(view, axes, node)],
                    self.spanning(node.kept),
                    row,
                    [node] * _needs_own_kernel(node),
                    node,
                )
        return self.scratch[node]
