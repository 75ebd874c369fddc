"""Random large formulas: a start, up to two steps, and an ending.

A new feature of the language joins by adding a function to STARTS, STEPS or ENDINGS.
"""

import math
from random import Random

from benchmarks.cases import length_near
from benchmarks.formulas import Formula, Input, over, without

DTYPES = {"bfloat16": 9, "float16": 3, "float32": 7, "float64": 1}
# Each function in a spec and in PyTorch, and whether it needs no rounding.
FUNCTIONS = [
    ("relu({0})", "F.relu({0})", True),
    ("abs({0})", "{0}.abs()", True),
    ("silu({0})", "F.silu({0})", False),
    ("gelu({0})", "F.gelu({0})", False),
    ("tanh({0})", "{0}.tanh()", False),
    ("square({0})", "{0}.square()", False),
]
# A function of two operands in a spec and in PyTorch, and its reduction.
PAIRINGS = {
    "distances": ("square({0} - {1})", "({0} - {1}).square()", "sum"),
    "L1": ("abs({0} - {1})", "({0} - {1}).abs()", "sum"),
    "Chebyshev": ("abs({0} - {1})", "({0} - {1}).abs()", "max"),
    "min-plus": ("{0} + {1}", "{0} + {1}", "min"),
    "max-times": ("{0} * {1}", "{0} * {1}", "max"),
    "overlaps": ("minimum({0}, {1})", "torch.minimum({0}, {1})", "mean"),
    "log-plus": ("{0} + {1}", "{0} + {1}", "logsumexp"),
}
# The most elements of any value that PyTorch stores.
MOST_ELEMENTS = 2**26


class Drawing(Formula):
    def __init__(self, seed):
        self.random = random = Random(seed)
        super().__init__(self.pick(DTYPES))
        self.is_odd = random.random() < 0.35
        # About the multiply-adds that take PyTorch 100 to 400 microseconds.
        self.work = 2 ** random.uniform(35, 37) / (1 if "16" in self.dtype else 16)

    def pick(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def chance(self, share):
        return self.random.random() < share

    def between(self, low, high):
        return 2 ** self.random.uniform(math.log2(low), math.log2(high))

    def axis(self, letters, about):
        """A new axis, named by the first of these letters that is free."""
        letter = without(letters, self.lengths)[0]
        unit = 2 ** max(int(math.log2(about)) - 1, 0)
        self.lengths[letter] = length_near(self.random, about) if self.is_odd else round(about / unit) * unit
        return letter

    def some(self, axes):
        """Some of the axes, but not all of several."""
        chosen = self.random.sample(axes, self.random.randint(1, max(len(axes) - 1, 1)))
        return "".join(axis for axis in axes if axis in chosen)

    def array(self, axes, depth="", dtype=None):
        """An input, which may be a transposed or a sliced view."""
        view = self.pick({"dense": 16, "transposed": 3, "sliced": 1}) if len(axes) > 1 else "dense"
        memory = axes[:-2] + axes[-2:][::-1] if view == "transposed" else axes
        padding = self.random.choice([1, 8, 64]) if view == "sliced" and self.lengths[axes[-1]] > 64 else 0
        return self.input(Input(dtype or self.dtype, axes, memory, padding, depth))

    def weight(self, depth, free, batch=""):
        return self.array(batch + self.random.choice([depth + free, free + depth]), depth)

    def function_of(self, value):
        spec, pytorch, exact = self.random.choice(FUNCTIONS)
        return self.map(spec, pytorch, value, exact=exact)

    def as_factor(self, value):
        """Most people who want speed round a computed factor, as PyTorch does."""
        return self.rounded(value) if value.wide and "16" in self.dtype and self.chance(0.7) else value

    def did(self, words, value):
        self.words.append(words)
        return value


def _matrices(d, work):
    """The batch axes of both factors, the first one's own axes, the depth, and the second one's own axis."""
    form = d.pick({"square": 5, "tokens": 2, "batched": 3, "skinny": 2, "deep": 1})
    k, n = {
        "batched": (d.between(32, 256), d.between(64, 1024)),
        "skinny": (d.between(1024, 8192), d.between(2, 64)),
        "deep": (d.between(2**14, 2**17), d.between(64, 512)),
    }.get(form, (d.between(128, 4096), d.between(512, 8192)))
    rows = min(work / k / n, MOST_ELEMENTS / 2 / max(k, n) * (1 + (form == "skinny")))
    if form == "batched":
        m = min(d.between(n / 2, 2 * n), rows / 2)
        return d.axis("b", rows / m), d.axis("m", m), d.axis("k", k), d.axis("n", n)
    lead = d.axis("b", d.between(2, 16)) if form == "tokens" else ""
    if form == "skinny" and d.chance(0.5):
        rows, n = n, rows
    return "", lead + d.axis("m", max(rows / d.size(lead), 2)), d.axis("k", k), d.axis("n", n)


def _product_of(d, a, batch, k, n):
    how = d.pick({"plain": 4, "scaled": 2, "weighted": 1, "masked": 2, "computed": 3, "int8": 1})
    if how == "int8":
        weights = d.array(batch + d.random.choice([k + n, n + k]), dtype="int8")
        b, scale = d.map("{0}", "{0}.to(W)", weights, exact=True), d.array(n, depth=k)
        spellings = "sum({0} * ({1} * {2} / 16), {over})", "{product} * {2} / 16"
        return d.did("product with int8 weights", d.product(a, b, k, *spellings, scale))
    b = d.weight(k, n, batch)
    if how == "scaled":
        scale = d.array(d.random.choice(without(a.axes, k) + n))
        spec = d.random.choice(["sum({2} * {0} * {1} * 0.5, {over})", "sum({0} * ({1} * {2}) / 2, {over})"])
        return d.did("scaled product", d.product(a, b, k, spec, "{product} * {2} * 0.5", scale))
    if how == "weighted":
        a = d.as_factor(d.map("{0} * {1}", "{0} * {1}", a, d.array(k)))
    elif how == "masked":
        keep = d.array(d.random.choice([batch + k, a.axes]), dtype="bool")
        masked = d.map("where({1}, {0}, 0)", "torch.where({1}, {0}, 0)", a, keep, exact=True)
        spelt_in_sum = f"sum({a.name} * {{1}}, {{over}}, where={keep.name})"
        return d.did("masked product", d.product(masked, b, k, *[spelt_in_sum] * d.chance(0.5)))
    elif how == "computed":
        a = d.as_factor(d.random.choice([function, normalise])(d, a, k))
    return d.did("product" if how == "plain" else f"{how} product", d.product(a, b, k))


def product(d):
    batch, m, k, n = _matrices(d, d.work)
    return _product_of(d, d.array(batch + m + k), batch, k, n)


def products(d):
    batch, m, k, n = _matrices(d, d.work / 2)
    a = d.array(batch + m + k)
    first, how = _product_of(d, a, batch, k, n), d.pick({"gated": 2, "added": 2, "beside": 1})
    if how == "added":
        k = k if d.chance(0.5) else d.axis("l", max(d.lengths[k] / d.between(1, 16), 8))
        a = d.array(batch + m + k)
    second = d.did(f"another {how}", d.product(a, d.weight(k, n, batch), k))
    if how == "beside":
        d.output(second)
        return first
    spellings = ("silu({0}) * {1}", "F.silu({0}) * {1}") if how == "gated" else ("{0} + {1}",) * 2
    return d.map(*spellings, first, second)


def pairs(d):
    name, k = d.random.choice(list(PAIRINGS)), d.axis("k", d.between(3, 512))
    results = min(d.between(2**29, 2**30) / d.size(k) / (1 + (d.dtype == "float64")), MOST_ELEMENTS / 2)
    batch = d.axis("b", d.between(4, 32)) if d.chance(0.25) else ""
    side = math.sqrt(results / d.size(batch))
    n = d.axis("n", side / d.between(1, 8))
    m = d.axis("m", results / d.size(batch + n))
    spec, pytorch, how = PAIRINGS[name]
    a, b = d.array(batch + m + k), d.array(batch + d.random.choice([n + k, k + n]))
    axes = batch + m + n + k
    terms = d.line(spec.format(a.name, b.name), pytorch.format(a.along(axes), b.along(axes)), axes)
    total = d.reduce(how, terms, k)
    return d.did(name, d.map(*[f"{{0}} / {d.size(k)}"] * 2, total) if how == "sum" else total)


def _axes(d, rank):
    cuts = sorted(d.random.random() for _ in range(rank - 1))
    elements = MOST_ELEMENTS / d.between(1, 2) / (1 + (d.dtype == "float64")) / 2**rank
    lengths = [2 * elements ** (b - a) for a, b in zip([0, *cuts], [*cuts, 1], strict=True)]
    return "".join(d.axis("cdef", length) for length in lengths)


def array(d):
    axes = _axes(d, d.random.randint(2, 4))
    value = d.array(axes)
    if d.chance(0.5):
        return d.did("array", d.function_of(value))
    others = "".join(d.random.sample(axes, len(axes))) if d.chance(0.4) else axes
    return d.did(
        "two arrays", d.map(*[d.random.choice(["{0} * {1}", "{0} - {1}"])] * 2, value, d.array(others))
    )


def outer(d):
    axes = _axes(d, d.random.randint(2, 4))
    own = d.some(axes)
    a, b = d.array(own), d.array(without(axes, d.random.choice(own)))
    return d.did("outer", d.function_of(d.map(*[d.random.choice(["{0} * {1}", "{0} + {1}"])] * 2, a, b)))


def function(d, value, _=None):
    return d.did("function", d.function_of(value))


def broadcast(d, value):
    other = d.array(value.axes if d.chance(0.25) else d.some(value.axes))
    return d.did(
        f"broadcast {other.axes}", d.map(*[d.random.choice(["{0} + {1}", "{0} * {1}"])] * 2, value, other)
    )


def normalise(d, value, axes=None):
    axes = axes or d.some(value.axes)
    if d.chance(0.5):
        words, spread = "rms norm", d.reduce("mean", d.map("square({0})", "{0}.square()", value), axes)
    else:
        words, spread = "layer norm", d.reduce("var", value, axes)
        value = d.map("{0} - {1}", "{0} - {1}", value, d.reduce("mean", value, axes))
    spellings = "{0} * rsqrt({1} + 0.01) * {2}", "{0} * torch.rsqrt({1} + 0.01) * {2}"
    return d.did(f"{words} {axes}", d.map(*spellings, value, spread, d.array(d.random.choice(axes))))


def _row(d, value):
    """An axis, which is most often the last."""
    return value.axes[-1] if d.chance(0.6) else d.random.choice(value.axes)


def softmax(d, value):
    axis, mask = _row(d, value), d.pick({"": 3, "masked ": 1, "causal ": 1})
    if mask:
        other = without(value.axes, axis)[-1]
        keep = (
            d.array(axis, dtype="bool")
            if mask == "masked "
            else d.map("{0} >= {1}", "{0} >= {1}", d.index(value, other), d.index(value, axis))
        )
        value = d.map("where({1}, {0}, -inf)", "torch.where({1}, {0}, -math.inf)", value, keep)
    weights = f"exp({value.name} - max({value.name}, {over(axis)}))"
    pytorch = f"{value.name}.softmax({value.axes.index(axis)})"
    return d.did(
        f"{mask}softmax {axis}", d.line(f"{weights} / sum({weights}, {over(axis)})", pytorch, value.axes)
    )


def project(d, value):
    """A product with new weights, which makes a chain of any product before it."""
    depth = _row(d, value)
    most = min(d.work / d.size(value.axes), MOST_ELEMENTS / d.size(without(value.axes, depth)))
    most = max(min(most, MOST_ELEMENTS / d.size(depth) / 2), 2)
    free = d.axis("pq", d.between(max(most / 16, 2), most))
    has_batch = value.axes[0] == "b" != depth and len(value.axes) > 2
    batch = "b" * (has_batch and d.size("b" + depth + free) <= MOST_ELEMENTS)
    return d.did(f"product over {depth}", d.product(d.as_factor(value), d.weight(depth, free, batch), depth))


def attend(d, value):
    return project(d, softmax(d, value))


def store(d, value):
    d.output(value)


def store_turned(d, value):
    axes = value.axes[:-2] + value.axes[-2:][::-1]
    d.output(d.did("turned", d.line(value.name, f"{value.along(axes)}.contiguous()", axes)))


def reduction(d, value, axes=None):
    axes = axes or (value.axes if d.chance(0.12) else d.some(value.axes))
    # A long sum overflows float16.
    how = d.pick({"sum": 3 * (d.dtype != "float16"), "mean": 2, "max": 2, "var": 1, "logsumexp": 2})
    d.output(d.did(f"{how} {axes}", d.reduce(how, value, axes)))


def reductions(d, value):
    axes = d.some(value.axes)
    reduction(d, value, axes)
    reduction(d, value, axes if d.chance(0.4) else without(value.axes, axes))


def store_and_reduce(d, value):
    store(d, d.did("stored", value))
    reduction(d, value)


def best(d, value):
    axis, how = _row(d, value), d.pick({"argmax": 2, "argmin": 1, "top": 1})
    if how == "top" and d.lengths[axis] >= 8:
        d.fixed["j"] = 4
        spellings = (
            f"top({value.name}, over={axis}, into=j)",
            f"{value.name}.topk(4, {value.dims(axis)[0]})[0]",
        )
        d.output(d.did(f"top {axis}", d.line(*spellings, value.axes.replace(axis, "j"))))
    else:
        how = how.replace("top", "argmax")
        d.output(d.did(f"{how} {axis}", d.reduce(how, value, axis)), "int64")


STARTS = {product: 8, products: 3, pairs: 3, array: 5, outer: 1}
STEPS = {function: 2, broadcast: 3, normalise: 2, softmax: 2, project: 2, attend: 1}
ENDINGS = {store: 7, store_turned: 1, reduction: 5, reductions: 2, store_and_reduce: 1, best: 2}


def draw_formula(seed):
    d = Drawing(seed)
    value = d.pick(STARTS)(d)
    for _ in range(d.pick({0: 3, 1: 5, 2: 2})):
        value = d.pick(STEPS)(d, value)
    d.pick(ENDINGS)(d, value)
    return d
