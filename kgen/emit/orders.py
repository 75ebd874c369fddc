"""What the three ordering templates are told."""

from typing import Any

from kgen.emit.parts import bare
from kgen.emit.printer import Scope
from kgen.emit.spelling import Code, c_type, is_half, spell_element
from kgen.ir.nodes import TRUE
from kgen.lower.nest import Pick
from kgen.schedule.loops import Loops
from kgen.schedule.orders import LongSort, Select, TeamSort
from kgen.schedule.pairs import PairTiles


def describe_order(
    scope: Scope, tiling: TeamSort | Select | LongSort | Loops | PairTiles, reading: Scope | None = None
) -> dict[str, Any]:
    nest, order = scope.symbols.kernel.nest, tiling.order
    source = nest.sorted
    assert source is not None and order is not None
    key, finishing, picks = source.key, scope.block(), {}
    for pick in (node for node in nest.nodes if isinstance(node, Pick)):
        name = scope.symbols.names.of(
            pick, f"{pick.what}_of_row" if not order.ranks else f"ranked_{pick.what}"
        )
        is_element = pick.what in ("value", "mode", "lower", "upper", "last")
        finishing.known[pick] = spell_element(name, key, pick.dtype) if is_element else Code(name)
        picks[pick.what] = f"const {c_type(key if is_element else pick.dtype)} {name}"
    reading = reading or scope.block()
    value, mask = reading.values([source.value, source.where or TRUE])
    finishing.stores(nest.stores)

    return {
        "order": order,
        "source": source,
        "rows": bare(scope, order.results),
        "elements": bare(scope, order.elements),
        "ranks": order.ranks and bare(scope, order.ranks),
        "operand_setup": reading.text(),
        "operand": f"to_{key.name}({value})" if is_half(key) else value.text,
        "mask": mask.text if source.where else None,
        "picks": picks,
        "wants_mode": bool(picks.keys() & {"mode", "argmode"}),
        "epilogue": finishing.text(),
    }
