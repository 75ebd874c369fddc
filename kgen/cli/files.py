"""Arrays to and from files."""

import io
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from kgen.dtypes import BFLOAT16, Array
from kgen.errors import CallError, Error


def read_array(path: Path, with_channels: bool) -> Array:
    try:
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        with Image.open(path) as opened:
            # As a viewer shows it: upright, and in its colours, not in a palette's numbers or in inks.
            image = ImageOps.exif_transpose(opened)
            if image.mode in ("P", "PA", "CMYK", "YCbCr"):
                image = image.convert("RGBA" if image.has_transparency_data else "RGB")
            pixels = np.array(image.convert("L") if image.mode == "1" else image)
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
        raise CallError(f"cannot read {path} as an image or a .npy file: {error}") from None
    return pixels[..., None] if with_channels and pixels.ndim == 2 else pixels


def check_destination(path: Path, outputs: int) -> None:
    if path.suffix not in (".npy", ".npz") or (path.suffix == ".npy" and outputs > 1):
        wanted = (
            "has several outputs, so it writes a .npz file" if outputs > 1 else "writes a .npy or .npz file"
        )
        raise CallError(f"this op {wanted}, not `{path.name}`.")


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # The format has no name for bfloat16, and float32 holds every one of its values.
    plain = {name: a.astype(np.float32) if a.dtype.name == BFLOAT16.name else a for name, a in arrays.items()}
    buffer = io.BytesIO()
    if path.suffix == ".npy":
        np.save(buffer, next(iter(plain.values())))
    else:
        # np.savez takes names as keywords, so it could not store an output called `file`.
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_file(path, buffer.getvalue())


def create_file(path: Path, content: bytes) -> None:
    try:
        with path.open("xb") as file:
            file.write(content)
    except OSError as error:
        raise Error(f"cannot create {path}: {error.strerror}.") from None


def write_file(path: Path, content: bytes) -> None:
    """Replaces the file whole, or leaves it as it was."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or a device is written to, never replaced.
            return
        real = path.resolve()
        with tempfile.TemporaryDirectory(dir=real.parent) as staging:
            staged = Path(staging, real.name)
            staged.write_bytes(content)
            if real.exists():
                shutil.copymode(real, staged)
            staged.replace(real)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}.") from None
