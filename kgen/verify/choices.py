"""Small choices that Hypothesis makes, each of which shrinks toward its first option."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeVar

from hypothesis import strategies as st

_T = TypeVar("_T")
# Hypothesis mixes in constants from whichever modules are imported. Few have bytes of this length, so
# a seed gives the same calls in any program.
_SEED_BYTES = 37


@dataclass(frozen=True)
class Choices:
    below: Callable[[int], int]

    @classmethod
    def shrinking(cls, draw: st.DrawFn) -> "Choices":
        return cls(lambda count: draw(st.integers(0, count - 1)))

    @classmethod
    def varied(cls, draw: st.DrawFn) -> "Choices":
        """Hypothesis makes most examples by changing another a little. These are independent."""
        return cls(Random(draw(st.binary(min_size=_SEED_BYTES, max_size=_SEED_BYTES))).randrange)

    def pick(self, options: Sequence[_T]) -> _T:
        return options[self.below(len(options))]

    def chance(self, probability: float) -> bool:
        return self.below(100) >= 100 * (1 - probability)

    def sample(self, options: Sequence[_T], count: int) -> list[_T]:
        left = list(options)
        return [left.pop(self.below(len(left))) for _ in range(min(count, len(left)))]

    def seed(self) -> int:
        return self.below(2**31)
