"""What commands read and write: every value arrives, and nobody else's file is replaced."""

import shlex
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from typer.testing import CliRunner

from kgen import Error
from kgen.cli.files import read_array
from kgen.cli.main import app
from tests.helpers import python


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_copying_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = 'types.T = "any"\ninputs.x = "T[...]"\noutputs.y = "T[...]"\ncompute.y = "x"\n'
    Path("copy.toml").write_text(tables)


@pytest.fixture
def codecs():
    return pytest.importorskip("imagecodecs")


def kgen(line):
    words = shlex.split(line) + ["--device", "cpu"] * line.startswith(("run", "bench"))
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0


def read(text, axes="..."):
    return read_array("x", text, axes.split())


def noise(dtype, *shape):
    random = np.random.default_rng(shape)
    if np.dtype(dtype).kind == "f":
        return random.normal(size=shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 3), (2, 5, 6), (2, 5, 6, 4)])
def test_a_tiff_is_read_whole(dtype, shape):
    pixels = noise(dtype, *shape)
    tifffile.imwrite("a.tif", pixels, photometric="minisblack" if shape[-1] == 6 else "rgb", byteorder=">")
    same(read("a.tif"), pixels)


def test_a_tiffs_planes_are_channels_and_its_preview_is_no_page():
    planes = noise("u2", 2, 3, 5, 6)
    with tifffile.TiffWriter("a.tif") as file:
        for page in planes:
            file.write(page, photometric="rgb", planarconfig="separate")
        file.write(noise("u1", 2, 2), subfiletype=1)
    same(read("a.tif"), np.moveaxis(planes, 1, -1))


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "jpeg"])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_compressed_tiff(codecs, compression, mode):
    Image.new("RGB", (16, 8), "white").convert(mode).save("a.tif", compression=compression)
    same(read("a.tif"), np.full((8, 16, 3)[: 2 + (mode != "L")], 255, np.uint8))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["png", "jpeg2k"])
def test_sixteen_bits_keep_their_low_byte(codecs, kind, channels):
    pixels = noise("u2", 40, 36, channels).squeeze()
    Path("image").write_bytes(getattr(codecs, f"{kind}_encode")(pixels))
    np.testing.assert_array_equal(read("image"), pixels)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.tif", "a.webp"])
def test_every_frame_is_read_in_its_colours(name):
    colours = np.uint8([(255, 0, 0), (0, 9, 0), (1, 2, 3)])
    first, *rest = (Image.new("RGB", (5, 4), tuple(colour)) for colour in colours.tolist())
    first.save(name, save_all=True, append_images=rest, lossless=True)
    same(read(name)[..., :3], np.broadcast_to(colours[:, None, None], (3, 4, 5, 3)))


def test_a_cameras_extra_picture_is_no_page():
    Image.new("RGB", (16, 8)).save("a.jpg", "MPO", save_all=True, append_images=[Image.new("L", (8, 8))])
    assert read("a.jpg").shape == (8, 16, 3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGB"), ("a.tif", "RGB"), ("a.tif", "P")])
def test_an_image_is_upright(orientation, name, mode):
    image = Image.fromarray(noise("u1", 4, 5, 3)).convert(mode)
    image.getexif()[274] = orientation
    image.save(name, exif=image.getexif())
    same(read(name), np.array(ImageOps.exif_transpose(image).convert("RGB")))


def test_what_cannot_be_read_whole_is_refused():
    Path("deep.ppm").write_bytes(b"P6 1 1 65535\n" + struct.pack(">3H", 1, 2, 3))
    Image.new("L", (2, 2)).save("uneven.tif", save_all=True, append_images=[Image.new("L", (3, 3))])
    Image.new("L", (64, 64)).save("cut.tif", save_all=True, append_images=[Image.new("L", (64, 64))] * 2)
    with tifffile.TiffFile("cut.tif") as file:
        last = file.pages[2].offset
    Path("cut.tif").write_bytes(Path("cut.tif").read_bytes()[: last - 1])
    causes = {"deep.ppm": "8-bit", "uneven.tif": "no one array", "cut.tif": "damaged", "copy.toml": "neither"}
    for name, cause in causes.items():
        with pytest.raises(Error, match=f"cannot read {name}.*{cause}"):
            read(name)


@pytest.mark.parametrize(
    ("text", "axes", "expected"),
    [
        ("grey.tif", "... h w c", (5, 6, 1)),
        ("grey.tif", "height width k", (5, 6, 1)),
        ("grey.tif", "y x c", (5, 6, 1)),
        ("grey.tif", "r c", (5, 6)),
        ("grey.tif", "... k", (5, 6)),
        ("pages.tif", "... h w c", (2, 5, 6, 1)),
        ("pages.tif", "n h w", (2, 5, 6)),
        ("colour.tif", "i j k", (5, 6, 3)),
        ("grey.tif:nhw", "n h w", (1, 5, 6)),
        ("colour.tif:nchw", "n c h w", (1, 3, 5, 6)),
        ("grey.tif", "n h w", "ambiguous.*x=grey.tif:nhw"),
        ("grey.tif", "i j k", "ambiguous.*x=grey.tif:nhw or x=grey.tif:hwc"),
        ("colour.tif", "c h w", "ambiguous.*x=colour.tif:chw"),
        ("colour.tif", "... h w", "ambiguous.*x=colour.tif:chw"),
        ("pages.tif", "h w c", "ambiguous"),
        ("colour.tif:hw", "h w", "names each of those once"),
    ],
)
def test_an_images_dimensions_reach_the_right_axes(text, axes, expected):
    tifffile.imwrite("grey.tif", noise("u1", 5, 6))
    tifffile.imwrite("pages.tif", noise("u1", 2, 5, 6))
    tifffile.imwrite("colour.tif", colour := noise("u1", 5, 6, 3))
    same(read("colour.tif:cwh"), colour.T)
    if isinstance(expected, str):
        with pytest.raises(Error, match=expected):
            read(text, axes)
    else:
        assert read(text, axes).shape == expected


@pytest.mark.parametrize("name", ["1#a.npy", "1in.npy", "2024.01.npy", "a,b c.npy"])
def test_a_files_name_is_no_number(name):
    np.save(name, x := np.float32([5, 6]))
    kgen(f"run copy.toml 'x={name}' -o y.npy")
    same(np.load("y.npy"), x)


def test_a_name_that_is_a_number_too_is_ambiguous():
    Image.new("L", (2, 2), 3).save("7", "PNG")
    with pytest.raises(Error, match="both a value and a file"):
        kgen("run copy.toml x=7 -o y.npy")
    for word, total in ("./7", 12), ("(7)", 7):
        kgen(f"run copy.toml x={word} -o y.npy")
        assert np.load("y.npy").sum() == total


@pytest.mark.parametrize("shape", [(5, 6), (5, 6, 2), (5, 6, 3), (5, 6, 4), (3, 5, 6), (2, 5, 6, 3)])
@pytest.mark.parametrize(("name", "dtype"), [("y.png", "u1"), ("y.PNG", "u2"), ("y.tif", "f4")])
def test_an_image_is_written_with_every_value_or_not_at_all(codecs, shape, name, dtype):
    np.save("x.npy", x := noise(dtype, *shape))
    if shape[0] != 5 and name != "y.tif":
        with pytest.raises(Error, match="one page"):
            kgen(f"run copy.toml x=x.npy -o {name}")
    else:
        kgen(f"run copy.toml x=x.npy -o {name}")
        np.testing.assert_array_equal(read(name), x)


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [("y.png", (5, 6), "only uint8 or uint16"), ("y.jpg", (5, 6), "every value"), ("y.tif", (5,), "rows")],
)
def test_an_image_that_would_lose_values_is_refused(name, shape, cause):
    np.save("x.npy", noise("f4", *shape))
    with pytest.raises(Error, match=cause):
        kgen(f"run copy.toml x=x.npy -o {name}")
    assert not Path(name).exists()


def test_no_image_library_is_loaded_without_an_image():
    loaded = python("import sys, kgen.cli.main; print(*sys.modules)").split()
    assert not {"PIL", "tifffile", "imagecodecs"} & {*loaded}


def save_mine(name):
    if name.endswith(".npy"):
        np.save(name, np.arange(99))
    elif name.endswith(".npz"):
        np.savez(name, y=np.arange(99))
    elif name.endswith((".png", ".tif", ".pdf")):
        Image.new("L", (700, 400)).save(name)
    else:
        Path(name).write_text('#include "mine.h"\n// Generated by kgen, and pasted here.\n')


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("gen sum x=float32[{n}] -o {name}", "sum.cu"),
        *(("export sum x=float32[{n}] -o .", name) for name in ("sum.cu", "sum.h")),
        *(("run copy.toml x={n}.npy -o {name}", f"y.{kind}") for kind in ("npy", "npz", "png", "tif")),
        ("bench sum x=float32[{n}] --json {name}", "b.json"),
        *(("bench sum x=float32[n] --sweep n={n} --plot {name}", f"b.{k}") for k in ("png", "svg", "pdf")),
    ],
)
def test_a_command_replaces_only_its_own_output(line, name):
    if name == "y.png":
        pytest.importorskip("imagecodecs")
    for n in 5, 6:
        np.save(f"{n}.npy", noise("u1", n, n))
    save_mine(name)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(Error, match="so it was kept"):
        kgen(line.format(n=5, name=name))
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    Path(name).write_bytes(b"")  # As mktemp leaves it.
    kgen(line.format(n=5, name=name))
    first = Path(name).stat().st_ino, Path(name).read_bytes()
    kgen(line.format(n=6, name=name))
    assert (Path(name).stat().st_ino, Path(name).read_bytes()) != first


def test_an_unmarked_result_is_replaced_unless_it_is_an_input():
    np.save("x.npy", x := noise("u1", 5))
    np.save("y.npy", x + 1)
    np.savez("y.npz", y=x + 1)
    kgen("run copy.toml x=x.npy -o y.npy")
    kgen("run copy.toml x=x.npy -o y.npz")
    same(np.load("y.npy"), x)
    same(np.load("y.npz")["y"], x)
    Path("link.npy").symlink_to("x.npy")
    for line in "run copy.toml x=x.npy -o link.npy", "gen copy.toml -o copy.toml":
        with pytest.raises(Error, match="so it was kept"):
            kgen(line)
