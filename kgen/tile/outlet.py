"""What a nest does with its products' sums, whatever the tiling."""

import math
from dataclasses import dataclass
from functools import cached_property

from kgen.dtypes import DType
from kgen.ir.nodes import Node, walk
from kgen.lower.nest import Store, where_of
from kgen.lower.products import Product, needs_whole_rows
from kgen.tile.factors import row_work
from kgen.tile.job import Job
from kgen.tile.operands import PIECE
from kgen.tile.packing import WORD, fastest
from kgen.tile.shared import Member, Named, numbered


@dataclass(frozen=True)
class Outlet:
    job: Job
    product: Product

    @cached_property
    def stores(self) -> tuple[Node, ...]:
        """Those of single sums, and not of folded rows."""
        nest = self.job.nest
        return tuple(filter(nest.along_row, nest.stores)) if self.product.reduced else nest.stores

    @cached_property
    def largest_store(self) -> Store:
        return max((store for store in self.stores if isinstance(store, Store)), key=self.job.nest.footprint)

    @cached_property
    def turned(self) -> bool:
        """Whether results are stored along the rows."""
        product = self.product
        along = fastest(self.job, self.largest_store, product.loops) if self.stores else None
        return bool(along) and (along in product.sides[0]) != (self.woven > 1)

    @cached_property
    def woven(self) -> int:
        """How many points of one side lie between two neighbours on the other, as residues do."""
        if not self.stores:
            return 1
        extents, at = self.job.nest.extents, where_of(self.largest_store)
        for own, other in (self.product.sides, self.product.sides[::-1]):
            count = extents[own[-1]]
            is_short = len(own) > 1 and count <= self.job.target.shifted_residues
            if is_short and at.stride(own[-1]) == 1 and at.stride(other[-1]) == count:
                return count
        return 1

    @property
    def is_guarded(self) -> bool:
        return any(isinstance(store, Store) and store.guard for store in self.stores)

    @cached_property
    def needs_whole_rows(self) -> bool:
        return self.product.reduced and needs_whole_rows(self.job.nest)

    @cached_property
    def state_bytes(self) -> list[int]:
        """The most that a row's state takes, for each stage."""
        stages = self.job.nest.stages if self.product.reduced else ()
        sizes = (sum(max(s.dtype.size, WORD) for f in stage for s in f.reducer.fields) for stage in stages)
        return [size + -size % 8 for size in sizes]

    @cached_property
    def folding_work(self) -> int:
        """What folding a row and storing along it take for each sum, in inexact functions."""
        nest = self.job.nest
        nodes = walk(nest.stores, self.product.totals.__contains__)
        return row_work(nest, nodes) if self.product.reduced else 0

    def members(self, sums: DType, rows: int, warps: int) -> list[Member]:
        """Sums cross shared memory on their way to the lanes that store them, and so do rows' states."""
        if not self.stores:
            return []
        form, size = (sums, PIECE[0 if self.turned else 1]), math.prod(PIECE) * sums.size
        members = [
            Member(numbered("pieces", i), "Piece", form, (Named("WARPS", warps),), size)
            for i in range(len(self.product.totals))
        ]
        states = [
            Member(numbered("states", i), numbered("State", i), (), (Named("ROWS", rows),), size)
            for i, size in enumerate(self.state_bytes)
        ]
        return members + states * self.needs_whole_rows
