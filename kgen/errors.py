"""The exceptions that kgen raises."""

from collections.abc import Iterable
from difflib import get_close_matches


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
    close = get_close_matches(word, sorted(known), n=1)
    return f" Did you mean `{close[0]}`?" if close else ""
