"""Small choices that Hypothesis makes, each of which shrinks toward its first option."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from hypothesis import strategies as st

_T = TypeVar("_T")


@dataclass(frozen=True)
class Choices:
    below: Callable[[int], int]

    @classmethod
    def shrinking(cls, draw: st.DrawFn) -> "Choices":
        return cls(lambda count: draw(st.integers(0, count - 1)))

    @classmethod
    def varied(cls, draw: st.DrawFn) -> "Choices":
        """Hypothesis makes most examples by changing another a little. These are independent."""
        return cls(draw(st.randoms(use_true_random=True)).randrange)

    def pick(self, options: Sequence[_T]) -> _T:
        return options[self.below(len(options))]

    def chance(self, probability: float) -> bool:
        return self.below(100) >= 100 * (1 - probability)

    def sample(self, options: Sequence[_T], count: int) -> list[_T]:
        left = list(options)
        return [left.pop(self.below(len(left))) for _ in range(min(count, len(left)))]

    def seed(self) -> int:
        return self.below(2**31)
