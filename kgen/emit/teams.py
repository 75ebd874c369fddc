"""How a thread of a reduction finds its team, its tile of results and its share of the row."""

from dataclasses import dataclass

from kgen.emit.symbols import Symbols
from kgen.schedule.reductions import TeamReduce


@dataclass(frozen=True)
class Numbering:
    """Expressions of `threadIdx.x` and `block`. One that does not apply is empty."""

    team: str
    member: str
    # The last tile may have teams past the last result, and a block threads past its last member.
    has_spare_teams: bool
    has_spare_threads: bool
    tile: str = "block"
    # The block's place among those that share the row, and their number as a factor: `4 * `.
    split: str = ""
    blocks: str = ""
    # The member that stores the results.
    finishes: str = ""

    @property
    def live(self) -> str:
        return "live" * self.has_spare_teams

    @property
    def first(self) -> str:
        """The thread's first step along a held row."""
        return "split * TEAM + member" if self.split else "member"


def team_and_member(members: int | str, teams: int | str, interleaved: bool) -> tuple[str, str]:
    if teams == 1:
        return "0", "threadIdx.x"
    if interleaved:
        return f"threadIdx.x % {teams}", f"threadIdx.x / {teams}"
    return f"threadIdx.x / {members}", f"threadIdx.x % {members}"


def numbering_of(symbols: Symbols, tiling: TeamReduce) -> Numbering:
    number, split = symbols.number, tiling.split
    how, spare = split and split.how, tiling.teams != 1
    if not split or how == "second_pass":
        place = "block", ""
    elif how in ("cluster", "pieces"):
        place = f"block / {number(split.blocks)}", f"block % {number(split.blocks)}"
    else:
        place = f"block % {number(split.tiles)}", f"block / {number(split.tiles)}"
    return Numbering(
        *team_and_member(number(tiling.members), number(tiling.teams), tiling.across),
        tile=place[0],
        split=place[1],
        blocks=f"{number(split.blocks)} * " if split else "",
        has_spare_teams=spare,
        has_spare_threads=spare and tiling.across and tiling.members != 1,
        finishes="member == 0" + " && split == 0" * (how == "cluster") + " && live" * spare,
    )
