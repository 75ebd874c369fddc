"""Random scatters and ragged sums, each as a spec and as a call of PyTorch."""

from dataclasses import dataclass
from random import Random

import torch

import kgen
from benchmarks.formulas import check_close

COUNT = 50
_FORMULAS = {
    "count": "sum(1, over=n, into=b, at=index)",
    "sum": "sum(x, over=n, into=b, at=index)",
    "masked sum": "sum(x, over=n, where=index == b)",
    "mean": "sum((index == b) * x, over=n) / maximum(sum(index == b, over=n), 1)",
    "max": "max(x, over=n, into=b, at=index, empty=0)",
    "ragged sum": "sum(x, over=n, where=index.at(edge=b) <= n < index.at(edge=b + 1))",
}


@dataclass(frozen=True)
class Scatter:
    kind: str
    dtype: str
    spread: str
    entries: int
    bins: int
    # Of each entry. With 0, it is a scalar.
    width: int
    keeps_exact = worth_compiling = False

    @property
    def title(self):
        values = "" if self.kind == "count" else f"{self.dtype}{f'[{self.width}]' * bool(self.width)} "
        return f"{self.kind}, {self.spread}: {self.entries} {values}entries into {self.bins} bins"

    @property
    def spec(self):
        row = ", d" * bool(self.width)
        inputs = [f'index = "int64[{"edge" if self.kind == "ragged sum" else "n"}]"']
        inputs += [f'x = "{self.dtype}[n{row}]"'] * (self.kind != "count")
        result = f'y = "{"int64" if self.kind == "count" else self.dtype}[b{row}]"'
        lines = ["[inputs]", *inputs, "[sizes]", f"b = {self.bins}", "[outputs]", result]
        return "\n".join([*lines, "[compute]", f'y = "{_FORMULAS[self.kind]}"'])

    def op(self):
        return kgen.loads(self.spec, "scatter")

    def function(self):
        def scatter(index, x=None):
            if self.kind == "count":
                return [torch.bincount(index, minlength=self.bins)]
            if self.kind == "ragged sum":
                return [torch.segment_reduce(x, "sum", offsets=index, unsafe=True)]
            y = x.new_zeros(self.bins, *x.shape[1:])
            if self.kind in ("mean", "max"):
                how = "amax" if self.kind == "max" else "mean"
                return [y.index_reduce_(0, index, x, how, include_self=False)]
            return [y.index_add_(0, index, x)]

        return scatter

    def tensors(self, device):
        source = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
        share = torch.rand(self.entries, dtype=torch.float64, **source)
        places = {"all equal": share * 0, "Zipf": self.bins**share - 1}.get(self.spread, share * self.bins)
        index = places.long()
        if self.spread == "sorted" or self.kind == "ragged sum":
            index = index.sort().values
        if self.kind == "ragged sum":
            index = torch.searchsorted(index, torch.arange(self.bins + 1, device=device))
        x = torch.randn(self.entries, *[self.width] * bool(self.width), **source)
        return [index] if self.kind == "count" else [index, x.to(getattr(torch, self.dtype))]

    def check(self, results, tensors):
        """Raises unless the result is PyTorch's, worked out in float64."""
        expected = self.function()(tensors[0], *(x.double() for x in tensors[1:]))
        check_close(["y"], results, expected, torch.float32)


def draw_scatter(seed):
    random = Random(seed)
    kind = random.choice([*_FORMULAS])
    width = 0 if kind == "count" else random.choice([0, 0, 0, 3, 16, 64, 100, 128, 512])
    entries = int(2 ** random.uniform(21, 24)) * (4 if width else 1) // max(width, 1)
    spread = random.choice(["uniform", "uniform", "sorted", "Zipf", "all equal"])
    dtype = random.choice(["float32", "float32", "bfloat16", "float64"])
    # PyTorch takes seconds where its loops of compare-and-swap meet, or where one thread has a huge segment.
    is_gentle = kind in ("max", "mean", "ragged sum") or dtype == "bfloat16"
    spread = "uniform" if is_gentle and spread in ("Zipf", "all equal") else spread
    bins = max(int(entries / 2 ** random.uniform(0, 8 if is_gentle else 18)), 2)
    return Scatter(kind, dtype, spread, entries, bins, width)
