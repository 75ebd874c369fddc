"""Which of an image's dimensions each of a spec's axes stands for.

A layout has a letter for each dimension: `n` for pages, `h` for rows, `w` for columns and `c` for channels.
"""

import math
from collections.abc import Sequence

from kgen.dtypes import Array
from kgen.errors import CallError
from kgen.ir.nodes import BATCH

STORED = "nhwc"
_NAMES = {
    "h": ("h", "height"),
    "w": ("w", "width"),
    "c": ("c", "ch", "chan", "channel", "channels", "colour", "color", "rgb", "rgba", "band", "bands"),
}


def _letters(axes: Sequence[str], rank: int) -> str:
    """What the names of the axes say that each dimension is, or `?`."""
    named, letters = sum(axis != BATCH for axis in axes), ""
    for axis in axes:
        # A compound dimension goes by its outermost axis.
        word = axis.lower().lstrip("(").partition(",")[0]
        letter = next((letter for letter, names in _NAMES.items() if word in names), "?")
        # Beside just one other axis, `c` may well be a matrix's columns.
        is_doubtful = word == "c" and named == 2
        letters += "?" * (rank - named) if axis == BATCH else "?" if is_doubtful else letter
    return letters


def _fits(layout: str, axes: Sequence[str]) -> bool:
    letters = _letters(axes, len(layout))
    return len(letters) == len(layout) and all(a in (b, "?") for a, b in zip(letters, layout, strict=True))


def as_input(pixels: Array, layout: str | None, axes: Sequence[str], argument: str) -> Array:
    """Without a layout, an image is [h, w], after its pages and before its channels if it has several."""
    lengths = dict(zip(STORED, pixels.shape, strict=True))
    own = "".join(letter for letter in STORED if letter in "hw" or lengths[letter] > 1)
    found = f"[{', '.join(f'{letter}={lengths[letter]}' for letter in own)}]"
    if layout is None:
        last = _letters(axes, 0)[-3:]
        layout = own + "c" * ("c" not in own and len(last) == 3 and (last[:2] == "hw" or last[2] == "c"))
        if not _fits(layout, axes):
            options = [o for o in ("nhw", "hwc", "chw", "nhwc", "nchw") if {*own} <= {*o} and _fits(o, axes)]
            remedy = " or ".join(f"{argument}:{option}" for option in options[:2] or [own])
            raise CallError(
                f"{argument} is {found}, and how that fits the axes [{', '.join(axes)}] is ambiguous. "
                f"Give the order of its pages (n), rows (h), columns (w) and channels (c), as in {remedy}."
            )
    elif len({*layout}) < len(layout) or not {*own} <= {*layout}:
        raise CallError(f"{argument} is {found}, so its layout names each of those once, but is `{layout}`.")
    order = [STORED.index(letter) for letter in [*layout, *sorted({*STORED} - {*layout})]]
    return pixels.transpose(order).reshape([lengths[letter] for letter in layout]).copy()


def as_pixels(result: Array, axes: Sequence[str]) -> Array:
    """A last dimension of up to 4 after two others is channels, unless its name says otherwise."""
    if result.ndim < 2 or not result.size:
        raise ValueError("an image has rows and columns")
    last = _letters(axes, result.ndim)[-1:]
    has_channels = result.ndim > 2 and (last == "c" or (last != "w" and result.shape[-1] <= 4))
    pixels = result if has_channels else result[..., None]
    return pixels.reshape(pixels.shape[-3:]) if pixels.size == math.prod(pixels.shape[-3:]) else pixels
