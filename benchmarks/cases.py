"""Random large calls: any op, dtype, rank and axis, on odd and prime lengths, padded and misaligned."""

import math
from dataclasses import dataclass
from random import Random

from kgen.dtypes import DTYPES

FLOATS = ["float32", "float16", "bfloat16", "float64"]
NUMBERS = [*FLOATS, "uint8", "int8", "int16", "int32", "int64"]
_ALONG_AXIS = {
    **dict.fromkeys(
        ["sum", "mean", "var", "sum_square", "min", "max", "argmin", "argmax", "count_nonzero"], NUMBERS
    ),
    **dict.fromkeys(["logsumexp", "softmax", "log_softmax"], FLOATS),
}
_ROWS = ["layer_norm", "rms_norm", "cross_entropy"]
_IMAGES = ["to_tensor", "normalize_image", "channel_sum", "mean_std", "max_pool2d"]
_PLANES = ["transpose", "min_max", "min_max_loc"]


@dataclass(frozen=True)
class Case:
    op: str
    # The dtype and shape of each input. The first is the large one.
    inputs: list
    keywords: dict
    # Unused elements after each row of the first input, and before its first.
    row_axis: int
    padding: int
    offset: int

    @property
    def title(self):
        dtype, shape = self.inputs[0]
        words = [
            f"{k}={v}"
            for k, v in {
                **self.keywords,
                "padding": self.padding or None,
                "offset": self.offset or None,
            }.items()
            if v is not None
        ]
        return " ".join([self.op, dtype, str(list(shape)), *words])

    @property
    def strides(self):
        shape, strides = self.inputs[0][1], [1]
        for axis in range(len(shape) - 1, 0, -1):
            strides.insert(0, strides[0] * shape[axis] + self.padding * (axis == len(shape) + self.row_axis))
        return strides


def length_near(random, about):
    length, kind = max(round(about), 2), random.choice(["round", "odd", "prime", "any"])
    if kind == "round":
        return 2 ** round(math.log2(length))
    while kind == "prime" and any(length % d == 0 for d in range(2, math.isqrt(length) + 1)):
        length += 1
    return length | (kind == "odd")


def _shape(random, rank, elements):
    cuts = sorted(random.random() for _ in range(rank - 1))
    shape = [length_near(random, elements ** (b - a)) for a, b in zip([0, *cuts], [*cuts, 1], strict=True)]
    longest = shape.index(max(shape))
    shape[longest] = length_near(random, elements * shape[longest] / math.prod(shape))
    return tuple(shape)


def draw_case(seed):
    random = Random(seed)
    op = random.choice([*_ALONG_AXIS, *_ALONG_AXIS, *_ROWS, *_IMAGES, *_PLANES])
    dtype = random.choice(_ALONG_AXIS.get(op, FLOATS if op in _ROWS else NUMBERS))
    elements = 2 ** random.uniform(28, 29) / DTYPES[dtype].size
    keywords, others, row_axis = {}, [], -1
    if op in _ALONG_AXIS:
        shape = _shape(random, random.randint(1, 4), elements)
        keywords = {"axis": random.choice([*range(len(shape)), *([None] * ("softmax" not in op))])}
    elif op in _ROWS:
        width = length_near(random, 2 ** random.uniform(6, 16))
        shape = (round(elements / width), width)
        others = {
            "layer_norm": [(dtype, (width,))] * 2,
            "rms_norm": [(dtype, (width,))],
            "cross_entropy": [("int64", shape[:1])],
        }[op]
    else:
        channels = (random.choice([1, 3, 3, 4, 5, 16, 67]),) if op in _IMAGES else ()
        plane = (
            length_near(random, 2 ** random.uniform(6, 12)),
            length_near(random, 2 ** random.uniform(6, 12)),
            *channels,
        )
        while math.prod(plane) > elements:
            plane = (length_near(random, plane[0] / 4), *plane[1:])
        shape, row_axis = (round(elements / math.prod(plane)), *plane), -1 - len(channels)
        others = {"normalize_image": [("float32", channels)] * 2, "min_max_loc": [("bool", shape)]}.get(
            op, []
        )
    # Padding is a small part of a real row. The floor counts only the elements.
    row = math.prod(shape[row_axis:])
    padding = random.choice([0, 0, 1, -row % 32]) if len(shape) > 1 and row >= 256 else 0
    return Case(op, [(dtype, shape), *others], keywords, row_axis, padding, random.choice([0, 0, 1, 3]))
