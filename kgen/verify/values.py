"""The kinds of values that show up different faults."""

import numpy as np

from kgen.dtypes import BOOL, Array, DType, convert

# `normal` and `positive` are ordinary data. On `small` and `sparse` every order of addition is
# exact, so sums must be equal, and `small` is full of ties.
KINDS = (
    "normal",
    "small",
    "special",
    "constant",
    "sparse",
    "positive",
    "offset",
    "limits",
    "ramp",
    "subnormal",
    "constant",
)
RANDOM_KINDS = ("normal", "positive")


def _specials(dtype: DType, extreme: bool) -> Array:
    low, high = dtype.limits
    if not dtype.is_float:
        # The last three look like small numbers once their sign or their upper half is lost.
        ends = [low, high, low + 1, high - 1, 0, 1, high // 2 + 1, high // 2 + 2, 2 ** (4 * dtype.size) + 1]
        return np.array(ends, dtype.numpy)
    edges = [
        float(low),
        float(high),
        dtype.tiniest,
        -3 * dtype.tiniest,
        dtype.tiniest * 2 ** (dtype.precision - 1),
    ]
    return convert(np.array([np.nan, np.inf, -np.inf, -np.inf, 0.0, -0.0, 1.0, *(edges * extreme)]), dtype)


def draw_values(
    kind: str, dtype: DType, shape: tuple[int, ...], random: np.random.Generator, extreme: bool = True
) -> Array:
    """Without `extreme`, floats stay clear of overflow and underflow, and a true bool's byte is 1."""
    if kind == "constant":
        # Whole rows of one value, most often a reducer's identity.
        varying = [length if random.random() < 0.25 else 1 for length in shape]
        specials = _specials(dtype, extreme)
        ends = specials[1:3] if dtype.is_float else specials[:2]
        return np.broadcast_to(
            random.choice(ends if random.random() < 0.6 else specials, varying), shape
        ).copy()
    size = int(np.prod(shape))
    return np.asarray(_flat(kind, dtype, size, random, extreme)).reshape(shape)


def _flat(kind: str, dtype: DType, size: int, random: np.random.Generator, extreme: bool) -> Array:
    if dtype is BOOL:
        share = {"sparse": 2 / (size + 2), "positive": 0.9}.get(kind, 0.5)
        truths = random.random(size) < share
        if extreme and kind not in RANDOM_KINDS:
            # Any byte but 0 is true: a 1-bit image has 255, and a view of other data has anything.
            return np.where(truths, random.choice([1, 2, 128, 255], size), 0).astype(np.uint8).view(bool)
        return truths
    specials = _specials(dtype, extreme)
    values: Array
    if kind in ("limits", "subnormal") and dtype.is_int:
        return random.integers(*dtype.limits, size, dtype.numpy, endpoint=True)
    if kind == "subnormal" and extreme:
        values = random.standard_normal(size) * dtype.tiniest * random.choice([1, 16])
    elif kind == "limits" and extreme:
        scale = random.choice(
            [dtype.tiniest * 2**dtype.precision, dtype.limits[1] / 64, dtype.limits[1] ** 0.5]
        )
        values = np.clip(random.standard_normal(size), -8, 8) * scale
    elif kind == "small":
        values = random.integers(-3 * (dtype.kind != "unsigned"), 4, size).astype(np.float64)
        if dtype.is_float and size > 2 and random.random() < 0.5:
            # These cancel, but only in an accumulator that is wide enough to keep the rest.
            values[random.choice(size, 2, replace=False)] = [4096, -4096]
    elif kind == "sparse":
        values = np.zeros(size)
        edges = [0, size - 1, *(2**power + step for power in range(1, size.bit_length()) for step in (-1, 0))]
        places = [*random.choice(edges, 3), *random.integers(max(size, 1), size=size // 64 + 1)]
        values[[place for place in places if 0 <= place < size]] = random.choice([1, 2, -1])
    elif kind == "ramp":
        values = np.arange(size)[:: random.choice([1, -1])] * (8 / (size + 1) if dtype.is_float else 1.0)
    elif kind == "positive":
        values = random.uniform(0.5, 1.5, size) * (1 if dtype.is_float else 8)
    else:
        centre = random.choice([-1, 1]) * min(
            max(2.0 ** (dtype.precision // 3), 32) if dtype.is_float else 3e4, dtype.limits[1] / 2
        )
        values = random.standard_normal(size) * (1 if dtype.is_float else 40) + centre * (kind == "offset")
    values = convert(np.abs(values) if dtype.kind == "unsigned" else values, dtype)
    if kind == "special" and size:
        # Few enough that most rows have one kind, or none.
        places = random.integers(size, size=random.choice([1, 2, 1 + size // 50, 1 + size // 4]))
        values[places] = random.choice(random.choice(specials, random.choice([1, 2, 8])), len(places))
    return values
