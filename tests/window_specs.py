"""Specs with windows, for the tests that name their calls."""

import kgen
from tests.helpers import formula


def pipeline(dtype, axes, result=None, **compute):
    """From `x` to `y`, with 3 x 3 windows over `r` and `s`."""
    inputs, outputs = {"x": f"{dtype}[{axes}]"}, {"y": f"{result or dtype}[{axes}]"}
    text = " ".join(compute.values())
    sizes = {axis: 3 for axis in "rs" if f"+ {axis} " in text}
    return kgen.define("pipeline", inputs=inputs, outputs=outputs, compute=compute, sizes=sizes)


def near(value, outside):
    return f"{value}.at(h=h + r - 1, w=w + s - 1, outside={outside!r})"


def box(how, value, outside):
    return f"{how}({near(value, outside)}, over=(r, s))"


def chain(stages, outside="edge"):
    """Each stage is a five-point stencil of the one before."""
    names = ["x", *(f"v{n}" for n in range(1, stages)), "y"]
    taps = ("h=h - 1", "h=h + 1", "w=w - 1", "w=w + 1")
    sums = (" + ".join(f"{name}.at({tap}, outside={outside!r})" for tap in taps) for name in names)
    return pipeline(
        "float32", "h, w", **{name: f"({own}) / 4" for name, own in zip(names[1:], sums, strict=False)}
    )


WINDOWS = {
    "blur": kgen.define("blur", inputs={"x": "T[h, w]", "taps": "float32[t]"}, outputs={"y": "float32[h, w]"}, types={"T": ["uint8", "float16", "float32"]}, compute={
        "rows": "sum(x.at(w=w + t - size(t) // 2, outside='reflect') * taps, over=t)",
        "y": "sum(rows.at(h=h + t - size(t) // 2, outside='reflect') * taps, over=t)",
    }),
    "opening": pipeline("uint8", "h, w", eroded=box("min", "x", "edge"), y=box("max", "eroded", "edge")),
    "harris": pipeline("float32", "h, w",
        dx="x.at(w=w + 1, outside='edge') - x.at(w=w - 1, outside='edge')",
        dy="x.at(h=h + 1, outside='edge') - x.at(h=h - 1, outside='edge')",
        xx=box("sum", "(dx * dx)", "symmetric"), yy=box("sum", "(dy * dy)", "symmetric"), xy=box("sum", "(dx * dy)", "symmetric"),
        y="xx * yy - xy * xy - (xx + yy) * (xx + yy) / 16",
    ),
    "despeckle": pipeline("uint8", "h, w, c", y=box("median", "x", "wrap")),
    "mixed_borders": pipeline("int16", "n, h, w", "int32", a=box("sum", "x", 0), b=box("max", "a", 7), y="b.at(h=h - 2, outside='reflect').at(w=w + 1, outside=1) + b"),
    "filter": formula("sum(x.at(h=h + r - 2, w=w + s - 2, outside=0) * k, over=(r, s))", "float32[h, w]", x="float32[h, w]", k="float32[r, s]"),
    "pool": formula("max(x.at(h=2 * p + r - 1, w=2 * q + s - 1, outside=-inf), over=(r, s))", "float16[n, p, q]", x="float16[n, h, w]", sizes={"r": 3, "s": 3, "p": "(size(h) + 1) // 2", "q": "(size(w) + 1) // 2"}),
    "chain": chain(4),
}  # fmt: skip
