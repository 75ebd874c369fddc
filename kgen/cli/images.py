"""Image files to and from pixels, which are [page, h, w, c].

Pillow reads most formats, but keeps only 8 bits of a colour. So tifffile reads TIFFs, and imagecodecs the
other deep images.
"""

import io
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from kgen.dtypes import Array

_PHOTOMETRIC = tifffile.PHOTOMETRIC
_MP_ENTRIES = 0xB002
_DEEP_DECODERS = {"PNG": "apng_decode", "JPEG2000": "jpeg2k_decode", "AVIF": "avif_decode"}


def decode(content: bytes) -> Array:
    """As a viewer shows it: upright, and in its colours, not in a palette's numbers or in inks."""
    try:
        return _tiff(content) if content.startswith(tuple(TiffImagePlugin.PREFIXES)) else _other(content)
    except UnidentifiedImageError:
        raise ValueError("it is neither an image nor a .npy file") from None


def _upright(pixels: Array, orientation: int | None) -> Array:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(-3, -2)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[..., ::-1, :]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[..., ::-1, :, :]
    return pixels


def _stacked(pages: Sequence[Array]) -> Array:
    if len(forms := dict.fromkeys(f"{page.dtype}{list(page.shape)}" for page in pages)) > 1:
        first, second, *_ = forms
        raise ValueError(f"its pages make no one array, since one is {first} and another is {second}")
    return np.stack(pages)


def _frames(image: Image.Image, indices: Iterable[int]) -> Array:
    frames = []
    for index in indices:
        image.seek(index)
        frames.append(ImageOps.exif_transpose(image))
    if len({frame.mode for frame in frames}) > 1 or image.mode in ("P", "PA", "CMYK", "YCbCr"):
        mode = "RGBA" if any(frame.has_transparency_data for frame in frames) else "RGB"
    else:
        mode = "L" if image.mode == "1" else image.mode
    return _stacked([np.atleast_3d(np.array(frame.convert(mode))) for frame in frames])


def _other(content: bytes) -> Array:
    with Image.open(io.BytesIO(content)) as image:
        pages = getattr(image, "n_frames", 1)
        if _may_be_deep(image):
            if image.format not in _DEEP_DECODERS:
                raise ValueError(f"kgen reads only 8-bit colour from {image.format}. Save it as PNG or TIFF")
            import imagecodecs

            pixels = getattr(imagecodecs, _DEEP_DECODERS[image.format])(content)
            if pixels.dtype != np.uint8:
                pixels = pixels.reshape(pages, image.height, image.width, -1)
                return _upright(pixels, image.getexif().get(ExifTags.Base.Orientation))
        if image.format == "PSD":  # Its frames are the layers of this picture.
            return _frames(image.copy(), [0])
        # A camera puts previews and gain maps after a photograph, as well as the other half of a stereo pair.
        kinds = [entry["Attribute"]["MPType"] for entry in getattr(image, "mpinfo", {}).get(_MP_ENTRIES, [])]
        return _frames(image, (i for i in range(pages) if not (i and kinds) or "Multi-Frame" in kinds[i]))


def _may_be_deep(image: Any) -> bool:
    """Whether the file may have more bits than Pillow would give."""
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        return False
    if image.format in ("PNG", "SGI"):
        return "16" in f"{image.tile[0][0]} {image.tile[0][3]}"
    if image.format == "PPM":
        return bool(image.tile[0][0] != "raw" and image.tile[0][3][-1] > 255)
    return image.format in _DEEP_DECODERS


def _tiff(content: bytes) -> Array:
    damage: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        damage.extend([record.getMessage()] * (record.levelno >= logging.ERROR))
        return False

    # tifffile gives what it can of a damaged file, and only logs the rest.
    (logger := logging.getLogger("tifffile")).addFilter(note)
    try:
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            pixels = _tiff_pages(file, content)
    finally:
        logger.removeFilter(note)
    if damage:
        raise ValueError(f"it is damaged: {damage[0]}")
    return pixels


def _tiff_pages(file: Any, content: bytes) -> Array:
    pages = []
    for series in [each for each in file.series if not each.keyframe.is_reduced] or file.series:
        first = series.keyframe
        as_stored = [_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.RGB]
        as_stored += [_PHOTOMETRIC.MINISWHITE] * (first.bitspersample > 8)
        if first.bitspersample >= 8 and first.photometric in as_stored:
            # A page is [planes, depth, h, w, samples], and its channels are the planes or the samples.
            pixels = np.moveaxis(series.asarray().reshape(-1, *first.shaped), 1, -1)
            pixels = pixels.reshape(-1, first.imagelength, first.imagewidth, first.samplesperpixel)
            pixels = _upright(pixels, first.tags.valueof("Orientation"))
        elif first.bitspersample <= 8:
            with Image.open(io.BytesIO(content)) as image:
                pixels = _frames(image, (page.index for page in series.pages))
        else:
            raise ValueError("kgen reads more than 8 bits only as grey or RGB, so save it as one of those")
        pages += [*pixels]
    return _stacked(pages)


def encode_tiff(pixels: Array, software: str) -> bytes:
    """The pixels have any number of dimensions for pages, or none."""
    file, channels = io.BytesIO(), pixels.shape[-1]
    tifffile.imwrite(
        file,
        pixels[..., 0] if channels == 1 else pixels,
        photometric="rgb" if channels in (3, 4) else "minisblack",
        planarconfig=None if channels == 1 else "contig",
        extrasamples=["unassalpha"] if channels in (2, 4) else None,
        software=software,
    )
    return file.getvalue()


def encode_png(pixels: Array, software: str) -> bytes:
    if pixels.ndim > 3 or pixels.shape[-1] > 4:
        raise ValueError("a PNG has one page and at most 4 channels")
    if pixels.dtype not in (np.uint8, np.uint16):
        raise ValueError("a PNG holds only uint8 or uint16")
    import imagecodecs

    content, file = imagecodecs.png_encode(pixels.copy()), io.BytesIO()
    # The signature and the header come first.
    file.write(content[:33])
    PngImagePlugin.putchunk(file, b"tEXt", f"Software\0{software}".encode())
    return file.getvalue() + bytes(content[33:])
