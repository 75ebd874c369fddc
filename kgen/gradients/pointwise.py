"""Applies the derivatives in the table of functions."""

import ast
import math
from collections.abc import Iterator, Mapping
from functools import cache, reduce

from kgen.dtypes import BOOL, DType
from kgen.gradients.adjoints import Adjoint, opposite
from kgen.ir.functions import FUNCTIONS, OPERATORS, Rule
from kgen.ir.nodes import Apply, Node, apply, constant, is_call

_CONSTANTS = {"inf": math.inf, "pi": math.pi}


def through_call(node: Apply, adjoint: Adjoint) -> Iterator[tuple[int, Adjoint]]:
    """The adjoint of each operand that has one, by its position."""
    if is_call(node, "where"):
        yield 1, adjoint.where(node.args[0])
        yield 2, adjoint.where(opposite(node.args[0]))
        return
    names = dict(zip("xy", node.args, strict=False)) | {"f": node}
    for position, slope in enumerate(node.function.slopes):
        yield position, _scaled(adjoint, _parsed(slope), names)


def formula(text: str, dtype: DType, **names: Node) -> Node:
    """Scalar maths on nodes. Its literals have this dtype."""
    return _node(_parsed(text), dtype, names)


@cache
def _parsed(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _scaled(adjoint: Adjoint, slope: ast.expr, names: Mapping[str, Node]) -> Adjoint:
    match slope:
        case ast.IfExp(test=test, body=body, orelse=ast.Constant(value=0)):
            return _scaled(adjoint.where(_node(test, adjoint.dtype, names), soft=True), body, names)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _scaled(adjoint.negated(), operand, names)
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            return _scaled(_scaled(adjoint, left, names), right, names)
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            return _scaled(adjoint, left, names).divided(_node(right, adjoint.dtype, names))
    return adjoint.times(_node(slope, adjoint.dtype, names))


def _node(tree: ast.expr, dtype: DType, names: Mapping[str, Node]) -> Node:
    def call(name: str, *trees: ast.expr) -> Node:
        return _typed(name, *(_node(own, dtype, names) for own in trees))

    match tree:
        case ast.Constant(value=int(number) | float(number)):
            return constant(number, dtype)
        case ast.Name(id=name):
            return names.get(name) or constant(_CONSTANTS[name], dtype)
        case ast.UnaryOp(op=op, operand=operand):
            return call(OPERATORS[type(op)], operand)
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return call(OPERATORS[type(op)], left, right)
        case ast.BoolOp(op=op, values=values):
            operands = (_node(own, dtype, names) for own in values)
            return reduce(lambda a, b: _typed(OPERATORS[type(op)], a, b), operands)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return call("where", test, body, orelse)
    assert isinstance(tree, ast.Call)
    return call(ast.unparse(tree.func), *tree.args)


def _typed(name: str, *args: Node) -> Node:
    asks = FUNCTIONS[name].rule in (Rule.COMPARISON, Rule.PREDICATE)
    return apply(name, BOOL if asks else args[-1].dtype, *args)
