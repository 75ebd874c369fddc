"""Compiled code on disk, found by everything that went into it.

An entry is its content and then that content's digest, so a damaged one is never used. The cache only
saves time: if it cannot be read or written, things are built again.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from kgen.errors import Error

_DIGEST_BYTES = 32
_DEFAULT_MEGABYTES = 512
# Nothing else in the folder is ever deleted. The second form is what a killed writer leaves.
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(cubin|so|jinja|log)(\.\w+\.part)?")
# Listing the folder is slow, so it waits until this share of the limit has been written.
_TRIM_SHARE = 32
_untrimmed: float = float("inf")


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KGEN_CACHE_DIR") or Path(home, "kgen"))


def most_bytes() -> float:
    text = os.environ.get("KGEN_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise Error(f"KGEN_CACHE_MB takes a number of megabytes, but is {text!r}.")
    return float(text) * 1e6


def trusted_directory() -> Path:
    """What is in the cache gets run, so it must be a place that no one else can write to."""
    directory = cache_directory()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError("others can write to it")
    return directory


def entries() -> list[tuple[os.stat_result, Path]]:
    """The most recently used first."""
    found = []
    for path in trusted_directory().iterdir():
        with suppress(FileNotFoundError):
            found += [(path.stat(), path)] if _OWN_FILE.fullmatch(path.name) else []
    return sorted(found, key=lambda entry: -entry[0].st_mtime)


def entry_name(key: Iterable[str], suffix: str) -> str:
    return hashlib.sha256("\0".join(key).encode()).hexdigest()[:32] + suffix


def read(name: str) -> bytes | None:
    with suppress(OSError):
        path = trusted_directory() / name
        stored = path.read_bytes()
        if hashlib.sha256(content := stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]:
            with suppress(OSError):
                os.utime(path)
            return content
    return None


def write(name: str, content: bytes) -> None:
    global _untrimmed
    limit = most_bytes()
    with suppress(OSError):
        handle, staged = tempfile.mkstemp(".part", f"{name}.", directory := trusted_directory())
        try:
            with open(handle, "wb") as file:
                file.write(content + hashlib.sha256(content).digest())
            # The rename is atomic, so no other process ever sees half a file.
            os.replace(staged, directory / name)
        finally:
            Path(staged).unlink(missing_ok=True)
        _untrimmed += len(content)
        if _untrimmed * _TRIM_SHARE >= limit:
            _untrimmed = 0
            for status, path in entries():
                if (limit := limit - status.st_size) < 0:
                    path.unlink(missing_ok=True)


def cached(key: Iterable[str], suffix: str, build: Callable[[], bytes]) -> bytes:
    name = entry_name(key, suffix)
    content = read(name)
    if content is None:
        write(name, content := build())
    return content
