"""The lengths that a spec's expressions give to axes: by `stack`, `concatenate` and reading a list param."""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from kgen.lang.spec import Spec
from kgen.lang.syntax import Expression, parse_expression


def with_implied_sizes(spec: Spec) -> Spec:
    """Each as if it stood under [sizes]. Whoever reads the expressions finds what is wrong with them."""
    sizes = dict(spec.sizes)
    for line in (*spec.compute.values(), *spec.functions.values()):
        for axis, size in _implied(spec, line):
            sizes.setdefault(axis, size)
    return replace(spec, sizes=sizes)


def _implied(spec: Spec, line: Expression) -> Iterator[tuple[str, Expression]]:
    own = {arg.arg for arg in line.tree.args.args} if isinstance(line.tree, ast.Lambda) else set()
    values = {*own, *spec.inputs, *spec.params, *spec.compute, *spec.types, *spec.derived_types}
    for node in ast.walk(line.tree):
        match node:
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Name(id=axis)) if axis not in values:
                items = spec.params[name].default if name in spec.params and name not in own else None
                if isinstance(items, tuple):
                    yield axis, replace(parse_expression(str(len(items)), line.site), text=f"len({name})")
            case ast.Call(func=ast.Name(id="stack" | "concatenate" as name), args=parts):
                keywords = {keyword.arg: keyword.value for keyword in node.keywords}
                is_builtin = name not in spec.functions and name not in spec.reducers
                if (
                    is_builtin
                    and isinstance(into := keywords.get("into"), ast.Name)
                    and into.id not in values
                ):
                    length = _total(keywords.get("over"), len(parts)) if name == "concatenate" else len(parts)
                    yield into.id, parse_expression(str(length), line.site)


def _total(over: ast.expr | None, parts: int) -> str:
    trees = over.elts if isinstance(over, ast.Tuple) else [over] * parts
    counts = Counter(tree.id for tree in trees if isinstance(tree, ast.Name))
    return " + ".join(f"{count} * " * (count > 1) + f"size({axis})" for axis, count in counts.items()) or "0"
