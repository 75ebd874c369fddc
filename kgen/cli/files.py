"""Arrays to and from files."""

import io
import os
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from kgen.cli.layouts import STORED, as_input, as_pixels
from kgen.cli.writing import MARK, starting_with, write_file
from kgen.dtypes import Array
from kgen.errors import CallError

_IMAGES = (".png", ".tif", ".tiff")
# A .npy file has no room for a note, so the mark is one more space than NumPy puts in the header.
_NPY_END, _MARKED_NPY_END = b", } ", b",  }"
_is_marked_npy = starting_with(rb"(?s)\x93NUMPY.{4}\{[^}]*" + re.escape(_MARKED_NPY_END))
_is_marked_image = starting_with(rb"(?s)(\x89PNG|II[*+]\0|MM\0[*+]).*" + MARK.encode())


def file_named(text: str) -> tuple[Path, str | None]:
    """The path, and the layout that may follow an image's."""
    found = None if os.path.exists(text) else re.fullmatch(rf"(.+):([{STORED}]+)", text)
    return Path(os.path.expanduser(found[1] if found else text)), found[2] if found else None


def read_array(name: str, text: str, axes: Sequence[str]) -> Array:
    path, layout = file_named(text)
    try:
        if path.suffix.lower() == ".npy":
            if layout:
                raise ValueError("only an image takes a layout")
            with path.open("rb") as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        content = path.read_bytes()
        from kgen.cli.images import decode

        pixels = decode(content)
    except MemoryError:
        raise
    except Exception as error:  # noqa: BLE001 (each decoder has its own for a damaged file)
        raise CallError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    return as_input(pixels, layout, axes, f"{name}={path}")


def check_destination(path: Path, outputs: int) -> None:
    if outputs > 1 and path.suffix.lower() != ".npz":
        raise CallError(f"this op has several outputs, so it writes a .npz file, not `{path.name}`.")
    if path.suffix.lower() not in (".npy", ".npz", *_IMAGES):
        raise CallError(
            f"`-o` takes a .npy, .npz, .png or .tif file, which keep every value, not `{path.name}`."
        )


def write_arrays(
    path: Path, arrays: Mapping[str, Array], axes: Sequence[str], inputs: Collection[Path]
) -> None:
    """`axes` are those of the first array, and `inputs` are the files that the call read."""
    # No format has names for the floats that NumPy lacks, and float32 holds every one of their values.
    plain = {
        n: a.astype(np.float32) if a.dtype.type.__module__ == "ml_dtypes" else a for n, a in arrays.items()
    }
    first = next(iter(plain.values()))
    if path.suffix.lower() in _IMAGES:
        write_file(path, _image(path, first, axes), _is_marked_image)
        return
    content = _npy(first) if path.suffix.lower() == ".npy" else _npz(plain)
    write_file(path, content, partial(_is_earlier_result, content, inputs))


def _image(path: Path, result: Array, axes: Sequence[str]) -> bytes:
    from kgen.cli.images import encode_png, encode_tiff

    try:
        pixels = as_pixels(result * np.uint8(255) if result.dtype == bool else result, axes)
        return (encode_png if path.suffix.lower() == ".png" else encode_tiff)(pixels, MARK)
    except ValueError as error:
        others = ".tif or .npy" if result.ndim > 1 and result.size else ".npy"
        raise CallError(
            f"{path} cannot hold {result.dtype}{list(result.shape)}, since {error}. Write a {others} file."
        ) from None


def _npy(array: Array) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue().replace(_NPY_END, _MARKED_NPY_END, 1)


def _npz(arrays: Mapping[str, Array]) -> bytes:
    # np.savez takes names as keywords, so it could not store an output called `file`.
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.comment = MARK.encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    return file.getvalue()


def _headers(file: IO[bytes]) -> dict[str, bytes]:
    """The line that gives each array's dtype and shape, in a .npy or .npz file."""
    if file.read(2) != b"PK":
        return {"": file.readline(2**12).replace(_MARKED_NPY_END, _NPY_END)}
    with zipfile.ZipFile(file) as archive:
        return {name: archive.open(name).readline(2**12) for name in archive.namelist()}


def _is_earlier_result(content: bytes, inputs: Collection[Path], path: Path) -> bool:
    """One with no mark is taken for that if it has this result's dtypes and shapes, and was not an input."""
    try:
        with path.open("rb") as file:
            is_alike = _headers(file) == _headers(io.BytesIO(content))
            file.seek(max(path.stat().st_size - len(MARK), 0))
            is_marked = content.endswith(MARK.encode()) and file.read() == MARK.encode()
    except zipfile.BadZipFile:
        return False
    return is_marked or _is_marked_npy(path) or (is_alike and not any(map(path.samefile, inputs)))
