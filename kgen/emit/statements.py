"""A kernel's statements as values.

Templates name every index in reach, and only some are used. They write `let int i = item / n;` for a value
that has no other effect. That becomes a `const`, or nothing if no later statement reads it. Other lines stay.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kgen.emit.library import identifiers

_DEFINITION = re.compile(r"(let|constexpr) (\w+ (\w+) = [^;]*;)")


@dataclass(frozen=True)
class Statement:
    text: str
    # The value that it names, if that is all that it does.
    defines: str | None = None
    # If it opens a brace, what is inside. The statement after it closes the brace.
    body: tuple["Statement", ...] = ()


def statements_of(rendered: str) -> tuple[Statement, ...]:
    blocks: list[list[Statement]] = [[]]
    for line in filter(None, map(str.strip, rendered.split("\n"))):
        if line.startswith("}"):
            body = tuple(blocks.pop())
            blocks[-1][-1] = replace(blocks[-1][-1], body=body)
        if found := _DEFINITION.fullmatch(line):
            keyword = "const" if found[1] == "let" else found[1]
            blocks[-1].append(Statement(f"{keyword} {found[2]}", found[3]))
        else:
            blocks[-1].append(Statement(line))
        if line.endswith("{") and not line.startswith("//"):
            blocks.append([])
    (outermost,) = blocks
    return tuple(outermost)


def without_unused(block: tuple[Statement, ...]) -> tuple[Statement, ...]:
    return _needed(block)[0]


def _needed(block: tuple[Statement, ...]) -> tuple[tuple[Statement, ...], set[str]]:
    """The statements that matter, and the names that they read from outside."""
    kept, read = [], set[str]()
    for statement in reversed(block):
        if statement.defines and statement.defines not in read:
            continue
        body, inside = _needed(statement.body)
        read |= inside | identifiers(statement.text)
        read.discard(statement.defines or "")
        kept.append(replace(statement, body=body) if statement.body else statement)
    return tuple(reversed(kept)), read


def with_depths(block: tuple[Statement, ...], depth: int = 0) -> Iterator[tuple[int, str]]:
    for statement in block:
        yield depth, statement.text
        yield from with_depths(statement.body, depth + 1)
