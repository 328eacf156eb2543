import numpy as np
import pytest
from scipy import ndimage
from stack_helpers import make_spheres, render_image

from cpn.config.keys import ReadOptions
from cpn.io.images.stack import open_stack
from cpn.transforms.blur import Blur, apply_blur, select_blur


def make_volume(step, noise):
    rng = np.random.default_rng(0)
    image = render_image(make_spheres((12, 96, 96), rng.uniform(0, [12 * step, 96, 96], (10, 3)), 10, step))
    return image + rng.normal(0, noise, image.shape)


@pytest.mark.parametrize(("step", "noise", "expected"), [(1.5, 600, True), (1.5, 0, False), (12, 600, False)])
def test_only_close_and_noisy_planes_are_blurred(step, noise, expected):
    for image in (make_volume(step, noise), 1e-3 * (5000 - make_volume(step, noise))):
        assert bool(select_blur(open_stack(image, default_axes="Z"), [0])) == expected


def test_blur_depends_only_on_the_selected_channels():
    stack = open_stack(np.stack([make_volume(1.5, 0), make_volume(1.5, 600)], axis=1), ReadOptions(axes="ZCYX"))
    assert [bool(select_blur(stack, channels)) for channels in ([0], [1], [0, 1])] == [False, True, False]


@pytest.mark.parametrize("value", [0, np.nan])
def test_a_blank_stack_is_not_blurred(value):
    assert not select_blur(open_stack(np.full((9, 20, 20), value), default_axes="Z"), [0])


def test_only_heavy_noise_is_blurred_within_planes():
    blurs = [select_blur(open_stack(make_volume(1.5, noise), default_axes="Z"), [0]) for noise in (250, 900)]
    assert all(blurs) and [blur.xy > 0 for blur in blurs] == [False, True]


@pytest.mark.parametrize("xy", [0, 1.5])
def test_blur_matches_scipy_and_does_not_mix_frames_or_channels(xy):
    image = np.random.default_rng(0).integers(0, 255, (2, 2, 7, 9, 8), np.uint8)
    stack = apply_blur(open_stack(image, ReadOptions(axes="TCZYX")).select_planes(t=1), Blur(0.8, xy))
    expected = ndimage.gaussian_filter1d(image[1].astype(float), 0.8, axis=1, mode="nearest", radius=2)
    expected = ndimage.gaussian_filter(expected, (0, 0, xy, xy))
    assert np.allclose([stack.get_plane(0, z).read() for z in range(7)], np.moveaxis(expected, 0, 3), atol=1e-3)
