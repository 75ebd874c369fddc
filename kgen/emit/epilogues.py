"""What the templates of a product's epilogues are told."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kgen.dtypes import BOOL
from kgen.emit.maps import Pointwise, pointwise
from kgen.emit.parts import Part, lane_of
from kgen.emit.printer import Scope
from kgen.emit.spelling import Code, spell_element
from kgen.emit.states import StateType, state_type
from kgen.ir.nodes import TRUE, Node, Slot, Sweep, apply
from kgen.lower.nest import Fold, Store
from kgen.schedule.contract import Contract
from kgen.tile.methods import Total
from kgen.tile.results import FoldRows, HoldResults, StoreResults
from kgen.tile.shared import numbered
from kgen.tile.walks import Walk

_LIVE = Slot(BOOL, "arg", "is inside")


@dataclass(frozen=True)
class Sums:
    """A product in registers: an array, and the first of its pieces across that."""

    total: Total
    array: str
    first: int


@dataclass(frozen=True)
class Finishing:
    """Stores made from packs of the sums."""

    plan: StoreResults | HoldResults
    # For each product: its sums, the array that has a pack of them, and its pieces in shared memory.
    products: list[tuple[Sums, str, str]]
    work: Pointwise
    # What a lane's results have in common, which the compiler then works out once.
    setup: str


@dataclass(frozen=True)
class Stage:
    """One pass of folds over a lane's sums."""

    type: StateType
    # The member of shared memory through which stores get its states.
    member: str
    # For each sweep, the statements before it and those for each sum. Then what follows the last.
    sweeps: list[tuple[str, str]]
    after: str


def describe_epilogue(scope: Scope, tiling: Contract, sums: Sequence[Sums]) -> dict[str, Any]:
    plan = tiling.epilogue
    if isinstance(plan, FoldRows):
        return {"epilogue_template": "epilogue_fold.j2", **_describe_folds(scope, tiling, plan, sums)}
    if isinstance(plan, HoldResults):
        packs = Part(scope, plan.packs, lane_of(plan.packs), plan.packs.patches, False, "pack")
        finishing = _finishing(scope, tiling, plan, sums)
        return {"epilogue_template": "epilogue_hold.j2", "finishing": finishing, "held": packs.stores[0]}
    return {"epilogue_template": "epilogue_store.j2", "finishing": _finishing(scope, tiling, plan, sums)}


def _finishing(
    scope: Scope, tiling: Contract, plan: StoreResults | HoldResults, sums: Sequence[Sums]
) -> Finishing:
    is_held = isinstance(plan, HoldResults)
    walk: Walk = plan.pairs if isinstance(plan, HoldResults) else plan.packs
    inner, products = scope.block(), []
    for number, own in enumerate(sums):
        name, total = scope.symbols.names.of(("totals", number), "totals"), own.total.value
        inner.known[total] = spell_element(
            f"{name}[{'v' if walk.vector > 1 else 0}]", tiling.method.sums, total.dtype
        )
        products.append((own, name, numbered("pieces", number)))
    setup = ""
    if isinstance(plan, StoreResults) and plan.is_predicated:
        inner, setup = _with_shared_places(inner, plan, tiling.sides[not plan.turned].loops)
    part = Part(scope, walk, lane_of(walk), walk.patches, not is_held, "pair" if is_held else "pack")
    stores = plan.stores if isinstance(plan, StoreResults) else ()
    return Finishing(plan, products, pointwise(inner, part, stores), setup)


def _with_shared_places(scope: Scope, plan: StoreResults, loops: Sequence[str]) -> tuple[Scope, str]:
    """A lane's single results have their place along the lines in common."""
    stores, starts = [store for store in plan.stores if isinstance(store, Store)], {}
    for store in {store.at: store for store in stores}.values():
        start = scope.address(store.at, store.at.axes - {*loops})
        starts[store.at] = (
            scope.define(f"{store.buffer.name}_start", scope.symbols.kernel.index, start),
            loops,
        )
    return replace(scope, starts=starts, predicate="live"), scope.text()


def _describe_folds(scope: Scope, tiling: Contract, plan: FoldRows, sums: Sequence[Sums]) -> dict[str, Any]:
    nest, stages = scope.symbols.kernel.nest, []
    types = [state_type(scope, folds, numbered("", i)) for i, folds in enumerate(nest.stages)]
    in_lanes, in_packs = scope.block(), scope.block()
    known: dict[Node, Code] = {_LIVE: Code("live")}
    for own in sums:
        first = own.first * 16 // tiling.method.run
        element = f"Own::at({own.array}, r, {f'{first} + ' * (first > 0)}u)"
        known[own.total.value] = spell_element(element, tiling.method.sums, own.total.value.dtype)
    in_lanes.known.update(known)
    packed_row = "sum_row - first_row" + " + v" * bool(
        plan.late and plan.late.turned and plan.late.packs.vector > 1
    )
    for number, (folds, state) in enumerate(zip(nest.stages, types, strict=True)):
        member = numbered("states", number)
        stages.append(_stage(in_lanes.block(), plan, folds, state, member))
        for fold in folds:
            in_lanes.states[fold] = state.places(fold, f"{state.state}[r]")
            in_packs.states[fold] = state.places(fold, f"shared.{member}[{packed_row}]")
    in_lanes.stores([store for store in nest.stores if not nest.along_row(store)])
    return {
        "stages": stages,
        "row_stores": in_lanes.text(),
        "early": plan.early and _finishing(in_packs, tiling, plan.early, sums),
        "late": plan.late and _finishing(in_packs, tiling, plan.late, sums),
    }


def _stage(row: Scope, plan: FoldRows, folds: Sequence[Fold], state: StateType, member: str) -> Stage:
    passes = []
    for fold in folds:
        reducer, place = fold.reducer, state.places(fold, f"{state.state}[r]")
        sweeps: Sequence[Sweep | None] = reducer.sweeps
        if not sweeps or (reducer.ordered and not plan.in_order):
            sweeps = [None]
        masked = (
            replace(fold, where=apply("logical_and", BOOL, fold.where or TRUE, _LIVE))
            if plan.ragged
            else fold
        )
        # Several sweeps make a state of their own, from nothing.
        own = row.start(reducer) if len(sweeps) > 1 else place
        for sweep in sweeps:
            element = row.block()
            element.take_in(masked, reducer, sweep, own)
            passes.append((row.text(), element.text()))
            if sweep and sweep.then:
                row.update(reducer, sweep.then, own, {})
        if own is not place:
            row.merge(reducer, place, {name: Code(variable) for name, variable in own.items()})
    return Stage(state, member, passes, row.text())
