"""The workloads and their targets."""

from dataclasses import dataclass, field
from pathlib import Path

import kgen

EXAMPLES = Path(__file__).parent.parent / "examples"


@dataclass(frozen=True)
class Workload:
    op: str
    # The dtype and shape of each input.
    inputs: list
    # The most time allowed, as a multiple of "floor", "peer" (the best), "library" or "call" (CuPy's x + x).
    target: tuple
    keywords: dict = field(default_factory=dict)
    # Integers are uniform below this.
    below: int | None = None

    @property
    def title(self):
        dtype, shape = self.inputs[0]
        words = [
            *(f"{k}={v}" for k, v in self.keywords.items()),
            *([f"< {self.below}"] if self.below else []),
        ]
        return " ".join([self.op, dtype, str(list(shape)), *words])

    def load(self):
        return getattr(kgen.ops, self.op, None) or kgen.load(EXAMPLES / f"{self.op}.toml")


def _masked(shape):
    return [("float32", shape), ("bool", shape)]


_SQUARE, _TOKENS, _FEATURES = (16384, 16384), ("bfloat16", (32768, 4096)), ("bfloat16", (4096,))

WORKLOADS = [
    Workload("to_tensor", [("uint8", (512, 512, 3))], (1, "call")),
    Workload("to_tensor", [("uint8", (256, 224, 224, 3))], (1.10, "floor")),
    Workload("to_tensor", [("uint8", (32, 1080, 1920, 3))], (1.06, "floor")),
    Workload("transpose", [("float32", _SQUARE)], (1, "peer")),
    Workload("sum", [("float32", (2**28,))], (1, "floor")),
    Workload("sum", [("float32", _SQUARE)], (1, "floor"), {"axis": 0}),
    Workload("sum", [("float32", (2**24, 16))], (1, "floor"), {"axis": 1}),
    Workload("channel_sum", [("uint8", (16, 2160, 3840, 3))], (1.10, "floor")),
    Workload("min_max_loc", _masked((1080, 1920)), (1 / 4, "peer")),
    Workload("min_max_loc", _masked(_SQUARE), (1, "peer")),
    Workload("argmax", [("float32", (1000,))], (1, "call")),
    Workload("argmax", [("bfloat16", (4096, 50257))], (1.10, "floor"), {"axis": 1}),
    Workload("argmax", [("float32", (64, 2**22))], (1, "floor"), {"axis": 1}),
    Workload("argmax", [("float32", (2**24, 16))], (1, "floor"), {"axis": 1}),
    Workload("argmax", [("float32", _SQUARE)], (1, "floor"), {"axis": 0}),
    Workload("softmax", [_TOKENS], (1, "peer")),
    Workload("softmax", [("bfloat16", (2048, 131072))], (1.20, "floor")),
    Workload("layer_norm", [_TOKENS, _FEATURES, _FEATURES], (1.08, "floor")),
    Workload("nearest", [("float32", (2**20, 16)), ("float32", (256, 16))], (1 / 4, "peer")),
    Workload("add_rms_norm", [_TOKENS, _TOKENS, _FEATURES], (1.15, "floor")),
    Workload("quantize_rows", [_TOKENS], (1.15, "floor")),
    Workload("masked_nanmean", _masked((32768, 4096)), (1.15, "floor")),
    Workload("mode", [("int32", (2048,))], (1 / 1.8, "peer"), below=100),
    Workload("mode", [("int32", (1024, 1024))], (1 / 5, "peer"), {"axis": 1}, 100),
    Workload("mode", [("int32", (1024, 1024))], (1 / 5, "peer"), {"axis": 0}, 100),
    Workload("mode", [("int32", (128, 256, 256))], (1 / 25, "peer"), {"axis": 2}, 100),
    Workload("mode", [("int32", (128, 256, 256))], (1 / 20, "peer"), {"axis": 2}, 2**30),
    Workload("mode", [("int32", (256, 256, 128))], (1 / 20, "peer"), {"axis": 0}, 100),
    Workload("mode", [("int32", (64, 262144))], (1 / 20, "peer"), {"axis": 1}, 1000),
    Workload("top_k", [("float32", (4096, 32768))], (1.5, "floor"), {"count": 8}),
    Workload("cumsum", [("float32", (2**27,))], (1.25, "floor")),
    Workload("cumsum", [("float32", (16384, 8192))], (1, "peer"), {"axis": 1}),
]


def _matmul(dtype, batch, side, target):
    return Workload(
        "matmul", [(dtype, (batch, side, side))] * 2 + [(dtype, (side,))], target, {"activation": "relu"}
    )


PRODUCTS = [
    _matmul("float32", 3, 400, (1 / 2, "peer")),
    _matmul("float32", 3, 1000, (1 / 1.5, "library")),
    _matmul("float32", 1, 4096, (1 / 1.5, "library")),
    _matmul("float32", 16384, 32, (1.15, "floor")),
    _matmul("float16", 3, 1000, (1 / 1.5, "peer")),
    _matmul("bfloat16", 1, 4096, (1, "library")),
    Workload(
        "conv2d",
        [("float16", shape) for shape in [(32, 56, 56, 128), (3, 3, 128, 128), (128,)]],
        (1.25, "library"),
        {"pad": 1, "activation": "relu"},
    ),
]
