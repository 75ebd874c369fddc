"""The commands that time a call: `bench` and `tune`."""

import dataclasses
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress
from rich.table import Table

from kgen.api.op import loads, read_spec
from kgen.cli.terminal import Backward, SpecName, Words, Wrt, console, described_call, print_code
from kgen.cli.writing import check_replaceable, starting_with, write_file
from kgen.errors import CallError, Error
from kgen.runtime.gpu import has_gpu

_is_figures = starting_with(rb'(?s)\[\s*\{\s*"op": .*"limit_microseconds": ')
# A PNG or a PDF by Matplotlib with the size of `_figure`, or an SVG with its legend.
_is_plot = starting_with(
    rb"(?s)\x89PNG.{8}IHDR\0\0\x02\xbc\0\0\x01\x90.{17}Software\0Matplotlib"
    rb"|%PDF.*?/MediaBox \[ 0 0 504 288 \].*Matplotlib|<\?xml.*Matplotlib.*its kernels"
)


def bench(
    spec: SpecName,
    args: Words = None,
    sweep: Annotated[
        str | None, typer.Option(help="n=256,512,1024 gives each value to the `n` in x=float32[n,64].")
    ] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write the figures to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the sweep in this .png, .svg or .pdf file.")] = None,
    device: Annotated[
        str | None, typer.Option(help="gpu or cpu. By default, the GPU if there is one.")
    ] = None,
    backward: Backward = 0,
    wrt: Wrt = None,
) -> None:
    """Time a call beside the hardware's limit. Without ARGS, a typical one."""
    from kgen.tools.bench import Bench

    if device not in (None, "gpu", "cpu"):
        raise Error(f"the device is gpu or cpu, not {device!r}.")
    figure = _figure(plot, sweep) if plot else None
    for path, is_kgens in ((json_path, _is_figures), (plot, _is_plot)):
        if path:
            check_replaceable(path, is_kgens)
    name, calls = _swept(sweep, args or [])
    rows = []
    for value, (op, arguments) in [
        (value, described_call(spec, words, backward, wrt)) for value, words in calls
    ]:
        found = Bench(op, arguments, on_gpu=device == "gpu" or (device is None and has_gpu())).measure()
        rates = {"bytes_per_second": found.bytes, "flops_per_second": found.flops}
        row = dataclasses.asdict(found) | {
            key: amount / found.microseconds * 1e6 for key, amount in rates.items()
        }
        rows.append(
            {"op": op.name, **({"swept": name, "value": value} if sweep else {}), **row, "share": found.share}
        )
    console().print(f"{rows[0]['op']} on {rows[0]['device']}")
    console().print(_table(name, rows), soft_wrap=False)
    if json_path:
        write_file(json_path, (json.dumps(rows, indent=1) + "\n").encode(), _is_figures)
    if plot:
        write_file(plot, _plotted(figure, name, rows, plot), _is_plot)


def _swept(sweep: str | None, words: list[str]) -> tuple[str, list[tuple[int, list[str]]]]:
    """The name that is swept, and each of its values with the words that it gives."""
    if sweep is None:
        return "", [(0, words)]
    if not (found := re.fullmatch(r"([^\W\d]\w*)=(\d+(?:,\d+)*)", sweep.replace(" ", ""))):
        raise CallError(f"`--sweep` takes a name and its values, such as n=256,512,1024, but got {sweep!r}.")
    uses = re.compile(rf"(?<=[\[,=])\s*{found[1]}\s*(?=[\],]|$)")
    if not any(map(uses.search, words)):
        raise CallError(
            f"no argument uses `{found[1]}`. Write it as a length, as in x=float32[{found[1]},64]."
        )
    return found[1], [
        (int(value), [uses.sub(value, word) for word in words]) for value in found[2].split(",")
    ]


def _table(name: str, rows: Sequence[dict[str, Any]]) -> Table:
    columns = {
        name: lambda row: f"{row['value']:,}",
        "µs a call": lambda row: f"{row['call_microseconds']:,.1f}",
        "µs in kernels": lambda row: f"{row['microseconds']:,.1f}",
        "GB/s": lambda row: f"{row['bytes_per_second'] / 1e9:,.1f}",
        "TFLOP/s" * any(row["flops"] for row in rows): lambda row: f"{row['flops_per_second'] / 1e12:,.3g}",
        "of the limit": lambda row: f"{row['share']:.0%} ({row['limited_by']})",
    }
    columns.pop("", None)
    table = Table(box=None, pad_edge=False)
    for title in columns:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*(cell(row) for cell in columns.values()))  # type: ignore[no-untyped-call]
    return table


def _figure(path: Path, sweep: str | None) -> Any:
    if not sweep or path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise Error("`--plot` draws a `--sweep`, in a .png, .svg or .pdf file.")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Error("`--plot` needs matplotlib. Install kgen-cuda with the extra `plot`.") from None
    return Figure(figsize=(7, 4), layout="constrained")


def _plotted(figure: Any, name: str, rows: Sequence[dict[str, Any]], path: Path) -> bytes:
    axes, image = figure.subplots(), io.BytesIO()
    for key, label in (
        ("call_microseconds", "a call"),
        ("microseconds", "its kernels"),
        ("limit_microseconds", "the limit"),
    ):
        axes.loglog([row["value"] for row in rows], [row[key] for row in rows], marker="o", label=label)
    axes.set(xlabel=name, ylabel="microseconds")
    axes.set_title(f"{rows[0]['op']} on {rows[0]['device']}", parse_math=False)
    axes.legend()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=100, bbox_inches=figure.bbox_inches)
    return image.getvalue()


def tune(
    spec: SpecName,
    args: Words = None,
    seconds: Annotated[float, typer.Option(min=1, help="How long to search.")] = 30,
    write: Annotated[bool, typer.Option("--write", help="Add the winner to the spec file.")] = False,
    backward: Backward = 0,
    wrt: Wrt = None,
) -> None:
    """Search for the fastest schedule of a call, on the GPU."""
    from kgen.tools import tune as tuning
    from kgen.tools.bench import Bench

    op, arguments = described_call(spec, args, backward, wrt)
    if write and not Path(spec).is_file():
        raise Error(
            f"`--write` changes a spec file, and `{spec}` is a stock op. "
            f"Copy it with `kgen new NAME --like {spec}`."
        )
    measured, messages = Bench(op, arguments, on_gpu=True), console(stderr=True)
    with Progress(console=messages, transient=True, disable=not messages.is_terminal) as bar:
        task = bar.add_task("Tuning", total=1)
        found = tuning.tune(measured, seconds, lambda done: bar.update(task, completed=done))
    check = f"kgen check {spec}" + " --backward" * len(op.spec.derivations)
    for keys in found.rejected:
        messages.print(f"Rejected {keys}, whose results differ. Run `{check}`.", style="yellow")
    tried = f"Tried {found.tried} other plans" + f", and had no time for {found.untried}" * bool(
        found.untried
    )
    if found.keys is None:
        messages.print(f"{tried}. None beats the spec's own, which takes {found.before:,.1f} µs.")
        return
    keys = tuning.with_condition(found.keys, measured.call)
    messages.print(f"{tried}. This takes {found.microseconds:,.1f} µs, in place of {found.before:,.1f}:")
    print_code(tuning.as_toml(keys), "toml")
    if write:
        write_schedule(Path(spec), keys)
        messages.print(f"Added it to {spec}.")


def write_schedule(path: Path, keys: dict[str, Any]) -> None:
    """To the file as it is now, which may have been edited during the search."""
    from kgen.tools.tune import add_schedule

    old, raw = read_spec(path), path.read_bytes()
    before = loads(old, str(path)).spec.keys
    new = add_schedule(old, keys)
    after = loads(new, str(path)).spec.keys
    if {**before, "schedule": None} != {**after, "schedule": None}:
        raise Error(f"{path} is laid out in a way that kgen cannot add to, so add the schedule yourself.")
    text = new.replace("\n", "\r\n") if b"\r\n" in raw else new
    content = text.encode("utf-8-sig" if raw.startswith(b"\xef\xbb\xbf") else "utf-8")
    write_file(path, content, lambda _: True)  # It was asked for, and keeps all that the file had.
