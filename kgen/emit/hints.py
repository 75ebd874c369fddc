"""Names for the values that need a variable and that the spec does not name."""

from collections.abc import Callable, Iterable, Mapping

from kgen.dtypes import BOOL
from kgen.emit.spelling import c_type
from kgen.ir.nodes import Apply, Cast, Const, Node, Slot, conjuncts, is_call, is_zero, walk
from kgen.lower.nest import Field, Read, Store

_LONGEST = 24
_RELATIONS = {
    "less": "below", "less_equal": "below", "greater": "above", "greater_equal": "above",
    "equal": "matches", "not_equal": "differs",
}  # fmt: skip
# The first say more than the name of what they go into would, and the others less.
_RECIPROCALS = "normal_reciprocal", "other_reciprocal", "wide_reciprocal"
_NOUNS = {"subtract": "difference", **dict.fromkeys(_RECIPROCALS, "reciprocal")}
_PLAIN_NOUNS = {"add": "sum", "fma": "sum", "multiply": "product", "minimum": "lesser", "maximum": "greater"}


def wholes(stores: Iterable[Node], labels: Mapping[Node, str]) -> dict[Node, str]:
    """For each value, the nearest named one that it goes into."""
    found: dict[Node, str] = {}
    for node in reversed(walk(stores)):
        if isinstance(node, Read) and node.gather:
            found[node.gather] = f"{node.buffer.name}_offset"
        own = node.buffer.name.split()[0] if isinstance(node, Store) else labels.get(node) or found.get(node)
        for child in node.children if own else ():
            found.setdefault(child, own or "")
    return found


def hint(node: Node, name_of: Callable[[Node], str | None], whole: str | None) -> str:
    """`name_of` knows the operands' names, and `whole` is the named value that this one goes into."""
    match node:
        case Read():
            return f"{node.buffer.name}_value"
        case Field() | Slot():
            return node.name
        case Cast():
            name = name_of(node.value)
            return (
                f"{name}_{c_type(node.to)}"
                if name and len(name) < _LONGEST
                else hint(node.value, name_of, whole)
            )
        case Apply() if node.dtype is BOOL:
            return _question(node, name_of)
        case Apply():
            function, first, last = node.function.name, node.args[0], node.args[-1]
            if (name := name_of(first)) and len(node.args) == 1 and len(name + function) < _LONGEST:
                return f"{'minus' if function == 'negative' else function}_{name}"
            if name and function == "subtract" and is_call(last, "floor") and last.children[0] is first:
                return f"{name}_fraction"
            if function.startswith("divide"):
                return "reciprocal" if isinstance(first, Const) and first.value == 1 else "ratio"
            if function in _NOUNS or not whole:
                return (_NOUNS | _PLAIN_NOUNS).get(function, "value")
    return (whole if whole.endswith("_offset") else f"{whole}_part") if whole else "value"


def _question(node: Apply, name_of: Callable[[Node], str | None]) -> str:
    function, name, last = node.function.name, name_of(node.args[0]), node.args[-1]
    if any(is_call(test, "in_range") for test in conjuncts(node)):
        return f"{name}_inside" if name and function == "in_range" else "inside"
    if name and function == "equal" and isinstance(last, Const) and last.dtype.is_int and last.value >= 0:
        return f"{name}_is_{last.value}"
    if name and function in ("logical_and", "logical_or") and (other := name_of(last)):
        both = f"{name}_{function.removeprefix('logical_')}_{other}"
        return both if len(both) <= _LONGEST else "condition"
    if name and function in _RELATIONS:
        return f"{name}_{'positive' if function == 'greater' and is_zero(last) else _RELATIONS[function]}"
    return f"{name}_{function}" if name and len(node.args) == 1 else "condition"
