"""The names of a kernel's parameters and loops."""

from functools import cached_property

from kgen.emit.hints import wholes
from kgen.emit.names import TEAM_LOCALS, Names
from kgen.emit.skeletons import skeleton_of
from kgen.ir.nodes import Node
from kgen.lower.loops import label_of
from kgen.lower.nest import Buffer, Scalar
from kgen.tile.kernel import Kernel
from kgen.tile.operands import Copied
from kgen.tile.walks import Int


class Symbols:
    def __init__(self, kernel: Kernel, portable: bool) -> None:
        self.portable = portable
        skeleton = skeleton_of(kernel)
        self.kernel, self.names = kernel, Names(skeleton.locals, "" if skeleton.has_teams else TEAM_LOCALS)
        self.labels, self.hints = dict(kernel.labels), dict(kernel.hints)
        self.is_for_cpu = skeleton.is_for_cpu
        self.unroll = "#pragma GCC unroll 64" if skeleton.is_for_cpu else "#pragma unroll"
        self.serial, self.shared = dict(kernel.serial), dict(kernel.shared)
        # The spec's own names go first, so that made-up ones give way.
        for buffer in (*kernel.reads, *kernel.writes):
            self.buffer(buffer)
        for scalar in kernel.scalars:
            self.scalar(scalar)
        for loop in (*kernel.parallel, *kernel.row, *self.serial):
            self.loop(loop)
        for arg in kernel.integers:
            self.number(arg)

    def buffer(self, buffer: Buffer) -> str:
        buffer = self.shared.get(buffer, buffer)
        return self.names.of(buffer, buffer.name)

    def scalar(self, scalar: Scalar) -> str:
        return self.names.of(scalar, scalar.source.label)

    def tensor_map(self, operand: Copied) -> str:
        assert operand.copied
        return self.names.of(operand, f"{operand.copied.buffer.name}_map")

    def loop(self, loop: str) -> str:
        return self.names.of(loop, label_of(loop))

    def number(self, number: Int) -> int | str:
        return number if isinstance(number, int) else self.names.of(number, number.label)

    @cached_property
    def wholes(self) -> dict[Node, str]:
        return wholes(self.kernel.stores, self.labels)

    @cached_property
    def outputs(self) -> set[str]:
        return {buffer.name for buffer in self.kernel.writes}
