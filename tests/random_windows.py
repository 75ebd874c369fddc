"""Random pipelines of windows, with mixed borders, each with a call. Images may be smaller than windows."""

from random import Random

import numpy as np

import kgen
from kgen.dtypes import DTYPES
from kgen.verify.drawing import TOY
from kgen.verify.trial import Trial
from kgen.verify.views import View

_BORDERS = ["'edge'", "'reflect'", "'symmetric'", "'wrap'", "0", "0", "3", "-1.0"]
_LAYOUTS = ["h w", "h w", "n h w", "h w c", "n h w c", "c h w", "w", "n w", "z h w", "... h w", "h w deep"]
_TOYS = [
    {},
    {},
    {"index_limit": 0},
    {"staging_cost": 0},
    {"staging_cost": 1000, "patch_registers": 256},
    {"narrow_window": 2},
    {"narrow_window": 2, "unrolled_window": 3},
    {"fused_stages": 2},
    {"max_blocks": 2, "max_cluster": 2},
]
_LENGTHS = {"n": [1, 2, 5], "c": [1, 2, 3, 3, 4], "z": [2, 5, 9], "deep": [8, 12, 17], "...": [2, 3]}


class _Pipeline:
    def __init__(self, random: Random) -> None:
        self.random, self.pick = random, random.choice
        self.axes = self.pick(_LAYOUTS).split()
        self.dtype = self.pick(
            ["uint8", "uint8", "int16", "float16", "bfloat16", "float32", "float32", "float64"]
        )
        # Bytes that are only ever chosen among stay packed.
        self.chooses = random.random() < 0.2
        self.dtype = "uint8" if self.chooses else self.dtype
        self.inputs = {"x": f"{self.dtype}[{', '.join(self.axes)}]"}
        self.sizes, self.compute, self.values = {}, {}, ["x"]
        self.spatial = [axis for axis in self.axes if axis in "zhw"]
        self.border = self.pick([None, None, *_BORDERS])

    def outside(self):
        border = self.border or self.pick(_BORDERS)
        return f"outside={border if 'float' in self.dtype else border.replace('-1.0', '1')}"

    def value(self):
        return self.values[-1] if self.random.random() < 0.7 else self.pick(self.values)

    def some_axes(self):
        return self.random.sample(self.spatial, self.random.randint(1, len(self.spatial)))

    def neighbour(self, value):
        indices = (f"{axis}={axis} + {self.pick([-3, -1, -1, 0, 1, 1, 2])}" for axis in self.some_axes())
        return f"{value}.at({', '.join(indices)}, {self.outside()})"

    def window(self, value):
        """The value at each point of a new window, and the window's axes."""
        indices, over = [], []
        for axis in self.some_axes():
            name, length = (
                f"{axis}{len(self.compute)}",
                self.pick([1, 2, 3, 3, 3, 4, 5, 7][: 9 - 2 * len(over)]),
            )
            step, centre = self.pick([1, 1, 1, 1, -1, 2]), self.pick([length // 2, length // 2, 0, length])
            indices.append(f"{axis}={axis} + {step} * ({name} - {centre})")
            self.sizes[name] = length
            over.append(name)
        return f"{value}.at({', '.join(indices)}, {self.outside()})", over

    def stage(self):
        value, kind = (
            self.value(),
            self.pick(["taps", "taps", "reduced", "reduced", "weighted", "own", "point"]),
        )
        if self.chooses:
            kind = "chosen"
            if self.random.random() < 0.3:
                least = f"minimum({self.neighbour(value)}, {self.pick([self.value(), 99])})"
                return f"maximum({self.neighbour(value)}, {least})"
        if kind == "taps":
            return self.pick(["{} + {} - {}", "maximum({}, {}) - {}", "minimum({}, minimum({}, {}))"]).format(
                self.neighbour(value), self.neighbour(value), self.value()
            )
        if kind == "point":
            forms = [
                "{} + {}",
                "abs({} - 2) + {}",
                f"{{}} + {self.pick(self.spatial)} % 3 - {{}}",
                "where({} > 1, {}, 1)",
            ]
            forms += ["{}.at(w=w // 2) + {}", "{}.at(w=size(w) - 1 - w) - {}"]
            forms += ["{}.at(c=size(c) - 1 - c) + {}", "sum({}, over=c) - {}"] * ("c" in self.axes)
            return self.pick(forms).format(value, self.value())
        near, axes = self.window(value)
        over = f"over=({', '.join(axes)},)"
        if kind == "weighted":
            name, own = (
                f"k{len(self.compute)}",
                self.pick([[], [], *([a] for a in self.axes if a in _LENGTHS and a != "...")]),
            )
            self.inputs[name] = f"{self.dtype}[{', '.join([*own, *axes])}]"
            return f"sum({near} * {name}, {over})"
        if kind == "own":
            forms = [
                f"sum(abs({near} - {value}), {over}, where={axes[0]} != 1)",
                f"argmax({near}, {over}) + 0 * {value}",
                f"sum({near} > {value}, {over}) + max({near} + {axes[-1]}, {over})",
                f"max({near}, {over}, where={near} < 3, empty=7)",
            ]
            return self.pick(forms)
        return f"{self.pick(['max', 'min', 'median', 'sum'][: 4 - self.chooses])}({near}, {over})"

    def op(self):
        for number in range(self.pick([1, 1, 2, 2, 3, 4, 6])):
            self.compute[f"v{number}"] = self.stage()
            self.values.append(f"v{number}")
        last, axes = self.values[-1], self.axes
        result = "uint8" if self.chooses else self.pick(["float64", "float32", "float16", "int16", "uint8"])
        order = axes if self.random.random() < 0.85 or "..." in axes else axes[::-1]
        outputs = {"y": f"{result}[{', '.join(order)}]"}
        if self.random.random() < 0.2:
            # A strided window, with other axes for its results.
            self.sizes |= {"q": "size(w) // 2 + 1", "s": 3}
            last = f"max({last}.at(w=2 * q + s - 1, {self.outside()}), over=s)"
            outputs["y"] = outputs["y"].replace("w", "q")
        elif self.random.random() < 0.2:
            outputs["also"] = f"float32[{', '.join(axes)}]"
            self.compute["also"] = self.value()
        self.compute["y"] = last
        return kgen.define(
            "pipeline", inputs=self.inputs, outputs=outputs, compute=self.compute, sizes=self.sizes
        )

    def view(self, rank):
        if self.random.random() < 0.6:
            return View()
        order = tuple(self.random.sample(range(rank), rank)) if self.random.random() < 0.2 else ()
        reverse = tuple(d for d in range(rank) if self.random.random() < 0.1)
        return View(order, reverse, padded=1, gap=self.pick([0, 1, 4, 16]), offset=self.pick([0, 0, 1, 2]))

    def trial(self, op):
        few = len(self.axes) > 2
        sides = [1, 2, 3, 5, 8, 16, 19, 24, 32, 37, 48, 64, 70, 96][: 11 if few else None]
        lengths = {axis: self.pick(_LENGTHS.get(axis) or sides) for axis in self.axes} | self.sizes
        lengths["w"] *= 1 if "h" in self.axes else self.pick([1, 9])
        numbers, inputs = np.random.default_rng(self.random.getrandbits(32)), {}
        for name, tensor in op.spec.inputs.items():
            shape = [n for axis in tensor.axes for n in [lengths[axis]] * (1 + (axis == "..."))]
            low, high = (
                (0, 256 if self.chooses else 5)
                if self.dtype == "uint8"
                else (-2, 3)
                if name != "x"
                else (-4, 5)
            )
            inputs[name] = numbers.integers(low, high, shape).astype(DTYPES[self.dtype].numpy)
        rank, toy = inputs["x"].ndim, TOY | {"window_reuse": 1} | self.pick(_TOYS)
        outs = {"y": self.view(rank)} if self.random.random() < 0.3 else {}
        return Trial(
            inputs, views={"x": self.view(rank)}, outs=outs, toy=toy, seed=self.random.getrandbits(16)
        )


def draw_pipeline(seed):
    """An op and a call of it. The values are small whole numbers, so that nearly every result is exact."""
    pipeline = _Pipeline(Random(seed))
    op = pipeline.op()
    return op, pipeline.trial(op)
