"""What the commands share: their common arguments, and how they print."""

import re
import sys
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.syntax import Syntax

from kgen.api.op import Op
from kgen.cli.arguments import check_not_idle, find_op, parse_arguments, typical_arguments
from kgen.errors import Error
from kgen.target import GPUS, Target, target_for

SpecName = Annotated[str, typer.Argument(metavar="SPEC", help="A spec file, or the name of a stock op.")]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ARGS", help="x=photo.png, x=data.npy, x=uint8[512,512,3] or eps=1e-6.", show_default=False
    ),
]
Arch = Annotated[
    str | None,
    typer.Option(help="The GPU to plan for, such as sm_80. By default this machine's, or else sm_90."),
]
Backward = Annotated[
    int,
    typer.Option(
        "--backward",
        count=True,
        show_default=False,
        help="Take the op's gradient. Twice, the gradient of that.",
    ),
]
Wrt = Annotated[
    list[str] | None,
    typer.Option(metavar="INPUTS", help="Take the gradient with respect to these alone, such as x,weight."),
]


def console(stderr: bool = False) -> Console:
    # Specs and file names are text, never markup.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_code(code: str, language: str) -> None:
    if sys.stdout.isatty():
        console().print(Syntax(code, language, theme="ansi_dark"))
    else:
        sys.stdout.buffer.write(code.encode())


def described_call(
    spec: str, words: list[str] | None, backward: int, wrt: list[str] | None
) -> tuple[Op, dict[str, Any]]:
    """An op and its arguments, whose arrays need have no contents. Without any, those of a typical call."""
    op = find_op(spec, backward, wrt)
    arguments = typical_arguments(op, parse_arguments(op, words or [], described=True))
    if op.spec.origin:
        check_not_idle(op.resolve(**arguments))
    return op, arguments


def target_named(arch: str | None) -> Target:
    if arch is None:
        from kgen.runtime import gpu

        return target_for(*gpu.properties(0)) if gpu.has_gpu() else Target()
    number = int(found[1]) if (found := re.fullmatch(r"(?:sm_?)?(\d{2,3})[af]?", arch)) else 0
    if number not in GPUS:
        raise Error(f"`--arch` takes one of {', '.join(f'sm_{known}' for known in GPUS)}, but got {arch!r}.")
    return target_for(number, *GPUS[number])
