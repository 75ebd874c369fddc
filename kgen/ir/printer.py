"""A Program as text, much as a spec spells it, with each conversion and each shared value written out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from kgen.dtypes import FLOAT32, DType
from kgen.ir.nodes import (
    Apply,
    At,
    Cast,
    Const,
    Index,
    Input,
    Node,
    Ordering,
    Param,
    Put,
    Reduce,
    RowOp,
    Scan,
    Scatter,
    Seed,
    Size,
    walk,
)
from kgen.ir.program import Program
from kgen.ir.stencils import FILL, Shift, Staged, Tap

# Each operator's symbol, and how tightly it binds.
_INFIX = {
    "logical_or": ("or", 1), "logical_and": ("and", 2),
    "less": ("<", 4), "less_equal": ("<=", 4), "greater": (">", 4), "greater_equal": (">=", 4),
    "equal": ("==", 4), "not_equal": ("!=", 4),
    "bitwise_or": ("|", 5), "bitwise_xor": ("^", 6), "bitwise_and": ("&", 7),
    "left_shift": ("<<", 8), "right_shift": (">>", 8), "add": ("+", 9), "subtract": ("-", 9),
    "multiply": ("*", 10), "divide": ("/", 10), "floor_divide": ("//", 10), "remainder": ("%", 10),
}  # fmt: skip
_PREFIX = {"logical_not": ("not ", 3), "negative": ("-", 11), "invert": ("~", 11)}
ATOM, PRODUCT, SUM = 12, _INFIX["multiply"][1], _INFIX["add"][1]

# An expression, and how tightly its outermost operator binds.
Text = tuple[str, int]


def show(program: Program) -> str:
    """A line for each value that is named or shared, and for each output."""
    outputs = program.outputs
    values = [output.value for output in outputs.values()]
    labels = {node: label for node, label in program.labels.items() if label not in outputs}
    lines, texts = Printer(program.inputs).lines(values, labels, [*outputs, *program.inputs, *program.axes])
    lines += [
        f"{one_word(name)}: {output.dtype}[{', '.join(output.axes)}] = {text}"
        for (name, output), text in zip(outputs.items(), texts, strict=True)
    ]
    return "\n".join(lines)


def show_value(node: Node) -> str:
    """On one line, without the spec's names for its parts."""
    lines, texts = Printer().lines([node], {}, ())
    return "; ".join([*lines, *texts])


class Printer:
    """A later stage, which has nodes of its own, extends `spell`."""

    def __init__(self, inputs: Mapping[str, DType] | None = None) -> None:
        self.inputs = inputs or {}
        self.texts: dict[Node, Text] = {}

    def lines(
        self, roots: Sequence[Node], labels: Mapping[Node, str], taken: Iterable[str]
    ) -> tuple[list[str], list[str]]:
        """The lines that name values, and the text of each root."""
        nodes, names = walk(roots), set(taken)
        uses = Counter([*roots, *(child for node in nodes for child in node.children)])
        lines: list[str] = []
        for node in nodes:
            self.texts[node] = self.spell(node)
            is_plain = self.is_leaf(node.value if isinstance(node, Cast) else node)
            if not is_plain and (node in labels or uses[node] > 1):
                name = labels.get(node, "")
                name = name if name and name not in names else f"{name}%{len(lines) + 1}"
                lines.append(f"{name} = {self.inside(node)}")
                names.add(name)
                self.texts[node] = name, ATOM
        return lines, [self.inside(root) for root in roots]

    def is_leaf(self, node: Node) -> bool:
        """Whether it is short enough to be written out at every use."""
        return not node.children

    def inside(self, operand: Node, binding: int = 0) -> str:
        text, own = self.texts[operand]
        return text if own >= binding else f"({text})"

    def call(self, name: str, args: Iterable[Node], keywords: Mapping[str, object]) -> Text:
        given = [self.inside(arg) for arg in args]
        given += [
            f"{key}={self.inside(value) if isinstance(value, Node) else value}"
            for key, value in keywords.items()
            if value
        ]
        return f"{name}({', '.join(given)})", ATOM

    def axis(self, name: str) -> str:
        return name

    def _shift(self, index: Shift) -> str:
        return affine_text([(self.axis(axis), step) for axis, step in index.steps], index.offset)[0]

    def _destination(self, node: RowOp) -> dict[str, object]:
        if not isinstance(node, Scatter):
            return {}
        return {"into": tupled(node.bins), "at": tupled([self.inside(index) for index in node.indices])}

    def spell(self, node: Node) -> Text:
        match node:
            case Const():
                text = str(FLOAT32.numpy.type(node.value) if node.dtype is FLOAT32 else node.value)
                return text, _PREFIX["negative"][1] if text.startswith("-") else ATOM
            case Param() | Seed():
                return node.name + ("" if node.item is None else f"[{node.item}]"), ATOM
            case Size():
                return f"size({node.axis})", ATOM
            case Index():
                return node.axis, ATOM
            case Input() if self.inputs.get(node.name, node.stored) is not node.stored:
                return f"bitcast({one_word(node.name)}, {node.stored})", ATOM
            case Input():
                return one_word(node.name), ATOM
            case Cast():
                return self.call(node.to.name, [node.value], {})
            case At():
                outside = repr(node.outside) if isinstance(node.outside, str) else node.outside
                indices = dict(zip(node.along, node.indices, strict=True))
                return self.call(f"{self.inside(node.value, ATOM)}.at", [], {**indices, "outside": outside})
            case Put():
                indices = dict(zip(node.along, node.indices, strict=True))
                name = f"{self.inside(node.value, ATOM)}.put"
                return self.call(name, [node.new], {**indices, "where": node.where})
            case Staged():
                fill = node.fill and self.inside(node.fill)
                padding = {
                    self.axis(s.axis): fill if s.outside == FILL else s.outside and repr(s.outside)
                    for s in node.sides
                }
                return self.call("staged", [node.value], padding)
            case Tap():
                return f"{self.inside(node.source, ATOM)}[{', '.join(map(self._shift, node.shifts))}]", ATOM
            case RowOp():
                name = f"scan_{node.name}" if isinstance(node, Scan) else node.name
                return self.call(name, node.args, _keywords(node) | self._destination(node))
        assert isinstance(node, Apply)
        name = node.function.name
        if name in _INFIX:
            (symbol, binding), (left, right) = _INFIX[name], node.args
            # Python would chain two comparisons.
            sides = self.inside(left, binding + (binding == 4)), self.inside(right, binding + 1)
            return f" {symbol} ".join(sides), binding
        if name in _PREFIX:
            symbol, binding = _PREFIX[name]
            return symbol + self.inside(node.args[0], binding + 1), binding
        return self.call(name, node.args, {})


def affine_text(steps: Iterable[tuple[str, int]], offset: int) -> Text:
    ordered = sorted(steps, key=lambda term: -abs(term[1]))
    terms = [{1: "", -1: "-"}.get(step, f"{step} * ") + name for name, step in ordered]
    terms += [str(offset)] * (offset != 0 or not terms)
    text = " + ".join(terms).replace("+ -", "- ")
    return text, SUM if len(terms) > 1 else PRODUCT if " " in text or "-" in text else ATOM


def one_word(name: str) -> str:
    """A temporary's name has a space, which keeps it apart from the spec's own."""
    return name.replace(" ", "#")


def tupled(names: Sequence[str]) -> str:
    return f"({', '.join(names)})" if len(names) > 1 else "".join(names)


def _keywords(node: RowOp) -> dict[str, object]:
    keywords: dict[str, object] = {"over": tupled(node.over), "where": node.where, "empty": node.empty}
    if isinstance(node, Ordering):
        return keywords | {
            "into": node.ranks != node.over and tupled(node.ranks),
            "descending": node.descending,
        }
    if isinstance(node, Scan):
        return keywords | {"reverse": node.reverse, "exclusive": node.exclusive}
    assert isinstance(node, Reduce | Scatter)
    return keywords | {"ddof": node.ddof}
