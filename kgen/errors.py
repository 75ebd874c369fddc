"""The exceptions that kgen raises, and what they suggest."""

from collections.abc import Iterable
from difflib import get_close_matches

# What other libraries and languages call the dtypes and functions.
_OTHER_NAMES = {
    "float": "float32", "single": "float32", "double": "float64", "half": "float16", "int": "int32",
    "long": "int64", "short": "int16", "byte": "uint8", "uchar": "uint8", "boolean": "bool",
    "bf16": "bfloat16",
    **{f"{short}{bits}": f"{kind}{bits}" for bits in (8, 16, 32, 64)
       for short, kind in (("f", "float"), ("fp", "float"), ("i", "int"), ("s", "int"), ("u", "uint"))},
    "ln": "log", "fabs": "abs", "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2",
    "clamp": "clip", "rint": "round", "swish": "silu", "expit": "sigmoid", "amax": "max", "amin": "min",
    "fmax": "maximum", "fmin": "minimum", "avg": "mean", "average": "mean", "len": "size", "topk": "top",
    "select": "where", "true": "True", "false": "False", "parameters": "params",
}  # fmt: skip


class Error(Exception):
    """The base of every kgen error. Raised itself when the machine lacks a tool or a device."""


class SpecError(Error):
    """The spec is wrong."""


class CallError(Error, ValueError):
    """The arguments of a call are wrong."""


class KernelFault(Error):
    """The emulator caught a kernel doing something that is undefined on a GPU."""


class Mismatch(Error, AssertionError):
    """`check` found a call on which an op is wrong."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown word, or nothing."""
    known, plain = sorted(known), word.rpartition(".")[2].lower()
    close = [name for name in (plain, _OTHER_NAMES.get(plain)) if name in known] or get_close_matches(
        word, known, n=1
    )
    return f" Did you mean `{close[0]}`?" if close else ""
