"""Lengths and values that try a sweep: a kernel in which a product feeds a product, one tile at a time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kgen.call import Call
from kgen.dtypes import BOOL, Array, convert
from kgen.ir.nodes import BATCH, Input, Node, Reduce, walk
from kgen.ir.products import axes_of, has_matrix_product
from kgen.ir.program import Program
from kgen.ir.shapes import Dim
from kgen.verify.choices import Choices
from kgen.verify.reference import Arguments, Evaluator
from kgen.verify.trial import Trial

# Most make several tiles and a part of one. A few rows are what decoding has.
_ROWS, _FEW_ROWS = (16, 24, 33, 40, 64, 70, 70, 96, 136, 150), (1, 1, 1, 2, 4, 9)
_COLUMNS = (7, 16, 33, 48, 64, 70, 96, 129, 150, 200, 272, 530)
_DEEP_COLUMNS = (193, 200, 224, 272)
_ALIGNED_WIDTHS = (16, 16, 32, 64)
_WIDTHS = (*_ALIGNED_WIDTHS, 8, 8, 24, 40, 80, 128, 2, 5, 12, 19, 33)


@dataclass(frozen=True)
class SweptAxes:
    """In `y[i, e] = sum(f(sum(q * k, over=d)) * v, over=j)`: the rows i, columns j, and widths d and e."""

    rows: tuple[str, ...]
    columns: tuple[str, ...]
    widths: tuple[str, ...]
    # The axes of the products, whose points the evaluator must hold.
    products: tuple[frozenset[str], ...]

    @classmethod
    def of(cls, program: Program) -> "SweptAxes | None":
        def listed(axes: Iterable[str]) -> tuple[str, ...]:
            return tuple(axis for axis in program.axes if axis in axes and axis != BATCH)

        products = [node for node in program.nodes if isinstance(node, Reduce) and has_matrix_product([node])]
        for second in products:
            columns, below = {*second.over}, walk(second.args)
            firsts = [n for n in products if n in below and n.axes & columns and columns.isdisjoint(n.over)]
            if firsts:
                operands = walk(firsts[0].args)
                streamed = axes_of(n for n in operands if isinstance(n, Input) and n.axes & columns)
                widths = (second.axes - axes_of(firsts)).union(*(first.over for first in firsts))
                rows = listed(firsts[0].axes - columns - streamed)
                spans = tuple(node.axes | {*node.over} for node in products)
                return cls(rows, listed(columns), listed(widths), spans)
        return None

    def points(self, sizes: Mapping[str, int]) -> int:
        return max(math.prod(max(sizes.get(axis, 1), 1) for axis in axes) for axes in self.products)

    def lengths(
        self, choose: Choices, dims: Sequence[Dim], most: int, aligned: bool, deep: bool
    ) -> dict[Dim, int]:
        """Each is drawn while there is room, and the batches mostly take what is left."""
        has_few_rows = choose.chance(0.1 if deep else 0.35)
        options: dict[Dim, Sequence[int]] = {}
        columns = _DEEP_COLUMNS if deep else _COLUMNS
        for axes, own in ((self.rows, _FEW_ROWS if has_few_rows else _ROWS), (self.columns, columns)):
            options |= {(axis, 0): own for axis in axes[-1:]}
        sides, widths = [*options], [(axis, 0) for axis in self.widths]
        options |= dict.fromkeys(widths, _ALIGNED_WIDTHS if aligned else _WIDTHS)
        lengths = {dim: 16 if dim in options and dim[0] not in self.rows else 1 for dim in dims}

        def fits(dim: Dim, length: int) -> bool:
            own = lengths | {dim: length}
            return self.points({a: math.prod(n for d, n in own.items() if d[0] == a) for a, _ in own}) <= most

        early = [dim for dim in dims if dim not in options and choose.chance(0.5 if has_few_rows else 0.15)]
        early += choose.sample(widths, choose.pick([0, 0, 1, 2]))
        for dim in dict.fromkeys([*(sides[::-1] if deep else ()), *early, *sides, *widths, *dims]):
            if dim in lengths:
                fitting = [n for n in options.get(dim, (1, 2, 2, 3, 4)) if fits(dim, n)]
                lengths[dim] = choose.pick(fitting or [2])
        return lengths


def with_hard_rows(trial: Trial, call: Call) -> Trial:
    """Often gives a sum of exponentials a maximum that keeps growing, long gaps, or NaN under its masks."""
    arguments = Arguments(call.program, call.shapes, call.scalars, inputs := dict(trial.inputs))
    if not arguments.exponentials.weights or 0 in call.shapes.sizes.values():
        return trial
    node, terms = [*arguments.exponentials.sums.items()][-1]
    product = next(term.product for term in terms if term.product.weights)
    rows = _Rows(arguments, inputs, product.weights[0].peak.over, np.random.default_rng([trial.seed, 1]))
    with np.errstate(all="ignore"):
        rows.change_scores(product.weights[0].scores.raw)
        rows.cut_gaps(product.masks)
        rows.spoil_unused(node, product.masks)
    return replace(trial, inputs=inputs)


@dataclass(frozen=True)
class _Rows:
    """Changes the inputs that vary along `over`."""

    arguments: Arguments
    # The arrays of `arguments`.
    inputs: dict[str, Array]
    over: tuple[str, ...]
    random: np.random.Generator

    def change_scores(self, scores: Node) -> None:
        source = next((source for source in self._sources([scores]) if source.dtype.is_float), None)
        if source is None:
            return
        if self.random.random() < 0.3:
            self._write(source, self._read(source) * self.random.choice([4, 16, 256]) ** (self._along - 0.75))
        # Scores that overflow decide nothing, and those that nearly do try a kernel's exponents.
        sizes = {n: np.abs(self._read(n)).max() for n in walk([scores]) if isinstance(n, Input)}
        size = math.prod(own for node, own in sizes.items() if node.dtype.is_float and np.isfinite(own))
        if size > scores.dtype.limits[1] / 256 and len(sizes) > 1 and self.random.random() < 0.8:
            self._write(source, self._read(source) / sizes[source] / 16)

    def cut_gaps(self, masks: Sequence[Node]) -> None:
        """So that a mask from an array leaves out whole tiles."""
        for source in self._sources(masks):
            if source.dtype is BOOL and self.random.random() < 0.5:
                varying = source.axes - {*self.over} if self.random.random() < 0.3 else ()
                start, end = np.sort(self.random.random((2, *self.arguments.grid.shape(varying))), 0)
                is_cut = ((start <= self._along) & (self._along <= end)) == (self.random.random() < 0.5)
                self._write(source, np.where(is_cut, 0, self._read(source)))

    def spoil_unused(self, total: Node, masks: Sequence[Node]) -> None:
        if not masks or self.random.random() > 0.2:
            return
        keep = np.logical_and.reduce(np.broadcast_arrays(*Evaluator(self.arguments).of(masks)))
        for source in self._sources([total]):
            if source.dtype.is_float and self.random.random() < 0.7:
                places, is_kept = np.broadcast_arrays(self._places(source), keep)
                is_used = np.isin(self._places(source), places[is_kept])
                spoilt = self.random.choice([np.nan, np.nan, np.inf])
                self._write(source, np.where(is_used, self._read(source), spoilt))

    @property
    def _along(self) -> Array:
        """From 0 to 1."""
        shape = self.arguments.grid.shape(self.over)
        return np.linspace(0, 1, math.prod(shape)).reshape(shape)

    def _sources(self, roots: Sequence[Node]) -> list[Input]:
        return [node for node in walk(roots) if isinstance(node, Input) and {*self.over} <= node.axes]

    def _places(self, source: Input) -> Array:
        array = self.inputs[source.name]
        numbers = np.arange(array.size).reshape(array.shape)
        return self.arguments.grid.from_input(source.name, numbers, source.declared)

    def _read(self, source: Input) -> Array:
        return self.inputs[source.name].ravel()[self._places(source)].astype(np.float64)

    def _write(self, source: Input, values: Array) -> None:
        array, dtype = self.inputs[source.name].copy(), self.arguments.program.inputs[source.name]
        places, values = np.broadcast_arrays(self._places(source), convert(values, dtype))
        array.flat[places.ravel()] = values.ravel()
        self.inputs[source.name] = array
