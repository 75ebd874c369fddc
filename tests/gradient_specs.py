"""A formula for each construct and each way of solving an index, over inputs named for their axes."""

import ast

import numpy as np

import kgen
from kgen.lang.program import typical_program
from tests.helpers import LINEAR, SPAN

SIZES = {"i": 6, "j": 4, "k": 5, "r": 3, "s": 2, "p": 3, "b": 3, "u": 12, "t": 2}
INPUTS = {
    "x": "T[i]",
    "z": "T[i]",
    "m": "T[i, j]",
    "n": "T[j, k]",
    "v": "T[j]",
    "w": "T[r]",
    "f": "T[r, s]",
    "c": "T[]",
    "keep": "bool[i]",
    "ids": "int64[i]",
    "label": "int64[j]",
    "start": "int32[b]",
}
MOMENTS = {
    "args": ["x"],
    "empty": {"n": "0", "mean": "0.0", "m2": "0.0"},
    "lift": {"n": "1", "mean": "x", "m2": "0.0"},
    "combine": {
        "n": "a.n + b.n",
        "mean": "a.mean + (b.mean - a.mean) * b.n / maximum(a.n + b.n, 1)",
        "m2": "a.m2 + b.m2 + square(b.mean - a.mean) * a.n * b.n / maximum(a.n + b.n, 1)",
    },
    "finish": "m2 / maximum(n, 1) + mean",
}
# A complex recurrence, whose two fields feed each other.
ROTATION = {
    "args": ["angle", "x"],
    "empty": {"c": "1.0", "s": "0.0", "re": "0.0", "im": "0.0"},
    "lift": {"c": "cos(angle)", "s": "sin(angle)", "re": "x", "im": "0.0"},
    "combine": {
        "c": "a.c * b.c - a.s * b.s",
        "s": "a.c * b.s + a.s * b.c",
        "re": "a.re * b.c - a.im * b.s + b.re",
        "im": "a.re * b.s + a.im * b.c + b.im",
    },
    "finish": "re * im + c",
}
REDUCERS = {"linear": LINEAR, "span": SPAN, "moments": MOMENTS, "rotation": ROTATION}
MODES = ("0.5", "c", "'edge'", "'reflect'", "'symmetric'", "'wrap'")

POINTWISE = [
    "x * z / (2 + x * x) - c",
    "where(x > 0, sqrt(x), 3 * x) * z",
    "leaky_relu(x * z, 0.2) + relu6(9 * x) + clip(x, z, c + 2)",
    "abs(x) ** z + x % (z * z + 0.3)",
    "float32(x) * 0 + m * v * c",
    "stack(x * z, -x, c, into=p)",
    "concatenate(x * z, exp(x), over=i, into=u)",
]
REDUCTIONS = [
    *(f"{name}(m * x, over=i)" for name in ("sum", "mean", "var", "std", "prod", "logsumexp", "min", "max")),
    *(f"{name}(m, over=(i, j), where=keep)" for name in ("sum", "mean", "var", "prod", "logsumexp")),
    "std(m, over=j, ddof=1)",
    "max(m, over=i, where=keep & (j > 0), empty=c)",
    "sum(c, over=i, where=keep)",
    "sum(m * n, over=j)",
    "sum(m * n * v / (2 + x * x), over=j, where=j <= i)",
    "sum(square(m - n), over=j)",
    "max(sum(m * n, over=j), over=k)",
    "(m - mean(m, over=j)) * rsqrt(var(m, over=j) + 1) * v",
    "span(m, over=j)",
    "moments(m * v, over=i, where=keep)",
]
SOFTMAXES = [
    "softmax(m * c, over=j)",
    "log_softmax(m, over=i) * v",
    "sum(softmax(m, over=j, where=j < i) * n, over=j, where=j < i)",
    "sum(exp(m - logsumexp(m, over=j)) * n, over=j)",
    "sum(exp2((m - max(m, over=j)) * 3) * n, over=j) / sum(exp2((m - max(m, over=j)) * 3), over=j)",
    "sum(exp(m - max(m, over=j)), over=j)",
    "exp(m - max(m, over=j)) / (sum(exp(m - max(m, over=j)), over=j) + 0.5)",
    "log(sum(exp(m - max(m, over=j)), over=j)) + 2 * max(m, over=j)",
    "max(softmax(m, over=j), over=i) + median(softmax(m, over=j), over=i)",
    "logsumexp(m, over=i) - m.at(i=label, outside=0)",
]
WINDOWS = [
    *(f"exp(x).at(i=i + 2, outside={mode})" for mode in MODES),
    *(f"sum(x.at(i=i + r - 1, outside={mode}) * w, over=r)" for mode in MODES),
    *(f"sum(m.at(i=2 * p + r - 1, j=j - 2 * s + 1, outside={mode}) * f, over=(r, s))" for mode in MODES),
    *(f"x.at(i=5 * u - 20, outside={mode})" for mode in MODES),
    "max(x.at(i=2 * p + s), over=s)",
    "max((x * z).at(i=2 * p + r, outside=-inf), over=r)",
    "median(x.at(i=i + r - 1, outside=-9), over=r)",
    "max(sum(m.at(i=p + s) * f.at(r=j, outside=1), over=j), over=s)",
    "sum(exp(-square(x.at(i=i + r - 1, outside=0) - x)) * z.at(i=i + r - 1, outside=1), over=r)",
    "sum(x.at(i=i + r - 1, outside='reflect') * z.at(i=i + r - 1, outside='reflect'), over=r)",
    "sum(x.at(i=(u + 1 - r) // 2, outside=0) * w, over=r, where=(u + 1 - r) % 2 == 0)",
    "x.at(i=size(i) - 1 - i) * z",
    "x.at(i=u // 2) * x.at(i=u % 6) * x.at(i=u % 4 + 1)",
    "x.at(i=(i + 4) % size(i)) * x.at(i=i ^ 1)",
    "x.at(i=clip(i - 2, 0, size(i) - 1))",
    "m.at(i=u // 4, j=u % 4)",
    "m.at(i=j, j=i, outside=0) * m",
    "m.at(i=j) + m.at(j=1) + m.at(j=j + i, outside=0)",
    "x.at(i=step * p + 1, outside=0) + x.at(i=none * p) + x.at(i=4 - step * p)",
    *(f"m.at(i=i - 2, j=j + 1, outside={mode}) + x.at(i=i + 3, outside={mode})" for mode in MODES[2:5]),
    "x.at(i=i * i, outside='edge')",
    "x.at(i=start + s, outside=0)",
]
INDEXED = [
    *(f"tanh(m).at(j=ids, outside={mode})" for mode in MODES),
    "x.at(i=ids, outside=0) * z",
    "n.at(j=ids, outside=0)",
    *(f"{name}(m * x, over=i, into=b, at=ids)" for name in ("sum", "mean", "prod", "logsumexp", "span")),
    *(f"{name}(x, over=i, into=b, at=ids, empty=c)" for name in ("max", "median")),
    "moments(x, over=i, into=b, at=ids)",
    "moments(m, over=(i, j), into=b, at=(ids + label) % 4)",
    "moments(m * n, over=(k, i, j), into=(b, t), at=(ids, j), where=k != i)",
    "moments(m * x, over=(j, i), into=b, at=ids)",
    "where(b > 0, moments(m * (b + 1), over=i, into=(b, t), at=(ids, i % 2), where=keep | (j > 1)), 0)",
    "sum((ids == b) * x * z, over=i)",
    "sum(m * x, over=i, where=(start <= i) & (i < start.at(b=b + 1, outside=6)))",
    "v.put(x * z, j=ids)",
    "(m * c).put(v, i=label, where=j > 0)",
    "x.put(z, i=i + 2) * x",
]
ORDERS = [
    "sort(m, over=i)",
    "sort(m, over=(i, j), descending=True)",
    "sort(x, over=i, where=keep, empty=c)",
    "top(m * x, over=i, into=t)",
    "median(m, over=i) + median(n, over=k)",
    "mode(m, over=j)",
]
SCANS = [
    *(f"scan({name}, m, over=i)" for name in ("sum", "prod", "logsumexp", "min", "max", "moments")),
    "cumsum(m, over=(j, i), reverse=True, exclusive=True, where=keep)",
    "cumprod(m, over=i, exclusive=True, where=keep)",
    "scan(linear, z, tanh(m), over=i)",
    "where(i < 4, scan(linear, z, x, over=i, reverse=True, exclusive=True, where=keep), 0)",
    "scan(rotation, z, x, over=i)",
]
FORMULAS = [*POINTWISE, *REDUCTIONS, *SOFTMAXES, *WINDOWS, *INDEXED, *ORDERS, *SCANS]


def op_of(formula):
    """It takes the inputs that the formula names, and its output has the axes that the value has."""
    names = {node.id for node in ast.walk(ast.parse(formula)) if isinstance(node, ast.Name)}
    keys = {
        "types": {"T": "floats"},
        "inputs": {name: declared for name, declared in INPUTS.items() if name in names},
        "params": {"step": 2, "none": 0},
        "sizes": SIZES,
        "reducers": {name: rules for name, rules in REDUCERS.items() if name in names},
        "compute": {"y": formula},
    }
    whole = kgen.define("formula", outputs={"y": f"T[{', '.join(SIZES)}]"}, **keys)
    axes = typical_program(whole.spec).outputs["y"].value.axes
    return kgen.define("formula", outputs={"y": f"T[{', '.join(sorted(axes))}]"}, **keys)


def inputs_of(op, dtype=np.float64):
    given = {
        "keep": np.array([1, 0, 1, 1, 0, 1], bool),
        "ids": np.array([2, 0, -1, 2, 7, 2]),
        "label": np.array([5, 0, 9, 0]),
        "start": np.array([0, 2, 2], np.int32),
    }
    random = np.random.default_rng(5)
    drawn = {n: random.standard_normal([SIZES[axis] for axis in t.axes]) for n, t in op.spec.inputs.items()}
    return {name: given.get(name, np.asarray(values).astype(dtype)) for name, values in drawn.items()}
