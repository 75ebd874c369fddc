"""A call on its way to kernels: the program after each pass, then its groups, and then their nests."""

import textwrap
from collections.abc import Iterator

from kgen.call import Call
from kgen.ir.printer import show
from kgen.ir.program import Program
from kgen.ir.validity import violations
from kgen.lower.groups import lower
from kgen.lower.printer import show_nest
from kgen.passes.sequence import after_each_pass
from kgen.passes.slabs import Slabs, groups_of
from kgen.planning import Request
from kgen.target import Target


def explain_passes(call: Call, target: Target) -> str:
    sections = (
        f"{title}\n{textwrap.indent(body, '    ')}".rstrip() for title, body in _sections(call, target)
    )
    return "\n\n".join(sections)


def _sections(call: Call, target: Target) -> Iterator[tuple[str, str]]:
    request = Request.of(call, target)
    frame = request.frame
    costs, program = frame.costs, frame.program
    yield "As the spec means it:", (before := _checked(call.program))
    if program is not call.program:
        yield "With its axes split and joined:", (before := _checked(program))
    for run, program in after_each_pass(frame.program, costs):
        after = _checked(program)
        yield (
            (f"After {run.__name__}:", after) if after != before else (f"{run.__name__} changed nothing.", "")
        )
        before = after
    turns, _ = request.groups_and_plan(program)
    slabs = {group: turn for turn in turns if isinstance(turn, Slabs) for group in turn.groups}
    for number, group in enumerate(groups_of(turns), 1):
        loops = [
            f", {word} {' '.join(axes)}"
            for word, axes in (("for", group.parallel), ("along", group.row))
            if axes
        ]
        if own := slabs.get(group):
            loops.append(f", in {len(own.edges) - 1} slabs along {own.dim[0]}")
        yield f"Group {number}{''.join(loops)}:", _checked(group)
    for number, nest in enumerate(lower(turns, frame.shapes, frame.scalars, frame.strides, frame.pieces), 1):
        if not nest.slab or nest.slab.number in (0, nest.slab.count - 1):
            yield f"Nest {number}:", show_nest(nest)


def _checked(program: Program) -> str:
    faults = (f"Invalid, which is a fault in kgen: {violation}" for violation in violations(program))
    return "\n".join([show(program), *faults])
