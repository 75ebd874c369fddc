"""Softmax-weighted sums against a running maximum, in NumPy: as a kernel may take them, or with a fault."""

import math
from dataclasses import dataclass

import numpy as np

from kgen.dtypes import DType, convert

FAULTS = (
    "sums not rescaled",
    "normaliser not rescaled",
    "rescaled in the wrong base",
    "last tile skipped",
    "partial tiles skipped",
    "partial tiles not masked",
    "parts merged without rescaling",
    "part dropped",
)
# Past this, the rounding of the scaled maximum would take weights far from 1.
_MOST_FOLDED = 2.0**22


@dataclass(frozen=True)
class State:
    """For each row: its largest raw score, the sum of its weights, and the sums of its weighted values."""

    peak: np.ndarray
    total: np.ndarray
    sums: np.ndarray


@dataclass(frozen=True)
class Online:
    """The weight of a raw score is exp(rate * (raw - peak))."""

    rate: float
    tile: int = 8
    parts: int = 1
    folds: bool = True
    rounds_to: DType | None = None
    fault: str | None = None

    def __call__(self, raw, keep, value):
        """`raw` and `keep` are [i, j], and `value` is [j, e]."""
        keep, value = np.broadcast_to(keep, raw.shape), value.astype(raw.dtype)
        with np.errstate(all="ignore"):
            places = np.array_split(np.arange(raw.shape[1]), self.parts)
            state, *others = (self._part(raw[:, own], keep[:, own], value[own]) for own in places)
            for other in others[self.fault == "part dropped" :]:
                peak = np.maximum(state.peak, other.peak)
                a, b = (
                    part if self.fault == "parts merged without rescaling" else self._moved(part, peak)
                    for part in (state, other)
                )
                state = State(peak, a.total + b.total, a.sums + b.sums)
        return state

    def _part(self, raw, keep, value):
        rows, length = raw.shape
        state = State(
            *(np.full((rows, n), x, raw.dtype) for n, x in ((1, -np.inf), (1, 0), (value.shape[1], 0)))
        )
        for start in range(0, length - self.tile * (self.fault == "last tile skipped"), self.tile):
            own = slice(start, start + self.tile)
            kept = keep[:, own]
            if not kept.any() or (self.fault == "partial tiles skipped" and not kept.all()):
                continue
            kept = kept | (self.fault == "partial tiles not masked")
            scores = np.where(kept, raw[:, own], -np.inf)
            state = self._moved(state, np.maximum(state.peak, scores.max(1, keepdims=True)))
            weights = self._weights(scores, np.where(state.peak == -np.inf, 0, state.peak))
            rounded = convert(weights, self.rounds_to).astype(raw.dtype) if self.rounds_to else weights
            terms = np.where(kept[..., None], rounded[..., None] * value[own], 0)
            state = State(state.peak, state.total + weights.sum(1, keepdims=True), state.sums + terms.sum(1))
        return state

    def _weights(self, scores, peak):
        k = scores.dtype.type(self.rate / math.log(2))
        fused = (scores.astype(np.longdouble) * k - peak * k).astype(scores.dtype)
        folds = self.folds & (np.abs(peak * k) < _MOST_FOLDED)
        weights = np.exp2(np.where(folds, fused, (scores - peak) * k))
        return np.where(weights < 2.0**-126, 0, weights) if scores.dtype == np.float32 else weights

    def _moved(self, state, peak):
        k = peak.dtype.type(self.rate / (1 if self.fault == "rescaled in the wrong base" else math.log(2)))
        factor = np.where(state.peak == peak, 1, np.exp2((state.peak - peak) * k))
        total = state.total if self.fault == "normaliser not rescaled" else state.total * factor
        return State(peak, total, state.sums if self.fault == "sums not rescaled" else state.sums * factor)
