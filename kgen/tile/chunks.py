"""Rows of any alignment, copied to shared memory in whole 16-byte chunks.

A row lies as far past a chunk boundary in shared memory as it does in memory. That holds for every
row if the pitch equals the rows' stride modulo a chunk, so finding an element takes no table.
"""

from dataclasses import dataclass
from typing import Literal

from kgen.lower.loops import label_of
from kgen.lower.nest import Read, where_of
from kgen.target import PACK_BYTES
from kgen.tile.job import Job, ceil_div
from kgen.tile.walks import Int


@dataclass(frozen=True)
class StagedRows:
    """Element (row, column) of a tile is at `shift + row * pitch + row / group * padding + column`."""

    read: Read
    # With "gaps" between rows, a chunk must stay in its row. "Dense" rows have none, and "joined"
    # ones are also taken whole, so that the tile is one run.
    layout: Literal["gaps", "dense", "joined"]
    # The elements that shared memory has room for.
    capacity: int
    pitch: Int
    # Neighbouring threads read `group` rows apart, and the padding sends them to different banks.
    group: int
    padding: int
    # The most chunks that a row touches.
    chunks: Int

    @property
    def chunk(self) -> int:
        return PACK_BYTES // self.read.buffer.dtype.size


@dataclass(frozen=True)
class Staging:
    """How a read that is contiguous along `across` would be staged, for tiles of any shape."""

    job: Job
    read: Read
    down: str
    across: str
    group: int

    @property
    def _chunk(self) -> int:
        return PACK_BYTES // self.read.buffer.dtype.size

    @property
    def _stride(self) -> int:
        return where_of(self.read).stride(self.down)

    def _collides(self, pitch: int) -> bool:
        return self.group * pitch % (2 * self._chunk) == 0

    def _is_joined(self, columns: int) -> bool:
        return columns == self._stride == self.job.nest.extents[self.across] and not self._collides(columns)

    def _pitch(self, columns: int) -> int:
        apart = columns + self._chunk - 1  # So that no chunk holds parts of two rows.
        return columns if self._is_joined(columns) else apart + (self._stride - apart) % self._chunk

    def _padding(self, columns: int) -> int:
        return self._chunk * self._collides(self._pitch(columns))

    def elements(self, rows: int, columns: int) -> int:
        """Enough shared memory for a tile. With room for padding, so that any narrower one fits too."""
        paddings = 0 if self._is_joined(columns) else rows // self.group
        return rows * self._pitch(columns) + (paddings + 2) * self._chunk

    def staged(self, columns: int, capacity: int) -> StagedRows:
        job, name, joined = self.job, self.read.buffer.name.split()[0], self._is_joined(columns)
        dense = self._stride == job.nest.extents[self.across]
        chunks = ceil_div(columns + self._chunk - 1, self._chunk)
        return StagedRows(
            read=self.read,
            layout="joined" if joined else "dense" if dense else "gaps",
            capacity=capacity,
            pitch=job.arg(f"{name}_pitch", self._pitch(columns)),
            group=self.group,
            padding=self._padding(columns),
            chunks=0 if joined else job.arg(f"{name}_{label_of(self.across)}_chunks", chunks),
        )
