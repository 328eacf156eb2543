"""The normalisation that inverts images with a bright background."""

import numpy as np
import pytest

import cpn
from cpn.data.synthetic import synthetic_cells
from cpn.io.images.stack import wrap_image_array
from cpn.transforms.normalisation import NormalisedPlane


def test_oriented_images_do_not_depend_on_exposure_or_polarity():
    cells = synthetic_cells(0, 96)[0].astype(np.float32)
    read_options = cpn.Config()
    reference, *others = (
        NormalisedPlane.from_image(wrap_image_array(image, read_options, 1), "oriented", None, 1).read()
        for image in (cells, cells / 50 + 3, 70_000 - cells)
    )
    assert np.median(reference) < 0.3 and all(abs(other - reference).max() < 0.1 for other in others)


def test_an_empty_image_stays_dark():
    noise = np.random.default_rng(0).normal(300, 5, (64, 64)).astype(np.uint16)
    assert NormalisedPlane.from_image(wrap_image_array(noise, cpn.Config(), 1), "oriented", None, 1).read().max() < 0.3


def test_jpeg_artifacts_in_empty_channels_stay_dark():
    image = np.zeros((64, 64, 3), np.uint8)
    image[20:40, 20:40, 2], image[8:16, 8:16, 0], image[48:56, 48:56, 1] = 200, 5, 60
    pixels = NormalisedPlane.from_image(wrap_image_array(image), "oriented", None, 3).read()
    assert pixels.max((0, 1)) == pytest.approx([5 / 200, 1, 1])


@pytest.mark.parametrize(("background", "inverted"), [((120, 60, 140), True), ((10, 5, 40), False)])
def test_stained_inverts_dense_tissue_but_not_fluorescence(background, inverted):
    image = np.full((64, 64, 3), background, np.uint8)
    image[:8] = 250
    image[8:16] = np.array(background) // 2
    oriented, stained = (
        NormalisedPlane.from_image(wrap_image_array(image), name, None, 3).read() for name in ("oriented", "stained")
    )
    assert oriented[0, 0] == pytest.approx(1)
    assert stained == pytest.approx(1 - oriented if inverted else oriented, abs=1e-6)
