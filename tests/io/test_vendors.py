"""CZI, LIF, ND2 and NIfTI."""

import pickle
import struct
import sys

import nibabel
import numpy as np
import pytest
from image_files import CZI_FIXTURES, GREY, STACK, copy_czi, write_lif, write_nd2

from cpn import InputError
from cpn.config.keys import ReadOptions
from cpn.io import filenames
from cpn.io.images.fields import list_fields
from cpn.io.images.raw import Calibration
from cpn.io.images.stack import open_image, open_stack
from cpn.ops.windows import Window

SCENES = [STACK, STACK[::-1].copy()]
WRITERS = {
    "czi": lambda p: copy_czi("two-scenes", p),
    "lif": lambda p: write_lif(p, [scene[None] for scene in SCENES]),
    "tiles.lif": lambda p: write_lif(p, [np.stack(SCENES)]),
    "no-dyes.nd2": lambda p: write_nd2(p, np.stack(SCENES, 1), with_dyes=False),
    "nd2": lambda p: write_nd2(p, np.stack(SCENES, 1), compressed=True),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_positions_are_fields_with_channel_names_and_spacing(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"a.{suffix}")
    fields = list_fields([str(path)]).fields
    assert [dict(field.columns)["position"] for field in fields] == ["0", "1"]
    for field, scene in zip(fields, SCENES, strict=True):
        stack = pickle.loads(pickle.dumps(open_stack(field)))
        assert np.array_equal(stack.get_plane(2, 1).read(), scene[2, 1].transpose(1, 2, 0))
        assert stack.channel_names == ("DAPI", "GFP") and stack.calibration.z_step == pytest.approx(2)
        assert stack.pixel_size == pytest.approx((0.25 if suffix.endswith("nd2") else 0.5, 0.25))
        assert stack.calibration.frame_interval == (None if suffix == "czi" else 30)
    with pytest.raises(InputError, match='"series"'):
        open_stack(path)


@pytest.mark.parametrize("compression", ["uncompressed", "zstd0", "zstd1"])
def test_czi_mosaic_matches_zeiss_library(compression):
    with np.load(CZI_FIXTURES / "mosaics.npz") as mosaics:
        expected = mosaics[compression]
    image = open_image(CZI_FIXTURES / f"mosaic-{compression}.czi")
    assert image.is_rgb and image.size == expected.shape[:2]
    for window in (Window(1, 20, 60, 80), Window(2215, 2200, 2230, 2250)):
        assert np.array_equal(image.read(window), expected[window.slices])
    assert image.nbytes == 0


def locate_czi_entry(path):
    """Return the bytes of the file and the offset of its first directory entry."""
    data = bytearray(path.read_bytes())
    return data, struct.unpack_from("<q", data, 84)[0] + 160


def test_a_czi_pyramid_has_levels(tmp_path):
    copy_czi("two-tile-sizes", path := tmp_path / "a.czi")
    data, entry = locate_czi_entry(path)
    for start in range(entry + 32, entry + 72, 20):  # the small tile now covers twice its stored size in X and Y
        struct.pack_into("<i", data, start + 8, 2 * struct.unpack_from("<i", data, start + 8)[0])
    path.write_bytes(data)
    assert np.array_equal(open_image(path).read()[..., 0], GREY)
    coarse = open_image(path, ReadOptions(level=1))
    assert np.array_equal(coarse.read()[..., 0], GREY[::2, ::2]) and coarse.calibration.level_factor == (2, 2)


def test_unsupported_compression_is_rejected_with_conversion_advice(tmp_path):
    copy_czi("stack", path := tmp_path / "a.czi")
    data, entry = locate_czi_entry(path)
    struct.pack_into("<i", data, entry + 18, 100)  # a camera-specific compression
    path.write_bytes(data)
    with pytest.raises(InputError, match="bfconvert"):
        open_stack(path)


def test_a_multi_file_czi_is_rejected(tmp_path):
    copy_czi("stack", path := tmp_path / "a.czi")
    data, entry = locate_czi_entry(path)
    struct.pack_into("<i", data, entry + 14, 1)  # the index of the file that stores this tile
    path.write_bytes(data)
    with pytest.raises(InputError, match="several files"):
        open_stack(path)


@pytest.mark.parametrize("kept_fraction", [0.5, 0.99])
def test_a_truncated_czi_is_rejected(tmp_path, kept_fraction):
    copy_czi("stack", path := tmp_path / "a.czi")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(InputError, match="cannot be read"):
        open_stack(path)


def test_aborted_nd2_exposes_only_acquired_planes(tmp_path):
    write_nd2(path := tmp_path / "a.nd2", STACK[:, None], acquired=12)
    stack = open_stack(path)
    assert (stack.frames, stack.depth) == (2, 5) and "first 2 of 3 frames" in stack.warnings[0]
    assert np.array_equal(stack.get_plane("max", 4).read(), STACK[:2, 4].max(0).transpose(1, 2, 0))
    write_nd2(path := tmp_path / "b.nd2", np.stack(SCENES, 1), acquired=3)
    first, second = list_fields([str(path)]).fields
    assert np.array_equal(open_stack(first).get_plane(0, "max").read(), STACK[0, :3].max(0).transpose(1, 2, 0))
    with pytest.raises(InputError, match="not acquired"):
        open_stack(second)


def test_missing_reader_package_is_reported(tmp_path, monkeypatch):
    write_nd2(path := tmp_path / "a.nd2", STACK[:, None])
    monkeypatch.setitem(sys.modules, "nd2", None)
    with pytest.raises(InputError, match="pip install"):
        open_stack(list_fields([str(path)]).fields[0])


@pytest.mark.parametrize("suffix", ["nii", "nii.gz"])
def test_nifti_has_its_axes_spacing_and_scaled_values(tmp_path, suffix):
    volume = nibabel.Nifti1Image(STACK[:, :, 0].T, np.diag([0.25, 0.5, 2, 1]))
    volume.header.set_xyzt_units("micron", "sec")
    volume.header.set_slope_inter(0.5, -3)
    volume.to_filename(path := tmp_path / f"a.b.{suffix}")
    stack = pickle.loads(pickle.dumps(open_stack(path)))
    assert np.array_equal(stack.get_plane(1, 4).read()[..., 0], STACK[1, 4, 0] / 2 - 3)
    assert (
        stack.calibration == Calibration((0.5, 0.25), 2, 1)
        and list_fields(filenames.expand_path(tmp_path)).fields[0].name == "a.b"
    )
