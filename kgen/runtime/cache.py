"""Compiled code on disk, found by everything that went into it."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

_DIGEST_BYTES = 32


def cache_directory() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KGEN_CACHE_DIR") or Path(home, "kgen"))


def cached(key: Iterable[str], suffix: str, build: Callable[[], bytes]) -> Path:
    """A file with what `build` gives, followed by its digest. Loaders ignore what follows an ELF."""
    name = hashlib.sha256("\0".join(key).encode()).hexdigest()[:32] + suffix
    with suppress(OSError):
        path = _trusted(cache_directory()) / name
        content = path.read_bytes()
        if hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]:
            return path
    content = build()
    content += hashlib.sha256(content).digest()
    try:
        return _write(_trusted(cache_directory()) / name, content)
    except OSError:
        return _write(Path(_temporary().name, name), content)


def _trusted(directory: Path) -> Path:
    """What is in the cache gets run, so it must be a place that no one else can write to."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o002):
        raise PermissionError(directory)
    return directory


def _write(path: Path, content: bytes) -> Path:
    # The rename is atomic, so no other process ever sees half a file.
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        staged = Path(staging, path.name)
        staged.write_bytes(content)
        return staged.replace(path)


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="kgen-")
