"""Ways to turn the states of many threads into one. Each is printed by a macro.

A reduction lists them in order: within the team, then within a cluster or across the grid.
"""

from dataclasses import dataclass
from typing import ClassVar

from kgen.tile.walks import Int


class Combine:
    template: ClassVar[str] = "combine.j2"
    macro: ClassVar[str]
    # The macro that declares its shared memory, if it needs any.
    memory: ClassVar[str | None] = None
    # Whether it calls the function that combines two states.
    combines: ClassVar[bool] = True


@dataclass(frozen=True)
class InWarp(Combine):
    """Shuffles among neighbouring lanes. The first member gets the result, or `everyone` does."""

    macro = "in_warp"
    everyone: bool


@dataclass(frozen=True)
class InBlock(Combine):
    """Shuffles within each warp, and then among the warps' states."""

    macro, memory = "in_block", "for_each_warp"
    everyone: bool


@dataclass(frozen=True)
class Interleaved(Combine):
    """A tree in shared memory, for teams whose threads take turns. Every member gets the result."""

    macro, memory = "interleaved", "for_each_thread"
    everyone: bool


@dataclass(frozen=True)
class InCluster(Combine):
    """Each block of a cluster has one team, and every thread reads all their states."""

    template, macro = "combine_cluster.j2", "in_cluster"
    blocks: int


@dataclass(frozen=True)
class InGroups(Combine):
    """Eight lanes take each result of large interleaved teams, in a block or a cluster. Everyone gets it."""

    template, macro = "combine_cluster.j2", "in_groups"
    blocks: int
    # Each team's states are padded by up to one.
    most_teams: int


@dataclass(frozen=True)
class InGrid(Combine):
    """For `tiles` groups of results, each of which is shared by `blocks` blocks."""

    blocks: Int
    tiles: Int


@dataclass(frozen=True)
class Publish(InGrid):
    """Leaves each block's state in memory."""

    template, macro, combines = "combine_grid.j2", "publish", False


@dataclass(frozen=True)
class KeepLastBlock(InGrid):
    """Ends every block of a group but the last to arrive."""

    template, macro = "combine_grid.j2", "keep_last_block"


@dataclass(frozen=True)
class Gather(InGrid):
    """Shares out the published states among the members, who load `batch` of them at once."""

    template, macro = "combine_grid.j2", "gather"
    batch: int


@dataclass(frozen=True)
class Atomics(InGrid):
    """Merges each field into a cell in memory. The last block to arrive takes the result."""

    template, macro, combines = "combine_grid.j2", "atomics", False


# The primitive that merges a field atomically, by the function that combines it.
ATOMIC_CELLS = {
    "add": "SumCell",
    "minimum": "MinCell",
    "logical_and": "MinCell",
    "maximum": "MaxCell",
    "logical_or": "MaxCell",
}
