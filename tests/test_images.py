"""The image ops on a real photograph, beside OpenCV."""

import cv2
import numpy as np
import pytest
from skimage import data

from kgen import ops

PHOTOGRAPH = data.astronaut()


@pytest.fixture(params=[np.s_[:, :], np.s_[37:401, 11:350]], ids=["whole", "region"])
def image(request):
    return PHOTOGRAPH[request.param]


@pytest.fixture(params=[False, True], ids=["unmasked", "masked"])
def mask(request, image):
    return (image[..., 0] > 150).astype(np.uint8) * 255 if request.param else None


def test_to_tensor_is_numpys_bit_for_bit(call, image):
    expected = image.transpose(2, 0, 1) / np.float32(255)
    assert call(ops.to_tensor, image).tobytes() == expected.tobytes()


def test_channel_sum(call, image, mask):
    planes = cv2.split(image)
    for measure, norm in (("identity", cv2.NORM_L1), ("square", cv2.NORM_L2SQR)):
        expected = [round(cv2.norm(plane, norm, mask)) for plane in planes]
        assert call(ops.channel_sum, image, mask, measure).tolist() == expected


def test_mean_std(call, image, mask):
    np.testing.assert_allclose(
        call(ops.mean_std, image, mask), np.squeeze(cv2.meanStdDev(image, mask=mask)), 1e-10
    )


def test_min_max_loc(call, image, mask):
    green = image[..., 1]
    low, high, at_low, at_high = cv2.minMaxLoc(np.ascontiguousarray(green), mask)
    indices = [y * green.shape[1] + x for x, y in (at_low, at_high)]
    assert call(ops.min_max_loc, green, mask) == (low, high, *indices)
    assert call(ops.min_max, green, mask) == (low, high)


def test_a_mask_that_selects_nothing(call):
    assert call(ops.min_max_loc, PHOTOGRAPH[..., 0], np.zeros((512, 512), bool)) == (0, 0, -1, -1)


def test_max_pool2d(call, image):
    expected = cv2.dilate(image, np.ones((3, 3), np.uint8))[1:-1:2, 1:-1:2]
    np.testing.assert_array_equal(call(ops.max_pool2d, image, 3, 2), expected)
