"""Pieces of a spec's text, each able to raise an error that points at itself."""

import ast
import re
import warnings
from dataclasses import dataclass, field

from kgen.errors import SpecError

MAX_NESTING = 100
# Of a long line, this much is shown on either side of the mistake.
_SHOWN = 60


@dataclass(frozen=True)
class Mark:
    """Some characters of one line."""

    line: str
    start: int
    stop: int

    def drawn(self, number: int | None) -> str:
        first, stop = max(self.start - _SHOWN, 0), min(self.stop, self.start + _SHOWN)
        shown = "".join(c if c.isprintable() else " " for c in self.line[first : stop + _SHOWN]).rstrip()
        label = str(number or "")
        carets = " " * (self.start - first) + "^" * max(stop - self.start, 1)
        return f"\n  {label} | {shown}\n  {' ' * len(label)} | {carets}"


@dataclass(frozen=True)
class Site:
    """A key of the spec, such as ("compute", "y")."""

    file: str
    text: str = field(default="", repr=False)
    path: tuple[str, ...] = ()

    def __truediv__(self, key: str) -> "Site":
        return Site(self.file, self.text, (*self.path, key))

    def error(self, message: str, mark: Mark | None = None, number: int | None = None) -> SpecError:
        """`mark` is in a line of this key's value. Without one, the message's quoted word is marked."""
        lines, number = self.text.split("\n"), number or self._line()
        if number and mark:
            # Escapes can make the file's text differ from the value's, and then the value's is shown.
            for found, line in enumerate(lines[number - 1 :], start=number):
                if (
                    shift := line.find(mark.line, line.find("=") + 1 if found == number else 0)
                ) >= 0 or line == mark.line:
                    number, mark = found, Mark(line, mark.start + max(shift, 0), mark.stop + max(shift, 0))
                    break
        elif number:
            line = lines[number - 1]
            words = (
                re.search(rf"(?<!\w){re.escape(word)}(?!\w)", line)
                for word in re.findall("`(.+?)`", message)[:1]
            )
            start, stop = next(
                (word.span() for word in words if word), (len(line) - len(line.lstrip()), len(line.rstrip()))
            )
            mark = Mark(line, start, stop)
        place = f"{self.file}:{number}" if number else self.file
        key = f" in `{'.'.join(self.path)}`:" if self.path else ""
        return SpecError(f"{place}:{key} {message}{mark.drawn(number) if mark else ''}")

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
        return self.site.error(message, _mark(self.text, node.lineno, start, stop))


def parse_expression(text: str, site: Site) -> Expression:
    text = text.strip().replace("\r", " ")
    if not text:
        raise site.error("the expression is empty.")
    try:
        with warnings.catch_warnings(action="ignore"):
            # Parentheses let an expression run over several lines.
            tree = ast.parse(f"({text}\n)", mode="eval").body
    except SyntaxError as error:
        past_end = (error.lineno or 1) > text.count("\n") + 1
        line = text.count("\n") + 1 if past_end else error.lineno or 1
        column = len(f"({text}".split("\n")[-1]) if past_end else (error.offset or 1) - 1
        hint = next((f" {hint}" for habit, hint in _HABITS.items() if re.search(habit, text)), "")
        problem = (
            "a bracket has no partner"
            if "never closed" in error.msg or "unmatched" in error.msg
            else error.msg
        )
        raise site.error(
            f"this is not an expression: {problem.rstrip('.')}.{hint}", _mark(text, line, column, column + 1)
        ) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise site.error(f"this is not an expression: {error}.") from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise site.error(f"an expression may nest {MAX_NESTING} deep. Split it into several lines.")
    return Expression(text, site, tree)


# What people bring from C.
_HABITS = {
    r"\?": "For `c ? a : b`, write `where(c, a, b)`.",
    r"&&|\|\||!(?!=)": "Logic is spelled `and`, `or` and `not`.",
    r"\d\.?f\b": "A number takes no suffix.",
}


def _mark(text: str, line: int, start: int, stop: int) -> Mark:
    shift = line == 1
    return Mark(text.split("\n")[line - 1], max(start - shift, 0), stop - shift)
