"""Why a product that feeds a product did not share one kernel with it, or takes several rounds there."""

from collections.abc import Iterable, Iterator

from kgen.call import Call
from kgen.ir.nodes import Node, Reduce, RowOp, Scan, walk
from kgen.passes.costs import Costs
from kgen.passes.forms import Result
from kgen.passes.placement import is_plain_product
from kgen.passes.sequence import optimised
from kgen.passes.sweeps import Sweeping, roles_of
from kgen.planning import Request
from kgen.target import Target


def why_not_swept(call: Call, target: Target) -> Iterator[str]:
    frame = Request.of(call, target).frame
    for node in () if 0 in call.shapes.sizes.values() else optimised(frame.program, frame.costs).nodes:
        if isinstance(node, Reduce) and is_plain_product(node):
            yield from _of_product(frame.costs, node)


def _of_product(costs: Costs, node: Reduce) -> Iterator[str]:
    over = f"`{', '.join(node.over)}`"
    stored = f"The product that feeds the one over {over} is stored, because"
    rows = [row for row in walk(node.args, lambda n: isinstance(n, RowOp)) if isinstance(row, RowOp)]
    if names := _names(row for row in rows if _needs_whole_rows(row, node)):
        yield f"{stored} the {names} between them cannot take a row in tiles."
        return
    if not (roles := roles_of(costs, {}, node)):
        if any(_is_product_along(row, node) for row in rows):
            yield (
                f"The product over {over} does not share a kernel with the one that feeds it. That takes "
                f"floats, at least {costs.target.product_depth} terms and outputs, and no mask on the first."
            )
        return
    sweep = Sweeping(costs, {}, [Result(None, node.dtype, tuple(node.axes), node)], 0, roles)
    if sweep.firsts and sweep.seconds and sweep.hindrance:
        yield f"{stored} {sweep.hindrance}."
    elif names := _names(sweep.awaited):
        yield (
            f"The terms of the product over {over} wait for the {names} of their whole row, so the product "
            "that feeds it is worked out again. One round is enough if each term has one factor like "
            "`exp(s - max)`, alone in its cast."
        )


def _is_product_along(below: Node, outer: Reduce) -> bool:
    return isinstance(below, Reduce) and is_plain_product(below) and not below.axes.isdisjoint(outer.over)


def _needs_whole_rows(row: RowOp, outer: Reduce) -> bool:
    """Whether it scans, orders or indexes the rows of a product that feeds `outer`."""
    is_statistic = isinstance(row, Reduce) and not row.gives_index
    is_along = not is_statistic and not {*row.over}.isdisjoint(outer.over)
    return is_along and any(_is_product_along(below, outer) for below in walk(row.children))


def _names(rows: Iterable[RowOp]) -> str:
    return " and ".join(dict.fromkeys("scan" if isinstance(row, Scan) else f"`{row.name}`" for row in rows))
