"""A Program as text, much as a spec spells it, with each conversion and each shared value written out."""

from collections import Counter
from collections.abc import Iterable, Mapping

from kgen.dtypes import FLOAT32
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
    Reduce,
    RowOp,
    Scan,
    Size,
    walk,
)
from kgen.ir.program import Program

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
_ATOM = 12

# An expression, and how tightly its outermost operator binds.
_Text = tuple[str, int]


def show(program: Program) -> str:
    """A line for each value that is named or shared, and for each output."""
    outputs = program.outputs
    values = [output.value for output in outputs.values()]
    labels = {node: label for node, label in program.labels.items() if label not in outputs}
    lines, texts = _lines(values, labels, [*outputs, *program.inputs, *program.axes])
    lines += [
        f"{_one_word(name)}: {output.dtype}[{', '.join(output.axes)}] = {text}"
        for (name, output), text in zip(outputs.items(), texts, strict=True)
    ]
    return "\n".join(lines)


def show_value(node: Node) -> str:
    """On one line, without the spec's names for its parts."""
    lines, texts = _lines([node], {}, ())
    return "; ".join([*lines, *texts])


def _lines(
    roots: list[Node], labels: Mapping[Node, str], taken: Iterable[str]
) -> tuple[list[str], list[str]]:
    nodes, names = walk(roots), set(taken)
    uses = Counter([*roots, *(child for node in nodes for child in node.children)])
    texts: dict[Node, _Text] = {}
    lines: list[str] = []
    for node in nodes:
        texts[node] = _spell(node, texts)
        is_plain = not node.children or (isinstance(node, Cast) and not node.value.children)
        if not is_plain and (node in labels or uses[node] > 1):
            name = labels.get(node, "")
            name = name if name and name not in names else f"{name}%{len(lines) + 1}"
            lines.append(f"{name} = {texts[node][0]}")
            names.add(name)
            texts[node] = name, _ATOM
    return lines, [texts[root][0] for root in roots]


def _spell(node: Node, texts: Mapping[Node, _Text]) -> _Text:
    def inside(operand: Node, binding: int) -> str:
        text, own = texts[operand]
        return text if own >= binding else f"({text})"

    def call(name: str, args: Iterable[Node], keywords: Mapping[str, object]) -> _Text:
        given = [texts[arg][0] for arg in args]
        given += [
            f"{key}={texts[value][0] if isinstance(value, Node) else value}"
            for key, value in keywords.items()
            if value
        ]
        return f"{name}({', '.join(given)})", _ATOM

    match node:
        case Const():
            text = str(FLOAT32.numpy.type(node.value) if node.dtype is FLOAT32 else node.value)
            return text, _PREFIX["negative"][1] if text.startswith("-") else _ATOM
        case Param():
            return node.name + ("" if node.item is None else f"[{node.item}]"), _ATOM
        case Size():
            return f"size({node.axis})", _ATOM
        case Index():
            return node.axis, _ATOM
        case Input():
            return _one_word(node.name), _ATOM
        case Cast():
            return call(node.to.name, [node.value], {})
        case At():
            outside = repr(node.outside) if isinstance(node.outside, str) else node.outside
            indices = dict(zip(node.along, node.indices, strict=True))
            return call(f"{inside(node.value, _ATOM)}.at", [], {**indices, "outside": outside})
        case RowOp():
            name = f"scan_{node.name}" if isinstance(node, Scan) else node.name
            return call(name, node.args, _keywords(node))
    assert isinstance(node, Apply)
    name = node.function.name
    if name in _INFIX:
        (symbol, binding), (left, right) = _INFIX[name], node.args
        # Python would chain two comparisons.
        return f"{inside(left, binding + (binding == 4))} {symbol} {inside(right, binding + 1)}", binding
    if name in _PREFIX:
        symbol, binding = _PREFIX[name]
        return symbol + inside(node.args[0], binding + 1), binding
    return call(name, node.args, {})


def _one_word(name: str) -> str:
    """A temporary's name has a space, which keeps it apart from the spec's own."""
    return name.replace(" ", "#")


def _keywords(node: RowOp) -> dict[str, object]:
    def axes(names: tuple[str, ...]) -> str:
        return f"({', '.join(names)})" if len(names) > 1 else "".join(names)

    keywords: dict[str, object] = {"over": axes(node.over), "where": node.where, "empty": node.empty}
    if isinstance(node, Ordering):
        return keywords | {
            "into": node.ranks != node.over and axes(node.ranks),
            "descending": node.descending,
        }
    if isinstance(node, Scan):
        return keywords | {"reverse": node.reverse, "exclusive": node.exclusive}
    assert isinstance(node, Reduce)
    return keywords | {"ddof": node.ddof}
