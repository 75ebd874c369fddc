"""One formula written twice, line by line: as a spec, and as a PyTorch user would.

    v1 = sum(x1 * x2, over=k)        v1 = x1 @ x2.permute(1, 0)
    v2 = max(v1, over=n)             v2 = v1.amax((1,))

Axes are single letters. A tensor's dimensions are its value's axes, in order.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import kgen
from kgen.lower.nest import dense_strides


@dataclass(frozen=True)
class Value:
    name: str
    axes: str
    # kgen holds it in more bits than the inputs have, where PyTorch rounds it.
    wide: bool = False

    def along(self, axes):
        """PyTorch's text for it, with a dimension for each of these axes from its first on."""
        order = tuple(self.axes.index(axis) for axis in axes if axis in self.axes)
        text = self.name + (f".permute{order}" if order != tuple(sorted(order)) else "")
        kept = axes.lstrip(without(axes, self.axes))
        index = ", ".join(":" if axis in self.axes else "None" for axis in kept)
        return text + (f"[{index}]" if "None" in index else "")

    def dims(self, axes):
        return tuple(map(self.axes.index, axes))


@dataclass(frozen=True)
class Input:
    dtype: str
    axes: str
    # The axes in the order of memory, and the unused elements after each of its rows.
    memory: str
    padding: int = 0
    # Its values are scaled so that a sum of products over these axes stays near 1.
    depth: str = ""


def without(axes, others):
    return "".join(axis for axis in axes if axis not in others)


def union(values):
    """Their axes, in the order of the value that has most."""
    return "".join(dict.fromkeys("".join(sorted((value.axes for value in values), key=len, reverse=True))))


def over(axes):
    return f"over={axes[0] if len(axes) == 1 else '(' + ', '.join(axes) + ')'}"


@dataclass
class Formula:
    dtype: str
    lengths: dict = field(default_factory=dict)
    # The axes that no input has.
    fixed: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)
    # Each value's text in the spec and in PyTorch.
    lines: dict = field(default_factory=dict)
    words: list = field(default_factory=list)
    # A product has a factor that kgen keeps in float32, and that PyTorch rounds to 16 bits.
    keeps_exact: bool = False
    worth_compiling = True

    @property
    def title(self):
        lengths = " ".join(f"{axis}={length}" for axis, length in self.lengths.items())
        return f"{', '.join(self.words)}: {self.dtype} {lengths}"

    def size(self, axes):
        return math.prod(self.lengths[axis] for axis in axes)

    def input(self, described):
        self.inputs[name := f"x{len(self.inputs) + 1}"] = described
        return Value(name, described.axes)

    def output(self, value, dtype=None):
        self.outputs[value.name] = f"{dtype or self.dtype}[{', '.join(value.axes)}]"

    def line(self, spec, pytorch, axes, wide=True):
        self.lines[name := f"v{len(self.lines) + 1}"] = spec, pytorch
        return Value(name, axes, wide)

    def map(self, spec, pytorch, *values, exact=False):
        """A pointwise function. The texts have `{0}` for the first value, and so on."""
        axes = union(values)
        return self.line(
            spec.format(*(value.name for value in values)),
            pytorch.format(*(value.along(axes) for value in values)),
            axes,
            not exact or any(value.wide for value in values),
        )

    def index(self, value, axis):
        shape = f"{value.name}.shape[{value.axes.index(axis)}]"
        return self.line(axis, f"torch.arange({shape}, device={value.name}.device)", axis, wide=False)

    def rounded(self, value):
        return self.line(f"{self.dtype}({value.name})", f"{value.name}.to(T).to(W)", value.axes, wide=False)

    def reduce(self, how, value, axes):
        method = {"max": "amax", "min": "amin"}.get(how, how)
        dims = value.dims(axes)[0] if how.startswith("arg") else value.dims(axes)
        pytorch = f"{value.name}.{method}({dims}{', correction=0' * (how == 'var')})"
        return self.line(f"{how}({value.name}, {over(axes)})", pytorch, without(value.axes, axes))

    def product(self, a, b, depth, spec="sum({0} * {1}, {over})", pytorch="{product}", *others):
        """The spec may spell it with other values, `{2}` and on, which PyTorch applies to the `{product}`."""
        shared = without(a.axes, without(a.axes, b.axes) + depth)
        axes = shared + without(a.axes, b.axes) + without(b.axes, a.axes)
        product = f"torch.einsum('{a.axes},{b.axes}->{axes}', {a.name}, {b.name})"
        if len(a.axes) == len(b.axes) == len(axes) == 2 and not shared:
            product = f"({a.along(axes[0] + depth)} @ {b.along(depth + axes[1])})"
        self.keeps_exact |= (a.wide or b.wide) and self.dtype in ("float16", "bfloat16")
        return self.line(
            spec.format(*(value.name for value in (a, b, *others)), over=over(depth)),
            pytorch.format(a, b, *(value.along(axes) for value in others), product=product),
            axes,
        )

    @property
    def spec(self):
        tables = {
            "inputs": {name: f'"{x.dtype}[{", ".join(x.axes)}]"' for name, x in self.inputs.items()},
            "sizes": self.fixed,
            "outputs": {name: f'"{declared}"' for name, declared in self.outputs.items()},
            "compute": {name: f'"{spec}"' for name, (spec, _) in self.lines.items()},
        }
        return "\n".join(
            f"[{title}]\n" + "".join(f"{key} = {value}\n" for key, value in table.items())
            for title, table in tables.items()
            if table
        )

    def op(self):
        return kgen.loads(self.spec, "formula")

    def function(self, working=None):
        """It rounds to `T` where the spec does, and otherwise works in `W`, which is `T` unless given."""
        lines = [f"{name} = {pytorch}" for name, (_, pytorch) in self.lines.items()]
        head, tail = f"def formula({', '.join(self.inputs)}):", f"return [{', '.join(self.outputs)}]"
        dtype = getattr(torch, self.dtype)
        names = {"torch": torch, "F": F, "math": math, "T": dtype, "W": working or dtype}
        exec("\n    ".join([head, *lines, tail]), names)
        return names["formula"]

    def tensors(self, device):
        generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
        return [self._tensor(x, device, generator) for x in self.inputs.values()]

    def _tensor(self, x, device, generator):
        padded = [self.lengths[axis] + x.padding * (axis == x.memory[-1]) for axis in x.memory]
        values = torch.randn(math.prod(padded), device=device, generator=generator)
        if x.dtype == "bool":
            values = values > -0.7
            values[0] = True  # A softmax of nothing is NaN.
        else:
            values *= 16 if x.dtype == "int8" else self.size(x.depth) ** -0.5
        strides = dict(zip(x.memory, dense_strides(padded), strict=True))
        shape = [self.lengths[axis] for axis in x.axes]
        return values.to(getattr(torch, x.dtype)).as_strided(shape, [strides[axis] for axis in x.axes])

    def check(self, results, tensors):
        """Raises unless the results are PyTorch's, worked out in float32 or wider."""
        working = torch.float64 if self.dtype == "float64" else torch.float32
        expected = self.function(working)(*(x.to(working) if x.is_floating_point() else x for x in tensors))
        check_close(self.outputs, results, expected, working)


def relative_error(result, exact):
    return (torch.linalg.vector_norm(result.double() - exact) / torch.linalg.vector_norm(exact)).item()


def check_close(names, results, expected, working):
    for name, result, wanted in zip(names, results, expected, strict=True):
        assert result.shape == wanted.shape, f"`{name}` has the shape {result.shape}, not {wanted.shape}"
        if result.is_floating_point():
            wanted = wanted.to(result.dtype).to(working)
            error = ((result - wanted).norm() / wanted.norm().clamp(min=1e-30)).item()
            allowed = max(2 * torch.finfo(result.dtype).eps, 2000 * torch.finfo(working).eps)
        else:
            # Only a near tie may pick another index.
            error, allowed = (result != wanted).float().mean().item(), 0.01
        assert error <= allowed, f"`{name}` differs from PyTorch's by {error:.1e}"
