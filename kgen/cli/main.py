"""The commands. SPEC is a path or a stock op's name, and ARGS are NAME=VALUE words."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table

from kgen import ops
from kgen.cli.arguments import find_op, parse_arguments, typical_arguments
from kgen.cli.files import check_destination, write_arrays, write_file
from kgen.errors import Error

app = typer.Typer(
    help="A short spec becomes readable CUDA that is checked against NumPy.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

SpecName = Annotated[str, typer.Argument(metavar="SPEC", help="A spec file, or the name of a stock op.")]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ARGS", help="x=photo.png, x=data.npy, x=uint8[512,512,3] or eps=1e-6.", show_default=False
    ),
]
DeviceName = Annotated[
    str | None, typer.Option("--device", help="gpu or emulator. By default, the GPU if there is one.")
]


def _console(stderr: bool = False) -> Console:
    # Specs and file names are text, never markup.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


@app.command("list")
def list_ops() -> None:
    """List the stock ops."""
    table = Table("op", "arguments", "computes", box=None, pad_edge=False)
    for name in dir(ops):
        op = getattr(ops, name)
        table.add_row(name, str(op.__signature__)[1:].removesuffix(", *, out=None)"), op.__doc__)
    _console().print(table, soft_wrap=False)


@app.command()
def gen(
    spec: SpecName,
    args: Words = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Write to this file.")] = None,
) -> None:
    """Print the CUDA source of a call. Without ARGS, of a typical one."""
    op = find_op(spec)
    source = op.source(**typical_arguments(op, parse_arguments(op, args or [], described=True)))
    if output:
        write_file(output, source.encode())
    elif sys.stdout.isatty():
        _console().print(Syntax(source, "cuda", theme="ansi_dark"))
    else:
        sys.stdout.buffer.write(source.encode())


@app.command()
def check(
    specs: Annotated[list[str], typer.Argument(metavar="SPEC...", help="Spec files, or names of stock ops.")],
    device: DeviceName = None,
    examples: Annotated[int | None, typer.Option(min=1, help="The calls to try, for each spec.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Another seed draws other calls.")] = 0,
) -> None:
    """Fuzz ops against NumPy. Exits with 1 if one is wrong."""
    from kgen.cli.checking import check_all
    from kgen.verify.check import EXAMPLES
    from kgen.verify.devices import find_device

    for spec in specs:
        find_op(spec)
    raise typer.Exit(
        check_all(
            list(dict.fromkeys(specs)), find_device(device).name, examples or EXAMPLES, seed, _console()
        )
    )


@app.command()
def run(
    spec: SpecName,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="A .npy file, or a .npz file for several outputs.")
    ],
    args: Words = None,
    device: DeviceName = None,
) -> None:
    """Run an op on files."""
    from kgen.verify.devices import find_device

    op = find_op(spec)
    check_destination(output, len(op.spec.outputs))
    chosen = find_device(device)
    results = dict(
        zip(op.spec.outputs, chosen.call(op, parse_arguments(op, args or [], described=False)), strict=True)
    )
    write_arrays(output, results)
    shapes = ", ".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in results.items())
    _console().print(
        f"Wrote {output} ({shapes}), computed {'on the GPU' if chosen.name == 'gpu' else 'in the emulator'}."
    )


def main() -> None:
    try:
        app()
    except (Error, MemoryError) as error:
        _console(stderr=True).print(f"error: {error}", style="red")
        sys.exit(2)
