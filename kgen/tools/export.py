"""A call as a `.cu` file and a C header, which need nothing but nvcc."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kgen.call import Call
from kgen.dtypes import DType
from kgen.emit.library import identifiers
from kgen.emit.names import Names, identifier, is_keyword
from kgen.emit.render import environment, render
from kgen.emit.spelling import c_type, spell_constant
from kgen.errors import Error
from kgen.formulas.numbers import Formula, plain
from kgen.formulas.traces import Trace
from kgen.ir.nodes import constant
from kgen.planning import plan_call
from kgen.runtime.executable import Step
from kgen.runtime.nvrtc import arch_name
from kgen.target import Target
from kgen.tile.kernel import Kernel
from kgen.tools.covering import Covering, cover
from kgen.tools.effort import Rates
from kgen.tools.host_code import HostCode
from kgen.tools.signatures import Signature

_LOCALS = """
    scratch stream status config early map encode address bytes uintptr_t lengths strides steps box lower
    upper int8_t int16_t int32_t int64_t uint8_t uint16_t uint32_t uint64_t size_t call misfit needed
    start least greatest gcd isqrt divisor narrowed saturated distance effort launch scratch_bytes
    clear clear_scratch efforts enough excess
"""
_PLAN_MEMBERS = ("takes", "serves", "effort", "launch")
# A plan counts as tuned for lengths so many doublings further off if it asks for one bit less of alignment,
# and for each doubling of its effort. Efforts are only right to a factor of two, so the first is free.
_GENERALITY, _EFFORT = 1, 8


@dataclass(frozen=True)
class _Array:
    name: str
    type: str
    description: str
    is_empty: bool
    size: int
    # If its rows may be apart: the argument that says how far, and what a row is.
    pitch: str = ""
    row: str = ""


@dataclass(frozen=True)
class _Number:
    name: str
    type: str
    # Of a scalar: the value that the export is tuned for.
    value: Any = None


def export(call: Call, target: Target, name: str | None = None) -> dict[str, str]:
    """Each file's name and text, for this call alone."""
    _check_name(name)
    return written(None, [Covering.of(call, plan_call(call, target), target, Trace())], target, name)


def export_sized(
    signature: Signature, target: Target, name: str | None = None
) -> tuple[dict[str, str], float]:
    """The same for any values of the signature's names, with the share of drawn calls that it serves."""
    _check_name(name)
    _ = signature.typical  # This raises what is wrong with the call at any lengths.
    coverings, served = cover(signature, target)
    if not coverings:
        raise Error(f"{signature.spec.name}: no plan of this call can take its lengths as arguments.")
    return written(signature, coverings, target, name), served


def _check_name(name: str | None) -> None:
    if name is not None and (not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or is_keyword(name)):
        raise Error(f"C cannot have a function of its own called `{name}`. Give another name.")


def written(
    signature: Signature | None, coverings: Sequence[Covering], target: Target, name: str | None
) -> dict[str, str]:
    return _Writer(signature, coverings, target, name).files()


class _Writer:
    def __init__(
        self, signature: Signature | None, coverings: Sequence[Covering], target: Target, name: str | None
    ) -> None:
        self.signature, self.coverings, self.target, self.name = signature, coverings, target, name
        self.call, self.spec = coverings[0].call, coverings[0].call.program.spec
        self.symbol = name or identifier(self.spec.name)
        members = (f"{word}_{n}" for word in _PLAN_MEMBERS for n in range(1, len(coverings) + 1))
        self.names = Names(" ".join([_LOCALS, *members, f"{self.symbol}_kernels"]))
        self.kernels = tuple(dict.fromkeys(kernel for own in coverings for kernel in own.plan.kernels))
        self.source = render(self.call.program, self.kernels, portable=True)
        self.entries = dict(zip(self.kernels, self.source.entries, strict=True))
        for buffer in self.call.program.dtypes:
            self.pointer(buffer)
        self.named = (
            [_Number(self.names.of(("named", n), n), "int64_t") for n in signature.names] if signature else []
        )
        self.pitches = (
            {n: self.names.of(("pitch", n), f"{n}_pitch") for n in signature.pitched} if signature else {}
        )
        self.scalars = [
            _Number(
                self.names.of(key, "_".join(str(x) for x in key if x is not None)), _type_of(value), value
            )
            for key, value in (signature.scalars.items() if signature else ())
        ]
        inputs = [*(x.name for x in self.named), *self.pitches.values(), *(x.name for x in self.scalars)]
        self.codes = [HostCode(covering.trace, inputs) for covering in coverings]

    def pointer(self, buffer: str) -> str:
        return self.names.of(owner := self.spec.updates.get(buffer, buffer), owner)

    def files(self) -> dict[str, str]:
        stem = self.name or re.sub(r"[^\w.-]", "_", self.spec.name, flags=re.ASCII)
        demands = [code.demands for code in self.codes]
        plans = [
            self._plan(covering, code, _GENERALITY * (max(demands) - own))
            for covering, code, own in zip(self.coverings, self.codes, demands, strict=True)
        ]
        lengths = [
            number.name for number in self.named[: len(self.signature.lengths) if self.signature else 0]
        ]
        arrays = [
            self._array(n, dtype)
            for n, dtype in self.call.program.dtypes.items()
            if n not in self.spec.updates
        ]
        scalars = {name for name, _ in self.signature.scalars} if self.signature else set()
        params: Mapping[str, Any] = self.call.scalars.params
        context = {
            "spec": self.spec,
            "params": {n: x for n, x in params.items() if n not in scalars and type(x) is not Formula},
            "stem": stem,
            "symbol": self.symbol,
            "function": self.name or f"{self.symbol}_launch",
            "arch": arch_name(self.target.arch).removeprefix("sm_"),
            "starts_early": self.target.starts_early,
            "arrays": arrays,
            "named": self.named,
            "lengths": lengths,
            "measures": [*lengths, *[" * ".join(f"double({n})" for n in lengths)] * (len(lengths) > 1)],
            "scalars": self.scalars,
            "source": self.source,
            "name": self.pointer,
            "plans": plans,
            "rates": Rates(self.target.multiprocessors),
            "effort_weight": _EFFORT,
            "is_wide": any(code.is_wide for code in self.codes),
            "uses": identifiers(re.sub(r"\W+", " ", repr(plans))),
        }
        template = environment().get_template
        return {
            stem + suffix: template(f"export/launcher{suffix}.j2").render(context) for suffix in (".cu", ".h")
        }

    def _array(self, name: str, dtype: DType) -> _Array:
        is_updated, shape = name in self.spec.updates.values(), self.call.shapes.of(name)
        lengths = [*map(self._spelt, self.signature.open_call.shapes.of(name) if self.signature else shape)]
        place = self.signature.pitched.get(name) if self.signature else None
        return _Array(
            self.pointer(name),
            "const " * (name in self.call.program.inputs and not is_updated) + _header_type(dtype),
            f"{dtype}[{', '.join(lengths)}]" + ", updated in place" * is_updated,
            0 in map(plain, shape),
            dtype.size,
            self.pitches.get(name, ""),
            "" if place is None else f"[{', '.join(lengths[place + 1 :])}]",
        )

    def _spelt(self, length: Any) -> str:
        """In terms of the names, whatever their values."""
        if type(length) is not Formula:
            return str(length)
        return HostCode(length.trace, [x.name for x in self.named]).number(length).text

    def _plan(self, covering: Covering, code: HostCode, handicap: int) -> dict[str, Any]:
        def spelt(number: Any) -> str:
            return code.number(number).text

        def described(own: Any) -> dict[str, Any]:
            lists = {"lengths": own.lengths, "strides": own.strides[1:], "offset": [own.offset]}
            found = {key: [*map(spelt, numbers)] for key, numbers in lists.items()}
            ends = {"lower": own.corners.lower, "upper": own.corners.upper} if own.corners else {}
            return {
                "map": own,
                **found,
                **{key: [f"int({spelt(n)})" for n in ns] for key, ns in ends.items()},
            }

        steps = [
            {
                "step": step,
                "entry": self.entries[launch.kernel],
                "blocks": spelt(step.blocks),
                "threads": spelt(step.threads),
                "maps": [*map(described, step.maps)],
                "values": self._values(step, launch.kernel, spelt),
            }
            for step, launch in zip(covering.executable.steps, covering.plan.launches, strict=True)
        ]
        of_names = [guard for guard in code.guards if code.reads(guard) < len(self.named)]
        return {
            "steps": steps,
            "takes": code.conditions(of_names),
            "serves": code.conditions(guard for guard in code.guards if guard not in of_names),
            "offsets": {self.pointer(buffer): spelt(offset) for buffer, offset in covering.offsets.items()},
            "zeroed_bytes": spelt(covering.zeroed_bytes),
            "scratch_bytes": spelt(covering.scratch_bytes),
            "tuned": covering.tuned,
            "loads": [[*map(spelt, load)] for load in covering.loads],
            "handicap": handicap,
        }

    def _values(self, step: Step, kernel: Kernel, spelt: Callable[[Any], str]) -> list[str]:
        """A kernel's arguments, as C++."""
        values = [
            f"({'const ' * (b in kernel.reads)}{c_type(b.dtype)}*){self.pointer(b.name)}"
            for b in (*kernel.reads, *kernel.writes)
        ]
        values += [f"map[{i}]" for i in range(len(step.maps))]
        dtypes = [*[kernel.index] * len(kernel.integers), *(scalar.dtype for scalar in kernel.scalars)]
        for arg, dtype, number in zip((*kernel.integers, *kernel.scalars), dtypes, step.numbers, strict=True):
            is_open = type(number) is Formula  # type: ignore[comparison-overlap]
            if arg in kernel.divisors:
                values.append(spelt(number) if is_open else f"divisor({number % 2**32})")
            else:
                values.append(
                    f"{c_type(dtype)}({spelt(number)})"
                    if is_open
                    else spell_constant(constant(number, dtype)).text
                )
        return values


def _type_of(scalar: Any) -> str:
    return "double" if isinstance(scalar, float) else "int64_t"


def _header_type(dtype: DType) -> str:
    return "void" if dtype.is_narrow_float else f"{dtype.name}_t" if dtype.is_int else c_type(dtype)
