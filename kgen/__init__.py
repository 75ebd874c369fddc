"""kgen: a short declarative spec becomes readable CUDA that is checked against NumPy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kgen import ops
from kgen.api.op import Op, define, load, loads
from kgen.errors import CallError, Error, KernelFault, Mismatch, SpecError

if TYPE_CHECKING:
    from kgen import strategies
    from kgen.verify.check import check

__all__ = [
    "CallError", "Error", "KernelFault", "Mismatch", "Op", "SpecError",
    "check", "define", "load", "loads", "ops", "strategies",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    # These bring in Hypothesis, which a program that only runs ops should not wait for.
    if name == "check":
        return import_module("kgen.verify.check").check
    if name == "strategies":
        return import_module("kgen.strategies")
    raise AttributeError(f"module 'kgen' has no attribute {name!r}")
