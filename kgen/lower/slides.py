"""Finds the loops along which a factor slides a window, and rewrites it over the points that windows cover.

for p in 112, r in 7:  x[2 * p + r - 3]
for p.halo in 229:     x[p.halo - 3]

Guards and padding are rewritten alike, so the factor may be any function of `2 * p + r`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kgen.formulas import gcd
from kgen.ir.nodes import Node, conjuncts, is_call, rewrite, walk
from kgen.ir.shapes import PART
from kgen.lower.loops import axes_of, split_loop
from kgen.lower.nest import Fold, Nest, Position, Read, position, where_of
from kgen.lower.products import Factor

_LONGEST_STEP, _LONGEST_DILATION = 8, 64


@dataclass(frozen=True)
class Slide:
    """A factor is read at `place * step + tap * dilation`. With no tap, that is just the place."""

    place: str
    tap: str | None = None
    taps: int = 1
    step: int = 1
    dilation: int = 1
    # The taps count down.
    flipped: bool = False
    # Its points are loaded in packs of `vector`, the first of which starts this far before the first window.
    vector: int = 1
    margin: int = 0

    @property
    def halo(self) -> str:
        """The loop over what it covers."""
        axes, _, ordinal = self.place.partition("#")
        return f"{axes}{PART}halo#{ordinal}" if self.tap else self.place

    def covered(self, places: int) -> int:
        points = self.margin + (places - 1) * self.step + (self.taps - 1) * self.dilation + 1
        return points + -points % self.vector


def _positions(factor: Factor) -> list[Position]:
    """None, unless it is safe to work out between the points that are read, which strides leave."""
    nodes = walk([factor.value])
    indices = walk(node.gather for node in nodes if isinstance(node, Read) and node.gather)
    if any(isinstance(node, Fold) for node in nodes) or any(isinstance(node, Read) for node in indices):
        return []
    return [node for node in nodes if isinstance(node, Position)]


def _ratio(positions: Sequence[Position], place: str, tap: str) -> tuple[int, int] | None:
    """The step and the dilation, if every position moves by these."""
    strides = [(at.stride(place), at.stride(tap)) for at in positions if at.axes & {place, tap}]
    if not strides or not all(a and b and a * strides[0][1] == b * strides[0][0] for a, b in strides):
        return None
    unit = gcd(*strides[0]) * (1 if strides[0][0] > 0 else -1)
    return strides[0][0] // unit, strides[0][1] // unit


def with_taps_apart(nest: Nest, factor: Factor) -> Nest:
    """Where nothing pads a window, its taps have merged with the channels that lie inside them."""
    for tap in (loop for loop in factor.depth if len(axes_of(loop)) > 1):
        for step, dilation in filter(None, (_ratio(_positions(factor), place, tap) for place in factor.free)):
            if dilation == 1 and step < nest.extents[tap] and (channels := gcd(step, nest.extents[tap])) > 1:
                return split_loop(nest, tap, channels)
    return nest


def find_slides(nest: Nest, factor: Factor) -> list[Slide]:
    """Those whose windows overlap, as the rows of a plain matrix do not."""
    positions, possible = _positions(factor), []
    for place in factor.free:
        for tap in factor.depth:
            step, dilation = _ratio(positions, place, tap) or (0, 0)
            overlaps = 0 < step < nest.extents[tap] and abs(dilation) < nest.extents[place]
            if overlaps and step <= _LONGEST_STEP and abs(dilation) <= _LONGEST_DILATION:
                possible.append(
                    Slide(place, tap, int(nest.extents[tap]), int(step), int(abs(dilation)), dilation < 0)
                )
    found: list[Slide] = []
    # With no padding to tell them apart, a place seems to slide with the taps of other dimensions too.
    for slide in sorted(possible, key=lambda slide: slide.step + slide.dilation):
        if all(slide.place != other.place and slide.tap != other.tap for other in found):
            found.append(slide)
    return found


def in_packs(nest: Nest, factor: Factor, slide: Slide, vector: int, aligned: int) -> Slide | None:
    """With packs that start `aligned` elements from a multiple, unless they would leave the array."""
    lead = over_halos(factor, [slide]).lead
    if not (lead and slide.tap and factor.is_copy and where_of(lead).stride(slide.halo) == 1):
        return None
    packed = replace(slide, vector=vector, margin=int((where_of(lead).offset + aligned) % vector))
    checks = [check for check in conjuncts(lead.guard) if slide.halo in check.axes] if lead.guard else []
    places = nest.extents[slide.place]
    beyond = {
        "greater_equal": packed.margin,
        "less": packed.covered(places) - packed.margin - slide.covered(places),
    }
    is_guarded = all(any(is_call(check, name) for check in checks) or not n for name, n in beyond.items())
    return packed if is_guarded else None


def over_halos(factor: Factor, slides: Sequence[Slide]) -> Factor:
    def change(_: Node, node: Node) -> Node:
        if not isinstance(node, Position):
            return node
        offset, strides = node.offset, dict(node.strides)
        for slide in slides:
            if slide.tap in strides:
                offset += strides.pop(slide.tap) * (slide.taps - 1) * slide.flipped
                strides[slide.halo] = strides.pop(slide.place) // slide.step
                offset -= strides[slide.halo] * slide.margin
        return position(offset, strides.items())

    new = rewrite([factor.value], change)
    lead = new[factor.lead] if factor.lead else None
    assert lead is None or isinstance(lead, Read)
    return replace(factor, value=new[factor.value], lead=lead, free=tuple(slide.halo for slide in slides))
