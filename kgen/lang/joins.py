"""`stack` and `concatenate`. Each is a choice among its parts, by the index along the new axis."""

import ast
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from kgen.dtypes import INT64
from kgen.ir.nodes import BATCH, At, Index, Node, Size, apply, constant
from kgen.lang.expressions import Length, Reader
from kgen.lang.values import Invalid, Value, by_index, listed_along

JOINS = {"stack": "stack(a, b, into=j)", "concatenate": "concatenate(a, b, over=(i, j), into=k)"}


def joined(reader: Reader, name: str, tree: ast.Call) -> Value:
    keywords = {keyword.arg: keyword.value for keyword in tree.keywords}
    wanted = {"into"} if name == "stack" else {"over", "into"}
    if not tree.args or keywords.keys() != wanted or isinstance(tree.args[0], ast.List | ast.Tuple):
        raise Invalid(f"write it as `{JOINS[name]}`.")
    parts, into = [reader.value(arg) for arg in tree.args], reader.axis(keywords["into"])
    over = _over(reader, keywords["over"], len(parts)) if name == "concatenate" else []
    if into in (BATCH, *over) or any(into in part.axes for part in parts):
        raise Invalid(f"`into=` takes a new named axis, which no part has, and `{into}` is not one.")
    ends = _ends(over) or [constant(count + 1) for count in range(len(parts))]
    reader.context.lengths.append(Length(into, ends[-1], f"`{name}`"))
    if not over and all(part.weak and not part.axes for part in parts):
        return listed_along(into, parts, reader.arithmetic)
    reader.context.joined.add(into)
    value, nodes = reader.arithmetic.one_of(parts)
    for number, axis in enumerate(over):
        index: Node = Index(INT64, into)
        index = apply("subtract", INT64, index, ends[number - 1]) if number else index
        if axis in nodes[number].axes:
            nodes[number] = At(value.dtype, nodes[number], (axis,), (index,), constant(0, value.dtype))
    own = [part.axes - {axis} for part, axis in zip(parts, over, strict=True)] if over else [value.axes]
    return replace(value, node=by_index(into, nodes, ends), axes=frozenset([into]).union(*own), weak=False)


def _over(reader: Reader, tree: ast.expr, parts: int) -> list[str]:
    over = [reader.axis(item) for item in (tree.elts if isinstance(tree, ast.Tuple) else [tree] * parts)]
    if len(over) != parts or BATCH in over:
        raise Invalid(f"`over=` takes a named axis for each of the {parts} parts, or one for them all.")
    return over


def _ends(over: Sequence[str]) -> list[Node]:
    """Where each part ends. Parts along one axis are counted, so many of them make no long chain."""

    def total(axes: Sequence[str]) -> Node:
        sizes = (
            apply("multiply", INT64, constant(count), Size(INT64, axis)) if count > 1 else Size(INT64, axis)
            for axis, count in Counter(axes).items()
        )
        return reduce(lambda a, b: apply("add", INT64, a, b), sizes)

    return [total(over[: count + 1]) for count in range(len(over))]
