"""The one table of built-in reductions and orderings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Builtin:
    # What it takes beside `over` and `where`.
    keywords: tuple[str, ...] = ()
    # It picks one of the elements, so an empty row has no result of its own.
    picks: bool = False
    gives_index: bool = False
    # It needs its row in order.
    orders: bool = False
    scans: bool = False
    arity: int = 1


def _picking(*keywords: str, orders: bool = False, index: bool = False, scans: bool = False) -> Builtin:
    return Builtin((*keywords, "empty"), True, index, orders, scans)


BUILTINS = {
    "sum": Builtin(scans=True),
    "prod": Builtin(scans=True),
    "mean": Builtin(),
    "var": Builtin(("ddof",)),
    "std": Builtin(("ddof",)),
    "min": _picking(scans=True),
    "max": _picking(scans=True),
    "argmin": _picking(index=True),
    "argmax": _picking(index=True),
    "any": Builtin(scans=True),
    "all": Builtin(scans=True),
    "logsumexp": Builtin(scans=True),
    "mode": _picking(orders=True),
    "argmode": _picking(orders=True, index=True),
    "median": _picking(orders=True),
    "sort": _picking("descending", orders=True),
    "argsort": _picking("descending", orders=True, index=True),
    "top": _picking("into", orders=True),
    "argtop": _picking("into", orders=True, index=True),
    # The sum of the products of two operands. Passes make it, and specs cannot call it.
    "dot": Builtin(arity=2),
    # For each rank, how many of a row's rising integers are below its number. Only passes make this too.
    "starts": Builtin(orders=True),
}
PUBLIC_REDUCTIONS = {name: builtin for name, builtin in BUILTINS.items() if name not in ("dot", "starts")}
