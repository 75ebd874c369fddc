"""Kernels to one CUDA source file."""

import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import jinja2

from kgen.dtypes import INT32, UINT32, UINT64
from kgen.emit.layout import laid_out
from kgen.emit.library import identifiers, primitives_for
from kgen.emit.names import identifier
from kgen.emit.printer import Scope
from kgen.emit.skeletons import skeleton_of
from kgen.emit.spelling import c_type
from kgen.emit.statements import statements_of, without_unused
from kgen.emit.symbols import Symbols
from kgen.lang.program import BoundSpec
from kgen.resources import TEMPLATES
from kgen.runtime import cache as disk
from kgen.target import PACK_BYTES
from kgen.tile.kernel import BINS, CELLS, COUNTERS, KEYS, PARTIALS, QUEUE, TALLIES, Kernel
from kgen.tile.walks import Patch, parts_of

# What stands in for each way of multiplying, where it is built without wgmma.
_WITHOUT_WGMMA = {
    "multiply_in_warpgroup": "multiply_without_wgmma",
    "multiply_words_in_warpgroup": "multiply_without_wgmma multiply_words_without_wgmma",
}


@dataclass(frozen=True)
class Source:
    text: str
    # The name of each kernel's function.
    entries: tuple[str, ...]

    @property
    def head(self) -> str:
        """The opening comment."""
        return self.text.partition("\n\n")[0]

    @property
    def body(self) -> str:
        return self.text.removeprefix(self.head)[1:]


class _CompiledTemplates(jinja2.BytecodeCache):
    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        bucket.bytecode_from_string(disk.read(self._name(bucket)) or b"")

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        disk.write(self._name(bucket), bucket.bytecode_to_string())

    def _name(self, bucket: jinja2.bccache.Bucket) -> str:
        return disk.entry_name((bucket.key, bucket.checksum, jinja2.__version__, sys.version), ".jinja")


@cache
def environment() -> jinja2.Environment:
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,
        # Compiling the templates would otherwise be a third of a first call.
        bytecode_cache=_CompiledTemplates(),
    )
    jinja.filters |= {"c_type": c_type, "comment": _comment}
    return jinja


@lru_cache(maxsize=1024)
def render(program: BoundSpec, kernels: tuple[Kernel, ...], portable: bool = False) -> Source:
    """`portable` source is for someone else's flags, which may fuse products or leave wgmma out."""
    stem = f"{identifier(program.spec.name)}_kernel"
    entries = tuple(stem + str(i + 1) * (len(kernels) > 1) for i in range(len(kernels)))
    rendered = [
        _render_kernel(kernel, entry, portable) for kernel, entry in zip(kernels, entries, strict=True)
    ]
    bodies = [body for body, _ in rendered]
    wgmma = (
        environment().get_template("wgmma.cu.j2").render(form) for _, forms in rendered for form in forms
    )
    instructions = [text.strip() for text in dict.fromkeys(wgmma)]
    multipliers = identifiers("\n".join(bodies)) if portable else set()
    fallback = [name for multiplier, name in _WITHOUT_WGMMA.items() if multiplier in multipliers]
    text = (
        environment()
        .get_template("file.cu.j2")
        .render(
            spec=program.spec,
            program=program,
            primitives=primitives_for("\n".join([*bodies, *fallback])) + instructions,
            kernels=bodies,
            shares_pointers=any(kernel.shared for kernel in kernels),
        )
    )
    return Source(text, entries)


def template_of(kernel: Kernel) -> str:
    return (
        "warpgroup_" * (getattr(kernel.tiling, "engine", None) == "warpgroups") + skeleton_of(kernel).template
    )


def _render_kernel(kernel: Kernel, entry: str, portable: bool) -> tuple[str, list[dict[str, Any]]]:
    """Its text, and the forms of wgmma that it needs."""
    symbols = Symbols(kernel, portable)
    template, describe = template_of(kernel), skeleton_of(kernel).describe
    written = {buffer.name: symbols.buffer(buffer) for buffer in kernel.writes}
    described = describe(Scope(symbols), kernel.tiling)
    rendered = (
        environment()
        .get_template(template)
        .render(
            template=template,
            entry=entry,
            # An export's kernels belong to its namespace.
            linkage="" if portable else 'extern "C" ',
            kernel=kernel,
            tiling=kernel.tiling,
            symbols=symbols,
            name=symbols.loop,
            number=symbols.number,
            index=c_type(kernel.index),
            count=c_type(UINT32 if kernel.index is INT32 else UINT64),
            partials=written.get(PARTIALS),
            counters=written.get(COUNTERS),
            cells=written.get(CELLS),
            sorted_keys=written.get(KEYS),
            tallies=written.get(TALLIES),
            queue=written.get(QUEUE),
            bins=written.get(BINS),
            alignments=dict(_alignments(kernel, symbols)),
            **described,
        )
    )
    return laid_out(without_unused(statements_of(rendered))), described.get("wgmma_forms", [])


def _alignments(kernel: Kernel, symbols: Symbols) -> Iterator[tuple[str, int]]:
    for patch in parts_of(kernel.tiling):
        if isinstance(patch, Patch) and patch.alignment > patch.access.buffer.dtype.size:
            yield symbols.buffer(patch.access.buffer), patch.alignment
    yield from ((symbols.buffer(o.copied.buffer), PACK_BYTES) for o in kernel.needs.mapped if o.copied)


def _comment(text: str, indent: int = 0) -> str:
    """Users' text as `//` lines that nothing in it can break out of."""
    lines: Sequence[str] = [
        line
        for paragraph in text.split("\n")
        for line in textwrap.wrap(
            "".join(c if c.isprintable() else " " for c in paragraph),
            96 - indent,
            subsequent_indent="    " * bool(indent),
        )
        or [""]
    ]
    # A backslash at the end of a line, or its trigraph, would swallow the next line.
    closed = (line + " ." * line.endswith(("\\", "??/")) for line in lines)
    return "\n".join(f"// {' ' * indent}{line}".rstrip() for line in closed)
