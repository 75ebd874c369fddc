"""Holds a derived gradient to differences of the Program that it came from. It knows no rule of calculus.

Many elements move at once, each by its own amount. They are split into halves only where that leaves some in
doubt, as at a kink, or to find the one that is wrong.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kgen.dtypes import Array
from kgen.verify.nearby import Nearby, Point, Shaken, Singular
from kgen.verify.reference import Arguments

# As a share of an input's usual size, or of 1 if that is more.
_STEP = 2.0**-19
_SHAKES = 3
# Two slopes differ if they are this many times further apart than either is estimated to be off.
_SAFETY = 4
# An element is judged if an error of this share of it would show, or of the least size if it is smaller.
_SHARPNESS, _LEAST_SIZE = 1e-3, 1e-2
# For each input. The search for a wrong element takes as many more as it needs.
_MOST_PROBES = 7
_FLOOR = 1e-200


@dataclass(frozen=True)
class Wrong:
    """One element of a gradient."""

    input: str
    at: tuple[int, ...]
    derived: float
    measured: float
    doubt: float


@dataclass(frozen=True)
class Verdict:
    elements: int
    judged: int
    wrong: Wrong | None = None


@dataclass(frozen=True)
class _Slopes:
    """Along one direction."""

    direction: Array
    derived: float
    measured: float
    doubt: float

    @property
    def differ(self) -> bool:
        return bool(np.isfinite(self.measured + self.doubt)) and not self.agree

    @property
    def agree(self) -> bool:
        return abs(self.derived - self.measured) <= self.doubt


class Differences:
    """Of the sum of a call's outputs, each times its `grad_`.

    `weights` names the derived Program's input for each output, and `gradients` its output for each input.
    """

    def __init__(
        self,
        source: Arguments,
        derived: Arguments,
        weights: Mapping[str, str],
        gradients: Mapping[str, str],
        random: np.random.Generator,
    ) -> None:
        self.random, self.outputs = random, [*weights]
        floats = {
            name: self._unrounded(derived.arrays[name], dtype.precision)
            for name, dtype in derived.program.inputs.items()
            if dtype.is_float
        }
        self.point = Point(source, floats)
        self.values = self.point.results(self.outputs)
        with np.errstate(all="ignore"):
            shaken = [Shaken(self.point, random, False).results(self.outputs) for _ in range(_SHAKES)]
            noise = [np.abs(np.array(own) - y).max(0) for y, *own in zip(self.values, *shaken, strict=True)]
            # An output that is no number has no slope, and would hide those of the others.
            self.counted = [np.isfinite(own) for own in noise]
            self.weights = [
                np.where(own, floats[w], 0) for own, w in zip(self.counted, weights.values(), strict=True)
            ]
            self.noise = self._total([own**2 for own in noise], [w**2 for w in self.weights]) ** 0.5
        backward = Point(derived, floats | dict(zip(weights.values(), self.weights, strict=True)))
        names = [*gradients.values()]
        runs = [
            backward.results(names),
            *(Shaken(backward, random, True).results(names) for _ in range(_SHAKES)),
        ]
        # For each input: its gradient, flat, and then that again with each shake.
        self.gradients = {
            name: np.array(own).reshape(len(own), -1) for name, *own in zip(gradients, *runs, strict=True)
        }

    def _unrounded(self, values: Array, precision: int) -> Array:
        """Numbers that round to these, and do not tie as 16-bit ones do."""
        return values.astype(np.float64) * (
            1 + self.random.uniform(-0.5, 0.5, values.shape) * 2.0**-precision
        )

    def _total(self, values: list[Array], weights: list[Array]) -> float:
        parts = zip(values, weights, self.counted, strict=True)
        return float(sum(np.sum(value * weight, where=counted) for value, weight, counted in parts))

    @cached_property
    def is_regular(self) -> bool:
        """Whether the chain rule meets only finite slopes, so that no gradient may be NaN."""
        return not any(np.isnan(y).any() for y in Singular(self.point).results(self.outputs))

    def verdict(self) -> Verdict:
        elements, judged = sum(own.shape[1] for own in self.gradients.values()), 0
        with np.errstate(all="ignore"):
            for name in self.gradients:
                found = self._judge(name)
                if isinstance(found, Wrong):
                    return Verdict(elements, judged, found)
                judged += found
        return Verdict(elements, judged)

    def _judge(self, name: str) -> Wrong | int:
        """How many of an input's elements are shown to be right, unless one is wrong."""
        gradient = self.gradients[name][0]
        broken = np.flatnonzero(~np.isfinite(gradient))
        for element in (
            self.random.permutation(broken)[:_MOST_PROBES] if broken.size and self.is_regular else ()
        ):
            if wrong := self._culprit(name, np.array([element])):
                return wrong
        # A 0 shows nothing if it may come from an output that is not counted.
        telling = (gradient != 0) | all(own.all() for own in self.counted)
        pending, judged = [np.flatnonzero(np.isfinite(self.gradients[name]).all(0))], 0
        for _ in range(_MOST_PROBES):
            if not pending or not (elements := pending.pop(0)).size:
                break
            slopes = self._slopes(name, elements)
            if slopes.differ and (wrong := self._culprit(name, elements)):
                return wrong
            sizes = np.maximum(np.abs(gradient[elements] * slopes.direction), _LEAST_SIZE)
            is_shown = slopes.agree & (slopes.doubt <= _SHARPNESS * sizes)
            judged += int(np.count_nonzero(is_shown & telling[elements]))
            pending += [own for own in np.array_split(elements[~is_shown], 2) if 0 < own.size < elements.size]
        return judged

    def _culprit(self, name: str, elements: Array) -> Wrong | None:
        if elements.size > 1:
            halves = (own for own in np.array_split(elements, 2) if self._slopes(name, own).differ)
            return next(filter(None, (self._culprit(name, own) for own in halves)), None)
        # Kinks that hide each other at one length of step do not at another.
        tries = [self._slopes(name, elements, share) for share in (_STEP / 3, _STEP)]
        if not all(own.differ for own in tries):
            return None
        slopes, at = tries[-1], np.unravel_index(elements[0], self.point.floats[name].shape)
        derived, length = self.gradients[name][0, elements[0]], slopes.direction[0]
        return Wrong(name, tuple(map(int, at)), derived, slopes.measured / length, slopes.doubt / abs(length))

    def _slopes(self, name: str, elements: Array, share: float = _STEP) -> _Slopes:
        step = share * max(1.0, float(np.median(np.abs(self.point.floats[name]))))
        direction = self.random.uniform(0.5, 1.5, elements.size) * self.random.choice([-1, 1], elements.size)

        def changes(steps: float) -> list[Array]:
            moved = np.array(self.point.floats[name], order="C")
            moved.reshape(-1)[elements] += direction * (steps * step)
            results = Nearby(self.point, {name: moved}).results(self.outputs)
            return [(new - old) / step for new, old in zip(results, self.values, strict=True)]

        around = [*zip(*map(changes, (-2, -1, 1, 2)), strict=True)]
        measured = self._total([(c - b) / 2 for _, b, c, _ in around], self.weights)
        # The third and fourth differences vanish on a parabola. One kink in reach makes one of them at least
        # as large as the error that it causes.
        rough = [abs((d - a) / 4 - (c - b) / 2) + abs((a + d) / 2 - 2 * (b + c)) for a, b, c, d in around]
        derived, *shaken = self.gradients[name][:, elements] @ direction
        doubt = self._total(rough, [*map(np.abs, self.weights)]) + self.noise / step
        doubt += max(abs(own - derived) for own in shaken) if np.isfinite(derived) else 0
        return _Slopes(direction, derived, measured, _SAFETY * doubt + _FLOOR)
