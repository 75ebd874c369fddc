"""Small choices that Hypothesis makes, each of which shrinks toward its first option."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from hypothesis import strategies as st

_T = TypeVar("_T")


@cache
def _below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


@dataclass(frozen=True)
class Choices:
    draw: st.DrawFn

    def pick(self, options: Sequence[_T]) -> _T:
        return options[self.draw(_below(len(options)))]

    def chance(self, probability: float) -> bool:
        return self.draw(_below(100)) >= 100 * (1 - probability)

    def sample(self, options: Sequence[_T], count: int) -> list[_T]:
        left = list(options)
        return [left.pop(self.draw(_below(len(left)))) for _ in range(min(count, len(left)))]

    def seed(self) -> int:
        return self.draw(_below(2**31))
