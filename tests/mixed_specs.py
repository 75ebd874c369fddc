"""Random chains of windows, products, scatters, ragged rows, joins and puts, each with its own NumPy.

The data are small whole numbers, so every result is exact, and owes nothing to kgen's evaluator.
Every array here has a dimension for each of the spec's axes, of length 1 where its value lacks that axis.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from random import Random

import numpy as np

from kgen.dtypes import DTYPES

RANK = 24
MODES = ("edge", "reflect", "symmetric", "wrap")
FOLDS = {"sum": (np.sum, 0), "max": (np.max, -np.inf), "min": (np.min, np.inf)}


@dataclass
class Value:
    text: str
    axes: list[str]
    # Its NumPy, from an Instance.
    array: Callable


class Instance:
    """A call's lengths, and the arrays that have been drawn or worked out for it."""

    def __init__(self, mix, lengths, seed):
        self.mix, self.lengths, self.random, self.arrays = mix, dict(lengths), np.random.default_rng(seed), {}
        for axis, length in mix.derived.items():
            self.lengths[axis] = length(self.lengths)

    def shape(self, axes):
        return [self.lengths[a] if a in axes else 1 for a in self.mix.axes] + [1] * (
            RANK - len(self.mix.axes)
        )

    def dims(self, axes):
        return tuple(map(self.mix.axes.index, axes))

    def index(self, axis):
        return np.arange(self.lengths[axis]).reshape(self.shape([axis]))

    def __call__(self, value):
        if value.text not in self.arrays:
            self.arrays[value.text] = np.broadcast_to(value.array(self), self.shape(value.axes))
        return self.arrays[value.text]

    def at(self, value, indices, outside=0):
        inside, places = True, []
        for axis in value.axes:
            index, length = indices[axis] if axis in indices else self.index(axis), self.lengths[axis]
            index = np.asarray(index).astype(np.int64)
            if axis in indices and outside in MODES:
                pad = int(abs(index).max(initial=0))
                index = np.pad(np.arange(length), pad, outside)[index + pad]
            inside = inside & (index >= 0) & (index < length)
            places.append(np.clip(index, 0, length))
        padded = np.pad(self.plain(self(value), value.axes), (0, 1))
        return np.where(inside, padded[tuple(places)], 0 if outside in MODES else outside)

    def fold(self, name, terms, over, keep=True):
        terms, keep, _ = np.broadcast_arrays(terms, keep, np.zeros(self.shape(over)))
        function, identity = FOLDS[name]
        found = function(terms, self.dims(over), where=keep, initial=identity, keepdims=True)
        return np.where(np.isinf(found), 0, found)

    def plain(self, array, axes):
        return np.moveaxis(array, self.dims(axes), range(len(axes))).reshape([self.lengths[a] for a in axes])

    def argument(self, value, dtype, dimensions):
        axes = [axis for dimension in dimensions for axis in dimension]
        shape = [math.prod(self.lengths[axis] for axis in dimension) for dimension in dimensions]
        array, dtype = self.plain(self(value), axes).reshape(shape), DTYPES[dtype]
        return (array if dtype.is_float else array.astype(np.int64)).astype(dtype.numpy, order="C")

    def arguments(self, declared):
        with np.errstate(over="ignore"):
            return {name: self.argument(*declaration) for name, declaration in declared.items()}


def tupled(words):
    return f"({', '.join(words)},)" if len(words) > 1 else words[0]


def swapped(axes, old, new):
    """The new axes stand where the first of the old ones did."""
    first = min(map(axes.index, old))
    return [*axes[:first], *new, *(axis for axis in axes[first:] if axis not in old)]


class Mix:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.axes, self.free, self.sizes, self.derived = [], [], {}, {}
        self.inputs, self.outputs, self.updates, self.lines = {}, {}, {}, {}
        self.dtype = random.choice(["float32"] * 3 + ["float16"] * 3 + ["bfloat16", "uint8", "int8", "int32"])
        axes = [self.axis(kind) for kind in random.choice(["hw", "chw", "hwc", "nchw", "nhwc", "cw", "nwc"])]
        self.values = [self.data(axes)]
        steps = [self.window] * 3 + [self.convolution, self.scatter, self.put, self.join] * 2
        steps += [self.shifts, self.product, self.gather, self.ragged, self.resample, self.along, self.blend]
        steps += [self.median, self.flip, self.crop, self.messages, self.paint, self.best, self.masked]
        for _ in range(random.choice([2, 2, 3, 3, 4])):
            value = self.values[-1] if random.random() < 0.85 else random.choice(self.values)
            if len(self.axes) < RANK - 6:
                self.values.append(random.choice(steps if len(value.axes) < 5 else [self.ragged])(value))
        if random.random() < 0.4:
            self.values.append(self.back(self.values[-1]))
        for value in [self.values[-1], *(v for v in self.values[1:-1] if random.random() < 0.25)]:
            self.output(value)

    @property
    def keys(self):
        def declared(_, dtype, dimensions):
            return f"{dtype}[{', '.join(tupled(axes).replace(',)', ')') for axes in dimensions)}]"

        outputs = {name: declared(*output) for name, output in self.outputs.items()}
        return {
            "inputs": {name: declared(*given) for name, given in self.inputs.items()},
            "sizes": self.sizes,
            "outputs": outputs | {y: {"type": outputs[y], "updates": x} for y, x in self.updates.items()},
            "compute": self.lines | {name: value.text for name, (value, *_) in self.outputs.items()},
        }

    def axis(self, kind, size=None, length=None):
        self.axes.append(name := f"{kind}{len(self.axes)}")
        if size is not None:
            self.sizes[name] = size
        if size is None and length is None:
            self.free.append(name)
        else:
            self.derived[name] = length or (lambda _: size)
        return name

    def some(self, value, counts=(1,), kinds="hw"):
        """Axes of a value, most often of these kinds."""
        liked = [a for a in value.axes if a[0] in kinds and self.random.random() < 0.9] or value.axes
        return self.random.sample(liked, min(self.random.choice(counts), len(liked)))

    def given(self, axes, dtype, draw):
        value = Value(f"x{len(self.inputs)}", axes, draw)
        self.inputs[value.text] = value, dtype, self.dimensions(axes, is_input=True)
        return value

    def dimensions(self, axes, is_input=False):
        for i in range(len(axes) - 1):
            is_known = not is_input or axes[i] in self.sizes or axes[i + 1] in self.sizes
            if is_known and self.random.random() < 0.12:
                return [*([a] for a in axes[:i]), axes[i : i + 2], *([a] for a in axes[i + 2 :])]
        return [[axis] for axis in axes]

    def data(self, axes):
        low = 0 if self.dtype == "uint8" else -3
        return self.given(axes, self.dtype, lambda i: i.random.integers(low, 4, i.shape(axes)) * 1.0)

    def indices(self, axes, into, ordered=False):
        def draw(i):
            drawn = i.random.integers(-1, i.lengths[into] + 2, i.shape(axes))
            return np.sort(drawn, i.dims(axes)[0]) if ordered and i.random.random() < 0.8 else drawn

        return self.given(axes, self.random.choice(["int32", "int32", "int64"]), draw)

    def line(self, text, axes, array):
        self.lines[name := f"t{len(self.lines)}"] = text
        return Value(name, list(axes), array)

    def small(self, value):
        """Back in the inputs' range and type, so that nothing rounds."""
        if value.text in self.inputs:
            return value
        if self.random.random() < 0.5:
            return self.line(f"{self.dtype}({value.text} % 5)", value.axes, lambda i: i(value) % 5)
        return self.line(f"{self.dtype}(clip({value.text}, 0, 9))", value.axes, lambda i: i(value).clip(0, 9))

    def output(self, value):
        name, axes = f"y{len(self.outputs)}", value.axes
        for source, (given, dtype, dimensions) in self.inputs.items():
            fits = dtype == self.dtype and {*given.axes} == {*axes} and source not in self.updates.values()
            if fits and self.random.random() < 0.7:
                self.outputs[name] = value, dtype, dimensions
                self.updates |= {name: source} if self.random.random() < 0.6 else {}
                return
        axes = self.random.sample(axes, len(axes)) if self.random.random() < 0.2 else axes
        self.outputs[name] = value, self.random.choice([self.dtype, "float32"]), self.dimensions(axes)

    def outside(self):
        return self.random.choice([0, 0, 0, 2, "edge", "edge", *MODES])

    def slide(self, value, along):
        """A window's text, results' axes, taps' axes and NumPy."""
        axes, taps, moves, outside = value.axes, [], {}, self.outside()
        step, dilation = self.random.choice([1, 1, 1, 2]), self.random.choice([1, 1, 1, 2])
        for axis in along:
            width, place = self.random.choice([2, 3, 3, 3, 5]), axis
            if step > 1:
                place = self.axis(axis[0], f"(size({axis}) + 1) // 2", lambda n, a=axis: (n[a] + 1) // 2)
            used = [r for r, n in self.sizes.items() if n == width and r[0] == "r" and r not in taps]
            taps.append(used[0] if used and self.random.random() < 0.6 else self.axis("r", width))
            axes, moves[axis] = swapped(axes, [axis], [place]), (place, taps[-1], width // 2 * dilation)
        text = ", ".join(f"{a}={step} * {p} + {dilation} * {r} - {pad}" for a, (p, r, pad) in moves.items())

        def array(i):
            places = {a: step * i.index(p) + dilation * i.index(r) - pad for a, (p, r, pad) in moves.items()}
            return i.at(value, places, outside)

        return Value(f"{value.text}.at({text}, outside={outside!r})", [*axes, *taps], array), axes, taps

    def folded(self, terms, over, axes, keywords="", keep=lambda _: True, names=("sum", "sum", "max", "min")):
        name = self.random.choice(names)
        text = f"{name}({terms.text}, over={tupled(over)}{keywords}{', empty=0' * (name != 'sum')})"
        return self.line(text, axes, lambda i: i.fold(name, i(terms), over, keep(i)))

    def times(self, a, b):
        return Value(f"{a.text} * {b.text}", [*{*a.axes, *b.axes}], lambda i: i(a) * i(b))

    def window(self, value):
        terms, axes, taps = self.slide(value, self.some(value, (1, 2, 2)))
        if self.random.random() < 0.3:
            terms = self.times(
                terms, self.data([*self.some(value, (0, 1), "c")[: axes == value.axes], *taps])
            )
        return self.folded(terms, taps, axes)

    def shifts(self, value):
        (axis,), outside = self.some(value), self.outside()
        by = self.random.sample(range(-2, 3), self.random.choice([1, 2, 3]))
        text = " + ".join(f"{value.text}.at({axis}={axis} + {n}, outside={outside!r})" for n in by)
        return self.line(
            text, value.axes, lambda i: sum(i.at(value, {axis: i.index(axis) + n}, outside) for n in by)
        )

    def convolution(self, value):
        value, (channel,) = self.small(value), self.some(value, kinds="c")
        others = Value("", [axis for axis in value.axes if axis != channel], None)
        if not others.axes:
            return self.window(value)
        along, out = self.some(others, (1, 2, 2)), self.axis("c")
        if self.random.random() < 0.75:
            terms, axes, taps = self.slide(value, along)
            keywords, keep = "", lambda _: True
        else:
            moves = {
                a: (
                    self.axis(a[0], f"2 * size({a})", lambda n, a=a: 2 * n[a]),
                    self.axis("r", self.random.choice([2, 3, 4])),
                )
                for a in along
            }
            taps, axes = (
                [r for _, r in moves.values()],
                [moves[a][0] if a in moves else a for a in value.axes],
            )
            text = ", ".join(f"{a}=({p} + 1 - {r}) // 2" for a, (p, r) in moves.items())
            terms = Value(
                f"{value.text}.at({text}, outside=0)",
                [*axes, *taps],
                lambda i: i.at(value, {a: (i.index(p) + 1 - i.index(r)) // 2 for a, (p, r) in moves.items()}),
            )
            keywords = ", where=" + " & ".join(f"(({p} + 1 - {r}) % 2 == 0)" for p, r in moves.values())

            def keep(i):
                return reduce(
                    np.logical_and, ((i.index(p) + 1 - i.index(r)) % 2 == 0 for p, r in moves.values())
                )

        weight = self.data(self.random.choice([[out, channel, *taps], [out, *taps, channel]]))
        return self.folded(
            self.times(terms, weight),
            [channel, *taps],
            swapped(axes, [channel], [out]),
            keywords,
            keep,
            ["sum"],
        )

    def product(self, value):
        value, (depth,), out = self.small(value), self.some(value, kinds="cw"), self.axis("c")
        axes, kind = swapped(value.axes, [depth], [out]), self.random.randrange(5)
        row = self.random.choice([a for a in axes if a != out] or [out])
        if kind < 2 and row != out:
            expert = self.axis("n")
            weight, owner = self.data([expert, depth, out]), self.indices([row], expert, ordered=True)
            if kind:
                picked = Value(
                    f"{weight.text}.at({expert}={owner.text}, outside=0)",
                    [row, depth, out],
                    lambda i: i.at(weight, {expert: i(owner)}),
                )
                return self.folded(self.times(value, picked), [depth], axes, names=["sum"])
            return self.folded(
                self.times(value, weight),
                [expert, depth],
                axes,
                f", where={owner.text} == {expert}",
                lambda i: i(owner) == i.index(expert),
                ["sum"],
            )
        terms = self.times(value, self.data(self.random.sample([depth, out], 2)))
        limit = self.indices([row], depth) if kind == 2 else Value(row, [row], lambda i: i.index(row))
        if kind == 4:
            return self.folded(terms, [depth], axes, names=["sum"])
        return self.folded(
            terms,
            [depth],
            axes,
            f", where={depth} <= {limit.text}",
            lambda i: i.index(depth) <= i(limit),
            ["sum"],
        )

    def scatter(self, value):
        over = self.some(value, (1, 1, 2))
        bins = self.axis("w", self.random.choice([3, 8, 20, 64]))
        if self.random.random() < 0.4:
            index = self.line(f"int32({value.text}) % 23", value.axes, lambda i: i(value) % 23)
            terms = self.random.choice([value, Value("1", [], lambda _: 1.0)])
        else:
            index, terms = self.indices(self.random.choice([over, value.axes]), bins), value
        keywords = self.random.choice([f", into={bins}, at={index.text}", f", where={index.text} == {bins}"])
        return self.folded(
            terms, over, swapped(value.axes, over, [bins]), keywords, lambda i: i(index) == i.index(bins)
        )

    def gather(self, value):
        (axis,), outside = self.some(value, kinds="hwcn"), self.outside()
        new = axis if self.random.random() < 0.4 else self.axis(axis[0])
        index = self.indices([new], axis)
        text = f"{value.text}.at({axis}={index.text}, outside={outside!r})"
        return self.line(
            text, swapped(value.axes, [axis], [new]), lambda i: i.at(value, {axis: i(index)}, outside)
        )

    def ragged(self, value):
        (axis,) = self.some(value)
        rows = self.axis(axis[0])
        start = self.indices([rows], axis, ordered=True)
        end = Value(
            f"{start.text}.at({rows}={rows} + 1, outside=0)",
            [rows],
            lambda i: i.at(start, {rows: i.index(rows) + 1}),
        )
        return self.folded(
            value,
            [axis],
            swapped(value.axes, [axis], [rows]),
            f", where=({start.text} <= {axis}) & ({axis} < {end.text})",
            lambda i: (i(start) <= i.index(axis)) & (i.index(axis) < i(end)),
        )

    def resample(self, value):
        """Repeats each element, or shuffles one axis's elements into another."""
        (axis, *others), by = self.some(value, (1, 2), "hwc"), self.random.choice([2, 2, 3, 4])
        long = self.axis(axis[0], f"{by} * size({axis})", lambda n: by * n[axis])
        axes, text = swapped(value.axes, [axis], [long]), f"{axis}={long} // {by}"
        if not others:
            return self.line(
                f"{value.text}.at({text})", axes, lambda i: i.at(value, {axis: i.index(long) // by})
            )
        other = others[0]
        short = self.axis(other[0], f"size({other}) // {by}", lambda n: n[other] // by)
        return self.line(
            f"{value.text}.at({text}, {other}={by} * {short} + {long} % {by})",
            swapped(axes, [other], [short]),
            lambda i: i.at(
                value, {axis: i.index(long) // by, other: by * i.index(short) + i.index(long) % by}
            ),
        )

    def alike(self, value):
        found = [v for v in self.values if v is not value and {*v.axes} <= {*value.axes}]
        return self.random.choice(found) if found and self.random.random() < 0.7 else self.data(value.axes)

    def join(self, value):
        if self.random.random() < 0.3:
            new, other = self.axis("c", length=lambda _: 2), self.alike(value)
            return self.line(
                f"stack({value.text}, {other.text}, into={new})",
                self.random.choice([[new, *value.axes], [*value.axes, new]]),
                lambda i: np.where(i.index(new), i(other), i(value)),
            )
        (axis,) = self.some(value, kinds="hwc")
        second = self.random.choice([axis, None]) or self.axis(axis[0])
        other = self.alike(value) if second == axis else self.data(swapped(value.axes, [axis], [second]))
        (a, first), (b, second) = self.random.sample([(value, axis), (other, second)], 2)
        new = self.axis(axis[0], length=lambda n: n[first] + n[second])

        def array(i):
            k, split = i.index(new), i.lengths[first]
            return np.where(k < split, i.at(a, {first: k}), i.at(b, {second: k - split}))

        return self.line(
            f"concatenate({a.text}, {b.text}, over=({first}, {second}), into={new})",
            swapped(value.axes, [axis], [new]),
            array,
        )

    def put(self, value):
        (axis,) = self.some(value, kinds="hwcn")
        if self.random.random() < 0.5 and axis in self.free:
            slot, new, written = self.axis(axis[0]), axis, self.small(value)
            base = self.data(swapped(value.axes, [axis], [slot]))
        else:
            base, slot, new = value, axis, self.axis(axis[0])
            written = self.data(swapped(value.axes, [axis], [new]))
            if self.random.random() < 0.5:
                written = self.line(
                    f"{value.text}.at({axis}={new}, outside=1)",
                    written.axes,
                    lambda i: i.at(value, {axis: i.index(new)}, 1),
                )
                self.indices([new], slot)
            base = self.small(value) if self.random.random() < 0.8 or written.text in self.inputs else value
            written = self.small(written)
        if self.random.random() < 0.5:
            place = self.indices([new], slot)
        else:
            start = self.indices([], slot)
            place = Value(f"{start.text} + {new}", [new], lambda i: i(start) + i.index(new))

        def array(i):
            last = np.where(i(place) == i.index(slot), i.index(new), -1).max(
                i.dims([new]), initial=-1, keepdims=True
            )
            return np.where(last >= 0, i.at(written, {new: last}), i(base))

        return self.line(f"{base.text}.put({written.text}, {slot}={place.text})", base.axes, array)

    def along(self, value):
        (axis,), name = self.some(value, kinds="hwc"), self.random.choice(["cumsum", "sort", "max", "max"])
        if name == "max":
            return self.line(
                f"max({value.text}, over={axis}, empty=0) - {value.text}",
                value.axes,
                lambda i: i.fold("max", i(value), [axis]) - i(value),
            )
        return self.line(
            f"{name}({value.text}, over={axis})",
            value.axes,
            lambda i: getattr(np, name)(i(value), *i.dims([axis])),
        )

    def blend(self, value):
        other = self.alike(value)
        return self.line(
            f"maximum({value.text}, 1) + {other.text}",
            value.axes,
            lambda i: np.maximum(i(value), 1) + i(other),
        )

    def back(self, value):
        """Onto the axes of the first input, so that it can be written there."""
        first = self.values[0]
        extra, missing = ([a for a in x.axes if a not in y.axes] for x, y in [(value, first), (first, value)])
        if not extra:
            return self.line(f"{first.text} + {value.text}", first.axes, lambda i: i(first) + i(value))
        onto = dict(zip(extra, missing, strict=False))
        text = ", ".join(f"{axis}={onto.get(axis, 0)}" for axis in extra)
        return self.line(
            f"{first.text} + {value.text}.at({text}, outside=0)",
            first.axes,
            lambda i: i(first) + i.at(value, {a: i.index(onto[a]) if a in onto else 0 for a in extra}),
        )

    def median(self, value):
        terms, axes, taps = self.slide(value, self.some(value, (1, 2, 2)))
        return self.line(
            f"2 * median({terms.text}, over={tupled(taps)})",
            axes,
            lambda i: 2 * np.median(i(terms), i.dims(taps), keepdims=True),
        )

    def flip(self, value):
        (axis,) = self.some(value, kinds="hwc")
        return self.line(
            f"{value.text}.at({axis}=size({axis}) - 1 - {axis})",
            value.axes,
            lambda i: np.flip(i(value), i.dims([axis])),
        )

    def crop(self, value):
        """Or pad, or take every other element."""
        (axis,), outside = self.some(value, kinds="hwc"), self.outside()
        step, start, more = self.random.choice(
            [(1, 1, 0), (1, -2, 4), (1, -1, 1), (2, 0, 0), (2, 1, 0), (4, 3, 1)]
        )
        new = self.axis(axis[0], f"size({axis}) // {step} + {more}", lambda n: n[axis] // step + more)
        return self.line(
            f"{value.text}.at({axis}={step} * {new} + {start}, outside={outside!r})",
            swapped(value.axes, [axis], [new]),
            lambda i: i.at(value, {axis: step * i.index(new) + start}, outside),
        )

    def messages(self, value):
        """A gather, and then a scatter or ragged rows along the same axis."""
        (axis,), edge = self.some(value, kinds="hwc"), self.axis("w")
        source = self.indices([edge], axis)
        terms = Value(
            f"{value.text}.at({axis}={source.text}, outside=0)",
            swapped(value.axes, [axis], [edge]),
            lambda i: i.at(value, {axis: i(source)}),
        )
        terms = self.times(terms, self.data([edge])) if self.random.random() < 0.5 else terms
        if self.random.random() < 0.5:
            target = self.indices([edge], axis)
            return self.folded(
                terms,
                [edge],
                value.axes,
                f", into={axis}, at={target.text}",
                lambda i: i(target) == i.index(axis),
            )
        start, count = self.indices([axis], edge, ordered=True), self.indices([axis], edge)
        return self.folded(
            terms,
            [edge],
            value.axes,
            f", where={start.text} <= {edge} < {start.text} + {count.text} // 4",
            lambda i: (i(start) <= i.index(edge)) & (i.index(edge) < i(start) + i(count) // 4),
        )

    def paint(self, value):
        """A masked put of one number at points, along up to two axes."""
        base, point = self.small(value), self.axis("w")
        places, colour = {a: self.indices([point], a) for a in self.some(value, (1, 2))}, self.data([point])

        def array(i):
            hits = reduce(
                np.logical_and, (i(place) == i.index(a) for a, place in places.items()), i(colour) > 0
            )
            last = np.where(hits, i.index(point), -1).max(i.dims([point]), initial=-1, keepdims=True)
            return np.where(last >= 0, i.at(colour, {point: last}), i(base))

        text = ", ".join(f"{axis}={place.text}" for axis, place in places.items())
        return self.line(f"{base.text}.put({colour.text}, {text}, where={colour.text} > 0)", base.axes, array)

    def best(self, value):
        terms, axes, taps = self.slide(value, self.some(value))
        return self.line(
            f"argmax({terms.text}, over={taps[0]})",
            axes,
            lambda i: 1.0 * i(terms).argmax(*i.dims(taps), keepdims=True),
        )

    def masked(self, value):
        (axis, *others) = self.some(value, (1, 2), "hwcn")
        limit = (
            self.indices(others, axis)
            if self.random.random() < 0.6 or not others
            else Value(others[0], others, lambda i: i.index(others[0]))
        )
        return self.line(
            f"where({axis} <= {limit.text}, {value.text}, 0)",
            value.axes,
            lambda i: np.where(i.index(axis) <= i(limit), i(value), 0),
        )
