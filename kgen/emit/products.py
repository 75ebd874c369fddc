"""What the two product templates are told."""

from dataclasses import dataclass, replace
from typing import Any

from kgen.dtypes import FLOAT32
from kgen.emit.maps import pointwise
from kgen.emit.parts import Part, Registers, bare, lane_of, registers_for
from kgen.emit.printer import Scope
from kgen.emit.spelling import c_type, is_half, spell_element
from kgen.schedule.products import Contract
from kgen.tile.operands import Operand
from kgen.tile.walks import Address, Int


@dataclass(frozen=True)
class Side:
    """One operand. `name` is its member of the shared memory, and `noun` what its free loops are."""

    name: str
    noun: str
    operand: Operand
    length: int
    free: Part
    loads: list[Registers]
    # The same again, for a step's loads while the step before is stored.
    later_loads: list[Registers]
    # The statements for one element, the element, and its type on the way to the tile.
    setup: str
    value: str
    type: str
    tensor_map: str
    mapped_batch: list[str]
    # If that gathers windows: where one starts in two dimensions, and how far on a tap is.
    window: list[str]
    tap: list[str]


def _side(scope: Scope, tiling: Contract, number: int) -> Side:
    operand, name = tiling.operands[number], ("lhs", "rhs")[number]
    part = Part(scope, operand.packs, lane_of(operand.packs), operand.packs.patches, True, name)
    inner = replace(part.entered(scope), used=set())
    copied = next((r for r in part.registers if r.patch.access is operand.copied), None)
    if copied:
        loads, value, held = [copied], copied.element, operand.stored
    else:
        held = FLOAT32 if is_half(operand.stored) else operand.stored
        (code,) = inner.values([operand.value])
        loads, value = (
            part.loads(inner.used),
            code.text if operand.value.dtype is held else f"{c_type(held)}({code})",
        )
    return Side(
        name=name,
        noun=("row", "column")[number],
        operand=operand,
        length=tiling.tile[number],
        free=bare(scope, operand.free),
        loads=loads,
        later_loads=[
            registers_for(scope, r.patch, part.lane, operand.packs.unroll, f"later_{name}") for r in loads
        ],
        setup=inner.text(),
        value=value,
        type=c_type(held),
        tensor_map=scope.symbols.tensor_map(operand) if operand.box else "",
        mapped_batch=[scope.symbols.loop(loop) for loop in operand.mapped_batch],
        window=[_affine(scope, s.place, s.step, s.start) for s in operand.sliding],
        tap=[_affine(scope, s.tap, s.dilation, 0) for s in operand.sliding],
    )


def _affine(scope: Scope, loop: str | None, stride: Int, offset: Int) -> str:
    at = Address(scope.symbols.kernel.index, offset, ((loop, stride),) if loop else ())
    return str(scope.address(at))


def describe_product(scope: Scope, tiling: Contract) -> dict[str, Any]:
    results, finishing, slowly = tiling.results, scope.block(), scope.block()
    held = tiling.held_stores
    element = f"totals[{'v' if results.vector > 1 else 0}]"
    finishing.known[tiling.total] = spell_element(element, tiling.sums, tiling.total.dtype)
    factors = slowly.values([operand.value for operand in tiling.operands])
    return {
        "sides": [_side(scope, tiling, number) for number in range(2)],
        "batch": bare(scope, tiling.batch),
        "terms": bare(scope, tiling.depth),
        "work": pointwise(
            finishing,
            Part(scope, results, lane_of(results), results.patches, not held, "pair" if held else "pack"),
        ),
        "held": held and Part(scope, held, lane_of(held), held.patches, False, "pack").stores[0],
        "factors": factors,
        "factors_setup": slowly.text(),
    }
