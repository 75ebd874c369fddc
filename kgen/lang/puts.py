"""`x.put(...)`, from its syntax to a typed value."""

import ast
from collections.abc import Callable
from dataclasses import replace

from kgen.errors import did_you_mean
from kgen.ir.nodes import TRUE, Const, Node, Put, cast
from kgen.lang.expressions import Reader
from kgen.lang.values import Invalid, Value, truth


def read_put(reader: Reader, x: Value, tree: ast.Call, signed: Callable[[Node, str], Node]) -> Value:
    """`signed` makes an int64 of an index along an axis."""
    keywords = {str(keyword.arg): keyword.value for keyword in tree.keywords}
    mask = reader.condition(keywords.pop("where")) if "where" in keywords else None
    if len(tree.args) != 1 or not keywords:
        raise Invalid("`.put` takes a value, and its indices by axis name, as in `x.put(value, i=index)`.")
    new, indices = reader.value(tree.args[0]), {axis: reader.value(at) for axis, at in keywords.items()}
    for axis, index in indices.items():
        if axis not in x.axes:
            hint = " An index out of range writes nothing." * (axis == "outside")
            raise Invalid(f"the value has no axis `{axis}`.{hint or did_you_mean(axis, x.axes)}")
        if index.dtype.is_float:
            raise Invalid(f"the index for `{axis}` is a float. Use `//`, or cast it to int64.")
    operands = [new, *indices.values(), *([mask] if mask else [])]
    writers = frozenset().union(*(operand.axes for operand in operands)) - (x.axes - indices.keys())
    if isinstance(new.node, Const) and x.held.is_int and not x.held.holds(new.node.value):
        raise Invalid(f"the value to put is {new.node.value}, which {x.held} cannot hold.")
    node = Put(
        x.dtype,
        x.node,
        new.node if new.held is x.held and not new.floats else cast(new.to(x.held), x.dtype),
        tuple(indices),
        tuple(signed(index.node, axis) for axis, index in indices.items()),
        truth(mask) if mask and truth(mask) is not TRUE else None,
        tuple(axis for axis in reader.context.axes if axis in writers),
        x.held,
    )
    return replace(x, node=node, weak=False, floats=None)
