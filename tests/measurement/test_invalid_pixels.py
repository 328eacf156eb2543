"""Padding, NaN and pixels that a file does not store enter no measurement."""

import numpy as np
import pytest
import tifffile
import zarr
from scipy.ndimage import gaussian_filter
from skimage.segmentation import expand_labels

import cpn
from cpn.io.images.stack import wrap_image_array
from cpn.ops.windows import Window
from cpn.transforms.validity_mask import MaskedImage

Y, X = np.indices((128, 192))
LABELS = sum(
    object_id * (np.hypot(X - x, Y - y) < 11) for object_id, (x, y) in enumerate([(30, 30), (115, 40), (124, 95)], 1)
)
IMAGE = (gaussian_filter(900.0 * (LABELS > 0), 1) + np.random.default_rng(0).normal(500, 8, X.shape)).astype(np.uint16)
IS_VALID = X < 128


def check_table(table, channel="channel_0", is_valid=IS_VALID):
    rings = expand_labels(LABELS, 5) * (LABELS == 0)
    for prefix, labels in (("mean", LABELS), ("ring_mean", rings)):
        expected = [IMAGE[(labels == object_id) & is_valid].mean() for object_id in (1, 2, 3)]
        assert table[f"{prefix}_{channel}"] == pytest.approx(expected)
    assert table[f"image_background_{channel}"] == pytest.approx(500, abs=4)
    assert table[f"background_{channel}"] == pytest.approx(500, abs=8)


@pytest.mark.parametrize("fill_value", [np.uint16(0), np.uint16(65535), np.float32("nan")])
@pytest.mark.parametrize("is_valid", [IS_VALID, X + Y // 3 < 158])
def test_padding_is_not_measured(fill_value, is_valid):
    table = cpn.measure(np.where(is_valid, IMAGE, fill_value), LABELS, ring=5).table
    check_table(table, is_valid=is_valid)
    assert table["touches_edge"].tolist() == [0, 0, 1]


def test_padding_of_one_channel_leaves_the_other_measured():
    table = cpn.measure(np.stack([IMAGE, IMAGE * IS_VALID]), LABELS, ring=5, axes="CYX").table
    check_table(table, "channel_0", X >= 0)
    check_table(table, "channel_1")


def test_absent_tiles_and_chunks_are_not_measured(tmp_path):
    tiles = (IMAGE[y : y + 64, x : x + 64] if x < 128 else None for y in (0, 64) for x in (0, 64, 128))
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=IMAGE.shape, dtype=IMAGE.dtype, tile=(64, 64))
    array = zarr.create_array(tmp_path / "a.zarr", shape=IMAGE.shape, dtype=IMAGE.dtype, chunks=(16, 16), fill_value=7)
    array[:, :128] = IMAGE[:, :128]
    for name in ("a.tif", "a.zarr"):
        check_table(cpn.measure(tmp_path / name, LABELS, ring=5).table)


def test_gap_between_the_overview_patches_of_a_large_plane_is_masked():
    pixels = np.tile(IMAGE, (20, 40))
    pixels[1000:1040, 700:740] = 0
    masked = MaskedImage(wrap_image_array(pixels)).read(Window(990, 690, 1003, 703))
    assert np.array_equal(np.isnan(masked[..., 0]), pixels[990:1003, 690:703] == 0)


def test_cleared_background_and_saturated_object_are_measured():
    cleared = (IMAGE.astype(int) - 505).clip(0).astype(np.uint16)
    assert (cpn.measure(cleared, LABELS).table["image_background_channel_0"] == 0).all()
    labels = 3 * (np.hypot(X - 90, Y) < 40)
    saturated = (gaussian_filter(9000.0 * (labels > 0), 1.5) + IMAGE[:, ::-1] % 16).clip(0, 4095).astype(np.uint16)
    assert cpn.measure(saturated, labels).table["median_channel_0"].tolist() == [4095]


def test_volume_has_every_column_of_a_plane():
    stack, labels = np.stack([IMAGE * IS_VALID, IMAGE + 100, IMAGE + 900]), np.stack([LABELS, LABELS, LABELS % 3])
    cells = np.stack([expand_labels(plane, 5) for plane in labels])
    options = {"ring": 5, "pixel_size": 0.5}
    plane = cpn.measure(IMAGE, LABELS, parents=cells[0], **options)
    volume = cpn.measure(stack, labels, parents=cells, z="stitch", z_step=2, **options)
    assert plane.table.keys() <= volume.table.keys()
    assert plane.parents.keys() - volume.parents.keys() == {"area", "area_um2"}
    assert volume.parents["volume_um3"] == pytest.approx(volume.parents["volume"] / 2)
    rings = [stack[(cells == object_id) & (labels == 0) & (stack > 0)] for object_id in (1, 2, 3)]
    for prefix in ("ring", "cytoplasm"):
        assert volume.table[f"{prefix}_median_channel_0"] == pytest.approx(list(map(np.median, rings)))
        assert volume.table[f"{prefix}_mean_channel_0"] == pytest.approx(list(map(np.mean, rings)))
