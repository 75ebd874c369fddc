"""A Nest as text: its loops, a line for each value that is named or shared, and its stores.

for m in 8, along k in 1024:
    y[1024 * m + k] = x[1024 * m + k] - max(x[1024 * m + k], over=k)
"""

from collections.abc import Iterable

from kgen.ir.nodes import Node, walk
from kgen.ir.printer import ATOM, SUM, Printer, Text, affine_text, one_word, tupled
from kgen.lower.loops import label_of
from kgen.lower.nest import (
    Access,
    Deposit,
    Field,
    Fold,
    Nest,
    Pick,
    Position,
    Read,
    Scalar,
    Sorted,
    Store,
    Total,
    position,
)
from kgen.lower.parts import Parted


def show_nest(nest: Nest) -> str:
    used = {loop for node in nest.nodes for loop in (node.loops if isinstance(node, Fold) else node.axes)}
    inner = [loop for loop in nest.extents if loop in used and loop not in nest.parallel + nest.row]
    head = [
        f"{word} {', '.join(f'{label_of(loop)} in {nest.extents[loop]}' for loop in loops)}"
        for word, loops in (("for", nest.parallel), ("along", nest.row), ("with", inner))
        if loops
    ]
    taken = [*(access.buffer.name for access in nest.accesses), *map(label_of, nest.extents)]
    stored = {store.value: store.buffer.name for store in nest.stores if isinstance(store, Store)}
    labels = {node: label for node, label in nest.labels.items() if label not in stored.values()}
    lines, stores = _NestPrinter().lines(nest.stores, labels, taken)
    return "\n    ".join([f"{', '.join(head) or 'once'}:", *lines, *stores])


class _NestPrinter(Printer):
    def is_leaf(self, node: Node) -> bool:
        return not node.children or (isinstance(node, Read) and node.children == (node.at,))

    def spell(self, node: Node) -> Text:
        match node:
            case Position():
                return affine_text([(label_of(loop), step) for loop, step in node.strides], node.offset)
            case Scalar():
                return self.host_value(node.source.node)
            case Read(guard=Node() as guard):
                return f"{self.element(node)} if {self.inside(guard, 1)} else 0", 0
            case Read():
                return self.element(node), ATOM
            case Deposit():
                place = self.inside(node.gather, SUM) + f" + {self.inside(node.at)}" * bool(node.at.axes)
                sign = "+=" if node.how == "sum" else "max="
                test = f" if {self.inside(node.guard, 1)}" if node.guard else ""
                return f"cells#{node.number + 1}[{place}] {sign} {self.inside(node.value)}{test}", 0
            case Total():
                total = f"cells#{node.number + 1}[{self.inside(node.at)}]"
                return (f"{total} or {self.inside(node.empty)}", 1) if node.empty else (total, ATOM)
            case Store():
                condition = f" if {self.inside(node.guard)}" if node.guard else ""
                return f"{self.element(node)} = {self.inside(node.value)}{condition}", 0
            case Fold():
                is_dot = node.reducer.name == "sum" and node.reducer.sweeps and len(node.args) == 2
                name = "scan_" * bool(node.running) + ("dot" if is_dot else node.reducer.name)
                keywords = {"where": node.where, "order": node.running, "exclusive": node.exclusive}
                keywords |= zip(("start", "stop"), node.bounds, strict=False)
                return self.call(name, node.args, {"over": _loops(node.loops), **keywords})
            case Field(fold=Fold() as fold):
                return self.inside(fold) + f".{node.name}" * (len(fold.reducer.fields) > 1), ATOM
            case Parted():
                return self.inside(node.value), ATOM
            case Sorted():
                keywords = {"index": node.position, "rank": node.rank, "where": node.where}
                return self.call("sorted", [node.value], {**keywords, "descending": node.descending})
            case Pick():
                return f"{self.inside(node.source)}.{node.what}", ATOM
        return super().spell(node)

    def axis(self, name: str) -> str:
        return label_of(name)

    def host_value(self, root: Node) -> Text:
        for node in walk([root]):
            self.texts.setdefault(node, self.spell(node))
        return self.texts[root]

    def element(self, access: Access) -> str:
        parts = [access.at]
        if access.gather:
            parts = [access.gather] if access.at is position(0) else [access.gather, access.at]
        index = " + ".join(self.inside(part, SUM * (len(parts) > 1)) for part in parts)
        return f"{one_word(access.buffer.name)}[{index}]"


def _loops(loops: Iterable[str]) -> str:
    return tupled([*map(label_of, loops)]) or "()"
