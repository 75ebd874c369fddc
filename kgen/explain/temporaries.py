"""Why a value passes through memory, told from the nest that stores it and those that read it."""

from collections.abc import Iterable, Mapping

from kgen.explain.traffic import accesses_of
from kgen.ir.nodes import Node, walk
from kgen.ir.stencils import stages_of
from kgen.lower.loops import axes_of, label_of
from kgen.lower.nest import Fold, Nest, Read, Sorted, Store
from kgen.lower.splits import PART
from kgen.passes.updates import FOR_PUT, OLD
from kgen.schedule.puts import CLAIMS


def why_stored(nest: Nest, store: Store, readers: Mapping[str, Nest]) -> str:
    """`readers` has the nest of each kernel that reads it, by the kernel's name."""
    rows = _outermost_rows([store.value])
    what = _described(rows[-1]) if rows else "it"
    *others, last = readers
    names = f"{', '.join(others)} and {last}" if others else last
    if reason := _for_an_update(store, names, readers.values()):
        return reason
    if nest.slab and any(nest.slab.axis in axes_of(loop) for row in rows for loop in _loops(row)):
        return f"{what} is carried on to the next slab."
    if nest.cells:
        return f"a scatter's totals are known only after its last entry, and {names} takes them another way."
    # A loop that numbers the parts of a fold is in the position, and unknown to the value.
    if parts := store.at.axes - store.value.axes:
        return f"{what} is worked out in {nest.points(parts):,} parts, which {names} combines."
    if others:
        return f"{names} each use {what}, and it is worked out once for all of them."
    reader = readers[last]
    reads = [read for read in accesses_of(reader.stores) if read.buffer.name == store.buffer.name]
    if stages_of(nest.stores) and any(stage.value in reads for stage in stages_of(reader.stores)):
        return f"in {names} it would take too many stages, too wide a halo, or padding from outside the tile."
    if not rows:
        return f"{names} uses each element several times, and working it out each time would cost more."
    if len(reads) > 1 or any(isinstance(read, Read) and (read.gather or read.guard) for read in reads):
        return f"{names} reads {what} at other indices, so all of it must be finished first."
    users = [row for row in reader.nodes if isinstance(row, Fold | Sorted) and reads[0] in walk([row])]
    walked = {axis for loop in reader.extents for axis in axes_of(loop)}
    if not walked.isdisjoint(axis for loop in _loops(rows[-1]) for axis in axes_of(loop)):
        return f"{names} needs {what} finished before it makes a second pass along that axis."
    if users:
        return (
            f"{_described(users[0])} in {names} needs {what}, and the two share out their work differently."
        )
    return f"{names} uses {what} in loops of another shape, where it would be slower or be repeated."


def _for_an_update(store: Store, names: str, readers: Iterable[Nest]) -> str | None:
    label, _, tag = store.buffer.name.partition(" ")
    if store.buffer.name.endswith(OLD):
        return f"`{label}` is overwritten, and {names} reads it for other results than each element's own."
    if label == CLAIMS and store.value.uniform:
        return f"{names} must know which of several writes to one place is the last."
    if not tag.startswith(FOR_PUT):
        return None
    if any(isinstance(own, Store) and own.is_scattered for reader in readers for own in reader.stores):
        return f"{names} makes a put, whose operands may hold no reduction and read nothing that it changes."
    return f"a put comes between this and {names}."


def _outermost_rows(roots: Iterable[Node]) -> list[Fold | Sorted]:
    nodes = walk(roots, lambda node: isinstance(node, Fold | Sorted))
    return [node for node in nodes if isinstance(node, Fold | Sorted)]


def _loops(row: Fold | Sorted) -> Iterable[str]:
    return row.loops if isinstance(row, Fold) else sorted(row.position.axes)


def _described(row: Fold | Sorted) -> str:
    loops = ", ".join(label_of(loop) for loop in _loops(row) if loop != PART)
    if isinstance(row, Sorted):
        return f"the order along `{loops}`"
    return f"the {'running ' * bool(row.running)}`{row.reducer.name}`" + f" over `{loops}`" * bool(loops)
