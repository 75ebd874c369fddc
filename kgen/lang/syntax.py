"""Pieces of a spec's text, each able to raise an error that points at itself."""

import ast
import re
import warnings
from dataclasses import dataclass, field

from kgen.errors import SpecError

MAX_NESTING = 100


@dataclass(frozen=True)
class Site:
    """A key of the spec, such as ("compute", "y")."""

    file: str
    text: str = field(default="", repr=False)
    path: tuple[str, ...] = ()

    def __truediv__(self, key: str) -> "Site":
        return Site(self.file, self.text, (*self.path, key))

    def error(self, message: str, excerpt: str = "") -> SpecError:
        line = self._line()
        place = f"{self.file}:{line}" if line else self.file
        key = f" in `{'.'.join(self.path)}`:" if self.path else ""
        return SpecError(f"{place}:{key} {message}{excerpt}")

    def _line(self) -> int | None:
        """tomllib keeps no positions, so this finds the line that spells most of the path."""
        table: tuple[str, ...] = ()
        best, longest = None, 0
        for number, line in enumerate(self.text.split("\n"), start=1):
            if header := re.match(r"\s*\[+([\w. ]+)\]+\s*(#|$)", line):
                path = table = tuple(part.strip() for part in header[1].split("."))
            elif key := re.match(r"""\s*["']?([\w.-]+)["']?\s*=""", line):
                path = (*table, *key[1].split("."))
            else:
                continue
            if len(path) > longest and self.path[: len(path)] == path:
                best, longest = number, len(path)
        return best


@dataclass(frozen=True)
class Expression:
    text: str
    site: Site = field(compare=False)
    tree: ast.expr = field(compare=False, repr=False)

    @property
    def names(self) -> set[str]:
        """The names that it reads as values."""
        nodes = list(ast.walk(self.tree))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        return {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}

    def error(self, node: ast.expr, message: str) -> SpecError:
        # Offsets count bytes, and the first line has the parenthesis that `parse_expression` adds.
        line = f"({self.text}".split("\n")[node.lineno - 1].encode()
        end = node.end_col_offset if node.end_lineno == node.lineno else len(line)
        start, stop = (len(line[:offset].decode()) for offset in (node.col_offset, end))
        return self.site.error(message, _excerpt(self.text, node.lineno, start, stop))


def parse_expression(text: str, site: Site) -> Expression:
    text = text.strip().replace("\r", " ")
    if not text:
        raise site.error("the expression is empty.")
    try:
        with warnings.catch_warnings(action="ignore"):
            # Parentheses let an expression run over several lines.
            tree = ast.parse(f"({text}\n)", mode="eval").body
    except SyntaxError as error:
        line, column = min(error.lineno or 1, text.count("\n") + 1), (error.offset or 1) - 1
        excerpt = _excerpt(text, line, column, column + 1)
        raise site.error(f"this is not an expression: {error.msg}.", excerpt) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise site.error(f"this is not an expression: {error}.") from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise site.error(f"an expression may nest {MAX_NESTING} deep. Split it into several lines.")
    return Expression(text, site, tree)


def _excerpt(text: str, line: int, start: int, stop: int) -> str:
    shift = line == 1
    start, stop = max(start - shift, 0), stop - shift
    shown = text.split("\n")[line - 1].replace("\t", " ")
    return f"\n    {shown}\n    {' ' * start}{'^' * max(stop - start, 1)}"
