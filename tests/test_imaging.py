"""The recipes of docs/imaging.md on real photographs, beside OpenCV and SciPy."""

import re

import cv2
import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import kgen
from kgen.cli.arguments import typical_arguments
from tests.helpers import ROOT

PAGE = (ROOT / "docs/imaging.md").read_text("utf-8")
RECIPES = {
    section.partition("\n")[0]: kgen.loads(found[1], "recipe")
    for section in PAGE.split("\n## ")
    if (found := re.search(r"```toml\n(.*?)```", section, re.S))
}
BORDERS = re.findall(r"^\| `'?(\w+)'?`.*? \| `(\w+)` \| `(\w+)` \| `(\w+)` \|$", PAGE, re.M)
# Regions of odd sizes, with rows that are not aligned.
COLOUR, GREY = data.astronaut()[:, 1:], data.camera()[1:, 2:]
REAL = np.float32(GREY / 255)


def bell(count, sigma):
    return np.float32(cv2.getGaussianKernel(count, sigma).ravel())


def assert_near(got, expected, share=1e-5):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert np.abs(got - expected).max() <= share * np.abs(expected).max()


def assert_rounds(got, exact, slack=1e-3):
    """Each byte is one of those nearest to the exact value."""
    assert got.shape == exact.shape
    assert np.abs(got - np.clip(np.float64(exact), 0, 255)).max() <= 0.5 + slack


def assert_within_one(got, expected):
    assert_rounds(got, expected, slack=0.5)


@pytest.mark.parametrize(("ours", "shown", "opencv", "scipy"), BORDERS)
def test_the_table_of_borders(ours, shown, opencv, scipy):
    outside = ours if ours == "0" else repr(ours)
    op = kgen.define(
        "shift",
        inputs={"x": "uint8[w]"},
        outputs={"y": "uint8[w]"},
        compute={"y": f"x.at(w=w - 3, outside={outside})"},
    )
    row, expected = np.uint8([1, 2, 3, 4]), ["0abcd".index(letter) for letter in shown + "a"]
    assert op.reference(row).tolist() == expected
    assert cv2.copyMakeBorder(row[None], 0, 0, 3, 0, getattr(cv2, opencv))[0, :4].tolist() == expected
    assert ndimage.correlate1d(row, [1, 0, 0, 0, 0, 0, 0], mode=scipy).tolist() == expected


def test_gaussian(run):
    taps = bell(9, 1.0)
    assert_near(run(RECIPES["Gaussian"], REAL, taps), cv2.sepFilter2D(REAL, -1, taps, taps))
    assert_near(run(RECIPES["Gaussian"], REAL, taps, border="symmetric"), ndimage.gaussian_filter(REAL, 1.0))


def test_box(run):
    blurred = run(RECIPES["Box"], COLOUR)
    np.testing.assert_array_equal(blurred, cv2.blur(COLOUR.copy(), (5, 5)))
    assert_rounds(blurred, ndimage.uniform_filter(np.float64(COLOUR), (5, 5, 1), mode="mirror"))


def test_harris(run):
    assert_near(run(RECIPES["Harris"], REAL), cv2.cornerHarris(REAL, 3, 3, 0.04))


def test_morphology(run):
    opened = run(RECIPES["Morphology"], GREY)
    np.testing.assert_array_equal(
        opened, cv2.morphologyEx(GREY.copy(), cv2.MORPH_OPEN, np.ones((5, 5), "u1"))
    )
    np.testing.assert_array_equal(opened, ndimage.grey_opening(GREY, 5, mode="nearest"))


def test_median(run):
    smooth = run(RECIPES["Median"], GREY)
    np.testing.assert_array_equal(smooth, cv2.medianBlur(GREY.copy(), 3))
    np.testing.assert_array_equal(smooth, ndimage.median_filter(GREY, 3, mode="nearest"))


def test_bilateral(run):
    assert_within_one(run(RECIPES["Bilateral"], GREY), cv2.bilateralFilter(GREY.copy(), 7, 30.0, 3.0))


def test_unsharp(run):
    sharp, image = run(RECIPES["Unsharp"], COLOUR, bell(5, 1.2)), np.float32(COLOUR)
    assert_rounds(sharp, cv2.addWeighted(image, 2.5, cv2.GaussianBlur(image, (5, 5), 1.2), -1.5, 0))
    assert_rounds(
        sharp, 2.5 * image - 1.5 * ndimage.gaussian_filter(image, 1.2, radius=2, axes=(0, 1), mode="mirror")
    )


def test_resize(run):
    resized = run(RECIPES["Resize"], COLOUR, height=200, width=700)
    assert_within_one(resized, cv2.resize(COLOUR, (700, 200)))
    zoom = np.divide(resized.shape, COLOUR.shape)
    assert_rounds(
        resized, ndimage.zoom(np.float64(COLOUR), zoom, order=1, mode="nearest", grid_mode=True), 0.02
    )


def test_warp(run):
    m = np.float32(cv2.getRotationMatrix2D((250, 260), 25, 1.1))
    warped = run(RECIPES["Warp"], COLOUR, m)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    # Before version 5, OpenCV rounds coordinates to a 32nd of a pixel.
    assert_rounds(warped, cv2.warpAffine(np.float32(COLOUR), m, COLOUR.shape[1::-1], flags=flags), 255 / 32)
    for ours, plane in zip(cv2.split(warped), cv2.split(np.float64(COLOUR)), strict=True):
        exact = ndimage.affine_transform(plane, m[::-1, 1::-1], m[::-1, 2], order=1, mode="grid-constant")
        assert_rounds(ours, exact, 0.05)


def test_template_matching(run):
    patch = REAL[120:132, 230:246]
    score = run(RECIPES["Template matching"], REAL, patch)
    assert_near(score, cv2.matchTemplate(REAL, patch.copy(), cv2.TM_CCORR_NORMED), 1e-3)
    assert np.unravel_index(score.argmax(), score.shape) == (120, 230)


def test_equalisation(run):
    images = np.stack([GREY, GREY // 4 + 90, np.full_like(GREY, 7)])
    np.testing.assert_array_equal(run(RECIPES["Equalisation"], images), [*map(cv2.equalizeHist, images)])


def test_integral_image(run):
    np.testing.assert_array_equal(run(RECIPES["Integral image"], GREY), cv2.integral(GREY)[1:, 1:])


def test_edges(run):
    taps = bell(5, 1.2)
    strength = run(kgen.load(ROOT / "examples/edges.toml"), GREY[None], taps)[0]
    blurred = cv2.sepFilter2D(np.float32(GREY), -1, taps, taps)
    assert_near(strength, np.hypot(cv2.Sobel(blurred, -1, 1, 0), cv2.Sobel(blurred, -1, 0, 1)))
    assert_near(strength, ndimage.generic_gradient_magnitude(blurred, ndimage.sobel, mode="mirror"))


def test_the_example_is_fresh_and_explained_as_the_page_says():
    op = kgen.load(ROOT / "examples/edges.toml")
    arguments = typical_arguments(op, {})
    assert op.source(**arguments) == (ROOT / "examples/edges.cu").read_text("utf-8"), "run `make generated`"
    shown, explained = re.search(r"```text\n(.*?)```", PAGE, re.S)[1], op.explain(**arguments)
    assert [line for line in shown.splitlines() if line not in explained] == []


@pytest.mark.parametrize(
    "name", sorted(RECIPES.keys() - {"Template matching", "Equalisation", "Integral image"})
)
def test_a_filter_is_one_kernel(name):
    op = RECIPES[name]
    assert op.source(**typical_arguments(op, {})).count("__global__") == 1
