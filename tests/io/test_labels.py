"""Reading label images in common file variants."""

import numpy as np
import pytest
import tifffile
from helpers import make_disc
from image_files import RNG, write_npy
from PIL import Image

from cpn import InputError
from cpn.config.keys import ReadOptions
from cpn.io.annotations.labels import open_label_stack, open_labels
from cpn.io.images.stack import open_stack

IDS = (make_disc(48, 10, 10, 6) * 3 + make_disc(48, 30, 12, 6) * 7 + make_disc(48, 20, 35, 8) * 200).astype(np.uint8)


def write_palette_png(path, array):
    image = Image.fromarray(array)
    image.putpalette(RNG.integers(0, 256, 768).tolist())
    image.save(path, "PNG")


COLOURS = np.vstack([[0, 0, 0], RNG.integers(1, 256, (255, 3))]).astype(np.uint8)
LABELS = {
    "palette": lambda p: write_palette_png(p, IDS),
    "float": lambda p: tifffile.imwrite(p, IDS.astype(np.float32)),
    "huge-ids": lambda p: tifffile.imwrite(p, IDS.astype(np.uint64) * 2**50),
    "grey-as-rgba": lambda p: Image.fromarray(IDS).convert("RGBA").save(p, "PNG"),
    "colours": lambda p: Image.fromarray(COLOURS[IDS]).save(p, "PNG"),
    "colours-tiff": lambda p: tifffile.imwrite(p, COLOURS[IDS]),
    "layers-last": lambda p: tifffile.imwrite(p, np.dstack([IDS * (i == IDS) for i in (3, 7, 200)])),
    "layers-first": lambda p: write_npy(p, np.stack([IDS * (IDS < 5), IDS * (IDS > 5)])),
}


@pytest.mark.parametrize("kind", LABELS)
def test_all_file_variants_decode_to_the_same_objects(tmp_path, kind):
    LABELS[kind](path := tmp_path / "labels.tif")
    labels = open_labels(path).read().max(2)
    assert (
        np.array_equal(labels > 0, IDS > 0)
        and len(np.unique(labels)) == len(np.unique(np.stack([labels, IDS]).reshape(2, -1), axis=1).T) == 4
    )


def test_non_instance_masks_are_detected(tmp_path):
    Image.fromarray(IDS > 0).save(binary := tmp_path / "binary.png")
    with pytest.raises(InputError, match=r'binary mask, with 3 separate objects.*"split_labels"'):
        open_labels(binary).read()
    assert [open_labels(binary, ReadOptions(split_labels=split)).read().max() for split in (True, False)] == [3, 1]
    tifffile.imwrite(blurred := tmp_path / "resized.tif", IDS / 2)
    with pytest.raises(InputError, match="must be integers"):
        open_labels(blurred).read()
    np.save(pickled := tmp_path / "a.npy", {"masks": IDS})
    with pytest.raises(InputError, match="pickled"):
        open_labels(pickled)


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"imagej": True}, {"metadata": {"axes": "TYX"}}])
@pytest.mark.parametrize("depth", [3, 7])
def test_label_stack_inherits_image_axes(tmp_path, options, depth):
    volume = np.stack([IDS * (z > 0) for z in range(depth)])
    if depth == 3 and "imagej" not in options:  # tifffile's deprecated default for three planes
        options = options | {"photometric": "rgb", "planarconfig": "separate"}
    tifffile.imwrite(path := tmp_path / "a.tif", volume, **options)
    labels = open_label_stack(path, reference=open_stack(volume, default_axes="Z"))
    assert labels.depth == depth and np.array_equal(labels.read_volume(), volume)


def test_binary_volume_is_rejected_or_split_in_3d():
    volume = np.uint8([IDS > 0, IDS == 3, IDS * 0, IDS == 3, IDS == 3])
    with pytest.raises(InputError, match="binary mask"):
        open_label_stack(volume, default_axes="Z").read_volume()
    assert open_label_stack(volume, ReadOptions(split_labels=True), default_axes="Z").read_volume().max() == 4
    forked = np.uint8([IDS > 0, IDS, IDS, IDS, IDS])  # object 1 crosses a plane three times
    assert np.array_equal(open_label_stack(forked, default_axes="Z").read_volume(), forked)


def test_labels_of_rotated_image_are_rotated_back_or_rejected(tmp_path):
    stored = IDS[:, :44]
    for labels in (stored, np.rot90(stored, -1)):
        tifffile.imwrite(path := tmp_path / "a.tif", labels)
        assert np.array_equal(open_labels(path, None, stored.shape, orientation=6).read()[..., 0], stored)
    with pytest.raises(InputError, match="orientation tag"):
        open_labels(path, None, labels.shape, orientation=3)
